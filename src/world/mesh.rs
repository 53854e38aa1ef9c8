//! Ranks in a grid.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Weak};

use super::view::World;
use crate::comm::Communicator;
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::sharding::{Sharding, grid};

/// Ranks in an N-D grid with named axes. No method communicates.
///
/// A mesh may describe ranks that exclude the caller, which then has no tensors on it. Two meshes
/// are equal if they arrange the same ranks of the same world alike, whatever their names.
///
/// ```
/// # use shardtensor::{Launcher, Mesh};
/// Launcher::new().ranks(6).run(|world| {
///     let mesh = Mesh::new(world, &[("data", 2), ("model", 3)])?;
///     let row = mesh.sub_mesh(&["model"])?;
///     assert_eq!(row.ranks(), if world.rank() < 3 { [0, 1, 2] } else { [3, 4, 5] });
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Mesh(Arc<Inner>);

/// A mesh, for as long as something else holds it.
pub(crate) struct WeakMesh(Weak<Inner>);

impl WeakMesh {
    pub fn upgrade(&self) -> Option<Mesh> {
        self.0.upgrade().map(Mesh)
    }

    /// Whether it lives, and is no clone of this mesh.
    pub fn is_other_than(&self, mesh: &Mesh) -> bool {
        self.0.strong_count() > 0 && self.0.as_ptr() != Arc::as_ptr(&mesh.0)
    }
}

struct Inner {
    world: World,
    /// In row-major order.
    ranks: Vec<usize>,
    shape: Vec<usize>,
    names: Vec<String>,
    id: u64,
    member: Option<Member>,
    /// The ranks of each replica in turn, if this is one of several.
    replicas: Option<Arc<[usize]>>,
}

/// The caller's place in a mesh.
struct Member {
    coordinate: Vec<usize>,
    whole: Communicator,
    axes: Vec<Communicator>,
}

impl World {
    /// All ranks along one axis, named `world`.
    pub fn mesh(&self) -> Mesh {
        Mesh::build(self, (0..self.size()).collect(), vec![self.size()], vec!["world".into()])
    }
}

impl Mesh {
    /// All ranks of the world, along axes with these names and lengths. The last axis is fastest.
    pub fn new(world: &World, axes: &[(&str, usize)]) -> Result<Self> {
        Self::from_ranks(world, &(0..world.size()).collect::<Vec<_>>(), axes)
    }

    /// Some ranks of the world, in row-major order.
    pub fn from_ranks(world: &World, ranks: &[usize], axes: &[(&str, usize)]) -> Result<Self> {
        let (names, shape): (Vec<String>, Vec<usize>) =
            axes.iter().map(|&(name, len)| (name.to_owned(), len)).unzip();
        let cells = shape.iter().fold(1usize, |cells, &len| cells.saturating_mul(len));
        ensure!(!axes.is_empty() && cells > 0, "mesh", "{axes:?} is empty");
        ensure!(
            cells == ranks.len(),
            "mesh",
            "{axes:?} has room for {cells} ranks, but there are {}",
            ranks.len()
        );
        ensure!(
            HashSet::<&String>::from_iter(&names).len() == names.len(),
            "mesh",
            "{names:?} repeats a name"
        );
        ensure!(
            HashSet::<&usize>::from_iter(ranks).len() == cells,
            "mesh",
            "{ranks:?} repeats a rank"
        );
        let size = world.size();
        ensure!(
            ranks.iter().all(|&rank| rank < size),
            "mesh",
            "{ranks:?} are not all among the world's {size} ranks"
        );
        Ok(Self::build(world, ranks.to_vec(), shape, names))
    }

    fn build(world: &World, ranks: Vec<usize>, shape: Vec<usize>, names: Vec<String>) -> Self {
        Self::build_among(None, world, ranks, shape, names)
    }

    pub(super) fn build_among(
        replicas: Option<Arc<[usize]>>,
        world: &World,
        ranks: Vec<usize>,
        shape: Vec<usize>,
        names: Vec<String>,
    ) -> Self {
        let member = world.comm().among(ranks.clone()).map(|whole| {
            let coordinate = grid::coordinate(whole.rank(), &shape);
            let along = |axis| whole.among(spanned(&ranks, &shape, &coordinate, &[axis]));
            Member { axes: (0..shape.len()).filter_map(along).collect(), coordinate, whole }
        });
        let id = fingerprint((&ranks, &shape));
        Self(Arc::new(Inner { world: world.clone(), ranks, shape, names, id, member, replicas }))
    }

    /// The world that the ranks belong to.
    pub fn world(&self) -> &World {
        &self.0.world
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.ranks.len()
    }

    /// The ranks of the world that make up the mesh, in row-major order.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// The caller's place on each axis, if it is in the mesh.
    pub fn coordinate(&self) -> Option<&[usize]> {
        Some(&self.0.member.as_ref()?.coordinate)
    }

    /// The index of the axis with this name.
    pub fn axis(&self, name: &str) -> Result<usize> {
        let found = self.0.names.iter().position(|axis| axis == name);
        found.ok_or_else(|| Error::invalid("mesh", format!("{self:?} has no axis \"{name}\"")))
    }

    /// The sharding that replicates along every axis.
    pub fn replicated(&self) -> Sharding {
        Sharding::replicated(self.shape().len())
    }

    /// The communicator of the whole mesh.
    pub fn comm(&self) -> Result<&Communicator> {
        Ok(&self.member()?.whole)
    }

    /// The communicator of the ranks that differ from the caller on one axis alone.
    pub fn axis_comm(&self, axis: usize) -> Result<&Communicator> {
        let found = self.member()?.axes.get(axis);
        found.ok_or_else(|| Error::invalid("mesh", format!("{self:?} has no axis {axis}")))
    }

    /// The mesh through the caller along the named axes.
    pub fn sub_mesh(&self, names: &[&str]) -> Result<Self> {
        let axes = names.iter().map(|name| self.axis(name)).collect::<Result<Vec<_>>>()?;
        let named: Vec<_> =
            names.iter().zip(&axes).map(|(&name, &axis)| (name, self.shape()[axis])).collect();
        Self::from_ranks(self.world(), self.comm_along(&axes)?.members(), &named)
    }

    /// The ranks at one place of an axis, which then has length 1. They may exclude the caller.
    pub fn slice(&self, name: &str, index: usize) -> Result<Self> {
        let (axis, mut shape) = (self.axis(name)?, self.shape().to_vec());
        ensure!(index < shape[axis], "mesh", "axis \"{name}\" of {self:?} has no place {index}");
        let there =
            |&(cell, _): &(usize, &usize)| grid::coordinate(cell, self.shape())[axis] == index;
        let ranks = self.ranks().iter().enumerate().filter(there).map(|(_, &rank)| rank).collect();
        shape[axis] = 1;
        Ok(Self::build(self.world(), ranks, shape, self.0.names.clone()))
    }

    /// The same ranks along one axis, to split a dim over all of them.
    pub fn flatten(&self) -> Self {
        match self.shape() {
            [_] => self.clone(),
            _ => Self::build_among(
                self.0.replicas.clone(),
                self.world(),
                self.ranks().to_vec(),
                vec![self.size()],
                vec![self.0.names.join("_")],
            ),
        }
    }

    /// The communicator of the ranks that differ from the caller on these axes alone.
    pub(crate) fn comm_along(&self, axes: &[usize]) -> Result<Communicator> {
        if let [axis] = axes {
            return self.axis_comm(*axis).cloned();
        }
        let member = self.member()?;
        let ranks = spanned(self.ranks(), self.shape(), &member.coordinate, axes);
        Ok(member.whole.among(ranks).expect("the span passes through the caller"))
    }

    /// Compares the current op and lineage over the whole mesh, if checks are on. Communicates.
    pub(crate) fn check_in_step(&self) -> Result<()> {
        if self.world().settings().checks {
            self.comm()?.meet("a check of the replicas")
        } else {
            Ok(())
        }
    }

    /// The ranks of each replica in turn. A mesh that is no replica counts as the only one.
    pub(crate) fn ranks_of_replicas(&self) -> &[usize] {
        self.0.replicas.as_deref().unwrap_or(self.ranks())
    }

    pub(super) fn names(&self) -> &[String] {
        &self.0.names
    }

    pub(crate) fn downgrade(&self) -> WeakMesh {
        WeakMesh(Arc::downgrade(&self.0))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// The caller's coordinate, which it needs to hold a tensor.
    pub(crate) fn here(&self) -> Result<&[usize]> {
        Ok(&self.member()?.coordinate)
    }

    fn member(&self) -> Result<&Member> {
        let outside =
            || Error::invalid("mesh", format!("rank {} is not in {self:?}", self.world().rank()));
        self.0.member.as_ref().ok_or_else(outside)
    }
}

fn spanned(ranks: &[usize], shape: &[usize], origin: &[usize], axes: &[usize]) -> Vec<usize> {
    grid::span(origin, axes, shape).iter().map(|cell| ranks[grid::index(cell, shape)]).collect()
}

impl PartialEq for Mesh {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && self.world() == other.world()
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes =
            self.0.names.iter().zip(self.shape()).map(|(name, len)| format!("{name} = {len}"));
        write!(f, "mesh [{}]", axes.collect::<Vec<_>>().join(", "))?;
        if !self.ranks().iter().copied().eq(0..self.world().size()) {
            write!(f, " of ranks {:?}", self.ranks())?;
        }
        Ok(())
    }
}

//! Groups of ranks that hold the same weights, and take different samples.

use super::mesh::Mesh;
use super::view::World;
use crate::comm::Communicator;
use crate::error::{Result, ensure};
use crate::sharding::grid;

impl World {
    /// Divides the ranks into so many [replicas](Mesh::replica_along) of consecutive ranks, and gives
    /// the caller's as a 1-D mesh.
    pub fn replicas(&self, count: usize) -> Result<Mesh> {
        let size = self.size();
        ensure!(
            size.is_multiple_of(count),
            "replicas",
            "{size} ranks do not make {count} equal replicas"
        );
        Mesh::new(self, &[("replica", count), ("domain", size / count)])?.replica_along("replica")
    }
}

impl Mesh {
    /// The mesh through the caller along all other axes, as one of the *replicas* along this one.
    ///
    /// Weights on it are the same in every replica. A [`Loader`](crate::data::Loader) keeps them so,
    /// and a checkpoint holds them once.
    pub fn replica_along(&self, name: &str) -> Result<Self> {
        let (axis, mut shape, mut names) =
            (self.axis(name)?, self.shape().to_vec(), self.names().to_vec());
        ensure!(shape.len() > 1, "replicas", "{self:?} has no other axis; add one of length 1");
        ensure!(self.replica_count() == 1, "replicas", "{self:?} is a replica already");
        let own = self.slice(name, self.here()?[axis])?.ranks().to_vec();
        let all =
            (0..shape.remove(axis)).map(|index| Ok(self.slice(name, index)?.ranks().to_vec()));
        let all = all.collect::<Result<Vec<_>>>()?.concat();
        names.remove(axis);
        Ok(Self::build_among(Some(all.into()), self.world(), own, shape, names))
    }

    /// How many replicas there are of this mesh: 1 unless it was made as one.
    pub fn replica_count(&self) -> usize {
        self.ranks_of_replicas().len() / self.size()
    }

    /// Which of them it is.
    pub fn replica_index(&self) -> usize {
        let mut replicas = self.ranks_of_replicas().chunks(self.size());
        replicas.position(|ranks| ranks == self.ranks()).expect("a mesh is among its replicas")
    }

    /// The communicator of all replicas' ranks.
    pub(crate) fn comm_of_replicas(&self) -> Result<Communicator> {
        Ok(self.comm()?.among(self.ranks_of_replicas().to_vec()).expect("the caller is in one"))
    }

    /// All replicas' ranks, along some axes of this mesh and then along one for all the rest.
    pub(crate) fn with_replicas(&self, axes: &[usize]) -> Self {
        let place = |cell: usize| {
            let coordinate = grid::coordinate(cell % self.size(), self.shape());
            Vec::from_iter(axes.iter().map(|&axis| coordinate[axis]))
        };
        let mut cells = Vec::from_iter(0..self.ranks_of_replicas().len());
        cells.sort_by_cached_key(|&cell| place(cell));
        let (mut shape, mut names): (Vec<_>, Vec<_>) =
            axes.iter().map(|&axis| (self.shape()[axis], self.names()[axis].clone())).unzip();
        shape.push(cells.len() / shape.iter().product::<usize>());
        names.push("copies".into());
        let ranks = cells.into_iter().map(|cell| self.ranks_of_replicas()[cell]).collect();
        Self::build_among(None, self.world(), ranks, shape, names)
    }
}

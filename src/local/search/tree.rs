//! The index of a cloud.

use bytemuck::cast_slice_mut;
use candle_core::{DType, Tensor, WithDType};

use super::cloud::with_ids;
use super::cpu::names::Names;
use super::cpu::simd::SimdFloat;
use super::{Cloud, Ids, LEAF, NONE, Space, cpu};
use crate::error::Result;
use crate::local::cast::cast;
use crate::local::check::check;
use crate::local::cuda::{Gpu, Grid, fields, typed};
use crate::local::host::view;
use crate::local::ids::sequence;
use crate::local::indices::{Indices, vector};
use crate::local::kernel::{Kernel, movable};
use crate::local::memory::zeroed;
use crate::local::real::with_real;
use crate::local::sort::sort;

/// The levels that one launch measures.
const LEVELS: usize = 5;

/// A balanced binary tree over the finite rows of a cloud, in the cloud's order.
///
/// Nodes are in preorder. Of the `l` leaves under a node, the left child has `ceil(l / 2)`. Only
/// the last leaf may be short: NaN and the label `u32::MAX` fill it. An empty tree has no node.
#[derive(Clone)]
pub(crate) struct Tree {
    /// `[leaves, columns, LEAF]`.
    pub leaves: Tensor,
    /// `[leaves, LEAF]` u32: names of the points, which order as their ids do.
    pub labels: Tensor,
    /// `[nodes, columns, 2]`: the least and the greatest value under each node.
    pub boxes: Tensor,
    /// `[nodes]` u32: the least label under each node.
    pub lowest: Tensor,
    /// i64: one id, from which the labels count, or else the id of each label.
    pub names: Tensor,
}
movable!(Tree { leaves, labels, boxes, lowest, names });
fields!(Tree: |tree| [
    &tree.leaves, &tree.labels, &tree.boxes, &tree.lowest, &tree.names,
    &tree.names.elem_count(), &tree.leaves.dim(0)?, &tree.leaves.dim(1)?,
]);

impl Tree {
    pub fn new(points: &Cloud) -> Result<Self> {
        let device = points.rows.device();
        let from = |first: usize| sequence(first as i64, 0, 1, device);
        let names = match &points.ids {
            &Ids::From(first) => from(first)?,
            Ids::List(ids) => match Indices::new(ids)?.span() {
                span if span.len() <= NONE as usize => from(span.start)?,
                span => sort(ids, span.end as u64)?[0].clone(),
            },
        };
        Build { points: points.clone(), names }.run(device)
    }

    pub fn to_tensors(&self) -> [Tensor; 5] {
        [&self.leaves, &self.labels, &self.boxes, &self.lowest, &self.names].map(Tensor::clone)
    }

    pub fn from_tensors([leaves, labels, boxes, lowest, names]: [Tensor; 5]) -> Self {
        Self { leaves, labels, boxes, lowest, names }
    }
}

struct Build {
    points: Cloud,
    names: Tensor,
}
movable!(Build { points, names });

impl Kernel for Build {
    const NAME: &str = "build_tree";
    type Output = Tree;

    fn cpu(self) -> Result<Tree> {
        with_real!(self.points.rows.dtype(), T => tree_on_host::<T>(&self.points, self.names))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tree> {
        let Self { points: Cloud { rows, ids, order }, names } = self;
        let (len, columns, dtype) = (order.elem_count(), rows.dim(1)?, rows.dtype());
        let leaves = len.div_ceil(LEAF);
        let nodes = (2 * leaves).saturating_sub(1);
        let tree = Tree {
            leaves: gpu.uninit((leaves, columns, LEAF), dtype)?,
            labels: gpu.uninit((leaves, LEAF), DType::U32)?,
            boxes: gpu.uninit((nodes, columns, 2), dtype)?,
            lowest: gpu.uninit(nodes, DType::U32)?,
            names,
        };
        if leaves == 0 {
            return Ok(tree);
        }
        let fill = typed("fill_leaves", dtype);
        // SAFETY: the fields of `fill_leaves` in `kernels/exact/tree.cu`.
        unsafe { gpu.launch(&fill, Grid::warps(leaves), &[&tree, &rows, &ids, &order, &len]) }?;
        let measure = |top: usize, bottom: usize, from_points: bool| {
            let grid = Grid::threads(((1 << bottom) - (1 << top)) * (columns + 1));
            // SAFETY: the fields of `measure_nodes` in `kernels/exact/tree.cu`.
            unsafe {
                gpu.launch(
                    &typed("measure_nodes", dtype),
                    grid,
                    &[&tree, &top, &bottom, &from_points],
                )
            }
        };
        let depth = leaves.next_power_of_two().ilog2() as usize;
        measure(depth, depth + 1, true)?;
        for bottom in (1..=depth).rev().step_by(LEVELS) {
            measure(bottom.saturating_sub(LEVELS), bottom, false)?;
        }
        Ok(tree)
    }
}

check!(Build, |trial| {
    for ((space, dtype), len) in Space::samples().zip([2200, 1, 0, 33, 100, 300, 64, 200]) {
        let rows = space.sample(trial, len, dtype)?;
        for step in [1, 1 << 33] {
            let ids = Ids::List(sequence(1 << 50, -step, len, trial.device())?);
            let mut cloud = Cloud::new(&space, rows.clone(), ids)?;
            cloud.order = cast(&sort(&vector(&cloud.order)?, len as u64)?[0], DType::U32)?;
            for part in Tree::new(&cloud)?.to_tensors() {
                trial.exact(format_args!("{len} points with ids {step} apart"), &part)?;
            }
        }
    }
    Ok(())
});

fn tree_on_host<T: SimdFloat + WithDType>(points: &Cloud, names: Tensor) -> Result<Tree> {
    let (rows, order) = (view::<T>(&points.rows)?, view::<u32>(&points.order)?);
    let (count, columns) = (order.len().div_ceil(LEAF), points.rows.dim(1)?);
    let nodes = (2 * count).saturating_sub(1);
    let (mut leaves, mut labels) =
        (zeroed::<T>(count * columns * LEAF)?, zeroed::<u32>(count * LEAF)?);
    let (mut boxes, mut lowest) = (zeroed::<T>(nodes * columns * 2)?, zeroed::<u32>(nodes)?);
    if count > 0 {
        let parts = cpu::build::Parts {
            leaves: cast_slice_mut(&mut leaves),
            labels: cast_slice_mut(&mut labels),
            boxes: cast_slice_mut(&mut boxes),
            lowest: &mut lowest,
        };
        let names = Names(&view(&names)?);
        with_ids(&points.ids, |ids| {
            cpu::build::fill(parts, &rows, columns, &order, &|row| {
                names.label(ids.get(row as usize))
            });
        })?;
    }
    Ok(Tree {
        leaves: cpu::tensor(leaves, &[count, columns, LEAF])?,
        labels: cpu::tensor(labels, &[count, LEAF])?,
        boxes: cpu::tensor(boxes, &[nodes, columns, 2])?,
        lowest: cpu::vector(lowest)?,
        names,
    })
}

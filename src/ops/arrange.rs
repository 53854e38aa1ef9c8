//! The same rows in another order, or several times.

use candle_core::shape::Dim;
use candle_core::{DType, Shape};

use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_count};
use crate::error::{Result, ensure};
use crate::local::dims::with_len;
use crate::local::ids::sequence;
use crate::local::rows::Rows;
use crate::register;
use crate::rules::{follow, like};
use crate::tensor::{Route, ShardTensor, Spec, check_size};

/// Reverses the rows of a dim. It is its own gradient.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Flip {
    /// The dim.
    pub dim: usize,
}

impl Op for Flip {
    const NAME: &str = "flip";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| call(*self, &[&backward.grad()?]))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

fn mirror(&Flip { dim }: &Flip, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].in_order(dim)?;
    let mut share = x.local.clone();
    if let Some((axis, split)) = x.sharding().sharded(dim) {
        let image = |part| split.len() - split.span(part).end..split.len() - split.span(part).start;
        let route = Route::to_runs(x.mesh().axis_comm(axis)?, split, &|part| vec![image(part)])?;
        share = route.gather(&share, dim)?;
    }
    let len = share.dims()[dim];
    let share = Rows::List(sequence(len as i64 - 1, -1, len, x.device())?).select(&share, dim)?;
    Ok(ShardTensor::from_share(share, x.spec)?.into())
}

register!(Handler::new("mirror", mirror));

impl ShardTensor {
    /// Reverses the rows of each of `dims`. The shares keep their lengths. Communicates the rows
    /// that change rank.
    #[track_caller]
    pub fn flip(&self, dims: &[usize]) -> Result<Self> {
        let mut x = self.clone();
        for &dim in dims {
            x = call(Flip { dim: self.dim_index(Flip::NAME, dim)? }, &[&x])?;
        }
        Ok(x)
    }

    /// Lays so many copies end to end along each of the first dims, as candle does. With more
    /// numbers than dims, dims are added in front. Along a sharded dim, communicates the rows that
    /// change rank.
    #[track_caller]
    pub fn repeat(&self, copies: impl Into<Shape>) -> Result<Self> {
        let copies = copies.into();
        let ones = vec![1; copies.rank().saturating_sub(self.rank())];
        let mut x = self.reshape([&ones, self.dims()].concat())?;
        for (dim, &count) in copies.dims().iter().enumerate().filter(|(_, count)| **count != 1) {
            let mut dims = x.dims().to_vec();
            dims.insert(dim, count);
            check_size("repeat", &dims, x.dtype())?;
            x = x.unsqueeze(dim)?.broadcast_as(dims)?.flatten(dim, dim + 1)?;
        }
        Ok(x)
    }

    /// The windows of `size` rows that start every `step` rows of a dim. That dim then counts the
    /// windows, and a new last one the rows of each. Communicates where a window spans ranks.
    #[track_caller]
    pub fn unfold(&self, dim: impl Dim, size: usize, step: usize) -> Result<Self> {
        const OP: &str = "unfold";
        let (dim, dims) = (self.dim_index(OP, dim)?, self.dims());
        ensure!(size <= dims[dim], OP, "a window of {size} does not fit dim {dim} of {dims:?}");
        ensure!(step > 0, OP, "the step must be above zero");
        let (count, step) = ((dims[dim] - size) / step + 1, step.min(dims[dim]));
        let x = self.reduced()?.in_order(dim)?;
        let windows = follow(OP, x.spec(), dim, count, |window| (window * step + size / 2) as i64)?;
        let starts =
            (windows.positions_along(dim, DType::I64)?.reshape((count, 1))? * step as f64)?;
        let taps = Self::arange(0, size as i64, self.mesh(), self.mesh().replicated())?;
        let rows = x.index_select(&starts.broadcast_add(&taps)?.flatten_all()?, dim)?;
        let order = (0..=dims.len()).filter(|&other| other != dim + 1).chain([dim + 1]);
        rows.reshape([&dims[..dim], &[count, size], &dims[dim + 1..]].concat())?
            .permute(Vec::from_iter(order))
    }

    /// For each of two or more vectors, a grid with a dim for each, along which that vector runs.
    /// With `xy_indexing` the dims are in reverse. Each grid is a view, sharded as its vector is.
    #[track_caller]
    pub fn meshgrid(vectors: &[impl AsRef<Self>], xy_indexing: bool) -> Result<Vec<Self>> {
        let vectors = Vec::from_iter(vectors.iter().map(AsRef::as_ref));
        let shapes = Vec::from_iter(vectors.iter().map(|vector| vector.dims()));
        let are_vectors = shapes.len() > 1 && shapes.iter().all(|dims| dims.len() == 1);
        ensure!(are_vectors, "meshgrid", "needs two or more vectors, but got shapes {shapes:?}");
        let in_order = |mut dims: Vec<usize>| {
            if xy_indexing {
                dims.reverse();
            }
            dims
        };
        let grid = |(at, vector): (usize, &&Self)| {
            let line = with_len(&vec![1; shapes.len()], at, vector.elem_count());
            vector.reshape(in_order(line))?.broadcast_as(in_order(shapes.concat()))
        };
        vectors.iter().enumerate().map(grid).collect()
    }
}

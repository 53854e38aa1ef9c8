//! The rule of ops that make each row from a window of rows.

use std::ops::Range;

use candle_core::{Shape, Tensor};

use super::boundary::{Boundary, LIMIT};
use super::fetch::{Extension, contract, extend, extended_dims, follow, hull};
use super::inputs::{check_inputs, of_kernel, share_of_kernel};
use crate::dispatch::{check_meshes, check_numbers};
use crate::error::{Result, ensure};
use crate::local::device::zeros;
use crate::sharding::Split;
use crate::tensor::{ShardTensor, Spec};

/// The rule of ops that make each row from a window of rows, along one dim or several.
///
/// Its kernel gets a *wide* tensor: the rows that this rank's windows read, with the corners and what
/// lies beyond the boundary. It gives a row for each window that fits, as a convolution without
/// padding does. It must treat each place along the other dims by itself, as those may be split.
/// Only the rows that are on other ranks move.
///
/// ```
/// # use shardtensor::{Boundary, Result, ShardTensor, rules::Stencil};
/// fn difference(x: &ShardTensor) -> Result<ShardTensor> {
///     Stencil::new("difference").along(0, 1, 0, Boundary::Periodic).forward([x], |[wide]| {
///         let rows = wide.dim(0)? - 1;
///         Ok((wide.narrow(0, 1, rows)? - wide.narrow(0, 0, rows)?)?)
///     })
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Stencil {
    op: &'static str,
    dims: Vec<Windows>,
}

#[derive(Clone, Copy, Debug)]
struct Windows {
    dim: usize,
    size: usize,
    stride: usize,
    padding: [i64; 2],
    boundary: Boundary,
}

/// A stencil on inputs of one spec.
struct Plan {
    input: Spec,
    result: Spec,
    extensions: Vec<Extension>,
}

impl Stencil {
    /// A stencil with no dims yet, for the op of this name.
    pub fn new(op: &'static str) -> Self {
        Self { op, dims: Vec::new() }
    }

    /// Each row along `dim` also reads so many rows `before` and `after` it. The dim keeps its length.
    pub fn along(self, dim: usize, before: usize, after: usize, boundary: Boundary) -> Self {
        let padding = [before, after].map(|rows| rows.try_into().unwrap_or(i64::MAX));
        self.windows(dim, before.saturating_add(after).saturating_add(1), 1, padding, boundary)
    }

    /// The general form: `dim` is padded at both ends, or cut where that is negative, and a window of
    /// `size` rows starts every `stride` rows.
    pub fn windows(
        mut self,
        dim: usize,
        size: usize,
        stride: usize,
        padding: [i64; 2],
        boundary: Boundary,
    ) -> Self {
        self.dims.push(Windows { dim, size, stride, padding, boundary });
        self
    }

    /// The shape of the result. It fails if the stencil does not fit the input.
    pub fn shape(&self, input: &Spec) -> Result<Shape> {
        let (op, mut dims) = (self.op, input.dims().to_vec());
        check_numbers(op, &[input], 1)?;
        for (index, windows) in self.dims.iter().enumerate() {
            let dim = windows.dim;
            let is_new = self.dims[..index].iter().all(|other| other.dim != dim);
            ensure!(is_new, op, "the stencil names dim {dim} twice");
            let count = windows.count(op, input.dims())?;
            dims[dim] = count;
        }
        Ok(dims.into())
    }

    /// Runs `kernel` on inputs of one shape. The result has the dtype of the first.
    pub fn forward<const N: usize>(
        &self,
        inputs: [&ShardTensor; N],
        kernel: impl Fn([&Tensor; N]) -> Result<Tensor>,
    ) -> Result<ShardTensor> {
        const { assert!(N > 0, "a rule needs an input") };
        let plan = self.plan(inputs[0].spec())?;
        let wide = self.extend(&plan, &inputs)?;
        let share = match plan.result.local_shape() {
            shape if shape.elem_count() == 0 => zeros(shape, inputs[0].dtype(), inputs[0].device()),
            _ => kernel(std::array::from_fn(|index| &wide[index])),
        };
        ShardTensor::from_share(share_of_kernel(self.op, &plan.result, share)?, plan.result)
    }

    /// The gradient of an input with this spec, from `grad`, which is that of the result.
    ///
    /// `kernel` gets this rank's rows of `grad`, and the wide form of each input in `kept`. It gives
    /// the gradient of the wide input, perhaps in f32, whose rows are then added into those that they came from.
    pub fn backward<const N: usize>(
        &self,
        input: &Spec,
        grad: &ShardTensor,
        kept: [&ShardTensor; N],
        kernel: impl Fn(&Tensor, [&Tensor; N]) -> Result<Tensor>,
    ) -> Result<ShardTensor> {
        let (op, plan) = (self.op, self.plan(input)?);
        let share = self.aligned(grad, &plan.result)?;
        let wide = self.extend(&plan, &kept)?;
        let dims = extended_dims(&plan.extensions, &plan.input);
        let of_wide = match share.elem_count() {
            0 => zeros(&dims[..], input.dtype(), share.device()),
            _ => kernel(&share, std::array::from_fn(|index| &wide[index])),
        };
        contract(op, &plan.extensions, &of_kernel(op, input, &dims, of_wide)?, &plan.input)
    }

    fn plan(&self, input: &Spec) -> Result<Plan> {
        let (op, shape) = (self.op, self.shape(input)?);
        let mut sharding = input.sharding().reduced();
        for &Windows { dim, .. } in &self.dims {
            if let Some(ranges) = sharding.split_of(dim).map(Split::as_ranges) {
                sharding = sharding.with_split(dim, ranges);
            }
        }
        let input = input.with_sharding(op, sharding)?;
        let (mut result, mut extensions) = (input.clone(), Vec::new());
        for windows in &self.dims {
            let (dim, count) = (windows.dim, shape.dims()[windows.dim]);
            // A dim that keeps its length keeps its shares.
            let stays = count == input.dims()[dim] && windows.stride == 1;
            let middle = |row| if stays { row as i64 } else { windows.middle(row) };
            let next = follow(op, &result, dim, count, middle)?;
            let reach = |rows| hull(rows, |row| windows.rows(row));
            extensions.push(Extension::new(&result, &next, dim, windows.boundary, &reach)?);
            result = next;
        }
        Ok(Plan { input, result, extensions })
    }

    fn extend(&self, plan: &Plan, inputs: &[&ShardTensor]) -> Result<Vec<Tensor>> {
        inputs
            .iter()
            .map(|input| extend(&plan.extensions, self.aligned(input, &plan.input)?))
            .collect()
    }

    /// The share of a tensor when it is sharded like `spec`.
    fn aligned(&self, tensor: &ShardTensor, spec: &Spec) -> Result<Tensor> {
        let (op, dims) = (self.op, spec.dims());
        check_inputs(op, &[tensor])?;
        check_meshes(op, &[tensor.spec(), spec])?;
        check_numbers(op, &[tensor.spec()], 1)?;
        ensure!(tensor.dims() == dims, op, "expected shape {dims:?}, but got {:?}", tensor.dims());
        Ok(tensor.moved(&tensor.spec.with_sharding(op, spec.sharding().clone())?)?.local)
    }
}

impl Windows {
    /// How many there are in a tensor of this shape.
    fn count(&self, op: &'static str, dims: &[usize]) -> Result<usize> {
        let &Self { dim, size, stride, padding: [before, after], boundary } = self;
        boundary.check(op, dims, dim, before.max(after).max(0) as usize)?;
        let is_sane = [size, stride].iter().all(|rows| (1..=LIMIT).contains(rows));
        ensure!(is_sane, op, "windows cannot have {size} rows and a stride of {stride}");
        let padded = i128::from(before) + dims[dim] as i128 + i128::from(after);
        let starts = usize::try_from(padded + 1 - size as i128);
        let unfit = format_args!("a window of {size} does not fit dim {dim} of {dims:?}");
        ensure!(starts.is_ok(), op, "{unfit} with padding {:?}", self.padding);
        Ok(starts.unwrap_or(0).div_ceil(stride))
    }

    /// The rows of the extended input in a window.
    fn rows(&self, window: usize) -> Range<i64> {
        let start = (window * self.stride) as i64 - self.padding[0];
        start..start + self.size as i64
    }

    fn middle(&self, window: usize) -> i64 {
        self.rows(window).start + (self.size as i64 - 1) / 2
    }
}

//! Starts the kernels that are a `Map` of `kernels/map.cuh`.

use candle_core::{DType, Tensor};

use super::{Argument, Gpu, Grid, address, origin};
use crate::error::Result;
use crate::local::strides::{Axis, merged};

const MOST_DIMS: usize = 6;

impl Gpu<'_> {
    /// Applies a function to the matching elements of tensors of one shape and any strides.
    /// `function` has its fields.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn map<const N: usize>(
        &self,
        kernel: &str,
        function: &[&dyn Argument],
        inputs: [&Tensor; N],
        dtype: DType,
    ) -> Result<Tensor> {
        let output = self.uninit(inputs[0].shape(), dtype)?;
        // SAFETY: the caller's.
        unsafe { self.map_into(kernel, function, inputs, &output) }?;
        Ok(output)
    }

    /// The same into a tensor that nobody else has yet. It may be one of the inputs.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn map_into<const N: usize>(
        &self,
        kernel: &str,
        function: &[&dyn Argument],
        inputs: [&Tensor; N],
        output: &Tensor,
    ) -> Result<()> {
        if output.elem_count() == 0 {
            return Ok(());
        }
        let mut axes = merged(output.dims(), inputs.map(Tensor::stride));
        if axes.is_empty() {
            axes.push((1, [1; N]));
        }
        // Axes beyond those that a launch takes are counted through here.
        let (outer, inner) = axes.split_at(axes.len().saturating_sub(MOST_DIMS));
        let count = |axes: &[Axis<N>]| axes.iter().map(|axis| axis.0).product::<usize>();
        let (len, width) = (count(inner), inner[inner.len() - 1].0);
        for block in 0..count(outer) {
            let mut words = Vec::with_capacity(3 + N + MOST_DIMS * (1 + N));
            words.push(address(output)? + (block * len * output.dtype().size_in_bytes()) as u64);
            for (index, input) in inputs.iter().enumerate() {
                let place = |(rest, offset), (len, strides): &Axis<N>| {
                    (rest / len, offset + rest % len * strides[index])
                };
                let (_, offset) = outer.iter().rfold((block, 0), place);
                words.push(origin(input)? + (offset * input.dtype().size_in_bytes()) as u64);
            }
            let dims =
                inner.iter().rev().flat_map(|&(len, strides)| [len].into_iter().chain(strides));
            words
                .extend([len / width, inner.len()].into_iter().chain(dims).map(|word| word as u64));
            words.resize(3 + N + MOST_DIMS * (1 + N), 0);
            // SAFETY: the caller's.
            unsafe {
                self.launch(
                    kernel,
                    Grid::packets(len / width, width),
                    &[function, &[&words]].concat(),
                )
            }?;
        }
        Ok(())
    }
}

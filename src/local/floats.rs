//! Floats of any width, for kernels that work in f32 or f64. 16-bit floats are widened and rounded
//! a run at a time, in cache, so that no wide copy of a tensor is made.

use candle_core::{DType, Device, Shape, Tensor};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::host::{View, whole_storage};
use super::memory::{Scratch, Sink, written};
use super::number::Number;
use super::real::{Real, vectorized};
use super::stored::Stored;
use crate::error::Result;

/// Elements that are read as `T`.
#[derive(Clone, Copy)]
pub(crate) enum Floats<'a, T> {
    Wide(&'a [T]),
    BF16(&'a [bf16]),
    F16(&'a [f16]),
}

impl<'a, T: Number> Floats<'a, T> {
    /// Those from `start` on.
    pub fn from(self, start: usize) -> Self {
        match self {
            Self::Wide(all) => Self::Wide(&all[start..]),
            Self::BF16(all) => Self::BF16(&all[start..]),
            Self::F16(all) => Self::F16(&all[start..]),
        }
    }

    /// Where they start, and the bytes of each.
    pub fn address(self) -> (*const u8, usize) {
        match self {
            Self::Wide(all) => (all.as_ptr().cast(), size_of::<T>()),
            Self::BF16(all) => (all.as_ptr().cast(), 2),
            Self::F16(all) => (all.as_ptr().cast(), 2),
        }
    }

    #[inline(always)]
    pub fn get(self, at: usize) -> T {
        match self {
            Self::Wide(all) => all[at],
            Self::BF16(all) => bytemuck::cast(all[at].widen()),
            Self::F16(all) => bytemuck::cast(all[at].widen()),
        }
    }

    /// Fills `into` with every `step`-th element from `start`.
    pub fn read(self, start: usize, step: usize, into: &mut [T]) {
        let len = into.len();
        match (self.from(start), step) {
            (Self::Wide(from), 1) => into.copy_from_slice(&from[..len]),
            (Self::BF16(from), 1) => {
                let pairs = bytemuck::cast_slice_mut::<T, f32>(into).iter_mut().zip(&from[..len]);
                vectorized!(pairs.for_each(|(into, &from)| *into = from.widen()));
            }
            (Self::F16(from), 1) => {
                from[..len].convert_to_f32_slice(bytemuck::cast_slice_mut(into))
            }
            (Self::Wide(from), _) => gather(from, step, into, |x| x),
            (Self::BF16(from), _) => gather(from, step, into, |x| bytemuck::cast(x.widen())),
            (Self::F16(from), _) => gather(from, step, into, |x| bytemuck::cast(x.widen())),
        }
    }

    /// Some neighbors, which are copied only if they are narrow.
    #[inline(always)]
    pub fn run<'b>(self, start: usize, len: usize, copy: &'b mut Scratch<T>) -> &'b [T]
    where
        'a: 'b,
    {
        if let Self::Wide(all) = self {
            return &all[start..][..len];
        }
        let copy = copy.take(len);
        self.read(start, 1, copy);
        copy
    }
}

/// Fills `into` with `convert` of every `step`-th element.
#[inline(always)]
pub(super) fn gather<E: Copy, T: Copy>(
    from: &[E],
    step: usize,
    into: &mut [T],
    convert: impl Fn(E) -> T,
) {
    match (step, into) {
        (_, []) => {}
        (0, into) => into.fill(convert(from[0])),
        // With a constant step, this is a shuffle of vectors.
        (2, [into @ .., last]) => {
            *last = convert(from[2 * into.len()]);
            let pairs = into.iter_mut().zip(from.as_chunks::<2>().0);
            pairs.for_each(|(into, from)| *into = convert(from[0]));
        }
        (_, into) => (0..into.len()).for_each(|at| into[at] = convert(from[at * step])),
    }
}

/// Keeps the storage of a CPU tensor in place. Its dtype is `T`, or has 16 bits and `T` is f32.
pub(crate) struct FloatView<'a, T> {
    storage: Storage<'a, T>,
    start: usize,
}

enum Storage<'a, T> {
    Wide(View<'a, T>),
    BF16(View<'a, bf16>),
    F16(View<'a, f16>),
}

impl<'a, T: Number> FloatView<'a, T> {
    pub fn new(x: &'a Tensor) -> Result<Self> {
        let storage = match (x.dtype(), T::DTYPE) {
            (DType::BF16, DType::F32) => Storage::BF16(whole_storage(x)?),
            (DType::F16, DType::F32) => Storage::F16(whole_storage(x)?),
            _ => Storage::Wide(whole_storage(x)?),
        };
        // An empty view may start past the end of its storage.
        Ok(Self { storage, start: if x.elem_count() == 0 { 0 } else { x.layout().start_offset() } })
    }

    /// From the tensor's first element on. Its strides find the others.
    pub fn floats(&self) -> Floats<'_, T> {
        match &self.storage {
            Storage::Wide(all) => Floats::Wide(&all[self.start..]),
            Storage::BF16(all) => Floats::BF16(&all[self.start..]),
            Storage::F16(all) => Floats::F16(&all[self.start..]),
        }
    }
}

/// Rounds some results, and appends them.
pub(crate) fn append<S: Stored>(wide: &[S::Wide], output: &mut Sink<S>) {
    if S::DTYPE == DType::F16 {
        let narrow: &mut [f16] = bytemuck::cast_slice_mut(output.repeat(wide.len(), S::zero()));
        narrow.convert_from_f32_slice(bytemuck::cast_slice(wide));
    } else {
        vectorized!(output.map(wide, S::narrow));
    }
}

/// [`written`] as a tensor, which is rounded piece by piece if `dtype` has 16 bits.
pub(crate) fn rounded<T: Real>(
    (shape, dtype): (&Shape, DType),
    piece: usize,
    write: &(dyn Fn(usize, &mut Sink<T>) + Sync),
) -> Result<Tensor> {
    fn narrowed<T: Real, U: Stored<Wide = f32>>(
        shape: &Shape,
        piece: usize,
        write: &(dyn Fn(usize, &mut Sink<T>) + Sync),
    ) -> Result<Tensor> {
        let all = written(shape.elem_count(), piece, &|start, output: &mut Sink<U>| {
            let mut wide = Scratch::new();
            let wide = wide.written(output.len(), |wide| write(start, wide));
            append(bytemuck::cast_slice(wide), output);
        })?;
        Ok(Tensor::from_vec(all, shape, &Device::Cpu)?)
    }

    match (dtype, T::DTYPE) {
        (DType::BF16, DType::F32) => narrowed::<T, bf16>(shape, piece, write),
        (DType::F16, DType::F32) => narrowed::<T, f16>(shape, piece, write),
        _ => Ok(Tensor::from_vec(written(shape.elem_count(), piece, write)?, shape, &Device::Cpu)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_rounded_as_the_half_crate_does() {
        let lows = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        let bits = (0..1 << 16).flat_map(|high| lows.map(|low| high << 16 | low));
        let wide = Vec::from_iter(bits.map(f32::from_bits));
        let narrow = written(wide.len(), 1001, &|start, output| {
            append::<bf16>(&wide[start..][..output.len()], output);
        });
        for (wide, narrow) in wide.into_iter().zip(narrow.unwrap()) {
            assert_eq!(narrow.to_bits(), bf16::from_f32(wide).to_bits(), "{wide}");
        }
    }
}

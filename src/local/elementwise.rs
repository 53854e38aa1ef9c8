//! Runs a function over CPU tensors of one shape and any strides.
//!
//! candle's own elementwise ops spin in one pool for the whole process, which ranks would fight
//! over. These run in the rank's pool.

use std::mem::MaybeUninit;

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use smallvec::SmallVec;

use super::floats::{Floats, append, gather};
use super::host::{View, whole_storage};
use super::memory::{GRAIN, Scratch, Sink, prefetch_run, written};
use super::number::Number;
use super::real::Real;
use super::stored::Stored;
use super::strides::{Axis, merged};
use crate::error::Result;

/// Works on matching runs of the inputs and the output.
pub(crate) type Function<'a, T, U, const N: usize> = &'a (dyn Fn([&[T]; N], &mut Sink<U>) + Sync);

pub(crate) fn map<T: Number, U: Number, const N: usize>(
    inputs: [&Tensor; N],
    function: Function<T, U, N>,
) -> Result<Tensor> {
    let views: SmallVec<[View<T>; N]> =
        inputs.iter().map(|input| whole_storage(input)).collect::<Result<_>>()?;
    let sources: [_; N] = std::array::from_fn(|at| Strided::new(&views[at], inputs[at]));
    let output = written(inputs[0].elem_count(), GRAIN, &|start, output| {
        let (mut copies, len) = ([(); N].map(|()| Scratch::new()), output.len());
        let mut copies = copies.iter_mut();
        let runs = sources.each_ref().map(|source| match copies.next() {
            Some(copy) if !source.is_contiguous() => {
                &*copy.written(len, |copy| source.append(start, len, copy))
            }
            _ => &source.storage[source.offset + start..][..len],
        });
        function(runs, output);
    })?;
    Ok(Tensor::from_vec(output, inputs[0].shape(), &Device::Cpu)?)
}

/// [`map`] for floats of one dtype, which the result has too. `function` sees 16-bit floats as f32.
pub(crate) fn map_floats<T: Real, const N: usize>(
    inputs: [&Tensor; N],
    function: Function<T, T, N>,
) -> Result<Tensor> {
    const SOME: usize = 512;
    fn widened<T: Real, U: Stored<Wide = f32>, const N: usize>(
        runs: [Floats<T>; N],
        function: Function<T, T, N>,
        output: &mut Sink<U>,
    ) {
        let (mut copies, mut wide) = ([(); N].map(|()| Scratch::new()), Scratch::new());
        // A little at a time, so that memory is read and written at once.
        for start in (0..output.len()).step_by(SOME) {
            let (mut copies, len) = (copies.iter_mut(), SOME.min(output.len()));
            let runs = runs.map(|run| run.run(start, len, copies.next().expect("each has one")));
            append(bytemuck::cast_slice(wide.written(len, |wide| function(runs, wide))), output);
        }
    }

    match (inputs[0].dtype(), T::DTYPE) {
        (DType::BF16, DType::F32) => {
            map::<_, bf16, N>(inputs, &|runs, y| widened(runs.map(Floats::BF16), function, y))
        }
        (DType::F16, DType::F32) => {
            map::<_, f16, N>(inputs, &|runs, y| widened(runs.map(Floats::F16), function, y))
        }
        _ => map(inputs, function),
    }
}

/// The elements of a view, in row-major order.
pub(super) struct Strided<'a, T> {
    storage: &'a [T],
    offset: usize,
    outer: SmallVec<[Axis<1>; 6]>,
    inner: Axis<1>,
}

impl<'a, T: Number> Strided<'a, T> {
    /// `storage` is all that is behind `x`.
    pub fn new(storage: &'a [T], x: &Tensor) -> Self {
        let mut outer = merged(x.dims(), [x.stride()]);
        let inner = outer.pop().unwrap_or((1, [1]));
        Self { storage, offset: x.layout().start_offset(), outer, inner }
    }

    fn is_contiguous(&self) -> bool {
        self.outer.is_empty() && self.inner.1 == [1]
    }

    /// Copies `len` of them from the `start`-th.
    pub fn append(&self, start: usize, len: usize, output: &mut Sink<T>) {
        if self.is_contiguous() {
            output.map(&self.storage[self.offset + start..][..len], |x| x);
            return;
        }
        let (width, [step]) = self.inner;
        let (height, [pitch]) = self.outer.last().copied().unwrap_or((1, [0]));
        let (mut at, end) = (start, start + len);
        while at < end {
            let (row, column) = (at / width, at % width);
            let place = |(rest, offset), &(len, [stride]): &Axis<1>| {
                (rest / len, offset + rest % len * stride)
            };
            let (_, offset) = self.outer.iter().rfold((row, self.offset + column * step), place);
            // Rows may be short, so the whole ones of a matrix go together.
            let run = (end - at).min(width - column);
            let rows =
                if run < width { 1 } else { ((end - at) / width).min(height - row % height) };
            let from = |row: usize| &self.storage[offset + row * pitch..];
            // SAFETY: each arm writes all of every row.
            unsafe {
                output.put(rows * run, |to| {
                    let rows = (0..).map(from).take(rows).zip(to.chunks_exact_mut(run));
                    match step {
                        0 => rows.for_each(|(from, to)| to.fill(MaybeUninit::new(from[0]))),
                        1 => rows.for_each(|(from, to)| {
                            prefetch_run(from.as_ptr().wrapping_add(8 * pitch), run);
                            to.write_copy_of_slice(&from[..run]);
                        }),
                        _ => rows.for_each(|(from, to)| gather(from, step, to, MaybeUninit::new)),
                    }
                })
            };
            at += rows * run;
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Tensor};

    use crate::local::binary::Binary;
    use crate::local::cast::cast;
    use crate::local::copy::{compact, join, pad};
    use crate::local::matmul::tests::{assert_exact, elements};
    use crate::local::reduce::reduce;
    use crate::local::unary::Unary;
    use crate::sharding::ReduceOp;

    /// Views of `[7, 131, 53]`, which tasks cut in the middle of rows.
    fn views(dtype: DType) -> Vec<Tensor> {
        let make = |dims: &[usize]| {
            let values = (0..dims.iter().product()).map(|at: usize| (at * 7 % 251) as f32 / 8.);
            let all = Tensor::from_iter(values, &Device::Cpu).unwrap();
            all.reshape(dims).unwrap().to_dtype(dtype).unwrap()
        };
        let views = [
            make(&[8, 131, 53]).narrow(0, 1, 7),
            make(&[7, 140, 60]).narrow(1, 2, 131).and_then(|x| x.narrow(2, 3, 53)),
            make(&[131, 7, 53]).transpose(0, 1),
            make(&[53, 131, 7]).transpose(0, 2),
            make(&[7, 131, 53, 2]).get_on_dim(3, 1),
            make(&[7, 131, 1]).broadcast_as((7, 131, 53)),
            make(&[7, 1, 53]).broadcast_as((7, 131, 53)),
            make(&[]).broadcast_as((7, 131, 53)),
        ];
        views.map(Result::unwrap).into()
    }

    #[test]
    fn copies_and_joins_of_views_are_candles() {
        for dtype in [DType::U8, DType::BF16, DType::F32, DType::I64] {
            let views = views(dtype);
            for x in &views {
                assert_exact(&compact(x).unwrap(), elements(x), "copy");
            }
            for dim in 0..3 {
                let joined = Tensor::cat(&views, dim).unwrap();
                assert_exact(&join(&views, dim).unwrap(), elements(&joined), "join");
                let padded = views[2].pad_with_zeros(dim, 2, 1).unwrap();
                assert_exact(&pad(&views[2], dim, [2, 1]).unwrap(), elements(&padded), "pad");
            }
        }
    }

    #[test]
    fn narrow_floats_are_widened_and_rounded_once() {
        for dtype in [DType::BF16, DType::F16] {
            for [x, y] in views(dtype).array_windows() {
                let (a, b) = (elements(x), elements(y));
                let each =
                    |f: fn(f64, f64) -> f64| a.iter().zip(&b).map(|(&a, &b)| f(a, b)).collect();
                assert_exact(&Binary::Mul.apply(x, y).unwrap(), each(|a, b| a * b), "mul");
                assert_exact(&Unary::Sqr.apply(x).unwrap(), each(|a, _| a * a), "sqr");
                assert_exact(&Unary::Sqr.backward(x, y).unwrap(), each(|g, x| 2. * g * x), "slope");
                let wide = cast(x, DType::F32).unwrap();
                assert_exact(&wide, a.clone(), "widen");
                let squares = cast(&wide.sqr().unwrap(), dtype).unwrap();
                assert_exact(&squares, each(|a, _| a * a), "round");
                for dim in 0..3 {
                    let sums = elements(&x.to_dtype(DType::F64).unwrap().sum(dim).unwrap());
                    assert_exact(&reduce(x, &[dim], ReduceOp::Sum, 1.).unwrap(), sums, "sum");
                }
            }
        }
    }
}

//! Average and max pooling, one dim after another.

use std::ops::Range;

use candle_core::{DType, ToUsize2};

use super::resample::{Plan, Resample, linear_resample};
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_floats, check_numbers};
use crate::error::{Result, ensure};
use crate::register;
use crate::rules::boundary::LIMIT;
use crate::tensor::{ShardTensor, Spec};

macro_rules! pool {
    ($doc:literal, $type:ident, $count:expr, $whole:ident) => {
        #[doc = $doc]
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct $type {
            /// The dim.
            pub dim: usize,
            /// The rows in a window.
            pub kernel: usize,
            /// The rows from one window to the next.
            pub stride: usize,
        }

        impl Resample for $type {
            fn dim(&self) -> usize {
                self.dim
            }

            fn result_len(&self, len: usize) -> usize {
                (len - self.kernel) / self.stride + 1
            }

            fn window(&self, _: usize, row: usize) -> Range<i64> {
                (row * self.stride) as i64..(row * self.stride + self.kernel) as i64
            }

            // A power of two keeps the sum in range, and rounds nothing.
            fn weight(&self, _: usize, _: usize, _: usize) -> f64 {
                1. / usize::next_power_of_two($count(self.kernel)) as f64
            }

            fn divisor(&self) -> f64 {
                $count(self.kernel) as f64 * self.weight(0, 0, 0)
            }
        }

        impl $type {
            fn over(x: &ShardTensor, windows: &[(usize, usize)]) -> Result<ShardTensor> {
                x.each_spatial_dim(Self::NAME, windows, |x, dim, (kernel, stride)| {
                    let op = Self { dim, kernel, stride };
                    op.check(&[x.spec()])?;
                    // A window over all ranks' rows is a reduction, for which no rank needs them all.
                    if kernel == x.dims()[dim] { x.$whole(dim) } else { call(op, &[x]) }
                })
            }
        }
    };
}
pool!("The mean of each window along a dim.", AvgPool, |kernel: usize| kernel, mean_keepdim);
pool!("The maximum of each window along a dim.", MaxPool, |_| 1usize, first_max);

fn check_window(op: &'static str, x: &Spec, [dim, kernel, stride]: [usize; 3]) -> Result<()> {
    let (dims, len) = (x.dims(), x.dims().get(dim).copied().unwrap_or(0));
    ensure!(
        (1..=len).contains(&kernel),
        op,
        "a window of {kernel} does not fit dim {dim} of {dims:?}"
    );
    ensure!((1..=LIMIT).contains(&stride), op, "the stride cannot be {stride}");
    Ok(())
}

impl AvgPool {
    fn fits(&self, x: &Spec) -> Result<()> {
        check_floats(Self::NAME, &[x], 1)?;
        check_window(Self::NAME, x, [self.dim, self.kernel, self.stride])
    }
}

linear_resample!(AvgPool, "avg_pool");

impl Op for MaxPool {
    const NAME: &str = "max_pool";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_numbers(Self::NAME, inputs, 1)?;
        check_window(Self::NAME, inputs[0], [self.dim, self.kernel, self.stride])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        if backward.is_recorded() {
            let (&Self { dim, kernel, stride }, x) = (self, backward.input(0)?);
            let taps = x.with_edge(None).unfold(dim, kernel, stride)?.argmax(x.rank())?;
            let starts = (taps.spec().positions_along(dim, DType::I64)? * stride as f64)?;
            let winners = taps.to_dtype(DType::I64)?.broadcast_add(&starts)?;
            return backward
                .each(|_| x.zeros_like()?.scatter_add(&winners, &backward.grad()?, dim));
        }
        let Plan { input, result, fetch, taps } = Plan::new(self, backward.spec(0)?)?;
        let rows = fetch.forward(&backward.input(0)?.moved(&input)?.local)?;
        let of_rows =
            taps.max_backward(&backward.grad()?.moved(&result)?.local, &rows, self.dim)?;
        Ok(vec![Some(ShardTensor::from_sums(&fetch.reverse(&of_rows)?, input)?)])
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

fn maximum(op: &MaxPool, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let Plan { input, result, fetch, taps } = Plan::new(op, inputs[0].spec())?;
    let rows = fetch.forward(&inputs[0].moved(&input)?.local)?;
    Ok(ShardTensor::from_share(taps.max(&rows, op.dim)?, result)?.into())
}

register!(Handler::new("halo", maximum));

impl ShardTensor {
    /// The maximum whose gradient goes to the first row that has it, as a pool's does.
    fn first_max(&self, dim: usize) -> Result<Self> {
        self.gather(&self.argmax_keepdim(dim)?, dim)
    }
}

macro_rules! methods {
    ($type:ident, $what:literal, $one:ident, $two:ident, $strided:ident, $three:ident) => {
        impl ShardTensor {
            #[doc = concat!("The ", $what, " of each window of `[batch, channels, length]`.")]
            /// Rows that fill no window are dropped. Communicates where a window spans ranks.
            #[track_caller]
            pub fn $one(&self, kernel: usize, stride: usize) -> Result<Self> {
                $type::over(self, &[(kernel, stride)])
            }

            #[doc = concat!("The ", $what, " of each tile of `[batch, channels, height, width]`.")]
            /// Rows that fill no tile are dropped. Communicates where a tile spans ranks.
            #[track_caller]
            pub fn $two(&self, size: impl ToUsize2) -> Result<Self> {
                let size = size.to_usize2();
                self.$strided(size, size)
            }

            #[doc = concat!("The ", $what, " of each window of `[batch, channels, height, width]`.")]
            /// Rows that fill no window are dropped. Communicates where a window spans ranks.
            #[track_caller]
            pub fn $strided<T: ToUsize2>(&self, kernel: T, stride: T) -> Result<Self> {
                let (kernel, stride) = (kernel.to_usize2(), stride.to_usize2());
                $type::over(self, &[(kernel.0, stride.0), (kernel.1, stride.1)])
            }

            #[doc = concat!("The ", $what, " of each cube of `[batch, channels, depth, height, width]`.")]
            /// Rows that fill no cube are dropped. Communicates where a cube spans ranks.
            #[track_caller]
            pub fn $three(&self, kernel: usize, stride: usize) -> Result<Self> {
                $type::over(self, &[(kernel, stride); 3])
            }
        }
    };
}
methods!(AvgPool, "mean", avg_pool1d, avg_pool2d, avg_pool2d_with_stride, avg_pool3d);
methods!(MaxPool, "maximum", max_pool1d, max_pool2d, max_pool2d_with_stride, max_pool3d);

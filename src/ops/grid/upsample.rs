//! Resizes a grid, one dim after another.

use std::ops::Range;

use super::resample::{Resample, linear_resample};
use crate::dispatch::{Op, call, check_floats};
use crate::error::{Result, ensure};
use crate::rules::boundary::LIMIT;
use crate::tensor::{ShardTensor, Spec};

fn check_resize(op: &'static str, x: &Spec, dim: usize, len: usize) -> Result<()> {
    let fits = x.dims().get(dim).is_some_and(|&len| len > 0) && (1..=LIMIT).contains(&len);
    ensure!(fits, op, "cannot resize dim {dim} of {:?} to {len} rows", x.dims());
    Ok(())
}

/// Resizes a dim by repeating or dropping rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UpsampleNearest {
    /// The dim.
    pub dim: usize,
    /// Its new length.
    pub len: usize,
}

impl UpsampleNearest {
    fn fits(&self, x: &Spec) -> Result<()> {
        check_resize(Self::NAME, x, self.dim, self.len)
    }

    fn over(x: &ShardTensor, lens: &[usize]) -> Result<ShardTensor> {
        x.each_spatial_dim(Self::NAME, lens, |x, dim, len| call(Self { dim, len }, &[x]))
    }
}

impl Resample for UpsampleNearest {
    fn dim(&self) -> usize {
        self.dim
    }

    fn result_len(&self, _: usize) -> usize {
        self.len
    }

    fn window(&self, len: usize, row: usize) -> Range<i64> {
        // In floats, to pick the rows that candle does.
        let source = ((row as f64 * (len as f64 / self.len as f64)) as usize).min(len - 1) as i64;
        source..source + 1
    }
}

linear_resample!(UpsampleNearest, "upsample_nearest");

/// Resizes a dim by interpolating between neighbors.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UpsampleLinear {
    /// The dim.
    pub dim: usize,
    /// Its new length.
    pub len: usize,
    /// Whether the centers of the first and the last row stay in place, or else their outer edges.
    pub align_corners: bool,
    /// The rows of the result for each of the input, if that is not the ratio of their lengths.
    pub scale: Option<f64>,
}

impl UpsampleLinear {
    fn fits(&self, x: &Spec) -> Result<()> {
        check_floats(Self::NAME, &[x], 1)?;
        check_resize(Self::NAME, x, self.dim, self.len)
    }

    /// Where a row of the result lies among those of the input.
    fn position(&self, len: usize, row: usize) -> f64 {
        let (from, to, row) = (len as f64, self.len as f64, row as f64);
        match self.align_corners {
            true => row * (from - 1.) / (to - 1.).max(1.),
            false => {
                let center =
                    self.scale.map_or((row + 0.5) * from / to, |scale| (row + 0.5) / scale);
                (center - 0.5).max(0.)
            }
        }
    }
}

impl Resample for UpsampleLinear {
    fn dim(&self) -> usize {
        self.dim
    }

    fn result_len(&self, _: usize) -> usize {
        self.len
    }

    fn window(&self, len: usize, row: usize) -> Range<i64> {
        let below = self.position(len, row) as i64;
        below..below + 2
    }

    fn weight(&self, len: usize, row: usize, tap: usize) -> f64 {
        let beyond = self.position(len, row).fract();
        if tap == 0 { 1. - beyond } else { beyond }
    }

    fn middle(&self, len: usize, row: usize) -> i64 {
        self.position(len, row).round() as i64
    }
}

linear_resample!(UpsampleLinear, "upsample_linear");

impl ShardTensor {
    /// Resizes `[batch, channels, length]` by repeating or dropping rows. They stay on their ranks,
    /// so it communicates no values unless the dim is scattered.
    #[track_caller]
    pub fn upsample_nearest1d(&self, length: usize) -> Result<Self> {
        UpsampleNearest::over(self, &[length])
    }

    /// Resizes `[batch, channels, height, width]` and communicates as
    /// [`upsample_nearest1d`](Self::upsample_nearest1d) does.
    #[track_caller]
    pub fn upsample_nearest2d(&self, height: usize, width: usize) -> Result<Self> {
        UpsampleNearest::over(self, &[height, width])
    }

    /// Resizes `[batch, channels, depth, height, width]` and communicates as
    /// [`upsample_nearest1d`](Self::upsample_nearest1d) does.
    #[track_caller]
    pub fn upsample_nearest3d(&self, depth: usize, height: usize, width: usize) -> Result<Self> {
        UpsampleNearest::over(self, &[depth, height, width])
    }

    /// [`upsample_nearest1d`](Self::upsample_nearest1d), and communicates as that does.
    #[track_caller]
    pub fn interpolate1d(&self, length: usize) -> Result<Self> {
        self.upsample_nearest1d(length)
    }

    /// [`upsample_nearest2d`](Self::upsample_nearest2d), and communicates as that does.
    #[track_caller]
    pub fn interpolate2d(&self, height: usize, width: usize) -> Result<Self> {
        self.upsample_nearest2d(height, width)
    }

    /// Resizes `[batch, channels, height, width]` by bilinear interpolation. Communicates a row
    /// across each edge of a share.
    #[track_caller]
    pub fn upsample_bilinear2d(
        &self,
        height: usize,
        width: usize,
        align_corners: bool,
    ) -> Result<Self> {
        self.each_spatial_dim(UpsampleLinear::NAME, &[height, width], |x, dim, len| {
            call(UpsampleLinear { dim, len, align_corners, scale: None }, &[x])
        })
    }

    /// [`upsample_bilinear2d`](Self::upsample_bilinear2d) by factors, with the lengths rounded down.
    /// Communicates as that does.
    #[track_caller]
    pub fn upsample_bilinear2d_with_scale(
        &self,
        height: f64,
        width: f64,
        align_corners: bool,
    ) -> Result<Self> {
        const OP: &str = UpsampleLinear::NAME;
        self.check_spatial(OP, 2)?;
        let lens = [(2, height), (3, width)]
            .map(|(dim, scale)| (self.dims()[dim] as f64 * scale) as usize);
        // As in candle, factors that change no length change nothing.
        if lens == self.dims()[2..] {
            return Ok(self.clone());
        }
        self.each_spatial_dim(OP, &[height, width], |x, dim, scale| {
            call(
                UpsampleLinear { dim, len: lens[dim - 2], align_corners, scale: Some(scale) },
                &[x],
            )
        })
    }
}

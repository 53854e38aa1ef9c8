//! Functions that candle's models call, composed of ops.

use candle_core::D;

use crate::error::{Result, ensure};
use crate::local::dims::with_len;
use crate::local::number::accumulator;
use crate::ops::operand::Beside;
use crate::tensor::ShardTensor;

/// Which two elements of the last dim a rotary embedding turns together.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pairs {
    /// One from each half.
    Halves,
    Neighbors,
}

impl ShardTensor {
    /// This where it is above zero, and times a slope, which broadcasts, elsewhere.
    #[track_caller]
    pub(crate) fn prelu(&self, slope: &Self) -> Result<Self> {
        let x = self.reduced()?;
        x.gt(0)?.where_cond(&x, &x.broadcast_mul(slope)?)
    }

    #[track_caller]
    pub(crate) fn leaky_relu(&self, slope: f64) -> Result<Self> {
        self.prelu(&slope.beside("leaky_relu", self)?)
    }

    /// `x tanh(log(1 + exp(x)))`.
    #[track_caller]
    pub(crate) fn mish(&self) -> Result<Self> {
        let x = self.to_dtype(accumulator(self.dtype()))?;
        // Beyond this the tanh is 1, and the exponential would overflow.
        x.mul(&(x.minimum(40)?.exp()? + 1.)?.log()?.tanh()?)?.to_dtype(self.dtype())
    }

    /// The SiLU of the first half of the last dim, times the second half.
    #[track_caller]
    pub(crate) fn swiglu(&self) -> Result<Self> {
        let half = self.dim(D::Minus1)?.div_ceil(2);
        let rest = self.narrow(D::Minus1, half, self.dim(D::Minus1)? - half)?;
        self.narrow(D::Minus1, 0, half)?.silu()?.mul(&rest)
    }

    /// Turns pairs of the last of four dims by an angle for each row of the dim `tokens`. The tables
    /// are `[tokens or more, pairs]`, perhaps after the batch.
    #[track_caller]
    pub(crate) fn rope(&self, tables: [&Self; 2], tokens: usize, pairs: Pairs) -> Result<Self> {
        let ((batch, _, _, width), dims) = (self.dims4()?, self.dims());
        let table = |table: &Self| {
            let fits = match *table.dims() {
                [rows, half] => rows >= dims[tokens] && 2 * half == width,
                [each, rows, half] => each == batch && rows >= dims[tokens] && 2 * half == width,
                _ => false,
            };
            ensure!(fits, "rope", "a table {:?} does not fit the tokens {dims:?}", table.dims());
            let lead = if table.rank() == 3 { batch } else { 1 };
            let shape = with_len(&[lead, 1, 1, width / 2], tokens, dims[tokens]);
            table.narrow(D::Minus2, 0, dims[tokens])?.reshape(shape)
        };
        let (cos, sin, dim) =
            (table(tables[0])?, table(tables[1])?, if pairs == Pairs::Halves { 3 } else { 4 });
        let x = self.reshape(with_len(&[&dims[..3], &[width / 2; 2]].concat(), dim, 2))?;
        let (a, b) = (x.get_on_dim(dim, 0)?, x.get_on_dim(dim, 1)?);
        let first = a.broadcast_mul(&cos)?.sub(&b.broadcast_mul(&sin)?)?;
        let second = a.broadcast_mul(&sin)?.add(&b.broadcast_mul(&cos)?)?;
        Self::stack(&[first, second], dim)?.reshape(dims)
    }

    /// Lays each `side²` channels of `[batch, channels, height, width]` out as a tile.
    #[track_caller]
    pub(crate) fn pixel_shuffle(&self, side: usize) -> Result<Self> {
        let (batch, channels, height, width) = self.dims4()?;
        let fits = side > 0 && channels.is_multiple_of(side.saturating_mul(side));
        ensure!(fits, "pixel_shuffle", "{channels} channels make no tiles with a side of {side}");
        let tiles = self.reshape((batch, channels / side / side, side, side, height, width))?;
        tiles.permute((0, 1, 4, 2, 5, 3))?.flatten(4, 5)?.flatten(2, 3)
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    #[track_caller]
    pub(crate) fn pixel_unshuffle(&self, side: usize) -> Result<Self> {
        let (batch, channels, height, width) = self.dims4()?;
        let fits = side > 0 && height.is_multiple_of(side) && width.is_multiple_of(side);
        ensure!(fits, "pixel_unshuffle", "{height} x {width} makes no tiles with a side of {side}");
        let tiles = self.reshape((batch, channels, height / side, side, width / side, side))?;
        tiles.permute((0, 1, 3, 5, 2, 4))?.flatten(1, 3)
    }
}

//! Fourier transforms, one dim after another. candle has no complex dtype, so a complex tensor has
//! a last dim of 2, as `torch.view_as_real` gives it.
//!
//! Along a sharded dim, an all-to-all gives each rank some whole lines, and a second brings the
//! results back. So a transform keeps its input's placements.

use candle_core::{DType, Shape, Tensor};

use super::lines::transpose;
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, Outputs, call, check_floats};
use crate::error::{Result, ensure};
use crate::local::copy::reshape;
use crate::local::dims::with_len;
use crate::local::fft::Transform;

use crate::register;
use crate::sharding::{Along, Split};
use crate::tensor::{ShardTensor, Spec};

/// A Fourier transform along one dim, between a signal and some or all of its frequencies.
#[derive(Debug)]
#[non_exhaustive]
pub struct Fft {
    /// The dim.
    pub dim: usize,
    transform: Transform,
}

impl Fft {
    /// Whether it goes from the frequencies to the signal.
    pub fn is_inverse(&self) -> bool {
        self.transform.inverse
    }

    /// Whether the signal is real.
    pub fn is_real(&self) -> bool {
        self.transform.real
    }

    /// The dims of an input, without that of the pairs.
    fn grid<'a>(&self, dims: &'a [usize]) -> &'a [usize] {
        let real = self.transform.real && !self.transform.inverse;
        if real { dims } else { &dims[..dims.len() - 1] }
    }

    fn result_dims(&self, input: &[usize], len: usize) -> Vec<usize> {
        let mut dims = with_len(self.grid(input), self.dim, len);
        dims.extend(Some(self.transform.result()[1]).filter(|&parts| parts == 2));
        dims
    }

    /// Lets `transform` work on a tensor as `[lines, length, 1 or 2]`.
    fn on_lines(
        &self,
        x: &Tensor,
        transform: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (grid, dim) = (self.grid(x.dims()), self.dim);
        let [before, after] = [&grid[..dim], &grid[dim + 1..]].map(|dims| dims.iter().product());
        let parts = 1 + x.rank() - grid.len();
        let lines = reshape(x, &[before, grid[dim], after, parts])?.transpose(1, 2)?;
        let lines = transform(&reshape(&lines, &[before * after, grid[dim], parts])?)?;
        let (_, len, parts) = lines.dims3()?;
        let result = reshape(&lines, &[before, after, len, parts])?.transpose(1, 2)?;
        reshape(&result, &self.result_dims(x.dims(), len))
    }
}

impl Op for Fft {
    const NAME: &str = "fft";

    fn cast(&self) -> Cast {
        Cast::Widen
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 1)?;
        let (dims, dim, Transform { len, real, inverse, .. }) =
            (inputs[0].dims(), self.dim, self.transform);
        ensure!(
            (real && !inverse) || dims.last() == Some(&2),
            Self::NAME,
            "a complex tensor has a last dim of 2, but got shape {dims:?}"
        );
        ensure!(
            len > 0 && self.grid(dims).get(dim).is_some_and(|&len| len > 0),
            Self::NAME,
            "there is no signal along dim {dim} of {:?}",
            self.grid(dims)
        );
        let (mesh, result) = (inputs[0].mesh(), self.result_dims(dims, self.transform.result()[0]));
        Spec::new(result, inputs[0].dtype(), mesh, mesh.replicated()).map(drop)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(
            self.result_dims(inputs[0].dims(), self.transform.result()[0]).into(),
            inputs[0].dtype(),
        )])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let transform = Transform { inverse: !self.transform.inverse, ..self.transform };
        Ok(vec![Some(call(Self { dim: self.dim, transform }, &[&backward.grad()?])?)])
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

fn by_transposes(op: &Fft, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (x, dim, len) = (inputs[0], op.dim, op.transform.result()[0]);
    let pairs = op.grid(x.dims()).len();
    let x = x.redistribute(x.sharding().reduced().map(|along| match along.sharded()? {
        (sharded, split) if sharded == dim => Some(Along::shard(dim, split.as_ranges())),
        (sharded, _) => (sharded == pairs).then_some(Along::REPLICATE),
    }))?;
    let mut sharding = x.sharding().clone();
    let share = match x.sharding().sharded(dim) {
        None => op.on_lines(&x.local, |lines| op.transform.apply(lines))?,
        Some((axis, held)) => {
            let comm = x.mesh().axis_comm(axis)?;
            let owned =
                if len == held.len() { held.clone() } else { Split::even(len, comm.size()) };
            sharding = sharding.with_split(dim, owned.clone());
            op.on_lines(&x.local, |lines| {
                let even = Split::even(lines.dims()[0], comm.size());
                let whole = op.transform.apply(&transpose(comm, lines, (1, held), &even)?)?;
                transpose(comm, &whole, (0, &even), &owned)
            })?
        }
    };
    let spec = Spec::new(op.result_dims(x.dims(), len), x.dtype(), x.mesh(), sharding)?;
    Ok(ShardTensor::from_share(share, spec)?.into())
}

/// A single line cannot be divided among ranks, so transforming it is a gather, and is announced as one.
fn has_lines_to_divide(op: &Fft, specs: &[&Spec]) -> bool {
    let grid = op.grid(specs[0].dims());
    grid.iter().product::<usize>() != grid[op.dim] || specs[0].sharding().axis_of(op.dim).is_none()
}

register!(
    Handler::new("transposes", by_transposes).when(has_lines_to_divide),
    Handler::whole(|op: &Fft, x| Ok(vec![op.on_lines(x[0], |lines| op.transform.apply(lines))?])),
);

impl ShardTensor {
    /// The first `modes.0` and the last `modes.1` frequencies along a dim.
    #[track_caller]
    pub(crate) fn spectrum(&self, dim: usize, real: bool, modes: (usize, usize)) -> Result<Self> {
        let transform =
            Transform { len: self.len_of(dim), real, modes, inverse: false, weighted: false };
        call(Fft { dim, transform }, &[self])
    }

    /// The signal of `len` rows that has these frequencies alone, of which `high` are the last.
    #[track_caller]
    pub(crate) fn signal(&self, dim: usize, real: bool, len: usize, high: usize) -> Result<Self> {
        let modes = (self.len_of(dim) - high, high);
        call(
            Fft { dim, transform: Transform { len, real, modes, inverse: true, weighted: true } },
            &[self],
        )
    }

    fn len_of(&self, dim: usize) -> usize {
        self.dims().get(dim).copied().unwrap_or(0)
    }

    /// The unscaled Fourier transform along a dim of a complex tensor, whose last dim holds the
    /// real and imaginary parts. Communicates twice if the dim is sharded.
    #[track_caller]
    pub fn fft(&self, dim: usize) -> Result<Self> {
        self.spectrum(dim, false, (self.len_of(dim), 0))
    }

    /// The inverse of [`fft`](Self::fft), and communicates as that does.
    #[track_caller]
    pub fn ifft(&self, dim: usize) -> Result<Self> {
        self.signal(dim, false, self.len_of(dim), 0)
    }

    /// The first `len / 2 + 1` frequencies along a dim of a real tensor, with a new last dim for
    /// their real and imaginary parts. Communicates twice if the dim is sharded.
    #[track_caller]
    pub fn rfft(&self, dim: usize) -> Result<Self> {
        self.spectrum(dim, true, (self.len_of(dim) / 2 + 1, 0))
    }

    /// The inverse of [`rfft`](Self::rfft), for a signal of `len` rows. Missing frequencies are
    /// zero, and surplus ones are dropped. Communicates twice if the dim is sharded.
    #[track_caller]
    pub fn irfft(&self, len: usize, dim: usize) -> Result<Self> {
        match self.len_of(dim) > len / 2 + 1 {
            true => self.narrow(dim, 0, len / 2 + 1)?.signal(dim, true, len, 0),
            false => self.signal(dim, true, len, 0),
        }
    }

    /// [`rfft`](Self::rfft) along the last of `dims`, and [`fft`](Self::fft) along the others.
    /// Communicates as they do.
    #[track_caller]
    pub fn rfftn(&self, dims: &[usize]) -> Result<Self> {
        let (last, others) = split_dims(dims)?;
        others.iter().try_fold(self.rfft(last)?, |x, &dim| x.fft(dim))
    }

    /// The inverse of [`rfftn`](Self::rfftn), for a signal of `len` rows along the last of `dims`.
    /// Communicates as that does.
    #[track_caller]
    pub fn irfftn(&self, len: usize, dims: &[usize]) -> Result<Self> {
        let (last, others) = split_dims(dims)?;
        others.iter().try_fold(self.clone(), |x, &dim| x.ifft(dim))?.irfft(len, last)
    }
}

fn split_dims(dims: &[usize]) -> Result<(usize, &[usize])> {
    let distinct = (0..dims.len()).all(|at| !dims[..at].contains(&dims[at]));
    ensure!(
        distinct && !dims.is_empty(),
        Fft::NAME,
        "needs one or more distinct dims, but got {dims:?}"
    );
    Ok((dims[dims.len() - 1], &dims[..dims.len() - 1]))
}

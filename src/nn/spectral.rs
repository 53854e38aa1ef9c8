//! The layer of a Fourier neural operator.

use super::module::Module;
use super::param::Param;
use super::weights::{Init, Weights};
use crate::error::{Result, ensure};
use crate::tensor::ShardTensor;

const OP: &str = "spectral_conv";

/// Mixes the channels of the lowest frequencies of `[batch, channels, spatial dims..]`, and drops
/// the others. They are dropped as each dim is transformed, so few travel.
///
/// For `modes` of `[a, b, c]`, the `weight` is `[inputs, outputs, 2a, 2b, c, 2]`. Along every dim but
/// the last it has the first `a` frequencies and then the last `a`; the final dim holds real and
/// imaginary parts.
#[derive(Clone, Debug)]
pub struct SpectralConv {
    weight: Param,
    /// For each spatial dim, how many of the first and of the last frequencies are kept.
    modes: Vec<(usize, usize)>,
}

impl SpectralConv {
    /// A layer between so many channels, with a number of modes for each spatial dim. Does not
    /// communicate.
    pub fn new(inputs: usize, outputs: usize, modes: &[usize], weights: &Weights) -> Result<Self> {
        ensure!(
            !modes.is_empty() && !modes.contains(&0),
            OP,
            "each dim needs a mode, but got {modes:?}"
        );
        let mut modes: Vec<_> = modes.iter().map(|&modes| (modes, modes)).collect();
        modes.iter_mut().last().into_iter().for_each(|last| last.1 = 0);
        let kept = modes.iter().map(|&(low, high)| low.saturating_add(high));
        let dims: Vec<usize> = [inputs, outputs].into_iter().chain(kept).chain([2]).collect();
        Ok(Self { weight: weights.get(dims, "weight", Init::for_fan_in(inputs))?, modes })
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// For each mode, the complex product of `[batch, inputs]` and `[inputs, outputs]`.
    fn mix(&self, spectrum: &ShardTensor) -> Result<ShardTensor> {
        let pairs = spectrum.rank() - 1;
        let modes_first: Vec<usize> = (2..pairs).chain([0, 1]).collect();
        let parts = |x: &ShardTensor| {
            let part = |part| x.get_on_dim(pairs, part)?.permute(modes_first.clone());
            Result::<_>::Ok((part(0)?, part(1)?))
        };
        let ((a, b), (c, d)) = (parts(spectrum)?, parts(&self.weight.tensor())?);
        let product = [a.matmul(&c)?.sub(&b.matmul(&d)?)?, a.matmul(&d)?.add(&b.matmul(&c)?)?];
        let modes_last = [pairs - 2, pairs - 1].into_iter().chain(0..pairs - 2).chain([pairs]);
        ShardTensor::stack(&product, pairs)?.permute(modes_last.collect::<Vec<_>>())
    }
}

impl Module for SpectralConv {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let (dims, last, inputs) = (x.dims(), self.modes.len() + 1, self.weight.tensor().dims()[0]);
        let has = |dim: usize| if dim == last { dims[dim] / 2 + 1 } else { dims[dim] };
        let kept = || (2..last + 1).zip(self.modes.iter().copied());
        ensure!(
            dims.len() == last + 1
                && dims[1] == inputs
                && kept().all(|(dim, (low, high))| low + high <= has(dim)),
            OP,
            "shape {dims:?} does not have the {inputs} channels and the frequencies of {:?}",
            self.weight
        );
        let spectrum = kept()
            .rev()
            .try_fold(x.clone(), |x, (dim, modes)| x.spectrum(dim, dim == last, modes))?;
        kept().try_fold(self.mix(&spectrum)?, |x, (dim, (_, high))| {
            x.signal(dim, dim == last, dims[dim], high)
        })
    }
}

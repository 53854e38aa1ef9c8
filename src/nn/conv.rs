//! Convolutional layers.

use super::module::Module;
use super::param::Param;
use super::weights::{Init, Weights};
use crate::error::{Result, ensure};
use crate::ops;
use crate::rules::boundary::Boundary;
use crate::tensor::ShardTensor;

/// The settings of a [`Conv`]. They start as PyTorch's do, and hold for every spatial dim.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConvOptions {
    op: ops::Conv,
    boundary: Boundary,
    bias: bool,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let op = ops::Conv { padding: 0, stride: 1, dilation: 1, groups: 1, transposed: None };
        Self { op, boundary: Boundary::Zeros, bias: true }
    }
}

impl ConvOptions {
    /// No padding, a stride and a dilation of 1, one group, and a bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the rows that are added at both ends.
    pub fn padding(mut self, padding: usize) -> Self {
        self.op.padding = padding;
        self
    }

    /// Sets what the padding holds. A transposed convolution takes only zeros.
    pub fn boundary(self, boundary: Boundary) -> Self {
        Self { boundary, ..self }
    }

    /// Sets the rows from one window to the next.
    pub fn stride(mut self, stride: usize) -> Self {
        self.op.stride = stride;
        self
    }

    /// Sets the rows from one tap to the next.
    pub fn dilation(mut self, dilation: usize) -> Self {
        self.op.dilation = dilation;
        self
    }

    /// Sets the number of sets of channels that do not mix.
    pub fn groups(mut self, groups: usize) -> Self {
        self.op.groups = groups;
        self
    }

    /// Sets whether there is a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Makes it PyTorch's `ConvTranspose`, with so many more rows at the end of each spatial dim.
    pub fn transposed(mut self, output_padding: usize) -> Self {
        self.op.transposed = Some(output_padding);
        self
    }
}

/// A convolution or its transpose over `N` spatial dims, with a `weight` and a `bias`.
///
/// ```
/// # use shardtensor::nn::{Conv2d, ConvOptions, Module, Weights};
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor};
/// Launcher::new().ranks(3).run(|world| {
///     let weights = Weights::seeded(0, &world.mesh());
///     let down = Conv2d::new(3, 8, 3, ConvOptions::new().padding(1).stride(2), &weights)?;
///     let image = ShardTensor::rand(0f32, 1., (1, 3, 20, 20), &world.mesh(), &[Shard(2)])?;
///     assert_eq!(down.forward(&image)?.dims(), [1, 8, 10, 10]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Conv<const N: usize> {
    weight: Param,
    bias: Option<Param>,
    options: ConvOptions,
}

/// A [`Conv`] on `[batch, channels, length]`.
pub type Conv1d = Conv<1>;
/// A [`Conv`] on `[batch, channels, height, width]`.
pub type Conv2d = Conv<2>;
/// A [`Conv`] on `[batch, channels, depth, height, width]`.
pub type Conv3d = Conv<3>;

impl<const N: usize> Conv<N> {
    /// A layer between so many channels, with `kernel` taps along each dim. It starts as PyTorch's
    /// does. Does not communicate.
    pub fn new(
        inputs: usize,
        outputs: usize,
        kernel: usize,
        options: ConvOptions,
        weights: &Weights,
    ) -> Result<Self> {
        let ops::Conv { groups, transposed, .. } = options.op;
        ensure!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "conv",
            "{inputs} and {outputs} channels do not both make {groups} equal groups"
        );
        ensure!(
            transposed.is_none() || options.boundary == Boundary::Zeros,
            "conv",
            "a transposed convolution cannot pad by {:?}",
            options.boundary
        );
        let (coarse, fine) =
            if transposed.is_some() { (inputs, outputs) } else { (outputs, inputs) };
        let dims = [&[coarse, fine / groups][..], &[kernel; N]].concat();
        let init = Init::for_fan_in(dims[1..].iter().fold(1, |all, &len| len.saturating_mul(all)));
        let weight = weights.get(dims, "weight", init)?;
        let bias = options.bias.then(|| weights.get(outputs, "bias", init)).transpose()?;
        Ok(Self { weight, bias, options })
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }
}

impl<const N: usize> Module for Conv<N> {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let (ConvOptions { mut op, boundary, .. }, mut x) = (self.options, x.clone());
        if boundary != Boundary::Zeros {
            let width = std::mem::take(&mut op.padding);
            x = (2..x.rank()).try_fold(x, |x, dim| x.pad(dim, width, width, boundary))?;
        }
        x.conv(N, op, &self.weight.tensor(), self.bias.as_ref().map(Param::tensor).as_ref())
    }
}

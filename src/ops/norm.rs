//! Layer norm and RMS norm over the last dim.

use candle_core::{DType, Shape};

use super::binary::Add;
use super::softmax::{check_rows, has_whole_rows};
use super::standardize::Standardized;
use crate::dispatch::{
    Backward, Handler, Keep, Op, Outputs, call, call_many, check_floats, is_overridden,
};
use crate::error::{Result, ensure};
use crate::local::norm::Norm;

use crate::register;
use crate::rules::like;
use crate::tensor::{ShardTensor, Spec};

/// Normalizes each row of its first input, multiplies by the second and adds the third.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// Added to the variance.
    pub eps: f64,
    /// Whether the mean is removed. RMS norm leaves it.
    pub center: bool,
}

impl LayerNorm {
    fn kernel(&self) -> Norm {
        Norm { eps: self.eps, center: self.center }
    }

    fn standardize(&self, x: &ShardTensor) -> Result<Standardized> {
        Standardized::new(x, vec![x.rank() - 1], self.center, self.eps)
    }
}

fn is_on_rows(x: &Spec) -> bool {
    has_whole_rows(x, x.dims().len() - 1)
}

impl Op for LayerNorm {
    const NAME: &str = "layer_norm";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 3)?;
        let [x, weight, bias] = [0, 1, 2].map(|input| inputs[input].dims());
        let fits = x.last().is_some_and(|&width| weight == [width] && bias == [width]);
        ensure!(
            fits,
            Self::NAME,
            "the weight {weight:?} and the bias {bias:?} must each be as long as the last dim of {x:?}"
        );
        ensure!(self.eps >= 0., Self::NAME, "eps cannot be {}", self.eps);
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (x, weight) = (backward.input(0)?.reduced()?, backward.input(1)?);
        let g = backward.grad()?.redistribute(x.sharding())?;
        if is_on_rows(x.spec()) && !backward.is_recorded() {
            let gradients =
                call_many(LayerNormBackward { of: LayerNorm { ..*self } }, &[&g, &x, weight])?;
            return Ok(gradients.into_iter().map(Some).collect());
        }
        let standard = self.standardize(&x)?;
        let g = g.to_dtype(standard.values.dtype())?;
        let gradients = (0..3).map(|input| {
            let gradient = match input {
                _ if !backward.needs(input) => return Ok(None),
                0 => standard.gradient(&g.broadcast_mul(&weight.to_dtype(g.dtype())?)?)?,
                1 => g.mul(&standard.values)?.sum_to(weight.dims())?,
                _ => g.sum_to(weight.dims())?,
            };
            gradient.to_dtype(x.dtype()).map(Some)
        });
        gradients.collect()
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

/// A fourth input is a residual, with the spec of the first.
fn on_rows(op: &LayerNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (x, weight, bias) =
        (inputs[0].reduced()?, inputs[1].replicated()?, inputs[2].replicated()?);
    let residual = inputs.get(3).map(|residual| &residual.local);
    let y = op.kernel().forward(&x.local, [&weight.local, &bias.local], residual)?;
    Ok(ShardTensor::from_share(y, x.spec)?.into())
}

fn by_reductions(op: &LayerNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let normal = op.standardize(&inputs[0].reduced()?)?.values.to_dtype(inputs[0].dtype())?;
    Ok(normal.broadcast_mul(inputs[1])?.broadcast_add(inputs[2])?.into())
}

register!(
    Handler::new("rows", on_rows).when(|_, specs| is_on_rows(specs[0])).priority(-1),
    Handler::new("reductions", by_reductions).priority(-2),
);

/// From the gradient of a norm on whole rows, its input and its weight, to the three gradients.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerNormBackward {
    /// The norm.
    pub of: LayerNorm,
}

impl Op for LayerNormBackward {
    const NAME: &str = "layer_norm_backward";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 3)?;
        check_rows(Self::NAME, &inputs[..2], 2)?;
        self.of.check(&[inputs[1], inputs[2], inputs[2]])
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some([like(inputs[1])?, like(inputs[2])?, like(inputs[2])?].concat())
    }
}

register!(Handler::<LayerNormBackward>::new("rows", |op, inputs| {
    let (x, weight) = (inputs[1], inputs[2].replicated()?);
    let g = inputs[0].redistribute(x.sharding())?;
    let terms = Spec::new(weight.shape(), x.dtype(), x.mesh(), x.sharding().terms())?;
    let [of_x, of_weight, of_bias] =
        op.of.kernel().backward(&g.local, &x.local, &weight.local, terms.local_dtype())?;
    let term = |share| ShardTensor::from_share(share, terms.clone());
    Ok([ShardTensor::from_share(of_x, x.spec.clone())?, term(of_weight)?, term(of_bias)?].into())
}));

/// A norm on whole rows, plus a fourth input with the spec of the first.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerNormAdd {
    /// The norm.
    pub norm: LayerNorm,
}

impl Op for LayerNormAdd {
    const NAME: &str = "layer_norm_add";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 4)?;
        check_rows(Self::NAME, &inputs[..1], 1)?;
        ensure!(
            inputs[0] == inputs[3],
            Self::NAME,
            "{:?} is not laid out like {:?}",
            inputs[3],
            inputs[0]
        );
        self.norm.check(&inputs[..3])
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        Ok([self.norm.gradient(backward)?, vec![Some(backward.grad()?)]].concat())
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<LayerNormAdd>::new("rows", |op, inputs| on_rows(&op.norm, inputs)));

impl LayerNorm {
    /// The norm plus a residual, in one pass where they are laid out alike.
    #[track_caller]
    pub(crate) fn then_add(
        self,
        inputs: [&ShardTensor; 3],
        residual: &ShardTensor,
    ) -> Result<ShardTensor> {
        let [x, weight, bias] = inputs;
        let fits = x.spec == residual.spec
            && x.rank() > 0
            && is_on_rows(&x.spec)
            && !x.sharding().is_partial();
        match fits && !is_overridden::<Self>() && !is_overridden::<Add>() {
            true => call(LayerNormAdd { norm: self }, &[x, weight, bias, residual]),
            false => call(self, &inputs)?.add(residual),
        }
    }
}

impl ShardTensor {
    /// Gives each row along the last dim mean 0 and variance 1, multiplies by `weight` and adds
    /// `bias`. If that dim is sharded, communicates three numbers for each row.
    #[track_caller]
    pub fn layer_norm(&self, weight: &Self, bias: &Self, eps: f64) -> Result<Self> {
        call(LayerNorm { eps, center: true }, &[self, weight, bias])
    }

    /// Gives each row along the last dim a mean square of 1, and multiplies by `weight`. If that
    /// dim is sharded, communicates one number for each row.
    #[track_caller]
    pub fn rms_norm(&self, weight: &Self, eps: f64) -> Result<Self> {
        call(LayerNorm { eps, center: false }, &[self, weight, &weight.zeros_like()?])
    }
}

//! Layer norm and RMS norm over the last dim.

use super::checks::check_floats;
use super::softmax::has_whole_rows;
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call};
use crate::error::{Result, ensure};
use crate::local::number::accumulator;
use crate::local::rowwise::Norm;
use crate::register;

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

    /// The normalized rows in the dtype in which they are summed, and each row's scale.
    fn standardize(&self, x: &ShardTensor) -> Result<(ShardTensor, ShardTensor)> {
        let x = x.to_dtype(accumulator(x.dtype()))?;
        let deviations = if self.center { x.broadcast_sub(&row_mean(&x)?)? } else { x };
        let scale = (row_mean(&deviations.sqr()?)? + self.eps)?.sqrt()?.recip()?;
        Ok((deviations.broadcast_mul(&scale)?, scale))
    }
}

fn row_mean(x: &ShardTensor) -> Result<ShardTensor> {
    x.mean_keepdim(x.rank() - 1)?.reduced()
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
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (x, weight) = (backward.input(0)?.reduced()?, backward.input(1)?);
        let g = backward.grad()?.redistribute(x.sharding())?;
        if is_on_rows(x.spec()) {
            let [of_x, of_weight, of_bias] =
                self.kernel().backward(&g.local, &x.local, &weight.replicated()?.local)?;
            let terms = Spec::new(weight.shape(), x.dtype(), x.mesh(), x.sharding().terms())?;
            let shares = [(of_x, x.spec), (of_weight, terms.clone()), (of_bias, terms)];
            return shares
                .into_iter()
                .map(|(share, spec)| ShardTensor::from_share(share, spec).map(Some))
                .collect();
        }
        let (normal, scale) = self.standardize(&x)?;
        let g = g.to_dtype(normal.dtype())?;
        backward.each(|input| {
            let gradient = match input {
                0 => {
                    let g = g.broadcast_mul(&weight.to_dtype(g.dtype())?)?;
                    let across = g.sub(&normal.broadcast_mul(&row_mean(&g.mul(&normal)?)?)?)?;
                    if self.center { across.broadcast_sub(&row_mean(&g)?)? } else { across }
                        .broadcast_mul(&scale)?
                }
                1 => g.mul(&normal)?.sum_to(weight.dims())?,
                _ => g.sum_to(weight.dims())?,
            };
            gradient.to_dtype(x.dtype())
        })
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

fn on_rows(op: &LayerNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (x, weight, bias) =
        (inputs[0].reduced()?, inputs[1].replicated()?, inputs[2].replicated()?);
    Ok(ShardTensor::from_share(op.kernel().forward(&x.local, &weight.local, &bias.local)?, x.spec)?
        .into())
}

fn by_reductions(op: &LayerNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let normal = op.standardize(&inputs[0].reduced()?)?.0.to_dtype(inputs[0].dtype())?;
    Ok(normal.broadcast_mul(inputs[1])?.broadcast_add(inputs[2])?.into())
}

register!(
    Handler::new("rows", on_rows).when(|_, specs| is_on_rows(specs[0])),
    Handler::new("reductions", by_reductions).priority(-1),
);

impl ShardTensor {
    /// Gives each row along the last dim mean 0 and variance 1, multiplies by `weight` and adds
    /// `bias`. If that dim is sharded, communicates two numbers for each row.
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

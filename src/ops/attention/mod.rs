//! Scaled dot-product attention.

mod composed;
mod ring;
mod settings;

use candle_core::{DType, Shape};

use self::ring::Plan;
pub use self::settings::AttentionOptions;
use self::settings::Settings;
use crate::dispatch::{Backward, Cast, Handler, Op, Outputs, call, check_count, check_floats};
use crate::error::{Result, ensure};
use crate::local::attention::MaskKind;
use crate::register;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "attention";

/// `softmax(q kᵀ scale) v` of three inputs that are `[batch, heads, tokens, width]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attention {
    /// Whether query `i` sees only keys `0..=i`.
    pub causal: bool,
    /// What the scores are multiplied by.
    pub scale: f64,
}

/// [`Attention`] with dropout, or with a mask or key padding in four dims as further inputs. It is an op of
/// its own, so that a handler that knows nothing of those never gets them.
#[derive(Debug)]
#[non_exhaustive]
pub struct MaskedAttention(Settings);

impl Attention {
    fn settings(&self) -> Settings {
        Settings { causal: self.causal, scale: self.scale, masks: Vec::new(), dropout: None }
    }
}

impl MaskedAttention {
    fn settings(&self) -> &Settings {
        &self.0
    }
}

macro_rules! ops {
    ($($Op:ident $name:expr),+) => {$(
        impl Op for $Op {
            const NAME: &str = $name;

            fn cast(&self) -> Cast {
                Cast::Narrow
            }

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                self.settings().check(inputs)
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                let shape = Shape::from(&inputs[0].dims()[..3]).extend(&inputs[2].dims()[3..]);
                Some(vec![(shape, inputs[0].dtype())])
            }

            fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                self.settings().gradient(backward)
            }
        }

        register!(Handler::<$Op>::new("ring", |op, inputs| op.settings().by_ring(inputs)));
    )+};
}

ops!(Attention OP, MaskedAttention "masked_attention");

impl Settings {
    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(OP, inputs, 3 + self.masks.len())?;
        check_floats(OP, &inputs[..3], 3)?;
        let [q, k, v] = [0, 1, 2].map(|input| inputs[input].dims());
        let shapes = || format!("the queries are {q:?}, the keys {k:?} and the values {v:?}");
        ensure!(
            [q, k, v].iter().all(|dims| dims.len() == 4) && !k[1..].contains(&0) && v[3] > 0,
            OP,
            "each input must be [batch, heads, tokens, width], with at least one key, but {}",
            shapes()
        );
        ensure!(
            (q[0], q[3]) == (k[0], k[3]) && k[..3] == v[..3] && q[1].is_multiple_of(k[1]),
            OP,
            "each key needs a value, and the batch and width of the queries, whose heads must be a multiple of its own, but {}",
            shapes()
        );
        ensure!(self.scale.is_finite(), OP, "the scale cannot be {}", self.scale);
        for (mask, &kind) in inputs[3..].iter().zip(&self.masks) {
            let (dims, scores) = (mask.dims(), [q[0], q[1], q[2], k[2]]);
            let fits = dims.len() == 4
                && dims.iter().zip(scores).all(|(&len, all)| len == 1 || len == all);
            ensure!(
                fits,
                OP,
                "a mask or key padding {dims:?} does not broadcast to the scores {scores:?}"
            );
            let dtype = if kind == MaskKind::Add { inputs[0].dtype() } else { DType::U8 };
            ensure!(
                mask.dtype() == dtype,
                OP,
                "a mask or key padding is {:?}, but must be {dtype:?}",
                mask.dtype()
            );
        }
        Ok(())
    }

    fn by_ring(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let (y, statistics) = Plan::new(self, inputs)?.forward()?;
        Ok(Outputs::from(y).save(statistics))
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let count = 3 + self.masks.len();
        // The gradient of a mask is that of the scores.
        if backward.is_recorded() || (3..count).any(|mask| backward.needs(mask)) {
            return self.composed_gradient(backward);
        }
        let inputs = (0..count).map(|input| backward.input(input)).collect::<Result<Vec<_>>>()?;
        let (plan, g, y) = (Plan::new(self, &inputs)?, backward.grad()?, backward.output(0)?);
        let gradients = match backward.saved().filter(|saved| plan.fits(saved)) {
            Some(statistics) => plan.backward(&g, y, statistics)?,
            None => plan.backward(&g, y, &plan.forward()?.1)?,
        };
        Ok(gradients.into_iter().map(Some).chain(self.masks.iter().map(|_| None)).collect())
    }
}

impl ShardTensor {
    /// The attention of these queries to `keys` and `values`, all `[batch, heads, tokens, width]`.
    ///
    /// If `causal`, query `i` sees keys `0..=i`. The scale is `1 / √width` unless given. Keys and
    /// values may have fewer heads, each of which serves a run of the queries' heads. If the tokens
    /// are sharded, it communicates each rank's keys and values to every other, one block at a time.
    #[track_caller]
    pub fn scaled_dot_product_attention(
        &self,
        keys: &Self,
        values: &Self,
        causal: bool,
        scale: Option<f64>,
    ) -> Result<Self> {
        self.scaled_dot_product_attention_with(
            keys,
            values,
            &AttentionOptions::new().causal(causal).scale(scale),
        )
    }

    /// [`scaled_dot_product_attention`](Self::scaled_dot_product_attention) with a mask, key padding or
    /// dropout. A query that sees no key gives zeros. Communicates as that does, and each rank gets its
    /// queries' rows of the masks.
    #[track_caller]
    pub fn scaled_dot_product_attention_with(
        &self,
        keys: &Self,
        values: &Self,
        options: &AttentionOptions,
    ) -> Result<Self> {
        let (settings, masks) = options.resolve(self)?;
        let inputs = Vec::from_iter([self, keys, values].into_iter().chain(&masks));
        match settings {
            Settings { causal, scale, dropout: None, .. } if masks.is_empty() => {
                call(Attention { causal, scale }, &inputs)
            }
            _ => call(MaskedAttention(settings), &inputs),
        }
    }
}

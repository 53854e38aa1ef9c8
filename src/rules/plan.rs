//! Chooses how an op with labelled dims runs on a mesh.
//!
//! An op labels the dims of its operands; dims with one label run together. Along a mesh axis the
//! op can then run on shares in three ways: with one label split, with terms of a sum passing
//! through, or replicated. The rule takes the way that moves the fewest bytes.

use candle_core::{DType, Shape, Tensor};
use smallvec::SmallVec;

use super::cost::cost;
use crate::error::Result;
use crate::sharding::{Along, Placement, ReduceOp, Sharding};
use crate::tensor::{ShardTensor, Spec};

/// What a dim runs with. `None` is a dim that the op needs whole, such as one that it broadcasts.
pub(crate) type Label = Option<usize>;

/// Which terms of a sum may pass through an op unreduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Linearity {
    /// None may: `Partial` inputs are reduced first. It is right for any op.
    None,
    /// The op is linear in all inputs together, like a sum.
    Joint,
    /// It is linear in its first input, as a gradient rule is in the gradient.
    First,
}

pub(crate) struct Rule {
    pub op: &'static str,
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
    pub shape: Shape,
    pub dtype: DType,
    pub linearity: Linearity,
    /// How results combine when a label that the output lacks is split.
    pub reduction: ReduceOp,
}

/// From the inputs' shares, to this rank's share of a result with this spec.
pub(crate) type Kernel<'a> = dyn Fn(&[Tensor], &Spec) -> Result<Tensor> + 'a;

/// Pricing a way for each of many inputs would take quadratic time.
const MOST_WAYS: usize = 8;

/// A way to run along one mesh axis.
struct Way {
    inputs: Vec<Along>,
    output: Along,
    label: Label,
}

impl Rule {
    /// A rule for inputs that broadcast to `shape`, aligned at their last dims.
    pub fn pointwise(
        op: &'static str,
        inputs: &[&ShardTensor],
        shape: Shape,
        dtype: DType,
        linearity: Linearity,
    ) -> Self {
        // Terms would be reduced later, with all their repeats.
        let grows = inputs.iter().all(|input| input.elem_count() < shape.elem_count());
        let linearity = if grows { Linearity::None } else { linearity };
        let inputs =
            inputs.iter().map(|input| Self::broadcast_labels(input.dims(), shape.dims())).collect();
        Self {
            op,
            inputs,
            output: (0..shape.rank()).map(Some).collect(),
            shape,
            dtype,
            linearity,
            reduction: ReduceOp::Sum,
        }
    }

    /// Labels dims by the dims of `to` that they broadcast to.
    pub fn broadcast_labels(dims: &[usize], to: &[usize]) -> Vec<Label> {
        (to.len() - dims.len()..)
            .zip(dims)
            .map(|(label, &len)| (len == to[label]).then_some(label))
            .collect()
    }

    /// Aligns the inputs, and runs `kernel` on their shares. It also gets the spec of its result.
    pub fn run(&self, inputs: &[&ShardTensor], kernel: &Kernel) -> Result<ShardTensor> {
        let (shardings, spec) = self.plan(inputs)?;
        run_on(inputs, &shardings, spec, kernel)
    }

    /// The shardings under which the op can run on the inputs' shares, and the spec of the result.
    pub(super) fn plan(&self, inputs: &[&ShardTensor]) -> Result<(Vec<Sharding>, Spec)> {
        let mesh = inputs[0].mesh();
        let mut ways: Vec<Way> = Vec::new();
        for (axis, &ranks) in mesh.shape().iter().enumerate() {
            let now: Vec<&Along> = inputs.iter().map(|input| &input.spec.axes()[axis]).collect();
            let price = |way: &Way| {
                let moves = inputs.iter().zip(&now).zip(&way.inputs);
                let moved: f64 = moves
                    .map(|((input, from), to)| cost(input.spec.bytes(), ranks, from, to))
                    .sum();
                // Terms must be reduced some time, which counts unless the operands already agree.
                let bytes = self.shape.elem_count() * self.dtype.size_in_bytes();
                let later = way
                    .output
                    .partial()
                    .filter(|_| moved > 0.)
                    .map(|_| cost(bytes, ranks, &way.output, &Along::REPLICATE));
                moved + later.unwrap_or(0.)
            };
            let free = |way: &Way| {
                way.label.is_none() || ways.iter().all(|earlier| earlier.label != way.label)
            };
            let best = self
                .ways(&now)
                .into_iter()
                .filter(free)
                .min_by(|a, b| price(a).total_cmp(&price(b)));
            ways.push(best.unwrap_or_else(|| self.replicated()));
        }
        let of_input =
            |index: usize| Sharding::from_axes(ways.iter().map(|way| way.inputs[index].clone()));
        let shardings = (0..inputs.len()).map(of_input).collect();
        let sharding = Sharding::from_axes(ways.into_iter().map(|way| way.output));
        Ok((shardings, Spec::resolve(self.op, self.shape.clone(), self.dtype, mesh, sharding)?))
    }

    /// The ways that leave at least one input where it is. Replicating is the last resort.
    fn ways(&self, now: &[&Along]) -> Vec<Way> {
        let (mut ways, mut seen) = (Vec::new(), SmallVec::<[_; MOST_WAYS]>::new());
        for (labels, along) in self.inputs.iter().zip(now) {
            let Some((dim, split)) = along.sharded() else { continue };
            let label = labels[dim];
            if label.is_none() || seen.len() == MOST_WAYS || seen.contains(&(label, split)) {
                continue;
            }
            seen.push((label, split));
            let shard = |labels: &[Label]| {
                Some(Along::shard(labels.iter().position(|&other| other == label)?, split.clone()))
            };
            let inputs = self
                .inputs
                .iter()
                .map(|labels| shard(labels).unwrap_or(Along::REPLICATE))
                .collect();
            let output =
                shard(&self.output).unwrap_or(Along::bare(Placement::Partial(self.reduction)));
            ways.push(Way { inputs, output, label });
        }
        let passes = match self.linearity {
            Linearity::None => false,
            Linearity::Joint => now.iter().all(|&along| *along == Along::SUM),
            Linearity::First => ways.is_empty() && *now[0] == Along::SUM,
        };
        if passes {
            let keeps = |input| self.linearity == Linearity::Joint || input == 0;
            let inputs = (0..now.len())
                .map(|input| if keeps(input) { Along::SUM } else { Along::REPLICATE });
            ways.push(Way { inputs: inputs.collect(), output: Along::SUM, label: None });
        }
        ways
    }

    fn replicated(&self) -> Way {
        Way {
            inputs: vec![Along::REPLICATE; self.inputs.len()],
            output: Along::REPLICATE,
            label: None,
        }
    }
}

pub(super) fn run_on(
    inputs: &[&ShardTensor],
    shardings: &[Sharding],
    spec: Spec,
    kernel: &Kernel,
) -> Result<ShardTensor> {
    let share = |(input, sharding): (&&ShardTensor, _)| Ok(input.redistribute(sharding)?.local);
    let shares = inputs.iter().zip(shardings).map(share).collect::<Result<Vec<_>>>()?;
    ShardTensor::from_share(kernel(&shares, &spec)?, spec)
}

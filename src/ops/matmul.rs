//! Matrix products, sharded by batch, row, column or the contracted dim.

use std::hash::{Hash, Hasher};

use candle_core::{DType, Shape, Tensor};

use crate::dispatch::{Backward, Cast, Handler, Keep, Op, Outputs, call, check_floats};
use crate::error::{Error, Result, ensure};
use crate::local::copy::reshape;
use crate::local::matmul::{Epilogue, matmul};
use crate::register;
use crate::rules::{Label, Linearity, Rule};
use crate::sharding::{ReduceOp, Sharding};
use crate::tensor::{ShardTensor, Spec};

/// The label of the contracted dim. The others are labelled by their place in the result.
const INNER: Label = Some(usize::MAX);

fn contraction(
    op: &'static str,
    inputs: Vec<Vec<Label>>,
    shape: Shape,
    like: &ShardTensor,
) -> Rule {
    let output = (0..shape.rank()).map(Some).collect();
    Rule {
        op,
        inputs,
        output,
        shape,
        dtype: like.dtype(),
        linearity: Linearity::None,
        reduction: ReduceOp::Sum,
    }
}

/// `[.., m, k]` times `[.., k, n]`, where the leading dims broadcast.
#[derive(Debug)]
#[non_exhaustive]
pub struct Matmul {
    value: Value,
}

/// In backward, the sharding of the tensor whose gradient a product is.
type Value = Option<Sharding>;

fn value(spec: &Spec) -> Value {
    spec.sharding().is_sharded().then(|| spec.sharding().clone())
}

/// What follows a product that has no bias.
pub(super) fn plain(result: &Spec) -> Epilogue<'static> {
    Epilogue { wide: result.local_dtype() != result.dtype(), ..Epilogue::default() }
}

impl Matmul {
    fn shape(a: &[usize], b: &[usize]) -> Result<Shape> {
        let unfit =
            || Error::invalid(Self::NAME, format!("cannot multiply shapes {a:?} and {b:?}"));
        let ([left @ .., m, k], [right @ .., inner, n]) = (a, b) else { return Err(unfit()) };
        let batch = Shape::from(left)
            .broadcast_shape_binary_op(&right.into(), Self::NAME)
            .ok()
            .filter(|_| k == inner);
        Ok(batch.ok_or_else(unfit)?.extend(&[*m, *n]))
    }
}

impl Op for Matmul {
    const NAME: &str = "matmul";

    fn cast(&self) -> Cast {
        Cast::Narrow
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(Self::shape(inputs[0].dims(), inputs[1].dims()).ok()?, inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, a, b) = (backward.grad()?.reduced()?, backward.input(0)?, backward.input(1)?);
        let product = |left: &ShardTensor, right: &ShardTensor, of: &ShardTensor| {
            let is_broadcast = of.dims()[..of.rank() - 2] != g.dims()[..g.rank() - 2];
            let value = value(of.spec()).filter(|_| !is_broadcast);
            call(Self { value }, &[left, right])?.sum_to(of.dims())
        };
        // One matrix for the whole batch, which is larger than the others once it is repeated.
        let is_shared = |x: &ShardTensor, other: &ShardTensor| {
            let matrix = |x: &ShardTensor| x.dims()[x.rank() - 2..].iter().product::<usize>();
            x.elem_count() == matrix(x)
                && g.elem_count() > matrix(&g)
                && matrix(x) > matrix(other) + matrix(&g)
                && other.rank() == g.rank()
        };
        backward.each(|side| match side {
            0 if is_shared(a, b) => {
                call(WeightGradient { value: None }, &[&g.t()?, &b.t()?])?.reshape(a.shape())
            }
            0 => product(&g, &b.t()?, a),
            _ if b.rank() == 2 => call(WeightGradient { value: value(b.spec()) }, &[a, &g]),
            _ if is_shared(b, a) => {
                call(WeightGradient { value: None }, &[a, &g])?.reshape(b.shape())
            }
            _ => product(&a.t()?, &g, b),
        })
    }

    fn hash_attributes(&self, mut hasher: &mut dyn Hasher) {
        self.value.hash(&mut hasher);
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<Matmul>::new("contraction", |op, inputs| {
    let shape = Matmul::shape(inputs[0].dims(), inputs[1].dims())?;
    let batch = shape.rank() - 2;
    let labels = |input: &ShardTensor, last: [Label; 2]| {
        [
            &Rule::broadcast_labels(&input.dims()[..input.rank() - 2], &shape.dims()[..batch])[..],
            &last,
        ]
        .concat()
    };
    let labels =
        vec![labels(inputs[0], [Some(batch), INNER]), labels(inputs[1], [INNER, Some(batch + 1)])];
    let rule = contraction(Matmul::NAME, labels, shape, inputs[0]);
    let product = rule.run_in_panels(inputs, op.value.as_ref(), &|shares, spec| {
        let leading = &spec.local_shape().dims()[..batch];
        let expand = |x: &Tensor| x.broadcast_as([leading, &x.dims()[x.rank() - 2..]].concat());
        matmul(&expand(&shares[0])?, &expand(&shares[1])?, plain(spec))
    });
    Ok(product?.into())
}));

/// `[.., in]` times the transpose of a weight `[out, in]`, plus a bias `[out]` if there is a third
/// input, and then perhaps a ReLU, all in one pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct Linear {
    /// Whether a ReLU follows.
    pub relu: bool,
    value: Value,
}

impl Op for Linear {
    const NAME: &str = "linear";

    fn cast(&self) -> Cast {
        Cast::Narrow
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, inputs.len().clamp(2, 3))?;
        let (x, weight) = (inputs[0].dims(), inputs[1].dims());
        ensure!(
            weight.len() == 2 && x.last() == weight.last(),
            Self::NAME,
            "a weight {weight:?} does not take inputs {x:?}"
        );
        let bias = inputs.get(2).map_or(&weight[..1], |bias| bias.dims());
        ensure!(
            bias == &weight[..1],
            Self::NAME,
            "a bias {bias:?} does not fit the weight {weight:?}"
        );
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        let leading = Shape::from(inputs[0].dims().split_last()?.1);
        Some(vec![(leading.extend(&inputs[1].dims()[..1]), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let mut g = backward.grad()?.reduced()?;
        if self.relu {
            g = g.through_relu(backward.output(0)?)?;
        }
        backward.each(|input| match input {
            0 => {
                let op = Self { relu: false, value: value(backward.spec(0)?) };
                call(op, &[&g, &backward.input(1)?.t()?])
            }
            1 => {
                call(WeightGradient { value: value(backward.spec(1)?) }, &[&g, backward.input(0)?])
            }
            _ => g.sum_to(backward.spec(2)?.dims()),
        })
    }

    fn hash_attributes(&self, mut hasher: &mut dyn Hasher) {
        (self.relu, &self.value).hash(&mut hasher);
    }

    fn keep(&self) -> Keep {
        if self.relu { Keep::All } else { Keep::Inputs }
    }
}

fn linear(op: &Linear, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (x, last) = (inputs[0], inputs[0].rank() - 1);
    let labels =
        [(0..last).map(Some).chain([INNER]).collect(), vec![Some(last), INNER], vec![Some(last)]];
    let shape = Shape::from(&x.dims()[..last]).extend(&inputs[1].dims()[..1]);
    let rule = contraction(Linear::NAME, labels[..inputs.len()].to_vec(), shape, x);
    // Terms of a sum get their bias and ReLU after they are reduced.
    let mut y = rule.run_in_panels(inputs, op.value.as_ref(), &|shares, spec| {
        let epilogue = match spec.sharding().is_partial() {
            true => plain(spec),
            false => Epilogue { bias: shares.get(2), relu: op.relu, wide: false },
        };
        let product = matmul(&as_matrix(&shares[0])?, &shares[1].t()?, epilogue)?;
        reshape(&product, spec.local_shape().dims())
    })?;
    let fused = !y.sharding().is_partial();
    if let (false, Some(bias)) = (fused, inputs.get(2)) {
        y = y.broadcast_add(bias)?;
    }
    Ok(if op.relu && !fused { y.relu()? } else { y }.into())
}

register!(Handler::new("contraction", linear));

/// `[.., m]` and `[.., n]` to `[m, n]`, contracted over all leading dims: the gradient of a weight.
#[derive(Debug)]
#[non_exhaustive]
pub struct WeightGradient {
    value: Value,
}

impl Op for WeightGradient {
    const NAME: &str = "weight_gradient";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 2)?;
        let (a, b) = (inputs[0].dims(), inputs[1].dims());
        let fits = matches!((a, b), ([a @ .., _], [b @ .., _]) if a == b);
        ensure!(fits, Self::NAME, "the leading dims of {a:?} and {b:?} differ");
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(
            (*inputs[0].dims().last()?, *inputs[1].dims().last()?).into(),
            inputs[0].dtype(),
        )])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let g = backward.grad()?.reduced()?;
        backward.each(|side| {
            let op = Linear { relu: false, value: value(backward.spec(side)?) };
            call(op, &[backward.input(1 - side)?, &if side == 0 { g.clone() } else { g.t()? }])
        })
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<WeightGradient>::new("contraction", |op, inputs| {
    let last = inputs[0].rank() - 1;
    let labels = |side| (2..last + 2).chain([side]).map(Some).collect();
    let shape = Shape::from((inputs[0].dims()[last], inputs[1].dims()[last]));
    let rule = contraction(WeightGradient::NAME, vec![labels(0), labels(1)], shape, inputs[0]);
    let product = rule.run_in_panels(inputs, op.value.as_ref(), &|shares, spec| {
        matmul(&as_matrix(&shares[0])?.t()?, &as_matrix(&shares[1])?, plain(spec))
    });
    Ok(product?.into())
}));

/// All leading dims as one.
fn as_matrix(x: &Tensor) -> Result<Tensor> {
    let (rows, width) = x.dims().split_at(x.rank() - 1);
    reshape(x, &[rows.iter().product(), width[0]])
}

impl ShardTensor {
    /// The matrix product over the last two dims. The other dims must be equal.
    ///
    /// A sharded contracted dim gives a `Partial` result. Communicates if the shardings do not
    /// fit, and then moves the fewest bytes, in panels if they are many.
    #[track_caller]
    pub fn matmul(&self, rhs: &Self) -> Result<Self> {
        let batch = |x: &Self| x.dims()[..x.rank().saturating_sub(2)].to_vec();
        let (a, b) = (self.dims(), rhs.dims());
        ensure!(
            batch(self) == batch(rhs),
            "matmul",
            "the leading dims of {a:?} and {b:?} differ; `broadcast_matmul` broadcasts them"
        );
        self.broadcast_matmul(rhs)
    }

    /// [`matmul`](Self::matmul) where the leading dims broadcast.
    #[track_caller]
    pub fn broadcast_matmul(&self, rhs: &Self) -> Result<Self> {
        call(Matmul { value: None }, &[self, rhs])
    }

    /// `self` times the transpose of `weight`, plus `bias`. Communicates as [`matmul`](Self::matmul).
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        self.linear_then(weight, bias, false)
    }

    #[track_caller]
    pub(crate) fn linear_then(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        relu: bool,
    ) -> Result<Self> {
        call(
            Linear { relu, value: None },
            &[self, weight].into_iter().chain(bias).collect::<Vec<_>>(),
        )
    }
}

//! Sums of products in Einstein's notation, as contractions of two tensors at a time.

use candle_core::{DType, Shape, Tensor};

use super::matmul::plain;
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, Outputs, call, check_floats};
use crate::error::{Result, ensure};
use crate::local::copy::reshape;
use crate::local::matmul::matmul;
use crate::local::number::accumulator;
use crate::register;
use crate::rules::equation::{Equation, present};
use crate::rules::{Linearity, Rule};
use crate::sharding::ReduceOp;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "einsum";

/// The product of two tensors, summed over the dims that the result lacks.
#[derive(Debug)]
#[non_exhaustive]
pub struct Contract {
    /// A label for each dim of the two inputs and of the result. Each is in two or three of the
    /// lists, and once in each.
    pub labels: [Vec<usize>; 3],
}

fn place(labels: &[usize], label: usize) -> Option<usize> {
    labels.iter().position(|&other| other == label)
}

/// The dims of some labels, in the order of `wanted`.
fn places(labels: &[usize], wanted: &[usize]) -> Vec<usize> {
    wanted.iter().filter_map(|&label| place(labels, label)).collect()
}

impl Contract {
    /// The lengths of some labels, given the dims of the inputs.
    fn lens(&self, dims: [&[usize]; 2], labels: &[usize]) -> Vec<usize> {
        let dims = dims.concat();
        places(&self.labels[..2].concat(), labels).into_iter().map(|dim| dims[dim]).collect()
    }

    /// A batch of matrix products.
    fn kernel(&self, a: &Tensor, b: &Tensor, result: &Spec) -> Result<Tensor> {
        let [of_a, of_b, of_result] = &self.labels;
        let among = |labels: &[usize], keep: &dyn Fn(&usize) -> bool| {
            Vec::from_iter(labels.iter().copied().filter(keep))
        };
        let batch = among(of_result, &|label| of_a.contains(label) && of_b.contains(label));
        let rows = among(of_result, &|label| !of_b.contains(label));
        let columns = among(of_result, &|label| !of_a.contains(label));
        let inner = among(of_a, &|label| !of_result.contains(label));
        let lens = |labels: &[usize]| self.lens([a.dims(), b.dims()], labels);
        let matrices = |x: &Tensor, labels: &[usize], groups: [&[usize]; 3]| {
            let x = x.permute(places(labels, &groups.concat()))?;
            reshape(&x, &groups.map(|group| lens(group).iter().product()))
        };
        let a = matrices(a, of_a, [&batch, &rows, &inner])?;
        let product = matmul(&a, &matrices(b, of_b, [&batch, &inner, &columns])?, plain(result))?;
        let labels = [batch, rows, columns].concat();
        Ok(reshape(&product, &lens(&labels))?.permute(places(&labels, of_result))?)
    }
}

impl Op for Contract {
    const NAME: &str = "contract";

    fn cast(&self) -> Cast {
        Cast::Narrow
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(OP, inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        let dims = self.lens([inputs[0].dims(), inputs[1].dims()], &self.labels[2]);
        Some(vec![(dims.into(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let g = backward.grad()?.reduced()?;
        backward.each(|side| {
            let labels = [2, 1 - side, side].map(|term| self.labels[term].clone());
            call(Self { labels }, &[&g, backward.input(1 - side)?])
        })
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

fn contract(op: &Contract, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let [a, b, output] =
        op.labels.each_ref().map(|labels| labels.iter().copied().map(Some).collect());
    let rule = Rule {
        op: OP,
        inputs: vec![a, b],
        output,
        shape: op.lens([inputs[0].dims(), inputs[1].dims()], &op.labels[2]).into(),
        dtype: inputs[0].dtype(),
        linearity: Linearity::None,
        reduction: ReduceOp::Sum,
    };
    let product = rule.run_in_panels(inputs, None, &|x, spec| op.kernel(&x[0], &x[1], spec))?;
    // As with a sum, any rank can read a scalar.
    Ok(if product.rank() == 0 { product.reduced()? } else { product }.into())
}

register!(Handler::new("contraction", contract));

/// A tensor with a label for each dim.
struct Factor {
    x: ShardTensor,
    labels: Vec<usize>,
}

impl Factor {
    /// Takes the diagonal of the dims that share a label.
    #[track_caller]
    fn without_repeats(mut self) -> Result<Self> {
        for dim in (0..self.labels.len()).rev() {
            if let Some(first) = place(&self.labels[..dim], self.labels[dim]) {
                let rows = |dim| self.x.spec.positions_along(dim, DType::I64);
                let is_diagonal = rows(first)?.broadcast_eq(&rows(dim)?)?;
                self.x = self.x.masked(&is_diagonal)?.sum(dim)?;
                self.labels.remove(dim);
            }
        }
        Ok(self)
    }

    /// Sums over the dims whose labels are not wanted.
    #[track_caller]
    fn only(self, wanted: &[usize]) -> Result<Self> {
        let (labels, gone): (Vec<_>, Vec<_>) =
            self.labels.iter().partition(|label| wanted.contains(label));
        let x = if gone.is_empty() { self.x } else { self.x.sum(places(&self.labels, &gone))? };
        Ok(Self { x, labels })
    }
}

/// The labels of `result`, and of all factors but some.
fn others(factors: &[Factor], but: &[usize], result: &[usize]) -> Vec<usize> {
    let rest = factors.iter().enumerate().filter(|(at, _)| !but.contains(at));
    rest.flat_map(|(_, factor)| &factor.labels).chain(result).copied().collect()
}

/// An equation without `->` gives `...`, and then in alphabetical order the letters that it has once.
fn explicit(equation: &str) -> String {
    if equation.replace(' ', "").contains("->") {
        return equation.into();
    }
    let letters =
        ('A'..='Z').chain('a'..='z').filter(|&letter| equation.matches(letter).count() == 1);
    format!("{equation}->...{}", String::from_iter(letters))
}

impl ShardTensor {
    /// The sum of products that an equation such as `"bij,bjk->bik"` describes, as in PyTorch.
    ///
    /// Of several operands, the pair with the smallest product goes first. Each pair communicates
    /// as [`matmul`](Self::matmul) does, whichever of its dims are sharded.
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl AsRef<Self>]) -> Result<Self> {
        let operands = Vec::from_iter(operands.iter().map(AsRef::as_ref));
        let shapes = Vec::from_iter(operands.iter().map(|x| x.dims()));
        let parsed = Equation::parse(OP, &explicit(equation), &shapes, &[])?;
        let (names, lens): (Vec<_>, Vec<_>) = parsed.lens.into_iter().unzip();
        let label = |name: &_| names.partition_point(|other| other < name);
        let result = Vec::from_iter(parsed.terms[operands.len()].iter().map(label));
        let is_distinct = (0..result.len()).all(|dim| !result[..dim].contains(&result[dim]));
        ensure!(is_distinct, OP, "the result of \"{equation}\" has a letter twice");
        let mut factors = Vec::new();
        for (x, term) in operands.iter().zip(&parsed.terms) {
            // A dim that broadcasts is as good as none.
            let dims = present(term, x.rank()).iter().map(label).zip(x.dims()).collect::<Vec<_>>();
            let (labels, dims): (_, Vec<usize>) =
                dims.into_iter().filter(|&(label, &len)| len == lens[label]).unzip();
            factors.push(Factor { x: x.reshape(dims)?, labels }.without_repeats()?);
        }
        while factors.len() > 1 {
            let product = |pair: [usize; 2]| {
                let wanted = others(&factors, &pair, &result);
                let has = |label: &usize| pair.iter().any(|&at| factors[at].labels.contains(label));
                Vec::from_iter((0..lens.len()).filter(|label| has(label) && wanted.contains(label)))
            };
            let size = |labels: Vec<usize>| {
                labels.iter().fold(1, |size, &label| lens[label].saturating_mul(size))
            };
            let pairs =
                (0..factors.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
            let pair = pairs.min_by_key(|&pair| size(product(pair))).expect("two factors");
            let labels = if factors.len() == 2 { result.clone() } else { product(pair) };
            let (b, a) = (factors.remove(pair[1]), factors.remove(pair[0]));
            let a = a.only(&[&b.labels[..], &labels].concat())?;
            let b = b.only(&[&a.labels[..], &labels].concat())?;
            let x = call(Contract { labels: [a.labels, b.labels, labels.clone()] }, &[&a.x, &b.x])?;
            factors.push(Factor { x, labels });
        }
        let Factor { x, labels } = factors.remove(0).only(&result)?;
        x.permute(places(&labels, &result))
    }

    /// The dot product of two vectors, replicated. Communicates.
    #[track_caller]
    pub fn dot(&self, rhs: &Self) -> Result<Self> {
        let (a, b) = (self.dims(), rhs.dims());
        ensure!(
            a.len() == 1 && a == b,
            "dot",
            "needs two vectors of one length, but got {a:?} and {b:?}"
        );
        if self.dtype() != rhs.dtype() {
            return self.mul(rhs)?.sum_all();
        }
        let wide = |x: &Self| x.to_dtype(accumulator(x.dtype()));
        wide(self)?.mul(&wide(rhs)?)?.sum_all()?.to_dtype(self.dtype())
    }

    /// This matrix times a vector. Communicates as [`matmul`](Self::matmul).
    #[track_caller]
    pub fn mv(&self, rhs: &Self) -> Result<Self> {
        let (a, b) = (self.dims(), rhs.dims());
        ensure!(
            a.len() == 2 && &a[1..] == b,
            "mv",
            "cannot multiply a matrix {a:?} and a vector {b:?}"
        );
        self.matmul(&rhs.unsqueeze(1)?)?.squeeze(1)
    }
}

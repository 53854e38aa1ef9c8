//! The rule of ops whose dims are labelled, in the notation of `einsum`.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};

use super::equation::{Equation, Name, present};
use super::inputs::{check_inputs, share_of_kernel};
use super::plan::{Label, Linearity, Rule};
use crate::dispatch::announce_gather;
use crate::error::{Result, ensure};
use crate::local::cast::widen;
use crate::local::device::zeros;
use crate::local::fill::identity;
use crate::sharding::{Along, Placement, ReduceOp};
use crate::tensor::{ShardTensor, Spec, check_size};

/// The rule of ops that work along some dims, or reduce them.
///
/// An equation gives each dim a letter, and `...` stands for dims that broadcast. Dims with one letter
/// have one length. The kernel gets matching pieces of the inputs, and gives that piece of the result.
/// A letter of the result may be split among ranks unless it is [`whole`](Self::whole), and any other
/// only under a [`reduction`](Self::reduction). The rule picks the split that moves the fewest bytes.
/// An input of over 64 KiB that is sharded and has no dim to split is gathered with one warning, which
/// [strict](crate::Launcher::strict) mode makes an error.
///
/// ```
/// # use shardtensor::{ReduceOp, Result, ShardTensor, candle::D, rules::Labelled};
/// fn row_dots(a: &ShardTensor, b: &ShardTensor) -> Result<ShardTensor> {
///     let rule = Labelled::new("row_dots", "...i,...i->...").reduction(ReduceOp::Sum);
///     rule.run([a, b], |[a, b]| Ok((a * b)?.sum(D::Minus1)?))
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Labelled<'a> {
    op: &'static str,
    equation: &'a str,
    whole: &'a str,
    reduction: Option<ReduceOp>,
    dtype: Option<DType>,
    lens: Vec<(char, usize)>,
}

impl<'a> Labelled<'a> {
    /// The rule of the op of this name, with an equation such as `"bij,bj->bi"`.
    pub fn new(op: &'static str, equation: &'a str) -> Self {
        Self { op, equation, whole: "", reduction: None, dtype: None, lens: Vec::new() }
    }

    /// The letters whose dims the kernel needs whole, as it mixes their rows.
    pub fn whole(self, letters: &'a str) -> Self {
        Self { whole: letters, ..self }
    }

    /// Says how the kernel's results for pieces of the dims that it drops make up the whole result.
    /// If such a dim is split, the result is `Partial`, and the kernel of a 16-bit sum gets f32.
    pub fn reduction(self, reduction: ReduceOp) -> Self {
        Self { reduction: Some(reduction), ..self }
    }

    /// The dtype of the result, if it is not that of the first input.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// The length of a letter that only the result has. Its dim is whole.
    pub fn with_len(mut self, letter: char, len: usize) -> Self {
        self.lens.push((letter, len));
        self
    }

    /// Runs `kernel` on the inputs' shares, once they are aligned and their `...` is broadcast.
    pub fn run<const N: usize>(
        &self,
        inputs: [&ShardTensor; N],
        kernel: impl Fn([&Tensor; N]) -> Result<Tensor>,
    ) -> Result<ShardTensor> {
        const { assert!(N > 0, "a rule needs an input") };
        self.run_on(&inputs, &|shares| kernel(std::array::from_fn(|index| &shares[index])))
    }

    fn run_on(
        &self,
        inputs: &[&ShardTensor],
        kernel: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<ShardTensor> {
        check_inputs(self.op, inputs)?;
        let shapes = Vec::from_iter(inputs.iter().map(|input| input.dims()));
        let equation = Equation::parse(self.op, self.equation, &shapes, &self.lens)?;
        let is_known = |letter| equation.lens.contains_key(&Name::Letter(letter));
        ensure!(
            self.whole.chars().all(is_known),
            self.op,
            "\"{}\" lacks a letter of \"{}\"",
            self.equation,
            self.whole
        );
        let (result, terms) = equation.terms.split_last().expect("it has a result");
        let labels = |term: &[Name], dims: &[usize]| -> Vec<Label> {
            let label =
                |(name, len)| self.label(&equation, name).filter(|_| equation.lens[&name] == len);
            // An input may lack the leading dims of `...`.
            present(term, dims.len()).into_iter().zip(dims.iter().copied()).map(label).collect()
        };
        let shape = Vec::from_iter(result.iter().map(|name| equation.lens[name]));
        let rule = Rule {
            op: self.op,
            inputs: inputs
                .iter()
                .zip(terms)
                .map(|(input, term)| labels(term, input.dims()))
                .collect(),
            output: labels(result, &shape),
            shape: shape.into(),
            dtype: self.dtype.unwrap_or(inputs[0].dtype()),
            linearity: Linearity::None,
            reduction: self.reduction.unwrap_or(ReduceOp::Sum),
        };
        check_size(self.op, rule.shape.dims(), rule.dtype)?;
        let moved = inputs
            .iter()
            .zip(&rule.inputs)
            .map(|(input, labels)| off_whole_dims(self.op, input, labels));
        let moved = moved.collect::<Result<Vec<_>>>()?;
        rule.run_in_panels(&Vec::from_iter(&moved), None, &|shares, spec| {
            share_of_kernel(self.op, spec, on_shares(&rule, &equation, shares, spec, kernel))
        })
    }

    /// `None` unless dims of this name may be split.
    fn label(&self, equation: &Equation, name: Name) -> Label {
        let (result, terms) = equation.terms.split_last()?;
        let counts = || {
            equation.terms.iter().map(|term| term.iter().filter(|&&other| other == name).count())
        };
        let may_split = !matches!(name, Name::Letter(letter) if self.whole.contains(letter))
            && (result.contains(&name) || self.reduction.is_some())
            && terms.iter().any(|term| term.contains(&name))
            && counts().all(|count| count < 2);
        equation.lens.keys().position(|&other| other == name).filter(|_| may_split)
    }
}

/// Moves each split of a dim that must be whole to the longest one that need not, so that no rank
/// gets the whole tensor.
fn off_whole_dims(op: &'static str, input: &ShardTensor, labels: &[Label]) -> Result<ShardTensor> {
    /// Gathering no more bytes than these needs no warning.
    const SMALL: usize = 64 << 10;
    let (mut sharding, dims, mesh) = (input.sharding().clone(), input.dims(), input.mesh());
    for (axis, along) in input.sharding().axes().iter().enumerate() {
        if along.sharded().is_none_or(|(dim, _)| labels[dim].is_some()) {
            continue;
        }
        let is_free = |&dim: &usize| {
            labels[dim].is_some() && dims[dim] > 1 && sharding.axis_of(dim).is_none()
        };
        match (0..dims.len()).filter(is_free).max_by_key(|&dim| dims[dim]) {
            Some(dim) => sharding = sharding.with(axis, Along::bare(Placement::Shard(dim))),
            None if mesh.shape()[axis] > 1 && input.spec.bytes() > SMALL => {
                announce_gather(
                    op,
                    mesh,
                    &format!("the kernel needs a sharded dim of {input} whole"),
                )?;
            }
            None => {}
        }
    }
    input.redistribute(sharding)
}

fn on_shares(
    rule: &Rule,
    equation: &Equation,
    shares: &[Tensor],
    result: &Spec,
    kernel: &dyn Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Tensor> {
    let (shape, dtype, device) = (result.local_shape(), result.local_dtype(), shares[0].device());
    if shape.elem_count() == 0 {
        return zeros(shape, dtype, device);
    }
    let mut lens = Vec::from_iter(equation.lens.values().copied());
    for (labels, share) in rule.inputs.iter().zip(shares) {
        for (&label, &len) in labels.iter().zip(share.dims()) {
            match label {
                Some(_) if len == 0 => return identity(rule.reduction, shape, dtype, device),
                Some(label) => lens[label] = len,
                None => {}
            }
        }
    }
    let lens = BTreeMap::from_iter(equation.lens.keys().zip(lens));
    let expand = |(share, term): (&Tensor, &Vec<Name>)| {
        let batch = term.iter().position(|name| matches!(name, Name::Batch(_))).unwrap_or(0);
        let share = (share.rank()..term.len()).try_fold(
            if dtype == result.dtype() { share.clone() } else { widen(share)? },
            |x, _| x.unsqueeze(batch),
        )?;
        Ok(share.broadcast_as(Vec::from_iter(term.iter().map(|name| lens[name])))?)
    };
    kernel(&shares.iter().zip(&equation.terms).map(expand).collect::<Result<Vec<_>>>()?)
}

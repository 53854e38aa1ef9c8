//! Takes runs of rows out of a tensor, and puts runs together.

use candle_core::shape::Dim;
use candle_core::{DType, Shape};

use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_count};
use crate::error::{Result, ensure};
use crate::local::copy::{join, pad};
use crate::local::dims::with_len;
use crate::local::rows::Rows;
use crate::register;
use crate::rules::{Linearity, Rule};
use crate::sharding::{ReduceOp, Split, overlap};
use crate::tensor::{ShardTensor, Spec, refused};

/// A run of rows along a dim.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Narrow {
    /// The dim.
    pub dim: usize,
    /// The first row.
    pub start: usize,
    /// The number of rows.
    pub len: usize,
}

impl Op for Narrow {
    const NAME: &str = "narrow";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 1)?;
        let (&Self { dim, start, len }, dims) = (self, inputs[0].dims());
        ensure!(
            start.saturating_add(len) <= dims[dim],
            Self::NAME,
            "{len} rows from {start} on are not all in dim {dim} of {dims:?}"
        );
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(with_len(inputs[0].dims(), self.dim, self.len).into(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let x = backward.spec(0)?;
        backward.transposed(self, |g| self.padded(g, x))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

impl Narrow {
    /// The rows in their place, among zeros like `x`.
    fn padded(&self, rows: &ShardTensor, x: &Spec) -> Result<ShardTensor> {
        let (dim, run) = (self.dim, self.start..self.start + self.len);
        let mut sharding = x.sharding().of_gradient(rows.sharding());
        if let Some(ranges) = sharding.split_of(dim).map(Split::as_ranges) {
            sharding = sharding.with_split(dim, ranges);
        }
        let rows = rows.redistribute(sharding.window(dim, run.clone()))?;
        let spec = x.with_sharding(Self::NAME, sharding)?;
        let held = spec.span(dim);
        let run = overlap(&run, &held);
        ShardTensor::from_share(pad(&rows.local, dim, [run.start, held.len() - run.end])?, spec)
    }
}

fn narrow(&Narrow { dim, start, len }: &Narrow, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].in_order(dim)?;
    let spec = Spec::new(
        with_len(x.dims(), dim, len),
        x.dtype(),
        x.mesh(),
        x.sharding().window(dim, start..start + len),
    )?;
    let rows = Rows::Range(overlap(&(start..start + len), &x.spec.span(dim)));
    Ok(ShardTensor::from_share(rows.select(&x.local, dim)?, spec)?.into())
}

register!(Handler::new("view", narrow));

/// Joins any number of tensors along a dim.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cat {
    /// The dim.
    pub dim: usize,
}

impl Op for Cat {
    const NAME: &str = "cat";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        let form = |spec: &Spec| {
            (spec.dtype(), spec.dims().get(self.dim).map(|_| with_len(spec.dims(), self.dim, 0)))
        };
        for (index, other) in inputs.iter().enumerate() {
            let (first, dim) = (inputs[0], self.dim);
            ensure!(
                form(other) == form(first),
                Self::NAME,
                "along dim {dim}, {first:?} cannot join input {index}, {other:?}"
            );
        }
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let g = backward.grad()?;
        let lens =
            Split::from_shares(&Vec::from_iter(backward.specs().map(|x| x.dims()[self.dim])));
        let g = g.in_order(self.dim)?;
        backward.each(|input| g.narrow(self.dim, lens.span(input).start, lens.share(input)))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

fn cat(&Cat { dim }: &Cat, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let lens = inputs.iter().map(|input| input.dims()[dim]);
    let (first, len) = (inputs[0], lens.fold(0, usize::saturating_add));
    let shape = with_len(first.dims(), dim, len).into();
    let largest = inputs
        .iter()
        .filter(|input| input.sharding().is_sharded())
        .max_by_key(|input| input.elem_count());
    let Some(lead) = largest.filter(|lead| lead.sharding().axis_of(dim).is_some()) else {
        let output: Vec<_> =
            (0..first.rank()).map(|label| (label != dim).then_some(label)).collect();
        let (dtype, linearity, reduction) = (first.dtype(), Linearity::Joint, ReduceOp::Sum);
        let rule = Rule {
            op: Cat::NAME,
            inputs: vec![output.clone(); inputs.len()],
            output,
            shape,
            dtype,
            linearity,
            reduction,
        };
        return Ok(rule.run(inputs, &|shares, _| join(shares, dim))?.into());
    };
    // The joined dim is divided anew, and each input goes to its place in that.
    let parts = lead.sharding().split_of(dim).map_or(1, Split::parts);
    let spec = Spec::new(
        shape,
        first.dtype(),
        first.mesh(),
        lead.sharding().reduced().with_split(dim, Split::even(len, parts)),
    )?;
    let (mut shares, mut start) = (Vec::new(), 0);
    for input in inputs {
        shares.push(
            input
                .redistribute(spec.sharding().window(dim, start..start + input.dims()[dim]))?
                .local,
        );
        start += input.dims()[dim];
    }
    Ok(ShardTensor::from_share(join(&shares, dim)?, spec)?.into())
}

register!(Handler::new("join", cat));

impl ShardTensor {
    /// `len` rows along a dim, from `start` on. The rows stay on their ranks, so the result may be
    /// uneven. Communicates only if the dim is scattered.
    #[track_caller]
    pub fn narrow(&self, dim: impl Dim, start: usize, len: usize) -> Result<Self> {
        call(Narrow { dim: self.dim_index(Narrow::NAME, dim)?, start, len }, &[self])
    }

    /// Cuts a dim into so many nearly equal runs, or fewer if it has fewer rows. Communicates as
    /// [`narrow`](Self::narrow).
    #[track_caller]
    pub fn chunk(&self, chunks: usize, dim: impl Dim) -> Result<Vec<Self>> {
        ensure!(chunks > 0, "chunk", "the number of chunks must be above zero");
        let dim = self.dim_index("chunk", dim)?;
        let (x, runs) =
            (self.in_order(dim)?, Split::even(self.dims()[dim], chunks.min(self.dims()[dim])));
        (0..runs.parts()).map(|run| x.narrow(dim, runs.span(run).start, runs.share(run))).collect()
    }

    /// The slice at an index of dim 0. Communicates if that dim is sharded.
    #[track_caller]
    pub fn get(&self, index: usize) -> Result<Self> {
        if self.rank() == 0 { Ok(self.clone()) } else { self.get_on_dim(0, index) }
    }

    /// The slice at an index of a dim. Communicates if that dim is sharded.
    #[track_caller]
    pub fn get_on_dim(&self, dim: impl Dim, index: usize) -> Result<Self> {
        let dim = self.dim_index("get_on_dim", dim)?;
        self.narrow(dim, index, 1)?.squeeze(dim)
    }

    /// Joins tensors along a dim. Communicates if that dim is sharded, or the shardings differ.
    #[track_caller]
    pub fn cat(tensors: &[impl AsRef<Self>], dim: impl Dim) -> Result<Self> {
        let tensors: Vec<&Self> = tensors.iter().map(AsRef::as_ref).collect();
        ensure!(!tensors.is_empty(), Cat::NAME, "there are no tensors to join");
        call(Cat { dim: tensors[0].dim_index(Cat::NAME, dim)? }, &tensors)
    }

    /// Joins tensors of one shape along a new dim. Communicates if the shardings differ.
    #[track_caller]
    pub fn stack(tensors: &[impl AsRef<Self>], dim: impl Dim) -> Result<Self> {
        ensure!(!tensors.is_empty(), "stack", "there are no tensors to join");
        let dim = dim
            .to_index_plus_one(tensors[0].as_ref().shape(), "stack")
            .map_err(|error| refused("stack", error))?;
        Self::cat(
            &tensors
                .iter()
                .map(|tensor| tensor.as_ref().unsqueeze(dim))
                .collect::<Result<Vec<_>>>()?,
            dim,
        )
    }
}

//! Convolutions and their transposes, in one to three dims. Each is the other's gradient.

use candle_core::{DType, Shape, Tensor};

use crate::dispatch::{Backward, Cast, Handler, Keep, Op, Outputs, call, check_floats};
use crate::error::{Result, ensure};
use crate::local::conv::{self, Piece, Source, Window};
use crate::local::copy::reshape;
use crate::local::dims::with_len;
use crate::local::planes::Planes;
use crate::register;
use crate::rules::boundary::{Boundary, LIMIT};
use crate::rules::{Fetch, follow, hull};
use crate::sharding::{Along, Block};
use crate::tensor::{ShardTensor, Spec};

/// Convolves `[batch, channels, spatial dims..]` with a weight in PyTorch's layout, and adds a
/// third input, if there is one, to the channels.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Conv {
    /// The zeros at both ends of each spatial dim.
    pub padding: usize,
    /// The rows from one window to the next.
    pub stride: usize,
    /// The rows from one tap to the next.
    pub dilation: usize,
    /// The sets of channels that do not mix.
    pub groups: usize,
    /// If it is transposed, the rows that are added at the end of each spatial dim of the result.
    pub transposed: Option<usize>,
}

impl Conv {
    fn kernel(&self, weight: &[usize]) -> conv::Conv {
        let &Self { padding, stride, dilation, groups, .. } = self;
        let window = |&kernel| Window { kernel, stride, dilation, padding };
        conv::Conv { windows: weight[2..].iter().map(window).collect(), groups }
    }

    /// The channels of the input and of the result.
    fn channels(&self, weight: &[usize]) -> (usize, usize) {
        let (coarse, fine) = (weight[0], weight[1].saturating_mul(self.groups));
        if self.transposed.is_some() { (coarse, fine) } else { (fine, coarse) }
    }

    /// The length of a spatial dim of the result, if it has any rows.
    fn result_len(&self, len: usize, kernel: usize) -> Option<usize> {
        let [len, padding, stride] = [len, self.padding, self.stride].map(|value| value as i128);
        let span = (kernel as i128 - 1) * self.dilation as i128 + 1;
        let result = match self.transposed {
            None => (len + 2 * padding - span).div_euclid(stride) + 1,
            Some(extra) => (len - 1) * stride + span + extra as i128 - 2 * padding,
        };
        (len > 0 && (1..=LIMIT as i128).contains(&result)).then_some(result as usize)
    }

    /// The gradient of an input with these dims, from `g`, in ops.
    fn transpose(
        &self,
        g: &ShardTensor,
        weight: &ShardTensor,
        dims: &[usize],
    ) -> Result<ShardTensor> {
        // One output padding serves all dims, so each gets the most, and is then cut.
        let transposed = self.transposed.xor(Some(self.stride - 1));
        let long = call(Self { transposed, ..*self }, &[g, weight])?;
        (2..dims.len()).try_fold(long, |x, dim| x.narrow(dim, 0, dims[dim]))
    }

    /// Where the input and the result lie. Every rank has all channels of a block of the grid.
    fn place(&self, x: &Spec, weight: &[usize]) -> Result<(Spec, Spec)> {
        let mut sharding = x.sharding().reduced().map(|along| {
            let (dim, split) = along.sharded().filter(|&(dim, _)| dim > 1)?;
            Some(Along::shard(dim, split.as_ranges()))
        });
        if let Some(axis) = sharding.axis_of(1) {
            sharding = sharding.onto_longest(axis, x.dims(), 0..weight.len());
        }
        let input = x.with_sharding(Self::NAME, sharding)?;
        let shape = with_len(x.dims(), 1, self.channels(weight).1).into();
        let mut result =
            Spec::resolve(Self::NAME, shape, x.dtype(), x.mesh(), input.sharding().clone())?;
        for (dim, window) in (2..).zip(self.kernel(weight).windows) {
            let len = self.result_len(x.dims()[dim], window.kernel).unwrap_or(0);
            let center = (window.fine(0, 0) + window.fine(0, window.kernel - 1)).div_euclid(2);
            let middle = |row: usize| match self.transposed {
                None => (row * self.stride) as i64 + center,
                Some(_) => (row as i64 - center).div_euclid(self.stride as i64),
            };
            result = follow(Self::NAME, &result, dim, len, middle)?;
        }
        Ok((input, result))
    }
}

/// This rank's term of a sum over all blocks of a grid, which `term` gives in a dtype.
fn as_term(
    dims: &[usize],
    grid: &Spec,
    term: impl FnOnce(DType) -> Result<Tensor>,
) -> Result<ShardTensor> {
    let spec = Spec::new(dims, grid.dtype(), grid.mesh(), grid.sharding().terms())?;
    ShardTensor::from_sums(&term(spec.local_dtype())?, spec)
}

fn block(spec: &Spec) -> Block {
    (2..spec.dims().len()).map(|dim| spec.span(dim)).collect()
}

fn own_piece(x: &ShardTensor) -> Piece {
    Piece { block: block(x.spec()), values: x.local.clone() }
}

/// Begins to fetch what this rank's share of `result` needs of the fine grid, or of the coarse grid if
/// `transposed`. The first dim that is split travels at once, and the others when the pieces are due.
fn fetch(kernel: &conv::Conv, transposed: bool, x: &ShardTensor, result: &Spec) -> Result<Source> {
    let mut fetches = Vec::new();
    for (index, window) in kernel.windows.iter().enumerate() {
        let reach = |rows| hull(rows, |row| window.reads(transposed, row));
        let fetch = Fetch::new(x.spec(), result, 2 + index, Boundary::Zeros, reach)?;
        fetches.extend(fetch.communicates().then_some((index, fetch)));
    }
    Source::new(own_piece(x), |own| {
        let mut started =
            fetches.first().map_or(Ok(None), |(_, fetch)| fetch.start(&own.values))?;
        Ok(move || {
            let mut pieces = vec![own];
            for (index, fetch) in fetches {
                for piece in std::mem::take(&mut pieces) {
                    for (rows, values) in fetch.pieces(started.take(), &piece.values)? {
                        let mut block = piece.block.clone();
                        block[index] = rows;
                        pieces.push(Piece { block, values });
                    }
                }
            }
            Ok(pieces)
        })
    })
}

impl Op for Conv {
    const NAME: &str = "conv";

    fn cast(&self) -> Cast {
        Cast::Narrow
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        const OP: &str = Conv::NAME;
        check_floats(OP, inputs, inputs.len().clamp(2, 3))?;
        let (x, weight) = (inputs[0].dims(), inputs[1].dims());
        ensure!(
            x.len() > 2 && x.len() == weight.len() && !weight.contains(&0),
            OP,
            "the weight {weight:?} must have as many dims as the input {x:?}, and none empty"
        );
        let counts = [self.stride, self.dilation, self.groups];
        ensure!(
            counts.iter().all(|count| (1..=LIMIT).contains(count)) && self.padding <= LIMIT,
            OP,
            "the stride, dilation and groups must be above zero, and no setting huge: {self:?}"
        );
        ensure!(
            self.transposed.is_none_or(|extra| extra < self.stride.max(self.dilation)),
            OP,
            "the output padding must be less than the stride or the dilation: {self:?}"
        );
        let (from, to) = self.channels(weight);
        ensure!(
            x[1] == from && weight[0].is_multiple_of(self.groups),
            OP,
            "the weight {weight:?} in {} groups does not fit the {} channels of {x:?}",
            self.groups,
            x[1]
        );
        if let Some(bias) = inputs.get(2).map(|bias| bias.dims()) {
            ensure!(bias == [to], OP, "the bias {bias:?} does not fit {to} channels");
        }
        for dim in 2..x.len() {
            ensure!(
                self.result_len(x[dim], weight[dim]).is_some(),
                OP,
                "the weight {weight:?} does not fit dim {dim} of {x:?} under {self:?}"
            );
        }
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        let (x, weight) = (inputs[0].dims(), inputs[1].dims());
        let spatial = (2..x.len()).map(|dim| self.result_len(x[dim], weight[dim]));
        let dims = [x[0], self.channels(weight).1].map(Some).into_iter().chain(spatial);
        Some(vec![(dims.collect::<Option<Vec<_>>>()?.into(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (x, weight, g) = (backward.input(0)?, backward.input(1)?, backward.grad()?);
        if backward.is_recorded() {
            let op = || ConvWeightGradient { of: *self, shape: weight.shape().clone() };
            return backward.each(|input| match input {
                0 => self.transpose(&g, weight, x.dims()),
                1 => call(op(), &[x, &g]),
                _ => g.sum(Vec::from_iter((0..g.rank()).filter(|&dim| dim != 1))),
            });
        }
        let (input, result) = self.place(x.spec(), weight.dims())?;
        let (g, kernel) = (g.moved(&result)?, self.kernel(weight.dims()));
        let transposed = self.transposed.is_some();
        // Both halos leave first, so that ranks wait for each other once.
        let needs_halo = backward.needs(0) || (transposed && backward.needs(1));
        let around_g = needs_halo.then(|| fetch(&kernel, !transposed, &g, &input)).transpose()?;
        let of_weight = match backward.needs(1).then(|| x.moved(&input)).transpose()? {
            Some(x) if transposed => around_g.clone().zip(Some(own_piece(&x))),
            Some(x) => Some((fetch(&kernel, false, &x, &result)?, own_piece(&g))),
            None => None,
        };
        backward.each(|index| {
            let dims = backward.spec(index)?.dims();
            match (index, &around_g, &of_weight) {
                (0, Some(around_g), _) => {
                    let target = (input.local_shape().dims(), &block(&input));
                    let weights = (&weight.replicated()?.local, None);
                    ShardTensor::from_share(
                        kernel.apply(!transposed, around_g, weights, target)?,
                        input.clone(),
                    )
                }
                (1, _, Some((fine, coarse))) => {
                    as_term(dims, &input, |dtype| kernel.weight_gradient(fine, coarse, dims, dtype))
                }
                _ => {
                    as_term(dims, &input, |_| reshape(&Planes::new(&g.local, true)?.total()?, dims))
                }
            }
        })
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

fn by_halo(op: &Conv, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (weight, transposed) = (inputs[1].replicated()?.local, op.transposed.is_some());
    let bias = inputs.get(2).map(|bias| bias.replicated()).transpose()?.map(|bias| bias.local);
    let ((input, result), kernel) =
        (op.place(inputs[0].spec(), weight.dims())?, op.kernel(weight.dims()));
    let source = fetch(&kernel, transposed, &inputs[0].moved(&input)?, &result)?;
    let target = (result.local_shape().dims(), &block(&result));
    let share = kernel.apply(transposed, &source, (&weight, bias.as_ref()), target)?;
    Ok(ShardTensor::from_share(share, result)?.into())
}

register!(Handler::new("halo", by_halo));

/// From the input of a convolution and the gradient of its result, to that of its weight. Only
/// [`grad`](crate::grad) calls it.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvWeightGradient {
    /// The convolution.
    pub of: Conv,
    /// That of the weight.
    pub shape: Shape,
}

impl Op for ConvWeightGradient {
    const NAME: &str = "conv_weight_gradient";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(self.shape.clone(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (x, g, weight) = (backward.input(0)?, backward.input(1)?, backward.grad()?.reduced()?);
        backward.each(|input| match input {
            0 => self.of.transpose(g, &weight, x.dims()),
            _ => call(self.of, &[x, &weight]),
        })
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<ConvWeightGradient>::new("halo", |op, inputs| {
    let (dims, kernel) = (op.shape.dims(), op.of.kernel(op.shape.dims()));
    let (input, result) = op.of.place(inputs[0].spec(), dims)?;
    let (x, g) = (inputs[0].moved(&input)?, inputs[1].moved(&result)?);
    let (fine, coarse) = if op.of.transposed.is_some() { (g, x) } else { (x, g) };
    let (fine, coarse) = (fetch(&kernel, false, &fine, coarse.spec())?, own_piece(&coarse));
    Ok(as_term(dims, &input, |dtype| kernel.weight_gradient(&fine, &coarse, dims, dtype))?.into())
}));

macro_rules! methods {
    ($($dims:literal $shape:literal $plain:ident $transposed:ident [$($groups:ident)?]),+) => {
        impl ShardTensor {$(
            #[doc = concat!("Convolves `[batch, channels, ", $shape, "]` with a kernel of `[outputs, channels / groups, ..]`.")]
            /// Communicates the halo, and the kernel if it is sharded. Sharded channels are first
            /// traded for another dim.
            #[track_caller]
            pub fn $plain(
                &self,
                kernel: &Self,
                padding: usize,
                stride: usize,
                dilation: usize,
                groups: usize,
            ) -> Result<Self> {
                self.conv($dims, Conv { padding, stride, dilation, groups, transposed: None }, kernel, None)
            }

            #[doc = concat!("The transpose of [`", stringify!($plain), "`](Self::", stringify!($plain), "), with a kernel of `[channels, outputs / groups, ..]`.")]
            /// Communicates as that does.
            #[track_caller]
            pub fn $transposed(
                &self,
                kernel: &Self,
                padding: usize,
                output_padding: usize,
                stride: usize,
                dilation: usize,
                $($groups: usize,)?
            ) -> Result<Self> {
                let (groups, transposed) = ([$($groups,)? 1][0], Some(output_padding));
                self.conv($dims, Conv { padding, stride, dilation, groups, transposed }, kernel, None)
            }
        )+}
    };
}
// candle's `conv_transpose2d` takes no groups.
methods!(
    1 "length" conv1d conv_transpose1d [groups],
    2 "height, width" conv2d conv_transpose2d [],
    3 "depth, height, width" conv3d conv_transpose3d [groups]
);

impl ShardTensor {
    #[track_caller]
    pub(crate) fn conv(
        &self,
        spatial: usize,
        op: Conv,
        weight: &Self,
        bias: Option<&Self>,
    ) -> Result<Self> {
        self.check_spatial(Conv::NAME, spatial)?;
        call(op, &[self, weight].into_iter().chain(bias).collect::<Vec<_>>())
    }
}

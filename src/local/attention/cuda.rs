//! Starts the kernels of `kernels/attention.cu`.

use candle_core::{DType, Tensor};

use super::state::{Attention, Running, Tokens, Upstream};
use crate::error::Result;
use crate::local::copy::compact;
use crate::local::cuda::{Argument, Gpu, Grid, Team, fields, origin, typed};
use crate::local::dims::with_len;
use crate::local::dropout::threshold_and_scale;
use crate::local::number::accumulator;

/// The tokens that a block of threads owns.
const ROWS: usize = 64;

/// A tensor whose rows are contiguous.
struct Heads(Tensor);

fields!(Heads: |Heads(x)| [&origin(x)?, &x.stride()[0], &x.stride()[1], &x.stride()[2]]);
fields!(Tokens: |Tokens([a, b])| [&(a.len() + b.len()), &a.len(), &a.start, &b.start]);

impl Heads {
    fn new(x: &Tensor) -> Result<Self> {
        Ok(Self(if x.stride()[3] == 1 || x.dims()[3] == 1 { x.clone() } else { compact(x)? }))
    }
}

/// One call, with the tiles that suit it.
struct Call<'a> {
    gpu: &'a Gpu<'a>,
    block: &'a Attention,
    inputs: [Heads; 3],
    /// The columns of a tile, and the tokens that pass at once.
    width: usize,
    step: usize,
}

impl<'a> Call<'a> {
    fn new(gpu: &'a Gpu, block: &'a Attention) -> Result<Self> {
        let Attention { queries, keys, values, .. } = block;
        let (width, step) = match queries.dtype() {
            DType::F64 => (32, 16),
            DType::F32 => (64, 32),
            _ if queries.dims()[3].max(values.dims()[3]) > 64 => (128, 32),
            _ => (64, 64),
        };
        Ok(Self {
            gpu,
            block,
            inputs: [Heads::new(queries)?, Heads::new(keys)?, Heads::new(values)?],
            width,
            step,
        })
    }

    /// A block of threads for each tile of `[samples, heads, tokens, columns]`.
    ///
    /// # Safety
    /// The kernel's fields are those of `Attention`, and then these.
    unsafe fn launch(&self, kernel: &str, dims: &[usize], fields: &[&dyn Argument]) -> Result<()> {
        let Attention { queries, keys, values, tokens, causal, scale, masks, dropout } = self.block;
        let mut rest = Vec::new();
        for mask in masks {
            rest.extend([mask.kind as u64, origin(&mask.values)?]);
            rest.extend(mask.strides().map(|stride| stride as u64));
        }
        rest.resize(2 * 6, 0);
        if let Some(dropout) = dropout {
            let (threshold, scale) = threshold_and_scale(dropout.p);
            rest.extend(
                [dropout.stream.0, threshold, scale.to_bits(), dropout.start]
                    .into_iter()
                    .chain(dropout.strides),
            );
        }
        rest.resize(2 * 6 + 7, 0);
        let ([q, k, v], (_, heads, _, width), dtype) =
            (&self.inputs, queries.dims4()?, queries.dtype());
        let (group, depth) = (heads / keys.dims()[1], values.dims()[3]);
        let common: [&dyn Argument; _] =
            [q, k, v, &heads, &group, &width, &depth, &tokens[0], &tokens[1], causal, scale, &rest];
        // Forward a block holds one own tile and two that pass. Backward it holds two of each, and
        // three numbers for each query. The start may need aligning.
        let row = self.width * dtype.size_in_bytes() + 16;
        let more = if kernel == "attention" {
            0
        } else {
            ROWS * (row + 3 * accumulator(dtype).size_in_bytes())
        };
        let blocks = dims[0] * dims[1] * dims[2].div_ceil(ROWS) * dims[3].div_ceil(self.width);
        let grid = Grid { blocks, shared: (ROWS + 2 * self.step) * row + more + 8 };
        // SAFETY: the caller's.
        unsafe {
            self.gpu.launch(
                &typed(&format!("{kernel}_{}", self.width), dtype),
                grid,
                &[&common, fields].concat(),
            )
        }
    }
}

pub(super) fn forward(
    gpu: &Gpu,
    block: &Attention,
    earlier: Option<&Running>,
    dtype: DType,
) -> Result<Running> {
    let (q, is_wide) = (&block.queries, dtype != block.queries.dtype());
    let result = gpu.uninit(with_len(q.dims(), 3, block.values.dims()[3]), dtype)?;
    let statistics = gpu.uninit(with_len(q.dims(), 3, 2), accumulator(dtype))?;
    let (before, of_before) = earlier.map(|earlier| (&earlier.result, &earlier.statistics)).unzip();
    // SAFETY: the fields of `Forward`.
    unsafe {
        Call::new(gpu, block)?.launch(
            "attention",
            result.dims(),
            &[&before, &of_before, &result, &is_wide, &statistics],
        )
    }?;
    Ok(Running { result, statistics })
}

pub(super) fn backward(
    gpu: &Gpu,
    block: &Attention,
    upstream: &Upstream,
    dtype: DType,
) -> Result<[Tensor; 3]> {
    let (call, is_wide) = (Call::new(gpu, block)?, dtype != block.queries.dtype());
    let like = |x: &Tensor| gpu.uninit(x.shape(), dtype);
    let [of_q, of_k, of_v] = [like(&block.queries)?, like(&block.keys)?, like(&block.values)?];
    let upstream: [&dyn Argument; _] =
        [&Heads::new(&upstream.gradient)?, &upstream.statistics, &upstream.overlap];
    let widest = with_len(of_k.dims(), 3, of_k.dims()[3].max(of_v.dims()[3]));
    // SAFETY: the fields of `Backward`.
    unsafe {
        call.launch(
            "attention_to_queries",
            of_q.dims(),
            &[&upstream, &of_q, &is_wide, &0u64, &false],
        )?;
        call.launch("attention_to_keys", &widest, &[&upstream, &of_k, &is_wide, &of_v, &is_wide])?;
    }
    Ok([of_q, of_k, of_v])
}

pub(super) fn overlap(gpu: &Gpu, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (samples, heads, tokens, width) = a.dims4()?;
    let (output, team) =
        (gpu.uninit((samples, heads, tokens, 1), accumulator(a.dtype()))?, Team::for_width(width));
    let rows = output.elem_count();
    let fields: [&dyn Argument; _] =
        [&team, &Heads::new(a)?, &Heads::new(b)?, &output, &rows, &heads, &tokens, &width];
    // SAFETY: the fields of `attention_overlap`.
    unsafe { gpu.launch(&typed("attention_overlap", a.dtype()), team.grid(rows), &fields) }?;
    Ok(output)
}

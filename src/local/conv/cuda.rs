//! Convolutions on a GPU. The rank's own piece is worked on while the halo travels, by cuDNN if it will
//! and else by `kernels/conv.cu`. That kernel then takes the *rim*: the rows that read the halo.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::geometry::{Conv, Piece, volume};
use super::source::Source;
use crate::error::{Error, Result};
use crate::local::binary::Binary;
use crate::local::cast::widen;
use crate::local::copy::{contiguous, pad};
use crate::local::cuda::{Argument, Convolution, Gpu, Grid, Pass, address, sized, typed};
use crate::local::dims::with_len;
use crate::local::number::accumulator;
use crate::local::reduce::reduce;
use crate::sharding::{Block, ReduceOp};

/// As in `kernels/conv.cu`.
const ROWS: usize = 64;
const CHANNELS: usize = 64;
const MOST_PIECES: usize = 27;

pub(super) fn apply(
    gpu: &Gpu,
    conv: &Conv,
    transposed: bool,
    source: &Source,
    (weight, bias): (&Tensor, Option<&Tensor>),
    (dims, block): (&[usize], &Block),
) -> Result<Tensor> {
    let (own, channels) = (&source.own, dims[1] / conv.groups);
    let write = |output: &Tensor, pieces: &[Piece], part: &Block| {
        let source = source_fields(conv, transposed, pieces, weight.dims())?;
        let blocks =
            dims[0] * conv.groups * volume(part).div_ceil(ROWS) * channels.div_ceil(CHANNELS);
        let fields: [&dyn Argument; _] =
            [&source, weight, &bias, output, &box_fields(block), &box_fields(part), &channels];
        // SAFETY: the fields of `convolve` in `kernels/conv.cu`.
        unsafe { gpu.launch(&typed("convolve", weight.dtype()), Grid::blocks(blocks), &fields) }
    };
    let output = match apply_by_cudnn(gpu, conv, transposed, own, (weight, bias), (dims, block))? {
        Some(output) => output,
        None => {
            let output = gpu.uninit(dims, weight.dtype())?;
            write(&output, std::slice::from_ref(own), block)?;
            output
        }
    };
    // The rim is worked out anew. Adding to it would round twice.
    let halo = source.halo()?;
    let all = few([std::slice::from_ref(own), &halo].concat())?;
    rim(conv, transposed, block, &own.block, &halo)
        .iter()
        .try_for_each(|part| write(&output, &all, part))?;
    Ok(output)
}

/// In the weight's dtype or wider. `is_term` says that it will be added to others.
pub(super) fn weight_gradient(
    gpu: &Gpu,
    conv: &Conv,
    fine: &Source,
    coarse: &Piece,
    dims: &[usize],
    is_term: bool,
) -> Result<Tensor> {
    /// The positions that a block sums: enough to pay for its output, and too few to lose digits.
    const POSITIONS: Range<usize> = 1 << 9..1 << 14;
    let (dtype, samples, channels) =
        (coarse.values.dtype(), coarse.values.dims()[0], dims[0] / conv.groups);
    let term = |pieces: &[Piece], part: &Block| {
        let source = source_fields(conv, false, pieces, dims)?;
        let tiles =
            conv.groups * (dims[1] * conv.taps()).div_ceil(ROWS) * channels.div_ceil(CHANNELS);
        let [most, least] =
            [POSITIONS.start, POSITIONS.end].map(|each| (samples * volume(part)).div_ceil(each));
        let turns = (Grid::FULL / tiles).clamp(least, most);
        let terms = gpu.uninit([&[turns], dims].concat(), accumulator(dtype))?;
        let fields: [&dyn Argument; _] = [
            &source,
            &coarse.values,
            &box_fields(&coarse.block),
            &box_fields(part),
            &samples,
            &channels,
            &turns,
            &terms,
        ];
        // SAFETY: the fields of `convolve_to_weight` in `kernels/conv.cu`.
        unsafe {
            gpu.launch(&typed("convolve_to_weight", dtype), Grid::blocks(turns * tiles), &fields)
        }?;
        Result::<_>::Ok(
            if turns == 1 { terms } else { reduce(&terms, &[0], ReduceOp::Sum, 1.)? }.squeeze(0)?,
        )
    };
    // cuDNN rounds to the operands' dtype, and in f16 a term may overflow where the sum does not.
    let by_cudnn = match Frame::between(gpu, conv, &fine.own.block, &coarse.block)
        .filter(|_| !is_term || dtype != DType::F16)
    {
        Some(frame) => {
            let sums = gpu.uninit(dims, dtype)?;
            let tensors = [&fine.own.values, &sums, &frame.padded(&coarse.values)?];
            frame.run(gpu, Pass::Weight, tensors, false)?.then_some(sums)
        }
        None => None,
    };
    let own = by_cudnn.map_or_else(|| term(std::slice::from_ref(&fine.own), &coarse.block), Ok)?;
    let halo = fine.halo()?;
    let (parts, halo) = (rim(conv, false, &coarse.block, &fine.own.block, &halo), few(halo)?);
    parts
        .iter()
        .try_fold(own, |total, part| Binary::Add.apply(&widen(&total)?, &term(&halo, part)?))
}

fn apply_by_cudnn(
    gpu: &Gpu,
    conv: &Conv,
    transposed: bool,
    own: &Piece,
    (weight, bias): (&Tensor, Option<&Tensor>),
    (dims, block): (&[usize], &Block),
) -> Result<Option<Tensor>> {
    let [fine, coarse] = if transposed { [block, &own.block] } else { [&own.block, block] };
    let Some(frame) = Frame::between(gpu, conv, fine, coarse) else { return Ok(None) };
    let mut framed = dims.to_vec();
    if !transposed {
        framed[2..]
            .iter_mut()
            .zip(&frame.margins)
            .for_each(|(len, [before, after])| *len += before + after);
    }
    // The product is added to the bias, so that the sum is rounded once.
    let output = gpu.uninit(framed, weight.dtype())?;
    if let Some(bias) = bias {
        let planes = bias
            .reshape(with_len(&vec![1; dims.len()], 1, dims[1]))?
            .broadcast_as(output.shape())?;
        // SAFETY: the fields of `copy` in `kernels/copy.cu`.
        unsafe { gpu.map_into(&sized("copy", bias.dtype()), &[], [&planes], &output) }?;
    }
    if transposed {
        let tensors = [&output, weight, &frame.padded(&own.values)?];
        return Ok(frame.run(gpu, Pass::Fine, tensors, bias.is_some())?.then_some(output));
    }
    let is_done = frame.run(gpu, Pass::Coarse, [&own.values, weight, &output], bias.is_some())?;
    let cut =
        |x: Tensor, (dim, [before, _]): (usize, &[usize; 2])| x.narrow(dim, *before, dims[dim]);
    is_done.then(|| contiguous(&(2..).zip(&frame.margins).try_fold(output, cut)?)).transpose()
}

/// cuDNN pads both ends of a fine block alike, and so may need more coarse rows than a rank has.
struct Frame {
    windows: Vec<[usize; 3]>,
    groups: usize,
    /// Those before and after each dim of the coarse block.
    margins: Vec<[usize; 2]>,
}

impl Frame {
    /// `None` without cuDNN, or if the margins would be most of the work.
    fn between(gpu: &Gpu, conv: &Conv, fine: &Block, coarse: &Block) -> Option<Self> {
        gpu.cudnn().filter(|_| volume(fine) > 0 && volume(coarse) > 0)?;
        let mut frame = Self { windows: Vec::new(), groups: conv.groups, margins: Vec::new() };
        for ((window, fine), coarse) in conv.windows.iter().zip(fine).zip(coarse) {
            let [stride, len] = [window.stride, coarse.len()].map(|rows| rows as i64);
            let (needed, span) = (
                fine.start as i64 - window.fine(coarse.start, 0),
                window.fine(0, window.kernel - 1) - window.fine(0, 0) + 1,
            );
            let fit = |before: i64| {
                let padding = usize::try_from(needed + before * stride).ok()?;
                let rows = (fine.len() as i64 + 2 * padding as i64 - span).div_euclid(stride) + 1;
                Some((padding, [before as usize, usize::try_from(rows - before - len).ok()?]))
            };
            let (padding, margins) =
                (0..=len.min(64)).find_map(fit).filter(|(_, [_, after])| *after as i64 <= len)?;
            frame.windows.push([padding, window.stride, window.dilation]);
            frame.margins.push(margins);
        }
        Some(frame)
    }

    fn padded(&self, coarse: &Tensor) -> Result<Tensor> {
        (2..)
            .zip(&self.margins)
            .try_fold(coarse.clone(), |x, (dim, &margins)| pad(&x, dim, margins))
    }

    fn run(&self, gpu: &Gpu, pass: Pass, tensors: [&Tensor; 3], adds: bool) -> Result<bool> {
        gpu.convolve(
            &Convolution { pass, tensors, windows: self.windows.clone(), groups: self.groups },
            adds,
        )
    }
}

/// Blocks that do not overlap, and hold all rows of `block` that read some halo around `own`.
fn rim(conv: &Conv, transposed: bool, block: &Block, own: &Block, halo: &[Piece]) -> Vec<Block> {
    let (mut inner, mut parts) = (block.clone(), Vec::new());
    for (dim, window) in conv.windows.iter().enumerate() {
        let (rows, reads) = (block[dim].clone(), |row| window.reads(transposed, row));
        let is_before = halo.iter().any(|piece| piece.block[dim].start < own[dim].start);
        let is_after = halo.iter().any(|piece| piece.block[dim].end > own[dim].end);
        let start = rows
            .clone()
            .find(|&row| !is_before || reads(row).start >= own[dim].start as i64)
            .unwrap_or(rows.end);
        let end = (start..rows.end)
            .rfind(|&row| !is_after || reads(row).end <= own[dim].end as i64)
            .map_or(start, |row| row + 1);
        for edge in [rows.start..start, end..rows.end] {
            inner[dim] = edge;
            parts.extend((volume(&inner) > 0).then(|| inner.clone()));
        }
        inner[dim] = start..end;
    }
    parts
}

/// The same grid in no more pieces than a launch takes.
fn few(mut pieces: Vec<Piece>) -> Result<Vec<Piece>> {
    pieces.retain(|piece| !piece.is_empty());
    if pieces.len() <= MOST_PIECES {
        return Ok(pieces);
    }
    let join = |hull: Block, piece: &Piece| {
        hull.iter().zip(&piece.block).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)).collect()
    };
    let block = pieces.iter().fold(pieces[0].block.clone(), join);
    let place = |piece: &Piece| {
        let margins = block
            .iter()
            .zip(&piece.block)
            .map(|(all, own)| [own.start - all.start, all.end - own.end]);
        (2..).zip(margins).try_fold(piece.values.clone(), |x, (dim, margins)| pad(&x, dim, margins))
    };
    let values = pieces[1..]
        .iter()
        .try_fold(place(&pieces[0])?, |total, piece| Binary::Add.apply(&total, &place(piece)?))?;
    Ok(vec![Piece { block, values }])
}

/// A `Box`, whose first dims have one row if the block has fewer than three.
fn box_fields(block: &Block) -> Vec<u64> {
    let dims = || std::iter::repeat_n(0..1, 3 - block.len()).chain(block.iter().cloned());
    dims()
        .map(|rows| rows.start)
        .chain(dims().map(|rows| rows.len()))
        .map(|word| word as u64)
        .collect()
}

/// A `Source`, for a weight with these dims.
fn source_fields(
    conv: &Conv,
    transposed: bool,
    pieces: &[Piece],
    weight: &[usize],
) -> Result<Vec<u64>> {
    if i32::try_from(weight.iter().product::<usize>()).is_err() {
        return Err(Error::other(format!(
            "a GPU takes kernels of under 2^31 elements, not {weight:?}"
        )));
    }
    let windows = conv
        .windows
        .iter()
        .map(|window| [window.kernel, window.stride, window.dilation, window.padding]);
    let windows =
        std::iter::repeat_n([1, 1, 1, 0], 3 - conv.windows.len()).chain(windows).flatten();
    let channels = if transposed { weight[0] / conv.groups } else { weight[1] };
    let counts = [transposed.into(), conv.groups, channels, pieces.len()];
    let mut words = Vec::from_iter(windows.chain(counts).map(|word| word as u64));
    let end = words.len() + 7 * MOST_PIECES;
    for piece in pieces {
        words.push(address(&piece.values)?);
        words.extend(box_fields(&piece.block));
    }
    words.resize(end, 0);
    Ok(words)
}

//! Copies that change how elements lie in memory.

use candle_core::{DType, Device, Tensor};
use smallvec::SmallVec;

use super::check::check;
use super::cuda::{Batch, Gpu, Grid, fields, origin, sized};
use super::device::zeros;
use super::dims::{row_width, with_len};
use super::elementwise::Strided;
use super::host::{byte_len, whole_storage, with_number};
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, Sink, check_allocation, written};
use super::number::Number;
use super::strides::step;
use crate::error::Result;

/// A dtype of each size.
pub(super) const SIZES: [DType; 4] = [DType::U8, DType::BF16, DType::F32, DType::I64];

/// A tensor in memory of its own, so that a view does not keep a larger tensor alive.
pub(crate) fn compact(tensor: &Tensor) -> Result<Tensor> {
    match tensor.elem_count() {
        0 => zeros(tensor.shape(), tensor.dtype(), tensor.device()),
        _ => Compact(tensor.clone()).run(tensor.device()),
    }
}

/// A tensor in row-major order. It copies only if it must.
pub(crate) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() { Ok(tensor.clone()) } else { compact(tensor) }
}

/// A tensor under another shape. candle fails on some empty views.
pub(crate) fn reshape(tensor: &Tensor, dims: &[usize]) -> Result<Tensor> {
    match tensor.elem_count() {
        _ if tensor.dims() == dims => Ok(tensor.clone()),
        0 => zeros(dims, tensor.dtype(), tensor.device()),
        _ => Ok(contiguous(tensor)?.reshape(dims)?),
    }
}

/// A tensor as a contiguous vector.
pub(crate) fn flatten(tensor: &Tensor) -> Result<Tensor> {
    contiguous(&reshape(tensor, &[tensor.elem_count()])?)
}

/// A tensor in host memory. Of a view on a GPU, only its own elements travel.
pub(crate) fn to_host(tensor: &Tensor) -> Result<Tensor> {
    match Gpu::of(tensor.device()) {
        None => Ok(tensor.to_device(&Device::Cpu)?),
        Some(gpu) => gpu.download(&contiguous(tensor)?),
    }
}

/// A tensor on a device. It copies only if it must.
pub(crate) fn to_device(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let source = tensor.device();
    match (Gpu::of(source), Gpu::of(device)) {
        _ if source.same_device(device) => Ok(tensor.clone()),
        (_, None) => to_host(tensor),
        (None, _) => Ok(tensor.to_device(device)?),
        // No event orders the copy after the source's writes, nor before its memory is used again.
        _ => {
            source.synchronize()?;
            let copy = tensor.to_device(device)?;
            device.synchronize()?;
            Ok(copy)
        }
    }
}

struct Compact(Tensor);
movable!(Compact { 0 });

impl Kernel for Compact {
    const NAME: &str = "copy";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_number!(self.0.dtype(), T => joined::<T>(self.0.dims(), 1, &[(Some(&self.0), self.0.elem_count())]), else {
            check_allocation(byte_len(&self.0))?;
            Ok(self.0.force_contiguous()?)
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        // SAFETY: the fields of `copy` in `kernels/copy.cu`.
        unsafe { gpu.map(&sized("copy", self.0.dtype()), &[], [&self.0], self.0.dtype()) }
    }
}

check!(Compact, |trial| {
    for dtype in SIZES {
        let deep = trial.special(&[2; 8], dtype)?.permute([7, 6, 5, 4, 3, 2, 1, 0])?;
        for view in trial.views(dtype)?.concat().into_iter().chain([deep]) {
            trial.exact(format_args!("strides {:?}", view.stride()), &compact(&view)?)?;
        }
    }
    Ok(())
});

/// Joins one or more tensors along a dim. It copies nothing if all but one are empty.
pub(crate) fn join(parts: &[Tensor], dim: usize) -> Result<Tensor> {
    join_between(parts, dim, [0, 0])
}

/// A tensor with rows of zeros before it and after it.
pub(crate) fn pad(tensor: &Tensor, dim: usize, margins: [usize; 2]) -> Result<Tensor> {
    join_between(std::slice::from_ref(tensor), dim, margins)
}

fn join_between(parts: &[Tensor], dim: usize, margins: [usize; 2]) -> Result<Tensor> {
    let (like, len) = (&parts[0], parts.iter().map(|part| part.dims()[dim]).chain(margins).sum());
    let mut parts: Vec<Tensor> =
        parts.iter().filter(|part| part.elem_count() > 0).cloned().collect();
    match parts.len() {
        0 => zeros(with_len(like.dims(), dim, len), like.dtype(), like.device()),
        1 if margins == [0, 0] => Ok(parts.swap_remove(0)),
        _ => Join { parts, dim, margins, len }.run(like.device()),
    }
}

struct Join {
    parts: Vec<Tensor>,
    dim: usize,
    margins: [usize; 2],
    /// Of the result.
    len: usize,
}
movable!(Join { parts });

impl Kernel for Join {
    const NAME: &str = "join";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { parts, dim, margins: [before, after], len } = &self;
        let (dims, dtype) = (with_len(parts[0].dims(), *dim, *len), parts[0].dtype());
        let (rows, each) = (dims[..*dim].iter().product(), row_width(&parts[0], *dim));
        let parts = parts.iter().map(|part| (Some(part), part.dims()[*dim]));
        let parts = [(None, *before)].into_iter().chain(parts).chain([(None, *after)]);
        let parts = parts.filter(|part| part.1 > 0);
        with_number!(dtype, T => joined::<T>(&dims, rows, &Vec::from_iter(parts.map(|(part, len)| (part, len * each)))), else {
            let gap = |len| zeros(with_len(&dims, *dim, len), dtype, &Device::Cpu);
            let parts = parts.map(|(part, len)| part.cloned().map_or_else(|| gap(len), Ok));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            check_allocation(parts.iter().map(byte_len).fold(0, usize::saturating_add))?;
            Ok(Tensor::cat(&parts, *dim)?)
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { dim, margins: [before, after], len, .. }, like) = (&self, &self.parts[0]);
        let output = gpu.uninit(with_len(like.dims(), *dim, *len), like.dtype())?;
        let (rows, each) = (like.dims()[..*dim].iter().product(), row_width(like, *dim));
        let parts =
            self.parts.iter().map(|part| Ok((Pitched::new(part, *dim)?, part.dims()[*dim])));
        let gap = |len| [Ok((Pitched::default(), len))].into_iter();
        let parts = gap(*before).chain(parts).chain(gap(*after)).collect::<Result<Vec<_>>>()?;
        let (mut batch, mut start) = (Batch::default(), 0);
        for (part, len) in &parts {
            batch.add(Grid::packets(rows, len * each), &[part, &(len * each), &start])?;
            start += len * each;
        }
        // SAFETY: the fields of `join` in `kernels/copy.cu`.
        unsafe { batch.launch(gpu, &sized("join", like.dtype()), &[&output, &rows, &start]) }?;
        Ok(output)
    }
}

check!(Join, |trial| {
    for dtype in SIZES {
        for pair in trial.views(dtype)? {
            for dim in 0..pair[0].rank() {
                trial.exact(format_args!("along {dim}"), &join(&pair, dim)?)?;
                trial.exact(format_args!("padded along {dim}"), &pad(&pair[0], dim, [1, 2])?)?;
            }
        }
    }
    let many = (0..200).map(|part| trial.ids(part % 7, 999)).collect::<Result<Vec<_>>>()?;
    trial.exact("more parts than a launch takes", &join(&many, 0)?)
});

/// On the CPU, so many rows, each of which has the next elements of every part. A part comes with
/// their number, and is zeros if it has no tensor.
fn joined<T: Number>(
    dims: &[usize],
    rows: usize,
    parts: &[(Option<&Tensor>, usize)],
) -> Result<Tensor> {
    let views = parts.iter().map(|(part, _)| part.map(whole_storage::<T>).transpose());
    let views = views.collect::<Result<SmallVec<[_; 4]>>>()?;
    let (mut sources, mut width) = (SmallVec::<[_; 4]>::new(), 0usize);
    for (view, &(part, len)) in views.iter().zip(parts) {
        sources.push((
            view.as_ref().zip(part).map(|(view, part)| Strided::new(view, part)),
            width,
            len,
        ));
        width = width.saturating_add(len);
    }
    let all = written(rows.saturating_mul(width), 4 * GRAIN, &|start, output: &mut Sink<T>| {
        let (mut row, mut column) = (start / width, start % width);
        let mut at = sources.partition_point(|&(_, first, len)| first + len <= column);
        while output.len() > 0 {
            let (source, first, len) = &sources[at];
            let run = output.len().min(first + len - column);
            match source {
                Some(source) => source.append(row * len + column - first, run, output),
                None => _ = output.repeat(run, T::zero()),
            }
            (row, column, at) =
                if column + run < width { (row, column + run, at + 1) } else { (row + 1, 0, 0) };
        }
    })?;
    Ok(Tensor::from_vec(all, dims, &Device::Cpu)?)
}

/// A tensor on a GPU as a matrix whose rows are contiguous, as in `kernels/packet.cuh`. The default
/// is null.
#[derive(Default)]
pub(super) struct Pitched {
    _values: Option<Tensor>,
    start: u64,
    pitch: usize,
}
fields!(Pitched: |matrix| [&matrix.start, &matrix.pitch]);

impl Pitched {
    /// A row holds the dims from `dim` on. It copies only if it must.
    pub fn new(tensor: &Tensor, dim: usize) -> Result<Self> {
        let (dims, strides) = (tensor.dims().split_at(dim), tensor.stride().split_at(dim));
        match (step(dims.0, strides.0), step(dims.1, strides.1)) {
            _ if tensor.elem_count() == 0 => Ok(Self::default()),
            (Some(pitch), Some(1)) => {
                Ok(Self { _values: Some(tensor.clone()), start: origin(tensor)?, pitch })
            }
            _ => Self::new(&compact(tensor)?, dim),
        }
    }

    /// A row is the last dim.
    pub fn rows(tensor: &Tensor) -> Result<Self> {
        Self::new(tensor, tensor.rank() - 1)
    }
}

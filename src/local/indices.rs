//! Indices, counts and offsets, as i64 vectors that stay on their device.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::binary::Binary;
use super::cast::cast;
use super::check::check;
use super::copy::{flatten, join};
use super::cuda::{Gpu, Grid};
use super::device::zeros;
use super::host::view;
use super::ids::{id_tensor, tensor_ids};
use super::kernel::{Kernel, Movable, movable};
use super::rows::{Rows, read_at};
use super::scan::cumsum;
use super::sort::Distinct;
use crate::error::Result;

/// Indices of rows, with what the host knows of them.
#[derive(Clone)]
pub(crate) struct Indices {
    pub list: Tensor,
    extent: Extent,
}

#[derive(Clone)]
struct Extent {
    /// From the least to just past the greatest. Negative ones wrap, and so are out of any range.
    span: Range<usize>,
    /// Whether each is greater than the one before.
    ascends: bool,
}
movable!(Extent {});

impl Indices {
    /// The elements of an integer tensor. It reads three numbers from the device.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let list = vector(tensor)?;
        let extent = match list.elem_count() {
            0 => Extent { span: 0..0, ascends: true },
            _ => Measure(list.clone()).run(list.device())?,
        };
        Ok(Self { list, extent })
    }

    /// Ids that the host has.
    pub fn upload(ids: &[usize], device: &Device) -> Result<Self> {
        let mut indices = Self::new(&id_tensor(ids, &Device::Cpu)?)?;
        indices.list.move_to(device)?;
        Ok(indices)
    }

    pub fn len(&self) -> usize {
        self.list.elem_count()
    }

    /// From the least to just past the greatest.
    pub fn span(&self) -> Range<usize> {
        self.extent.span.clone()
    }

    pub fn lie_in(&self, rows: &Range<usize>) -> bool {
        self.len() == 0 || (rows.start <= self.span().start && self.span().end <= rows.end)
    }

    /// The first that is not in `0..len`, after its position. Only then are they all read.
    pub fn first_beyond(&self, len: usize) -> Result<Option<(usize, i64)>> {
        if self.lie_in(&(0..len)) {
            return Ok(None);
        }
        let stray = tensor_ids(&self.list)?.into_iter().enumerate().find(|&(_, id)| id >= len);
        Ok(stray.map(|(position, id)| (position, id as i64)))
    }

    /// As rows of a share that starts at row `first`, in which they lie.
    pub fn rows_from(&self, first: usize) -> Result<Rows> {
        let Extent { span, ascends } = &self.extent;
        Ok(match *ascends && span.len() == self.len() {
            true => Rows::Range(span.start.saturating_sub(first)..span.end.saturating_sub(first)),
            false => Rows::List(with_each(&self.list, Binary::Sub, first)?),
        })
    }

    /// The distinct ones in ascending order, and the place of each among those.
    pub fn distinct(&self) -> Result<(Tensor, Rows)> {
        if self.extent.ascends {
            return Ok((self.list.clone(), Rows::Range(0..self.len())));
        }
        let most = self.span().end as u64 - 1;
        let [ids, places] = Distinct { ids: self.list.clone(), most }.run(self.list.device())?;
        Ok((ids, Rows::List(places)))
    }
}

struct Measure(Tensor);
movable!(Measure { 0 });

impl Kernel for Measure {
    const NAME: &str = "measure_ids";
    type Output = Extent;

    fn cpu(self) -> Result<Extent> {
        let ids = view::<i64>(&self.0)?;
        let widen =
            |(low, high), &id| (usize::min(low, id as usize), usize::max(high, id as usize));
        let (low, high) = ids.iter().fold((usize::MAX, 0), widen);
        let ascends = ids.is_sorted_by(|&a, &b| (a as usize) < b as usize);
        Ok(Extent { span: low..high.saturating_add(1), ascends })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Extent> {
        let (measures, len) = (gpu.zeros(3, DType::I64)?, self.0.elem_count());
        // SAFETY: the fields of `measure_ids` in `kernels/ids.cu`.
        unsafe { gpu.launch("measure_ids", Grid::turns(len), &[&self.0, &measures, &len]) }?;
        let found = tensor_ids(&measures)?;
        let [low, high] = [!found[0], found[1]];
        Ok(Extent { span: low..high.saturating_add(1), ascends: found[2] == 0 })
    }
}

check!(Measure, |trial| {
    for (len, least_step) in [(1, 0.), (131, 1.), (4100, 1.), (4100, 0.), (300, -3.)] {
        let steps = trial.draw(&[len], DType::I64, |uniform| least_step + 5. * uniform)?;
        let Extent { span, ascends } = Indices::new(&cumsum(&steps, 0, false)?)?.extent;
        let found = id_tensor(&[span.start, span.end, ascends.into()], &Device::Cpu)?;
        trial.exact(format_args!("{len} steps of at least {least_step}"), &found)?;
    }
    Ok(())
});

/// The elements of an integer tensor, as a contiguous i64 vector.
pub(crate) fn vector(tensor: &Tensor) -> Result<Tensor> {
    flatten(&cast(tensor, DType::I64)?)
}

/// `op` of each id and a number.
pub(crate) fn with_each(ids: &Tensor, op: Binary, number: usize) -> Result<Tensor> {
    let is_neutral = match op {
        Binary::Add | Binary::Sub => number == 0,
        Binary::Mul | Binary::Div => number == 1,
        _ => false,
    };
    if is_neutral || ids.elem_count() == 0 {
        return Ok(ids.clone());
    }
    op.with_number(ids, number.try_into().unwrap_or(i64::MAX))
}

/// Where lists of these lengths start when laid end to end, and then their end.
pub(crate) fn offsets(lens: &Tensor) -> Result<Tensor> {
    cumsum(&join(&[zeros(1, DType::I64, lens.device())?, vector(lens)?], 0)?, 0, false)
}

/// [`offsets`], and the last of them, which it reads from the device.
pub(crate) fn offsets_and_sum(lens: &Tensor) -> Result<(Tensor, usize)> {
    let offsets = offsets(lens)?;
    let sum = read_at(&offsets, &[lens.elem_count()])?[0];
    Ok((offsets, sum))
}

//! Reads and writes of a buffer. Ranges count elements of the flattened tensor.

use std::ops::{Bound, Range, RangeBounds};

use candle_core::{DType, Device, Tensor, WithDType};

use super::memory::Reading;
use super::{Counts, Window};
use crate::comm::Kind;
use crate::comm::messenger::Messenger;
use crate::error::{Result, ensure};
use crate::local::combine::combine;
use crate::local::copy::{contiguous, to_host};
use crate::local::host::with_bytes;
use crate::sharding::ReduceOp;

const OUT: Counts = Counts { sent: 1, received: 0 };
const IN: Counts = Counts { sent: 0, received: 1 };
const BOTH: Counts = Counts { sent: 1, received: 1 };

impl Window {
    /// A copy of some elements of a buffer, as a vector on the rank's device. One-sided.
    #[track_caller]
    pub fn get(&self, key: &str, range: impl RangeBounds<usize>) -> Result<Tensor> {
        let buffer = self.find("get", key)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.buffers[buffer].len,
        };
        let bytes = self.locate("get", buffer, start..end)?;
        let values = self.transfer(Kind::Get, buffer, &bytes, OUT, || self.read(buffer, &bytes))?;
        Ok(values.to_device(self.comm.device())?)
    }

    /// Overwrites the elements of a buffer from `start` on. One-sided.
    #[track_caller]
    pub fn put(&self, key: &str, start: usize, values: &Tensor) -> Result<()> {
        let (buffer, bytes) = self.target("put", key, start, values)?;
        let values = staged(values)?;
        self.transfer(Kind::Put, buffer, &bytes, IN, || self.write(buffer, &bytes, &values))
    }

    /// Combines `values` with the elements of a buffer from `start` on, atomically. One-sided.
    #[track_caller]
    pub fn accumulate(&self, key: &str, start: usize, values: &Tensor, op: ReduceOp) -> Result<()> {
        self.update("accumulate", key, start, values, op, IN).map(drop)
    }

    /// Adds to one element of a buffer, atomically, and gives what it was. One-sided.
    #[track_caller]
    pub fn fetch_add<T: WithDType>(&self, key: &str, index: usize, value: T) -> Result<T> {
        let value = Tensor::new(&[value], &Device::Cpu)?;
        Ok(self.update("fetch_add", key, index, &value, ReduceOp::Sum, BOTH)?.to_vec1()?[0])
    }

    /// Rows of `width` elements from buffers of one dtype, in one transfer from each, end to end
    /// on the CPU. Each list ascends, and is in range. It neither locks nor counts messages, so
    /// nobody may ever write to these buffers.
    pub(crate) fn get_rows(
        &self,
        op: &'static str,
        lists: &[(&str, Vec<usize>)],
        width: usize,
    ) -> Result<Tensor> {
        let dtype = self.buffer(lists[0].0)?.dtype;
        let row_bytes = width * dtype.size_in_bytes();
        let mut readings = Vec::new();
        for (key, rows) in lists.iter().filter(|(_, rows)| !rows.is_empty() && width > 0) {
            let run = |rows: &[usize]| rows[0] * row_bytes..(rows[0] + rows.len()) * row_bytes;
            let runs = rows.chunk_by(|row, next| row + 1 == *next).map(run).collect();
            readings.push(Reading { buffer: self.find(op, key)?, runs });
        }
        self.comm.endpoint.call(op, |context| {
            for reading in &readings {
                context.count(Kind::Get, self.payload(reading.buffer, reading.bytes()));
            }
            self.memory.read(&readings, dtype)
        })
    }

    /// The caller does the arithmetic, so it is the same for every dtype and on every transport.
    #[track_caller]
    fn update(
        &self,
        name: &'static str,
        key: &str,
        start: usize,
        values: &Tensor,
        op: ReduceOp,
        messages: Counts,
    ) -> Result<Tensor> {
        let (buffer, bytes) = self.target(name, key, start, values)?;
        ensure!(values.dtype() != DType::F8E8M0, name, "there is no arithmetic on F8E8M0");
        let values = staged(values)?.flatten_all()?;
        self.transfer(Kind::Accumulate, buffer, &bytes, messages, || {
            let before = self.read(buffer, &bytes)?;
            self.write(buffer, &bytes, &combine(&[before.clone(), values], op)?)?;
            Ok(before)
        })
    }

    #[track_caller]
    fn transfer<T>(
        &self,
        kind: Kind,
        buffer: usize,
        bytes: &Range<usize>,
        messages: Counts,
        copy: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.comm.endpoint.call(kind.name(), |context| {
            context.count(kind, self.payload(buffer, bytes.len()));
            self.locked(context, kind.name(), buffer, messages, copy)
        })
    }

    fn read(&self, buffer: usize, bytes: &Range<usize>) -> Result<Tensor> {
        let reading = Reading { buffer, runs: vec![bytes.clone()] };
        self.memory.read(&[reading], self.buffers[buffer].dtype)
    }

    fn write(&self, buffer: usize, bytes: &Range<usize>, values: &Tensor) -> Result<()> {
        with_bytes(values, |values| self.memory.write(buffer, bytes.start, values))?
    }

    fn payload(&self, buffer: usize, bytes: usize) -> usize {
        if self.buffers[buffer].owner == self.comm.rank() { 0 } else { bytes }
    }

    /// The buffer and the bytes that `values` are meant for.
    fn target(
        &self,
        op: &'static str,
        key: &str,
        start: usize,
        values: &Tensor,
    ) -> Result<(usize, Range<usize>)> {
        let buffer = self.find(op, key)?;
        let (held, given) = (self.buffers[buffer].dtype, values.dtype());
        ensure!(held == given, op, "{} holds {held:?}, not {given:?}", self.name(buffer));
        Ok((buffer, self.locate(op, buffer, start..start.saturating_add(values.elem_count()))?))
    }

    /// The bytes of a range of elements, if the buffer has them.
    fn locate(&self, op: &'static str, buffer: usize, range: Range<usize>) -> Result<Range<usize>> {
        let info = &self.buffers[buffer];
        ensure!(
            range.start <= range.end && range.end <= info.len,
            op,
            "{range:?} is not within the {} elements of {}, on rank {}",
            info.len,
            self.name(buffer),
            info.owner
        );
        let width = info.dtype.size_in_bytes();
        Ok(range.start * width..range.end * width)
    }
}

/// A tensor from any device, contiguous in host memory.
pub(super) fn staged(tensor: &Tensor) -> Result<Tensor> {
    contiguous(&to_host(&tensor.detach())?)
}

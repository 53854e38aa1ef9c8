//! Cuts a cloud into compact pieces of space.

use candle_core::{DType, Device, Tensor};

use super::Cloud;
use crate::error::Result;
use crate::local::cast::cast;
use crate::local::check::check;
use crate::local::cuda::Gpu;
use crate::local::host::view;
use crate::local::indices::vector;
use crate::local::kernel::{Kernel, movable};
use crate::local::rows::cut;
use crate::local::sort::sort;

impl Cloud {
    /// For each run of the order between some cuts: its rows, ascending, as i64, and the order of
    /// a cloud of those rows alone.
    pub fn chunks(&self, cuts: &[usize]) -> Result<Vec<[Tensor; 2]>> {
        Chunks { order: self.order.clone(), len: self.len(), cuts }.run(self.order.device())
    }
}

struct Chunks<'a> {
    order: Tensor,
    len: usize,
    cuts: &'a [usize],
}
movable!(Chunks<'_> { order });

impl Kernel for Chunks<'_> {
    const NAME: &'static str = "chunk_cloud";
    type Output = Vec<[Tensor; 2]>;

    fn cpu(self) -> Result<Self::Output> {
        let (order, mut places) = (view::<u32>(&self.order)?, vec![None; self.len]);
        let mut chunks = Vec::new();
        for (chunk, &[start, end]) in (0u32..).zip(self.cuts.array_windows()) {
            for (place, &row) in (0u32..).zip(&order[start..end]) {
                places[row as usize] = Some((chunk, place));
            }
            chunks.push((Vec::with_capacity(end - start), vec![0u32; end - start]));
        }
        for (row, (chunk, place)) in
            (0i64..).zip(places).filter_map(|(row, place)| Some((row, place?)))
        {
            let (rows, order) = &mut chunks[chunk as usize];
            order[place as usize] = rows.len() as u32;
            rows.push(row);
        }
        let tensors = |(rows, order)| {
            Ok([Tensor::new(rows, &Device::Cpu)?, Tensor::new(order, &Device::Cpu)?])
        };
        chunks.into_iter().map(tensors).collect()
    }

    fn cuda(self, _: &Gpu) -> Result<Self::Output> {
        let chunk = |run: Tensor| {
            let [rows, places] = sort(&vector(&run)?, self.len as u64)?;
            let [_, order] = sort(&places, run.elem_count() as u64)?;
            Ok([rows, cast(&order, DType::U32)?])
        };
        cut(&self.order, self.cuts)?.into_iter().map(chunk).collect()
    }
}

check!(Chunks, |trial| {
    let [_, shuffled] = sort(&trial.ids(300, 1000)?, 1000)?;
    let order = cast(&shuffled.narrow(0, 0, 290)?, DType::U32)?;
    let chunks = Chunks { order, len: 300, cuts: &[0, 1, 1, 130, 290] }.run(trial.device())?;
    chunks.as_flattened().iter().try_for_each(|part| trial.exact("four chunks", part))
});

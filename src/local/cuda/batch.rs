//! Starts the kernels that end in a `Batch` of `kernels/batch.cuh`.

use super::{Argument, Gpu, Grid};
use crate::error::Result;

const BATCH_WORDS: usize = 480;

/// Jobs for one kernel, each with its blocks and its fields.
#[derive(Default)]
pub(crate) struct Batch(Vec<(usize, Vec<u64>)>);

impl Batch {
    /// The job's tensors must live until the batch is started.
    pub fn add(&mut self, grid: Grid, fields: &[&dyn Argument]) -> Result<()> {
        let mut words = Vec::new();
        fields.iter().try_for_each(|field| field.write(&mut words))?;
        self.0.extend((grid.blocks > 0).then_some((grid.blocks, words)));
        Ok(())
    }

    /// Starts as few launches as hold all jobs. `shared` are the fields before the batch.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn launch(self, gpu: &Gpu, kernel: &str, shared: &[&dyn Argument]) -> Result<()> {
        let Some((_, first)) = self.0.first() else { return Ok(()) };
        let entry = 1 + first.len();
        for jobs in self.0.chunks(BATCH_WORDS / entry) {
            let (mut words, mut end) = (Vec::with_capacity(BATCH_WORDS), 0);
            for (blocks, fields) in jobs {
                words.push(end as u64);
                words.extend(fields);
                end += blocks;
            }
            words.resize(BATCH_WORDS / entry * entry, i64::MAX as u64);
            // SAFETY: the caller's.
            unsafe { gpu.launch(kernel, Grid::blocks(end), &[shared, &[&words]].concat()) }?;
        }
        Ok(())
    }
}

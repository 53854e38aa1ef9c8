//! Rows of which the last are still on their way. A kernel does what it can before it waits.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::error::Result;
use crate::local::cast::widen;
use crate::local::check::Trial;
use crate::local::copy::{Pitched, contiguous};
use crate::local::cuda::Argument;
use crate::local::host::view;
use crate::local::kernel::Movable;
use crate::local::memory::filled;
use crate::local::real::Real;

pub(crate) struct Table<'a> {
    pub own: Tensor,
    pub late: Option<Box<dyn FnOnce() -> Result<Tensor> + 'a>>,
}

impl From<Tensor> for Table<'_> {
    fn from(own: Tensor) -> Self {
        Self { own, late: None }
    }
}

impl Movable for Table<'_> {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        if let Some(late) = self.late.take() {
            let device = device.clone();
            self.late = Some(Box::new(move || {
                let mut rows = late()?;
                rows.move_to(&device).map(|()| rows)
            }));
        }
        self.own.move_to(device)
    }
}

impl Table<'_> {
    /// On a GPU, starts a kernel without the late rows, and again with them. `launch` gets the
    /// fields of `Table` in `kernels/exact/segments.cu`.
    pub(super) fn launch_twice(self, launch: impl Fn(&dyn Argument) -> Result<()>) -> Result<()> {
        let (own, len) = (Pitched::rows(&self.own)?, self.own.dims()[0]);
        let with = |late: &Pitched| launch(&[&own as &dyn Argument, &len, late]);
        with(&Pitched::default())?;
        match self.late.map(|late| late()).transpose()? {
            Some(late) if late.elem_count() > 0 => with(&Pitched::rows(&late)?),
            _ => Ok(()),
        }
    }

    /// For checks: 11 rows, of which some may be late.
    pub(super) fn samples(trial: &mut Trial, width: usize, dtype: DType) -> Result<[Self; 3]> {
        let mut with_own = |len: usize| {
            let own = trial.random(&[len, width + 1], dtype)?.narrow(1, 1, width)?;
            let late = trial.random(&[11 - len, width], dtype)?;
            Result::<_>::Ok(Self { own, late: Some(Box::new(|| Ok(late))) })
        };
        Ok([with_own(11)?, with_own(9)?, with_own(0)?])
    }
}

/// The rows of a table that are here.
#[derive(Clone, Copy)]
pub(super) struct Present<'a, T> {
    own: &'a [T],
    late: &'a [T],
    pub width: usize,
}

impl<'a, T> Present<'a, T> {
    #[inline(always)]
    pub fn row(self, row: i64) -> Option<&'a [T]> {
        let start = row as usize * self.width;
        match start.checked_sub(self.own.len()) {
            None => Some(&self.own[start..][..self.width]),
            Some(start) => self.late.get(start..start + self.width),
        }
    }
}

/// Makes `len` rows. `fill` fills a run of them from its first, and tells of each that it cannot
/// fill yet; those it gets again, one by one, when the late rows have come.
pub(super) fn in_two_passes<T: Real>(
    table: Table,
    len: usize,
    run: usize,
    fill: impl Fn(Present<T>, usize, &mut [T], &mut Vec<usize>) + Sync,
) -> Result<Tensor> {
    let (own, width) = (contiguous(&widen(&table.own)?)?, table.own.dims()[1]);
    let (own, skipped) = (view::<T>(&own)?, Mutex::new(Vec::new()));
    let present = Present { own: &own, late: &[], width };
    let mut output = filled(len * width, run * width.max(1), &|start, output| {
        let mut rows = Vec::new();
        fill(present, start / width, output, &mut rows);
        skipped.lock().extend((!rows.is_empty()).then(|| (start / width / run, rows)));
    })?;
    if let Some(late) = table.late {
        let late = contiguous(&widen(&late()?)?)?;
        let present = Present { late: &view::<T>(&late)?, ..present };
        let skipped: HashMap<usize, Vec<usize>> = skipped.into_inner().into_iter().collect();
        output.par_chunks_mut(run * width.max(1)).enumerate().for_each(|(index, output)| {
            for &row in skipped.get(&index).into_iter().flatten() {
                fill(
                    present,
                    row,
                    &mut output[(row - index * run) * width..][..width],
                    &mut Vec::new(),
                );
            }
        });
    }
    Ok(Tensor::from_vec(output, (len, width), &Device::Cpu)?)
}

//! Rows of which the last are still on their way. A kernel does what it can before it waits.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::error::Result;
use crate::local::cast::cast;
use crate::local::check::Trial;
use crate::local::copy::{Pitched, contiguous};
use crate::local::cuda::Argument;
use crate::local::floats::{FloatView, Floats, rounded};
use crate::local::host::change;
use crate::local::kernel::Movable;
use crate::local::memory::Scratch;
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
    own: Floats<'a, T>,
    late: Floats<'a, T>,
    /// The rows of each.
    lens: [usize; 2],
    pub width: usize,
}

impl<'a, T: Real> Present<'a, T> {
    /// A row of 16-bit floats is widened into `copy`.
    #[inline(always)]
    pub fn row<'b>(self, row: i64, copy: &'b mut Scratch<T>) -> Option<&'b [T]>
    where
        'a: 'b,
    {
        let (rows, row) = match (row as usize).checked_sub(self.lens[0]) {
            None => (self.own, row as usize),
            Some(row) if row < self.lens[1] => (self.late, row),
            Some(_) => return None,
        };
        Some(rows.run(row * self.width, self.width, copy))
    }
}

/// Makes `len` rows in `dtype`. `fill` fills a run of them from its first, and tells of each that it
/// cannot fill yet; those it gets again, one by one, when the late rows have come.
pub(super) fn in_two_passes<T: Real>(
    table: Table,
    (len, dtype): (usize, DType),
    run: usize,
    fill: impl Fn(Present<T>, usize, &mut [T], &mut Vec<usize>) + Sync,
) -> Result<Tensor> {
    let (own, (rows, width)) = (contiguous(&table.own)?, table.own.dims2()?);
    let (own, skipped) = (FloatView::new(&own)?, Mutex::new(Vec::new()));
    let present = Present { own: own.floats(), late: Floats::Wide(&[]), lens: [rows, 0], width };
    let first = if table.late.is_some() { T::DTYPE } else { dtype };
    let output = rounded((&(len, width).into(), first), run * width.max(1), &|start, output| {
        let mut rows = Vec::new();
        fill(present, start / width, output.zeros(), &mut rows);
        skipped.lock().extend((!rows.is_empty()).then(|| (start / width / run, rows)));
    })?;
    if let Some(late) = table.late {
        let late = contiguous(&late()?)?;
        let (lens, late) = ([rows, late.dims()[0]], FloatView::new(&late)?);
        let present = Present { late: late.floats(), lens, ..present };
        let skipped: HashMap<usize, Vec<usize>> = skipped.into_inner().into_iter().collect();
        change(&output, |output: &mut [T]| {
            output.par_chunks_mut(run * width.max(1)).enumerate().for_each(|(index, output)| {
                for &row in skipped.get(&index).into_iter().flatten() {
                    let output = &mut output[(row - index * run) * width..][..width];
                    fill(present, row, output, &mut Vec::new());
                }
            });
            Ok(())
        })?;
    }
    cast(&output, dtype)
}

//! The steps of a bisection that look at every point.

use std::ops::Range;

use candle_core::{DType, Device, Tensor, WithDType};

use super::cloud::with_ids;
use super::{Ids, REALS};
use crate::error::Result;
use crate::local::check::{Trial, check};
use crate::local::copy::contiguous;
use crate::local::cuda::{Gpu, Grid, fields, typed};
use crate::local::host::view;
use crate::local::ids::{id_tensor, into_id_tensor, tensor_ids};
use crate::local::kernel::{Kernel, movable};
use crate::local::memory::with_capacity;
use crate::local::real::with_real;
use crate::local::reduce::reduce;
use crate::sharding::ReduceOp;

/// Points, each in one cell of space.
#[derive(Clone)]
pub(crate) struct Cells {
    /// `[n, dim]`, f32 or f64.
    rows: Tensor,
    ids: Ids,
    /// i64: the cell of each row, or -1 if it is not finite.
    pub of_rows: Tensor,
    /// The rows that the last tally counted, if it listed them.
    candidates: Option<Tensor>,
}
movable!(Cells { rows, ids, of_rows, candidates });
fields!(Cells: |cells| [&cells.rows, &cells.of_rows, &cells.rows.dim(0)?, &cells.rows.dim(1)?]);

/// What to do with the rows of one cell.
#[derive(Clone)]
pub(crate) struct Cut {
    /// Whose values, with the ids, make the [`key`]s.
    pub axis: usize,
    /// A tally counts the rows among these. A division cuts at their start.
    pub keys: Range<u128>,
    /// A bin holds 2 to this power of keys.
    pub shift: u32,
    /// The first bin, or the cell that the rows below the cut go to. The others go to the next.
    pub first: usize,
}

impl Cut {
    /// Counts nothing, and moves all rows to one cell.
    pub fn none(cell: usize) -> Self {
        Self { axis: 0, keys: u128::MAX..u128::MAX, shift: 0, first: cell }
    }
}

/// A number that orders as (value, id) does.
pub(crate) fn key(value: f64, id: usize) -> u128 {
    // Adding zero makes the two zeros one.
    let bits = (value + 0.).to_bits();
    u128::from(bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)) << 64 | id as u128
}

/// The value whose keys have this upper half. Zero stands for minus infinity.
fn value(order: u64) -> f64 {
    match order {
        0 => f64::NEG_INFINITY,
        _ => f64::from_bits(order ^ ((!order as i64 >> 63) as u64 | 1 << 63)),
    }
}

impl Cells {
    /// Puts the finite rows in cell 0.
    pub fn new(rows: &Tensor, ids: Ids) -> Result<Self> {
        let rows = contiguous(rows)?;
        let of_rows = FirstCell(rows.clone()).run(rows.device())?;
        Ok(Self { rows, ids, of_rows, candidates: None })
    }

    /// The number of finite rows, before any division.
    pub fn usable(&self) -> Result<usize> {
        let minus_others = tensor_ids(&reduce(&self.of_rows, &[0], ReduceOp::Sum, 1.)?)?[0];
        Ok(self.of_rows.elem_count().wrapping_add(minus_others))
    }

    /// The least and the greatest value along each axis, in each of `count` cells.
    pub fn measure(&self, count: usize) -> Result<Vec<[f64; 2]>> {
        Measure { cells: self.clone(), count }.run(self.rows.device())
    }

    /// A histogram of the keys. Until the next division, each cut's keys only narrow.
    pub fn tally(&mut self, cuts: &[Cut], bins: usize) -> Result<Tensor> {
        let counts;
        (counts, self.candidates) =
            Tally { cells: self.clone(), cuts, bins }.run(self.rows.device())?;
        Ok(counts)
    }

    pub fn divide(&mut self, cuts: &[Cut]) -> Result<()> {
        self.candidates = None;
        self.of_rows = Divide { cells: self.clone(), cuts }.run(self.rows.device())?;
        Ok(())
    }

    /// On the CPU, shows `visit` each candidate that is in a cell, with its cut and its key.
    fn each_key<T: WithDType>(
        &self,
        cuts: &[Cut],
        mut visit: impl FnMut(usize, &Cut, u128),
    ) -> Result<()> {
        let (values, cells, dim) =
            (view::<T>(&self.rows)?, view::<i64>(&self.of_rows)?, self.rows.dim(1)?);
        let (values, cells) = (&*values, &*cells);
        let candidates = self.candidates.as_ref().map(view::<i64>).transpose()?;
        with_ids(&self.ids, |ids| {
            let mut show = |row: usize| {
                if let Some(cut) = cuts.get(cells[row] as usize) {
                    visit(
                        row,
                        cut,
                        key(values[row * dim + cut.axis].to_f64(), ids.get(row) as usize),
                    );
                }
            };
            match candidates {
                Some(rows) => rows.iter().for_each(|&row| show(row as usize)),
                None => (0..cells.len()).for_each(show),
            }
        })
    }
}

/// As `Cut` of `kernels/exact/cells.cu`.
fn upload(cuts: &[Cut], device: &Device) -> Result<Tensor> {
    let words = |&Cut { axis, keys: Range { start, end }, shift, first }: &Cut| {
        let [a, b, c, d] = [start >> 64, start, end >> 64, end].map(|half| half as usize);
        [axis, a, b, c, d, shift as usize, first]
    };
    into_id_tensor(cuts.iter().flat_map(words).collect(), device)
}

struct FirstCell(Tensor);
movable!(FirstCell { 0 });

impl Kernel for FirstCell {
    const NAME: &str = "first_cell";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (len, dim) = self.0.dims2()?;
        let mut cells = with_capacity(len)?;
        with_real!(self.0.dtype(), T => {
            let cell = |row: &[T]| i64::from(row.iter().all(|x| x.is_finite())) - 1;
            cells.extend(view::<T>(&self.0)?.chunks_exact(dim).map(cell));
        });
        Ok(Tensor::from_vec(cells, len, &Device::Cpu)?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let ((len, dim), kernel) = (self.0.dims2()?, typed("first_cell", self.0.dtype()));
        let cells = gpu.uninit(len, DType::I64)?;
        // SAFETY: the fields of `first_cell` in `kernels/exact/cells.cu`.
        unsafe { gpu.launch(&kernel, Grid::threads(len), &[&self.0, &cells, &len, &dim]) }?;
        Ok(cells)
    }
}

check!(FirstCell, |trial| {
    for dtype in REALS {
        let cells = Cells::new(&trial.special(&[131, 3], dtype)?, Ids::From(0))?;
        trial.exact(dtype.as_str(), &cells.of_rows)?;
    }
    Ok(())
});

struct Measure {
    cells: Cells,
    count: usize,
}
movable!(Measure { cells });

impl Kernel for Measure {
    const NAME: &str = "measure_cells";
    type Output = Vec<[f64; 2]>;

    fn cpu(self) -> Result<Self::Output> {
        let (Cells { rows, of_rows, .. }, dim) = (&self.cells, self.cells.rows.dim(1)?);
        with_real!(rows.dtype(), T => {
            let mut sides = vec![[T::INFINITY, T::NEG_INFINITY]; self.count * dim];
            let (values, cells) = (view::<T>(rows)?, view::<i64>(of_rows)?);
            for (row, &cell) in values.chunks_exact(dim).zip(&*cells).filter(|(_, cell)| **cell >= 0) {
                for ([low, high], &x) in sides[cell as usize * dim..].iter_mut().zip(row) {
                    if x < *low || x > *high {
                        (*low, *high) = (low.min(x), high.max(x));
                    }
                }
            }
            Ok(sides.into_iter().map(|side| side.map(WithDType::to_f64)).collect())
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Self::Output> {
        let (Self { cells, count }, (len, dim)) = (&self, self.cells.rows.dims2()?);
        let ends = gpu.zeros((*count, dim, 2), DType::I64)?;
        // SAFETY: the fields of `measure_cells` in `kernels/exact/cells.cu`.
        unsafe {
            gpu.launch(
                &typed("measure_cells", cells.rows.dtype()),
                Grid::turns(len),
                &[cells, &ends],
            )
        }?;
        let side = |&[low, high]: &[usize; 2]| [-value(low as u64), value(high as u64)];
        Ok(tensor_ids(&ends)?.as_chunks().0.iter().map(side).collect())
    }
}

check!(Measure, |trial| {
    for (cells, _) in samples(trial)? {
        let sides = Tensor::new(cells.measure(4)?.into_flattened(), &Device::Cpu)?;
        trial.close("three cells and an empty one", &sides)?;
    }
    Ok(())
});

struct Tally<'a> {
    cells: Cells,
    cuts: &'a [Cut],
    bins: usize,
}
movable!(Tally<'_> { cells });

impl Kernel for Tally<'_> {
    const NAME: &'static str = "tally_cells";
    type Output = (Tensor, Option<Tensor>);

    fn cpu(self) -> Result<Self::Output> {
        let (mut counts, mut counted) = (vec![0; self.bins], Vec::new());
        let count = |row, cut: &Cut, key| {
            if cut.keys.contains(&key) {
                counts[cut.first + ((key - cut.keys.start) >> cut.shift) as usize] += 1;
                counted.push(row);
            }
        };
        with_real!(self.cells.rows.dtype(), T => self.cells.each_key::<T>(self.cuts, count))?;
        Ok((id_tensor(&counts, &Device::Cpu)?, Some(into_id_tensor(counted, &Device::Cpu)?)))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Self::Output> {
        let Self { cells, cuts, bins } = self;
        let counts = gpu.zeros(bins, DType::I64)?;
        // SAFETY: the fields of `tally_cells` in `kernels/exact/cells.cu`.
        unsafe {
            gpu.launch(
                &typed("tally_cells", cells.rows.dtype()),
                Grid::turns(cells.rows.dim(0)?),
                &[&cells, &cells.ids, &upload(cuts, gpu.device())?, &counts, &bins],
            )
        }?;
        Ok((counts, None))
    }
}

check!(Tally, |trial| {
    for (mut cells, cuts) in samples(trial)? {
        trial.exact("bins of values and of ids", &cells.tally(&cuts, 1400)?)?;
    }
    Ok(())
});

struct Divide<'a> {
    cells: Cells,
    cuts: &'a [Cut],
}
movable!(Divide<'_> { cells });

impl Kernel for Divide<'_> {
    const NAME: &'static str = "divide_cells";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let mut halves = vec![usize::MAX; self.cells.rows.dim(0)?];
        let place = |row: usize, cut: &Cut, key| {
            halves[row] = cut.first + usize::from(key >= cut.keys.start)
        };
        with_real!(self.cells.rows.dtype(), T => self.cells.each_key::<T>(self.cuts, place))?;
        into_id_tensor(halves, &Device::Cpu)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { cells, cuts } = self;
        let halves = gpu.uninit(cells.of_rows.shape(), DType::I64)?;
        // SAFETY: the fields of `divide_cells` in `kernels/exact/cells.cu`.
        unsafe {
            gpu.launch(
                &typed("divide_cells", cells.rows.dtype()),
                Grid::threads(halves.elem_count()),
                &[&cells, &cells.ids, &upload(cuts, gpu.device())?, &halves],
            )
        }?;
        Ok(halves)
    }
}

check!(Divide, |trial| {
    for (mut cells, cuts) in samples(trial)? {
        cells.divide(&cuts)?;
        trial.exact("cuts by value and by id", &cells.of_rows)?;
    }
    Ok(())
});

/// Three cells in each dtype, and their cuts, for checks.
fn samples(trial: &mut Trial) -> Result<Vec<(Cells, [Cut; 3])>> {
    let cuts = [
        Cut { axis: 2, keys: key(-1., 0)..key(1., 0), shift: 120, first: 0 },
        Cut::none(7),
        Cut { axis: 1, keys: key(0.25, 300)..key(0.25, 1900), shift: 2, first: 900 },
    ];
    let sample = |dtype| {
        let rows = trial.draw(&[2100, 3], dtype, |uniform| (12. * uniform).floor() / 4. - 1.5)?;
        let of_rows = trial.draw(&[2100], DType::I64, |uniform| (4. * uniform).floor() - 1.)?;
        Ok((Cells { rows, ids: Ids::From(9), of_rows, candidates: None }, cuts.clone()))
    };
    REALS.into_iter().map(sample).collect()
}

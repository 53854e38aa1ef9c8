//! Which queries concern which part of space.

use candle_core::{DType, Device, Tensor, WithDType};

use super::cpu::regions::Question;
use super::cpu::simd::SimdFloat;
use super::space::{metric, periods, upload};
use super::{Cells, Ids, Space, cpu};
use crate::error::Result;
use crate::local::check::check;
use crate::local::copy::contiguous;
use crate::local::cuda::{Gpu, Grid, typed};
use crate::local::host::view;
use crate::local::ids::{id_tensor, tensor_ids};
use crate::local::indices::offsets_and_sum;
use crate::local::kernel::{Kernel, movable};
use crate::local::real::with_real;
use crate::local::rows::Rows;
use crate::local::sort::Groups;

/// The least and the greatest value of each column. It is empty if there are no points.
pub(super) type Region = Vec<[f64; 2]>;

/// The boxes around the points of several ranks.
#[derive(Clone)]
pub(crate) struct Regions {
    pub space: Space,
    pub boxes: Vec<Region>,
    /// The position of the caller's own box.
    pub own: usize,
}

impl Regions {
    /// The box around the finite rows.
    pub fn around(rows: &Tensor) -> Result<Region> {
        Around(contiguous(rows)?).run(rows.device())
    }

    /// For each box but the caller's, the finite rows whose squared distance to it is within their
    /// bound. `bounds` has one for each row, or one for all.
    pub fn reached(&self, rows: &Tensor, bounds: &Tensor) -> Result<Vec<Rows>> {
        let bounds = Some(contiguous(bounds)?);
        Survey { regions: self, rows: contiguous(rows)?, bounds }.run(rows.device())
    }

    /// For each box, the finite rows to which it is the nearest. Ties go to the caller's.
    pub fn nearest(&self, rows: &Tensor) -> Result<Vec<Rows>> {
        Survey { regions: self, rows: contiguous(rows)?, bounds: None }.run(rows.device())
    }
}

struct Around(Tensor);
movable!(Around { 0 });

impl Kernel for Around {
    const NAME: &str = "bounding_box";
    type Output = Region;

    fn cpu(self) -> Result<Region> {
        around_on_host(&self.0)
    }

    fn cuda(self, _: &Gpu) -> Result<Region> {
        let mut sides = Cells::new(&self.0, Ids::From(0))?.measure(1)?;
        sides.retain(|[low, high]| low <= high);
        Ok(sides)
    }
}

check!(Around, |trial| {
    for ((space, dtype), len) in Space::samples().zip([0, 1, 2100, 33, 129, 300, 64, 200]) {
        let sides = Regions::around(&space.sample(trial, len, dtype)?)?.into_flattened();
        trial.close(format_args!("{len} points"), &Tensor::new(sides, &Device::Cpu)?)?;
    }
    Ok(())
});

struct Survey<'a> {
    regions: &'a Regions,
    rows: Tensor,
    /// Without them, the nearest box is wanted.
    bounds: Option<Tensor>,
}
movable!(Survey<'_> { rows, bounds });

impl Kernel for Survey<'_> {
    const NAME: &'static str = "survey_regions";
    type Output = Vec<Rows>;

    fn cpu(self) -> Result<Vec<Rows>> {
        let Self { regions, rows, bounds } = self;
        let answers =
            with_real!(rows.dtype(), T => survey_on_host::<T>(regions, &rows, bounds.as_ref()))?;
        answers.iter().map(|rows| Rows::new(rows, &Device::Cpu)).collect()
    }

    /// Counts the answers of each row, lists them, and groups them by box.
    fn cuda(self, gpu: &Gpu) -> Result<Vec<Rows>> {
        let Self { regions: Regions { space, boxes, own }, rows, bounds } = self;
        let in_turn = (*own..boxes.len()).chain(0..*own).skip(bounds.is_some().into());
        let ranks: Vec<usize> = in_turn.filter(|&rank| !boxes[rank].is_empty()).collect();
        let sides: Region = ranks.iter().flat_map(|&rank| boxes[rank].clone()).collect();
        let (sides, listed) =
            (upload(sides.as_flattened(), &rows)?, id_tensor(&ranks, gpu.device())?);
        let (space, len) = (space.beside(&rows)?, rows.dim(0)?);
        let each = bounds.as_ref().is_some_and(|bounds| bounds.elem_count() > 1);
        let launch = |[counts, offsets, askers, answers]: [Option<&Tensor>; 4]| {
            // SAFETY: the fields of `survey_regions` in `kernels/exact/regions.cu`.
            unsafe {
                gpu.launch(
                    &typed("survey_regions", rows.dtype()),
                    Grid::threads(len),
                    &[
                        &space,
                        &rows,
                        &sides,
                        &listed,
                        &bounds,
                        &each,
                        own,
                        &ranks.len(),
                        &len,
                        &counts,
                        &offsets,
                        &askers,
                        &answers,
                    ],
                )
            }
        };
        let counts = gpu.uninit(len, DType::I64)?;
        launch([Some(&counts), None, None, None])?;
        let (offsets, total) = offsets_and_sum(&counts)?;
        let (askers, answers) = (gpu.uninit(total, DType::I64)?, gpu.uninit(total, DType::I64)?);
        launch([None, Some(&offsets), Some(&askers), Some(&answers)])?;
        let Groups { members, starts } = Groups::new(&answers, boxes.len())?;
        Rows::runs(&Rows::List(members).select(&askers, 0)?, &tensor_ids(&starts)?)
    }
}

check!(Survey, |trial| {
    for ((space, dtype), len) in Space::samples().zip([300, 1, 0, 133, 129, 300, 64, 200]) {
        let around = |len| Regions::around(&space.sample(trial, len, dtype)?);
        let boxes = [2, 0, 3, 1, 5].into_iter().map(around).collect::<Result<_>>()?;
        let (rows, regions) = (space.sample(trial, len, dtype)?, Regions { space, boxes, own: 2 });
        let bounds =
            trial.draw(&[len], dtype, |uniform| uniform * 0.3 * regions.space.dim as f64)?;
        for rows in [regions.nearest(&rows)?, regions.reached(&rows, &bounds)?].concat() {
            trial.exact(format_args!("{:?}", regions.space), &rows.list(trial.device())?)?;
        }
    }
    Ok(())
});

fn around_on_host(rows: &Tensor) -> Result<Region> {
    with_real!(rows.dtype(), T => {
        let sides = cpu::regions::around(&view::<T>(rows)?, rows.dim(1)?);
        Ok(sides.into_iter().map(|side| side.map(WithDType::to_f64)).collect())
    })
}

fn survey_on_host<T: SimdFloat + WithDType>(
    all: &Regions,
    rows: &Tensor,
    bounds: Option<&Tensor>,
) -> Result<Vec<Vec<usize>>> {
    let convert = |sides: &Region| sides.iter().map(|side| side.map(T::nearest)).collect();
    let (boxes, periods): (Vec<_>, _) =
        (all.boxes.iter().map(convert).collect(), periods(&all.space));
    let bounds = bounds.map(view).transpose()?;
    let question = bounds.as_deref().map_or(Question::Nearest, Question::Reached);
    Ok(cpu::regions::survey(
        metric(&all.space, &periods),
        &view(rows)?,
        (&boxes, all.own),
        question,
    ))
}

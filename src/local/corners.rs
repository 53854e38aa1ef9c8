//! The cells around points in a grid, and their weights in a linear interpolation.

use candle_core::{DType, Device, Tensor};

use super::cast::cast;
use super::check::{Trial, check};
use super::copy::contiguous;
use super::cuda::{Argument, Gpu, Grid, typed};
use super::host::view;
use super::ids::id_tensor;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled};
use super::number::Number;
use super::real::{Real, with_real};
use crate::error::Result;

/// What lies outside the grid, in PyTorch's words. As in `kernels/exact/corners.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Padding {
    Zeros,
    Border,
    Reflection,
    Periodic,
}

/// Points in a grid of one to three spatial dims. Each has `2^dims` corners, and bit `i` of a corner's
/// number says whether it is the upper cell in coordinate `i`.
#[derive(Clone)]
pub(crate) struct Corners {
    /// Contiguous f64, so that large grids keep their digits. The last dim's coordinate is first.
    points: Tensor,
    /// For the batch and each spatial dim, where its blocks start, and then its length.
    cuts: Vec<Vec<usize>>,
    padding: Padding,
    /// Whether -1 and 1 are the centers of the outer cells, or else their edges.
    aligned: bool,
}
movable!(Corners { points });

/// A point along one dim.
#[derive(Clone, Copy, Default)]
struct Place {
    /// The cell before it.
    cell: i64,
    /// Its way to the next, from 0 to 1, and the slope of that in the coordinate.
    way: f64,
    slope: f64,
}

impl Corners {
    /// `points` is `[samples, any dims.., coordinates]`.
    pub fn new(
        points: &Tensor,
        cuts: Vec<Vec<usize>>,
        padding: Padding,
        aligned: bool,
    ) -> Result<Self> {
        Ok(Self { points: contiguous(&cast(points, DType::F64)?)?, cuts, padding, aligned })
    }

    /// The `[points, corners]` cells, of each point's entry in `samples`. They are numbered block after
    /// block. A corner outside the grid, or of a point that is not finite, gets the number of cells.
    pub fn cells(&self, samples: &Tensor) -> Result<Tensor> {
        Cells { corners: self.clone(), samples: samples.clone() }.run(self.points.device())
    }

    /// Their weights in f32 or f64, differentiated in each coordinate whose bit `slopes` has. Those of a
    /// point that is not finite are NaN.
    pub fn weights(&self, slopes: usize, dtype: DType) -> Result<Tensor> {
        Weights { corners: self.clone(), slopes, dtype }.run(self.points.device())
    }

    fn dims(&self) -> usize {
        self.cuts.len() - 1
    }

    fn len(&self, dim: usize) -> usize {
        self.cuts[dim][self.cuts[dim].len() - 1]
    }

    fn shape(&self) -> (usize, usize) {
        (self.points.elem_count() / self.dims(), 1 << self.dims())
    }

    fn place(&self, coordinate: usize, value: f64) -> Place {
        let len = self.len(self.dims() - coordinate) as f64;
        let (span, low) = if self.aligned { (len - 1., 0.) } else { (len, -0.5) };
        let mut slope = span / 2.;
        // The product must not overflow.
        let mut at = (value.clamp(-1e200, 1e200) + 1.) * slope;
        if self.padding == Padding::Reflection && span > 0. {
            slope = if at < 0. { -slope } else { slope };
            at = at.abs() % (2. * span);
            if at >= span {
                (at, slope) = (2. * span - at, -slope);
            }
        }
        at += low;
        at = match self.padding {
            Padding::Periodic => at % len,
            Padding::Zeros => at.clamp(-2., len),
            Padding::Border | Padding::Reflection => {
                slope = if at <= 0. || at >= len - 1. { 0. } else { slope };
                at.clamp(0., len - 1.)
            }
        };
        Place { cell: at.floor() as i64, way: at - at.floor(), slope }
    }

    /// A value for each corner, from its point's number, its own, and the place in each coordinate.
    fn map<T: Number>(
        &self,
        not_finite: T,
        value: impl Fn(usize, usize, &[Place]) -> T + Sync,
    ) -> Result<Tensor> {
        let (points, dims, (count, corners)) =
            (&*view::<f64>(&self.points)?, self.dims(), self.shape());
        let values = filled(count * corners, GRAIN, &|start, output: &mut [T]| {
            for (point, output) in (start / corners..).zip(output.chunks_exact_mut(corners)) {
                let (values, mut places) = (&points[point * dims..][..dims], [Place::default(); 3]);
                if !values.iter().all(|value| value.is_finite()) {
                    output.fill(not_finite);
                    continue;
                }
                for (coordinate, &value) in values.iter().enumerate() {
                    places[coordinate] = self.place(coordinate, value);
                }
                for (corner, output) in output.iter_mut().enumerate() {
                    *output = value(point, corner, &places[..dims]);
                }
            }
        })?;
        Ok(Tensor::from_vec(values, (count, corners), &Device::Cpu)?)
    }
}

impl Argument for Corners {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        self.points.write(words)?;
        let (mut fields, mut first) = (vec![self.shape().0, self.dims()], 0);
        for (dim, cuts) in self.cuts.iter().enumerate() {
            fields.extend([self.len(dim), first, cuts.len() - 1]);
            first += cuts.len();
        }
        fields.resize(2 + 4 * 3, 0);
        fields.extend([self.padding as usize, self.aligned.into()]);
        fields.iter().try_for_each(|field| field.write(words))
    }
}

struct Cells {
    corners: Corners,
    samples: Tensor,
}
movable!(Cells { corners, samples });

impl Cells {
    /// The points of a sample, and the cells of the grid.
    fn counts(&self) -> [usize; 2] {
        let cells = (0..=self.corners.dims()).map(|dim| self.corners.len(dim)).product();
        [self.corners.shape().0 / self.samples.elem_count().max(1), cells]
    }
}

impl Kernel for Cells {
    const NAME: &str = "corner_cells";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (corners, [per_sample, cells]) = (&self.corners, self.counts());
        let samples = &*view::<i64>(&self.samples)?;
        corners.map(cells as i64, |point, corner, places| {
            let spatial = (0..places.len()).rev();
            let spatial = spatial.map(|at| places[at].cell + (corner >> at & 1) as i64);
            let rows = [samples[point / per_sample]].into_iter().chain(spatial);
            let (mut before, mut size, mut within) = (0, 1, 0);
            for (mut row, cuts) in rows.zip(&corners.cuts) {
                let len = cuts[cuts.len() - 1];
                if corners.padding == Padding::Periodic {
                    row = row.rem_euclid(len as i64);
                }
                let Some(row) = usize::try_from(row).ok().filter(|&row| row < len) else {
                    return cells as i64;
                };
                let next = cuts.partition_point(|&cut| cut <= row);
                let (start, extent) = (cuts[next - 1], cuts[next] - cuts[next - 1]);
                before = before * len + size * start;
                (size, within) = (size * extent, within * extent + row - start);
            }
            (before + within) as i64
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { corners, samples }, [per_sample, cells]) = (&self, self.counts());
        let is_cut = corners.cuts.iter().any(|cuts| cuts.len() > 2);
        let cuts = is_cut.then(|| id_tensor(&corners.cuts.concat(), gpu.device())).transpose()?;
        let output = gpu.uninit(corners.shape(), DType::I64)?;
        // SAFETY: the fields of `corner_cells` in `kernels/exact/corners.cu`.
        unsafe {
            gpu.launch(
                "corner_cells",
                Grid::threads(output.elem_count()),
                &[corners, &cuts, samples, &per_sample, &cells, &output],
            )
        }?;
        Ok(output)
    }
}

struct Weights {
    corners: Corners,
    slopes: usize,
    dtype: DType,
}
movable!(Weights { corners });

impl Kernel for Weights {
    const NAME: &str = "corner_weights";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let weight = |corner: usize, places: &[Place]| {
            let factor =
                |(at, place): (usize, &Place)| match (self.slopes >> at & 1, corner >> at & 1) {
                    (0, 0) => 1. - place.way,
                    (0, _) => place.way,
                    (_, 0) => -place.slope,
                    _ => place.slope,
                };
            places.iter().enumerate().map(factor).product()
        };
        with_real!(self.dtype, T => {
            self.corners.map(T::NAN, |_, corner, places| T::of(weight(corner, places)))
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { corners, slopes, dtype } = &self;
        let output = gpu.uninit(corners.shape(), *dtype)?;
        let (kernel, grid) = (typed("corner_weights", *dtype), Grid::threads(output.elem_count()));
        // SAFETY: the fields of `corner_weights` in `kernels/exact/corners.cu`.
        unsafe { gpu.launch(&kernel, grid, &[corners, slopes, &output]) }?;
        Ok(output)
    }
}

/// For checks: points of three samples, in grids with and without blocks.
fn samples(
    trial: &mut Trial,
    visit: impl Fn(&mut Trial, &str, Corners) -> Result<()>,
) -> Result<()> {
    use Padding::*;
    let grids = [
        vec![vec![0, 3], vec![0, 7]],
        vec![vec![0, 1, 3], vec![0, 1], vec![0, 0, 2, 2, 5, 5]],
        vec![vec![0, 3], vec![0, 1, 4], vec![0, 6], vec![0, 2, 3, 5]],
    ];
    for cuts in grids {
        let points = trial.special(&[3, 23, cuts.len() - 1], DType::F32)?;
        for padding in [Zeros, Border, Reflection, Periodic] {
            for aligned in [false, true] {
                let corners = Corners::new(&points, cuts.clone(), padding, aligned)?;
                visit(trial, &format!("{padding:?}, aligned: {aligned}"), corners)?;
            }
        }
    }
    Ok(())
}

check!(Cells, |trial| samples(trial, |trial, case, corners| {
    let samples = trial.ids(3, 3)?;
    trial.exact(case, &corners.cells(&samples)?)
}));

check!(Weights, |trial| samples(trial, |trial, case, corners| {
    trial.exact(case, &corners.weights(0, DType::F32)?)?;
    trial.exact(case, &corners.weights(5, DType::F64)?)
}));

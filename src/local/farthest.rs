//! Farthest point sampling, a step at a time: each rank *proposes* its farthest point of each cloud, and then
//! takes in the best of all proposals. Neighboring points form *buckets*, most of which a new sample is too far
//! from to change. Distances are in f64, with the same bits on every device.

use candle_core::{DType, Device, Tensor};

use super::cast::cast;
use super::check::check;
use super::copy::{contiguous, join, reshape};
use super::cuda::{Gpu, Grid, fields};
use super::device::zeros;
use super::host::{change, view};
use super::ids::{id_tensor, tensor_ids};
use super::indices::vector;
use super::kernel::{Kernel, movable};
use super::real::{fold_lanes, vectorized};
use super::rows::Rows;
use super::search::{Cloud, Ids, LEAF, Space};
use super::sort::Groups;
use super::surface::greater;
use crate::error::Result;

/// The finite points of one rank, by cloud and by bucket.
pub(crate) struct Sampler {
    /// `[dim, len]`, and their ids as floats.
    points: Tensor,
    ids: Tensor,
    /// Each bucket's first point and then their end, each bucket's cloud, and each cloud's first bucket and then their end.
    table: Tensor,
    /// Each point's squared distance from the samples, or -1 for a sample; `[dim, 2, buckets]` sides of boxes;
    /// `[3, buckets]` for the distance, id and place of each one's farthest point; and `[clouds, samples]` ids.
    state: Tensor,
    buckets: usize,
    samples: usize,
    /// The points of each cloud.
    pub counts: Vec<usize>,
}

movable!(Sampler { points, ids, table, state });
fields!(Sampler: |s| [&s.points, &s.ids, &s.table, &s.state, &s.dim(), &s.len(), &s.buckets, &s.counts.len(), &s.samples]);

impl Sampler {
    /// `[rows, dim]` points, each with an id that is distinct in its cloud, and with that cloud if there are several.
    pub fn new(
        points: &Tensor,
        ids: &Tensor,
        clouds: Option<(&Tensor, usize)>,
        samples: usize,
    ) -> Result<Self> {
        let (dim, device) = (points.dims()[1], points.device());
        let space = Space { dim, batched: clouds.is_some(), periods: Vec::new() };
        let cloud =
            Cloud::new(&space, space.rows(points, clouds.map(|clouds| clouds.0))?, Ids::From(0))?;
        let (mut order, mut ends) = (Rows::List(vector(&cloud.order)?), vec![0, cloud.usable()]);
        if let Some((of_rows, count)) = clouds {
            let Groups { members, starts } = Groups::new(&order.select(of_rows, 0)?, count)?;
            (order, ends) = (
                Rows::List(Rows::List(members).select(&order.list(device)?, 0)?),
                tensor_ids(&starts)?,
            );
        }
        let (mut starts, mut owners, mut firsts) = (Vec::new(), Vec::new(), vec![0]);
        for (cloud, &[start, end]) in ends.array_windows().enumerate() {
            // A step looks at every bucket of a cloud, and at the points of a few.
            starts.extend(
                (start..end).step_by(((end - start).isqrt() / 4).next_power_of_two().max(LEAF)),
            );
            owners.resize(starts.len(), cloud);
            firsts.push(starts.len());
        }
        let (len, buckets) = (cloud.usable(), starts.len());
        let counts = Vec::from_iter(ends.array_windows().map(|[start, end]| end - start));
        Ok(Self {
            points: contiguous(&cast(&order.select(points, 0)?.t()?, DType::F64)?)?,
            ids: cast(&order.select(ids, 0)?, DType::F64)?,
            table: id_tensor(&[starts, vec![len], owners, firsts].concat(), device)?,
            state: zeros(
                len + (2 * dim + 3) * buckets + counts.len() * samples,
                DType::F64,
                device,
            )?,
            buckets,
            samples,
            counts,
        })
    }

    /// The `[clouds, samples]` ids. `share` gives the proposals of all ranks, from this one's. Every cloud must have
    /// enough points. It starts at the point with the id `first`, or else at its lowest.
    pub fn run(
        mut self,
        first: usize,
        mut share: impl FnMut(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (device, mut proposals) = (self.state.device().clone(), None);
        for step in 0..=self.samples {
            let own = Step {
                sampler: &mut self,
                proposals,
                step: step.saturating_sub(1),
                first: first as f64,
            }
            .run(&device)?;
            proposals = (step < self.samples).then(|| contiguous(&share(own)?)).transpose()?;
        }
        let (end, dims) = (self.state.elem_count(), [self.counts.len(), self.samples]);
        reshape(&vector(&Rows::Range(end - dims[0] * dims[1]..end).select(&self.state, 0)?)?, &dims)
    }

    fn dim(&self) -> usize {
        self.points.dims()[0]
    }

    fn len(&self) -> usize {
        self.points.dims()[1]
    }
}

/// It gives `[clouds, 2 + dim]` proposals: each a squared distance, an id and a point. The first step has none to take in.
struct Step<'a> {
    sampler: &'a mut Sampler,
    proposals: Option<Tensor>,
    step: usize,
    first: f64,
}

movable!(Step<'_> { sampler, proposals });

impl Kernel for Step<'_> {
    const NAME: &'static str = "farthest_points";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Sampler { points, ids, table, state, buckets, samples, counts } = &*self.sampler;
        let (dim, len, buckets) = (self.sampler.dim(), self.sampler.len(), *buckets);
        let (points, ids, table) =
            (&*view::<f64>(points)?, &*view::<f64>(ids)?, &*view::<i64>(table)?);
        let (proposals, mut own) =
            (self.proposals.as_ref().map(view::<f64>).transpose()?, Vec::new());
        change(state, |state: &mut [f64]| {
            let (squared, rest) = state.split_at_mut(len);
            let (sides, rest) = rest.split_at_mut(2 * dim * buckets);
            let (bests, picks) = rest.split_at_mut(3 * buckets);
            let mut host = Host {
                points,
                ids,
                starts: table,
                squared,
                sides,
                bests,
                buckets,
                gaps: Vec::new(),
                scratch: Vec::new(),
            };
            for (cloud, &[start, end]) in table[2 * buckets + 1..].array_windows().enumerate() {
                let range = start as usize..end as usize;
                let winner = proposals.as_ref().and_then(|all| {
                    let all = all.chunks(2 + dim).skip(cloud).step_by(counts.len());
                    all.reduce(
                        |a, b| if b[0] > a[0] || (b[0] == a[0] && b[1] < a[1]) { b } else { a },
                    )
                });
                match winner {
                    Some(winner) => {
                        picks[cloud * samples + self.step] = winner[1];
                        vectorized!(host.take_in(range.clone(), winner[1], &winner[2..]));
                    }
                    None => range.clone().for_each(|bucket| host.measure(bucket, dim, self.first)),
                }
                let [tops, ids, places] =
                    [0, 1, 2].map(|field| &host.bests[field * buckets..][range.clone()]);
                match vectorized!(farthest(tops, ids)) {
                    Some(at) => own.extend(
                        [tops[at], ids[at]]
                            .into_iter()
                            .chain((0..dim).map(|axis| points[axis * len + places[at] as usize])),
                    ),
                    None => own.extend(
                        [f64::NEG_INFINITY, f64::INFINITY].into_iter().chain(vec![0.; dim]),
                    ),
                }
            }
            Ok(())
        })?;
        Ok(Tensor::from_vec(own, (counts.len(), 2 + dim), &Device::Cpu)?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { proposals, step, first, .. }, sampler) = (&self, &*self.sampler);
        let own = gpu.uninit((sampler.counts.len(), 2 + sampler.dim()), DType::F64)?;
        let ranks = proposals.as_ref().map_or(0, |all| all.elem_count() / own.elem_count());
        // SAFETY: the fields of the two kernels in `kernels/exact/farthest.cu`.
        unsafe {
            gpu.launch(
                "farthest_update",
                Grid::blocks(sampler.buckets),
                &[sampler, proposals, &ranks, first],
            )?;
            gpu.launch(
                "farthest_propose",
                Grid::blocks(sampler.counts.len()),
                &[sampler, proposals, &ranks, step, &own],
            )?;
        }
        Ok(own)
    }
}

/// The place of the greatest distance, and among equal ones that of the lowest id.
#[inline(always)]
fn farthest(squared: &[f64], ids: &[f64]) -> Option<usize> {
    let top = fold_lanes(squared, squared, f64::NEG_INFINITY, |x, _| x, greater);
    let mut best: Option<usize> = None;
    for (run, values) in squared.chunks(LEAF).enumerate() {
        if values.iter().fold(false, |any, &x| any | (x == top)) {
            let places =
                (run * LEAF..).zip(values).filter(|entry| *entry.1 == top).map(|entry| entry.0);
            best = places.chain(best).min_by(|&a, &b| ids[a].total_cmp(&ids[b]));
        }
    }
    best
}

/// A sampler's tensors on the CPU.
struct Host<'a> {
    points: &'a [f64],
    ids: &'a [f64],
    starts: &'a [i64],
    squared: &'a mut [f64],
    sides: &'a mut [f64],
    bests: &'a mut [f64],
    buckets: usize,
    gaps: Vec<f64>,
    scratch: Vec<f64>,
}

impl Host<'_> {
    #[inline(always)]
    fn span(&self, bucket: usize) -> std::ops::Range<usize> {
        self.starts[bucket] as usize..self.starts[bucket + 1] as usize
    }

    fn measure(&mut self, bucket: usize, dim: usize, first: f64) {
        for axis in 0..dim {
            let values = self.points[axis * self.ids.len()..][self.span(bucket)].iter().copied();
            self.sides[2 * axis * self.buckets + bucket] =
                values.clone().fold(f64::INFINITY, f64::min);
            self.sides[(2 * axis + 1) * self.buckets + bucket] =
                values.fold(f64::NEG_INFINITY, f64::max);
        }
        for at in self.span(bucket) {
            self.squared[at] = if self.ids[at] == first { f64::INFINITY } else { f64::MAX };
        }
        self.rank(bucket);
    }

    /// Lowers the distances in a cloud's buckets by a new sample.
    #[inline(always)]
    fn take_in(&mut self, buckets: std::ops::Range<usize>, id: f64, sample: &[f64]) {
        self.gaps.clear();
        self.gaps.resize(buckets.len(), 0.);
        for (axis, &x) in sample.iter().enumerate() {
            let side =
                |side: usize| &self.sides[(2 * axis + side) * self.buckets..][buckets.clone()];
            for ((gap, &low), &high) in self.gaps.iter_mut().zip(side(0)).zip(side(1)) {
                let apart = greater(greater(0., low - x), x - high);
                *gap += apart * apart;
            }
        }
        for (at, bucket) in buckets.enumerate() {
            if self.gaps[at] > self.bests[bucket] {
                continue;
            }
            let span = self.span(bucket);
            self.scratch.clear();
            self.scratch.resize(span.len(), 0.);
            for (axis, &x) in sample.iter().enumerate() {
                for (sum, &value) in
                    self.scratch.iter_mut().zip(&self.points[axis * self.ids.len()..][span.clone()])
                {
                    *sum += (value - x) * (value - x);
                }
            }
            for (old, &new) in self.squared[span.clone()].iter_mut().zip(&self.scratch) {
                *old = if new < *old { new } else { *old };
            }
            if self.gaps[at] == 0.
                && let Some(own) = self.ids[span.clone()].iter().position(|&own| own == id)
            {
                self.squared[span.start + own] = -1.;
            }
            // The farthest stays so unless its own distance fell.
            if self.squared[self.bests[2 * self.buckets + bucket] as usize] != self.bests[bucket] {
                self.rank(bucket);
            }
        }
    }

    #[inline(always)]
    fn rank(&mut self, bucket: usize) {
        let span = self.span(bucket);
        let at = span.start
            + farthest(&self.squared[span.clone()], &self.ids[span]).expect("a bucket has points");
        for (field, value) in [self.squared[at], self.ids[at], at as f64].into_iter().enumerate() {
            self.bests[field * self.buckets + bucket] = value;
        }
    }
}

check!(Step<'_>, |trial| {
    // A grid makes ties and repeats.
    let on_grid =
        |uniform: f64| if uniform < 0.01 { f64::NAN } else { (uniform * 5.).floor() * 0.3 };
    for (dims, dtype, clouds) in [([300, 3], DType::F32, 1), ([150, 2], DType::F64, 3)] {
        let (points, of_rows) = (trial.draw(&dims, dtype, on_grid)?, trial.ids(dims[0], clouds)?);
        let ids = Rows::Range(7..7 + dims[0]).list(trial.device())?;
        let sampler = Sampler::new(&points, &ids, (clouds > 1).then_some((&of_rows, clouds)), 27)?;
        trial.exact(
            format_args!("of {clouds} clouds"),
            &sampler.run(9, |own| join(&[own.clone(), own], 0))?,
        )?;
    }
    Ok(())
});

//! From the rows of an edge's ends to the edge's own.

use candle_core::{Device, Tensor};

use super::table::{Table, in_two_passes};
use crate::error::Result;
use crate::local::cast::{cast, widen};
use crate::local::check::{FLOATS, check};
use crate::local::copy::{Pitched, contiguous};
use crate::local::cuda::{Gpu, Grid, Team, typed};
use crate::local::device::zeros;
use crate::local::floats::FloatView;
use crate::local::host::view;
use crate::local::kernel::{Kernel, movable};
use crate::local::memory::{GRAIN, Scratch, filled};
use crate::local::real::{fold_lanes, vectorized, with_real};

/// What is added to the row of an edge's source.
pub(crate) struct Ends {
    pub destinations: Tensor,
    /// Each edge's row of those.
    pub rows: Tensor,
    pub edges: Tensor,
}
movable!(Ends { destinations, rows, edges });

/// For each edge, the row of `table` that `rows` names. With `ends`, the ReLU of their sum.
pub(crate) fn gather_sum(table: Table, rows: &Tensor, ends: Option<Ends>) -> Result<Tensor> {
    GatherSum { table, rows: rows.clone(), ends }.run(rows.device())
}

struct GatherSum<'a> {
    table: Table<'a>,
    rows: Tensor,
    ends: Option<Ends>,
}
movable!(GatherSum<'_> { table, rows, ends });

impl Kernel for GatherSum<'_> {
    const NAME: &'static str = "gather_sum";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (dtype, run) =
            (self.table.own.dtype(), GRAIN.div_ceil(self.table.own.dims()[1].max(1)));
        let ends = self.ends.map(|ends| {
            Result::<_>::Ok((contiguous(&ends.destinations)?, ends.rows, contiguous(&ends.edges)?))
        });
        let (ends, rows) = (ends.transpose()?, &*view::<i64>(&self.rows)?);
        with_real!(dtype, T => {
            let views = ends.as_ref().map(|(a, rows, b)| Result::<_>::Ok((FloatView::<T>::new(a)?, view::<i64>(rows)?, FloatView::<T>::new(b)?)));
            let views = views.transpose()?;
            let ends = views.as_ref().map(|(a, rows, b)| (a.floats(), &**rows, b.floats()));
            in_two_passes::<T>(self.table, (rows.len(), dtype), run, |table, first, output, skipped| vectorized!({
                let (width, [mut a, mut b, mut c]) = (table.width, [(); 3].map(|()| Scratch::new()));
                for (edge, total) in (first..).zip(output.chunks_exact_mut(width)) {
                    match (table.row(rows[edge], &mut a), ends) {
                        (None, _) => skipped.push(edge),
                        (Some(source), None) => total.copy_from_slice(source),
                        (Some(source), Some((destinations, rows, edges))) => {
                            let destination = destinations.run(rows[edge] as usize * width, width, &mut b);
                            let others = destination.iter().zip(edges.run(edge * width, width, &mut c));
                            for ((total, source), (destination, edge)) in total.iter_mut().zip(source).zip(others) {
                                let sum = source + destination + edge;
                                *total = if sum < 0. { 0. } else { sum };
                            }
                        }
                    }
                }
            }))
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { table, rows, ends } = self;
        let (len, width, dtype) = (rows.elem_count(), table.own.dims()[1], table.own.dtype());
        let (destinations, their_rows, edges) = match &ends {
            Some(ends) => {
                (Pitched::rows(&ends.destinations)?, Some(&ends.rows), Pitched::rows(&ends.edges)?)
            }
            None => Default::default(),
        };
        let (output, kernel) = (gpu.uninit((len, width), dtype)?, typed("gather_sum", dtype));
        table.launch_twice(|table| {
            // SAFETY: the fields of `gather_sum` in `kernels/exact/segments.cu`.
            unsafe {
                gpu.launch(
                    &kernel,
                    Grid::packets(len, width),
                    &[table, &rows, &destinations, &their_rows, &edges, &output, &len, &width],
                )
            }
        })?;
        Ok(output)
    }
}

check!(GatherSum<'_>, |trial| {
    for (dtype, width) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 18)]) {
        for (table, is_sum) in
            Table::samples(trial, width, dtype)?.into_iter().zip([true, true, false])
        {
            let ends = Ends {
                destinations: trial.random(&[5, width], dtype)?,
                rows: trial.ids(67, 5)?,
                edges: trial.special(&[67, width], dtype)?,
            };
            let (own, rows) = (table.own.dims()[0], trial.ids(67, 11)?);
            let sums = gather_sum(table, &rows, is_sum.then_some(ends))?;
            trial.exact(format_args!("with {own} rows at hand"), &sums)?;
        }
    }
    Ok(())
});

/// For each edge, the dot products of the `heads` parts of a row of `a` and a row of `b`. Each comes
/// with the row of each edge.
pub(crate) fn edge_dots([a, b]: [(&Tensor, &Tensor); 2], heads: usize) -> Result<Tensor> {
    let (edges, width) = (a.1.elem_count(), a.0.dims()[1]);
    if edges * width == 0 {
        return zeros((edges, heads), a.0.dtype(), a.0.device());
    }
    let (tables, rows) = ([a.0.clone(), b.0.clone()], [a.1.clone(), b.1.clone()]);
    EdgeDots { tables, rows, heads, part: width / heads }.run(a.0.device())
}

struct EdgeDots {
    tables: [Tensor; 2],
    rows: [Tensor; 2],
    heads: usize,
    /// The width of a head.
    part: usize,
}
movable!(EdgeDots { tables, rows });

impl Kernel for EdgeDots {
    const NAME: &str = "edge_dots";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { tables: [a, b], rows, heads, part } = self;
        let (left, right) = (contiguous(&widen(&a)?)?, contiguous(&widen(&b)?)?);
        let (of_left, of_right) = (&*view::<i64>(&rows[0])?, &*view::<i64>(&rows[1])?);
        let dots = with_real!(a.dtype(), T => {
            let (left, right) = (&*view::<T>(&left)?, &*view::<T>(&right)?);
            let dots = filled(of_left.len() * heads, GRAIN.div_ceil(part), &|start, output: &mut [T]| vectorized!({
                for (at, dot) in (start..).zip(output) {
                    let start = |rows: &[i64]| (rows[at / heads] as usize * heads + at % heads) * part;
                    *dot = fold_lanes(&left[start(of_left)..][..part], &right[start(of_right)..][..part], 0., |a, b| a * b, |a, b| a + b);
                }
            }))?;
            Tensor::from_vec(dots, (of_left.len(), heads), &Device::Cpu)?
        });
        cast(&dots, a.dtype())
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { tables: [a, b], rows: [of_a, of_b], heads, part } = &self;
        let (dots, team) =
            (gpu.uninit((of_a.elem_count(), *heads), a.dtype())?, Team::for_width(*part));
        // SAFETY: the fields of `edge_dots` in `kernels/exact/segments.cu`.
        unsafe {
            gpu.launch(
                &typed("edge_dots", a.dtype()),
                team.grid(dots.elem_count()),
                &[
                    &team,
                    &Pitched::rows(a)?,
                    &Pitched::rows(b)?,
                    of_a,
                    of_b,
                    &dots,
                    &dots.elem_count(),
                    heads,
                    part,
                ],
            )
        }?;
        Ok(dots)
    }
}

check!(EdgeDots, |trial| {
    for dtype in FLOATS {
        for (edges, heads, part) in [(67, 1, 1), (21, 3, 6), (3, 1, 1030)] {
            let (a, b) = (
                trial.random(&[5, heads * part], dtype)?,
                trial.random(&[7, heads * part], dtype)?,
            );
            let dots =
                edge_dots([(&a, &trial.ids(edges, 5)?), (&b, &trial.ids(edges, 7)?)], heads)?;
            trial.close(format_args!("heads of {part}"), &dots)?;
        }
    }
    Ok(())
});

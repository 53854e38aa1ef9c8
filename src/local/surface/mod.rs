//! The nearest point of a triangle mesh and its winding number, in f64 and with the same bits on every device.

mod cpu;
mod polygon;
mod space;
mod tree;
mod triangle;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use candle_core::op::CmpOp;
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use self::cpu::{Found, LANES, Packet, Pass};
pub(crate) use self::polygon::triangulate;
pub(crate) use self::space::{Vector, greater};
pub(crate) use self::tree::{Node, Patches};
pub(crate) use self::triangle::Triangle;
use super::binary::{Binary, compare, select};
use super::cast::cast;
use super::check::check;
use super::copy::{compact, to_host};
use super::cuda::{Gpu, Grid};
use super::fill::repeated;
use super::host::{change, view};
use super::indices::{vector, with_each};
use super::kernel::{Kernel, Movable, movable};
use super::rows::Rows;
use super::search::{Cloud, Ids, Space};
use super::sort::Groups;
use super::unary::Unary;
use crate::error::Result;

/// Records of f64 as the rows of a tensor.
pub(crate) fn to_rows<T: Pod>(records: &[T], device: &Device) -> Result<Tensor> {
    let mut rows = Tensor::from_slice(
        cast_slice::<T, f64>(records),
        (records.len(), size_of::<T>() / 8),
        &Device::Cpu,
    )?;
    rows.move_to(device)?;
    Ok(rows)
}

/// The reverse, for a contiguous tensor.
pub(crate) fn from_rows<T: Pod>(rows: &Tensor) -> Result<Vec<T>> {
    Ok(cast_slice(&view::<f64>(&to_host(rows)?)?).to_vec())
}

/// Points, with what each has found so far.
pub(crate) struct Probe {
    cloud: Cloud,
    /// Nobody else has it.
    found: Tensor,
    pass: Pass,
}

movable!(Probe { cloud, found });

impl Probe {
    /// For `[rows, 3]` floats.
    pub fn new(points: &Tensor) -> Result<Self> {
        let space = Space { dim: 3, batched: false, periods: Vec::new() };
        let cloud = Cloud::new(&space, space.rows(points, None)?, Ids::From(0))?;
        let nothing = Found {
            squared: f64::NAN,
            face: -1.,
            closest: [f64::NAN; 3],
            support: [0.; 3],
            winding: f64::NAN,
        };
        let nothing = to_rows(&[nothing], points.device())?;
        let found = compact(&nothing.broadcast_as((cloud.len(), nothing.dims()[1]))?)?;
        Ok(Self {
            cloud: Cloud { rows: cast(&cloud.rows, DType::F64)?, ..cloud },
            found,
            pass: Pass { radii: 2., finds_faces: true, is_fresh: true },
        })
    }

    /// Takes in some branches of a tree, as the rows of their nodes and of their triangles.
    pub fn visit(self, [nodes, triangles]: &[Tensor; 2]) -> Result<Self> {
        if nodes.elem_count() == 0 || self.cloud.usable() == 0 {
            return Ok(self);
        }
        let probe =
            Visit { probe: self, tree: [nodes.clone(), triangles.clone()] }.run(nodes.device())?;
        Ok(Self { pass: Pass { is_fresh: false, ..probe.pass }, ..probe })
    }

    /// After all branches, starts over with the winding numbers that are near one half, and closer. It also gives
    /// how many those are.
    pub fn refine(self) -> Result<(Self, usize)> {
        let order = vector(&self.cloud.order)?;
        let windings =
            Rows::List(order.clone()).select(&Rows::Range(8..9).select(&self.found, 1)?, 0)?;
        let margins =
            Unary::Abs.apply(&Unary::Affine(1., -0.5).apply(&Unary::Abs.apply(&windings)?)?)?;
        let is_unclear = vector(&compare(&margins, &repeated(0.2, &margins)?, CmpOp::Lt)?)?;
        let unclear =
            Groups::new(&with_each(&is_unclear, Binary::Sub, 1)?, 1)?.rows()?.swap_remove(0);
        let cloud = Cloud { order: cast(&unclear.select(&order, 0)?, DType::U32)?, ..self.cloud };
        Ok((
            Self { cloud, pass: Pass { radii: 6., finds_faces: false, is_fresh: true }, ..self },
            unclear.len(),
        ))
    }

    /// The signed distance, the closest point, the face, the winding number and the support, each with a row for each point.
    pub fn finish(self) -> Result<[Tensor; 5]> {
        let columns = |range| Rows::Range(range).select(&self.found, 1);
        let (distance, winding) = (Unary::Sqrt.apply(&columns(0..1)?)?, columns(8..9)?);
        let is_inside =
            compare(&Unary::Abs.apply(&winding)?, &repeated(0.5, &winding)?, CmpOp::Gt)?;
        let distance = select(
            &is_inside,
            &Binary::Sub.apply(&repeated(0., &distance)?, &distance)?,
            &distance,
        )?;
        let ids = |range| cast(&columns(range)?, DType::I64);
        Ok([distance, compact(&columns(2..5)?)?, ids(1..2)?, compact(&winding)?, ids(5..8)?])
    }
}

struct Visit {
    probe: Probe,
    tree: [Tensor; 2],
}

movable!(Visit { probe, tree });

impl Kernel for Visit {
    const NAME: &str = "visit_surface";
    type Output = Probe;

    fn cpu(self) -> Result<Probe> {
        /// The packets whose results wait to be put in their places.
        const BATCH: usize = 1 << 11;
        let (Probe { cloud, found, pass }, [nodes, triangles]) = (&self.probe, &self.tree);
        let (nodes, triangles, points) =
            (view::<f64>(nodes)?, view::<f64>(triangles)?, view::<f64>(&cloud.rows)?);
        let (nodes, triangles, points): (_, _, &[Vector]) =
            (cast_slice(&nodes), cast_slice(&triangles), cast_slice(&points));
        let order = view::<u32>(&cloud.order)?.to_vec();
        change(found, |all: &mut [f64]| {
            let all: &mut [Found] = cast_slice_mut(all);
            for order in order.chunks(BATCH * LANES) {
                let mut found = Vec::from_par_iter(order.par_iter().map(|&row| all[row as usize]));
                found.par_chunks_mut(LANES).zip(order.par_chunks(LANES)).for_each(
                    |(found, rows)| {
                        let along = |axis: usize| {
                            std::array::from_fn(|lane| {
                                points[rows[lane.min(rows.len() - 1)] as usize][axis]
                            })
                        };
                        Packet { nodes, triangles, points: [0, 1, 2].map(along) }
                            .visit(*pass, found);
                    },
                );
                order.iter().zip(found).for_each(|(&row, found)| all[row as usize] = found);
            }
            Ok(())
        })?;
        Ok(Probe { cloud: cloud.clone(), found: found.clone(), pass: *pass })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Probe> {
        let (Probe { cloud, found, pass }, [nodes, triangles]) = (&self.probe, &self.tree);
        let len = cloud.usable();
        // SAFETY: the fields of `visit_surface` in `kernels/exact/surface.cu`.
        unsafe {
            gpu.launch(
                "visit_surface",
                Grid::threads(len),
                &[
                    nodes,
                    triangles,
                    &cloud.rows,
                    &cloud.order,
                    found,
                    &len,
                    &pass.radii,
                    &pass.finds_faces,
                    &pass.is_fresh,
                ],
            )
        }?;
        Ok(self.probe)
    }
}

check!(Visit, |trial| {
    // Corners on a grid make ties, and flat triangles. The patches are on two ranks.
    let on_grid = |uniform: f64| (uniform * 4.).floor() * 0.3;
    let corners: Vec<[Vector; 3]> = from_rows(&trial.draw(&[90, 9], DType::F64, on_grid)?)?;
    let place = |(face, corners): (usize, [Vector; 3])| {
        let shifted = corners.map(|[x, y, z]| [x + (face / 10) as f64, y, z]);
        Triangle::new(shifted, [0., 1., 2.].map(|corner| 3. * face as f64 + corner), face as f64)
    };
    let triangles = Vec::from_iter(corners.into_iter().enumerate().map(place));
    let ranks = [
        Patches::new(triangles[..60].to_vec(), &[29, 31]),
        Patches::new(triangles[60..].to_vec(), &[30]),
    ];
    let roots = [ranks[0].roots(), ranks[1].roots()].concat();
    let spread = |uniform: f64| {
        if uniform > 0.99 { f64::NAN } else { (uniform * uniform * 200.).floor() * 0.15 - 0.6 }
    };
    for points in [trial.draw(&[150, 3], DType::F64, spread)?, trial.random(&[70, 3], DType::F32)?]
    {
        let mut probe = Probe::new(&points)?;
        for _ in 0..2 {
            for (patches, first) in ranks.iter().zip([0, 2]) {
                probe = probe.visit(&[
                    to_rows(&patches.nodes(&roots, first), trial.device())?,
                    to_rows(&patches.triangles, trial.device())?,
                ])?;
            }
            probe = probe.refine()?.0;
        }
        probe
            .finish()?
            .iter()
            .try_for_each(|result| trial.exact("among flat and touching faces", result))?;
    }
    Ok(())
});

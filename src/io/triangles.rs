//! The cells of a surface as triangles.

use candle_core::{DType, Device, Tensor};

use super::cell_kind::Area;
use super::cells::Cells;
use super::team::{join_parts, join_rows, my_rows, row_group};
use crate::error::ensure;
use crate::local::copy::contiguous;
use crate::local::surface::{Vector, from_rows, triangulate};
use crate::{Result, ShardTensor};

const OP: &str = "Cells::triangles";

/// What [`Cells::triangles`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Triangles {
    /// `[triangles, 3]` points, as i64.
    pub faces: ShardTensor,
    /// The cell of each. They ascend.
    pub cells: ShardTensor,
    /// The cells that have no area, such as lines, and so are left out.
    pub skipped: usize,
}

impl Cells {
    /// Cuts polygons, also those that are not convex, and strips into triangles. A curved cell goes through the
    /// points on its sides. A cell with a volume is an error. Communicates the points that are on other ranks.
    #[track_caller]
    pub fn triangles(&self, points: &ShardTensor) -> Result<Triangles> {
        let (mesh, count) = (self.kinds.mesh(), self.point_count);
        let fits = points.dims() == [count, 3] && points.dtype().is_float();
        ensure!(fits, OP, "points must be floats of shape [{count}, 3], not {points}");
        let (mut cell, mut solid, mut skipped) = (my_rows(mesh, self.count())?.start, None, 0);
        // Each with its cell, and its span among the corners.
        let (mut polygons, mut corners) = (Vec::new(), Vec::<i64>::new());
        self.for_each(|kind, ids| {
            let mut add = |ring: &[i64]| {
                polygons.push((cell as i64, corners.len()..corners.len() + ring.len()));
                corners.extend(ring);
            };
            match kind.area(ids) {
                Area::Ring(ring) if ring.len() >= 3 => add(&ring),
                Area::Strip if ids.len() >= 3 => (2..ids.len())
                    .for_each(|at| add(&[ids[at - 2 + at % 2], ids[at - 1 - at % 2], ids[at]])),
                Area::Solid => solid = solid.or(Some((cell, kind.0))),
                _ => skipped += 1,
            }
            cell += 1;
        })?;
        let complain = |(cell, kind)| {
            (
                cell,
                format!(
                    "cell {cell} has a volume (VTK's type {kind}); extract the mesh's surface first"
                ),
            )
        };
        mesh.comm()?.settle_first(OP, solid.map(complain))?;

        let ids = join_parts(mesh, corners.clone())?;
        let places = points
            .with_edge(None)
            .index_select(&ids, 0)?
            .redistribute(ids.sharding())?
            .to_dtype(DType::F64)?;
        let (places, mut faces, mut cells) =
            (from_rows::<Vector>(&contiguous(&places.local)?)?, Vec::new(), Vec::new());
        for (cell, span) in polygons {
            faces.extend(
                triangulate(&places[span.clone()])
                    .into_iter()
                    .flatten()
                    .map(|at| corners[span.start + at]),
            );
            cells.resize(faces.len() / 3, cell);
        }
        let faces = join_rows(mesh, Tensor::from_vec(faces, (cells.len(), 3), &Device::Cpu)?)?;
        let skipped = row_group(mesh)?.all_gather_object::<usize>(OP, &skipped)?.into_iter().sum();
        Ok(Triangles { faces, cells: join_parts(mesh, cells)?, skipped })
    }
}

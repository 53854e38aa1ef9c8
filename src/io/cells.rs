//! The cells of a simulation mesh.

use std::ops::Range;
use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::Edges;
use super::cell_kind::{CellKind, faces_of};
use super::formats::{Contents, fault};
use super::team::{agree, even_share, join_parts, join_rows, my_rows, row_group};
use crate::error::ensure;
use crate::sharding::overlap;
use crate::{Mesh, Result, ShardTensor};

/// The cells of a simulation mesh, divided among the ranks in ranges.
#[derive(Clone, Debug)]
pub struct Cells {
    /// VTK's number for each cell's kind.
    pub(super) kinds: ShardTensor,
    /// Where in `corners` each cell ends.
    pub(super) ends: ShardTensor,
    /// The points of all cells. A cell's points lie on the rank of the cell.
    pub(super) corners: ShardTensor,
    pub(super) polyhedra: Option<Polyhedra>,
    pub(super) point_count: usize,
    /// What is written with them.
    pub(super) fields: Vec<(String, ShardTensor)>,
}

/// The faces of the cells that are polyhedra, as VTK's XML files have them.
#[derive(Clone, Debug)]
pub(super) struct Polyhedra {
    /// For each, the number of its faces, and then each face's number of points and the points.
    pub faces: ShardTensor,
    /// Where in `faces` each cell ends, or -1 for a cell of another kind.
    pub ends: ShardTensor,
}

/// The cells of one rank.
#[derive(Clone, Default)]
pub(super) struct Share {
    /// The number of its first cell.
    first: usize,
    kinds: Vec<u8>,
    ends: Vec<usize>,
    corners: Vec<i64>,
    faces: Vec<i64>,
    /// Of the polyhedra alone.
    face_ends: Vec<usize>,
}

impl Cells {
    /// Triangles, quadrilaterals or larger polygons: one row of `corners` each, with the ids of its
    /// points in order. Communicates.
    pub fn polygons(corners: &ShardTensor, point_count: usize) -> Result<Self> {
        const OP: &str = "Cells::polygons";
        let (mesh, dims, dtype) = (corners.mesh(), corners.dims(), corners.dtype());
        ensure!(
            matches!(dims, [_, (3..)]) && dtype.is_int(),
            OP,
            "corners must be integers of shape [cells, 3 or more], not {dtype:?} of shape {dims:?}"
        );
        let mine = even_share(corners)?.to_dtype(DType::I64)?.flatten_all()?.to_vec1()?;
        let mut share = Share { first: my_rows(mesh, dims[0])?.start, ..Share::default() };
        let (kind, points) = (CellKind::polygon(dims[1]), 0..point_count);
        let added = mine.chunks(dims[1]).try_for_each(|cell| share.push(kind, cell, &points));
        mesh.comm()?.settle(OP, added.err())?;
        share.join(mesh, point_count)
    }

    /// One cell for each point, without which ParaView shows nothing.
    pub(super) fn vertices(mesh: &Mesh, point_count: usize) -> Result<Self> {
        let mine = my_rows(mesh, point_count)?;
        let share = Share {
            first: mine.start,
            kinds: vec![CellKind::vertices(1).0; mine.len()],
            ends: (1..=mine.len()).collect(),
            corners: mine.map(|id| id as i64).collect(),
            ..Share::default()
        };
        share.join(mesh, point_count)
    }

    /// The cells of a file, of which `ahead` may hold the caller's already.
    pub(super) fn read(
        mesh: &Mesh,
        path: &Path,
        contents: &Contents,
        ahead: Option<&Share>,
    ) -> Result<Self> {
        let mine = my_rows(mesh, contents.cell_count())?;
        let share = match ahead.filter(|share| share.rows() == mine) {
            Some(share) => Ok(share.clone()),
            None => Share::read(contents, mine),
        };
        agree(mesh, path, share)?.join(mesh, contents.point_count())
    }

    /// The number of cells. Does not communicate.
    pub fn count(&self) -> usize {
        self.kinds.dims()[0]
    }

    /// The same cells with a field of one row a cell, which [`write_vtu`](super::write_vtu) checks
    /// and writes with them. Does not communicate.
    #[must_use]
    pub fn with_field(&self, name: &str, values: &ShardTensor) -> Self {
        let mut cells = self.clone();
        cells.fields.push((name.into(), values.clone()));
        cells
    }

    /// The mean of each cell's points: one row a cell, in even ranges like a cell field. `points`
    /// has one row a point, in any sharding. A cell without points gets NaN. Communicates the points
    /// that are on other ranks.
    #[track_caller]
    pub fn centers(&self, points: &ShardTensor) -> Result<ShardTensor> {
        let (mesh, dims, dtype) = (self.kinds.mesh(), points.dims(), points.dtype());
        ensure!(
            matches!(dims, [rows, _] if *rows == self.point_count) && dtype.is_float(),
            "Cells::centers",
            "points must be floats of shape [{}, coordinates], not {dtype:?} of shape {dims:?}",
            self.point_count
        );
        let first = my_rows(mesh, self.count())?.start;
        let (mut ids, mut owners, mut sizes) = (Vec::<i64>::new(), Vec::new(), Vec::new());
        self.for_each(|kind, cell| {
            ids.extend(kind.used(cell));
            owners.resize(ids.len(), (first + sizes.len()) as i64);
            sizes.push(kind.used(cell).len() as f32);
        })?;
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let corners = points.to_dtype(wide)?.index_select(&join_parts(mesh, ids)?, 0)?;
        let sums = join_rows(mesh, Tensor::zeros((sizes.len(), dims[1]), wide, &Device::Cpu)?)?;
        let sizes = join_parts(mesh, sizes)?.to_dtype(wide)?.unsqueeze(1)?;
        let sums = sums.index_add(&join_parts(mesh, owners)?, &corners, 0)?;
        sums.broadcast_div(&sizes)?.to_dtype(dtype)
    }

    /// The cells' sides, without diagonals: each once in each direction, ordered by destination and
    /// then by source. Communicates.
    pub fn edges(&self) -> Result<Edges> {
        let mut sides = Vec::new();
        let mut add = |a, b| {
            // A collapsed cell names a point twice.
            if a != b {
                sides.extend([[a, b], [b, a]]);
            }
        };
        self.for_each(|kind, cell| kind.for_each_side(cell, &mut add))?;
        if let Some(polyhedra) = &self.polyhedra {
            let all: Vec<i64> = polyhedra.faces.to_local()?.to_vec1()?;
            let mut rest = &all[..];
            while let Some((faces, after)) = faces_of(rest) {
                for face in faces {
                    CellKind::polygon(face.len()).for_each_side(face, &mut add);
                }
                rest = after;
            }
        }
        Edges::distinct(self.kinds.mesh(), sides, self.point_count)
    }

    /// Gives `take` each of the caller's cells.
    pub(super) fn for_each(&self, mut take: impl FnMut(CellKind, &[i64])) -> Result<()> {
        let corners: Vec<i64> = self.corners.to_local()?.to_vec1()?;
        let ends: Vec<i64> = self.ends.to_local()?.to_vec1()?;
        let (first, mut start) = (ends.last().map_or(0, |&end| end as usize - corners.len()), 0);
        for (kind, end) in self.kinds.to_local()?.to_vec1()?.into_iter().zip(ends) {
            let end = end as usize - first;
            take(CellKind(kind), &corners[start..end]);
            start = end;
        }
        Ok(())
    }
}

impl Share {
    pub fn read(contents: &Contents, mine: Range<usize>) -> std::io::Result<Self> {
        let (mut share, mut start) = (Self { first: mine.start, ..Self::default() }, 0);
        for run in &contents.cells {
            let rows = overlap(&mine, &(start..start + run.count));
            let points = run.points.clone().unwrap_or(0..contents.point_count());
            start += run.count;
            if !rows.is_empty() {
                (run.read)(rows, &mut |kind, cell| share.push(kind, cell, &points).map_err(fault))?;
            }
        }
        Ok(share)
    }

    fn rows(&self) -> Range<usize> {
        self.first..self.first + self.kinds.len()
    }

    /// Adds a cell whose ids count within `points`. A polyhedron comes as its faces.
    fn push(&mut self, kind: CellKind, cell: &[i64], points: &Range<usize>) -> Result<(), String> {
        let id = self.rows().end;
        let named = |reason| format!("cell {id}: {reason}");
        let shifted = |id: &i64| id + points.start as i64;
        if kind == CellKind::POLYHEDRON {
            let Some((faces, [])) = faces_of(cell) else {
                return Err(named("a polyhedron's faces are missing or miscounted".into()));
            };
            let mut corners = Vec::new();
            self.faces.push(faces.len() as i64);
            for face in faces {
                CellKind::polygon(face.len()).check(face, points.len()).map_err(named)?;
                self.faces.push(face.len() as i64);
                self.faces.extend(face.iter().map(shifted));
                corners.extend(face.iter().map(shifted));
            }
            self.face_ends.push(self.faces.len());
            corners.sort_unstable();
            corners.dedup();
            self.corners.extend(corners);
        } else {
            kind.check(cell, points.len()).map_err(named)?;
            self.corners.extend(cell.iter().map(shifted));
        }
        self.kinds.push(kind.0);
        self.ends.push(self.corners.len());
        Ok(())
    }

    fn join(self, mesh: &Mesh, point_count: usize) -> Result<Cells> {
        let group = row_group(mesh)?;
        let sizes = group.all_gather_object("file", &[self.corners.len(), self.faces.len()])?;
        let [first, first_face] =
            [0, 1].map(|at| sizes[..group.rank()].iter().map(|size| size[at]).sum::<usize>());
        let mut polyhedra = None;
        if sizes.iter().any(|&[_, faces]| faces > 0) {
            let mut ends = self.face_ends.iter().map(|end| (first_face + end) as i64);
            let end = |&kind| (CellKind(kind) == CellKind::POLYHEDRON).then(|| ends.next())?;
            let ends = self.kinds.iter().map(end).map(|end| end.unwrap_or(-1)).collect();
            let (faces, ends) = (join_parts(mesh, self.faces)?, join_parts::<i64>(mesh, ends)?);
            polyhedra = Some(Polyhedra { faces, ends });
        }
        Ok(Cells {
            kinds: join_parts(mesh, self.kinds)?,
            ends: join_parts(mesh, self.ends.iter().map(|end| (first + end) as i64).collect())?,
            corners: join_parts(mesh, self.corners)?,
            polyhedra,
            point_count,
            fields: Vec::new(),
        })
    }
}

//! The cells of a simulation mesh.

use std::ops::Range;
use std::path::Path;

use candle_core::DType;

use super::Edges;
use super::cell_kind::CellKind;
use super::formats::{Contents, fault};
use super::team::{agree, even_share, join_parts, my_rows, row_group, sum_before};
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
    pub(super) point_count: usize,
}

/// The cells of one rank.
#[derive(Clone, Default)]
pub(super) struct Share {
    /// The number of its first cell.
    first: usize,
    kinds: Vec<u8>,
    ends: Vec<usize>,
    corners: Vec<i64>,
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
        let kind = CellKind::polygon(dims[1]);
        let added = mine.chunks(dims[1]).try_for_each(|cell| share.push(kind, cell, point_count));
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

    /// The cells' sides, without diagonals: each once in each direction, ordered by destination and
    /// then by source. Communicates.
    pub fn edges(&self) -> Result<Edges> {
        let mesh = self.kinds.mesh();
        let corners: Vec<i64> = self.corners.to_local()?.to_vec1()?;
        let ends: Vec<i64> = self.ends.to_local()?.to_vec1()?;
        let first = ends.last().map_or(0, |&end| end as usize - corners.len());
        let (mut sides, mut start) = (Vec::new(), 0);
        for (kind, end) in self.kinds.to_local()?.to_vec1()?.into_iter().zip(ends) {
            let end = end as usize - first;
            CellKind(kind).for_each_side(&corners[start..end], |a, b| {
                // A collapsed cell names a point twice.
                if a != b {
                    sides.extend([[a, b], [b, a]]);
                }
            });
            start = end;
        }
        Edges::distinct(mesh, sides, self.point_count)
    }
}

impl Share {
    pub fn read(contents: &Contents, mine: Range<usize>) -> std::io::Result<Self> {
        let (mut share, mut start) = (Self { first: mine.start, ..Self::default() }, 0);
        let point_count = contents.point_count();
        for run in &contents.cells {
            let rows = overlap(&mine, &(start..start + run.count));
            start += run.count;
            if !rows.is_empty() {
                (run.read)(rows, &mut |kind, cell| {
                    share.push(kind, cell, point_count).map_err(fault)
                })?;
            }
        }
        Ok(share)
    }

    fn rows(&self) -> Range<usize> {
        self.first..self.first + self.kinds.len()
    }

    fn push(&mut self, kind: CellKind, cell: &[i64], point_count: usize) -> Result<(), String> {
        let id = self.rows().end;
        kind.check(cell, point_count).map_err(|reason| format!("cell {id}: {reason}"))?;
        self.kinds.push(kind.0);
        self.corners.extend(cell);
        self.ends.push(self.corners.len());
        Ok(())
    }

    fn join(self, mesh: &Mesh, point_count: usize) -> Result<Cells> {
        let first = sum_before(&row_group(mesh)?, self.corners.len())?;
        Ok(Cells {
            kinds: join_parts(mesh, self.kinds)?,
            ends: join_parts(mesh, self.ends.iter().map(|end| (first + end) as i64).collect())?,
            corners: join_parts(mesh, self.corners)?,
            point_count,
        })
    }
}

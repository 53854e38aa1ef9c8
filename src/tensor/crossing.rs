//! The plan by which a tensor in ranges crosses from one mesh to another, each element once.
//!
//! A receiver's share is made of *pieces*: the blocks where it meets the senders' shares. Laid end
//! to end and flattened they are its *stream*. The replicas of a receiver each take an even slice
//! of the stream, and the replicas of a sender each give an even slice of every piece. A message
//! is where two such slices overlap. The receivers then join theirs by a partial all-gather.

use std::ops::Range;

use candle_core::{DType, Shape, Tensor};

use super::blocks::{block, cut, join_blocks, meeting};
use crate::error::Result;
use crate::local::copy::{join, reshape};
use crate::local::device::zeros;
use crate::local::rows::Rows;
use crate::sharding::{Block, Sharding, Split, grid, overlap};
use crate::world::Mesh;

/// A mesh with a sharding that has only ranges and replicas. The caller need not be in it.
#[derive(Clone)]
pub(super) struct Side {
    pub mesh: Mesh,
    pub sharding: Sharding,
}

#[derive(Clone)]
pub(super) struct Crossing {
    pub dims: Vec<usize>,
    pub dtype: DType,
    pub from: Side,
    pub to: Side,
}

/// One distinct share, with the ranks of the world that hold it.
struct Share {
    coordinate: Vec<usize>,
    block: Block,
    replicas: Vec<usize>,
}

/// What one sender's share adds to a stream.
struct Piece<'a> {
    source: &'a Share,
    shape: Shape,
    run: Range<usize>,
}

impl Side {
    /// The mesh axes that shard something, and those that do not.
    fn axes(&self) -> (Vec<usize>, Vec<usize>) {
        let axes = self.sharding.axes();
        (0..axes.len()).partition(|&axis| axes[axis].sharded().is_some())
    }

    /// In the order of their coordinates.
    fn shares(&self, dims: &[usize]) -> Vec<Share> {
        let (shape, (sharded, replicated)) = (self.mesh.shape(), self.axes());
        let share = |coordinate: Vec<usize>| {
            let cells = grid::span(&coordinate, &replicated, shape);
            let replicas = cells.iter().map(|cell| self.mesh.ranks()[grid::index(cell, shape)]);
            let block = block(dims, &self.sharding, &coordinate);
            Share { replicas: replicas.collect(), block, coordinate }
        };
        grid::span(&vec![0; shape.len()], &sharded, shape).into_iter().map(share).collect()
    }
}

impl Crossing {
    pub fn reversed(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone(), ..self.clone() }
    }

    /// Posts this sender's messages.
    pub fn send(&self, share: &Tensor, link: u64) -> Result<()> {
        let (world, sources) = (self.from.mesh.world(), self.from.shares(&self.dims));
        for target in self.to.shares(&self.dims) {
            let (pieces, len) = stream(&sources, &target);
            let slices = Split::even(len, target.replicas.len());
            for piece in pieces.iter().filter(|piece| piece.source.replicas.contains(&world.rank()))
            {
                let part = cut(share, &piece.source.block, &target.block)?;
                let flat = reshape(&part, &[part.elem_count()])?;
                for (replica, &to) in target.replicas.iter().enumerate() {
                    let mine = piece.messages(&slices.span(replica));
                    for (_, run) in mine.into_iter().filter(|&(from, _)| from == world.rank()) {
                        world.comm().send_over(link, &Rows::Range(run).select(&flat, 0)?, to)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits for this receiver's messages, and gives its share.
    pub fn receive(&self, op: &'static str, link: u64) -> Result<Tensor> {
        let (mesh, world) = (&self.to.mesh, self.to.mesh.world());
        let (sources, here) = (self.from.shares(&self.dims), mesh.here()?);
        let block = block(&self.dims, &self.to.sharding, here);
        let target = Share { coordinate: here.to_vec(), block, replicas: Vec::new() };
        let (pieces, len) = stream(&sources, &target);
        if len == 0 {
            let dims = self.to.sharding.share_dims(&self.dims, here);
            return zeros(dims, self.dtype, world.device());
        }
        let team = mesh.comm_along(&self.to.axes().1)?;
        let slice = Split::even(len, team.size()).span(team.rank());
        let mut runs = vec![zeros(0, self.dtype, world.device())?];
        for (from, _) in pieces.iter().flat_map(|piece| piece.messages(&slice)) {
            runs.push(world.comm().recv_over(op, link, from)?);
        }
        let mut stream = join(&runs, 0)?;
        if team.size() > 1 {
            stream = team.join_slices(&stream, &len.into())?;
        }
        let blocks = pieces.into_iter().map(|Piece { source, shape, run }| {
            Ok((&source.coordinate[..], Rows::Range(run).select(&stream, 0)?.reshape(shape)?))
        });
        join_blocks(&self.from.sharding, blocks.collect::<Result<_>>()?)
    }
}

/// The pieces of a target's stream that are not empty, and its length.
fn stream<'a>(sources: &'a [Share], target: &Share) -> (Vec<Piece<'a>>, usize) {
    let (mut pieces, mut len) = (Vec::new(), 0);
    for source in sources {
        let shape = meeting(&source.block, &target.block);
        let run = len..len + shape.elem_count();
        len = run.end;
        pieces.extend((!run.is_empty()).then_some(Piece { source, shape, run }));
    }
    (pieces, len)
}

impl Piece<'_> {
    /// Who sends which elements of this piece to the receiver of a slice of the stream.
    fn messages(&self, slice: &Range<usize>) -> Vec<(usize, Range<usize>)> {
        let wanted = overlap(slice, &self.run);
        let turns = Split::even(self.run.len(), self.source.replicas.len());
        let message = |(replica, &from): (usize, &usize)| {
            let turn = turns.span(replica);
            let run = turn.start.max(wanted.start)..turn.end.min(wanted.end);
            (!run.is_empty()).then_some((from, run))
        };
        self.source.replicas.iter().enumerate().filter_map(message).collect()
    }
}

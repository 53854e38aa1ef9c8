//! Writes sharded tensors into one file, each rank its own part.

use std::path::Path;

use candle_core::Tensor;

use super::team::agree;
use crate::Placement::Shard;
use crate::disk::Draft;
use crate::error::ensure;
use crate::fingerprint::fingerprint;
use crate::local::copy::to_host;
use crate::local::host::with_bytes;
use crate::sharding::Along;
use crate::trace::Span;
use crate::{Mesh, Result, ShardTensor, Split};

/// Writes shorter than this cost more than moving the data to the ranks that can write it in one go.
const SHORT_RUN: usize = 64 << 10;

/// A stretch of the file.
pub(super) enum Piece<'a> {
    /// The same on every rank.
    Bytes(Vec<u8>),
    /// The whole tensor, in row-major order.
    Tensor(&'a ShardTensor),
}

impl Piece<'_> {
    pub fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Tensor(tensor) => tensor.elem_count() * tensor.dtype().size_in_bytes(),
        }
    }
}

/// Writes the pieces end to end into a draft beside `path`, and gives it that name once every rank
/// has its part on disk.
#[track_caller]
pub(super) fn write_pieces(
    op: &'static str,
    path: &Path,
    mesh: &Mesh,
    pieces: &[Piece],
) -> Result<()> {
    let (_span, comm) = (Span::op(op, None), mesh.comm()?);
    let mut text = Vec::new();
    for piece in pieces {
        match piece {
            Piece::Bytes(bytes) => text.push(bytes),
            Piece::Tensor(tensor) => {
                ensure!(tensor.mesh() == mesh, op, "the tensors lie on different meshes");
            }
        }
    }
    let plans = comm.all_gather_object(op, &fingerprint((path, text)))?;
    ensure!(
        plans.iter().all(|plan| *plan == plans[0]),
        op,
        "the ranks differ in the path, or in the tensors' names or shapes"
    );

    let mut draft = Draft::begin(comm, path)?;
    let mut offset = 0;
    let mut written = Ok(());
    for piece in pieces {
        // A rank that has failed to write still takes part in moving data.
        match piece {
            Piece::Bytes(bytes) if comm.rank() == 0 => {
                written = written.and_then(|()| draft.write_at(bytes, offset))
            }
            Piece::Bytes(_) => {}
            Piece::Tensor(tensor) => {
                if let Some((block, corner)) = my_block(tensor)? {
                    let write = |bytes: &[u8]| {
                        written.and_then(|()| {
                            write_block(&mut draft, offset, tensor, block.dims(), &corner, bytes)
                        })
                    };
                    written = with_bytes(&block, write)?;
                }
            }
        }
        offset += piece.size() as u64;
    }
    agree(mesh, path, written)?;
    draft.publish(comm, path)
}

/// The box of the tensor that the caller writes, on the host, with the index of its first element.
/// Of replicas, the first writes.
fn my_block(tensor: &ShardTensor) -> Result<Option<(Tensor, Vec<usize>)>> {
    let tensor = in_boxes(tensor)?;
    let mut corner = vec![0; tensor.dims().len()];
    for (along, &place) in tensor.sharding().axes().iter().zip(tensor.mesh().here()?) {
        match along.sharded() {
            Some((dim, split)) => corner[dim] = split.span(place).start,
            None if place > 0 => return Ok(None),
            None => {}
        }
    }
    Ok(Some((to_host(&tensor.to_local()?)?.contiguous()?, corner)))
}

/// The tensor with no sum pending and in ranges, so that each share is a box; and in rows, if its
/// boxes would be written in short runs.
fn in_boxes(tensor: &ShardTensor) -> Result<ShardTensor> {
    let dims = tensor.dims();
    let mut sharding = tensor.sharding().reduced().in_ranges();
    if let Some(axis) = (1..dims.len()).rev().find_map(|dim| sharding.axis_of(dim))
        && let Shard(dim) = sharding.placements()[axis]
        && sharding.axis_of(0).is_none()
    {
        let ranks = tensor.mesh().shape()[axis];
        let run = dims[dim..].iter().product::<usize>() * tensor.dtype().size_in_bytes() / ranks;
        if run < SHORT_RUN && dims[0] >= ranks {
            sharding = sharding.with(axis, Along::shard(0, Split::even(dims[0], ranks)));
        }
    }
    tensor.redistribute(sharding)
}

/// Writes a box of `sides` at `corner` of a tensor that starts at `offset`, run by run.
fn write_block(
    draft: &mut Draft,
    offset: u64,
    tensor: &ShardTensor,
    sides: &[usize],
    corner: &[usize],
    bytes: &[u8],
) -> std::io::Result<()> {
    let (dims, size) = (tensor.dims(), tensor.dtype().size_in_bytes());
    let cut = (0..dims.len()).rfind(|&dim| sides[dim] != dims[dim]).unwrap_or(0);
    let run = sides[cut..].iter().product::<usize>();
    for (index, bytes) in bytes.chunks((run * size).max(1)).enumerate() {
        let (mut rest, mut stride, mut at) = (index * run, size, 0);
        for dim in (0..dims.len()).rev() {
            at += (corner[dim] + rest % sides[dim]) * stride;
            rest /= sides[dim];
            stride *= dims[dim];
        }
        draft.write_at(bytes, offset + at as u64)?;
    }
    Ok(())
}

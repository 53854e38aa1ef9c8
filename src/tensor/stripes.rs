//! Moves a dim between two *stripings*. In one, the dim is cut into rows of one length, and every
//! row is split in the same ranges, as when an inner one of several merged dims is sharded.

use std::ops::Range;

use candle_core::{Shape, Tensor};

use crate::comm::Communicator;
use crate::error::Result;
use crate::local::copy::join;
use crate::local::dims::with_len;
use crate::local::rows::Rows;
use crate::sharding::Split;

/// This rank's share of `len` elements under the second split of a row, from that under the first.
pub(crate) fn restripe(
    comm: &Communicator,
    share: &Tensor,
    dim: usize,
    len: usize,
    [from, to]: &[Split; 2],
) -> Result<Tensor> {
    let nothing = Rows::Range(0..0).select(share, dim)?;
    let mut parts = vec![vec![nothing.clone()]; comm.size()];
    for (rank, run) in runs(len, from, comm.rank(), to) {
        parts[rank].push(Rows::Range(run).select(share, dim)?);
    }
    let parts = parts.into_iter().map(|part| join(&part, dim)).collect::<Result<Vec<_>>>()?;

    let (mut lens, mut places) = (vec![0; comm.size()], Vec::new());
    for (rank, run) in runs(len, to, comm.rank(), from) {
        places.push((rank, Rows::Range(lens[rank]..lens[rank] + run.len())));
        lens[rank] += run.len();
    }
    let shapes = lens.into_iter().map(|len| Shape::from(with_len(share.dims(), dim, len)));
    let received = comm.all_to_all_into(&parts, &Vec::from_iter(shapes))?;
    let pieces = places.iter().map(|(rank, rows)| rows.select(&received[*rank], dim));
    join(&pieces.chain([Ok(nothing)]).collect::<Result<Vec<_>>>()?, dim)
}

/// A rank's share under one striping, cut into runs that have one owner under the other.
fn runs(len: usize, own: &Split, rank: usize, other: &Split) -> Vec<(usize, Range<usize>)> {
    let (mut runs, mut local) = (Vec::new(), 0);
    for row in (0..len).step_by(own.len()) {
        let (mut at, end) = (row + own.span(rank).start, row + own.span(rank).end);
        while at < end {
            let owner = other.part_at(at % other.len());
            let len = (other.span(owner).end - at % other.len()).min(end - at);
            runs.push((owner, local..local + len));
            (at, local) = (at + len, local + len);
        }
    }
    runs
}

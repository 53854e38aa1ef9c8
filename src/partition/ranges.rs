//! Partitions into consecutive ids. They do not communicate.

use crate::error::{Result, ensure};
use crate::sharding::Split;

/// Ranges of `ceil(len / parts)` ids each, so the last parts may be short or empty.
pub fn ranges(len: usize, parts: usize) -> Split {
    let full = len.div_ceil(parts.max(1));
    Split::from_shares(
        &(0..parts).map(|part| full.min(len.saturating_sub(part * full))).collect::<Vec<_>>(),
    )
}

/// Ranges between given boundaries, which run from 0 to the number of ids. As both the sources and
/// the destinations of a graph, it divides the adjacency matrix by rows.
pub fn boundaries(boundaries: &[usize]) -> Result<Split> {
    ensure!(
        matches!(boundaries, [0, _, ..]),
        "boundaries",
        "{boundaries:?} must start at 0, and end at the number of ids"
    );
    for (index, pair) in boundaries.windows(2).enumerate() {
        ensure!(
            pair[0] <= pair[1],
            "boundaries",
            "boundary {} is {}, below the {} before it",
            index + 1,
            pair[1],
            pair[0]
        );
    }
    Ok(Split::from_shares(&boundaries.windows(2).map(|pair| pair[1] - pair[0]).collect::<Vec<_>>()))
}

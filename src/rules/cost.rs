//! What a redistribution along one mesh axis would move.

use crate::sharding::{Along, Placement, overlap};

/// The bytes that cross between the `ranks` of an axis, to take a tensor from one placement to
/// another. It reads specs alone, so for lists of ids it assumes the worst.
pub(super) fn cost(bytes: usize, ranks: usize, from: &Along, to: &Along) -> f64 {
    let (bytes, others) = (bytes as f64, ranks as f64 - 1.);
    match (from.placement, to.placement) {
        _ if from == to => 0.,
        (Placement::Replicate, _) => 0.,
        (Placement::Partial(_), Placement::Shard(_)) => bytes * others,
        (Placement::Partial(_), _) => 2. * bytes * others,
        (Placement::Shard(_), _) => match from.sharded().zip(to.sharded()) {
            None => bytes * others,
            Some(((_, a), (_, b))) if a.is_scattered() || b.is_scattered() => {
                bytes * others.min(1.)
            }
            Some(((from, a), (to, b))) if from == to => {
                let stay: usize =
                    (0..ranks).map(|part| overlap(&a.span(part), &b.span(part)).len()).sum();
                bytes * (a.len() - stay) as f64 / a.len().max(1) as f64
            }
            Some(_) => bytes * others / ranks as f64,
        },
    }
}

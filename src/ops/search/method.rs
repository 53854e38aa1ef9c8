//! The ways to search sharded points, and the choice between them.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::local::search::Costs;
use crate::ops::placement::row_sharding;
use crate::tensor::Spec;

/// How to search points whose rows are sharded. Replicated points are always searched in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// The one that a cost model of work and bytes expects to be faster, from the specs alone.
    #[default]
    Auto,
    /// Queries stay, and all points pass by every rank. It suits high dimensions and few ranks.
    Ring,
    /// Points are divided in space, and a query visits only the ranks near it.
    Routed,
}

impl Method {
    const NAMES: [(Self, &str); 3] =
        [(Self::Auto, "auto"), (Self::Ring, "ring"), (Self::Routed, "routed")];

    /// The name of the handler for these points and queries, which want about `k` neighbors each.
    pub(super) fn handler(self, points: &Spec, queries: &Spec, k: usize) -> &'static str {
        match (self, row_sharding(points).split_of(0)) {
            (_, None) => "local",
            (Self::Auto, Some(split))
                if routing_pays(points, split.parts(), split.is_scattered(), queries, k) =>
            {
                "routed"
            }
            (Self::Auto, _) => "ring",
            _ => self.name(),
        }
    }

    fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }
}

/// Compares the nanoseconds of a rank under both methods. `docs/search.md` has the model.
fn routing_pays(points: &Spec, ranks: usize, scattered: bool, queries: &Spec, k: usize) -> bool {
    let Costs { neighbor, byte, level, latency, .. } = Costs::of(points.mesh().world().device());
    let [n, dim, m, k, ranks] =
        [points.dims()[0], points.dims()[1], queries.dims()[0], k, ranks].map(|x| x as f64);
    let (share, queried) = (n / ranks, m / ranks);
    let width = points.dtype().size_in_bytes().max(4) as f64;
    let (row, result) = (dim * width, k * (width + 8.));
    let search = neighbor * (k + 8.);
    let ring = queried * search * (1. + 0.9 * (ranks - 1.)) + (n - share) * (row + 4.) * byte;

    // The other regions that a ball of k points touches, if regions are cubes.
    let visits = ((1. + (k / share).powf(1. / dim)).powf(dim) - 1.).min(ranks - 1.);
    let mut routed =
        queried * (search + visits * (search + (row + result) * byte)) + latency * ranks.log2();
    // A scattered split most likely comes from a partitioner, and then nothing moves.
    if !scattered {
        routed += share * (level * ranks.log2() + (row + 8.) * byte)
            + queried * (0.4 * search + result * byte);
    }
    routed < ring
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::NAMES.into_iter().find(|&(_, name)| name == text);
        let unknown =
            || Error::invalid("method", format!("expected auto, ring or routed, not {text:?}"));
        known.map(|(method, _)| method).ok_or_else(unknown)
    }
}

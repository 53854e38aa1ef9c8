//! Counts of calls and bytes.

use std::ops::Sub;

/// A kind of communication.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    Gather,
    Scatter,
    AllGather,
    ReduceScatter,
    AllToAll,
    RingShift,
    Send,
    /// Reads of a window. The reader counts them, as it does all one-sided transfers.
    Get,
    Put,
    /// `accumulate` and `fetch_add` on a window.
    Accumulate,
    /// What ranks exchange to agree on a call: its description, shapes and other small facts.
    /// It is not payload.
    Header,
}

const KINDS: usize = Kind::Header as usize + 1;

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllReduce => "all_reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::RingShift => "ring_shift",
            Self::Send => "send",
            Self::Get => "get",
            Self::Put => "put",
            Self::Accumulate => "accumulate",
            Self::Header => "header",
        }
    }
}

/// What one rank has sent so far. Subtract two to measure what lies between.
///
/// Bytes are the same on every transport: a tensor counts once for each other rank that it is
/// meant for, and once in all for a reduction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    calls: [u64; KINDS],
    bytes: [u64; KINDS],
}

impl Traffic {
    /// Calls of all kinds but [`Kind::Header`].
    pub fn calls(&self) -> u64 {
        self.calls.iter().sum::<u64>() - self.calls_of(Kind::Header)
    }

    /// Payload bytes: those of all kinds but [`Kind::Header`].
    pub fn bytes(&self) -> u64 {
        self.bytes.iter().sum::<u64>() - self.bytes_of(Kind::Header)
    }

    /// Calls of one kind.
    pub fn calls_of(&self, kind: Kind) -> u64 {
        self.calls[kind as usize]
    }

    /// Bytes of one kind.
    pub fn bytes_of(&self, kind: Kind) -> u64 {
        self.bytes[kind as usize]
    }

    pub(super) fn count(&mut self, kind: Kind, bytes: usize) {
        self.calls[kind as usize] += 1;
        self.bytes[kind as usize] += bytes as u64;
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            calls: std::array::from_fn(|kind| self.calls[kind].saturating_sub(earlier.calls[kind])),
            bytes: std::array::from_fn(|kind| self.bytes[kind].saturating_sub(earlier.bytes[kind])),
        }
    }
}

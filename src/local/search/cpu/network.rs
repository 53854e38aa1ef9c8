//! Keeps the nearest points of a packet's queries with sorting networks.
//!
//! Each lane of a vector belongs to another query, so sorting has no branches and no shuffles.
//! Candidates wait until a query has a block of 16. That block is then sorted and merged into the
//! best so far, for eight queries at once.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::simd::{Isa, Row, SimdFloat, ones};
use super::walk::{Bounds, Collector, Hits};
use super::{LEAF, NONE};

const BLOCK: usize = 16;
/// The queries that are sorted together.
const GROUP: usize = 8;
/// How many candidates may wait while they cannot tighten a bound. Fuller blocks need fewer merges.
const PATIENCE: usize = 4 * BLOCK;
const WAITING: usize = PATIENCE + LEAF;

/// One word of a key, for each query of a group.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Slot([f64; GROUP]);

/// Keys that order as (squared distance, label) does. With `f32` both fit the bits of one `f64`,
/// whose minimum and maximum are single instructions. With `f64` the label is a second word.
struct Keys<T> {
    high: Vec<Slot>,
    low: Vec<Slot>,
    real: PhantomData<T>,
}

/// The keys of as many queries as a vector holds.
type Key<S> = [<S as pulp::Simd>::f64s; 2];

impl<T: SimdFloat> Keys<T> {
    const WIDE: bool = size_of::<T>() == 8;
    /// Added to the bits so that they are never subnormal, which a process may have set to read as 0.
    const NORMAL: u64 = 1 << 52;

    fn new() -> Self {
        Self { high: Vec::new(), low: Vec::new(), real: PhantomData }
    }

    #[inline(always)]
    fn encode(squared: T, label: u32) -> [f64; 2] {
        if Self::WIDE {
            return [squared.into(), label.into()];
        }
        let bits = u64::from(bytemuck::cast::<T, u32>(squared)) << 32 | u64::from(label);
        [f64::from_bits(bits + Self::NORMAL), 0.]
    }

    #[inline(always)]
    fn get(&self, slot: usize, lane: usize) -> (T, u32) {
        let low = if Self::WIDE { &self.low } else { &self.high };
        Self::decode([self.high[slot].0[lane], low[slot].0[lane]])
    }

    #[inline(always)]
    fn decode([high, low]: [f64; 2]) -> (T, u32) {
        if Self::WIDE {
            return (T::nearest(high), low as u32);
        }
        let bits = high.to_bits() - Self::NORMAL;
        (bytemuck::cast((bits >> 32) as u32), bits as u32)
    }

    /// Makes `len` slots that sort last.
    fn reset(&mut self, len: usize) {
        let words = Self::encode(T::infinity(), NONE);
        let planes = [&mut self.high, &mut self.low].into_iter().zip(words);
        for (plane, word) in planes.take(1 + usize::from(Self::WIDE)) {
            plane.clear();
            plane.resize(len, Slot([word; GROUP]));
        }
    }

    /// Swaps some slots with the first ones.
    #[inline(always)]
    fn move_to_front(&mut self, slots: Range<usize>) {
        for (to, from) in slots.enumerate() {
            self.high.swap(to, from);
            if Self::WIDE {
                self.low.swap(to, from);
            }
        }
    }

    /// Vector `part` of each of the 16 slots from `first`.
    #[inline(always)]
    fn load<S: Isa>(&self, first: usize, part: usize) -> [Key<S>; BLOCK] {
        let high = &self.high[first..][..BLOCK];
        let low = if Self::WIDE { &self.low[first..][..BLOCK] } else { high };
        let mut keys = [[bytemuck::Zeroable::zeroed(); 2]; BLOCK];
        for i in 0..BLOCK {
            keys[i] = [cast_slice(&high[i].0)[part], cast_slice(&low[i].0)[part]];
        }
        keys
    }

    #[inline(always)]
    fn store<S: Isa>(&mut self, first: usize, part: usize, keys: &[Key<S>; BLOCK]) {
        for (slot, key) in self.high[first..][..BLOCK].iter_mut().zip(keys) {
            cast_slice_mut(&mut slot.0)[part] = key[0];
        }
        if Self::WIDE {
            for (slot, key) in self.low[first..][..BLOCK].iter_mut().zip(keys) {
                cast_slice_mut(&mut slot.0)[part] = key[1];
            }
        }
    }

    /// The lesser and the greater key of each lane.
    #[inline(always)]
    fn order<S: Isa>(isa: S, a: Key<S>, b: Key<S>) -> (Key<S>, Key<S>) {
        let (least, most) = (isa.min_f64s(a[0], b[0]), isa.max_f64s(a[0], b[0]));
        if !Self::WIDE {
            return ([least, a[1]], [most, a[1]]);
        }
        let tied = isa.and_m64s(isa.equal_f64s(a[0], b[0]), isa.less_than_f64s(a[1], b[1]));
        let less = isa.or_m64s(isa.less_than_f64s(a[0], b[0]), tied);
        ([least, isa.select_f64s(less, a[1], b[1])], [most, isa.select_f64s(less, b[1], a[1])])
    }
}

macro_rules! compare {
    ($isa:ident, $keys:ident: $($i:literal $j:literal),+) => {
        $(($keys[$i], $keys[$j]) = Keys::<T>::order($isa, $keys[$i], $keys[$j]);)+
    };
}

/// Green's network, the shortest known for 16 keys.
#[inline(always)]
fn sort<T: SimdFloat, S: Isa>(isa: S, keys: &mut [Key<S>; BLOCK]) {
    compare!(isa, keys: 0 13, 1 12, 2 15, 3 14, 4 8, 5 6, 7 11, 9 10);
    compare!(isa, keys: 0 5, 1 7, 2 9, 3 4, 6 13, 8 14, 10 15, 11 12);
    compare!(isa, keys: 0 1, 2 3, 4 5, 6 8, 7 9, 10 11, 12 13, 14 15);
    compare!(isa, keys: 0 2, 1 3, 4 10, 5 11, 6 7, 8 9, 12 14, 13 15);
    compare!(isa, keys: 1 2, 3 12, 4 6, 5 7, 8 10, 9 11, 13 14);
    compare!(isa, keys: 1 4, 2 6, 5 8, 7 10, 9 13, 11 14);
    compare!(isa, keys: 2 4, 3 6, 9 12, 11 13);
    compare!(isa, keys: 3 5, 6 8, 7 9, 10 12);
    compare!(isa, keys: 3 4, 5 6, 7 8, 9 10, 11 12);
    compare!(isa, keys: 6 7, 8 9);
}

/// Sorts keys that rise and then fall, or the reverse.
#[inline(always)]
fn sort_bitonic<T: SimdFloat, S: Isa>(isa: S, keys: &mut [Key<S>; BLOCK]) {
    compare!(isa, keys: 0 8, 1 9, 2 10, 3 11, 4 12, 5 13, 6 14, 7 15);
    compare!(isa, keys: 0 4, 1 5, 2 6, 3 7, 0 2, 1 3, 4 6, 5 7, 0 1, 2 3, 4 5, 6 7);
    compare!(isa, keys: 8 12, 9 13, 10 14, 11 15, 8 10, 9 11, 12 14, 13 15, 8 9, 10 11, 12 13, 14 15);
}

/// The best and the waiting candidates of eight queries.
struct Group<T> {
    best: Keys<T>,
    /// How many blocks of `best` have been merged into.
    blocks: usize,
    waiting: Keys<T>,
}

impl<T: SimdFloat> Group<T> {
    /// Merges the waiting block at `first` into the best, and empties it.
    #[inline(always)]
    fn merge<S: Isa>(&mut self, isa: S, first: usize) {
        let can_grow = self.blocks * BLOCK < self.best.high.len();
        for part in 0..GROUP / S::F64_LANES {
            let mut new = self.waiting.load::<S>(first, part);
            sort::<T, S>(isa, &mut new);
            for block in 0..self.blocks {
                let mut best = self.best.load::<S>(block * BLOCK, part);
                for i in 0..BLOCK {
                    (best[i], new[BLOCK - 1 - i]) =
                        Keys::<T>::order(isa, best[i], new[BLOCK - 1 - i]);
                }
                sort_bitonic::<T, S>(isa, &mut best);
                self.best.store::<S>(block * BLOCK, part, &best);
                if can_grow || block + 1 < self.blocks {
                    sort_bitonic::<T, S>(isa, &mut new);
                }
            }
            if can_grow {
                self.best.store::<S>(self.blocks * BLOCK, part, &new);
            }
            let [high, low] = Keys::encode(T::infinity(), NONE);
            let empty = [[isa.splat_f64s(high), isa.splat_f64s(low)]; BLOCK];
            self.waiting.store::<S>(first, part, &empty);
        }
        self.blocks += usize::from(can_grow);
    }
}

pub struct Network<T, S> {
    isa: S,
    groups: [Group<T>; LEAF / GROUP],
    /// How many candidates each query has waiting.
    waiting: Row<u32>,
    /// How many candidates each query has had.
    seen: Row<u32>,
    wanted: Row<u32>,
    excluded: Row<u32>,
}

impl<T: SimdFloat, S: Isa> Network<T, S> {
    /// A merge costs in proportion to the neighbors wanted. Beyond this many, a heap is faster.
    pub const MOST: u32 = 1024;

    pub fn new(isa: S) -> Self {
        let groups = std::array::from_fn(|_| {
            let mut waiting = Keys::new();
            waiting.reset(WAITING);
            Group { best: Keys::new(), blocks: 0, waiting }
        });
        let zeros = [0; LEAF];
        Self { isa, groups, waiting: zeros, seen: zeros, wanted: zeros, excluded: zeros }
    }

    /// Starts a packet, given how many neighbors each query wants and the label that it does not.
    pub fn start(&mut self, wanted: &Row<u32>, excluded: &Row<u32>) {
        (self.wanted, self.excluded, self.seen) = (*wanted, *excluded, [0; LEAF]);
        for (group, wanted) in self.groups.iter_mut().zip(wanted.chunks(GROUP)) {
            let most = wanted.iter().fold(1, |a, &b| a.max(b)) as usize;
            group.best.reset(most.next_multiple_of(BLOCK));
            group.blocks = 0;
        }
    }

    /// The neighbors of a query, from the nearest.
    #[inline(always)]
    pub fn nearest(&self, lane: usize) -> impl ExactSizeIterator<Item = (T, u32)> {
        let best = &self.groups[lane / GROUP].best;
        let len = self.seen[lane].min(self.wanted[lane]) as usize;
        let low = if Keys::<T>::WIDE { &best.low } else { &best.high };
        let slots = best.high[..len].iter().zip(&low[..len]);
        slots.map(move |(high, low)| Keys::decode([high.0[lane % GROUP], low.0[lane % GROUP]]))
    }

    /// Merges all that waits. The neighbors are then complete.
    pub fn finish(&mut self, bounds: &mut Bounds<T>) {
        self.drain(u32::MAX, 1, bounds);
    }

    /// In the groups of `queries`, merges until every query has fewer than `left` candidates waiting.
    fn drain(&mut self, queries: u32, left: usize, bounds: &mut Bounds<T>) {
        self.isa.enter(
            #[inline(always)]
            || {
                for (g, group) in self.groups.iter_mut().enumerate() {
                    let waiting = &mut self.waiting.as_chunks_mut::<GROUP>().0[g];
                    let most = waiting.iter().fold(0, |a, &b| a.max(b)) as usize;
                    if most < left || (queries >> (g * GROUP)) as u8 == 0 {
                        continue;
                    }
                    let merged = (most - left) / BLOCK * BLOCK + BLOCK;
                    for first in (0..merged).step_by(BLOCK) {
                        group.merge(self.isa, first);
                    }
                    group.waiting.move_to_front(merged..most);
                    *waiting = waiting.map(|count| count.saturating_sub(merged as u32));
                    for lane in g * GROUP..(g + 1) * GROUP {
                        let last = self.wanted[lane].saturating_sub(1) as usize;
                        let (squared, label) = group.best.get(last, lane % GROUP);
                        if squared <= bounds.squared[lane] {
                            (bounds.squared[lane], bounds.labels[lane]) = (squared, label);
                        }
                    }
                }
            },
        );
    }
}

impl<T: SimdFloat, S: Isa> Collector<T> for Network<T, S> {
    fn take(&mut self, hits: &Hits<T>, labels: &Row<u32>, bounds: &mut Bounds<T>) {
        let full = self.isa.enter(
            #[inline(always)]
            || {
                let mut full = 0;
                for lane in ones(hits.queries) {
                    let Keys { high, low, .. } = &mut self.groups[lane / GROUP].waiting;
                    let high = &mut high[..WAITING];
                    let mut points = hits.points[lane];
                    if self.excluded[lane] != NONE && labels.contains(&self.excluded[lane]) {
                        let own = labels.iter().position(|&label| label == self.excluded[lane]);
                        points &= !own.map_or(0, |point| 1 << point);
                    }
                    let before = self.waiting[lane];
                    let mut slot = before as usize;
                    let mut add = |point: usize| {
                        let key = Keys::encode(hits.squared[lane][point], labels[point]);
                        high[slot].0[lane % GROUP] = key[0];
                        if Keys::<T>::WIDE {
                            low[slot].0[lane % GROUP] = key[1];
                        }
                        slot += 1;
                    };
                    if points == u32::MAX && before < PATIENCE as u32 {
                        (0..LEAF).for_each(&mut add);
                    } else {
                        ones(points).for_each(&mut add);
                    }
                    self.waiting[lane] = slot as u32;
                    self.seen[lane] += slot as u32 - before;
                    let spare = self.seen[lane] > self.wanted[lane];
                    full |= u32::from(slot >= if spare { BLOCK } else { PATIENCE }) << lane;
                }
                full
            },
        );
        if full != 0 {
            self.drain(full, BLOCK, bounds);
        }
    }

    fn settle(&mut self, bounds: &mut Bounds<T>) {
        let spare = |lane: usize| u32::from(self.seen[lane] > self.wanted[lane]) << lane;
        self.drain((0..LEAF).map(spare).sum(), 1, bounds);
    }
}

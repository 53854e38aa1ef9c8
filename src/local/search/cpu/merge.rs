//! What changes lists: merging, packing and finishing.

use std::ops::Range;

use rayon::prelude::*;

use super::LEAF;
use super::lists::{List, Slices};
use super::memory::{packets, prefetch_all};
use super::simd::SimdFloat;

impl<T: SimdFloat> Slices<'_, T> {
    /// Merges lists that lie end to end into those of `rows`.
    pub fn merge(self, rows: &[u32], lens: &[u32], squared: &[T], ids: &[i64]) {
        let sizes =
            lens.chunks(LEAF).map(|lens| lens.iter().map(|&len| len as usize).sum::<usize>());
        let starts: Vec<usize> =
            sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
        let parts = packets(self, rows).zip(lens.par_chunks(LEAF)).zip(starts);
        parts.for_each_init(Vec::new, |scratch, ((mut packet, lens), mut start)| {
            for lane in 0..lens.len() {
                packet.list(lane).prefetch();
            }
            for (lane, &len) in lens.iter().enumerate() {
                let range = start..start + len as usize;
                start = range.end;
                let entries =
                    squared[range.clone()].iter().copied().zip(ids[range].iter().copied());
                packet.list(lane).merge(entries, scratch);
            }
        });
    }

    /// Moves the entries in use to the front, and returns their number.
    pub fn pack(self) -> usize {
        let mut end = 0;
        for (row, &len) in self.lens.iter().enumerate() {
            let start = self.layout.range(row).start;
            if start != end {
                self.squared.copy_within(start..start + len as usize, end);
                self.ids.copy_within(start..start + len as usize, end);
            }
            end += len as usize;
        }
        end
    }

    /// Marks the unused capacity, and turns squared distances into distances.
    pub fn finish(self) {
        for (row, &len) in self.lens.iter().enumerate() {
            let Range { start, end } = self.layout.range(row);
            if start + (len as usize) < end {
                self.squared[start + len as usize..end].fill(T::infinity());
                self.ids[start + len as usize..end].fill(-1);
            }
        }
        self.squared
            .par_chunks_mut(1 << 16)
            .for_each(|values| values.iter_mut().for_each(|x| *x = x.sqrt()));
    }
}

impl<T: SimdFloat> List<'_, T> {
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch_all(self.squared);
        prefetch_all(self.ids);
    }

    /// Merges sorted entries into the list, and keeps as many as fit.
    #[inline(always)]
    pub fn merge(self, new: impl ExactSizeIterator<Item = (T, i64)>, scratch: &mut Vec<(T, i64)>) {
        let (old, capacity) = (*self.len as usize, self.ids.len());
        *self.len = capacity.min(old + new.len()) as u32;
        if old == 0 {
            for ((squared, id), entry) in self.squared.iter_mut().zip(self.ids).zip(new) {
                (*squared, *id) = entry;
            }
            return;
        }
        scratch.clear();
        scratch.extend(new);
        // From the back, so that nothing is overwritten before it has moved.
        let (mut i, mut j) = (old, scratch.len());
        while j > 0 {
            let (last, new) = (i.saturating_sub(1), scratch[j - 1]);
            let old = (self.squared[last], self.ids[last]);
            let kept = (i > 0) & ((old.0 > new.0) | (old.0 == new.0) & (old.1 > new.1));
            let entry = std::hint::select_unpredictable(kept, old, new);
            (i, j) = (i - usize::from(kept), j - usize::from(!kept));
            if i + j < capacity {
                (self.squared[i + j], self.ids[i + j]) = entry;
            }
        }
    }
}

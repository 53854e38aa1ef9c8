//! Which keys a query sees on the CPU, and which of its weights are dropped.

use std::ops::Range;

use super::state::{Attention, MaskKind};
use crate::error::Result;
use crate::local::dropout::threshold_and_scale;
use crate::local::host::{View, whole_storage};
use crate::local::real::Real;

/// A mask's storage.
enum Values<'a, T> {
    Added(View<'a, T>),
    /// With whether a byte that is not 0 hides its key.
    Bytes(View<'a, u8>, bool),
}

/// Heads count through the whole batch.
pub(super) struct Rules<'a, T> {
    block: &'a Attention,
    /// Each with its start and its strides.
    masks: Vec<(Values<'a, T>, usize, [usize; 4])>,
    ids: [Vec<usize>; 2],
    /// How many of the keys each query may see, from the first on. It never falls.
    pub seen: Vec<usize>,
}

impl<'a, T: Real> Rules<'a, T> {
    /// Masks that are added must be of `T`.
    pub fn new(block: &'a Attention) -> Result<Self> {
        let mut masks = Vec::new();
        for mask in &block.masks {
            let x = &mask.values;
            let values = match mask.kind {
                MaskKind::Add => Values::Added(whole_storage(x)?),
                kind => Values::Bytes(whole_storage(x)?, kind == MaskKind::Hide),
            };
            masks.push((values, x.layout().start_offset(), mask.strides()));
        }
        let ids = block.tokens.each_ref().map(|tokens| Vec::from_iter(tokens.ids()));
        let seen_by =
            |id: &usize| block.tokens[1].below(if block.causal { id + 1 } else { usize::MAX });
        Ok(Self { block, masks, seen: ids[0].iter().map(seen_by).collect(), ids })
    }

    fn sample_and_head(&self, head: usize) -> [usize; 2] {
        let heads = self.block.queries.dims()[1];
        [head / heads, head % heads]
    }

    /// The part of a row of scores that its query may see, with the masks applied. The rest becomes zero.
    #[inline(always)]
    pub fn visible<'b>(
        &self,
        row: &'b mut [T],
        head: usize,
        query: usize,
        keys: &Range<usize>,
    ) -> &'b mut [T] {
        let (visible, hidden) =
            row.split_at_mut(self.seen[query].clamp(keys.start, keys.end) - keys.start);
        hidden.fill(T::of(0.));
        for (values, start, strides) in &self.masks {
            let [sample, head] = self.sample_and_head(head);
            let start = start + sample * strides[0] + head * strides[1] + query * strides[2];
            let scores = visible
                .iter_mut()
                .zip(self.ids[1][keys.clone()].iter().map(|id| start + id * strides[3]));
            match values {
                Values::Added(values) => {
                    let values = &**values;
                    scores.for_each(|(score, at)| *score += values[at]);
                }
                Values::Bytes(values, hides) => {
                    let values = &**values;
                    scores.for_each(|(score, at)| {
                        *score = if (values[at] != 0) == *hides { T::LEAST } else { *score }
                    });
                }
            }
        }
        visible
    }

    /// Applies dropout to numbers for the keys from the `first`.
    #[inline(always)]
    pub fn drop_out(&self, row: &mut [T], head: usize, query: usize, first: usize) {
        let Some(dropout) = &self.block.dropout else { return };
        let ((threshold, scale), [sample, head]) =
            (threshold_and_scale(dropout.p), self.sample_and_head(head));
        let steps = [sample, head, self.ids[0][query]].into_iter().zip(dropout.strides);
        let start =
            steps.fold(dropout.start, |start, (index, stride)| start + index as u64 * stride);
        for (weight, &id) in row.iter_mut().zip(&self.ids[1][first..]) {
            *weight *= T::of(if dropout.stream.bits(start + id as u64) >> 11 < threshold {
                0.
            } else {
                scale
            });
        }
    }
}

//! Fresh memory for the results of CPU kernels.

use std::mem::MaybeUninit;

use rayon::prelude::*;

use super::number::Number;

/// Elements that are worth a task of their own, and stay in cache while it runs.
pub(crate) const GRAIN: usize = 1 << 13;

/// A vector that the rank's threads fill in pieces of `piece` elements. `fill` gets a piece of
/// zeros with its start. Zeroing it just before costs little, as it is then in cache.
pub(crate) fn filled<T: Number>(
    len: usize,
    piece: usize,
    fill: &(dyn Fn(usize, &mut [T]) + Sync),
) -> Vec<T> {
    let mut vector = Vec::with_capacity(len);
    let spare = &mut vector.spare_capacity_mut()[..len];
    let run = |(index, memory): (usize, &mut [MaybeUninit<T>])| {
        memory.fill(MaybeUninit::new(T::zero()));
        // SAFETY: the line above initialized it.
        fill(index * piece, unsafe { memory.assume_init_mut() });
    };
    if len > piece {
        prefer_huge_pages(spare);
        spare.par_chunks_mut(piece).enumerate().for_each(run);
    } else if len > 0 {
        run((0, spare));
    }
    // SAFETY: the pieces cover `len` elements.
    unsafe { vector.set_len(len) };
    vector
}

/// An empty vector with room for so many elements.
pub(crate) fn with_room<T>(len: usize) -> Vec<T> {
    let mut vector = Vec::with_capacity(len);
    prefer_huge_pages(vector.spare_capacity_mut());
    vector
}

/// Zeros for a kernel that writes them in an order of its own. Large ones are not touched here.
pub(crate) fn zeroed<T: candle_core::WithDType>(len: usize) -> Vec<T> {
    let mut zeros = vec![T::zero(); len];
    prefer_huge_pages(&mut zeros);
    zeros
}

/// Page faults on a large fresh buffer cost more than most kernels, and huge pages make them rare.
pub(crate) fn prefer_huge_pages<T>(memory: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skip = start.align_offset(HUGE);
    let len = size_of_val(memory).saturating_sub(skip) / HUGE * HUGE;
    if len > 0 {
        // SAFETY: the range lies within `memory`, and the advice does not change its contents.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start.add(skip).cast(), len, libc::MADV_HUGEPAGE);
        }
    }
}

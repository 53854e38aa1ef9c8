//! 64-bit hashes that are the same on every rank.

use std::fmt;
use std::hash::{Hash, Hasher};

/// A fast hasher without a random seed. It tells accidents apart, not adversaries.
#[derive(Clone, Default)]
pub(crate) struct Fingerprint(u64);

impl Hasher for Fingerprint {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.write_u64(xxhash_rust::xxh3::xxh3_64(bytes));
    }

    fn write_u64(&mut self, word: u64) {
        self.0 = scramble(self.0.rotate_left(23).wrapping_add(GOLDEN) ^ word);
    }

    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }
}

/// The step of SplitMix64.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The finalizer of SplitMix64: a bijection in which every bit moves every other.
#[inline(always)]
pub(crate) fn scramble(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The fingerprint of a value.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = Fingerprint::default();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Hashes a value by its `Debug` text, which floats have although they lack `Hash`.
pub(crate) fn hash_debug(value: &(impl fmt::Debug + ?Sized), hasher: &mut dyn Hasher) {
    struct Sink<'a>(&'a mut dyn Hasher);

    impl fmt::Write for Sink<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.write(text.as_bytes());
            Ok(())
        }
    }

    // The sink never fails.
    let _ = fmt::write(&mut Sink(hasher), format_args!("{value:?}"));
}

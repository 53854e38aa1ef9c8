//! What a GPU keeps from one call to the next: plans and small tables.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use candle_core::Tensor;
use candle_core::cuda::DeviceId;
use parking_lot::{Mutex, MutexGuard};

use super::Gpu;
use crate::error::Result;

/// A value for each GPU, which the ranks that share it use in turn. It is never dropped, as CUDA may
/// have shut down by then.
pub(super) struct PerGpu<T: 'static>(Mutex<BTreeMap<usize, &'static Mutex<T>>>);

impl<T: Default> PerGpu<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn lock(&self, gpu: &Gpu) -> MutexGuard<'static, T> {
        let ordinal = gpu.cuda.cuda_stream().context().ordinal();
        let value = *self.0.lock().entry(ordinal).or_insert_with(|| Box::leak(Box::default()));
        value.lock()
    }
}

/// The values that were used last.
pub(super) struct Recent<K, V> {
    values: HashMap<K, (u64, V)>,
    uses: u64,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { values: HashMap::new(), uses: 0 }
    }
}

impl<K: Hash + Eq, V> Recent<K, V> {
    const MOST: usize = 512;

    pub fn get(&mut self, key: K, make: impl FnOnce(&K) -> Result<V>) -> Result<&mut V> {
        self.uses += 1;
        if self.values.len() >= Self::MOST && !self.values.contains_key(&key) {
            let oldest = self.values.values().map(|entry| entry.0).min();
            self.values.retain(|_, entry| Some(entry.0) != oldest);
        }
        let entry = match self.values.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let value = make(entry.key())?;
                entry.insert((0, value))
            }
        };
        entry.0 = self.uses;
        Ok(&mut entry.1)
    }
}

pub(super) static TABLES: PerGpu<Recent<(DeviceId, Vec<i64>), Tensor>> = PerGpu::new();

impl Gpu<'_> {
    /// Words on the GPU, for kernels to read. A small table is uploaded only the first time.
    pub fn table(&self, words: Vec<i64>) -> Result<Tensor> {
        let upload = |words: &[i64]| Ok(Tensor::new(words, self.device())?);
        match words.len() {
            ..0x10000 => {
                TABLES.lock(self).get((self.cuda.id(), words), |key| upload(&key.1)).cloned()
            }
            _ => upload(&words),
        }
    }
}

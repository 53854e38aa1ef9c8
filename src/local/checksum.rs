//! A hash of a tensor's bytes that is the same on every device.

use candle_core::{DType, Tensor};
use rayon::prelude::*;

use super::check::check;
use super::copy::{SIZES, contiguous};
use super::cuda::{Gpu, Grid, THREADS};
use super::generate::Stream;
use super::host::{byte_len, with_bytes};
use super::ids::tensor_ids;
use super::kernel::{Kernel, movable};
use super::memory::GRAIN;
use super::real::vectorized;
use super::reduce::reduce;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// The sum of a hash of each 8 bytes and their place, so that any order gives it. From a GPU it
/// reads one number.
pub(crate) fn checksum(tensor: &Tensor) -> Result<u64> {
    match tensor.elem_count() {
        0 => Ok(0),
        _ => Checksum(contiguous(tensor)?).run(tensor.device()),
    }
}

struct Checksum(Tensor);
movable!(Checksum { 0 });

impl Kernel for Checksum {
    const NAME: &str = "checksum";
    type Output = u64;

    fn cpu(self) -> Result<u64> {
        #[inline(always)]
        fn sum(words: &[[u8; 8]], first: usize) -> u64 {
            let hash = |(at, &word)| Stream(u64::from_le_bytes(word)).bits((first + at) as u64);
            words.iter().enumerate().map(hash).fold(0, u64::wrapping_add)
        }

        with_bytes(&self.0, |bytes| {
            let ((words, rest), mut last) = (bytes.as_chunks(), [0; 8]);
            last[..rest.len()].copy_from_slice(rest);
            let runs = words.par_chunks(8 * GRAIN).enumerate();
            let sums = runs.map(|(run, words)| vectorized!(sum(words, run * 8 * GRAIN)));
            let of_rest = if rest.is_empty() { 0 } else { sum(&[last], words.len()) };
            sums.reduce(|| 0, u64::wrapping_add).wrapping_add(of_rest)
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<u64> {
        let (len, grid) = (byte_len(&self.0), Grid::turns(byte_len(&self.0).div_ceil(8)));
        let terms = gpu.uninit(grid.blocks * THREADS, DType::I64)?;
        // SAFETY: the fields of `checksum` in `kernels/exact/generate.cu`.
        unsafe { gpu.launch("checksum", grid, &[&self.0, &terms, &len, &terms.elem_count()]) }?;
        Ok(tensor_ids(&reduce(&terms, &[0], ReduceOp::Sum, 1.)?)?[0] as u64)
    }
}

check!(Checksum, |trial| {
    for (dtype, len) in SIZES.into_iter().flat_map(|dtype| [1, 7, 4099].map(|len| (dtype, len))) {
        let x = trial.random(&[len + 1], dtype)?;
        let sums = [checksum(&x)? as i64, checksum(&x.narrow(0, 1, len)?)? as i64];
        let case = format_args!("of {len} {}", dtype.as_str());
        trial.exact(case, &Tensor::new(&sums, trial.device())?)?;
    }
    Ok(())
});

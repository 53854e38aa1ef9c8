//! LZF, as PCL and h5py compress. Its crate is given up, and cannot stream.

use std::io::{BufRead, Read, Result};

use super::input::read_bytes;

/// How far back a copy can start.
const WINDOW: usize = 8 << 10;

/// The bytes that a stream of LZF stands for.
pub struct Lzf<R> {
    input: R,
    /// Some bytes that have been handed out, and from `at` on those that have not.
    plain: Vec<u8>,
    at: usize,
}

impl<R: BufRead> Lzf<R> {
    pub fn new(input: R) -> Self {
        Self { input, plain: Vec::new(), at: 0 }
    }

    /// Decodes a run of plain bytes, or a copy of earlier ones.
    fn step(&mut self) -> Result<()> {
        let (input, plain) = (&mut self.input, &mut self.plain);
        let mut byte = || read_bytes(input).map(|[byte]| usize::from(byte));
        let (control, end) = (byte()?, plain.len());
        if control < 32 {
            plain.resize(end + control + 1, 0);
            return input.read_exact(&mut plain[end..]);
        }
        let length = 2 + (control >> 5) + if control >> 5 == 7 { byte()? } else { 0 };
        let Some(start) = end.checked_sub(((control & 31) << 8) + byte()? + 1) else {
            refuse!("the compressed data is damaged");
        };
        // A copy may reach into itself.
        (start..start + length).for_each(|at| plain.push(plain[at]));
        Ok(())
    }
}

impl<R: BufRead> Read for Lzf<R> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        if self.at == self.plain.len() {
            self.plain.drain(..self.at.saturating_sub(WINDOW));
            self.at = self.plain.len();
            while self.plain.len() < 8 * WINDOW && !self.input.fill_buf()?.is_empty() {
                self.step()?;
            }
        }
        let count = (&self.plain[self.at..]).read(out)?;
        self.at += count;
        Ok(count)
    }
}

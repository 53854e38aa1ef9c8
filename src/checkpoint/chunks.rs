//! Stretches of a file, with a checksum for each chunk so that a part can be read alone.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::disk::{At, fault};
use crate::error::Result;

/// The bytes under one checksum. It is part of the format.
pub(super) const CHUNK: usize = 1 << 20;

/// Consecutive bytes of one rank's file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stretch {
    pub rank: usize,
    pub offset: usize,
    pub bytes: usize,
    pub checksums: Vec<u64>,
}

impl Stretch {
    pub fn of(bytes: &[u8], rank: usize, offset: usize) -> Self {
        let checksums = bytes.chunks(CHUNK).map(xxh3_64).collect();
        Self { rank, offset, bytes: bytes.len(), checksums }
    }
}

/// Reads from a stretch, one checked chunk at a time.
pub(super) struct Reader<'a> {
    stretch: &'a Stretch,
    path: PathBuf,
    file: Option<File>,
    chunk: Vec<u8>,
    held: Option<usize>,
}

impl<'a> Reader<'a> {
    /// Opens nothing until it reads.
    pub fn new(stretch: &'a Stretch, path: PathBuf) -> Self {
        Self { stretch, path, file: None, chunk: Vec::new(), held: None }
    }

    /// Fills `output` from a place in the stretch.
    pub fn read(&mut self, mut at: usize, mut output: &mut [u8]) -> Result<()> {
        while !output.is_empty() {
            let rest = &self.chunk(at / CHUNK)?[at % CHUNK..];
            let (now, later) = output.split_at_mut(rest.len().min(output.len()));
            now.copy_from_slice(&rest[..now.len()]);
            (at, output) = (at + now.len(), later);
        }
        Ok(())
    }

    /// Checks the whole stretch.
    pub fn check(&mut self) -> Result<()> {
        (0..self.stretch.checksums.len()).try_for_each(|index| self.chunk(index).map(drop))
    }

    fn chunk(&mut self, index: usize) -> Result<&[u8]> {
        if self.held != Some(index) {
            self.held = None;
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(File::open(&self.path).at(&self.path)?),
            };
            let start = self.stretch.offset + index * CHUNK;
            self.chunk.resize(CHUNK.min(self.stretch.bytes - index * CHUNK), 0);
            file.read_exact_at(&mut self.chunk, start as u64).at(&self.path)?;
            if xxh3_64(&self.chunk) != self.stretch.checksums[index] {
                let end = start + self.chunk.len();
                let reason = format!("damaged: bytes {start} to {end} fail their checksum");
                return Err(fault(&self.path, reason));
            }
            self.held = Some(index);
        }
        Ok(&self.chunk)
    }
}

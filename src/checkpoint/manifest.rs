//! The file that says what a checkpoint holds, and where. Its fields are the format: a change to
//! them needs a new version, and a reader for the old one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use candle_core::DType;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::blocks::{cells, volume};
use super::chunks::{CHUNK, Stretch};
use super::random::Random;
use crate::disk::{At, fault};
use crate::error::{Error, Result};

const MAGIC: &str = "shardtensor checkpoint";
const VERSION: u64 = 1;

/// No first line is longer.
const LINE: u64 = 128;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    /// Tells this save's files from those of others.
    pub save: u64,
    pub step: usize,
    /// One for each rank that saved.
    pub parts: Vec<Part>,
    pub tensors: BTreeMap<String, Entry>,
    pub numbers: BTreeMap<String, u64>,
    pub random: Random,
}

/// One rank's file.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub bytes: usize,
    pub header: Stretch,
}

/// A tensor, stored as a grid of pieces.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// For each dim, the lengths into which it is cut. None is zero.
    pub cuts: Vec<Vec<usize>>,
    /// In row-major order.
    pub pieces: Vec<Stretch>,
}

impl Manifest {
    /// The whole file.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut body = serde_json::to_vec(self).map_err(Error::other)?;
        body.push(b'\n');
        Ok([first_line(&body).into_bytes(), body].concat())
    }

    /// From what [`read_body`] gave. Nothing in the result leads a reader out of bounds.
    pub fn decode(body: &[u8], path: &Path) -> Result<Self> {
        let manifest: Self = serde_json::from_slice(body)
            .map_err(|error| fault(path, format!("damaged: {error}")))?;
        match manifest.flaw() {
            Some(what) => Err(fault(path, format!("damaged: {what} cannot be right"))),
            None => Ok(manifest),
        }
    }

    fn flaw(&self) -> Option<String> {
        // Each file is its stretches end to end, so no tensor is larger than the files.
        let mut stretches: Vec<&Stretch> = self.parts.iter().map(|part| &part.header).collect();
        stretches.extend(self.tensors.values().flat_map(|entry| &entry.pieces));
        stretches.sort_by_key(|stretch| stretch.offset);
        let mut ends = vec![0; self.parts.len()];
        let follows = |stretch: &&Stretch| {
            let end = ends.get_mut(stretch.rank).filter(|end| **end == stretch.offset);
            end.map(|end| *end = stretch.offset.saturating_add(stretch.bytes)).is_some()
                && stretch.checksums.len() == stretch.bytes.div_ceil(CHUNK)
        };
        if !stretches.iter().all(follows) || !self.parts.iter().map(|part| part.bytes).eq(ends) {
            return Some("the layout of the parts".into());
        }
        if self.parts.is_empty() || self.random.ranks() != self.parts.len() {
            return Some("the number of ranks".into());
        }
        let unsound = self.tensors.iter().find(|(_, entry)| !entry.is_sound());
        unsound.map(|(name, _)| format!("the entry of {name:?}"))
    }
}

impl Entry {
    pub fn dtype(&self) -> DType {
        self.dtype.try_into().expect("`is_sound` checked the dtype")
    }

    fn is_sound(&self) -> bool {
        let size = DType::try_from(self.dtype).map_or(0, |dtype| dtype.size_in_bytes());
        let bytes = self.shape.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len.max(1)));
        let total = |cuts: &Vec<usize>| {
            cuts.iter().try_fold(0usize, |sum, &len| sum.checked_add(len).filter(|_| len > 0))
        };
        let count = self.cuts.iter().try_fold(1usize, |count, cuts| count.checked_mul(cuts.len()));
        bytes.is_some_and(|bytes| (1..=isize::MAX as usize).contains(&bytes))
            && self.cuts.iter().map(total).eq(self.shape.iter().copied().map(Some))
            && count == Some(self.pieces.len())
            && (cells(&self.cuts).iter().zip(&self.pieces))
                .all(|(cell, piece)| volume(cell) * size == piece.bytes)
    }
}

fn first_line(body: &[u8]) -> String {
    format!("{MAGIC} {VERSION} {} {:016x}\n", body.len(), xxh3_64(body))
}

/// What follows the first line of a manifest, checked against it. `None` if there is no such file.
pub(super) fn read_body(path: &Path) -> Result<Option<Vec<u8>>> {
    let Some((mut file, mut bytes, size)) = open(path)? else { return Ok(None) };
    refuse_newer(path, &bytes)?;
    let start = bytes.iter().position(|&byte| byte == b'\n').map(|end| end + 1);
    let Some((start, length)) = start.zip(field(&bytes, 1)) else {
        return Err(fault(path, "damaged, or not the manifest of a checkpoint"));
    };
    let expected = length.saturating_add(start as u64);
    if size != expected {
        return Err(fault(path, format!("damaged: has {size} bytes, but should have {expected}")));
    }
    file.read_to_end(&mut bytes).at(path)?;
    let body = bytes.split_off(start);
    if bytes != first_line(&body).as_bytes() {
        return Err(fault(path, "damaged: it fails its checksum"));
    }
    Ok(Some(body))
}

/// Fails if the file is there, and is one that a save must not replace.
pub(super) fn check_replaceable(path: &Path) -> Result<()> {
    open(path)?.map_or(Ok(()), |(_, head, _)| refuse_newer(path, &head))
}

/// The file, its first bytes and its size.
fn open(path: &Path) -> Result<Option<(File, Vec<u8>, u64)>> {
    let metadata = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        metadata => metadata.at(path)?,
    };
    if !metadata.is_file() {
        return Err(fault(path, "is not a regular file"));
    }
    let (file, mut head) = (File::open(path).at(path)?, Vec::new());
    (&file).take(LINE).read_to_end(&mut head).at(path)?;
    let size = file.metadata().at(path)?.len();
    Ok(Some((file, head, size)))
}

fn refuse_newer(path: &Path, head: &[u8]) -> Result<()> {
    let Some(version) = field(head, 0).filter(|&version| version > VERSION) else { return Ok(()) };
    let reason = format!(
        "has format version {version}, but this release knows only up to {VERSION}; use a newer shardtensor"
    );
    Err(fault(path, reason))
}

/// A number of the first line.
fn field(head: &[u8], index: usize) -> Option<u64> {
    let line = head.split(|&byte| byte == b'\n').next()?;
    str::from_utf8(line).ok()?.strip_prefix(MAGIC)?.split_whitespace().nth(index)?.parse().ok()
}

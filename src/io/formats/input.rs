//! A file as bytes, lines or words.

use std::fs::File;
use std::io::{BufRead, BufReader, Error, ErrorKind, Read, Result, Seek, SeekFrom};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use super::{fault, quoted};

/// The longest line or header, which bounds what a damaged file makes us hold.
pub const MAX_LINE: usize = 16 << 20;

/// The most that compressed data may claim to grow. Deflate reaches 1,032 and LZMA about 7,000.
pub const MAX_EXPANSION: u64 = 8192;

pub type Input = BufReader<File>;

/// A file that can be read again and again, from any byte.
#[derive(Clone)]
pub struct Source {
    pub path: Arc<Path>,
    pub len: u64,
}

impl Source {
    pub fn new(path: &Path) -> Result<Self> {
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            refuse!("not a regular file: every rank must be able to read it, more than once");
        }
        if metadata.len() == 0 {
            refuse!("the file is empty");
        }
        let (path, len) = (path.into(), metadata.len());
        Ok(Self { path, len })
    }

    pub fn at(&self, offset: u64) -> Result<Input> {
        self.buffered(offset, 64 << 10)
    }

    /// For a header, of which a file may have thousands, or for reads that are long in themselves.
    pub fn briefly_at(&self, offset: u64) -> Result<Input> {
        self.buffered(offset, 8 << 10)
    }

    fn buffered(&self, offset: u64, capacity: usize) -> Result<Input> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(BufReader::with_capacity(capacity, file))
    }

    /// The lines of a text file, in UTF-8 or in the encoding that a byte-order mark names.
    pub fn lines(&self) -> Result<Lines<impl BufRead + use<>>> {
        let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(File::open(&self.path)?);
        Ok(Lines::new(BufReader::with_capacity(64 << 10, text)))
    }

    /// Where `count` things of `size` bytes end if they start at `offset`, which must be in the file.
    pub fn end_of(&self, offset: u64, count: usize, size: usize, things: &str) -> Result<u64> {
        let end = offset as u128 + count as u128 * size as u128;
        if end > self.len.into() {
            let len = self.len;
            refuse!(
                "truncated: the header promises {count} {things}, which need {end} bytes, \
                 but the file has {len}"
            );
        }
        Ok(end as u64)
    }
}

/// Consumes bytes, handing them to `take`, up to the first that `stop` accepts, and returns that.
pub fn scan(
    input: &mut (impl BufRead + ?Sized),
    stop: impl Fn(u8) -> bool,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Option<u8>> {
    loop {
        let bytes = input.fill_buf()?;
        let at = bytes.iter().position(|&byte| stop(byte));
        let (used, found) = (at.unwrap_or(bytes.len()), at.map(|at| bytes[at]));
        take(&bytes[..used])?;
        input.consume(used);
        if found.is_some() || used == 0 {
            return Ok(found);
        }
    }
}

/// Consumes bytes up to the first that `stop` accepts, and returns that.
pub fn skip_to(
    input: &mut (impl BufRead + ?Sized),
    stop: impl Fn(u8) -> bool,
) -> Result<Option<u8>> {
    scan(input, stop, |_| Ok(()))
}

/// Like [`skip_to`], and leaves the bytes in `out`.
pub fn read_to(
    input: &mut (impl BufRead + ?Sized),
    stop: impl Fn(u8) -> bool,
    out: &mut Vec<u8>,
) -> Result<Option<u8>> {
    out.clear();
    scan(input, stop, |bytes| {
        if out.len() + bytes.len() > MAX_LINE {
            refuse!("a line or word is longer than {} MiB", MAX_LINE >> 20);
        }
        out.extend_from_slice(bytes);
        Ok(())
    })
}

pub fn read_bytes<const N: usize>(input: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Drops bytes from a stream that cannot seek.
pub fn discard(input: &mut impl Read, bytes: u64) -> Result<()> {
    if std::io::copy(&mut input.take(bytes), &mut std::io::sink())? < bytes {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

/// Numbered lines, ended by LF, CRLF or CR.
pub struct Lines<R> {
    pub input: R,
    /// The last line read, without its end.
    pub line: String,
    /// Its number, from 1.
    pub number: usize,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        let (line, number) = (String::new(), 0);
        Self { input, line, number }
    }

    /// Reads the next line, if there is one.
    pub fn advance(&mut self) -> Result<bool> {
        let mut bytes = std::mem::take(&mut self.line).into_bytes();
        let end = read_to(&mut self.input, |b| b == b'\n' || b == b'\r', &mut bytes)?;
        self.input.consume(end.is_some().into());
        if end == Some(b'\r') && self.input.fill_buf()?.first() == Some(&b'\n') {
            self.input.consume(1);
        }
        // Only names and comments can be in another encoding: numbers are ASCII in all of them.
        self.line = String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
        let found = end.is_some() || !self.line.is_empty();
        self.number += usize::from(found);
        Ok(found)
    }

    /// Reads the next line that is not blank, if there is one.
    pub fn advance_to_text(&mut self) -> Result<bool> {
        while self.advance()? {
            if !self.line.trim().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An error in the last line read.
    pub fn fault(&self, reason: impl std::fmt::Display) -> Error {
        fault(format!("line {}: {reason}", self.number))
    }

    /// Parses a word of the last line read, which should be `what`.
    pub fn parse<T: FromStr>(&self, word: Option<&str>, what: &str) -> Result<T> {
        let word = word.ok_or_else(|| self.fault(format!("{what} is missing")))?;
        let wrong = |_| self.fault(format!("{} is not {what}", quoted(word)));
        word.parse().map_err(wrong)
    }
}

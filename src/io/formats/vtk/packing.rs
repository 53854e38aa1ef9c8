//! Binary data in VTK's XML files: sizes and then bytes, perhaps in compressed blocks, perhaps in base64.

use std::io::{BufRead, Cursor, ErrorKind, Read, Result, Seek};

use base64::Engine;

use crate::io::formats::fault;
use crate::io::formats::input::{Input, MAX_EXPANSION, Source, discard, read_bytes};
use crate::io::formats::scalar::{Order, Scalar};

#[derive(Clone, Copy)]
pub enum Codec {
    Zlib,
    Lz4,
    Lzma,
}

#[derive(Clone, Copy)]
pub struct Packing {
    pub order: Order,
    /// The type of the sizes.
    pub size: Scalar,
    pub codec: Option<Codec>,
    pub spelling: Spelling,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    Raw,
    Base64,
    /// Without white space, so that a byte's place can be worked out.
    DenseBase64,
}

/// A block's bytes in the file, and once they are decompressed.
struct Sizes {
    stored: u64,
    plain: u64,
}

/// Bytes that can be passed over, by seeking if their spelling allows it.
enum Stream {
    Raw(Input),
    Base64(Pieces<Base64>),
}

impl Packing {
    /// How many bytes the data at `offset` has, once unpacked.
    pub fn plain_len(self, source: &Source, offset: u64) -> Result<u64> {
        Ok(self.start(source, offset)?.1.iter().map(|block| block.plain).sum())
    }

    pub fn check(self, source: &Source, offset: u64, count: usize, size: usize) -> Result<()> {
        let held = self.plain_len(source, offset)? / size as u64;
        if held != count as u64 {
            refuse!("the header promises {count} values, but the array holds {held}");
        }
        Ok(())
    }

    /// Where a long array in base64 ends, if that is just where its sizes say, as without white space.
    pub fn dense_end(self, source: &Source, offset: u64) -> Option<u64> {
        let blocks = self.start(source, offset).ok()?.1;
        let sizes = if self.codec.is_some() { 3 + blocks.len() } else { 1 };
        let (head, body) =
            ((sizes * self.size.size()) as u64, blocks.iter().map(|block| block.stored).sum());
        let spelled = |bytes: u64| bytes.div_ceil(3) * 4;
        let ends_there = |end: &u64| {
            let around = source.briefly_at(end - 1).and_then(|mut input| read_bytes(&mut input));
            let is_digit = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte);
            around.is_ok_and(|[last, next]| is_digit(last) && !is_digit(next))
        };
        // Writers that break lines do so within the first few hundred characters.
        let start: [u8; 4096] = read_bytes(&mut source.briefly_at(offset).ok()?).ok()?;
        if body < 1 << 16 || start.iter().any(u8::is_ascii_whitespace) {
            return None;
        }
        let lengths = [spelled(head) + spelled(body), spelled(head + body)];
        lengths.into_iter().map(|length| offset + length).find(ends_there)
    }

    /// The unpacked bytes, after the first `skipped`.
    pub fn unpack(
        self,
        source: &Source,
        offset: u64,
        mut skipped: u64,
    ) -> Result<Box<dyn BufRead>> {
        let (mut stream, blocks) = self.start(source, offset)?;
        let Some(codec) = self.codec else {
            stream.skip(skipped)?;
            return Ok(stream.into_reader());
        };
        let mut blocks = blocks.into_iter().peekable();
        let mut passed = 0;
        while let Some(block) = blocks.next_if(|block| block.plain <= skipped) {
            passed += block.stored;
            skipped -= block.plain;
        }
        stream.skip(passed)?;
        let mut input = stream.into_reader();
        let mut plain = Pieces::new(blocks.map(move |sizes| decompress(codec, &mut input, &sizes)));
        discard(&mut plain, skipped)?;
        Ok(Box::new(plain))
    }

    /// Reads the sizes, and checks them against the file's length.
    fn start(self, source: &Source, offset: u64) -> Result<(Stream, Vec<Sizes>)> {
        source.end_of(offset, 1, self.size.size(), "more array")?;
        let input = source.briefly_at(offset)?;
        let mut stream = match self.spelling {
            Spelling::Raw => Stream::Raw(input),
            spelling => Stream::Base64(Pieces::new(Base64 { input, spelling })),
        };
        let mut size = || {
            let mut bytes = [0; 8];
            stream.reader().read_exact(&mut bytes[..self.size.size()])?;
            self.size.decode(&bytes, self.order).int::<u64>()
        };
        let (mut blocks, mut end) = (Vec::new(), offset);
        let mut add = |stored: u64, plain: u64| {
            end = source.end_of(end, stored as usize, 1, "bytes in an array")?;
            if plain > stored * MAX_EXPANSION {
                refuse!("the header promises {plain} bytes from a compressed block of {stored}");
            }
            blocks.push(Sizes { stored, plain });
            Ok(())
        };
        if self.codec.is_some() {
            let (count, usual, last) = (size()?, size()?, size()?);
            for block in 1..=count {
                add(size()?, if block == count && last > 0 { last } else { usual })?;
            }
        } else {
            let bytes = size()?;
            add(bytes, bytes)?;
        }
        Ok((stream, blocks))
    }
}

fn decompress(codec: Codec, input: &mut impl Read, sizes: &Sizes) -> Result<Vec<u8>> {
    let mut stored = vec![0; sizes.stored as usize];
    input.read_exact(&mut stored)?;
    let mut plain = Vec::new();
    // Asking for one byte more makes the decoder reach its checksum.
    let mut drain = |decoder: &mut dyn Read| decoder.take(sizes.plain + 1).read_to_end(&mut plain);
    let decoded = match codec {
        Codec::Zlib => drain(&mut flate2::bufread::ZlibDecoder::new(&stored[..])),
        Codec::Lzma => {
            drain(&mut lzma_rust2::XzReader::new_mem_limit(&stored[..], false, 128 << 10))
        }
        Codec::Lz4 => {
            plain.resize(sizes.plain.min(255 * sizes.stored) as usize, 0);
            lz4_flex::block::decompress_into(&stored, &mut plain).map_err(fault)
        }
    };
    match decoded {
        Ok(size) if size as u64 == sizes.plain => Ok(plain),
        Ok(_) => refuse!("a compressed block does not have the size that its header promises"),
        Err(error) => refuse!("a compressed block is damaged: {error}"),
    }
}

impl Stream {
    fn reader(&mut self) -> &mut dyn Read {
        match self {
            Self::Raw(input) => input,
            Self::Base64(input) => input,
        }
    }

    fn into_reader(self) -> Box<dyn BufRead> {
        match self {
            Self::Raw(input) => Box::new(input),
            Self::Base64(input) => Box::new(input),
        }
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        match self {
            Self::Raw(input) => Seek::seek_relative(input, bytes as i64),
            Self::Base64(input) if input.rest.spelling == Spelling::DenseBase64 => {
                // The piece in hand reaches at least to the end of the sizes, and so past their padding.
                let held = bytes.min(input.piece.fill_buf()?.len() as u64);
                input.piece.consume(held as usize);
                input.rest.input.seek_relative(((bytes - held) / 3 * 4) as i64)?;
                discard(input, (bytes - held) % 3)
            }
            Self::Base64(input) => discard(input, bytes),
        }
    }
}

/// Decodes base64 up to the next tag, a piece at a time. Sizes and data may each end in padding.
struct Base64 {
    input: Input,
    spelling: Spelling,
}

impl Base64 {
    fn piece(&mut self) -> Result<Vec<u8>> {
        let mut text = Vec::with_capacity(4096);
        // Whole groups of four digits, of which only the last may be padded.
        while text.len() < 4096 && !(text.ends_with(b"=") && text.len() % 4 == 0) {
            let bytes = self.input.fill_buf()?;
            let wanted = if text.ends_with(b"=") { 1 } else { 4096 - text.len() };
            let bytes = &bytes[..wanted.min(bytes.len())];
            let is_odd = |byte: &u8| matches!(byte, b'<' | b'=' | ..=b' ');
            let digits = bytes.iter().position(is_odd).unwrap_or(bytes.len());
            text.extend(&bytes[..digits]);
            let (odd, is_over) = (bytes.get(digits).copied(), bytes.is_empty());
            self.input.consume(digits);
            match odd {
                Some(b'<') => break,
                Some(byte) => {
                    text.extend((!byte.is_ascii_whitespace()).then_some(byte));
                    self.input.consume(1);
                }
                None if is_over => break,
                None => {}
            }
        }
        if text.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let decoded = base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT.decode(text);
        decoded.map_err(|_| fault("an array is not valid base64"))
    }
}

impl Iterator for Base64 {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.piece())
    }
}

/// Pieces of bytes, read as one stream.
struct Pieces<I> {
    rest: I,
    piece: Cursor<Vec<u8>>,
}

impl<I> Pieces<I> {
    fn new(rest: I) -> Self {
        let piece = Cursor::default();
        Self { rest, piece }
    }
}

impl<I: Iterator<Item = Result<Vec<u8>>>> BufRead for Pieces<I> {
    fn fill_buf(&mut self) -> Result<&[u8]> {
        while self.piece.fill_buf()?.is_empty() {
            let Some(piece) = self.rest.next() else { break };
            self.piece = Cursor::new(piece?);
        }
        self.piece.fill_buf()
    }

    fn consume(&mut self, bytes: usize) {
        self.piece.consume(bytes);
    }
}

impl<I: Iterator<Item = Result<Vec<u8>>>> Read for Pieces<I> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        self.fill_buf()?;
        self.piece.read(out)
    }
}

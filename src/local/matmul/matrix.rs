//! Matrices in memory, and the copies of their blocks that an [`Engine`] reads.
//!
//! Both operands are seen with the terms along their rows, so the right one is transposed.

use smallvec::SmallVec;

use super::ahead::Region;
use super::engine::{Engine, Side};
use crate::local::floats::Floats;
use crate::local::memory::{LINE, Scratch};
use crate::local::real::{Real, vectorized};

/// A matrix somewhere in a tensor's storage.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    pub(super) storage: Floats<'a, T>,
    /// From one row to the next, and from one column.
    pub(super) strides: [usize; 2],
}

impl<'a, T: Real> Matrix<'a, T> {
    pub fn new(storage: Floats<'a, T>, strides: [usize; 2]) -> Self {
        Self { storage, strides }
    }

    /// The matrix whose rows start `stride` apart.
    pub fn rows(storage: &'a [T], stride: usize) -> Self {
        Self::new(Floats::Wide(storage), [stride, 1])
    }

    pub fn t(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    pub fn from(self, row: usize, column: usize) -> Self {
        Self {
            storage: self.storage.from(row * self.strides[0] + column * self.strides[1]),
            ..self
        }
    }

    /// The memory of its first rows and columns.
    pub(super) fn region(self, [rows, columns]: [usize; 2]) -> Region {
        match self.strides {
            [pitch, 1] => Region::new(self.storage.address(), [rows, columns], pitch),
            [1, pitch] => Region::new(self.storage.address(), [columns, rows], pitch),
            _ => Region::default(),
        }
    }

    /// The factors of its first rows and terms, and their strides. Narrow floats are copied.
    fn factors<'b>(
        self,
        engine: Engine<T>,
        [rows, terms]: [usize; 2],
        copy: &'b mut Scratch<T>,
    ) -> (&'b [T], [usize; 2])
    where
        'a: 'b,
    {
        let (storage, [down, across], len) = (self.storage, self.strides, engine.factors(terms));
        if let Floats::Wide(all) = storage {
            return (all, self.strides);
        }
        if down == 1 && across != 1 {
            let pitch = pitch::<T>(rows);
            let (copy, other) = copy.take((len + 1) * pitch).split_at_mut(len * pitch);
            for (at, line) in copy.chunks_mut(pitch).enumerate() {
                let term = if engine.pairs { 2 * at } else { at };
                storage.read(term * across, 1, &mut line[..rows]);
                if engine.pairs && term + 1 < terms {
                    storage.read((term + 1) * across, 1, &mut other[..rows]);
                    pair(&mut line[..rows], other);
                }
            }
            return (copy, [1, pitch]);
        }
        let pitch = pitch::<T>(len);
        let (copy, other) = copy.take((rows + 1) * pitch).split_at_mut(rows * pitch);
        for (row, line) in copy.chunks_mut(pitch).enumerate() {
            match storage.from(row * down) {
                row if !engine.pairs => row.read(0, across, &mut line[..len]),
                Floats::BF16(row) if across == 1 && terms % 2 == 0 => {
                    let pairs = bytemuck::cast_slice_mut::<T, u32>(line).iter_mut();
                    let pairs = pairs.zip(bytemuck::cast_slice::<_, [u8; 4]>(&row[..terms]));
                    vectorized!(pairs.for_each(|(to, &from)| {
                        *to = u32::from_le_bytes(from).rotate_left(16);
                    }));
                }
                row => {
                    row.read(0, 2 * across, &mut line[..len]);
                    if terms > 1 {
                        row.read(across, 2 * across, &mut other[..terms / 2]);
                        pair(line, &other[..terms / 2]);
                    }
                }
            }
        }
        (copy, [pitch, 1])
    }
}

/// At least `len`, and an odd number of cache lines, so that rows do not share a set of the cache.
pub(crate) fn pitch<T>(len: usize) -> usize {
    let each = LINE / size_of::<T>();
    (len.div_ceil(each) | 1) * each
}

/// Joins widened bf16 in twos. Without a second, a widened bf16 is a pair as it is.
pub(crate) fn pair<T: Real>(firsts: &mut [T], seconds: &[T]) {
    let firsts = bytemuck::cast_slice_mut::<T, u32>(firsts).iter_mut();
    let pairs = firsts.zip(bytemuck::cast_slice::<T, u32>(seconds));
    vectorized!(pairs.for_each(|(first, second)| *first |= second >> 16));
}

/// Holds one side of a product.
pub(crate) struct Packer<T> {
    copy: Scratch<T>,
    starts: SmallVec<[usize; 16]>,
    step: usize,
}

/// The rows that are copied together.
const BUNDLE: usize = 8;

impl<T: Real> Packer<T> {
    pub fn new() -> Self {
        Self { copy: Scratch::new(), starts: SmallVec::new(), step: 0 }
    }

    /// Takes the first rows and terms of a matrix, as the left side.
    pub(super) fn take_rows(
        &mut self,
        engine: Engine<T>,
        matrix: Matrix<T>,
        [rows, terms]: [usize; 2],
        columns: usize,
    ) {
        let (mut other, [down, across]) = (Scratch::new(), matrix.strides);
        self.starts.clear();
        // Terms that are far apart evict each other, which matters if many strips read them.
        let bytes = across * size_of::<T>();
        let is_bearable = bytes < 2048 && !bytes.is_multiple_of(1024) && columns <= 128;
        if across <= BUNDLE || (down == 1 && is_bearable) {
            let (_, [down, across]) = matrix.factors(engine, [rows, terms], &mut self.copy);
            self.starts.extend((0..rows).map(|row| row * down));
            self.step = across;
        } else {
            let factors = matrix.factors(engine, [rows, terms], &mut other);
            let pitch = pack(factors, [rows, engine.factors(terms)], BUNDLE, &mut self.copy);
            self.starts.extend((0..rows).map(|row| row / BUNDLE * pitch + row % BUNDLE));
            self.step = BUNDLE;
        }
    }

    /// What it took last. That is `matrix` itself, if it needed no copy.
    pub(super) fn rows<'a>(&'a self, matrix: Matrix<'a, T>) -> Side<'a, T> {
        let factors = match (matrix.storage, self.copy.all()) {
            (Floats::Wide(factors), _) if self.step == matrix.strides[1] => factors,
            (_, copy) => copy,
        };
        Side { factors, starts: &self.starts, step: self.step }
    }

    /// The first rows and terms of a matrix as the right side, where each gives a column.
    pub fn strips(
        &mut self,
        engine: Engine<T>,
        matrix: Matrix<T>,
        [rows, terms]: [usize; 2],
    ) -> Side<'_, T> {
        let (mut other, step) = (Scratch::new(), engine.strip);
        let factors = matrix.factors(engine, [rows, terms], &mut other);
        let pitch = pack(factors, [rows, engine.factors(terms)], step, &mut self.copy);
        self.starts = (0..rows.div_ceil(step)).map(|strip| strip * pitch).collect();
        Side { factors: self.copy.all(), starts: &self.starts, step }
    }
}

/// Copies strips of `width` rows, each as `[len, width]` and filled up with zeros. Gives the
/// distance between strips.
fn pack<T: Real>(
    (from, [down, across]): (&[T], [usize; 2]),
    [rows, len]: [usize; 2],
    width: usize,
    room: &mut Scratch<T>,
) -> usize {
    let pitch = pitch::<T>(len * width);
    let packed = room.take(rows.div_ceil(width) * pitch);
    let place = |row: usize| row / width * pitch + row % width;
    if rows % width > 0 {
        packed[rows / width * pitch..].fill(T::of(0.));
    }
    let whole = if down == 1 || across == 1 { rows / BUNDLE * BUNDLE } else { 0 };
    if down == 1 {
        vectorized!(copy_bundles((from, across), [whole, len], (packed, width, pitch)));
    } else {
        for row in (0..whole).step_by(4) {
            let lines = std::array::from_fn(|at| &from[(row + at) * down..][..len]);
            transpose(lines, &mut packed[place(row)..], width);
        }
    }
    for row in whole..rows {
        let (to, from) = (&mut packed[place(row)..], &from[row * down..]);
        (0..len).for_each(|term| to[term * width] = from[term * across]);
    }
    pitch
}

/// The part of [`pack`] for whole bundles of rows that are neighbors in memory.
#[inline(always)]
fn copy_bundles<T: Copy>(
    (from, across): (&[T], usize),
    [rows, len]: [usize; 2],
    (to, width, pitch): (&mut [T], usize, usize),
) {
    assert!((len - 1) * across + rows <= from.len() && rows.div_ceil(width) * pitch <= to.len());
    assert!(len * width <= pitch && rows % BUNDLE == 0 && width % BUNDLE == 0);
    // Some terms at a time, so that each line of the cache is read and written at one go.
    for first in (0..len).step_by(BUNDLE) {
        for (strip, start) in (0..rows).step_by(width).enumerate() {
            for row in (0..width.min(rows - start)).step_by(BUNDLE) {
                for term in first..len.min(first + BUNDLE) {
                    // SAFETY: the assertions cover every bundle.
                    unsafe {
                        let to = to.as_mut_ptr().add(strip * pitch + term * width + row);
                        to.copy_from_nonoverlapping(
                            from.as_ptr().add(term * across + start + row),
                            BUNDLE,
                        );
                    }
                }
            }
        }
    }
}

/// Writes four lines side by side, at the start of rows of `width`.
fn transpose<T: Real>(lines: [&[T]; 4], to: &mut [T], width: usize) {
    let [a, b, c, d] = lines.map(|line| line.as_chunks::<4>().0);
    for (index, (((a, b), c), d)) in a.iter().zip(b).zip(c).zip(d).enumerate() {
        let to = &mut to[4 * index * width..][..3 * width + 4];
        for (at, row) in transposed([*a, *b, *c, *d]).iter().enumerate() {
            to[at * width..][..4].copy_from_slice(row);
        }
    }
    for term in 4 * a.len()..lines[0].len() {
        to[term * width..][..4].copy_from_slice(&lines.map(|line| line[term]));
    }
}

#[inline(always)]
fn transposed<T: Real>(square: [[T; 4]; 4]) -> [[T; 4]; 4] {
    // The compiler would move the numbers one by one.
    #[cfg(target_arch = "x86_64")]
    if let Ok([mut a, mut b, mut c, mut d]) = bytemuck::try_cast::<_, [_; 4]>(square) {
        // SAFETY: every x86-64 has SSE.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        return bytemuck::cast([a, b, c, d]);
    }
    std::array::from_fn(|column| square.map(|row| row[column]))
}

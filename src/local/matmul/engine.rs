//! The innermost loop of products and convolutions: a tile of sums that stays in registers.
//!
//! A tile has up to six rows and a *strip* of columns. For each term, it spreads one factor of each
//! row over a vector, and multiplies it by the strip's factors, which are neighbors in memory. Where
//! rows, strips and terms lie is up to the caller, so a convolution reads its input where it is.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::LazyLock;

use candle_core::DType;

use super::ahead::Ahead;
use super::lanes::{self, Lanes, Native, Portable};
use crate::local::real::Real;

/// The most rows that a tile has.
pub(super) const ROWS: usize = 6;
/// The most columns that any strip has.
const WIDEST: usize = 64;

/// The tiles of one instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Engine<T> {
    lanes: usize,
    /// The columns of a strip, a multiple of 8.
    pub strip: usize,
    /// Whether each factor holds two bf16, which belong to two terms.
    pub pairs: bool,
    run: unsafe fn(&Panel<T>, usize, &mut Ahead),
}

/// One side of a product. The factor of a row or strip for a term is at the sum of its start, the
/// start of the term's run, and `step` for each earlier term of that run.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a, T> {
    pub factors: &'a [T],
    pub starts: &'a [usize],
    pub step: usize,
}

/// Some runs of `len` terms, each with its start on the left and on the right.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub runs: &'a [[usize; 2]],
    pub len: usize,
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Onto<'a, T> {
    Nothing,
    Output,
    /// The same for every row.
    Row(&'a [T]),
}

/// Where a product goes.
pub(crate) struct Output<'a, T> {
    start: *mut T,
    len: usize,
    pitch: usize,
    columns: usize,
    onto: Onto<'a, T>,
    relu: bool,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T> Output<'a, T> {
    /// Rows that start `pitch` apart.
    pub fn new(sums: &'a mut [T], pitch: usize, columns: usize, add: bool) -> Self {
        let onto = if add { Onto::Output } else { Onto::Nothing };
        // SAFETY: it is a slice.
        unsafe { Self::raw(sums, pitch, columns, onto, false) }
    }

    /// # Safety
    /// `sums` may be written for `'a`, and its rows are initialized if they are added to.
    pub(super) unsafe fn raw(
        sums: *mut [T],
        pitch: usize,
        columns: usize,
        onto: Onto<'a, T>,
        relu: bool,
    ) -> Self {
        let (start, len) = (sums.cast(), sums.len());
        Self { start, len, pitch, columns, onto, relu, borrow: PhantomData }
    }
}

/// Some rows, and the strips that they meet.
struct Panel<'a, T> {
    rows: usize,
    /// Those beyond `rows` repeat the last.
    left: [*const T; ROWS],
    right: *const T,
    strips: &'a [usize],
    steps: [usize; 2],
    terms: Terms<'a>,
    /// Each with the pitch of its rows.
    onto: Option<(*const T, usize)>,
    output: (*mut T, usize),
    relu: bool,
}

impl<T: Real> Engine<T> {
    /// The fastest for operands of a dtype.
    pub fn new(operands: DType) -> Self {
        let mut all = Self::all().iter();
        *all.find(|engine| !engine.pairs || operands == DType::BF16).expect("one is portable")
    }

    /// Those that the processor has, from the fastest.
    pub fn all() -> &'static [Self] {
        macro_rules! all {
            ($T:ty, $N:literal $(, $pairs:ty)?) => {
                LazyLock::new(|| {
                    let all = [
                        $(#[cfg(target_arch = "x86_64")] Engine::of::<$pairs>(),)?
                        #[cfg(target_arch = "x86_64")]
                        Engine::of::<Native<pulp::x86::V4, $T>>(),
                        #[cfg(target_arch = "x86_64")]
                        Engine::of::<Native<pulp::x86::V3, $T>>(),
                        #[cfg(target_arch = "aarch64")]
                        Engine::of::<Native<pulp::aarch64::Neon, $T>>(),
                        Engine::of::<Portable<$T, 4, 2, false>>(),
                        // AVX-512's shapes, for processors without it.
                        #[cfg(test)]
                        Engine::of::<Portable<$T, $N, 4, false>>(),
                        #[cfg(test)]
                        Engine::of::<Portable<$T, $N, 4, { $N == 16 }>>().filter(|it| it.pairs),
                    ];
                    all.into_iter().flatten().collect()
                })
            };
        }
        static SINGLE: LazyLock<Vec<Engine<f32>>> = all!(f32, 16, lanes::Dot);
        static DOUBLE: LazyLock<Vec<Engine<f64>>> = all!(f64, 8);
        let all: &dyn Any = if T::DTYPE == DType::F32 { &*SINGLE } else { &*DOUBLE };
        all.downcast_ref::<Vec<Self>>().expect("a real is f32 or f64")
    }

    fn of<L: Lanes<Float = T>>() -> Option<Self> {
        let lanes = size_of::<L::Vector>() / size_of::<T>();
        L::detect().map(|_| Self {
            lanes,
            strip: lanes * L::VECTORS,
            pairs: L::PAIRS,
            run: run::<L>,
        })
    }

    /// For terms that do not come in twos.
    pub fn without_pairs(self) -> Self {
        if self.pairs { Self::new(T::DTYPE) } else { self }
    }

    /// The factors that hold so many terms.
    pub fn factors(self, terms: usize) -> usize {
        if self.pairs { terms.div_ceil(2) } else { terms }
    }

    /// The products of the rows on the left and the strips on the right, which are side by side in
    /// the output. The last strip may have fewer columns there, but is whole among the factors.
    pub fn multiply(
        self,
        [left, right]: [Side<T>; 2],
        terms: Terms,
        output: Output<T>,
        ahead: &mut Ahead,
    ) {
        let Output { pitch, columns, relu, .. } = output;
        for (at, side, width) in [(0, left, 1), (1, right, self.strip)] {
            let run = terms.runs.iter().map(|run| run[at]).max().expect("there are terms");
            let last = side.starts.iter().max().expect("there are sums") + run;
            assert!(last + (terms.len - 1) * side.step + width <= side.factors.len());
        }
        assert!(terms.len > 0 && columns.div_ceil(self.strip) == right.starts.len());
        let (height, panels) = (left.starts.len(), left.starts.len().div_ceil(ROWS));
        assert!((height - 1) * pitch + columns <= output.len);
        ahead.spread(panels * right.starts.len() * terms.runs.len());
        let (whole, rest) = (columns / self.strip, columns % self.strip);
        // Panels are equally high, as a low one has too few sums to hide the latency.
        let (low, higher) = (height / panels, height % panels);
        for panel in 0..panels {
            let (first, rows) =
                (panel * low + panel.min(higher), low + usize::from(panel < higher));
            let row = |row: usize| left.factors[left.starts[first + row.min(rows - 1)]..].as_ptr();
            let sums = output.start.wrapping_add(first * pitch);
            let onto = match output.onto {
                Onto::Nothing => None,
                Onto::Output => Some((sums.cast_const(), pitch)),
                Onto::Row(row) => Some((row[..columns].as_ptr(), 0)),
            };
            let mut panel = Panel {
                rows,
                left: std::array::from_fn(row),
                right: right.factors.as_ptr(),
                strips: &right.starts[..whole],
                steps: [left.step, right.step],
                terms,
                onto,
                output: (sums, pitch),
                relu,
            };
            // SAFETY: the assertions cover every factor and sum.
            unsafe {
                if whole > 0 {
                    (self.run)(&panel, self.strip / self.lanes, ahead);
                }
                if rest > 0 {
                    panel.strips = &right.starts[whole..];
                    panel.onto = onto.map(|(onto, pitch)| (onto.add(columns - rest), pitch));
                    panel.output.0 = sums.add(columns - rest);
                    self.run_part(panel, rest, ahead);
                }
            }
        }
    }

    /// Runs a panel with one strip, of which the output has only some columns.
    ///
    /// # Safety
    /// As for [`tiles`], in those columns.
    unsafe fn run_part(self, mut panel: Panel<T>, columns: usize, ahead: &mut Ahead) {
        let vectors = columns.div_ceil(self.lanes);
        // SAFETY: the caller's, and `whole` has room for any tile.
        unsafe {
            if columns.is_multiple_of(self.lanes) {
                return (self.run)(&panel, vectors, ahead);
            }
            let mut whole = [T::of(0.); ROWS * WIDEST];
            let (whole, width, (output, pitch)) = (whole.as_mut_ptr(), WIDEST, panel.output);
            if let Some((onto, pitch)) = panel.onto {
                for row in 0..panel.rows {
                    whole.add(row * width).copy_from_nonoverlapping(onto.add(row * pitch), columns);
                }
                panel.onto = Some((whole, width));
            }
            panel.output = (whole, width);
            (self.run)(&panel, vectors, ahead);
            for row in 0..panel.rows {
                output.add(row * pitch).copy_from_nonoverlapping(whole.add(row * width), columns);
            }
        }
    }
}

/// # Safety
/// As for [`tiles`].
unsafe fn run<L: Lanes>(panel: &Panel<L::Float>, vectors: usize, ahead: &mut Ahead) {
    let lanes = L::detect().expect("an engine is made only for what the processor has");
    macro_rules! shapes {
        ($($vectors:literal)+) => {
            match (panel.rows, vectors) {
                $((..=2, $vectors) if const { $vectors <= L::VECTORS } => tiles::<L, 2, $vectors>,
                (..=4, $vectors) if const { $vectors <= L::VECTORS } => tiles::<L, 4, $vectors>,
                (5, $vectors) if const { $vectors <= L::VECTORS } => tiles::<L, 5, $vectors>,
                (_, $vectors) if const { $vectors <= L::VECTORS } => tiles::<L, ROWS, $vectors>,)+
                _ => unreachable!("a strip has no more vectors"),
            }
        };
    }
    // SAFETY: the caller's.
    unsafe { shapes!(1 2 3 4)(lanes, panel, ahead) }
}

/// # Safety
/// The panel's factors can be read and its sums written, with `V` vectors for each strip.
unsafe fn tiles<L: Lanes, const R: usize, const V: usize>(
    lanes: L,
    panel: &Panel<L::Float>,
    ahead: &mut Ahead,
) {
    let width = V * size_of::<L::Vector>() / size_of::<L::Float>();
    lanes.enter(
        #[inline(always)]
        || {
            for (index, &strip) in panel.strips.iter().enumerate() {
                // SAFETY: the caller's.
                unsafe {
                    store(lanes, panel, index * width, sum::<L, R, V>(lanes, panel, strip, ahead))
                }
            }
        },
    );
}

/// # Safety
/// As for [`tiles`].
#[inline(always)]
unsafe fn sum<L: Lanes, const R: usize, const V: usize>(
    lanes: L,
    panel: &Panel<L::Float>,
    strip: usize,
    ahead: &mut Ahead,
) -> [[L::Vector; V]; R] {
    let mut sums = [[lanes.splat(Real::of(0.)); V]; R];
    let (left, [left_step, right_step]) = (panel.left, panel.steps);
    for &[mut at, start] in panel.terms.runs {
        let mut right = panel.right.wrapping_add(strip + start);
        ahead.step();
        for _ in 0..panel.terms.len {
            // SAFETY: as for `tiles`.
            let factors = unsafe { right.cast::<[L::Vector; V]>().read_unaligned() };
            for row in 0..R {
                // SAFETY: the same.
                let factor = lanes.splat(unsafe { *left[row].add(at) });
                for vector in 0..V {
                    sums[row][vector] = lanes.mul_add(factor, factors[vector], sums[row][vector]);
                }
            }
            (at, right) = (at + left_step, right.wrapping_add(right_step));
        }
    }
    sums
}

/// # Safety
/// As for [`tiles`].
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn store<L: Lanes, const R: usize, const V: usize>(
    lanes: L,
    panel: &Panel<L::Float>,
    column: usize,
    sums: [[L::Vector; V]; R],
) {
    let &Panel { rows, onto, output: (output, pitch), relu, .. } = panel;
    for row in 0..R {
        // Only the last row may be a repeat.
        if row + 1 < R || rows == R {
            let mut sums = sums[row];
            if let Some((onto, pitch)) = onto {
                // SAFETY: as for `tiles`.
                let onto =
                    unsafe { onto.add(row * pitch + column).cast::<[_; V]>().read_unaligned() };
                for vector in 0..V {
                    sums[vector] = lanes.add(sums[vector], onto[vector]);
                }
            }
            if relu {
                for vector in 0..V {
                    sums[vector] = lanes.relu(sums[vector]);
                }
            }
            // SAFETY: as for `tiles`.
            unsafe { output.add(row * pitch + column).cast::<[_; V]>().write_unaligned(sums) };
        }
    }
}

//! A matrix product on one thread, in blocks that stay in cache.

use smallvec::SmallVec;

use super::ahead::{Ahead, Region};
use super::engine::{Engine, Onto, Output, ROWS, Terms};
use super::matrix::{Matrix, Packer};
use super::thin;
use crate::local::memory::Sink;
use crate::local::real::Real;

/// The most factors in a row of a block. Six rows stay in the first cache.
const DEPTH: usize = 256;
/// The most bytes in a block of the right side, which stays in the second cache.
const BLOCK: usize = 128 << 10;
/// The terms between two calls for what comes next.
const RUN: usize = 32;

/// `m` by `k` times `k` by `n`, none of which is zero.
#[derive(Clone, Copy)]
pub(super) struct Product<'a, T> {
    pub engine: Engine<T>,
    pub a: Matrix<'a, T>,
    pub b: Matrix<'a, T>,
    pub sizes: [usize; 3],
}

/// Sets the rows of `output`, which are `n` wide, to the product over `k` terms, or if `add` adds
/// it to them. On one thread.
pub(crate) fn multiply_onto<T: Real>(
    a: Matrix<T>,
    b: Matrix<T>,
    k: usize,
    n: usize,
    output: &mut [T],
    add: bool,
) {
    let product = Product { engine: Engine::new(T::DTYPE), a, b, sizes: [output.len() / n, k, n] };
    // SAFETY: `output` is a slice.
    unsafe { product.run(output, if add { Onto::Output } else { Onto::Nothing }, false, false) }
}

impl<T: Real> Product<'_, T> {
    pub fn append(self, bias: Option<&[T]>, relu: bool, output: &mut Sink<T>) {
        let (onto, [m, _, n], zero) =
            (bias.map_or(Onto::Nothing, Onto::Row), self.sizes, T::of(0.));
        if let Some(sums) = thin::append([self.a, self.b], self.sizes, output) {
            sums.iter_mut().zip(bias.unwrap_or(&[]).iter().cycle()).for_each(|(sum, &b)| *sum += b);
            sums.iter_mut().filter(|sum| relu && **sum < zero).for_each(|sum| *sum = zero);
            return;
        }
        // SAFETY: the product writes all `m` by `n` elements before it reads any.
        unsafe { output.put(m * n, |next| self.run(&raw mut *next as *mut [T], onto, relu, true)) };
    }

    /// If the operands are far, and not in cache, they are fetched ahead.
    ///
    /// # Safety
    /// `output` may be written, and is initialized if it is added to.
    unsafe fn run(self, output: *mut [T], onto: Onto<T>, relu: bool, is_far: bool) {
        let (Self { engine, sizes: [m, k, n], .. }, blocks) = (self, Blocks::new(self));
        let [height, depth, width] = blocks.most;
        assert!(m * n <= output.len());
        // The blocks on the left are kept while those on the right pass.
        let kept = if n > width { m.div_ceil(height) } else { 1 };
        let mut lefts = SmallVec::<[_; 1]>::from_iter((0..kept).map(|_| Packer::new()));
        let (mut rights, mut ahead) = (Packer::new(), Ahead::default());
        let columns = |term| (0..n).step_by(width).map(move |column| (term, column));
        for (term, column) in (0..k).step_by(depth).flat_map(columns) {
            let ([_, terms, columns], [_, right]) = blocks.at([0, term, column]);
            let strips = rights.strips(engine, right, [columns, terms]);
            let onto = match onto {
                _ if term > 0 => Onto::Output,
                Onto::Row(row) => Onto::Row(&row[column..]),
                onto => onto,
            };
            for (row, index) in (0..m).step_by(height).zip((0..kept).cycle()) {
                let ([rows, ..], [left, _]) = blocks.at([row, term, column]);
                if column == 0 {
                    lefts[index].take_rows(engine, left, [rows, terms], n);
                }
                if is_far {
                    ahead.expect(blocks.after([row, term, column], output.cast()));
                }
                let (sides, all) = ([lefts[index].rows(left), strips], engine.factors(terms));
                let len = if is_far && all.is_multiple_of(RUN) { RUN } else { all };
                let runs: [_; DEPTH / RUN] =
                    std::array::from_fn(|run| sides.map(|side| run * len * side.step));
                // SAFETY: the caller's. The first terms initialize what later ones add to.
                let sums = unsafe {
                    let (start, len) = (row * n + column, output.len() - row * n - column);
                    let sums =
                        std::ptr::slice_from_raw_parts_mut(output.cast::<T>().add(start), len);
                    Output::raw(sums, n, columns, onto, relu && term + terms == k)
                };
                engine.multiply(sides, Terms { runs: &runs[..all / len], len }, sums, &mut ahead);
            }
        }
    }
}

/// Cuts a product by rows, terms and columns. Rows go fastest, and terms slowest.
struct Blocks<'a, T> {
    product: Product<'a, T>,
    most: [usize; 3],
}

impl<'a, T: Real> Blocks<'a, T> {
    fn new(product: Product<'a, T>) -> Self {
        let Product { engine, a, sizes: [m, k, n], .. } = product;
        let even =
            |len: usize, most: usize, unit| len.div_ceil(len.div_ceil(most)).next_multiple_of(unit);
        let depth = even(k, if engine.pairs { 2 * DEPTH } else { DEPTH }, 2 * RUN);
        let widest = BLOCK / size_of::<T>() / engine.factors(depth.min(k));
        // A transposed block has lines as long as it is high.
        let highest = if a.strides[1] == 1 { 8 * ROWS } else { 24 * ROWS };
        Self { product, most: [even(m, highest, ROWS), depth, even(n, widest, engine.strip)] }
    }

    /// The sizes of the block that starts somewhere, and its two sides.
    fn at(&self, start: [usize; 3]) -> ([usize; 3], [Matrix<'a, T>; 2]) {
        let (Product { a, b, sizes, .. }, [row, term, column]) = (self.product, start);
        let sizes = std::array::from_fn(|dim| self.most[dim].min(sizes[dim] - start[dim]));
        (sizes, [a.from(row, term), b.t().from(column, term)])
    }

    /// What the block after this one needs, and is not in cache.
    fn after(&self, mut start: [usize; 3], output: *mut T) -> impl Iterator<Item = Region> {
        let sizes = self.product.sizes;
        let moves = [0, 2, 1].into_iter().any(|dim| {
            let next = start[dim] + self.most[dim];
            start[dim] = if next < sizes[dim] { next } else { 0 };
            next < sizes[dim]
        });
        let ([row, term, column], ([rows, terms, columns], [left, right])) =
            (start, self.at(start));
        let sums =
            (output.wrapping_add(row * sizes[2] + column).cast_const().cast(), size_of::<T>());
        let is_tall = sizes[0] > 8 * self.most[0];
        let regions = [
            (row == 0).then(|| right.region([columns, terms])),
            (column == 0 || is_tall).then(|| left.region([rows, terms])),
            (term == 0 || is_tall).then(|| Region::new(sums, [rows, columns], sizes[2])),
        ];
        regions.into_iter().flatten().filter(move |_| moves)
    }
}

//! Products that are not worth a copy of their operands: tiny ones, and those with a vector.

use super::matrix::Matrix;
use crate::local::memory::{Scratch, Sink};
use crate::local::real::{Real, fold_lanes, vectorized};

/// The terms that are added one after another.
const DEPTH: usize = 256;

/// The multiply-adds that take as long, one by one, as it takes to set tiles up.
const TINY: usize = 200;

/// Appends the product of `m` by `k` and `k` by `n`, and lends it, if it is one of these.
pub(super) fn append<'a, T: Real>(
    [a, b]: [Matrix<T>; 2],
    [m, k, n]: [usize; 3],
    output: &mut Sink<'a, T>,
) -> Option<&'a mut [T]> {
    let (matrix, vector) = if n == 1 { (a, b.t()) } else { (b.t(), a) };
    let is_long = |dim: usize| matrix.strides[dim] == 1 && [m * n, k][dim] >= 64;
    if m.min(n) == 1 && (is_long(0) || is_long(1)) {
        let sums = output.repeat(m * n, T::of(0.));
        add_products(matrix, vector, k, sums);
        return Some(sums);
    }
    let sums = (m * k * n <= TINY).then(|| output.repeat(m * n, T::of(0.)))?;
    let at = |x: Matrix<T>, row, column| x.storage.get(row * x.strides[0] + column * x.strides[1]);
    for (row, sums) in sums.chunks_mut(n).enumerate() {
        for (column, sum) in sums.iter_mut().enumerate() {
            *sum = (0..k).fold(*sum, |sum, term| sum + at(a, row, term) * at(b, term, column));
        }
    }
    Some(sums)
}

/// Adds to each sum the product of a row of `matrix` and the first row of `vector`.
fn add_products<T: Real>(matrix: Matrix<T>, vector: Matrix<T>, terms: usize, sums: &mut [T]) {
    let (Matrix { storage, strides: [down, across] }, zero) = (matrix, T::of(0.));
    let (mut room, mut copy) = (Scratch::new(), Scratch::new());
    let (factors, part) = room.take(terms + sums.len()).split_at_mut(terms);
    vector.storage.read(0, vector.strides[1], factors);
    if across == 1 && (down != 1 || terms >= sums.len()) {
        for (row, sum) in sums.iter_mut().enumerate() {
            let row = storage.run(row * down, terms, &mut copy);
            for (row, factors) in row.chunks(16 * DEPTH).zip(factors.chunks(16 * DEPTH)) {
                *sum += vectorized!(fold_lanes(row, factors, zero, T::times, T::plus));
            }
        }
        return;
    }
    for (first, factors) in (0..).step_by(DEPTH).zip(factors.chunks(DEPTH)) {
        part.fill(zero);
        for (term, &factor) in (first..).zip(factors) {
            let column = storage.run(term * across, part.len(), &mut copy);
            vectorized!(part.iter_mut().zip(column).for_each(|(sum, &x)| *sum += x * factor));
        }
        sums.iter_mut().zip(&*part).for_each(|(sum, &part)| *sum += part);
    }
}

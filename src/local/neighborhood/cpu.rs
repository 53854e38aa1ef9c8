//! Neighborhood attention on the CPU, one row after another.

use candle_core::{Device, Tensor};

use super::geometry::Geometry;
use crate::error::Result;
use crate::local::host::{View, view};
use crate::local::memory::{GRAIN, filled};
use crate::local::real::{Real, vectorized};
use crate::local::rowwise::{sum, width};

/// The rows of a contiguous tensor.
#[derive(Clone, Copy)]
struct Matrix<'a, T> {
    values: &'a [T],
    width: usize,
}

impl<'a, T: Real> Matrix<'a, T> {
    #[inline(always)]
    fn row(self, row: usize) -> &'a [T] {
        &self.values[row * self.width..][..self.width]
    }

    #[inline(always)]
    fn dot(self, row: usize, other: &[T]) -> T {
        sum(self.row(row), other, |a, b| a * b)
    }

    /// Adds a multiple of a row to `total`.
    #[inline(always)]
    fn add(self, row: usize, factor: T, total: &mut [T]) {
        for (total, &x) in total.iter_mut().zip(self.row(row)) {
            *total += factor * x;
        }
    }
}

/// The queries, the keys and the values.
pub(super) struct Host<'a, T> {
    geometry: &'a Geometry,
    views: [View<'a, T>; 3],
    widths: [usize; 3],
    scale: T,
}

/// What a task reuses from row to row: the row's partners, and two numbers for each.
struct Scratch<T> {
    partners: Vec<usize>,
    weights: Vec<T>,
    slopes: Vec<T>,
}

impl<'a, T: Real> Host<'a, T> {
    pub fn new(geometry: &'a Geometry, inputs: &'a [Tensor; 3], scale: f64) -> Result<Self> {
        let views = [view(&inputs[0])?, view(&inputs[1])?, view(&inputs[2])?];
        Ok(Self { geometry, views, widths: inputs.each_ref().map(width), scale: T::of(scale) })
    }

    pub fn forward(&self) -> Result<Tensor> {
        let ([q, k, v], scale) = (self.matrices(), self.scale);
        by_rows(self.geometry, q, true, v.width, &|query, scratch, y| {
            vectorized!({
                softmax(q.row(query), k, scale, scratch);
                for (&key, &weight) in scratch.partners.iter().zip(&scratch.weights) {
                    v.add(key, weight, y);
                }
            })
        })
    }

    /// Each query's gradient, and then its three statistics.
    pub fn to_queries(&self, gradient: &[T]) -> Result<Tensor> {
        let ([q, k, v], scale) = (self.matrices(), self.scale);
        let g = Matrix { values: gradient, width: v.width };
        by_rows(self.geometry, q, true, q.width + 3, &|query, scratch, output| {
            vectorized!({
                let [top, share] = softmax(q.row(query), k, scale, scratch);
                let Scratch { partners, weights, slopes } = scratch;
                slopes.resize(partners.len(), T::zero());
                for (slope, &key) in slopes.iter_mut().zip(&*partners) {
                    *slope = v.dot(key, g.row(query));
                }
                let mean = sum(weights, slopes, |weight, slope| weight * slope);
                let (total, statistics) = output.split_at_mut(q.width);
                for ((&key, &weight), &slope) in partners.iter().zip(&*weights).zip(&*slopes) {
                    k.add(key, weight * (slope - mean) * scale, total);
                }
                statistics.copy_from_slice(&[top, share, mean]);
            })
        })
    }

    /// Each key's gradient, and then that of its value.
    pub fn to_keys(&self, gradient: &[T], statistics: &[T]) -> Result<Tensor> {
        let ([q, k, v], scale) = (self.matrices(), self.scale);
        let (g, statistics) =
            (Matrix { values: gradient, width: v.width }, statistics.as_chunks().0);
        by_rows(self.geometry, k, false, k.width + v.width, &|key, scratch, output| {
            vectorized!({
                let (of_key, of_value) = output.split_at_mut(k.width);
                for &query in &scratch.partners {
                    let [top, share, mean] = statistics[query];
                    let weight = (k.dot(key, q.row(query)) * scale - top).quick_decay() * share;
                    q.add(query, weight * (v.dot(key, g.row(query)) - mean) * scale, of_key);
                    g.add(query, weight, of_value);
                }
            })
        })
    }

    fn matrices(&self) -> [Matrix<'_, T>; 3] {
        [0, 1, 2].map(|at| Matrix { values: &self.views[at], width: self.widths[at] })
    }
}

/// Fills in the weights of a query's keys. Gives the top score, and the reciprocal of the sum.
#[inline(always)]
fn softmax<T: Real>(query: &[T], k: Matrix<T>, scale: T, scratch: &mut Scratch<T>) -> [T; 2] {
    let (Scratch { partners, weights, .. }, mut top) = (scratch, T::min_value());
    weights.resize(partners.len(), T::zero());
    for (score, &key) in weights.iter_mut().zip(&*partners) {
        *score = k.dot(key, query) * scale;
        top = top.greater(*score);
    }
    for weight in weights.iter_mut() {
        *weight = (*weight - top).quick_decay();
    }
    let share = sum(weights, weights, |weight, _| weight).recip();
    for weight in weights.iter_mut() {
        *weight *= share;
    }
    [top, share]
}

type Body<'a, T> = dyn Fn(usize, &mut Scratch<T>, &mut [T]) + Sync + 'a;

/// A matrix with `width` results for each row of `own`, which `body` adds to zeros.
fn by_rows<T: Real>(
    geometry: &Geometry,
    own: Matrix<T>,
    of_query: bool,
    width: usize,
    body: &Body<T>,
) -> Result<Tensor> {
    let rows = own.values.len() / own.width;
    let results = filled(rows * width, GRAIN.next_multiple_of(width), &|start, output| {
        let mut scratch = Scratch { partners: Vec::new(), weights: Vec::new(), slopes: Vec::new() };
        for (row, output) in (start / width..).zip(output.chunks_exact_mut(width)) {
            geometry.partners(row, of_query, &mut scratch.partners);
            body(row, &mut scratch, output);
        }
    })?;
    Ok(Tensor::from_vec(results, (rows, width), &Device::Cpu)?)
}

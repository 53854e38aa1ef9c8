//! Every engine against plain sums. The numbers are small integers, so any order gives the same.

use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::cpu::multiply_all;
use super::engine::Engine;
use super::epilogue::Epilogue;
use super::matrix::Matrix;
use super::product::multiply_onto;
use crate::local::real::Real;

/// A few of them are not finite.
pub(crate) fn integers(random: &mut StdRng, dims: &[usize], dtype: DType) -> Tensor {
    let len = dims.iter().product();
    let mut values = Vec::from_iter((0..len).map(|_| f64::from(random.random_range(-3..=3))));
    if random.random_bool(0.3) {
        values[random.random_range(0..len)] = [f64::NAN, f64::INFINITY][random.random_range(0..2)];
    }
    Tensor::from_vec(values, dims, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
}

pub(crate) fn elements(x: &Tensor) -> Vec<f64> {
    x.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// `expected` is rounded to the dtype first.
#[track_caller]
pub(crate) fn assert_exact(found: &Tensor, expected: Vec<f64>, case: &str) {
    let expected = Tensor::from_vec(expected, found.shape(), &Device::Cpu).unwrap();
    let expected = elements(&expected.to_dtype(found.dtype()).unwrap());
    for (at, (found, expected)) in elements(found).into_iter().zip(expected).enumerate() {
        let is_same = found == expected || (found.is_nan() && expected.is_nan());
        assert!(is_same, "{case}: element {at} is {found}, and not {expected}");
    }
}

/// Those that take a dtype.
pub(crate) fn engines<T: Real>(dtype: DType) -> impl Iterator<Item = Engine<T>> {
    Engine::all().iter().copied().filter(move |engine| !engine.pairs || dtype == DType::BF16)
}

/// `[2, rows, columns]`, in one of the ways that it may lie in memory.
fn operand(random: &mut StdRng, [rows, columns]: [usize; 2], dtype: DType) -> Tensor {
    let way = random.random_range(0..7);
    let mut make = |dims: &[usize]| integers(random, dims, dtype);
    match way {
        0 => Ok(make(&[2, rows, columns])),
        1 => make(&[2, columns, rows]).t(),
        2 => make(&[2, rows, columns + 3]).narrow(2, 1, columns),
        3 => make(&[columns, 2, rows]).permute([1, 2, 0]),
        4 => make(&[rows, columns, 2]).permute([2, 0, 1]),
        5 => make(&[rows, 1]).broadcast_as((2, rows, columns)),
        _ => make(&[columns]).broadcast_as((2, rows, columns)),
    }
    .unwrap()
}

fn products<T: Real>(dtype: DType) {
    let random = &mut StdRng::seed_from_u64(0);
    let large = [[151, 515, 17], [7, 257, 290], [1300, 9, 70], [5, 4500, 3], [12, 1030, 128]];
    let thin =
        [[1, 300, 70], [70, 300, 1], [1, 5, 99], [99, 5, 1], [1, 4500, 600], [1, 77, 1], [3, 5, 4]];
    let small = (0..150).map(|_| [20, 20, 140].map(|most| random.random_range(1..most)));
    for [m, k, n] in Vec::from_iter(small.chain(large.repeat(4)).chain(thin.repeat(5))) {
        let (a, b) = (operand(random, [m, k], dtype), operand(random, [k, n], dtype));
        let bias = random.random_bool(0.5).then(|| integers(random, &[n], T::DTYPE));
        let (relu, result) = (random.random(), if random.random() { dtype } else { T::DTYPE });
        let (left, right, biases) = (elements(&a), elements(&b), bias.as_ref().map(elements));
        let expected = Vec::from_iter((0..2 * m * n).map(|at| {
            let (row, column) = (at / n, at % n);
            let term = |term| left[row * k + term] * right[(row / m * k + term) * n + column];
            let sum = (0..k).map(term).sum::<f64>() + biases.as_ref().map_or(0., |all| all[column]);
            if relu && sum < 0. { 0. } else { sum }
        }));
        for (index, engine) in engines::<T>(dtype).enumerate() {
            let epilogue = Epilogue { bias: bias.as_ref(), relu, wide: true };
            let found = multiply_all(engine, [&a, &b], (vec![2, m, n], result), epilogue).unwrap();
            assert_eq!(found.dtype(), result);
            let case = format!("engine {index}, {:?} by {:?}", a.layout(), b.layout());
            assert_exact(&found, expected.clone(), &case);
        }
    }
}

#[test]
fn products_are_plain_sums() {
    [DType::F32, DType::BF16, DType::F16].into_iter().for_each(products::<f32>);
    products::<f64>(DType::F64);
}

#[test]
fn a_product_replaces_its_output_or_adds_to_it() {
    let [m, k, n] = [9, 300, 21];
    let numbers = |len: usize| Vec::from_iter((0..len).map(|at| (at * at % 7) as f32));
    let (a, b) = (numbers(m * k), numbers(n * k));
    for add in [false, true] {
        let mut output = numbers(m * n);
        multiply_onto(Matrix::rows(&a, k), Matrix::rows(&b, k).t(), k, n, &mut output, add);
        for (at, (found, old)) in output.into_iter().zip(numbers(m * n)).enumerate() {
            let sum: f32 = (0..k).map(|term| a[at / n * k + term] * b[at % n * k + term]).sum();
            assert_eq!(found, if add { sum + old } else { sum });
        }
    }
}

//! Every engine against plain sums. The numbers are small integers, so any order gives the same.

use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{apply, weight_gradient};
use crate::local::conv::geometry::{Conv, Piece, Window, volume};
use crate::local::matmul::tests::{assert_exact, elements, engines, integers};
use crate::local::stored::Stored;
use crate::sharding::Block;

struct Case {
    conv: Conv,
    batch: usize,
    /// Of the coarse grid and the fine one. The channels are those of a group.
    channels: [usize; 2],
    blocks: [Block; 2],
}

impl Case {
    fn random(random: &mut StdRng) -> Self {
        let dims = random.random_range(1..=3);
        let mut up_to = |most: usize| random.random_range(1..=most);
        let window = |_| {
            let dilation = [1, 1, 2, 7][up_to(4) - 1];
            Window { kernel: up_to(4), stride: up_to(3), dilation, padding: up_to(4) - 1 }
        };
        let windows = Vec::from_iter((0..dims).map(window));
        let blocks = [[70, 12, 5], [150, 24, 9]].map(|longest| {
            let rows = |_| (up_to(3) - 1, up_to(longest[dims - 1]));
            (0..dims).map(rows).map(|(start, len)| start..start + len).collect()
        });
        let conv = Conv { windows, groups: up_to(3) };
        Self { conv, batch: up_to(2), channels: [up_to(9), up_to(9)], blocks }
    }

    /// With several tiles, runs of channels, or runs of taps.
    fn large() -> [Self; 6] {
        let case = |kernel, stride, channels, lens: &[usize]| {
            let window = Window { kernel, stride, dilation: 1, padding: kernel / 2 };
            let blocks = [1, stride].map(|scale| lens.iter().map(|len| 0..len * scale).collect());
            let conv = Conv { windows: vec![window; lens.len()], groups: 1 };
            Self { conv, batch: 1, channels, blocks }
        };
        [
            case(3, 1, [101, 71], &[5, 6]),
            case(3, 1, [3, 2], &[9, 1101]),
            case(2, 2, [5, 4], &[40, 38]),
            case(3, 2, [2, 3], &[3, 25, 26]),
            case(301, 1, [2, 3], &[700]),
            case(1, 1, [2, 300], &[8, 10]),
        ]
    }

    fn dims(&self, grid: usize) -> Vec<usize> {
        let leading = [self.batch, self.conv.groups * self.channels[grid]];
        leading.into_iter().chain(self.blocks[grid].iter().map(|rows| rows.len())).collect()
    }

    /// Each tap of each position of a grid, with the position that it meets on the other if that is
    /// in the block. Strides that step over a fine position give it no such tap.
    fn meetings(&self, grid: usize) -> Vec<(usize, usize, Option<usize>)> {
        let mut all = vec![(0, 0, Some(0))];
        for (dim, &Window { kernel, stride, dilation, padding }) in
            self.conv.windows.iter().enumerate()
        {
            let (own, other) = (&self.blocks[grid][dim], &self.blocks[1 - grid][dim]);
            for (position, taps, met) in std::mem::take(&mut all) {
                for (row, tap) in own.clone().flat_map(|row| (0..kernel).map(move |tap| (row, tap)))
                {
                    let (shift, stride) = ((tap * dilation) as i64 - padding as i64, stride as i64);
                    let there = match grid {
                        0 => row as i64 * stride + shift,
                        _ if (row as i64 - shift) % stride == 0 => (row as i64 - shift) / stride,
                        _ => continue,
                    };
                    let there = other.clone().position(|row| row as i64 == there);
                    let met = met.zip(there).map(|(met, there)| met * other.len() + there);
                    all.push((position * own.len() + row - own.start, taps * kernel + tap, met));
                }
            }
        }
        all
    }

    fn check<U: Stored>(&self, random: &mut StdRng) {
        let (Self { conv, channels, blocks, .. }, dtype) = (self, U::DTYPE);
        let kernel = conv.windows.iter().map(|window| window.kernel);
        let dims = [conv.groups * channels[0], channels[1]].into_iter().chain(kernel.clone());
        let (dims, taps) = (Vec::from_iter(dims), kernel.product::<usize>());
        let weight = integers(random, &dims, dtype);
        let whole = [0, 1].map(|grid| Piece {
            block: blocks[grid].clone(),
            values: integers(random, &self.dims(grid), dtype),
        });
        let pieces = whole.each_ref().map(|whole| cut(whole, random));
        let (weights, values) =
            (elements(&weight), whole.each_ref().map(|it| elements(&it.values)));
        let planes = blocks.each_ref().map(volume);
        for (to, from) in [(0, 1), (1, 0)] {
            let target = self.dims(to);
            let bias = random.random_bool(0.5).then(|| integers(random, &target[1..2], dtype));
            let biases = bias.as_ref().map_or(vec![0.; target[1]], elements);
            let bias_at = |at: usize| biases[at / planes[to] % target[1]];
            let mut result = Vec::from_iter((0..values[to].len()).map(bias_at));
            let (mut gradient, meetings) = (vec![0.; weights.len()], self.meetings(to));
            for at in 0..self.batch * conv.groups * channels[0] * channels[1] {
                let coarse = at / channels[1];
                let pair = [coarse, coarse / channels[0] * channels[1] + at % channels[1]];
                for &(position, tap, met) in &meetings {
                    let read = met.map_or(0., |met| values[from][pair[from] * planes[from] + met]);
                    let (own, tap) =
                        (pair[to] * planes[to] + position, (at * taps + tap) % weights.len());
                    result[own] += weights[tap] * read;
                    gradient[tap] += values[to][own] * read;
                }
            }
            for (index, engine) in engines(dtype).enumerate() {
                let case =
                    format!("engine {index}, {dtype:?}, {dims:?} to grid {to} of {blocks:?}");
                let (weights, target) = ((&weight, bias.as_ref()), (&target[..], &blocks[to]));
                let found =
                    apply::run::<U>(engine, (conv, to == 1), &pieces[from], weights, target);
                assert_exact(&found.unwrap(), result.clone(), &case);
                if to == 0 {
                    let found = weight_gradient::run(engine, conv, (&pieces[1], &whole[0]), &dims);
                    assert_exact(&found.unwrap(), gradient.clone(), &format!("the weight, {case}"));
                }
            }
        }
    }
}

/// In two along each dim, as by halos.
fn cut(whole: &Piece, random: &mut StdRng) -> Vec<Piece> {
    let mut pieces = vec![whole.clone()];
    for (dim, rows) in whole.block.iter().enumerate() {
        let middle = random.random_range(rows.clone());
        for piece in std::mem::take(&mut pieces) {
            for part in
                [middle..rows.end, rows.start..middle].into_iter().filter(|it| !it.is_empty())
            {
                let values = piece.values.narrow(2 + dim, part.start - rows.start, part.len());
                let mut block = piece.block.clone();
                block[dim] = part;
                pieces.push(Piece { block, values: values.unwrap().contiguous().unwrap() });
            }
        }
    }
    pieces
}

#[test]
fn convolutions_and_their_gradients_are_plain_sums() {
    let random = &mut StdRng::seed_from_u64(0);
    let small = Vec::from_iter((0..80).map(|_| Case::random(random)));
    for case in small.into_iter().chain(Case::large()) {
        case.check::<f32>(random);
        case.check::<f64>(random);
        case.check::<bf16>(random);
        case.check::<f16>(random);
    }
}

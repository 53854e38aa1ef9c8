//! Convolutions with drawn settings and shares, against the sum that defines them.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use shardtensor::candle::{Device, Tensor};
use shardtensor::nn::{Conv, ConvOptions, Module, Weights};
use shardtensor::testing::{Layouts, sample};
use shardtensor::{ReduceOp, Result, ShardTensor, World};

use super::{assert_near, flat, indices};
use crate::common::{launcher, on_ranks, values};

#[derive(Debug)]
struct Case {
    /// The batch, the channels and the spatial dims.
    input: Vec<usize>,
    outputs: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
    groups: usize,
    transposed: Option<usize>,
}

impl Case {
    fn draw(spatial: usize, random: &mut StdRng) -> Self {
        let mut up_to = |most: usize| random.random_range(1..=most);
        let (groups, stride) = (up_to(2), up_to(3));
        let mut input = vec![up_to(2), groups * up_to(2)];
        input.extend((0..spatial).map(|_| up_to([0, 20, 11, 5][spatial])));
        Self {
            input,
            outputs: groups * up_to(2),
            kernel: up_to(6 - spatial),
            stride,
            dilation: up_to(3),
            padding: up_to(5) - 1,
            groups,
            transposed: (up_to(2) == 1).then(|| up_to(stride) - 1),
        }
    }

    fn result(&self) -> Option<Vec<usize>> {
        let span = (self.kernel - 1) * self.dilation + 1;
        let len = |&len: &usize| match self.transposed {
            None => Some((len + 2 * self.padding).checked_sub(span)? / self.stride + 1),
            Some(extra) => ((len - 1) * self.stride + span + extra)
                .checked_sub(2 * self.padding)
                .filter(|&len| len > 0),
        };
        [Some(self.input[0]), Some(self.outputs)]
            .into_iter()
            .chain(self.input[2..].iter().map(len))
            .collect()
    }

    /// The result, and the gradients of the input, the weight and the bias.
    fn by_definition(&self, [x, weight, bias, g]: [&Tensor; 4]) -> Result<Vec<Tensor>> {
        let ([xs, ws, bs, gs], transposed) =
            ([x, weight, bias, g].map(values), self.transposed.is_some());
        let [mut y, mut of_x, mut of_w, mut of_b] =
            [&gs, &xs, &ws, &bs].map(|like| vec![0.; like.len()]);
        for (at, index) in indices(g.dims()).iter().enumerate() {
            y[at] = bs[index[1]];
            of_b[index[1]] += gs[at];
        }
        let (coarse, fine) = if transposed { (x.dims(), g.dims()) } else { (g.dims(), x.dims()) };
        let taps = indices(&weight.dims()[1..]);
        for (here, index) in indices(coarse).iter().enumerate() {
            for (count, tap) in taps.iter().enumerate() {
                let group = index[1] / (coarse[1] / self.groups);
                let row = |dim: usize| {
                    (index[dim] * self.stride + tap[dim - 1] * self.dilation)
                        .wrapping_sub(self.padding)
                };
                if (2..fine.len()).all(|dim| row(dim) < fine[dim]) {
                    let there = flat(fine, &[index[0], group * weight.dims()[1] + tap[0]]);
                    let there =
                        (2..fine.len()).fold(there, |flat, dim| flat * fine[dim] + row(dim));
                    let (from, to) = if transposed { (here, there) } else { (there, here) };
                    let w = index[1] * taps.len() + count;
                    y[to] += ws[w] * xs[from];
                    of_x[from] += ws[w] * gs[to];
                    of_w[w] += xs[from] * gs[to];
                }
            }
        }
        let all = [(y, g), (of_x, x), (of_w, weight), (of_b, bias)].into_iter();
        all.map(|(values, like)| Ok(Tensor::from_vec(values, like.shape(), &Device::Cpu)?))
            .collect()
    }

    fn check<const N: usize>(&self, world: &World, layouts: &mut Layouts) -> Result<()> {
        let mesh = layouts.mesh(world)?;
        let options = ConvOptions::new().stride(self.stride).dilation(self.dilation);
        let options = options.padding(self.padding).groups(self.groups);
        let options = self.transposed.map_or(options, |extra| options.transposed(extra));
        let whole = sample(&self.input, 1);
        let weights = Weights::seeded(0, &mesh).to_dtype(whole.dtype());
        let layer = Conv::<N>::new(self.input[1], self.outputs, self.kernel, options, &weights)?;
        let sharding = layouts.sharding(&self.input, &mesh, ReduceOp::Sum)?;
        let x = ShardTensor::from_full(&whole, &mesh, sharding)?.requires_grad();
        let Some(dims) = self.result() else {
            assert!(layer.forward(&x).is_err(), "{self:?}");
            return Ok(());
        };
        let (y, g) = (layer.forward(&x)?, sample(&dims, 2));
        let found =
            y.mul(&ShardTensor::from_full(&g, &mesh, mesh.replicated())?)?.sum_all()?.backward()?;
        let (weight, bias) = (layer.weight().tensor(), layer.bias().unwrap().tensor());
        let expected =
            self.by_definition([&whole, &weight.full_tensor()?, &bias.full_tensor()?, &g])?;
        let got = [Some(&y), found.get(&x), found.get(&weight), found.get(&bias)];
        println!("{self:?} on {x}");
        got.iter()
            .zip(&expected)
            .for_each(|(got, expected)| assert_near(got.unwrap(), expected, 1e-11));
        Ok(())
    }
}

#[test]
fn any_settings_on_any_shares_give_the_defining_sum() {
    on_ranks(&[1, 4, 6], |world| {
        let seed = world.size() as u64;
        let (random, layouts) = (&mut StdRng::seed_from_u64(seed), &mut Layouts::new(seed));
        (0..40).try_for_each(|_| {
            Case::draw(1, random).check::<1>(world, layouts)?;
            Case::draw(2, random).check::<2>(world, layouts)?;
            Case::draw(3, random).check::<3>(world, layouts)
        })
    });
}

#[test]
fn many_channels_and_positions_on_several_threads_give_the_defining_sum() {
    let run = |world: &World| {
        [None, Some(0)].into_iter().try_for_each(|transposed| {
            let (input, outputs) = (vec![1, 35, 37, 23], 34);
            let case = Case {
                input,
                outputs,
                kernel: 3,
                stride: 1,
                dilation: 1,
                padding: 1,
                groups: 1,
                transposed,
            };
            case.check::<2>(world, &mut Layouts::new(0))
        })
    };
    launcher(1).threads_per_rank(3).run(run).unwrap();
}

//! `grad`, and gradients of gradients. `ops::coverage` takes every op to second order.

use std::collections::HashMap;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::dispatch::{self, Backward, Handler, Op, Outputs};
use shardtensor::graph::{Aggregation, Graph};
use shardtensor::nn::{AdamW, LayerNorm, Linear, Mlp, Module, Optimizer, Weights, loss};
use shardtensor::rules::{Linearity, pointwise};
use shardtensor::search::SearchOptions;
use shardtensor::testing::{Checker, sample};
use shardtensor::{Mesh, Result, ShardTensor, World, grad, local_map, no_grad, recompute, trace};

use crate::common::{assert_close, assert_fails, on_exactly, on_ranks, values};

fn slope(y: &ShardTensor, x: &ShardTensor) -> Result<ShardTensor> {
    Ok(grad(y, &[x])?.remove(0))
}

fn all(x: &ShardTensor) -> Vec<f64> {
    values(&x.full_tensor().unwrap())
}

/// 1, 2 and 3, on the tape.
fn three(world: &World) -> Result<ShardTensor> {
    Ok(ShardTensor::arange(1f64, 4., &world.mesh(), &[Shard(0)])?.requires_grad())
}

#[test]
fn a_polynomial_has_all_its_derivatives_and_then_zeros() {
    on_ranks(&[1, 2, 5], |world| {
        let x = three(world)?;
        let mut y = (x.sqr()? * &x)?;
        for expected in [[3., 12., 27.], [6., 12., 18.], [6.; 3], [0.; 3], [0.; 3]] {
            y = slope(&y, &x)?;
            assert_eq!((all(&y), y.sharding()), (expected.to_vec(), x.sharding()));
        }
        Ok(())
    });
}

#[test]
fn the_tape_stays_until_backward() {
    on_ranks(&[1, 3], |world| {
        let x = three(world)?;
        let w = ShardTensor::full(2f64, (), &world.mesh(), &[Replicate])?.requires_grad();
        let inner = x.broadcast_mul(&w)?;
        let y = inner.sqr()?;
        let found = grad(&y, &[&w, &inner, &y, &x, &w])?;
        let expected = [&[56.][..], &[4., 8., 12.], &[1.; 3], &[8., 16., 24.], &[56.]];
        assert_eq!(Vec::from_iter(found.iter().map(all)), expected);
        assert_eq!(found[0].to_scalar::<f64>()?, 56.);
        let plain = no_grad(|| slope(&y, &x))?;
        assert_eq!((all(&plain), plain.track_op()), (all(&found[3]), false));
        // The sums of w²x² and of 2w²x.
        assert_eq!(all((&y + &found[3])?.backward()?.get(&w).unwrap()), [56. + 48.]);
        assert_fails(slope(&y, &x), &["grad", "freed the tape at `sqr`"]);
        Ok(())
    });
}

#[test]
fn only_what_leads_to_an_input_is_computed() {
    on_ranks(&[2], |world| {
        let mlp = Mlp::new(&[2, 8, 1], &Weights::seeded(0, &world.mesh()))?;
        let x = ShardTensor::rand(0f32, 1., (9, 2), &world.mesh(), &[Shard(0)])?.requires_grad();
        let (y, before) = (mlp.forward(&x)?, world.traffic());
        let (found, profile) = trace::profile(|| slope(&y, &x));
        assert_eq!((found?.dims(), world.traffic()), (x.dims(), before));
        assert!(profile.rows().iter().all(|row| row.op != "weight_gradient"));
        Ok(())
    });
}

#[test]
fn inputs_that_the_output_lacks_are_refused() {
    on_ranks(&[2], |world| {
        let x = three(world)?;
        let y = x.sqr()?;
        assert_fails(slope(&y.detach(), &x), &["grad", "depends on no tensor"]);
        assert_fails(grad(&y, &[&x, &x.detach()]), &["input 1", "not on the tape"]);
        assert_fails(slope(&y, &x.requires_grad()), &["not computed from input 0"]);
        assert!(grad(&y, &[])?.is_empty());
        Ok(())
    });
}

#[test]
fn a_move_is_a_value_of_its_own_even_if_nothing_moves() {
    on_ranks(&[1, 2, 3], |world| {
        let x = three(world)?;
        let same = x.redistribute(&[Shard(0)])?;
        for moved in [same.clone(), x.rebalance()?, x.redistribute(&[Replicate])?, x.to_root(0)?] {
            assert_eq!(all(&slope(&(&moved * &x)?, &moved)?), [1., 2., 3.]);
        }
        // To `backward` it is still the leaf, at any number of passes.
        for _ in 0..2 {
            assert_eq!(all(same.sqr()?.backward()?.get(&same).unwrap()), [2., 4., 6.]);
        }
        Ok(())
    });
}

#[test]
fn recomputing_changes_no_second_derivative() {
    on_ranks(&[1, 2], |world| {
        let (x, bias) = (three(world)?, three(world)?);
        let captured = bias.clone();
        let [y] = recompute([&x], |[x]| Ok([x.tanh()?]))?;
        let [shifted] = recompute([&x], move |[x]| Ok([x.add(&captured)?]))?;
        assert_close(&all(&slope(&slope(&y, &x)?, &y)?), &all(&(&y * -2.)?), 1e-15);
        assert_eq!(all(&slope(&slope(&shifted, &x)?, &bias)?), [0.; 3]);
        assert_fails(no_grad(|| slope(&x.sqr()?, &x)), &["off within `no_grad`"]);
        Ok(())
    });
}

#[test]
fn third_derivatives_pass_the_checker_across_recomputation_and_meshes() {
    let x = [sample(&[5, 3], 1), sample(&[3, 3], 2)];
    let checker = Checker::new().order(3).ranks(&[3]).layouts(4);
    let through_recompute = |x: &[ShardTensor]| {
        let captured = x[1].sin()?;
        let [y] = recompute([&x[0].tanh()?], move |[x]| Ok([x.matmul(&captured)?.softmax(1)?]))?;
        y.mul(&x[0])
    };
    checker.check(&x, through_recompute).unwrap();
    let at_root =
        |x: &[ShardTensor]| x[0].exp()?.to_root(0)?.rebalance()?.gelu()?.roll(2, 0)?.silu();
    checker.check(&x[..1], at_root).unwrap();
}

#[test]
fn masked_places_do_not_turn_second_derivatives_into_nan() {
    on_ranks(&[1, 3], |world| {
        let twice = |x: Tensor, f: &dyn Fn(&ShardTensor) -> Result<ShardTensor>| {
            let x = ShardTensor::from_full(&x, &world.mesh(), &[Shard(0)])?.requires_grad();
            Result::<_>::Ok(all(&slope(&slope(&f(&x)?.sqr()?, &x)?, &x)?))
        };
        let cpu = &Device::Cpu;
        assert_eq!(twice(Tensor::new(&[0f32, 0.], cpu)?, &|x| x.norm())?, [0.; 2]);
        let far = Tensor::new(&[-1e18f32, 1e18], cpu)?;
        assert_eq!(twice(far, &|x| x.silu()? + x.elu(1.)?)?, [0., 8.]);
        let points = Tensor::new(&[[0f32], [0.], [f32::NAN], [3.]], cpu)?;
        assert_eq!(twice(points, &|x| Ok(x.knn(x, 2)?.distances))?, [0.; 4]);
        let id = |id: i64| ShardTensor::full(id, 1, &world.mesh(), &[Shard(0)]);
        let graph = Graph::from_edges(&id(0)?, &id(1)?, 2)?;
        let pool =
            |x: &ShardTensor| x + graph.aggregate(&graph.gather_sources(x)?, Aggregation::Max)?;
        assert_eq!(twice(Tensor::new(&[1f32, 2.], cpu)?, &pool)?, [6., 4.]);
        let powers = ShardTensor::arange(0f32, 3., &world.mesh(), &[Replicate])?;
        let (x, powers) = (
            ShardTensor::zeros(1, DType::F32, &world.mesh(), &[Shard(0)])?.requires_grad(),
            powers.requires_grad(),
        );
        let first = slope(&x.broadcast_pow(&powers)?, &x)?;
        assert_eq!((all(&first), all(&slope(&first, &x)?)), (vec![1.], vec![2.]));
        assert_eq!(all(&slope(&(x.pow(&x.zeros_like()?)? - 1.)?.sqrt()?, &x)?), [0.]);
        // The derivative of `e b^(e - 1)` in `e`, at 0.
        let (base, power) = (three(world)?, three(world)?.zeros_like()?.requires_grad());
        assert_close(
            &all(&slope(&slope(&base.pow(&power)?, &base)?, &power)?),
            &[1., 0.5, 1. / 3.],
            1e-15,
        );
        Ok(())
    });
}

/// The sine, with its gradient written in one of several ways.
#[derive(Clone, Copy, Debug)]
enum Sine {
    InOps,
    Wrong,
    FromShare,
    Detached,
    Untaped,
    Saved,
    ByRule,
    AsLinear,
}

impl Op for Sine {
    const NAME: &str = "test_sine";

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, x) = (backward.grad()?, backward.input(0)?);
        let cosine = match self {
            Self::InOps => x.cos()?,
            Self::AsLinear => return backward.transposed(self, |g| g.mul(&x.cos()?)),
            Self::Wrong if backward.is_recorded() => x.sin()?,
            Self::Wrong => x.cos()?,
            Self::FromShare => ShardTensor::from_share(x.to_local()?.cos()?, x.spec().clone())?,
            Self::Detached => x.detach().cos()?,
            Self::Untaped => no_grad(|| x.cos())?,
            Self::Saved => backward.saved::<ShardTensor>().unwrap().clone(),
            Self::ByRule => {
                pointwise(Self::NAME, [x], x.dtype(), Linearity::None, |[x]| Ok(x.cos()?))?
            }
        };
        backward.each(|_| g.mul(&cosine))
    }
}

shardtensor::register!(Handler::<Sine>::new("test_ops", |_, x| Ok(
    Outputs::from(x[0].sin()?).save(x[0].cos()?)
)));

#[test]
fn a_gradient_that_leaves_the_tape_is_right_once_and_then_an_error() {
    on_ranks(&[1, 2], |world| {
        let x = three(world)?;
        let by_candle = local_map(&[&x], &[], &[Shard(0)], |x, _| x[0].sin())?;
        let ways = [Sine::FromShare, Sine::Detached, Sine::Untaped, Sine::Saved, Sine::ByRule];
        let sines = ways.map(|way| ("test_sine", dispatch::call(way, &[&x]).unwrap()));
        for (name, sine) in sines.into_iter().chain([("local_map", by_candle)]) {
            // With the square, a part of the second derivative is on the tape.
            let first = slope(&sine.sqr()?, &x)?;
            assert_close(&all(&first), &[2f64, 4., 6.].map(f64::sin), 1e-14);
            assert_fails(slope(&first, &x), &[name, "leaves the tape"]);
            assert_fails(slope(&slope(&sine, &x)?, &x), &[name, "leaves the tape"]);
            assert_fails(first.backward(), &[name, "leaves the tape"]);
        }
        Ok(())
    });
}

#[test]
fn the_checker_finds_faults_of_second_order() {
    let check = |way: Sine, order| {
        let checker = Checker::new().order(order).ranks(&[2]).layouts(1);
        checker.check(&[sample(&[4], 1)], |x| dispatch::call(way, &[&x[0]]))
    };
    check(Sine::InOps, 3).unwrap();
    check(Sine::Wrong, 1).unwrap();
    assert_fails(check(Sine::AsLinear, 1), &["test_sine", "for a linear op"]);
    assert_fails(check(Sine::Wrong, 2), &["beside that of `backward`"]);
    assert_fails(check(Sine::Saved, 2), &["`grad`", "test_sine", "leaves the tape"]);
}

#[test]
fn grad_stays_within_a_stage_of_a_pipeline() {
    on_exactly(2, |world| {
        let stage = |rank| Mesh::from_ranks(world, &[rank], &[("stage", 1)]);
        let (here, there) = (stage(world.rank())?, stage(1 - world.rank())?);
        let x = ShardTensor::full(3f64, 1, &here, &[Shard(0)])?.requires_grad();
        if world.rank() == 0 {
            let token = x.send_to(&there, &[Shard(0)])?;
            assert_fails(slope(&token, &x), &["grad", "send_to"]);
            assert_eq!(all(token.backward()?.get(&x).unwrap()), [6.]);
        } else {
            let received = ShardTensor::recv_from(&there, &here)?;
            let y = received.sqr()?.mul(&x)?;
            assert_fails(slope(&y, &x), &["grad", "recv_from"]);
            slope(&y, &received)?.backward()?;
        }
        Ok(())
    });
}

/// `tests/peers/forces.py` has the same model.
#[test]
fn forces_train_with_the_gradients_of_pytorch() {
    let pytorch: HashMap<String, Vec<f64>> =
        serde_json::from_str(include_str!("../fixtures/forces.json")).unwrap();
    on_ranks(&[1, 3, 4], |world| {
        let (mesh, tensor) =
            (world.mesh(), |name: &str| Tensor::new(&*pytorch[name], &Device::Cpu));
        let weights = Weights::seeded(0, &mesh).to_dtype(DType::F64);
        let (filter, norm) = (
            Linear::new(4, 4, &weights.pp("filter"))?,
            LayerNorm::new(4, 1e-5, &weights.pp("norm"))?,
        );
        let (gate, head) =
            (Linear::new(4, 4, &weights.pp("gate"))?, Linear::new(4, 1, &weights.pp("energy"))?);
        for param in weights.params() {
            let value = tensor(param.name())?.reshape(param.tensor().shape())?;
            param.set(&ShardTensor::from_full(&value, &mesh, &[Replicate])?)?;
        }
        let rows =
            |name| ShardTensor::from_full(&tensor(name)?.reshape(((), 3))?, &mesh, &[Shard(0)]);
        let (points, target) = (rows("points")?.requires_grad(), rows("target")?);
        let (mut optimizer, mut losses) = (AdamW::new(weights.params(), 0.01), Vec::new());
        for step in 0..5 {
            let near = points.knn_with(&points, 4, &SearchOptions::new().exclude_self(true))?;
            let graph = Graph::from_knn(&near, 20)?;
            let offsets = (graph.gather_sources(&points)? - graph.gather_destinations(&points)?)?;
            let decay = near.distances.reshape(((), 1))?.neg()?.exp()?;
            let filters = filter.forward(&ShardTensor::cat(&[offsets, decay], 1)?)?.silu()?;
            let atoms = norm.forward(&graph.aggregate(&filters, Aggregation::Mean)?)?;
            let messages = graph.sum_sources(&gate.forward(&atoms)?.tanh()?, Some(&filters))?;
            let energy = head.forward(&(atoms + messages)?.gelu_erf()?)?.sum_all()?;
            let forces = slope(&energy, &points)?.neg()?;
            let loss = (loss::mse(&forces, &target)? + energy.sqr()? * 0.01)?;
            let gradients = loss.backward()?;
            if step == 0 {
                assert_close(&all(&forces), &pytorch["forces"], 1e-11);
                assert_close(&all(gradients.get(&points).unwrap()), &pytorch["grad.points"], 1e-11);
                for param in weights.params() {
                    let expected = &pytorch[&format!("grad.{}", param.name())];
                    assert_close(&all(gradients.get(&param).unwrap()), expected, 1e-11);
                }
            }
            optimizer.step(&gradients)?;
            losses.push(loss.to_scalar::<f64>()?);
        }
        assert_close(&losses, &pytorch["losses"], 1e-11);
        Ok(())
    });
}

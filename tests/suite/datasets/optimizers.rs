//! What a training loop does between backward and the next batch.

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::DType;
use shardtensor::checkpoint::{self, Checkpoint};
use shardtensor::graph::{Aggregation, Graph};
use shardtensor::nn::{
    Activation, AdamW, Init, Linear, MeshGraphBlock, Mlp, Module, Optimizer, Sgd, Weights,
};
use shardtensor::{DeviceKind, Result, ShardTensor};

use super::all;
use crate::common::allocations::measure;
use crate::common::{assert_close, assert_fails, launcher, on_ranks, on_threads};

#[test]
fn gradients_can_be_scaled_replaced_and_removed() {
    on_ranks(&[1, 3], |world| {
        let (mesh, weights) = (world.mesh(), Weights::seeded(0, &world.mesh()));
        let get = |name| weights.sharded(&[Shard(0)]).get(2, name, Init::Const(1.));
        let [a, b, c] = [get("a")?, get("b")?, get("c")?];
        let mut gradients = (a.tensor() + b.tensor() + c.tensor())?.backward()?;
        gradients.scale(3.)?;
        let ramp = ShardTensor::arange(1f32, 3., &mesh, &[Replicate])?;
        gradients.insert(&b, &ramp)?;
        assert_eq!(all(&gradients.remove(&c).unwrap()), [3.; 2]);
        assert_fails(
            gradients.insert(&a, &ramp.narrow(0, 0, 1)?),
            &["[1]", "cannot be the gradient"],
        );
        assert_fails(gradients.insert(&ramp, &ramp), &["neither a parameter"]);
        Sgd::new(weights.params(), 1.).step(&gradients)?;
        assert_eq!([a, b, c].map(|param| all(&param.tensor())), [[-2., -2.], [0., -1.], [1., 1.]]);
        Ok(())
    });
}

#[test]
fn groups_step_as_optimizers_of_their_own_and_frozen_parameters_stay() {
    on_ranks(&[1, 3], |world| {
        let x = ShardTensor::randn(0f64, 1., (9, 3), &world.mesh(), &[Shard(0)])?;
        let train = |grouped: bool| {
            let weights = Weights::seeded(0, &world.mesh()).to_dtype(DType::F64);
            let model = Mlp::new(&[3, 4, 4, 4, 4, 4, 4, 1], &weights.pp("net"))?
                .activation(Activation::Tanh);
            let under = |layer: usize| weights.pp("net").params_under(layer);
            // Not those of `net.10`.
            assert_fails(under(1), &["no parameter", "net.1."]);
            let (slow, fast, frozen) = (under(0)?, under(10)?, under(12)?);
            assert_eq!(
                Vec::from_iter(fast.iter().map(|param| param.name())),
                ["net.10.weight", "net.10.bias"]
            );
            let before = all(&frozen[0].tensor());
            frozen.iter().for_each(|param| param.set_frozen(true));
            let mut optimizers = match grouped {
                true => vec![(
                    1.,
                    AdamW::new([&fast[..], &frozen, &slow[..1]].concat(), 1.)
                        .group(&slow, 0.25, 0.5),
                )],
                false => {
                    vec![(1., AdamW::new(fast, 1.)), (0.25, AdamW::new(slow, 1.).weight_decay(0.5))]
                }
            };
            for rate in [0.1, 0.02, 0.05] {
                let gradients = model.forward(&x)?.sqr()?.backward()?;
                assert!(gradients.get(&frozen[0]).is_none());
                for (factor, optimizer) in &mut optimizers {
                    optimizer.set_learning_rate(rate * *factor);
                    optimizer.step(&gradients)?;
                }
            }
            assert_eq!(all(&frozen[0].tensor()), before);
            frozen[0].set_frozen(false);
            let gradients = model.forward(&x)?.backward()?;
            assert!(gradients.get(&frozen[0]).is_some());
            assert_fails(
                Sgd::new(Vec::new(), 1.).group(&frozen, -1.).step(&gradients),
                &["factor", "-1"],
            );
            Result::<_>::Ok(Vec::from_iter(
                weights.params().iter().flat_map(|param| all(&param.tensor())),
            ))
        };
        assert_eq!(train(true)?, train(false)?);
        Ok(())
    });
}

#[test]
fn sharded_state_takes_a_quarter_on_each_of_four_ranks() -> Result<()> {
    let held = |ranks: usize, replicas: usize| {
        let launcher =
            launcher(ranks).threads().ranks(ranks).threads_per_rank(1).device(DeviceKind::Cpu);
        let bytes = launcher.run(|world| {
            let mesh = world.replicas(replicas)?;
            let weights = Weights::seeded(0, &mesh);
            Mlp::new(&[3, 250, 250, 250, 1], &weights)?;
            let mut gradients = shardtensor::Gradients::default();
            weights
                .params()
                .iter()
                .try_for_each(|param| gradients.insert(param, &param.tensor()))?;
            let mut optimizer = AdamW::new(weights.params(), 0.1).shard_state();
            (0..2).try_for_each(|_| optimizer.step(&gradients))?;
            world.comm().barrier()?;
            Ok(-measure(|| drop(optimizer)).1.kept)
        });
        bytes.map(|bytes| bytes.into_iter().max().unwrap() as f64)
    };
    let whole = held(1, 1)?;
    assert!(whole > 8. * 2. * 250. * 250.);
    for replicas in [1, 2, 4] {
        let part = held(4, replicas)? / whole;
        assert!((0.24..0.27).contains(&part), "{part}");
    }
    Ok(())
}

#[test]
fn the_part_of_a_checkpoint_that_matches_is_loaded_and_the_rest_reported() {
    let folder = tempfile::tempdir().unwrap();
    on_threads(2, |world| {
        let (old, new) =
            (Weights::seeded(0, &world.mesh()), Weights::seeded(1, &world.replicas(2)?));
        let body = Linear::without_bias(3, 4, &old.pp("body"))?;
        Linear::new(4, 2, &old.pp("head"))?;
        let mut optimizer = AdamW::new(old.params(), 0.1);
        optimizer.backward_step(&body.weight().tensor())?;
        checkpoint::save(&folder, world, 0, &[&old, &optimizer])?;
        let twin = Linear::new(3, 4, &new.pp("body"))?;
        let head = Linear::without_bias(4, 5, &new.pp("head"))?;
        let before = all(&head.weight().tensor());
        let found = new.load_matching(&Checkpoint::open(&folder, world)?)?;
        let lists = [found.loaded, found.missing, found.mismatched, found.unused];
        assert_eq!(lists, [["body.weight"], ["body.bias"], ["head.weight"], ["head.bias"]]);
        assert_eq!(
            (all(&twin.weight().tensor()), all(&head.weight().tensor())),
            (all(&body.weight().tensor()), before)
        );
        Ok(())
    });
}

#[test]
fn a_graph_block_takes_any_activation() {
    on_ranks(&[1, 3], |world| {
        let mesh = world.mesh();
        let ids = ShardTensor::arange(0i64, 7, &mesh, &[Shard(0)])?;
        let graph = Graph::from_edges(&ids.roll(2, 0)?, &(ids / 2.)?, 7)?;
        let random = || ShardTensor::randn(0f64, 1., (7, 4), &mesh, &[Shard(0)]);
        let (x, e, weights) =
            (random()?, random()?, Weights::seeded(0, &mesh).to_dtype(DType::F64));
        type Function = fn(&ShardTensor) -> Result<ShardTensor>;
        let functions: [(_, Function); 6] = [
            (Activation::Relu, |x| x.relu()),
            (Activation::LeakyRelu(0.2), |x| x.maximum(&(x * 0.2)?)),
            (Activation::Elu, |x| x.elu(1.)),
            (Activation::Gelu, |x| x.gelu_erf()),
            (Activation::Silu, |x| x.silu()),
            (Activation::Tanh, |x| x.tanh()),
        ];
        for (activation, f) in functions {
            let block = MeshGraphBlock::new(4, &weights.pp("edge"), &weights.pp("node"))?
                .activation(activation);
            let by_hand = |name: &str, inputs: &[&ShardTensor]| {
                let p =
                    Vec::from_iter(weights.params_under(name)?.iter().map(|param| param.tensor()));
                let hidden = f(&ShardTensor::cat(inputs, 1)?.linear(&p[0], Some(&p[1]))?)?;
                let y = f(&hidden.linear(&p[2], Some(&p[3]))?)?.linear(&p[4], Some(&p[5]))?;
                y.layer_norm(&p[6], &p[7], 1e-5)? + inputs[0]
            };
            let edges = by_hand(
                "edge",
                &[&e, &graph.gather_sources(&x)?, &graph.gather_destinations(&x)?],
            )?;
            let nodes = by_hand("node", &[&x, &graph.aggregate(&edges, Aggregation::Sum)?])?;
            for (found, expected) in block.forward(&graph, &x, &x, &e)?.iter().zip([nodes, edges]) {
                assert_close(&all(found), &all(&expected), 1e-12);
            }
        }
        Ok(())
    });
}

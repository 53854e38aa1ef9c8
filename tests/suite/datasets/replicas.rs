//! The same batches give the same training on any replicas and ranks.

use std::path::Path;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::DType;
use shardtensor::checkpoint;
use shardtensor::comm::Kind;
use shardtensor::data::Loader;
use shardtensor::nn::{
    AdamW, BatchNorm, Dropout, Init, Linear, Module, Optimizer, Weights, clip_grad_norm, loss,
};
use shardtensor::{Gradients, Mesh, Result, ShardTensor, recompute};

use super::{all, clouds};
use crate::common::{assert_close, assert_fails, exactly, launcher, on_ranks, on_threads};

struct Model {
    weights: Weights<'static>,
    layers: [Linear; 3],
    norm: BatchNorm,
    dropout: Dropout,
}

impl Model {
    /// A second mesh axis splits the first layer.
    fn new(mesh: &Mesh, dropout: f64) -> Result<Self> {
        let weights = Weights::seeded(3, mesh).to_dtype(DType::F64);
        let split = weights.sharded(&[Replicate, Shard(0)][..mesh.shape().len()]);
        let layers = [
            Linear::without_bias(4, 6, &split.pp(0))?,
            Linear::new(6, 4, &weights.pp(1))?,
            Linear::new(4, 4, &weights.pp(2))?,
        ];
        weights.get(2, "unused", Init::Const(1.))?;
        let (norm, dropout) =
            (BatchNorm::new(6, 1e-5, &weights.pp("norm"))?, Dropout::new(dropout, &weights));
        Ok(Self { weights, layers, norm, dropout })
    }

    /// Only some samples use the last layer, so the replicas' tapes differ.
    fn loss(&self, (index, x): (usize, ShardTensor), noise: f64) -> Result<ShardTensor> {
        let (first, norm, dropout) =
            (self.layers[0].clone(), self.norm.clone(), self.dropout.clone());
        let block = move |[x]: [&ShardTensor; 1]| {
            Ok([x.apply(&first)?.apply(&norm)?.tanh()?.apply(&dropout)?])
        };
        let noisy = x.add(&x.randn_like(0., noise)?)?;
        let [hidden] = if index % 2 == 0 { recompute([&noisy], block)? } else { block([&noisy])? };
        let y = self.layers[1].forward(&hidden)?;
        loss::mse(&if index % 5 == 0 { self.layers[2].forward(&y)? } else { y }, &x)
    }

    fn values(&self) -> Vec<f64> {
        self.weights.params().iter().flat_map(|param| all(&param.tensor())).collect()
    }
}

/// The losses up to a step, and then all weights and statistics. An epoch has batches of 4, 4 and 1.
fn train(mesh: &Mesh, steps: usize, folder: Option<&Path>, shards_state: bool) -> Result<Vec<f64>> {
    let (mut model, world) = (Model::new(mesh, 0.3)?, mesh.world());
    let (params, mut loader) = (model.weights.params(), Loader::new(clouds(9, mesh), 4)?.seed(5));
    let mut optimizer = AdamW::new(params.clone(), 0.05);
    if shards_state {
        optimizer = optimizer.shard_state();
    }
    let resume = |folder| {
        checkpoint::resume(folder, world, &mut [&mut model.weights, &mut optimizer, &mut loader])
    };
    let mut losses = Vec::new();
    for _ in folder.map(resume).transpose()?.flatten().unwrap_or(0)..steps {
        let mut batch = loader.backward(&params, |sample| model.loss(sample, 0.1))?;
        assert!(clip_grad_norm(&mut batch.gradients, &params, 0.1)? > 0.1);
        optimizer.step(&batch.gradients)?;
        losses.push(batch.loss);
    }
    if let Some(folder) = folder {
        checkpoint::save(folder, world, steps, &[&model.weights, &optimizer, &loader])?;
    }
    Ok([losses, model.values()].concat())
}

fn alone(steps: usize) -> Vec<f64> {
    exactly(1).run(|world| train(&world.mesh(), steps, None, false)).unwrap().remove(0)
}

#[test]
fn any_replicas_and_ranks_train_alike() {
    let expected = alone(7);
    on_ranks(&[2, 6], |world| {
        for count in (1..=world.size()).filter(|count| world.size() % count == 0) {
            for shards_state in [false, true] {
                assert_close(
                    &train(&world.replicas(count)?, 7, None, shards_state)?,
                    &expected,
                    1e-10,
                );
            }
        }
        Ok(())
    });
}

#[test]
fn replicas_may_lie_along_any_axis_and_shard_their_weights() {
    let expected = alone(4);
    on_threads(8, |world| {
        let mesh = Mesh::new(world, &[("points", 2), ("data", 2), ("hidden", 2)])?
            .replica_along("data")?;
        assert_eq!(
            (mesh.shape(), mesh.replica_count(), mesh.replica_index()),
            (&[2, 2][..], 2, world.rank() / 2 % 2)
        );
        for shards_state in [false, true] {
            assert_close(&train(&mesh, 4, None, shards_state)?, &expected, 1e-10);
        }
        Ok(())
    });
}

#[test]
fn a_batch_is_the_mean_of_plain_backward_passes_in_its_order() {
    on_ranks(&[1, 4], |world| {
        let mesh = world.replicas(world.size().min(2))?;
        let (model, plain) = (Model::new(&mesh, 0.)?, Model::new(&world.mesh(), 0.)?);
        let batch = Loader::new(clouds(9, &mesh), 5)?
            .backward(&model.weights.params(), |x| model.loss(x, 0.))?;
        let (mut total, mut gradients) = (0., Gradients::default());
        for &index in &batch.indices {
            let loss = (plain.loss(clouds(9, &world.mesh()).get(index)?, 0.)? / 5.)?;
            total += loss.to_scalar::<f64>()?;
            gradients.accumulate(loss.backward()?)?;
        }
        assert_close(&[batch.loss], &[total], 1e-13);
        assert_close(&model.values(), &plain.values(), 1e-13);
        for (param, twin) in model.weights.params().iter().zip(&plain.weights.params()) {
            let [found, expected] =
                [batch.gradients.get(param), gradients.get(twin)].map(|x| x.map(all));
            assert_eq!(found.is_some(), expected.is_some(), "{param:?}");
            assert_close(&found.unwrap_or_default(), &expected.unwrap_or_default(), 1e-12);
        }
        Ok(())
    });
}

#[test]
fn training_resumes_in_mid_epoch_on_other_replicas() -> Result<()> {
    let (expected, folder) = (alone(8), tempfile::tempdir()?);
    let mut found = Vec::new();
    for (ranks, count, steps, shards_state) in
        [(4, 2, 1, true), (3, 3, 4, false), (1, 1, 5, false), (6, 2, 8, true)]
    {
        let job = |world: &shardtensor::World| {
            train(&world.replicas(count)?, steps, Some(folder.path()), shards_state)
        };
        found.extend(launcher(ranks).run(job)?.remove(0));
        if steps < 8 {
            found.truncate(steps);
        }
    }
    assert_close(&found, &expected, 1e-10);
    Ok(())
}

#[test]
fn gradients_are_summed_once_however_many_pieces_a_batch_has() {
    on_threads(4, |world| {
        let mesh = world.replicas(2)?;
        let weights = Weights::seeded(0, &mesh).to_dtype(DType::F64);
        let layer = Linear::new(4, 1000, &weights)?;
        for batch in [1, 2, 8] {
            let before = world.traffic();
            Loader::new(clouds(8, &mesh), batch)?
                .backward(&weights.params(), |(_, x)| layer.forward(&x)?.mean_all())?;
            // The rest is each sample's loss.
            let samples = (batch + 1 - mesh.replica_index()) as u64 / 2;
            let sent = world.traffic() - before;
            assert_eq!(
                (sent.calls_of(Kind::AllReduce), sent.bytes()),
                (1 + samples, 8 * (5000 + samples))
            );
        }
        Ok(())
    });
}

#[test]
fn replicas_cannot_drift_apart_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    on_threads(2, |world| {
        assert_fails(world.replicas(3), &["2 ranks", "3 equal replicas"]);
        assert_fails(world.replicas(0), &["0 equal replicas"]);
        let mesh = world.replicas(2)?;
        let weights = Weights::seeded(world.rank() as u64, &mesh).to_dtype(DType::F64);
        let (layer, params) = (Linear::new(4, 1, &weights)?, weights.params());
        let loss = |(_, x): (usize, ShardTensor)| layer.forward(&x)?.mean_all();
        assert_fails(
            Loader::new(clouds(4, &mesh), 2)?.backward(&params, loss),
            &["different values", "weight"],
        );
        assert_fails(checkpoint::save(&folder, world, 0, &[&weights]), &["replicas differ"]);
        let own = loss(clouds(4, &mesh).get(0)?)?;
        assert_fails(
            AdamW::new(params.clone(), 0.1).backward_step(&own),
            &["one replica", "Loader"],
        );
        assert_fails(
            Loader::new(clouds(4, &world.mesh()), 2)?.backward(&params, loss),
            &["same replica"],
        );
        Ok(())
    });
}

#[test]
fn a_running_statistic_changes_in_all_replicas_or_in_none() {
    let step = |mesh: &Mesh, freezes: bool| {
        let (model, mut loader) = (Model::new(mesh, 0.)?, Loader::new(clouds(4, mesh), 4)?);
        let before = model.values();
        model.weights.params_under("norm")?.iter().for_each(|param| param.set_frozen(freezes));
        loader.backward(&model.weights.params_under("1")?, |sample| model.loss(sample, 0.))?;
        assert_eq!(model.values(), before);
        Ok(())
    };
    on_ranks(&[2], |world| step(&world.replicas(2)?, true));
    let unlisted = launcher(2).run(|world| step(&world.replicas(2)?, false));
    assert_fails(unlisted, &["norm.running_", "Loader::backward"]);
}

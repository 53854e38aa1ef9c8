//! A run that is resumed goes on as an unbroken one does.

use std::ops::Range;
use std::path::Path;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::DType;
use shardtensor::checkpoint::{self, Checkpoint, State};
use shardtensor::nn::{
    AdamW, BatchNorm, Dropout, Linear, Mlp, Module, Optimizer, Param, Sequential, Sgd, Weights,
    loss,
};
use shardtensor::{Mesh, Result, ShardTensor, World};
use tempfile::tempdir;

use crate::common::{
    assert_close, assert_fails, assert_same, counting, launcher, on_threads, values,
};

fn adam(params: Vec<Param>) -> AdamW {
    AdamW::new(params, 0.05)
}

/// The loss of each step, and then that of inference. It resumes before them, and saves after.
fn train<O: Optimizer + State>(
    folder: &Path,
    ranks: usize,
    steps: Range<usize>,
    optimizer: fn(Vec<Param>) -> O,
) -> Vec<f64> {
    let program = |world: &World| {
        let mesh = world.mesh();
        let mut weights = Weights::seeded(3, &mesh).to_dtype(DType::F64);
        let model = Sequential::new()
            .add(Linear::new(4, 7, &weights.pp("up").sharded(&[Shard(0)]))?)
            .add(ShardTensor::tanh)
            .add(BatchNorm::new(7, 1e-5, &weights.pp("norm"))?)
            .add(Dropout::new(0.3, &weights.pp("drop")))
            .add(Linear::new(7, 1, &weights.pp("down"))?);
        // It has the other's prefix, but another count.
        let sometimes = Dropout::new(0.2, &weights.pp("drop"));
        let mut optimizer = optimizer(weights.params());
        mesh.set_seed(5);
        let x = ShardTensor::randn(0f64, 1., (20, 4), &mesh, &[Shard(0)])?;
        let y = x.sin()?.sum_keepdim(1)?;

        let step = checkpoint::resume(folder, world, &mut [&mut weights, &mut optimizer])?;
        assert_eq!(step.unwrap_or(0), steps.start);
        let mut losses = Vec::new();
        for step in steps.clone() {
            let mut batch = (&x + x.rand_like(0., 0.1)?)?.dropout(0.1)?;
            if step % 3 == 0 {
                batch = sometimes.forward(&batch)?;
            }
            let loss = loss::mse(&model.forward(&batch)?, &y)?;
            optimizer.backward_step(&loss)?;
            optimizer.set_learning_rate(optimizer.learning_rate() * 0.95);
            losses.push(loss.to_scalar()?);
        }
        checkpoint::save(folder, world, steps.end, &[&weights, &optimizer])?;
        weights.set_training(false);
        losses.push(loss::mse(&model.forward(&x)?, &y)?.to_scalar()?);
        Ok(losses)
    };
    launcher(ranks).run(program).unwrap().swap_remove(0)
}

fn assert_unbroken<O: Optimizer + State>(optimizer: fn(Vec<Param>) -> O) {
    let [whole, broken] = [(); 2].map(|()| tempdir().unwrap());
    let expected = train(whole.path(), 1, 0..20, optimizer);
    assert_close(&train(broken.path(), 3, 0..10, optimizer)[..10], &expected[..10], 1e-9);
    assert_close(&train(broken.path(), 2, 10..20, optimizer), &expected[10..], 1e-9);
}

#[test]
fn adamw_goes_on_with_other_ranks() {
    assert_unbroken(adam);
}

#[test]
fn sgd_goes_on_with_other_ranks() {
    assert_unbroken(|params| Sgd::new(params, 0.05).momentum(0.9));
}

/// The folder holds the first ten steps of [`train`] on 3 ranks. It is never to be written again.
/// The losses are an unbroken run's, and follow from every stored value and the generator.
#[test]
fn version_1_still_opens() {
    const NEXT_LOSSES: [f64; 4] =
        [1.2361330896733635, 0.7433500785251232, 1.398091972431363, 0.4897166327624117];
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1");
    let folder = tempdir().unwrap();
    for file in super::files(&fixture) {
        std::fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    assert_close(&train(folder.path(), 2, 10..13, adam), &NEXT_LOSSES, 1e-9);
}

#[test]
fn sub_meshes_go_on_drawing() {
    let draw = |mesh: &Mesh| {
        Result::<_>::Ok(values(&ShardTensor::rand(0f64, 1., 3, mesh, &[Replicate])?.to_local()?))
    };
    let row = |world: &World| {
        Mesh::new(world, &[("stage", 2), ("rows", world.size() / 2)])?.sub_mesh(&["rows"])
    };
    // Rows that have drawn alike can change their size. Others need the same ranks.
    for (extra, ranks) in [(0, 6), (1, 4)] {
        let folder = tempdir().unwrap();
        let unbroken = launcher(4).run(|world| {
            for _ in 0..2 + extra * (world.rank() / 2) {
                draw(&row(world)?)?;
            }
            checkpoint::save(&folder, world, 0, &[])?;
            Ok([draw(&row(world)?)?, draw(&world.mesh())?])
        });
        let unbroken = unbroken.unwrap();
        on_threads(ranks, |world| {
            checkpoint::resume(&folder, world, &mut [])?;
            let next = [draw(&row(world)?)?, draw(&world.mesh())?];
            assert_eq!(next, unbroken[world.rank() / (ranks / 2) * 2]);
            Ok(())
        });
    }
}

#[test]
fn another_model_is_refused_and_left_as_it_was() {
    let folder = tempdir().unwrap();
    on_threads(2, |world| {
        let mesh = world.mesh();
        let model = |seed, widths: &[usize], dtype| {
            let weights = Weights::seeded(seed, &mesh).to_dtype(dtype);
            Mlp::new(widths, &weights).map(|_| weights)
        };
        let first = |weights: &Weights| weights.params()[0].tensor().full_tensor();
        let weights = model(0, &[2, 3, 3], DType::F32)?;
        let extra = ("extra", ShardTensor::from_full(&counting(0, &[2]), &mesh, &[Shard(0)])?);
        checkpoint::save(&folder, world, 1, &[&weights, &adam(weights.params()), &extra])?;
        for (widths, dtype, message) in [
            (
                &[2, 3, 4][..],
                DType::F32,
                "\"2.weight\" is f32 [3, 3] in the checkpoint, but f32 [4, 3]",
            ),
            (&[2, 3, 3], DType::F64, "but f64 [3, 2]"),
            (&[2, 3, 3, 3], DType::F32, "has no \"4.weight\""),
            (&[2, 3], DType::F32, "has \"2.bias\", but this program does not"),
            (&[2, 3, 3], DType::F32, "has \"extra\", but"),
        ] {
            let mut other = model(1, widths, dtype)?;
            let before = first(&other)?;
            assert_fails(checkpoint::resume(&folder, world, &mut [&mut other]), &[message]);
            assert_same(&first(&other)?, &before);
        }
        let mut deeper = model(1, &[2, 3, 3, 3], DType::F32)?;
        let mut optimizer = adam(deeper.params());
        let both = checkpoint::resume(&folder, world, &mut [&mut deeper, &mut optimizer]);
        assert_fails(both, &["has no \"4.weight\""]);

        let mut other = model(1, &[2, 3, 3], DType::F32)?;
        let (mut sgd, saved) = (Sgd::new(other.params(), 0.1), Checkpoint::open(&folder, world)?);
        assert_fails(saved.restore(&mut [&mut other, &mut sgd]), &["has no \"optimizer.sgd"]);
        saved.restore(&mut [&mut other])?;
        assert_same(&first(&other)?, &first(&weights)?);
        Ok(())
    });
}

#[test]
fn half_precision_keeps_its_wide_moments() {
    let folder = tempdir().unwrap();
    on_threads(2, |world| {
        let start = ShardTensor::ones(3, DType::BF16, &world.mesh(), &[Shard(0)])?;
        let step = |param: &Param, optimizer: &mut AdamW| {
            optimizer.backward_step(&param.tensor().sqr()?.sum_all()?)?;
            param.tensor().full_tensor()
        };
        let [old, mut new] = [Param::new("p", &start)?, Param::new("p", &start)?];
        let [mut first, mut second] = [&old, &new].map(|param| adam(vec![param.clone()]));
        step(&old, &mut first)?;
        checkpoint::save(&folder, world, 1, &[&old, &first])?;
        checkpoint::resume(&folder, world, &mut [&mut new, &mut second])?;
        assert_same(&step(&new, &mut second)?, &step(&old, &mut first)?);
        Ok(())
    });
}

#[test]
fn a_sub_mesh_goes_on_drawing_when_it_becomes_the_world_and_back() {
    let folder = tempfile::tempdir().unwrap();
    let draw = |world: &shardtensor::World| {
        let mesh = shardtensor::Mesh::new(world, &[("data", world.size() / 2), ("rows", 2)])?;
        let x = ShardTensor::rand(0f64, 1., 4, &mesh.sub_mesh(&["rows"])?, &[Shard(0)])?;
        Result::<_>::Ok(values(&x.full_tensor()?))
    };
    let resumed = [4, 2, 4].map(|ranks| {
        let job = launcher(ranks).run(|world| {
            checkpoint::resume(&folder, world, &mut [])?;
            let drawn = draw(world)?;
            checkpoint::save(&folder, world, 0, &[]).map(|()| drawn)
        });
        job.unwrap().swap_remove(0)
    });
    let unbroken = launcher(2).run(|world| Ok([draw(world)?, draw(world)?, draw(world)?]));
    assert_eq!(resumed, unbroken.unwrap()[0]);
}

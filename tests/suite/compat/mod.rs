//! The same model code on candle and on `compat`. `.ci/models` does that for candle's own models.

mod whole {
    use shardtensor::{candle, candle_nn};
    include!("models.rs");
}

mod sharded {
    use shardtensor::compat::{candle, candle_nn};
    include!("models.rs");
}

use std::collections::HashMap;

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::candle_nn::{self, Optimizer as _, VarBuilder, VarMap};
use shardtensor::nn::{Optimizer, Sgd, Weights};
use shardtensor::testing::sample;
use shardtensor::{Error, Mesh, Result, ShardTensor, compat};

use crate::common::{assert_close, assert_fails, launcher, on_ranks, values};

/// An input, and a value above zero for each weight that `build` asks for, with a copy of those.
fn start<T>(
    build: impl Fn(&Tensor, VarBuilder) -> T,
) -> Result<(Tensor, VarMap, HashMap<String, Tensor>)> {
    let (x, map) = (sample(&[2, 4, 6, 8], 1).to_dtype(DType::F32)?, VarMap::new());
    build(&x, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu));
    let mut copy = HashMap::new();
    for (name, var) in map.data().lock().unwrap().iter() {
        let value = sample(var.dims(), name.bytes().map(u64::from).sum())
            .affine(0.4, 0.5)?
            .to_dtype(DType::F32)?;
        var.set(&value)?;
        copy.insert(name.clone(), value);
    }
    Ok((x, map, copy))
}

fn load(tensors: &HashMap<String, Tensor>, mesh: &Mesh) -> Weights<'static> {
    Weights::from_builder(VarBuilder::from_tensors(tensors.clone(), DType::F32, &Device::Cpu), mesh)
}

#[test]
fn every_layer_gives_candles_output_on_any_split() -> Result<()> {
    let (x, map, tensors) = start(|x, vb| whole::outputs(x, vb).unwrap())?;
    let expected = whole::outputs(&x, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    launcher(3).strict(true).run(|world| {
        for dim in 0..4 {
            let x = ShardTensor::from_full(&x, &world.mesh(), &[Shard(dim)])?;
            let found = sharded::outputs(&x.into(), load(&tensors, &world.mesh()).into())?;
            for ((name, found), (_, expected)) in found.into_iter().zip(&expected) {
                let found = ShardTensor::from(found).full_tensor()?;

                let gap = found.sub(expected)?.abs()?.max_all()?.to_scalar::<f32>()?;
                let size = expected.abs()?.max_all()?.to_scalar::<f32>()?;
                assert!(gap < 1e-5 * size, "{name} on dim {dim} is off by {gap}");
            }
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_model_trains_as_under_candle() -> Result<()> {
    let (x, map, tensors) = start(|_, vb| whole::Classifier::new(vb).unwrap())?;
    let model = whole::Classifier::new(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    let (mut optimizer, mut expected) = (candle_nn::SGD::new(map.all_vars(), 0.5)?, Vec::new());
    for _ in 0..5 {
        let loss = model.loss(&x, true)?;
        optimizer.backward_step(&loss)?;
        expected.extend([values(&loss), values(&model.loss(&x, false)?)].concat());
    }
    on_ranks(&[1, 3], |world| {
        let weights = load(&tensors, &world.mesh());
        let model = sharded::Classifier::new((&weights).into())?;
        let x = ShardTensor::from_full(&x, &world.mesh(), &[Shard(2)])?.into();
        let (mut optimizer, mut losses) = (Sgd::new(weights.params(), 0.5), Vec::new());
        for _ in 0..5 {
            let loss = model.loss(&x, true)?;
            optimizer.backward_step(&(&loss).into())?;
            losses.extend(
                [loss.to_scalar::<f32>()?, model.loss(&x, false)?.to_scalar()?].map(f64::from),
            );
        }
        assert_close(&losses, &expected, 1e-5);
        Ok(())
    });
    Ok(())
}

#[test]
fn errors_keep_their_kind_and_say_what_to_do() {
    use compat::candle::{Device, Tensor};

    on_ranks(&[2], |world| {
        let made = |device: &Device| Tensor::new(1f32, device).map_err(Error::from);
        assert_fails(made(&Device::Cpu), &["Device::Cpu", "x.device()"]);
        let x = Tensor::ones((2, 3), DType::F32, &world.mesh().into())?;
        drop(Tensor::ones(1, DType::F32, &world.mesh().into())?);
        for device in [&Device::Cpu, x.device()] {
            assert!(ShardTensor::from(x.broadcast_add(&made(device)?)?).sharding().is_replicated());
        }
        let error = Error::from(x.matmul(&x).unwrap_err());
        assert!(matches!(error, Error::Invalid { op: "matmul", .. }), "{error}");
        let other = Mesh::new(world, &[("a", 1), ("b", world.size())])?;
        assert_fails(x.to_device(&other.into()).map_err(Error::from), &["to_device", "send_to"]);
        let vb = compat::candle_nn::VarBuilder::from(load(&HashMap::new(), &world.mesh()));
        assert_fails(vb.pp("a").get(3, "b").map_err(Error::from), &["cannot load", "a.b"]);
        Ok(())
    });
}

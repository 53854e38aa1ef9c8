//! Mixed precision, and loss scaling.

use shardtensor::Placement::Shard;
use shardtensor::candle::DType::{BF16, F16, F32, F64};
use shardtensor::data::Loader;
use shardtensor::graph::Graph;
use shardtensor::nn::{self, Activation, Init, LossScaler, Module, Optimizer, Sgd, Weights, loss};
use shardtensor::{Precision, Result, ShardTensor, autocast, checkpoint, grad, trace};

use super::{all, clouds};
use crate::common::{assert_close, assert_fails, on_ranks, on_threads};

#[test]
fn products_narrow_sums_widen_and_the_rest_promote() {
    on_ranks(&[1, 3], |world| {
        let x = ShardTensor::rand(0f32, 1., (6, 6), &world.mesh(), &[Shard(0)])?;
        for (precision, narrow) in [(Precision::BF16, BF16), (Precision::F16, F16)] {
            autocast(precision, || {
                let (y, wide) = (x.matmul(&x)?, x.to_dtype(F64)?);
                let results = [
                    y.gelu()?,
                    y.softmax(1)?,
                    (&y + &y)?,
                    (&y + &x)?,
                    y.sum(0)?,
                    y.exp()?,
                    loss::mse(&y, &y)?,
                    wide.matmul(&wide)?,
                ];
                assert_eq!(
                    results.map(|y| y.dtype()),
                    [narrow, narrow, narrow, F32, F32, F32, F32, F64]
                );
                assert_eq!(autocast(Precision::F32, || x.matmul(&x))?.dtype(), F32);
                Result::<()>::Ok(())
            })?;
            assert_fails(x.add(&x.to_dtype(narrow)?), &["dtypes", "differ"]);
        }
        assert_fails("f64".parse::<Precision>(), &["\"f64\"", "bf16"]);
        Ok(())
    });
}

#[test]
fn every_layer_has_nearly_its_f32_gradients() {
    on_ranks(&[1, 3], |world| {
        let (mesh, weights) = (world.mesh(), Weights::seeded(0, &world.mesh()));
        let ids = ShardTensor::arange(0i64, 24, &mesh, &[Shard(0)])?;
        let graph = Graph::from_edges(&ids.roll(5, 0)?, &(&ids / 2.)?, 24)?;
        let x = ShardTensor::randn(0f32, 1., (24, 8), &mesh, &[Shard(0)])?.requires_grad();
        let image = x.t()?.reshape((1, 8, 6, 4))?.detach();
        let net =
            nn::MeshGraphNet::new(8, 8, 8, 8, 2, &weights.pp("net"))?.activation(Activation::Silu);
        let grid = nn::Sequential::new()
            .add(nn::Conv2d::new(8, 8, 3, nn::ConvOptions::new().padding(1), &weights.pp("conv"))?)
            .add(nn::GroupNorm::new(2, 8, 1e-5, &weights.pp("group"))?)
            .add(nn::SpectralConv::new(8, 8, &[2, 2], &weights.pp("spectral"))?)
            .add(nn::BatchNorm::new(8, 1e-5, &weights.pp("batch"))?);
        let (gcn, gat) = (
            nn::GcnConv::new(8, 8, &weights.pp("gcn"))?,
            nn::GatConv::new(8, 4, 2, &weights.pp("gat"))?,
        );
        let (sage, attention) = (
            nn::SageConv::new(8, 8, &weights.pp("sage"))?,
            nn::SelfAttention::new(8, 2, &weights.pp("attention"))?,
        );
        let models: [&dyn Fn() -> Result<ShardTensor>; 6] = [
            &|| net.forward(&graph, &x, &x),
            &|| net.clone().recompute(true).forward(&graph, &x, &x),
            &|| Ok(grad(&net.forward(&graph, &x, &x)?, &[&x])?.remove(0)),
            &|| grid.forward(&image)?.sin(),
            &|| sage.forward(&graph, &gat.forward(&graph, &gcn.forward(&graph, &x)?)?, &x),
            &|| attention.forward(&x.unsqueeze(0)?),
        ];
        for model in models {
            let gradients = |precision| {
                let found = autocast(precision, || model()?.sqr()?.sum_all()?.backward())?;
                let found = Vec::from_iter(
                    weights.params().into_iter().filter_map(|param| found.get(&param).cloned()),
                );
                assert!(found.iter().all(|gradient| gradient.dtype() == F32));
                Result::<_>::Ok(Vec::from_iter(found.iter().flat_map(all)))
            };
            let exact = gradients(Precision::F32)?;
            for (precision, tolerance) in [(Precision::BF16, 8e-2), (Precision::F16, 1e-2)] {
                let (found, profile) = trace::profile(|| gradients(precision));
                assert!(profile.rows().iter().any(|row| row.op == "to_dtype"));
                let found = found?;
                assert_ne!(found, exact);
                assert_close(&found, &exact, tolerance);
            }
        }
        Ok(())
    });
}

#[test]
fn scaling_saves_small_gradients_and_all_ranks_skip_an_overflow() {
    let folder = tempfile::tempdir().unwrap();
    on_threads(4, |world| {
        let mesh = world.replicas(2)?;
        let weight = Weights::seeded(0, &mesh).sharded(&[Shard(0)]).get(
            (2, 1),
            "weight",
            Init::Const(1.),
        )?;
        let ones = ShardTensor::ones((1, 1), F32, &mesh, mesh.replicated())?;
        let params = [weight.clone()];
        // Only one rank of one replica has the large factor.
        let step = |loader: &mut Loader<(usize, ShardTensor)>, factors: [f64; 2]| {
            loader.backward(&params, |(index, _)| {
                let y = weight.tensor().matmul(&ones)?.to_dtype(F32)?;
                y.narrow(0, 1, 1)?.sum_all()? * factors[index]
            })
        };
        let new = || Result::<_>::Ok(Loader::new(clouds(2, &mesh), 2)?.precision(Precision::F16));
        let mut loader = new()?;
        let tiny = step(&mut loader, [1e-8; 2])?;
        assert_close(&all(tiny.gradients.get(&weight).unwrap()), &[0., 1e-8], 1e-3);
        // Half of 10 times the scale is within f16 once that has halved three times.
        for _ in 0..3 {
            let skipped = step(&mut loader, [0., 10.])?;
            Sgd::new(params.to_vec(), 1.).step(&skipped.gradients)?;
            assert_eq!(
                (skipped.is_skipped, skipped.loss, all(&weight.tensor())),
                (true, 5., vec![1.; 2])
            );
        }
        checkpoint::save(&folder, world, 4, &[&loader])?;
        let mut resumed = new()?;
        checkpoint::resume(&folder, world, &mut [&mut resumed])?;
        let batch = step(&mut resumed, [0., 10.])?;
        assert_eq!(
            (batch.is_skipped, all(batch.gradients.get(&weight).unwrap())),
            (false, vec![0., 5.])
        );
        Ok(())
    });
}

#[test]
fn the_scale_grows_again_and_a_loss_that_is_never_finite_is_an_error() {
    on_threads(1, |world| {
        let weight = Weights::seeded(0, &world.mesh()).get(1, "weight", Init::Const(1.))?;
        let mut scaler = LossScaler::new();
        for _ in 0..2000 {
            assert_eq!(
                all(scaler.backward(&weight.tensor())?.unwrap().get(&weight).unwrap()),
                [1.]
            );
        }
        assert_eq!(scaler.scale(), 131_072.);
        let skips = (0..100).try_for_each(|_| {
            scaler.backward(&(weight.tensor() * f64::NAN)?).map(|found| assert!(found.is_none()))
        });
        assert_fails(skips, &["not finite at any scale"]);
        Ok(())
    });
}

#[test]
fn a_loader_takes_its_callers_precision_and_a_skipped_step_changes_no_statistic() {
    on_ranks(&[2], |world| {
        let mesh = world.replicas(2)?;
        let weights = Weights::seeded(0, &mesh);
        let layer = nn::Linear::new(4, 4, &weights.pp("layer"))?;
        let norm = nn::BatchNorm::new(4, 1e-5, &weights.pp("norm"))?;
        let (params, mut loader) = (weights.params(), Loader::new(clouds(2, &mesh), 2)?);
        let values = || Vec::from_iter(params.iter().flat_map(|param| all(&param.tensor())));
        let before = values();
        let overflow = |(_, x): (usize, ShardTensor)| {
            (x.to_dtype(F32)? * 1e6)?.apply(&layer)?.apply(&norm)?.sqr()?.mean_all()
        };
        assert!(autocast(Precision::F16, || loader.backward(&params, overflow))?.is_skipped);
        assert_eq!(values(), before);
        assert!(!loader.backward(&params, overflow)?.is_skipped);
        assert_ne!(values(), before);
        Ok(())
    });
}

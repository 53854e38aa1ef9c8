//! What the layers add to their ops.

use shardtensor::candle::DType;
use shardtensor::nn::{BatchNorm, Conv2d, ConvOptions, Module, SelfAttention, Weights};
use shardtensor::testing::{Checker, sample};
use shardtensor::{Boundary, ShardTensor, recompute};

use super::{assert_near, split};
use crate::common::on_ranks;

#[test]
fn batch_norm_updates_its_statistics_once_for_each_call_and_infers_by_them() {
    on_ranks(&[1, 3], |world| {
        let whole = sample(&[3, 2, 5], 1).affine(2., 7.)?;
        let weights = Weights::seeded(0, &world.mesh()).to_dtype(DType::F64);
        let layer = BatchNorm::new(2, 1e-5, &weights)?.momentum(0.5);
        let (x, again) = (split(&whole, world, 2)?.requires_grad(), layer.clone());
        let [y] = recompute([&x], move |[x]| Ok([again.forward(x)?]))?;
        y.sin()?.sum_all()?.backward()?;
        layer.forward(&x)?;

        let channels = whole.transpose(0, 1)?.flatten_from(1)?;
        let (mean, variance) = ((channels.mean(1)? * 0.75)?, channels.var(1)?.affine(0.75, 0.25)?);
        assert_near(&weights.params()[2].tensor(), &mean, 1e-13);
        assert_near(&weights.params()[3].tensor(), &variance, 1e-13);
        weights.set_training(false);
        let spread = (variance + 1e-5)?.sqrt()?.unsqueeze(1)?;
        assert_near(
            &layer.forward(&x)?,
            &whole.broadcast_sub(&mean.unsqueeze(1)?)?.broadcast_div(&spread)?,
            1e-13,
        );
        Ok(())
    });
}

#[test]
fn a_periodic_convolution_commutes_with_rolling() {
    on_ranks(&[3], |world| {
        let options = ConvOptions::new().padding(2).dilation(2).boundary(Boundary::Periodic);
        let layer =
            Conv2d::new(2, 3, 3, options, &Weights::seeded(0, &world.mesh()).to_dtype(DType::F64))?;
        let x = split(&sample(&[1, 2, 7, 5], 1), world, 2)?;
        let y = layer.forward(&x)?;
        assert_eq!(y.sharding(), x.sharding());
        assert_near(
            &layer.forward(&x.roll(3, 2)?.roll(1, 3)?)?,
            &y.full_tensor()?.roll(3, 2)?.roll(1, 3)?,
            1e-13,
        );
        Ok(())
    });
}

#[test]
fn causal_self_attention_ignores_later_tokens() {
    let attend = |x: &[ShardTensor]| {
        let weights = Weights::seeded(0, x[0].mesh()).to_dtype(DType::F64);
        SelfAttention::grouped(8, 4, 2, &weights)?.causal(true).forward(&x[0])
    };
    let whole = [sample(&[2, 7, 8], 1)];
    let all = Checker::new().ranks(&[4]).check(&whole, attend).unwrap().value;
    on_ranks(&[2], |world| {
        assert_near(
            &attend(&[split(&whole[0].narrow(1, 0, 4)?, world, 1)?])?,
            &all.narrow(1, 0, 4)?,
            1e-13,
        );
        Ok(())
    });
}

#[test]
fn self_attention_drops_weights_only_during_training() {
    on_ranks(&[2], |world| {
        let weights = Weights::seeded(0, &world.mesh()).to_dtype(DType::F64);
        let (layer, x) =
            (SelfAttention::new(4, 2, &weights)?, split(&sample(&[1, 6, 4], 1), world, 1)?);
        let options = shardtensor::ops::AttentionOptions::new().dropout(0.5);
        let is_plain = || {
            shardtensor::Result::<_>::Ok(
                layer
                    .forward_with(&x, &options)?
                    .eq(&layer.forward(&x)?)?
                    .min_all()?
                    .to_scalar::<u8>()?
                    == 1,
            )
        };
        assert!(!is_plain()?);
        weights.set_training(false);
        assert!(is_plain()?);
        Ok(())
    });
}

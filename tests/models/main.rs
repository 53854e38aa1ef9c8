//! Models of candle-transformers give candle's own output on 3 ranks, with the image or the tokens
//! split. `.ci/models.py` builds this beside `patched`, its copy of them on `compat`.

use std::path::Path;

use serde_json::json;
use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::candle_nn::{VarBuilder, VarMap};
use shardtensor::nn::Weights;
use shardtensor::testing::sample;
use shardtensor::{Error, Launcher, Result, ShardTensor, candle, compat, no_grad};

type Whole = fn(&Tensor, VarBuilder) -> candle::Result<Tensor>;
type Sharded = fn(
    &compat::candle::Tensor,
    compat::candle_nn::VarBuilder,
) -> candle::Result<compat::candle::Tensor>;

/// Compiles each body against candle's models and against the patched ones.
macro_rules! cases {
    ($($name:literal, $input:expr, |$x:ident, $vb:ident| $body:expr;)+) => {
        [$(($name, $input, {
            #[allow(unused_imports)]
            use {candle::Tensor, candle_transformers::models::*};
            (|$x, $vb| $body) as Whole
        }, {
            #[allow(unused_imports)]
            use {compat::candle::Tensor, patched::models::*};
            (|$x, $vb| $body) as Sharded
        })),+]
    };
}

/// A small transformer's settings, under the names of all these models.
macro_rules! config {
    () => {
        serde_json::from_value(json!({
            "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "hidden_act": "gelu",
            "max_position_embeddings": 32, "sliding_window": 7, "max_window_layers": 2,
            "use_sliding_window": true, "tie_word_embeddings": true, "attention_bias": true,
            "rope_theta": 1e4, "rms_norm_eps": 1e-5, "layer_norm_eps": 1e-5, "pad_token_id": 0,
            "hidden_dropout_prob": 0.1, "type_vocab_size": 2, "initializer_range": 0.02,
            "image_size": 40, "patch_size": 8, "num_channels": 3, "qkv_bias": true,
        }))
        .map_err(candle::Error::wrap)?
    };
}

/// Writes a value for each weight that the model asks for, of a size that keeps its input alive.
fn write_weights(model: Whole, input: &Tensor, path: &Path) -> Result<()> {
    let map = VarMap::new();
    model(input, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    for (name, var) in map.data().lock().unwrap().iter() {
        let (scale, mean) = match var.dims() {
            [_] if ["weight", "var", "gamma"].iter().any(|end| name.ends_with(end)) => (0.3, 1.),
            [_] => (0.1, 0.),
            dims => ((3. * dims[0] as f64 / var.elem_count() as f64).sqrt(), 0.),
        };
        let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(31) ^ u64::from(byte));
        var.set(&sample(var.dims(), seed).affine(scale, mean)?.to_dtype(DType::F32)?)?;
    }
    Ok(map.save(path)?)
}

/// How far two outputs are apart, as a fraction of the largest value.
fn gap(found: &Tensor, expected: &Tensor) -> Result<f32> {
    let largest = |x: &Tensor| x.abs()?.max_all()?.to_scalar::<f32>();
    Ok(largest(&found.sub(expected)?)? / largest(expected)?)
}

fn main() -> Result<()> {
    let image = &sample(&[1, 3, 40, 40], 1).to_dtype(DType::F32)?;
    let tokens = &sample(&[2, 11], 2).affine(25., 25.)?.to_dtype(DType::U32)?;
    let cases = cases! {
        "resnet", image, |x, vb| x.apply(&resnet::resnet18(10, vb)?);
        "convnext", image, |x, vb| x.apply(&convnext::convnext(&convnext::Config::atto(), 10, vb)?);
        "mobilenetv4", image, |x, vb| x.apply(&mobilenetv4::mobilenetv4(&mobilenetv4::Config::small(), 10, vb)?);
        "vit", image, |x, vb| vit::Model::new(&config!(), 10, vb)?.forward(x);
        "autoencoder", image, |x, vb| {
            let config = stable_diffusion::vae::AutoEncoderKLConfig {
                block_out_channels: vec![4, 8],
                latent_channels: 3,
                norm_num_groups: 2,
                ..Default::default()
            };
            stable_diffusion::vae::AutoEncoderKL::new(vb, 3, 3, config)?.decode(&x.avg_pool2d(4)?)
        };
        "bert", tokens, |x, vb| bert::BertModel::load(vb, &config!())?.forward(x, &x.zeros_like()?, Some(&x.gt(9u32)?));
        "llama", tokens, |x, vb| {
            let config = llama::LlamaConfig::into_config(config!(), false);
            let mut cache = llama::Cache::new(true, DType::F32, &config, x.device())?;
            let model = llama::Llama::load(vb, &config)?;
            let first = model.forward(x, 0, &mut cache)?;
            Tensor::cat(&[first, model.forward(&x.narrow(1, 3, 1)?, 11, &mut cache)?], 1)
        };
        "qwen2", tokens, |x, vb| qwen2::Model::new(&config!(), vb)?.forward(x, 0, None);
        "mistral", tokens, |x, vb| mistral::Model::new(&config!(), vb)?.forward(x, 0);
        "gemma", tokens, |x, vb| gemma::Model::new(false, &config!(), vb)?.forward(x, 0);
    };
    let path = Path::new("weights.safetensors");
    let load = || {
        Result::<_>::Ok(VarBuilder::from_buffered_safetensors(
            std::fs::read(path)?,
            DType::F32,
            &Device::Cpu,
        )?)
    };
    for (name, input, whole, sharded) in cases {
        write_weights(whole, input, path)?;
        let expected = whole(input, load()?)?;
        let gaps = Launcher::new().ranks(3).strict(true).run(|world| {
            let x = ShardTensor::from_full(input, &world.mesh(), &[Shard(input.rank() / 2)])?;
            let weights = Weights::from_builder(load()?, &world.mesh());
            let y = no_grad(|| sharded(&x.into(), weights.into()))?;
            gap(&ShardTensor::from(y).full_tensor()?, &expected)
        })?;
        // An output that ignored its input would agree all too easily.
        let moved = gap(&whole(&input.flip(&[input.rank() / 2])?, load()?)?, &expected)?;
        println!(
            "{name}: within {:.1e} of candle, whose output moves by {moved:.1e} if the input is flipped",
            gaps[0]
        );
        if !gaps.iter().all(|&gap| gap < 1e-4 && 100. * gap < moved) {
            return Err(Error::other(format!("{name} differs from candle by {gaps:?}")));
        }
    }
    Ok(())
}

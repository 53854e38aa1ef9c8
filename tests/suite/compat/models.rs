// Model code as it is written for candle. The parent module compiles it against candle and against
// `compat`, so the two must agree on every signature here.

use candle::{D, DType, IndexOp, Module, ModuleT, Result, Tensor};
use candle_nn::kv_cache::{ConcatKvCache, KvCache};
use candle_nn::{Activation, VarBuilder, ops, rotary_emb};

/// Each layer and function on `[2, 4, 6, 8]`, by its source.
pub fn outputs(x: &Tensor, vb: VarBuilder) -> Result<Vec<(&'static str, Tensor)>> {
    macro_rules! named {
        ($($output:expr),+ $(,)?) => { vec![$((stringify!($output), $output?)),+] };
    }
    let (device, line) = (x.device(), x.i((.., .., .., 0))?.contiguous()?);
    let strided =
        candle_nn::Conv2dConfig { padding: 1, stride: 2, groups: 2, ..Default::default() };
    let dilated = candle_nn::Conv1dConfig { dilation: 2, ..Default::default() };
    let longer = candle_nn::ConvTranspose1dConfig {
        stride: 2,
        output_padding: 1,
        groups: 2,
        ..Default::default()
    };
    let larger = candle_nn::ConvTranspose2dConfig { stride: 2, padding: 1, ..Default::default() };
    let conv = candle_nn::conv2d(4, 4, 3, strided, vb.pp("conv"))?;
    let norm = candle_nn::batch_norm(4, 1e-3, vb.pp("norm"))?;
    let bare = candle_nn::BatchNormConfig { affine: false, momentum: 0.5, ..Default::default() };
    let bare = candle_nn::batch_norm(4, bare, vb.pp("bare"))?;
    let angles = Tensor::arange(0f32, 48., device)?.reshape((2, 6, 4))?;
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let (mut cache, mut plain) = (KvCache::new(2, 4), ConcatKvCache::new(2));
    cache.append(x, x)?;
    plain.append(x, x)?;
    let vector = vb.get_with_hints(8, "vector", candle_nn::init::DEFAULT_KAIMING_UNIFORM)?;
    let ids = x.abs()?.clamp(0f32, 0.9f32)?.affine(5., 0.)?.to_dtype(DType::U32)?;
    let chain = candle_nn::seq().add(candle_nn::linear(8, 3, vb.pp("chain"))?).add_fn(|x| x.tanh());
    let mut outputs = named![
        x.apply(&conv),
        x.apply_t(&norm, true),
        x.apply_t(&norm, false),
        x.apply(&conv.absorb_bn(&norm)?),
        bare.forward_t(x, true)?.apply_t(&bare, false),
        line.apply(&candle_nn::conv1d(4, 3, 2, dilated, vb.pp("line"))?),
        line.apply(&candle_nn::conv_transpose1d(4, 6, 3, longer, vb.pp("longer"))?),
        x.apply(&candle_nn::conv_transpose2d_no_bias(4, 2, 3, larger, vb.pp("larger"))?),
        x.apply(&candle_nn::group_norm(2, 4, 1e-5, vb.pp("group"))?),
        x.apply(&candle_nn::layer_norm(8, 1e-2, vb.pp("layer"))?),
        x.apply(&candle_nn::layer_norm_no_bias(8, 1e-2, vb.pp("unbiased"))?),
        x.apply(&candle_nn::rms_norm(8, 1e-2, vb.pp("rms"))?),
        x.apply(&candle_nn::prelu(Some(4), vb.pp("prelu"))?),
        x.apply(&candle_nn::prelu(None, vb.pp("one"))?),
        ids.apply(&candle_nn::embedding(5, 3, vb.pp("table"))?),
        x.apply(&candle_nn::Linear::new(vector.unsqueeze(0)?, Some(vector.i(0)?))),
        chain.forward(x),
        x.apply(&candle_nn::func(|x| 1. - x)),
        x.apply_t(&candle_nn::Dropout::new(0.5), false),
        ops::softmax(x, 2),
        ops::log_softmax(x, 2),
        ops::softmax_last_dim(x),
        ops::selu(x, 1.6, 1.05),
        ops::rms_norm(x, &vector, 0.1),
        ops::layer_norm(x, &vector, &vector, 0.1),
        ops::pixel_shuffle(x, 2),
        ops::pixel_unshuffle(x, 2),
        ops::replication_pad2d(x, 1),
        rotary_emb::rope(x, &cos.i(0)?, &sin.i(0)?),
        rotary_emb::rope_i(x, &cos, &sin),
        rotary_emb::rope_thd(x, &cos.i(1)?, &sin.i(1)?),
        cache.append(&x.neg()?, x).map(|all| all.0),
        plain.append(x, &x.neg()?).map(|all| all.1),
        candle_nn::loss::mse(x, &x.sqr()?),
        candle_nn::loss::cross_entropy(&x.flatten_to(2)?, &ids.i((.., .., .., 0))?.flatten_all()?),
        x.maximum(&x.sin()?)? / (x.exp()? + 2.)? * x,
        x.i((1, &ids.i((0, 0, 0))?.minimum(3u32)?, 2..)),
        x.broadcast_add(&Tensor::new(&[[1f32], [2.], [3.], [4.], [5.], [6.]], device)?),
        Tensor::cat(&x.chunk(3, 2)?, D::Minus1)?.to_device(device),
        Tensor::from_vec(x.flatten_all()?.to_vec1::<f32>()?, x.shape(), device),
    ];
    use Activation::*;
    for activation in [
        Gelu,
        NewGelu,
        Relu,
        Relu2,
        Relu6,
        Silu,
        Sigmoid,
        HardSigmoid,
        Swiglu,
        Swish,
        Mish,
        HardSwish,
        Elu(0.5),
        LeakyRelu(0.1),
    ] {
        outputs.push(("an activation", (x * 8.)?.apply(&activation)?));
    }
    Ok(outputs)
}

pub struct Classifier {
    conv: candle_nn::Conv2d,
    norm: candle_nn::BatchNorm,
    shift: Tensor,
    head: candle_nn::Linear,
}

impl Classifier {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            conv: candle_nn::conv2d_no_bias(4, 5, 3, Default::default(), vb.pp("conv"))?,
            norm: candle_nn::batch_norm(5, 1e-5, vb.pp("norm"))?,
            shift: vb.get(5, "shift")?.to_dtype(DType::F32)?.to_device(vb.device())?,
            head: candle_nn::linear(5, 3, vb.pp("head"))?,
        })
    }

    pub fn loss(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let features = x.apply(&self.conv)?.apply_t(&self.norm, train)?.tanh()?.mean((2, 3))?;
        let logits = features.broadcast_add(&self.shift)?.apply(&self.head)?;
        candle_nn::loss::cross_entropy(&logits, &Tensor::new(&[2u32, 0], x.device())?)
    }
}

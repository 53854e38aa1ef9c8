//! Transolver (Wu and others, 2024). Each point belongs a little to each of a few *slices*, which
//! attend to each other. So only the slices' sums cross between ranks, however many points there are.

use shardtensor::nn::{Activation, Dropout, Init, LayerNorm, Linear, Mlp, Module, Param, Weights};
use shardtensor::{Result, ShardTensor};

const HEADS: usize = 4;

pub struct Transolver {
    encoder: Mlp,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

struct Block {
    norms: [LayerNorm; 2],
    /// What a point shows to choose its slices, and what it gives them.
    key: Linear,
    value: Linear,
    slices: Linear,
    temperature: Param,
    qkv: Linear,
    out: Linear,
    mlp: Mlp,
    dropout: Dropout,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub width: usize,
    pub slices: usize,
    pub layers: usize,
    pub dropout: f64,
}

impl Transolver {
    pub fn new(inputs: usize, outputs: usize, size: Size, weights: &Weights) -> Result<Self> {
        let (width, block) =
            (size.width, |layer| Block::new(size, &weights.pp("blocks").pp(layer)));
        Ok(Self {
            encoder: Mlp::new(&[inputs, 2 * width, width], &weights.pp("encoder"))?
                .activation(Activation::Gelu),
            blocks: (0..size.layers).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::new(width, 1e-5, &weights.pp("norm"))?,
            head: Linear::new(width, outputs, &weights.pp("head"))?,
        })
    }
}

impl Module for Transolver {
    fn forward(&self, points: &ShardTensor) -> Result<ShardTensor> {
        let x = self
            .blocks
            .iter()
            .try_fold(self.encoder.forward(points)?, |x, block| block.forward(&x))?;
        self.head.forward(&self.norm.forward(&x)?)
    }
}

impl Block {
    fn new(Size { width, slices, dropout, .. }: Size, weights: &Weights) -> Result<Self> {
        let (each, norm) = (width / HEADS, |name| LayerNorm::new(width, 1e-5, &weights.pp(name)));
        Ok(Self {
            norms: [norm("norm1")?, norm("norm2")?],
            key: Linear::new(width, width, &weights.pp("key"))?,
            value: Linear::new(width, width, &weights.pp("value"))?,
            slices: Linear::new(each, slices, &weights.pp("slices"))?,
            temperature: weights.get((HEADS, 1, 1), "temperature", Init::Const(0.5))?,
            qkv: Linear::without_bias(each, 3 * each, &weights.pp("qkv"))?,
            out: Linear::new(width, width, &weights.pp("out"))?,
            mlp: Mlp::new(&[width, 2 * width, width], &weights.pp("mlp"))?
                .activation(Activation::Gelu),
            dropout: Dropout::new(dropout, &weights.pp("dropout")),
        })
    }

    fn attend(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let (points, width) = x.dims2()?;
        let by_head = |layer: &Linear| {
            layer.forward(x)?.reshape((points, HEADS, width / HEADS))?.transpose(0, 1)
        };
        let logits = self.slices.forward(&by_head(&self.key)?)?;
        let shares = logits.broadcast_div(&self.temperature.tensor())?.softmax(2)?;
        let sums = shares.t()?.matmul(&by_head(&self.value)?)?;
        let tokens = sums.broadcast_div(&(shares.sum(1)? + 1e-5)?.unsqueeze(2)?)?;
        let qkv = self.qkv.forward(&tokens)?.unsqueeze(0)?.chunk(3, 3)?;
        let tokens = qkv[0].scaled_dot_product_attention(&qkv[1], &qkv[2], false, None)?;
        self.out.forward(
            &shares.matmul(&tokens.squeeze(0)?)?.transpose(0, 1)?.reshape((points, width))?,
        )
    }
}

impl Module for Block {
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let x = (self.dropout.forward(&self.attend(&self.norms[0].forward(x)?)?)? + x)?;
        self.dropout.forward(&self.mlp.forward(&self.norms[1].forward(&x)?)?)? + x
    }
}

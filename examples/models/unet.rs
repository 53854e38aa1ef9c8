//! A U-Net. Nothing in it knows how the image is split.

use shardtensor::nn::{Conv2d, ConvOptions, GroupNorm, Module, Sequential, Weights};
use shardtensor::{Result, ShardTensor};

pub struct UNet {
    down: Vec<Sequential>,
    /// From the deepest level to the first.
    up: Vec<(Conv2d, Sequential)>,
    head: Conv2d,
}

fn block(inputs: usize, outputs: usize, weights: &Weights) -> Result<Sequential> {
    let same = ConvOptions::new().padding(1).bias(false);
    [(0, inputs), (3, outputs)].into_iter().try_fold(Sequential::new(), |block, (at, inputs)| {
        Ok(block
            .add(Conv2d::new(inputs, outputs, 3, same, &weights.pp(at))?)
            .add(GroupNorm::new(4, outputs, 1e-5, &weights.pp(at + 1))?)
            .add(ShardTensor::relu))
    })
}

impl UNet {
    /// From `inputs` channels to one. Each level has half the resolution and twice the channels.
    pub fn new(inputs: usize, base: usize, levels: usize, weights: &Weights) -> Result<Self> {
        let down = (0..levels).map(|level| {
            let inputs = if level == 0 { inputs } else { base << (level - 1) };
            block(inputs, base << level, &weights.pp("down").pp(level))
        });
        let up = (0..levels - 1).rev().map(|level| {
            let (width, weights) = (base << level, weights.pp("up").pp(level));
            let double = ConvOptions::new().stride(2).transposed(0);
            Ok((
                Conv2d::new(2 * width, width, 2, double, &weights.pp(0))?,
                block(2 * width, width, &weights.pp(1))?,
            ))
        });
        Ok(Self {
            down: down.collect::<Result<_>>()?,
            up: up.collect::<Result<_>>()?,
            head: Conv2d::new(base, 1, 1, ConvOptions::new(), &weights.pp("head"))?,
        })
    }
}

impl Module for UNet {
    fn forward(&self, image: &ShardTensor) -> Result<ShardTensor> {
        let (mut x, mut skips) = (self.down[0].forward(image)?, Vec::new());
        for block in &self.down[1..] {
            skips.push(x.clone());
            x = block.forward(&x.max_pool2d(2)?)?;
        }
        for ((double, block), skip) in self.up.iter().zip(skips.into_iter().rev()) {
            // Pooling may have moved the edges of the shares. `cat` realigns the two.
            x = block.forward(&ShardTensor::cat(&[skip, double.forward(&x)?], 1)?)?;
        }
        self.head.forward(&x)
    }
}

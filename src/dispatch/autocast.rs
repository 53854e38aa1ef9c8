//! Mixed precision: ops convert their inputs, so that a model in f32 runs its products in 16 bits.

use std::cell::Cell;
use std::str::FromStr;

use candle_core::DType;

use crate::error::{Error, Result};
use crate::tensor::ShardTensor;

thread_local! {
    static PRECISION: Cell<Precision> = const { Cell::new(Precision::F32) };
}

/// The dtype in which products run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// No op converts anything.
    #[default]
    F32,
    /// It has the range of f32.
    BF16,
    /// It has more digits, but needs a [`LossScaler`](crate::nn::LossScaler).
    F16,
}

/// What an op does to its inputs under [`autocast`]. Integers and f64 always stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cast {
    /// To f32 if their dtypes differ.
    Promote,
    /// To 16 bits, as for a product.
    Narrow,
    /// To f32, as for a sum, or a result that may be beyond 16 bits.
    Widen,
    /// Nothing.
    Never,
}

/// Runs `f` in mixed precision. Products convert their inputs to 16 bits, sums to f32, and other ops
/// to f32 if those differ. Weights and their gradients stay in f32. Does not communicate.
///
/// ```
/// # use shardtensor::nn::{Linear, Module, Weights};
/// # use shardtensor::{Launcher, Placement::Shard, Precision, ShardTensor, autocast, candle::DType};
/// Launcher::new().ranks(2).run(|world| {
///     let layer = Linear::new(4, 2, &Weights::seeded(0, &world.mesh()))?;
///     let x = ShardTensor::rand(0f32, 1., (10, 4), &world.mesh(), &[Shard(0)])?;
///     let y = autocast(Precision::BF16, || layer.forward(&x))?;
///     assert_eq!(y.dtype(), DType::BF16);
///     assert_eq!(y.backward()?.get(layer.weight()).unwrap().dtype(), DType::F32);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub fn autocast<T>(precision: Precision, f: impl FnOnce() -> T) -> T {
    struct Outer(Precision);
    impl Drop for Outer {
        fn drop(&mut self) {
            PRECISION.set(self.0);
        }
    }
    let _outer = Outer(PRECISION.replace(precision));
    f()
}

impl Precision {
    pub(crate) fn current() -> Self {
        PRECISION.get()
    }

    /// The inputs as an op takes them, unless that is as they are.
    #[track_caller]
    pub(super) fn convert(
        self,
        cast: Cast,
        inputs: &[&ShardTensor],
    ) -> Result<Option<Vec<ShardTensor>>> {
        let takes_part = |dtype: &DType| matches!(dtype, DType::F32 | DType::BF16 | DType::F16);
        let dtypes = || inputs.iter().map(|input| input.dtype()).filter(takes_part);
        let dtype = match (cast, self) {
            (Cast::Never, _) | (_, Self::F32) => return Ok(None),
            (Cast::Narrow, Self::BF16) => DType::BF16,
            (Cast::Narrow, Self::F16) => DType::F16,
            (Cast::Promote, _) if dtypes().all(|dtype| Some(dtype) == dtypes().next()) => {
                return Ok(None);
            }
            _ => DType::F32,
        };
        let mut converted = Vec::new();
        for &input in inputs {
            converted.push(if takes_part(&input.dtype()) {
                input.to_dtype(dtype)?
            } else {
                input.clone()
            });
        }
        Ok(Some(converted))
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "bf16" => Ok(Self::BF16),
            "f16" => Ok(Self::F16),
            _ => Err(Error::invalid("precision", format!("{text:?} is not f32, bf16 or f16"))),
        }
    }
}

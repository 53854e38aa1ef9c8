//! In place of the crate `candle-core`. What holds no tensor is candle's own.

mod create;
mod device;
mod methods;
mod module;
mod operators;
mod tensor;

pub use candle_core::{
    Context, D, DType, Error, FloatDType, IntDType, NdArray, Result, Shape, ToUsize2, WithDType,
    bail, conv, error, op, shape, utils,
};
pub use device::Device;
pub use methods::IndexOp;
pub use module::{Module, ModuleT};
pub use tensor::Tensor;

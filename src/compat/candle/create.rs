//! Tensors that are made on a device, and so replicated on its mesh.

use candle_core::shape::ShapeWithOneHole;
use candle_core::{DType, Error, FloatDType, NdArray, Result, Shape, WithDType};

use super::device::Device;
use super::tensor::Tensor;
use crate::tensor::ShardTensor;

macro_rules! generated {
    ($($name:ident $(<$T:ident: $Bound:ident>)? ($($argument:ident: $type:ty),+);)+) => {$(
        pub fn $name$(<$T: $Bound>)?($($argument: $type,)+ device: &Device) -> Result<Self> {
            let mesh = &device.mesh()?;
            Ok(ShardTensor::$name($($argument,)+ mesh, mesh.replicated())?.into())
        }
    )+};
}

macro_rules! uploaded {
    ($($name:ident <$T:ident: $Bound:ident> ($($argument:ident: $type:ty),+);)+) => {$(
        #[track_caller]
        pub fn $name<$T: $Bound>($($argument: $type,)+ device: &Device) -> Result<Self> {
            let whole = candle_core::Tensor::$name($($argument,)+ &candle_core::Device::Cpu)?;
            let mesh = &device.mesh()?;
            Ok(ShardTensor::from_full(&whole, mesh, mesh.replicated())?.into())
        }
    )+};
}

impl Tensor {
    generated! {
        zeros(shape: impl Into<Shape>, dtype: DType);
        ones(shape: impl Into<Shape>, dtype: DType);
        full<T: WithDType>(value: T, shape: impl Into<Shape>);
        eye(n: usize, dtype: DType);
        tril2(n: usize, dtype: DType);
        triu2(n: usize, dtype: DType);
        arange<T: WithDType>(start: T, end: T);
        arange_step<T: WithDType>(start: T, end: T, step: T);
        rand<T: FloatDType>(low: T, high: T, shape: impl Into<Shape>);
        randn<T: FloatDType>(mean: T, std: T, shape: impl Into<Shape>);
    }

    uploaded! {
        new<A: NdArray>(array: A);
        from_vec<T: WithDType>(data: Vec<T>, shape: impl ShapeWithOneHole);
        from_slice<T: WithDType>(data: &[T], shape: impl ShapeWithOneHole);
        from_iter<T: WithDType>(data: impl IntoIterator<Item = T>);
    }
}

macro_rules! scalars {
    ($($type:ty),+) => {$(
        impl TryFrom<$type> for Tensor {
            type Error = Error;

            fn try_from(value: $type) -> Result<Self> {
                Self::full(value, (), &Device::Cpu)
            }
        }
    )+};
}

scalars!(u8, u32, i64, half::bf16, half::f16, f32, f64);

//! Arithmetic, comparison and selection between tensors of one shape.

use candle_core::op::CmpOp;
use candle_core::{DType, Tensor};

use super::check::{check, numbers};
use super::copy::SIZES;
use super::cuda::{Gpu, sized, typed};
use super::elementwise::{map, map_floats};
use super::fill::repeated;
use super::host::{byte_len, with_accumulator, with_number};
use super::ids::tensor_ids;
use super::kernel::{Kernel, movable};
use super::memory::{Sink, check_allocation};
use super::number::{Number, no_arithmetic};
use super::reduce::reduce;
use crate::error::{Error, Result};
use crate::sharding::ReduceOp;

/// In the order of `kernels/binary.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Minimum,
    Maximum,
    /// Of floats.
    Pow,
}

impl Binary {
    pub fn apply(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if self == Self::Div && a.dtype().is_int() && has_zero(b)? {
            return Err(Error::data("div", "an integer was divided by zero"));
        }
        Arithmetic { op: self, sides: [a.clone(), b.clone()] }.run(a.device())
    }

    /// With a number on the right, which is not zero if it divides.
    pub fn with_number(self, a: &Tensor, b: i64) -> Result<Tensor> {
        Arithmetic { op: self, sides: [a.clone(), repeated(b, a)?] }.run(a.device())
    }

    fn run<T: Number>(self, a: &[T], b: &[T], output: &mut Sink<T>) {
        match self {
            Self::Add => output.zip(a, b, T::plus),
            Self::Sub => output.zip(a, b, T::minus),
            Self::Mul => output.zip(a, b, T::times),
            Self::Div => output.zip(a, b, T::over),
            Self::Minimum => output.zip(a, b, T::lesser),
            Self::Maximum => output.zip(a, b, T::greater),
            Self::Pow => output.zip(a, b, |a, b| T::from_f64(a.to_f64().powf(b.to_f64()))),
        };
    }
}

fn has_zero(x: &Tensor) -> Result<bool> {
    let (zeros, dims) = (compare(x, &repeated(0u8, x)?, CmpOp::Eq)?, Vec::from_iter(0..x.rank()));
    Ok(tensor_ids(&reduce(&zeros, &dims, ReduceOp::Max, 1.)?)? == [1])
}

struct Arithmetic {
    op: Binary,
    sides: [Tensor; 2],
}
movable!(Arithmetic { sides });

impl Kernel for Arithmetic {
    const NAME: &str = "binary";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { op, sides: [a, b] } = &self;
        match a.dtype() {
            DType::BF16 | DType::F16 => map_floats::<f32, 2>([a, b], &|[a, b], y| op.run(a, b, y)),
            dtype => {
                with_accumulator!(dtype, T => map::<T, T, 2>([a, b], &|[a, b], y| op.run(a, b, y)),
                else Err(no_arithmetic(dtype)))
            }
        }
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { op, sides: [a, b] } = &self;
        // SAFETY: the fields of `binary` in `kernels/binary.cu`.
        unsafe { gpu.map(&typed("binary", a.dtype()), &[&(*op as usize)], [a, b], a.dtype()) }
    }
}

check!(Arithmetic, |trial| {
    use Binary::*;
    for dtype in numbers() {
        for [a, b] in trial.views(dtype)? {
            for op in [Add, Sub, Mul, Minimum, Maximum] {
                trial.exact(format_args!("{op:?}"), &op.apply(&a, &b)?)?;
            }
            let nonzero = |uniform: f64| {
                if uniform < 0.3 && dtype.is_float() { 0. } else { 1. + 9. * uniform }
            };
            let divisor = trial.draw(a.dims(), dtype, nonzero)?;
            trial.exact("Div", &Div.apply(&a, &divisor)?)?;
            trial.exact("Div by -1", &Div.with_number(&a, -1)?)?;
            if dtype.is_float() {
                let base = trial.random(a.dims(), dtype)?;
                let exponent =
                    trial.draw(a.dims(), dtype, |uniform| (8. * uniform).floor() / 2.)?;
                trial.close("Pow", &Pow.apply(&base, &exponent)?)?;
            }
        }
    }
    Ok(())
});

/// 1 where the comparison holds and 0 elsewhere, as u8.
pub(crate) fn compare(a: &Tensor, b: &Tensor, op: CmpOp) -> Result<Tensor> {
    Compare { op, sides: [a.clone(), b.clone()] }.run(a.device())
}

struct Compare {
    op: CmpOp,
    sides: [Tensor; 2],
}
movable!(Compare { sides });

impl Kernel for Compare {
    const NAME: &str = "compare";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        fn run<T: Number>(op: CmpOp, a: &[T], b: &[T], output: &mut Sink<u8>) {
            match op {
                CmpOp::Eq => output.zip(a, b, |a, b| u8::from(a == b)),
                CmpOp::Ne => output.zip(a, b, |a, b| u8::from(a != b)),
                CmpOp::Lt => output.zip(a, b, |a, b| u8::from(a < b)),
                CmpOp::Le => output.zip(a, b, |a, b| u8::from(a <= b)),
                CmpOp::Gt => output.zip(a, b, |a, b| u8::from(a > b)),
                CmpOp::Ge => output.zip(a, b, |a, b| u8::from(a >= b)),
            };
        }

        let Self { op, sides: [a, b] } = &self;
        with_number!(a.dtype(), T => map::<T, u8, 2>([a, b], &|[a, b], output| run(*op, a, b, output)),
            else Err(no_arithmetic(a.dtype())))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        use CmpOp::*;
        let Self { op, sides: [a, b] } = &self;
        let (if_less, if_equal) = (matches!(op, Lt | Le | Ne), matches!(op, Le | Eq | Ge));
        let (if_greater, if_unordered) = (matches!(op, Gt | Ge | Ne), matches!(op, Ne));
        let kernel = typed("compare", a.dtype());
        // SAFETY: the fields of `compare` in `kernels/binary.cu`.
        unsafe {
            gpu.map(&kernel, &[&if_less, &if_equal, &if_greater, &if_unordered], [a, b], DType::U8)
        }
    }
}

check!(Compare, |trial| {
    use CmpOp::*;
    for dtype in numbers() {
        for [a, b] in trial.views(dtype)? {
            for (op, sign) in [(Eq, "=="), (Ne, "!="), (Lt, "<"), (Le, "<="), (Gt, ">"), (Ge, ">=")]
            {
                trial.exact(format_args!("{sign} of {}", dtype.as_str()), &compare(&a, &b, op)?)?;
            }
        }
    }
    Ok(())
});

/// `on_true` where the mask is not 0, and `on_false` elsewhere.
pub(crate) fn select(mask: &Tensor, on_true: &Tensor, on_false: &Tensor) -> Result<Tensor> {
    let mask = match mask.dtype() {
        DType::U8 => mask.clone(),
        _ => compare(mask, &repeated(0u8, mask)?, CmpOp::Ne)?,
    };
    Select([mask, on_true.clone(), on_false.clone()]).run(on_true.device())
}

struct Select([Tensor; 3]);
movable!(Select { 0 });

impl Kernel for Select {
    const NAME: &str = "where_cond";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        check_allocation(byte_len(&self.0[1]))?;
        Ok(self.0[0].where_cond(&self.0[1], &self.0[2])?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        // SAFETY: the fields of `choose` in `kernels/copy.cu`.
        unsafe {
            gpu.map(&sized("choose", self.0[1].dtype()), &[], self.0.each_ref(), self.0[1].dtype())
        }
    }
}

check!(Select, |trial| {
    for dtype in SIZES {
        for [a, b] in trial.views(dtype)? {
            let mask = trial.draw(a.dims(), DType::U8, |uniform| 3. * uniform)?;
            trial.exact(format_args!("strides {:?}", b.stride()), &select(&mask, &a, &b)?)?;
        }
    }
    Ok(())
});

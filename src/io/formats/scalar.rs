//! The types of numbers in files.

use candle_core::DType;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    /// Only ever copied, never decoded.
    F8E4M3,
    F16,
    BF16,
    F32,
    F64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Little,
    Big,
}

/// A value of any [`Scalar`], exactly.
#[derive(Clone, Copy)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Scalar {
    /// The type that NumPy spells by its kind and its bytes, such as `f4`.
    pub fn from_code(code: &str) -> Option<Self> {
        Some(match code {
            "b1" | "u1" => Self::U8,
            "i1" => Self::I8,
            "i2" => Self::I16,
            "u2" => Self::U16,
            "i4" => Self::I32,
            "u4" => Self::U32,
            "i8" => Self::I64,
            "u8" => Self::U64,
            "f2" => Self::F16,
            "f4" => Self::F32,
            "f8" => Self::F64,
            _ => return None,
        })
    }

    pub fn size(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::U16 => 2,
            _ => self.dtype().size_in_bytes(),
        }
    }

    /// The dtype that holds the values: the same type, if candle has it.
    pub fn dtype(self) -> DType {
        match self {
            Self::U8 => DType::U8,
            Self::I8 | Self::I16 => DType::I16,
            Self::U16 | Self::I32 => DType::I32,
            Self::U32 => DType::U32,
            Self::I64 | Self::U64 => DType::I64,
            Self::F8E4M3 => DType::F8E4M3,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
        }
    }

    /// Whether values in this byte order are already those of [`dtype`](Self::dtype).
    pub fn is_native(self, order: Order) -> bool {
        order == Order::Little && !matches!(self, Self::I8 | Self::U16 | Self::U64)
    }

    /// The value that `bytes` starts with.
    #[inline]
    pub fn decode(self, bytes: &[u8], order: Order) -> Number {
        macro_rules! value {
            ($type:ty) => {{
                let bytes = *bytes.first_chunk().expect("the bytes of a value");
                match order {
                    Order::Little => <$type>::from_le_bytes(bytes).into(),
                    Order::Big => <$type>::from_be_bytes(bytes).into(),
                }
            }};
        }
        match self {
            Self::I8 => Number::Int(value!(i8)),
            Self::U8 | Self::F8E4M3 => Number::Int(value!(u8)),
            Self::I16 => Number::Int(value!(i16)),
            Self::U16 => Number::Int(value!(u16)),
            Self::I32 => Number::Int(value!(i32)),
            Self::U32 => Number::Int(value!(u32)),
            Self::I64 => Number::Int(value!(i64)),
            Self::U64 => Number::Int(value!(u64)),
            Self::F16 => Number::Float(value!(f16)),
            Self::BF16 => Number::Float(value!(bf16)),
            Self::F32 => Number::Float(value!(f32)),
            Self::F64 => Number::Float(value!(f64)),
        }
    }

    /// The value that `text` spells.
    pub fn parse(self, text: &str) -> std::io::Result<Number> {
        let number = match self {
            // Going through f64 would round twice.
            Self::F32 => text.parse::<f32>().ok().map(|x| Number::Float(x.into())),
            _ if self.dtype().is_float() => text.parse().ok().map(Number::Float),
            _ => parse_whole(text).map(Number::Int),
        };
        let whole = if self.dtype().is_int() { "whole " } else { "" };
        number
            .ok_or_else(|| super::fault(format!("{} is not a {whole}number", super::quoted(text))))
    }
}

/// Accepts `12.0` and `1.2e1` too, as long as no digit can have been lost.
fn parse_whole(text: &str) -> Option<i128> {
    text.parse().ok().or_else(|| {
        let x: f64 = text.parse().ok()?;
        (x.fract() == 0. && x.abs() < 2f64.powi(53)).then_some(x as i128)
    })
}

impl Number {
    #[inline]
    pub fn float(self) -> f64 {
        match self {
            Self::Int(x) => x as f64,
            Self::Float(x) => x,
        }
    }

    /// The value as an integer of type `T`.
    #[inline]
    pub fn int<T: TryFrom<i128>>(self) -> std::io::Result<T> {
        let x = match self {
            Self::Int(x) => x,
            Self::Float(x) if x.fract() == 0. => x as i128,
            Self::Float(x) => refuse!("{x} is not a whole number"),
        };
        let name = std::any::type_name::<T>();
        T::try_from(x).map_err(|_| super::fault(format!("{x} is out of range for {name}")))
    }
}

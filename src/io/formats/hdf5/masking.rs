//! Masked and packed NetCDF variables, as netCDF4-python reads them, with NaN for its mask.

use std::io::Result;

use candle_core::DType;
use hdf5_reader::Dataset;

use super::dataset::{Stored, scalar_of};
use crate::io::formats::array::Array;
use crate::io::formats::scalar::{Number, Scalar};

/// What a variable's attributes say about its values.
pub struct Masking {
    /// The stored type, or its unsigned twin.
    scalar: Scalar,
    missing: Vec<f64>,
    valid: [f64; 2],
    /// Whether the attributes mark any value as missing, beyond NetCDF's default.
    is_marked: bool,
    /// Attributes with values that the stored type does not have, which are not applied.
    pub misfits: Vec<&'static str>,
    /// The factor and the offset, each with the dtype of the result so far.
    scale: Option<(f64, DType)>,
    offset: Option<(f64, DType)>,
}

/// The type and the values of an attribute, if it has numbers.
pub fn numbers(dataset: &Dataset, name: &str) -> Option<(Scalar, Vec<Number>)> {
    let attribute = dataset.attribute(name).ok()?;
    let (scalar, order) = scalar_of(&attribute.datatype)?;
    let values = attribute.raw_data.chunks_exact(scalar.size());
    Some((scalar, values.map(|bytes| scalar.decode(bytes, order)).collect()))
}

/// How many values an integer type has.
fn span(scalar: Scalar) -> f64 {
    2f64.powi(8 * scalar.size() as i32)
}

/// What NetCDF leaves where nothing was written, as an f64.
fn default_fill(scalar: Scalar) -> f64 {
    match scalar {
        Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64 => 1. - span(scalar) / 2.,
        Scalar::U8 | Scalar::U16 | Scalar::U32 | Scalar::U64 => span(scalar) - 1.,
        _ => 15. * 2f64.powi(119),
    }
}

/// Whether a type has a value exactly. A range that it lacks is often one of the unpacked values.
fn holds(scalar: Scalar, value: Number) -> bool {
    let x = value.float();
    let least = match scalar {
        Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64 => -span(scalar) / 2.,
        Scalar::U8 | Scalar::U16 | Scalar::U32 | Scalar::U64 => 0.,
        Scalar::F32 => return x.is_nan() || f64::from(x as f32) == x,
        _ => return true,
    };
    x.fract() == 0. && (least..=least + (span(scalar) - 1.)).contains(&x)
}

impl Masking {
    pub fn of(stored: &Stored) -> Result<Self> {
        let dataset = &stored.dataset;
        let unsigned = dataset.attribute("_Unsigned").and_then(|flag| flag.read_string());
        let is_unsigned = unsigned.is_ok_and(|flag| flag.eq_ignore_ascii_case("true"));
        let twin = Scalar::from_code(&format!("u{}", stored.scalar.size()));
        let scalar = twin.filter(|_| is_unsigned && stored.scalar.dtype().is_int());
        let scalar = scalar.unwrap_or(stored.scalar);
        let mut misfits = Vec::new();
        let mut values = |name| {
            let values =
                Vec::from_iter(numbers(dataset, name).into_iter().flat_map(|found| found.1));
            if !values.iter().all(|&value| holds(stored.scalar, value)) {
                misfits.push(name);
                return Vec::new();
            }
            let wrapped = if scalar == stored.scalar { 0. } else { span(scalar) };
            let as_read = |x: f64| if x < 0. { x + wrapped } else { x };
            Vec::from_iter(values.into_iter().map(|value| as_read(value.float())))
        };

        let (fill, mut missing) = (values("_FillValue"), values("missing_value"));
        let valid = match values("valid_range")[..] {
            [least, most] => [least, most],
            _ => [("valid_min", -f64::INFINITY), ("valid_max", f64::INFINITY)]
                .map(|(name, default)| values(name).first().copied().unwrap_or(default)),
        };
        let is_marked = fill.len() + missing.len() > 0 || valid.iter().any(|x| x.is_finite());
        // Any value of a byte is too likely to be data.
        if fill.is_empty() && scalar.size() > 1 {
            missing.push(default_fill(stored.scalar));
        }
        missing.extend(fill);

        // NumPy's promotion: f32 holds the integers of up to 16 bits.
        let mut is_narrow = scalar == Scalar::F32 || scalar.size() <= 2;
        let mut step = |name| match numbers(dataset, name) {
            Some((kind, values)) if values.len() == 1 => {
                is_narrow &= kind == Scalar::F32 || kind.size() <= 2;
                Ok(Some((values[0].float(), if is_narrow { DType::F32 } else { DType::F64 })))
            }
            _ if dataset.attribute(name).is_ok() => refuse!("its {name} is not one number"),
            _ => Ok(None),
        };
        let (scale, offset) = (step("scale_factor")?, step("add_offset")?);
        Ok(Self { scalar, missing, valid, is_marked, misfits, scale, offset })
    }

    fn dtype(&self) -> DType {
        self.offset.or(self.scale).map_or(self.scalar.dtype(), |(_, dtype)| dtype)
    }

    /// Whether values are marked as missing, and the result cannot show it.
    pub fn is_lost(&self) -> bool {
        self.is_marked && self.dtype().is_int()
    }

    pub fn apply(self, mut stored: Stored) -> Array {
        stored.scalar = self.scalar;
        if self.dtype().is_int() {
            return stored.into_array();
        }
        let order = stored.order;
        stored.decoded(self.dtype(), move |bytes, values| {
            bytes.chunks_exact(self.scalar.size()).try_for_each(|bytes| {
                values.push(Number::Float(self.unpack(self.scalar.decode(bytes, order).float())))
            })
        })
    }

    fn unpack(&self, x: f64) -> f64 {
        if self.missing.contains(&x) || x < self.valid[0] || x > self.valid[1] {
            return f64::NAN;
        }
        let x = match self.scale {
            Some((scale, DType::F32)) => f64::from((x * scale) as f32),
            Some((scale, _)) => x * scale,
            None => x,
        };
        self.offset.map_or(x, |(offset, _)| x + offset)
    }
}

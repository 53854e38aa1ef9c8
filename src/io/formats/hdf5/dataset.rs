//! The numbers of one HDF5 dataset.

use std::io::{Read, Result};
use std::ops::Range;

use candle_core::DType;
use hdf5_reader::error::{Error, Result as Decoded};
use hdf5_reader::{ByteOrder, Dataset, Datatype, FilterRegistry, H5Type, SliceInfo, SliceInfoElem};

use crate::io::formats::array::Array;
use crate::io::formats::chunks::{Block, checked_sides};
use crate::io::formats::fault;
use crate::io::formats::lzf::Lzf;
use crate::io::formats::messages::guarded;
use crate::io::formats::scalar::{Order, Scalar};
use crate::io::formats::values::{Values, element_count};
use crate::local::memory::check_allocation;

/// A dataset of numbers.
pub struct Stored {
    name: String,
    pub dataset: Dataset,
    shape: Vec<usize>,
    /// Of a chunk.
    sides: Option<Vec<usize>>,
    pub scalar: Scalar,
    pub order: Order,
}

/// The built-in filters, and h5py's own.
pub fn filters() -> FilterRegistry {
    const LZF: u16 = 32000;
    let mut filters = FilterRegistry::new();
    let decode = |_: &_, stored: &[u8], _| {
        let mut plain = Vec::new();
        Lzf::new(stored).read_to_end(&mut plain)?;
        Ok(plain)
    };
    filters.register(LZF, Box::new(decode));
    filters
}

pub fn explain(error: Error) -> std::io::Error {
    let text = error.to_string();
    match error {
        Error::InvalidMagic => fault("not an HDF5 or NetCDF-4 file"),
        _ if text.contains(&Error::UnsupportedLayoutClass(3).to_string()) => fault(format!(
            "virtual datasets, and the groups that hold one, are not supported ({text})"
        )),
        _ => fault(text),
    }
}

/// The type of a number, if it is one. h5py stores bool as an enumeration.
pub fn scalar_of(datatype: &Datatype) -> Option<(Scalar, Order)> {
    let (kind, size, order) = match *datatype {
        Datatype::FixedPoint { size, signed: true, byte_order } => ('i', size, byte_order),
        Datatype::FixedPoint { size, signed: false, byte_order } => ('u', size, byte_order),
        Datatype::FloatingPoint { size, byte_order } => ('f', size, byte_order),
        Datatype::Enum { ref base, ref members } => {
            let is_bool = members.iter().map(|member| &*member.name).eq(["FALSE", "TRUE"]);
            let base = scalar_of(base)?;
            return Some(if is_bool && base.0 == Scalar::I8 { (Scalar::U8, base.1) } else { base });
        }
        _ => return None,
    };
    let order = if order == ByteOrder::BigEndian { Order::Big } else { Order::Little };
    Some((Scalar::from_code(&format!("{kind}{size}"))?, order))
}

/// Whether a type's message gives its bits the usual meaning, which the crate takes for granted.
fn has_usual_bits(message: &[u8], scalar: Scalar) -> bool {
    let bits = [0, 0, 8 * scalar.size() as u8, 0];
    let (mantissa, exponent) = match scalar {
        Scalar::F16 => (10, 5),
        Scalar::F32 => (23, 8),
        Scalar::F64 => (52, 11),
        _ => {
            let is_enum = message.first().is_some_and(|class| class & 15 == 8);
            return message.get(if is_enum { 16..20 } else { 8..12 }) == Some(&bits);
        }
    };
    let bias = (1u32 << (exponent - 1)) - 1;
    let usual = [bits, [mantissa, exponent, 0, mantissa], bias.to_le_bytes()];
    message.get(8..20) == Some(usual.as_flattened())
}

impl Stored {
    pub fn new(name: &str, dataset: Dataset) -> Result<Self> {
        let Some((scalar, order)) = scalar_of(dataset.dtype()) else {
            refuse!(
                "{} are not supported",
                match dataset.dtype() {
                    Datatype::String { .. } | Datatype::VarLen { .. } => "text and lists",
                    Datatype::Compound { .. } => "records and complex numbers",
                    _ => "values of this type",
                }
            );
        };
        if !has_usual_bits(&dataset.raw_datatype().map_err(explain)?, scalar) {
            refuse!("numbers with their own layout of bits are not supported");
        }
        let shape = Vec::from_iter(dataset.shape().iter().map(|&dim| dim as usize));
        if element_count(&shape)? as u64 != dataset.num_elements().map_err(explain)? {
            refuse!("it has neither a shape nor values");
        }
        let sides = dataset.chunks().map(|sides| sides.into_iter().map(|side| side as usize));
        let sides = sides.map(|sides| checked_sides(sides.collect(), scalar)).transpose()?;
        Ok(Self { name: name.into(), dataset, shape, sides, scalar, order })
    }

    pub fn into_array(self) -> Array {
        let (scalar, order) = (self.scalar, self.order);
        self.decoded(scalar.dtype(), move |bytes, values| values.extend(bytes, scalar, order))
    }

    /// The values that `decode` makes of the stored bytes.
    pub fn decoded(
        self,
        dtype: DType,
        decode: impl Fn(&[u8], &mut Values) -> Result<()> + Send + Sync + 'static,
    ) -> Array {
        Array::of_blocks(self.shape.clone(), dtype, self.sides.clone(), move |block, values| {
            let bytes = guarded("it is damaged", || self.bytes(block));
            let named = |error| fault(format!("{:?} cannot be read: {error}", self.name));
            decode(&bytes.map_err(named)?, values)
        })
    }

    fn bytes(&self, block: &Block) -> Result<Vec<u8>> {
        let size = self.scalar.size();
        check_allocation(block.iter().map(Range::len).product::<usize>() * size).map_err(fault)?;
        let slice = |dim: &Range<usize>| SliceInfoElem::Slice {
            start: dim.start as u64,
            end: dim.end as u64,
            step: 1,
        };
        let slab = SliceInfo { selections: block.iter().map(slice).collect() };
        match size {
            _ if block.is_empty() => self.dataset.read_raw_bytes().map_err(explain),
            1 => self.slab::<1>(&slab),
            2 => self.slab::<2>(&slab),
            4 => self.slab::<4>(&slab),
            _ => self.slab::<8>(&slab),
        }
    }

    fn slab<const N: usize>(&self, slab: &SliceInfo) -> Result<Vec<u8>> {
        let values = self.dataset.read_slice::<Raw<N>>(slab).map_err(explain)?;
        let (values, _) = values.into_raw_vec_and_offset();
        Ok(Vec::from_iter(values.into_iter().map(|value| value.0)).into_flattened())
    }
}

/// The bytes of a value, which lets one path serve all types of a size, and half precision.
#[derive(Clone)]
struct Raw<const N: usize>([u8; N]);

impl<const N: usize> H5Type for Raw<N> {
    fn hdf5_type() -> Datatype {
        Datatype::Opaque { size: N as u32, tag: String::new() }
    }

    fn from_bytes(bytes: &[u8], _: &Datatype) -> Decoded<Self> {
        let short = || Error::InvalidData("a value is cut short".into());
        bytes.first_chunk().map(|&bytes| Self(bytes)).ok_or_else(short)
    }

    fn element_size(_: &Datatype) -> usize {
        N
    }

    fn decode_vec(raw: &[u8], _: &Datatype, count: usize) -> Option<Decoded<Vec<Self>>> {
        Some(Ok(raw.as_chunks().0.get(..count)?.iter().map(|&bytes| Self(bytes)).collect()))
    }
}

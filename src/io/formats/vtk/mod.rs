//! VTK's unstructured grids and polygonal data, in the legacy format and in XML.

mod cells;
mod legacy;
mod packing;
mod xml;

pub use legacy::open as open_legacy;
pub use packing::Packing;
pub use xml::{open as open_xml, xml_type};

//! VTK's meshes and grids, in the legacy format and in XML.

mod cells;
mod document;
mod faces;
mod grid;
mod legacy;
mod packing;
mod pieces;
mod xml;

pub use document::xml_type;
pub use legacy::open as open_legacy;
pub use packing::Packing;
pub use xml::open as open_xml;

//! What ranks do together on a file system that they all see.

mod draft;
mod fault;

pub(crate) use draft::{Draft, sync_folder};
pub(crate) use fault::{At, agree, fault, on_root};

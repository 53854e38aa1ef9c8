//! A job, and how its ranks are arranged.

mod draws;
mod job;
mod launcher;
mod mesh;
mod observe;
mod rank;
mod replicas;
mod streams;
mod variables;
mod view;

pub(crate) use draws::LayerKey;
pub use job::Job;
pub use launcher::{Launcher, exit_code, launch};
pub use mesh::Mesh;
pub(crate) use mesh::WeakMesh;
pub use view::World;

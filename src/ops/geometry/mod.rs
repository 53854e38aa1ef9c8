//! Signed distance and sampling.

mod by_area;
mod distance;
mod faces;
mod farthest;
mod index;
mod slopes;
mod voxels;

pub use by_area::{SurfacePoints, surface_points};
pub use distance::{Distances, SignedDistance, Surface, signed_distance};
pub use farthest::{FarthestOptions, FarthestPoints, farthest_points};
pub use voxels::{VoxelPoints, voxel_points};

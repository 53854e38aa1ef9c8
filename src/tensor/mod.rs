//! The sharded tensor, and the ways to move its rows.

mod between;
mod blocks;
mod create;
mod crossing;
mod diagram;
pub(crate) mod directory;
mod node;
mod read;
mod redistribute;
mod route;
mod row_store;
mod shard_tensor;
mod spec;
mod stripes;
pub(crate) mod tape;

pub(crate) use directory::exchange_ids;
pub use route::{PendingRows, Route};
pub use row_store::RowStore;
pub use shard_tensor::ShardTensor;
pub(crate) use shard_tensor::refused;
pub use spec::Spec;
pub(crate) use spec::check_size;
pub(crate) use stripes::restripe;

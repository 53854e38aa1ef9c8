//! Named ops, the handlers that run them, and the registry that picks one for each call.
//!
//! Your ops are registered as the built-in ones are:
//!
//! ```
//! use shardtensor::dispatch::{self, Handler, Op, Outputs};
//! use shardtensor::{Launcher, Placement::Shard, Result, ShardTensor, candle::Tensor};
//!
//! #[derive(Debug)]
//! struct Shift(f64);
//!
//! impl Op for Shift {
//!     const NAME: &str = "shift";
//! }
//!
//! fn on_each_share(op: &Shift, inputs: &[&ShardTensor]) -> Result<Outputs> {
//!     let shifted = (inputs[0].to_local()? + op.0)?;
//!     Ok(ShardTensor::from_share(shifted, inputs[0].spec().clone())?.into())
//! }
//!
//! shardtensor::register!(Handler::new("shares", on_each_share).when(|_, specs| !specs[0].sharding().is_partial()));
//!
//! Launcher::new().ranks(2).run(|world| {
//!     let x = ShardTensor::from_full(&Tensor::new(&[1f32, 2., 3.], world.device())?, &world.mesh(), &[Shard(0)])?;
//!     assert_eq!(dispatch::call(Shift(10.), &[&x])?.full_tensor()?.to_vec1::<f32>()?, [11., 12., 13.]);
//!     Ok(())
//! })?;
//! # Ok::<(), shardtensor::Error>(())
//! ```

pub(crate) mod autocast;
mod backward;
mod call;
mod checks;
mod fallback;
mod handler;
mod op;
mod record;
mod registry;
mod transpose;

pub use autocast::Cast;
pub(crate) use autocast::{Precision, autocast};
pub use backward::Backward;
pub(crate) use call::check_meshes;
pub use call::{call, call_many, call_next, handler_for};
pub use checks::{check_count, check_floats, check_numbers};
pub(crate) use fallback::announce_gather;
pub use handler::{Handler, Outputs};
pub use op::{Keep, Op};
#[doc(hidden)]
pub use registry::Registration;
pub(crate) use registry::is_overridden;
pub use registry::{HandlerInfo, OpInfo, ops};
pub(crate) use transpose::transposed;

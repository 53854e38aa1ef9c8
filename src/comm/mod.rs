//! Communication between ranks: collectives on candle tensors, checked and counted.
//!
//! Ranks exchange small *messages* (headers, failures, probes) and tensors through a transport.
//! Everything that keeps a job from hanging is built on those messages, once for all transports.

mod agreement;
mod backend;
mod collectives;
mod communicator;
mod context;
mod deadline;
mod deadlock;
mod endpoint;
mod environment;
#[cfg(feature = "cuda")]
mod gpus;
mod header;
mod health;
mod inbox;
mod journal;
mod link;
mod locality;
mod message;
mod messenger;
mod monitor;
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod point_to_point;
mod reductions;
mod scope;
mod settings;
mod signals;
mod slices;
mod stopwatch;
mod temp_file;
mod threads;
mod traffic;
mod transport;
mod watchdog;
mod window;

pub(crate) use backend::Work;
pub use communicator::Communicator;
pub(crate) use deadline::report_waiting;
pub(crate) use endpoint::Endpoint;
pub use environment::Environment;
pub(crate) use locality::{Locality, host_name};
pub(crate) use monitor::Monitor;
pub(crate) use mpi::{MpiLauncher, TO_RUN_ALONE};
pub use point_to_point::Pending;
pub(crate) use scope::Scope;
pub(crate) use settings::{Permissions, Settings};
#[cfg(feature = "metis")]
pub(crate) use signals::keeping_sigterm;
pub(crate) use temp_file::{TempFile, report_fatal};
pub(crate) use threads::Threads;
pub use traffic::{Kind, Traffic};
pub(crate) use transport::Transport;
pub(crate) use watchdog::Watchdog;
pub use window::{BufferInfo, Counts, LockGuard, Window};

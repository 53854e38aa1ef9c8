//! The one error type of the crate.

use std::fmt;
use std::path::PathBuf;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
///
/// [`Invalid`](Error::Invalid) and [`File`](Error::File) are the same on every rank, so a program
/// may handle them and go on. (From a one-sided call, or on a rank outside the mesh, `Invalid`
/// concerns the caller alone.) Any other error from an op or a collective has poisoned the world.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call cannot work, for a reason that every rank sees.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The op or method that was called.
        op: &'static str,
        /// What is wrong with the call.
        reason: String,
    },
    /// The data of one rank is unfit for the call.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Data {
        /// The op or method that was called.
        op: &'static str,
        /// What is wrong with the data.
        reason: String,
    },
    /// The ranks made different calls, or the same call on different tensors.
    #[error("the ranks diverged: {reason}")]
    #[non_exhaustive]
    Diverged {
        /// What each rank did.
        reason: String,
    },
    /// A rank did not arrive in time.
    #[error(
        "timed out after {seconds} s in {op}, waiting for rank {rank} (SHARDTENSOR_TIMEOUT sets the limit)"
    )]
    #[non_exhaustive]
    Timeout {
        /// The call that waited.
        op: String,
        /// The rank that it waited for.
        rank: usize,
        /// How long it waited.
        seconds: f64,
    },
    /// A rank failed, and the job with it.
    #[error("rank {rank}: {reason}")]
    #[non_exhaustive]
    Failed {
        /// The rank that failed first.
        rank: usize,
        /// Its message.
        reason: String,
    },
    /// A library that carries messages could not be loaded, or reported a fault.
    #[error("{library}: {reason}")]
    #[non_exhaustive]
    Transport {
        /// The library, such as `MPI`.
        library: &'static str,
        /// The fault.
        reason: String,
    },
    /// A file could not be read or written.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The cause.
        reason: String,
    },
    /// An error of candle.
    #[error(transparent)]
    Candle(candle_core::Error),
    /// An I/O error.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// Any other error: see [`Error::other`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// An error that every rank raises alike, because it follows from specs and attributes alone.
    pub fn invalid(op: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Invalid { op, reason }
    }

    /// An error in the data of this rank.
    pub fn data(op: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self::Data { op, reason }
    }

    /// Whether it is of the kind that every rank has too.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Self::Invalid { .. } | Self::File { .. })
    }

    /// Wraps any error, or a message.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        match error {
            // A backtrace in the message would bury the cause, on every rank.
            candle_core::Error::WithBacktrace { inner, .. } => Self::from(*inner),
            candle_core::Error::Io(error) => {
                error.downcast().unwrap_or_else(|error| Self::Candle(error.into()))
            }
            error => Self::Candle(error),
        }
    }
}

/// Converting it back gives the same error.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            // No other variant both shows an error as it is and gives it back.
            error => Self::Io(std::io::Error::other(error)),
        }
    }
}

// `main` prints its error with `Debug`, and people should get the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Returns [`Error::Invalid`] with a formatted reason unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $op:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid($op, format!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

/// `eprintln!` in one write, which ranks do not interleave, and without its panic on a closed pipe.
macro_rules! say {
    ($($line:tt)+) => {{
        let line = format!($($line)+) + "\n";
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
pub(crate) use say;

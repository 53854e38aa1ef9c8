//! What a job has chosen for its GPUs.

/// The settings of one device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choices {
    /// Whether cuBLAS and cuDNN may round f32 operands to TF32.
    pub tf32: bool,
    /// Whether convolutions use cuDNN, if it is installed.
    pub cudnn: bool,
}

impl Choices {
    pub const DEFAULT: Self = Self { tf32: false, cudnn: true };
}

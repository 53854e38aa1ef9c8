//! Losses. Each is a mean over the whole tensor, whatever the shares, and communicates to give it
//! replicated.

use crate::error::{Result, ensure};
use crate::tensor::ShardTensor;

/// The mean squared error.
#[track_caller]
pub fn mse(prediction: &ShardTensor, target: &ShardTensor) -> Result<ShardTensor> {
    prediction.sub(target)?.sqr()?.mean_all()
}

/// The mean absolute error.
#[track_caller]
pub fn l1(prediction: &ShardTensor, target: &ShardTensor) -> Result<ShardTensor> {
    prediction.sub(target)?.abs()?.mean_all()
}

/// The mean cross-entropy of `[rows, classes]` logits, given each row's class.
#[track_caller]
pub fn cross_entropy(logits: &ShardTensor, classes: &ShardTensor) -> Result<ShardTensor> {
    let fits = logits.rank() == 2 && classes.dims() == &logits.dims()[..1];
    ensure!(
        fits,
        "cross_entropy",
        "needs logits [rows, classes] and classes [rows], but got {:?} and {:?}",
        logits.dims(),
        classes.dims()
    );
    logits.log_softmax(1)?.gather(&classes.unsqueeze(1)?, 1)?.mean_all()?.neg()
}

//! Losses. Each is a mean over the whole tensor, whatever the shares, and communicates to give it
//! replicated.

use crate::dispatch::Precision;
use crate::error::{Result, ensure};
use crate::local::number::accumulator;
use crate::tensor::ShardTensor;

/// The mean squared error.
#[track_caller]
pub fn mse(prediction: &ShardTensor, target: &ShardTensor) -> Result<ShardTensor> {
    // A square may be beyond 16 bits, where the mean is not.
    let errors = errors("mse", prediction, target)?;
    let mean = errors.to_dtype(accumulator(errors.dtype()))?.sqr()?.mean_all()?;
    if Precision::current() == Precision::F32 { mean.to_dtype(errors.dtype()) } else { Ok(mean) }
}

/// The mean absolute error.
#[track_caller]
pub fn l1(prediction: &ShardTensor, target: &ShardTensor) -> Result<ShardTensor> {
    errors("l1", prediction, target)?.abs()?.mean_all()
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

/// `sub` would suggest a broadcast, which here pairs every prediction with every target.
#[track_caller]
fn errors(op: &'static str, prediction: &ShardTensor, target: &ShardTensor) -> Result<ShardTensor> {
    let (mine, theirs) = (prediction.dims(), target.dims());
    ensure!(
        mine == theirs,
        op,
        "the prediction is {mine:?}, but the target {theirs:?}; `squeeze` or `reshape` one"
    );
    prediction.sub(target)
}

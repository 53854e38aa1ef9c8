//! What many ops ask of their inputs.

use crate::error::{Result, ensure};
use crate::tensor::Spec;

/// Checks the number of inputs, which users who call an op by its type choose themselves.
pub(crate) fn check_count(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    ensure!(inputs.len() == count, op, "takes {count} inputs, but got {}", inputs.len());
    Ok(())
}

/// Checks that there are so many inputs, all of one dtype that has arithmetic.
pub(crate) fn check_numbers(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_count(op, inputs, count)?;
    let dtype = inputs[0].dtype();
    ensure!(
        dtype.is_int() || dtype.size_in_bytes() > 1,
        op,
        "there is no arithmetic on {dtype:?}; convert it with `to_dtype`"
    );
    for other in &inputs[1..] {
        ensure!(
            other.dtype() == dtype,
            op,
            "the dtypes {dtype:?} and {:?} differ; convert one with `to_dtype`",
            other.dtype()
        );
    }
    Ok(())
}

/// Checks that there are so many inputs, all of one float dtype.
pub(crate) fn check_floats(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_numbers(op, inputs, count)?;
    ensure!(inputs[0].dtype().is_float(), op, "needs floats, but got {:?}", inputs[0].dtype());
    Ok(())
}

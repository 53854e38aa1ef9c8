//! What many ops ask of their inputs, for [`Op::check`](super::Op::check).

use crate::error::{Error, Result, ensure};
use crate::tensor::Spec;

/// Checks the number of inputs.
pub fn check_count(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    ensure!(inputs.len() == count, op, "takes {count} inputs, but got {}", inputs.len());
    Ok(())
}

/// Checks that there are so many inputs, all of one dtype that has arithmetic.
pub fn check_numbers(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_count(op, inputs, count)?;
    let Some(dtype) = inputs.first().map(|input| input.dtype()) else { return Ok(()) };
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
pub fn check_floats(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_numbers(op, inputs, count)?;
    let other = inputs.first().map(|input| input.dtype()).filter(|dtype| !dtype.is_float());
    other
        .map_or(Ok(()), |dtype| Err(Error::invalid(op, format!("needs floats, but got {dtype:?}"))))
}

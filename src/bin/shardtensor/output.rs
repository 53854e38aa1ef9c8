//! What can be known about an output file before the work is done.

use std::path::{Path, PathBuf};

use shardtensor::{Error, Result};

/// Refuses a place where the file cannot go, or where it would replace an input.
pub fn check_output<'a>(
    output: &Path,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let refuse = |reason| Err(Error::invalid("output", format!("{}: {reason}", output.display())));
    match output.canonicalize() {
        Ok(real) if !real.is_file() => refuse("exists, and is not a regular file"),
        Ok(real)
            if inputs
                .into_iter()
                .any(|input| input.canonicalize().is_ok_and(|input| input == real)) =>
        {
            refuse("is an input too, and would be lost")
        }
        Err(_) if !std::path::absolute(output)?.parent().is_some_and(Path::is_dir) => {
            refuse("its folder does not exist")
        }
        _ => Ok(()),
    }
}

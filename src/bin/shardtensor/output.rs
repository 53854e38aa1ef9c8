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

/// Refuses a name by which a safetensors file would be taken for another format.
pub fn check_safetensors(output: &Path) -> Result<()> {
    const OTHERS: &str = "npy npz pt pth pkl pickle h5 hdf5 nc mat json parquet feather arrow xlsx gz zip \
        csv tsv txt xyz pts ply pcd off las laz vtu vtp vtk obj stl mtx edges edgelist el cites \
        zarr nc4 vti vtr vts pvtu";
    let extension = output.extension().unwrap_or_default();
    if OTHERS.split(' ').any(|other| extension.eq_ignore_ascii_case(other)) {
        let reason = format!(
            "{}: the result is a safetensors file; end its name in .safetensors",
            output.display()
        );
        return Err(Error::invalid("output", reason));
    }
    Ok(())
}

/// Whether a name ends in `.vtu`. Otherwise it must end in `.safetensors`.
pub fn is_vtu(output: &Path) -> Result<bool> {
    match output.extension().map(|extension| extension.to_ascii_lowercase()) {
        Some(extension) if extension == "vtu" || extension == "safetensors" => {
            Ok(extension == "vtu")
        }
        _ => Err(Error::invalid(
            "output",
            format!("{}: must end in .safetensors or .vtu", output.display()),
        )),
    }
}

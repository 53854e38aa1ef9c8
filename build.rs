//! With the `cuda` feature, compiles every `kernels/*.cu` into one PTX module.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// The oldest GPUs that CUDA 13 supports. The driver compiles PTX for any later one.
const OLDEST: &str = "75";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");

    let mut includes = Vec::new();
    for entry in fs::read_dir("kernels")? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "cu") {
            includes.push(format!("#include \"{}\"\n", path.display()));
        }
    }
    includes.sort();
    let source = PathBuf::from(env::var("OUT_DIR")?).join("kernels.cu");
    fs::write(&source, includes.concat())?;

    let nvcc = env::var("NVCC").unwrap_or("nvcc".into());
    let capability = env::var("CUDA_COMPUTE_CAP").unwrap_or(OLDEST.into());
    let capability = capability.trim_start_matches("sm_").replace('.', "");
    let status = Command::new(&nvcc)
        // A fused multiply-add would round otherwise than the CPU does.
        .args([
            "--ptx",
            "-std=c++17",
            "--fmad=false",
            "-I.",
            &format!("-arch=compute_{capability}"),
        ])
        .args([&source, &PathBuf::from("-o"), &source.with_extension("ptx")])
        .status()
        .map_err(|error| format!("cannot run {nvcc} ({error}): put it on PATH, or set NVCC"))?;
    if status.success() { Ok(()) } else { Err(format!("{nvcc} failed: {status}").into()) }
}

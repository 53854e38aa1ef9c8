//! Compares our constants with each library's own header.

use std::process::Command;

use super::abi::{Abi, Api};

/// Compiles and runs a C program that asserts our values against `mpi.h`.
fn check(library: &str, abi: Abi, compiler: &[&str]) {
    let api = Api::load(library.as_ref()).unwrap();
    assert_eq!(api.abi, abi);
    let mut facts = vec![
        format!("MPI_ANY_SOURCE == {}", abi.any_source()),
        format!("MPI_THREAD_SERIALIZED == {}", abi.thread_serialized()),
        format!("MPI_MODE_NOCHECK == {}", abi.mode_nocheck()),
        "sizeof(MPI_Win) == sizeof(MPI_Datatype)".to_owned(),
        format!("offsetof(MPI_Status, MPI_SOURCE) == {} * sizeof(int)", abi.source_field()),
        format!("sizeof(MPI_Status) <= {}", size_of::<super::abi::Status>()),
        format!("sizeof(MPI_Datatype) == {}", 4 * abi.array(&[api.handles.byte; 2]).len()),
        "MPI_BOTTOM == 0 && sizeof(MPI_Aint) == 8".to_owned(),
    ];
    if abi == Abi::OpenMpi {
        facts.push(format!("MPI_COMM_TYPE_SHARED == {}", super::turn::SAME_MACHINE));
    }
    for (name, handle) in api.handles.named() {
        facts.push(match abi {
            Abi::OpenMpi => {
                format!("(void *){name} == dlsym(RTLD_DEFAULT, {:?})", symbol_at(handle.0))
            }
            _ => format!("(size_t){name} == {}", handle.0),
        });
    }
    let asserts: String = facts.iter().map(|fact| format!("assert({fact});\n")).collect();
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("abi.c"), folder.path().join("abi"));
    let includes =
        ["assert", "dlfcn", "stddef", "mpi"].map(|name| format!("#include <{name}.h>\n")).concat();
    std::fs::write(
        &source,
        format!("#define _GNU_SOURCE\n{includes}int main(void) {{\n{asserts}}}\n"),
    )
    .unwrap();
    let mut compile = Command::new(compiler[0]);
    assert!(
        compile
            .args(&compiler[1..])
            .arg(&source)
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    assert!(Command::new(program).status().unwrap().success());
}

fn symbol_at(address: usize) -> String {
    // SAFETY: `info` is valid when zeroed, and the name is read only if the lookup found one.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        assert!(libc::dladdr(address as *const _, &mut info) != 0 && !info.dli_sname.is_null());
        std::ffi::CStr::from_ptr(info.dli_sname).to_str().unwrap().to_owned()
    }
}

/// Runs the calling test again in a process of its own, as two MPI libraries cannot share one.
fn alone(test: &str, body: impl FnOnce()) {
    if std::env::var_os("SHARDTENSOR_TEST_ALONE").is_some() {
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output =
        child.args(["--ignored", test]).env("SHARDTENSOR_TEST_ALONE", "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}

#[test]
#[ignore = "needs Open MPI's headers"]
fn constants_of_open_mpi() {
    alone("constants_of_open_mpi", || check("libmpi.so.40", Abi::OpenMpi, &["mpicc.openmpi"]));
}

#[test]
#[ignore = "needs MPICH's headers"]
fn constants_of_mpich() {
    alone("constants_of_mpich", || check("libmpich.so.12", Abi::Mpich, &["mpicc.mpich"]));
}

#[test]
#[ignore = "needs MPICH 5 in SHARDTENSOR_TEST_MPICH5"]
fn constants_of_the_standard_abi() {
    alone("constants_of_the_standard_abi", || {
        let prefix = std::env::var("SHARDTENSOR_TEST_MPICH5").unwrap();
        let compiler = ["cc", "-DMPI_ABI", &format!("-I{prefix}/include")];
        check(&format!("{prefix}/lib/libmpi_abi.so.1"), Abi::Standard, &compiler);
    });
}

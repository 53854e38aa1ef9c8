//! The three binary interfaces of MPI libraries, and the functions that we call in them.
//!
//! A handle is a pointer in Open MPI and in the MPI-5 ABI, and an `int` in MPICH. Both pass in one
//! register or stack slot, and a zeroed word takes either as an output on a little-endian machine.
//! So one [`Handle`] serves all three, and only arrays of handles need care.

use std::ffi::{OsStr, c_char, c_int, c_void};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::error::{Error, Result};

const _: () = assert!(cfg!(target_endian = "little") && size_of::<usize>() == 8);

/// A communicator, group, datatype, op, request, window, info or error handler.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(super) struct Handle(pub usize);

/// Space for any library's `MPI_Status`.
#[derive(Default)]
#[repr(C, align(8))]
pub(super) struct Status([c_int; 16]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Abi {
    OpenMpi,
    Mpich,
    Standard,
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)+
        }

        impl Functions {
            fn load(library: &Library) -> Result<Self> {
                // SAFETY: the MPI standard fixes each signature.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(unloaded)?,)+ }) }
            }
        }

        // Each has the safety contract of the C function, and turns its code into a `Result`.
        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the caller's.
                self.check(stringify!($name), unsafe { (self.functions.$name)($($argument),*) })
            })+
        }
    };
}

type In = *const c_void;
type Out = *mut c_void;

functions! {
    MPI_Init_thread(argc: *mut c_int, argv: Out, required: c_int, provided: *mut c_int);
    MPI_Initialized(flag: *mut c_int);
    MPI_Finalized(flag: *mut c_int);
    MPI_Query_thread(provided: *mut c_int);
    MPI_Finalize();
    MPI_Abort(comm: Handle, code: c_int);
    MPI_Comm_rank(comm: Handle, rank: *mut c_int);
    MPI_Comm_size(comm: Handle, size: *mut c_int);
    MPI_Comm_dup(comm: Handle, new: *mut Handle);
    MPI_Comm_free(comm: *mut Handle);
    MPI_Comm_set_errhandler(comm: Handle, handler: Handle);
    MPI_Comm_group(comm: Handle, group: *mut Handle);
    MPI_Comm_create_group(comm: Handle, group: Handle, tag: c_int, new: *mut Handle);
    MPI_Comm_split_type(comm: Handle, kind: c_int, key: c_int, info: Handle, new: *mut Handle);
    MPI_Group_incl(group: Handle, len: c_int, ranks: *const c_int, new: *mut Handle);
    MPI_Group_free(group: *mut Handle);
    MPI_Type_create_hindexed(len: c_int, lens: *const c_int, starts: *const isize, old: Handle, new: *mut Handle);
    MPI_Type_commit(datatype: *mut Handle);
    MPI_Type_free(datatype: *mut Handle);
    MPI_Isend(data: In, len: c_int, datatype: Handle, to: c_int, tag: c_int, comm: Handle, request: *mut Handle);
    MPI_Irecv(data: Out, len: c_int, datatype: Handle, from: c_int, tag: c_int, comm: Handle, request: *mut Handle);
    MPI_Iprobe(from: c_int, tag: c_int, comm: Handle, found: *mut c_int, status: *mut Status);
    MPI_Get_count(status: *const Status, datatype: Handle, len: *mut c_int);
    MPI_Test(request: *mut Handle, done: *mut c_int, status: *mut Status);
    MPI_Bcast(data: Out, len: c_int, datatype: Handle, root: c_int, comm: Handle);
    MPI_Reduce(term: In, total: Out, len: c_int, datatype: Handle, op: Handle, root: c_int, comm: Handle);
    MPI_Allreduce(term: In, total: Out, len: c_int, datatype: Handle, op: Handle, comm: Handle);
    MPI_Iallreduce(term: In, total: Out, len: c_int, datatype: Handle, op: Handle, comm: Handle, request: *mut Handle);
    MPI_Reduce_scatter(terms: In, total: Out, lens: *const c_int, datatype: Handle, op: Handle, comm: Handle);
    MPI_Allgatherv(mine: In, len: c_int, sent: Handle, all: Out, lens: *const c_int, starts: *const c_int, received: Handle, comm: Handle);
    MPI_Alltoallw(sends: In, send_lens: *const c_int, send_starts: *const c_int, send_types: In, recvs: Out, recv_lens: *const c_int, recv_starts: *const c_int, recv_types: In, comm: Handle);
    MPI_Win_allocate(size: isize, unit: c_int, info: Handle, comm: Handle, base: *mut Out, window: *mut Handle);
    MPI_Win_free(window: *mut Handle);
    MPI_Win_lock_all(mode: c_int, window: Handle);
    MPI_Win_unlock_all(window: Handle);
    MPI_Win_flush(owner: c_int, window: Handle);
    MPI_Rget(data: Out, len: c_int, datatype: Handle, owner: c_int, start: isize, their_len: c_int, their_type: Handle, window: Handle, request: *mut Handle);
    MPI_Rput(data: In, len: c_int, datatype: Handle, owner: c_int, start: isize, their_len: c_int, their_type: Handle, window: Handle, request: *mut Handle);
    MPI_Rget_accumulate(term: In, len: c_int, datatype: Handle, before: Out, before_len: c_int, before_type: Handle, owner: c_int, start: isize, their_len: c_int, their_type: Handle, op: Handle, window: Handle, request: *mut Handle);
}

macro_rules! constants {
    ($($field:ident, $name:literal: $open_mpi:literal, $mpich:literal, $standard:literal;)+) => {
        /// Predefined handles.
        pub(super) struct Handles {
            $(pub $field: Handle,)+
        }

        impl Handles {
            fn load(library: &Library, abi: Abi) -> Result<Self> {
                Ok(Self { $($field: Handle(match abi {
                    // SAFETY: only the symbol's address is used.
                    Abi::OpenMpi => unsafe { *library.get::<In>($open_mpi).map_err(unloaded)? as usize },
                    Abi::Mpich => $mpich,
                    Abi::Standard => $standard,
                }),)+ })
            }

            /// Each handle with its name in `mpi.h`.
            #[cfg(test)]
            pub fn named(&self) -> Vec<(&'static str, Handle)> {
                vec![$(($name, self.$field),)+]
            }
        }
    };
}

constants! {
    world, "MPI_COMM_WORLD": "ompi_mpi_comm_world", 0x4400_0000, 0x101;
    errors_return, "MPI_ERRORS_RETURN": "ompi_mpi_errors_return", 0x5400_0001, 0x143;
    info_null, "MPI_INFO_NULL": "ompi_mpi_info_null", 0x1c00_0000, 0x130;
    byte, "MPI_BYTE": "ompi_mpi_byte", 0x4c00_010d, 0x247;
    i32, "MPI_INT32_T": "ompi_mpi_int32_t", 0x4c00_0439, 0x250;
    i64, "MPI_INT64_T": "ompi_mpi_int64_t", 0x4c00_083a, 0x258;
    f32, "MPI_FLOAT": "ompi_mpi_float", 0x4c00_040a, 0x210;
    f64, "MPI_DOUBLE": "ompi_mpi_double", 0x4c00_080b, 0x214;
    sum, "MPI_SUM": "ompi_mpi_op_sum", 0x5800_0003, 0x21;
    min, "MPI_MIN": "ompi_mpi_op_min", 0x5800_0002, 0x22;
    max, "MPI_MAX": "ompi_mpi_op_max", 0x5800_0001, 0x23;
    product, "MPI_PROD": "ompi_mpi_op_prod", 0x5800_0004, 0x24;
}

impl Abi {
    pub fn any_source(self) -> c_int {
        if self == Self::Mpich { -2 } else { -1 }
    }

    pub fn thread_serialized(self) -> c_int {
        if self == Self::Standard { 2048 } else { 2 }
    }

    pub fn mode_nocheck(self) -> c_int {
        if self == Self::OpenMpi { 1 } else { 1024 }
    }

    /// Which `int` of a status is `MPI_SOURCE`.
    pub fn source_field(self) -> usize {
        if self == Self::Mpich { 2 } else { 0 }
    }

    pub fn source(self, status: &Status) -> usize {
        status.0[self.source_field()] as usize
    }

    /// Handles as a C array, in words for their alignment.
    pub fn array(self, handles: &[Handle]) -> Vec<usize> {
        match self {
            Self::Mpich => (handles.chunks(2))
                .map(|pair| {
                    pair.iter().rfold(0, |word, handle| word << 32 | handle.0 as u32 as usize)
                })
                .collect(),
            _ => handles.iter().map(|handle| handle.0).collect(),
        }
    }

    fn of(library: &Library, version: &str) -> Result<Self> {
        let (mut major, mut minor) = (-1, -1);
        // SAFETY: the standard fixes the signature and allows the call before `MPI_Init`.
        unsafe {
            if let Ok(get) = library
                .get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version")
            {
                get(&mut major, &mut minor);
            }
        }
        // SAFETY: the symbol is not used.
        let open_mpi = unsafe { library.get::<In>("ompi_mpi_comm_world").is_ok() };
        // A library that follows the standard's version number need not follow its layout.
        // SAFETY: the symbol is not used.
        let mpich = unsafe { library.get::<In>("MPIR_Dup_fn").is_ok() };
        match () {
            () if mpich => Ok(Self::Mpich),
            () if major == 1 => Ok(Self::Standard),
            () if open_mpi => Ok(Self::OpenMpi),
            () => Err(fault(format!(
                "\"{version}\" has the interface of neither Open MPI, MPICH nor MPI-5"
            ))),
        }
    }
}

/// A loaded MPI library. It is never unloaded.
pub(super) struct Api {
    pub abi: Abi,
    pub handles: Handles,
    /// The first line of the library's description of itself.
    pub version: String,
    functions: Functions,
    error_string: unsafe extern "C" fn(c_int, *mut c_char, *mut c_int) -> c_int,
}

impl Api {
    pub fn load(name: &OsStr) -> Result<Self> {
        // SAFETY: loading MPI runs no code with preconditions. Its plugins need its symbols global.
        let library =
            unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }.map_err(unloaded)?;
        Self::of(library)
    }

    /// The library that the program has started: a linked one, or one that it loaded by such a name.
    pub fn running(names: &[&str]) -> Option<Result<Self>> {
        // SAFETY: this loads nothing.
        let loaded = |name| unsafe { Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.ok();
        let is_running = |library: &Library| {
            let mut flag = 0;
            // SAFETY: the standard fixes the signature, and allows the call at any time.
            unsafe {
                let ask =
                    library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("MPI_Initialized");
                ask.is_ok_and(|ask| ask(&mut flag) == 0) && flag != 0
            }
        };
        // The program comes first, as a linker may have moved Open MPI's handles into it.
        let mut libraries =
            [Library::this()].into_iter().chain(names.iter().copied().filter_map(loaded));
        libraries.find(is_running).map(Self::of)
    }

    fn of(library: Library) -> Result<Self> {
        let library = &*Box::leak(Box::new(library));
        // SAFETY: the standard fixes both signatures, and `read_text` has room for either text.
        let (version, error_string) = unsafe {
            let get = library.get::<unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int>(
                "MPI_Get_library_version",
            );
            let get = get.map_err(unloaded)?;
            (
                read_text(|text, len| get(text, len)),
                *library.get("MPI_Error_string").map_err(unloaded)?,
            )
        };
        let version = version
            .lines()
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let abi = Abi::of(library, &version)?;
        Ok(Self {
            abi,
            handles: Handles::load(library, abi)?,
            version,
            functions: Functions::load(library)?,
            error_string,
        })
    }

    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: `read_text` has room for `MPI_MAX_ERROR_STRING`.
        let text = read_text(|text, len| unsafe { (self.error_string)(code, text, len) });
        Err(fault(format!("{function} failed: {text}")))
    }
}

/// The text that `write` puts in a buffer as large as any library asks for.
fn read_text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let (mut text, mut len) = (vec![0u8; 1 << 14], 0);
    write(text.as_mut_ptr().cast(), &mut len);
    String::from_utf8_lossy(text.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub(super) fn fault(reason: impl ToString) -> Error {
    Error::Transport { library: "MPI", reason: reason.to_string() }
}

/// libloading keeps the loader's own words in the error's source.
fn unloaded(error: libloading::Error) -> Error {
    fault(std::error::Error::source(&error).unwrap_or(&error))
}

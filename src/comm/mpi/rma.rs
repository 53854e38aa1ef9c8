//! Windows as MPI's one-sided calls: one `MPI_Win` for all the buffers of a tag, in one passive
//! epoch that lasts as long as it does.
//!
//! Rust never touches the window's memory, not even on its owner. A window keeps MPI's default
//! error handler, which ends the job, so no call fails while MPI still has our memory in use.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};

use super::abi::{Abi, Api, Handle, fault};
use super::job::{Job, SharedJob, free_window};
use super::region::CHUNK;
use super::turn::take_turn;
use crate::comm::deadline::watch;
use crate::comm::settings::Settings;
use crate::comm::transport::Group;
use crate::comm::window::{Control, Extent, Memory, Reading};
use crate::error::Result;
use crate::local::uninit::Uninit;

/// Control words get a cache line to themselves, and buffers start on one. It also keeps sizes
/// round, as some versions of MPICH misplace windows whose size is not.
const LINE: usize = 64;

pub(super) struct Rma {
    api: &'static Api,
    job: SharedJob,
    settings: Settings,
    id: u64,
    /// The owner of each buffer, and where its control words lie. Its bytes follow them.
    places: Vec<(c_int, usize)>,
}

impl Rma {
    /// Allocates a window. A collective.
    pub fn open(
        api: &'static Api,
        job: SharedJob,
        settings: Settings,
        (group, id): (&Group, u64),
        extents: &[Extent],
    ) -> Result<Self> {
        let mut sizes = vec![0; group.ranks.len()];
        let place = |extent: &Extent| {
            let start = sizes[extent.owner];
            sizes[extent.owner] += LINE + extent.bytes.next_multiple_of(LINE);
            (extent.owner as c_int, start)
        };
        let rma = Self { api, job, settings, id, places: extents.iter().map(place).collect() };
        rma.in_mpi(|job| {
            let comm = job.communicator(api, group)?;
            let crowded = api.abi == Abi::OpenMpi && group.ranks.len() < job.size();
            let (size, info) = (sizes[group.me].max(LINE) as isize, api.handles.info_null);
            let (mut base, mut window) = (null_mut(), Handle::default());
            // SAFETY: the outputs are locals, and every rank of the group makes these calls.
            unsafe {
                let _turn = if crowded { take_turn(api, comm)? } else { None };
                api.MPI_Win_allocate(size, 1, info, comm, &mut base, &mut window)?;
                api.MPI_Win_lock_all(api.abi.mode_nocheck(), window)?;
            }
            job.windows.push((id, window));
            Ok(())
        })?;
        for &(owner, start) in rma.places.iter().filter(|place| place.0 as usize == group.me) {
            rma.put(owner, start, &[0; LINE])?;
        }
        Ok(rma)
    }

    fn in_mpi<T>(&self, call: impl FnOnce(&mut Job) -> Result<T>) -> Result<T> {
        let mut job = self.job.lock()?;
        watch("a one-sided call of MPI", self.settings, || call(&mut job))
    }

    /// Begins requests on the window, and completes them at both ends.
    fn complete(
        &self,
        owners: impl IntoIterator<Item = c_int>,
        begin: impl FnOnce(Handle, &mut Vec<Handle>) -> Result<()>,
    ) -> Result<()> {
        self.in_mpi(|job| {
            let window = job.windows.iter().find(|(id, _)| *id == self.id);
            let window = window.ok_or_else(|| fault("the window has been freed"))?.1;
            let mut requests = Vec::new();
            let begun = begin(window, &mut requests);
            // Polled first, because a library that spins in a flush starves owners on its core.
            let start = Instant::now();
            for request in &mut requests {
                // SAFETY: the request is active, and the job's lock keeps other threads out.
                while !unsafe { self.api.is_done(request)? } {
                    if start.elapsed() > Duration::from_micros(5) {
                        std::thread::yield_now();
                    }
                }
            }
            // A finished put need not have arrived. Nor, in MPICH 4.0, need a get of many runs.
            for owner in owners {
                // SAFETY: the window is in its epoch.
                unsafe { self.api.MPI_Win_flush(owner, window)? };
            }
            begun
        })
    }

    fn put(&self, owner: c_int, start: usize, bytes: &[u8]) -> Result<()> {
        let (api, byte) = (self.api, self.api.handles.byte);
        self.complete([owner], |window, requests| {
            for (chunk, at) in bytes.chunks(CHUNK).zip((start..).step_by(CHUNK)) {
                let (from, len) = (chunk.as_ptr().cast(), chunk.len() as c_int);
                let request = requests.push_mut(Handle::default());
                // SAFETY: `bytes` outlives the request, and callers keep within the window.
                unsafe {
                    api.MPI_Rput(from, len, byte, owner, at as isize, len, byte, window, request)?
                };
            }
            Ok(())
        })
    }

    /// Begins to get runs of a buffer that hold at most [`CHUNK`] bytes together.
    ///
    /// # Safety
    /// This thread alone is in MPI, and `to` has space for the runs until the request is done.
    unsafe fn get(
        &self,
        window: Handle,
        buffer: usize,
        runs: &[Range<usize>],
        to: *mut u8,
    ) -> Result<Handle> {
        let (api, byte, (owner, start)) = (self.api, self.api.handles.byte, self.places[buffer]);
        let (starts, lens): (Vec<isize>, Vec<c_int>) = runs
            .iter()
            .map(|run| ((start + LINE + run.start) as isize, run.len() as c_int))
            .unzip();
        let (to, len, mut request) = (to.cast(), lens.iter().sum(), Handle::default());
        // SAFETY: the caller's. MPI keeps the datatype alive for as long as the request needs it.
        unsafe {
            if let [start] = starts[..] {
                api.MPI_Rget(to, len, byte, owner, start, len, byte, window, &mut request)?;
            } else {
                let (count, mut list) = (runs.len() as c_int, Handle::default());
                api.MPI_Type_create_hindexed(
                    count,
                    lens.as_ptr(),
                    starts.as_ptr(),
                    byte,
                    &mut list,
                )?;
                api.MPI_Type_commit(&mut list)?;
                api.MPI_Rget(to, len, byte, owner, 0, 1, list, window, &mut request)?;
                // Failing to free it loses only memory, and must not lose the request.
                let _ = api.MPI_Type_free(&mut list);
            }
        }
        Ok(request)
    }
}

impl Memory for Rma {
    fn read(&self, readings: &[Reading], dtype: DType) -> Result<Tensor> {
        let mut output = Uninit::new(Reading::total(readings, dtype), dtype)?;
        let mut to = output.bytes().cast::<u8>();
        let owners = readings.iter().map(|reading| self.places[reading.buffer].0);
        self.complete(owners, |window, requests| {
            for reading in readings {
                for runs in batches(&reading.runs, CHUNK) {
                    // SAFETY: `output` has space for all the runs, and outlives the requests.
                    unsafe {
                        requests.push(self.get(window, reading.buffer, &runs, to)?);
                        to = to.add(runs.iter().map(Range::len).sum());
                    }
                }
            }
            Ok(())
        })?;
        // SAFETY: the requests have filled it.
        Ok(unsafe { output.into_tensor() })
    }

    fn write(&self, buffer: usize, start: usize, bytes: &[u8]) -> Result<()> {
        let (owner, words) = self.places[buffer];
        self.put(owner, words + LINE + start, bytes)
    }

    // Sums alone, as MPI promises atomicity only among calls with the same op. Compare-and-swap
    // also crashes Open MPI 4.1 between the processes of one machine.
    fn add(&self, buffer: usize, change: Control) -> Result<Control> {
        let (api, (owner, start), mut before) = (self.api, self.places[buffer], Control::default());
        let (words, word) = ((size_of::<Control>() / size_of::<i64>()) as c_int, api.handles.i64);
        // SAFETY: both sets of words outlive the request.
        self.complete([owner], |window, requests| unsafe {
            api.MPI_Rget_accumulate(
                (&raw const change).cast(),
                words,
                word,
                (&raw mut before).cast(),
                words,
                word,
                owner,
                start as isize,
                words,
                word,
                api.handles.sum,
                window,
                requests.push_mut(Handle::default()),
            )
        })?;
        Ok(before)
    }

    fn free(&self) -> Result<()> {
        self.in_mpi(|job| {
            let mut this = job.windows.extract_if(.., |(id, _)| *id == self.id);
            // SAFETY: every rank of the group frees it now, and its handle is forgotten.
            this.try_for_each(|(_, window)| unsafe { free_window(self.api, window) })
        })
    }
}

/// The runs, cut and grouped so that each group holds from 1 to `limit` bytes.
fn batches(runs: &[Range<usize>], limit: usize) -> Vec<Vec<Range<usize>>> {
    let (mut batches, mut left) = (Vec::new(), 0);
    for mut run in runs.iter().cloned() {
        while !run.is_empty() {
            if left == 0 {
                batches.push(Vec::new());
                left = limit;
            }
            let (len, last) = (run.len().min(left), batches.len() - 1);
            batches[last].push(run.start..run.start + len);
            (run.start, left) = (run.start + len, left - len);
        }
    }
    batches
}

#[test]
fn runs_are_cut_at_the_limit() {
    let cut = batches(&[0..3, 5..5, 10..19, 30..31], 5);
    assert_eq!(format!("{cut:?}"), "[[0..3, 10..12], [12..17], [17..19, 30..31]]");
}

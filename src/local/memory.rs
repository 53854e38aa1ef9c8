//! Fresh memory for the results of CPU kernels.

use std::cell::RefCell;
use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::allocation::try_zeroed_vec;
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::number::Number;
use crate::error::{Error, Result};

/// Elements that are worth a task of their own, and stay in cache while it runs.
pub(crate) const GRAIN: usize = 1 << 13;

/// A piece of a result that is written once, from the front, and so need not be zeroed first.
pub(crate) struct Sink<'a, T> {
    /// What is still to be written.
    rest: &'a mut [MaybeUninit<T>],
}

impl<'a, T: Number> Sink<'a, T> {
    pub fn len(&self) -> usize {
        self.rest.len()
    }

    /// Appends the next elements by a raw write, and lends them.
    ///
    /// # Safety
    /// `write` initializes all that it is given.
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut [MaybeUninit<T>]),
    ) -> &'a mut [T] {
        let (next, rest) = std::mem::take(&mut self.rest).split_at_mut(len);
        self.rest = rest;
        write(next);
        // SAFETY: the caller's.
        unsafe { next.assume_init_mut() }
    }

    /// Appends `f` of each pair of elements.
    #[inline(always)]
    pub fn zip<A: Copy, B: Copy>(
        &mut self,
        a: &[A],
        b: &[B],
        f: impl Fn(A, B) -> T,
    ) -> &'a mut [T] {
        let b = &b[..a.len()];
        // SAFETY: the three slices are equally long.
        unsafe {
            self.put(
                a.len(),
                #[inline(always)]
                |next| {
                    for ((next, &a), &b) in next.iter_mut().zip(a).zip(b) {
                        next.write(f(a, b));
                    }
                },
            )
        }
    }

    /// Appends `f` of each element.
    #[inline(always)]
    pub fn map<U: Copy>(&mut self, a: &[U], f: impl Fn(U) -> T) -> &'a mut [T] {
        self.zip(
            a,
            a,
            #[inline(always)]
            |a, _| f(a),
        )
    }

    /// Appends one value so many times.
    pub fn repeat(&mut self, len: usize, value: T) -> &'a mut [T] {
        // SAFETY: `fill` writes all.
        unsafe { self.put(len, |next| next.fill(MaybeUninit::new(value))) }
    }

    /// Makes all the rest zero.
    pub fn zeros(&mut self) -> &'a mut [T] {
        self.repeat(self.len(), T::zero())
    }
}

/// A vector that the rank's threads write in pieces of `piece` elements. `write` gets a piece with
/// its start, and what it leaves out is zero.
pub(crate) fn written<T: Number>(
    len: usize,
    piece: usize,
    write: &(dyn Fn(usize, &mut Sink<T>) + Sync),
) -> Result<Vec<T>> {
    let mut vector = with_capacity(len)?;
    let spare = &mut vector.spare_capacity_mut()[..len];
    let run = |(index, rest)| {
        let mut sink = Sink { rest };
        write(index * piece, &mut sink);
        sink.zeros();
    };
    if len > piece {
        spare.par_chunks_mut(piece).enumerate().for_each(run);
    } else if len > 0 {
        run((0, spare));
    }
    // SAFETY: the pieces cover `len` elements.
    unsafe { vector.set_len(len) };
    Ok(vector)
}

/// [`written`] for a kernel that writes in any order, or adds: it gets a piece of zeros.
pub(crate) fn filled<T: Number>(
    len: usize,
    piece: usize,
    fill: &(dyn Fn(usize, &mut [T]) + Sync),
) -> Result<Vec<T>> {
    written(len, piece, &|start, sink| fill(start, sink.zeros()))
}

/// Gets the index of a run of rows and of a run of columns, and that part of each of the rows.
type WriteTile<'a, T> = &'a (dyn Fn([usize; 2], &mut [Sink<T>]) + Sync);

/// [`written`] for a matrix in tiles. The runs of rows, and those of columns, adjoin from 0.
pub(crate) fn tiled<T: Number>(
    [rows, columns]: [&[Range<usize>]; 2],
    write: WriteTile<T>,
) -> Result<Vec<T>> {
    let [height, width] = [rows, columns].map(|runs| runs.iter().map(Range::len).sum::<usize>());
    let mut vector = with_capacity(height * width)?;
    let mut rest = &mut vector.spare_capacity_mut()[..height * width];
    let bands = rows.iter().map(|rows| rest.split_off_mut(..rows.len() * width).expect("it fits"));
    Vec::from_iter(bands).into_par_iter().enumerate().for_each(|(down, mut band)| {
        let mut tiles =
            Vec::from_iter(columns.iter().map(|_| Vec::with_capacity(rows[down].len())));
        for _ in rows[down].clone() {
            for (tile, columns) in tiles.iter_mut().zip(columns) {
                tile.push(Sink { rest: band.split_off_mut(..columns.len()).expect("it fits") });
            }
        }
        tiles.into_par_iter().enumerate().for_each(|(across, mut tile)| {
            write([down, across], &mut tile);
            tile.iter_mut().for_each(|sink| _ = sink.zeros());
        });
    });
    // SAFETY: the tiles cover the matrix.
    unsafe { vector.set_len(height * width) };
    Ok(vector)
}

/// The bytes of a line of the cache.
pub(crate) const LINE: usize = 64;

/// Hints that the line with an address will soon be used. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(_address: usize) {
    // SAFETY: every x86-64 has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_address));
    }
}

/// The same for a short run. The processor finds the rest of a long one by itself.
#[inline(always)]
pub(crate) fn prefetch_run<T>(start: *const T, len: usize) {
    let last = (len * size_of::<T>()).clamp(1, 2 * LINE) - 1;
    [0, last / 2, last].into_iter().for_each(|byte| prefetch(start.addr().wrapping_add(byte)));
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

thread_local! {
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

/// Room to work in, which starts on a line of the cache. A thread keeps it for its next task, and so
/// need not zero it again.
pub(crate) struct Scratch<T>(Vec<Line>, PhantomData<T>);

impl<T: Number> Scratch<T> {
    pub fn new() -> Self {
        Self(Vec::new(), PhantomData)
    }

    /// So many elements, with any values.
    pub fn take(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(LINE);
        if self.0.len() < lines {
            let spare = SPARE.with_borrow_mut(|spare| {
                let fits = spare.iter().enumerate().filter(|(_, room)| room.len() >= lines);
                let best = fits.min_by_key(|(_, room)| room.len()).map(|(at, _)| at);
                best.map(|at| spare.swap_remove(at))
            });
            *self = Self(spare.unwrap_or_else(|| vec![Line::zeroed(); lines]), PhantomData);
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }

    /// What was taken last, and perhaps more.
    pub fn all(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    /// So many elements, as `write` makes them. What it leaves out is zero.
    pub fn written(&mut self, len: usize, write: impl FnOnce(&mut Sink<T>)) -> &mut [T] {
        let room = self.take(len);
        // SAFETY: a sink's users write only initialized elements.
        let mut sink = Sink { rest: unsafe { &mut *(&raw mut *room as *mut [MaybeUninit<T>]) } };
        write(&mut sink);
        sink.zeros();
        room
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        const KEPT: usize = 2 << 20;
        if (1..=KEPT / LINE).contains(&self.0.len()) {
            SPARE.with_borrow_mut(|spare| {
                spare.push(std::mem::take(&mut self.0));
                while spare.len() > 8 || spare.iter().map(Vec::len).sum::<usize>() > KEPT / LINE {
                    spare.remove(0);
                }
            });
        }
    }
}

/// An empty vector with room for so many elements.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    if exceeds_the_machine::<T>(len) || vector.try_reserve_exact(len).is_err() {
        return Err(out_of_memory::<T>(len));
    }
    prefer_huge_pages(vector.spare_capacity_mut());
    Ok(vector)
}

/// Zeros that cost nothing until they are written.
pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let zeros = (!exceeds_the_machine::<T>(len)).then(|| try_zeroed_vec(len).ok());
    let mut zeros = zeros.flatten().ok_or_else(|| out_of_memory::<T>(len))?;
    prefer_huge_pages(&mut zeros);
    Ok(zeros)
}

/// Tries an allocation that a library is about to make, and whose failure would abort the process.
pub(crate) fn check_allocation(bytes: usize) -> Result<()> {
    if bytes >= LARGE {
        black_box(with_capacity::<u8>(bytes)?);
    }
    Ok(())
}

/// The bytes from which an allocation is worth a second look.
const LARGE: usize = 16 << 20;

/// Linux may grant such an allocation, and kill the process when it is used.
fn exceeds_the_machine<T>(len: usize) -> bool {
    static TOTAL: LazyLock<usize> =
        LazyLock::new(|| host_memory(&["MemTotal:", "SwapTotal:"]).unwrap_or(usize::MAX));
    let bytes = len.saturating_mul(size_of::<T>());
    bytes >= LARGE && bytes > *TOTAL
}

/// The sum of some lines of `/proc/meminfo` in bytes, within a container's limit.
pub(crate) fn host_memory(lines: &[&str]) -> Option<usize> {
    let read = |path| std::fs::read_to_string(path).ok();
    let info = read("/proc/meminfo")?;
    let kib = |name: &&str| {
        let kib = info.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
        kib.trim().parse::<usize>().ok()
    };
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|path| read(path)?.trim().parse().ok());
    Some(limits.fold(lines.iter().map(kib).sum::<Option<usize>>()? << 10, usize::min))
}

pub(crate) fn out_of_memory<T>(len: usize) -> Error {
    let bytes = len as u128 * size_of::<T>() as u128;
    Error::other(format!(
        "out of memory: {bytes} more bytes are beyond the limit of this machine, or of `ulimit -v`"
    ))
}

/// Page faults on a large fresh buffer cost more than most kernels, and huge pages make them rare.
pub(super) fn prefer_huge_pages<T>(memory: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skip = start.align_offset(HUGE);
    let len = size_of_val(memory).saturating_sub(skip) / HUGE * HUGE;
    if len > 0 {
        // SAFETY: the range lies within `memory`, and the advice does not change its contents.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start.add(skip).cast(), len, libc::MADV_HUGEPAGE);
        }
    }
}

/// Tells glibc to keep freed blocks for the next op, which would otherwise spend much of its time on
/// page faults. It leaves alone a process whose user has tuned malloc.
pub(crate) fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        static DONE: std::sync::Once = std::sync::Once::new();
        DONE.call_once(|| {
            let tunes = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
                name.to_string_lossy().starts_with("MALLOC_")
                    || value.to_string_lossy().contains("glibc.malloc.")
            };
            if !std::env::vars_os().any(tunes) {
                let one_core = std::thread::available_parallelism().is_ok_and(|n| n.get() == 1);
                // SAFETY: the calls take no pointers, and change only where free memory is kept.
                unsafe {
                    libc::mallopt(libc::M_MMAP_MAX, 0);
                    libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
                    // A thread's arena unmaps an empty heap of 64 MiB unless this much is to spare.
                    libc::mallopt(libc::M_TOP_PAD, 64 << 20);
                    // Only the main arena keeps larger blocks, but busy threads would queue for it.
                    if one_core {
                        libc::mallopt(libc::M_ARENA_MAX, 1);
                    }
                }
            }
        });
    }
}

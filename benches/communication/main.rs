//! Times transfers between two ranks beside `peer.c`, and prints a table. `run` starts it.
//!
//! Both run in the same processes and take turns within milliseconds, as a shared machine changes
//! its speed by more than they differ. The peer runs between jobs, when MPI is free.

use std::ffi::{CString, c_char, c_int};
use std::process::ExitCode;
use std::time::Instant;

use shardtensor::candle::{DType, Tensor};
use shardtensor::{Error, Launcher, ReduceOp, Result, World};

/// Untimed calls before a batch, which touch its memory.
const WARM_UP: usize = 2;

/// `time_calls` of `peer.c`.
type Peer = unsafe extern "C" fn(*const c_char, c_int, c_int, c_int) -> f64;

fn main() -> ExitCode {
    shardtensor::exit_code(compare())
}

fn compare() -> Result<()> {
    let usage = || Error::other("start this through benches/communication/run [BYTES...]");
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or_else(usage)?;
    let size = |word: String| word.parse().ok().filter(|bytes| (4..1 << 30).contains(bytes));
    let sizes: Vec<usize> = arguments.map(size).collect::<Option<_>>().ok_or_else(usage)?;
    let launcher = Launcher::new().ranks(2).threads_per_rank(1);
    let (rank, transport) = launcher.run(|world| Ok((world.rank(), world.transport())))?[0];
    if transport != "mpi" {
        return Err(usage());
    }
    // SAFETY: the library is `peer.c`, which runs nothing when loaded.
    let library = unsafe { libloading::Library::new(path) }.map_err(Error::other)?;
    // SAFETY: `Peer` is the function's signature.
    let peer = *unsafe { library.get::<Peer>("time_calls") }.map_err(Error::other)?;

    let mut table = "| call | bytes | C, µs | checks on, µs | off, µs | bandwidth, on | off |\n\
                     |---|--:|--:|--:|--:|--:|--:|\n"
        .to_owned();
    for name in ["get", "put", "all_reduce", "all_to_all"] {
        for &bytes in &sizes {
            let (calls, c_name) = (((32 << 20) / bytes).clamp(2, 500), CString::new(name).unwrap());
            let round = |_| {
                let [len, warm_up, count] = [bytes, WARM_UP, calls].map(|number| number as c_int);
                // SAFETY: MPI has started, and no job is using it.
                let c = unsafe { peer(c_name.as_ptr(), len, warm_up, count) };
                let ours = |checks| {
                    launcher.clone().checks(checks).run(|world| time(world, name, bytes, calls))
                };
                let (on, off) = (ours(true)?[0], ours(false)?[0]);
                Ok([1e6 * c, 1e6 * on, 1e6 * off, 100. * c / on, 100. * c / off])
            };
            let rounds = (0..if bytes > 16 << 20 { 5 } else { 15 }).map(round);
            let [c, on, off, share_on, share_off] = medians(rounds.collect::<Result<_>>()?);
            table += &format!(
                "| {name} | {bytes} | {c:.2} | {on:.2} | {off:.2} | {share_on:.0}% | {share_off:.0}% |\n"
            );
        }
    }
    if rank == 0 {
        print!("{table}");
    }
    Ok(())
}

/// The seconds that one call takes.
fn time(world: &World, name: &str, bytes: usize, calls: usize) -> Result<f64> {
    let (comm, one_sided) = (world.comm(), matches!(name, "get" | "put"));
    let data = Tensor::ones(bytes / size_of::<f32>(), DType::F32, world.device())?;
    let owned = [("data", &data)];
    let owned = if world.rank() == 1 { &owned[..] } else { &[] };
    let window = one_sided.then(|| comm.publish(0, owned)).transpose()?;
    let parts = [data.clone(), data.clone()];
    let call = |_| match (name, &window) {
        (_, Some(_)) if world.rank() == 1 => Ok(()),
        ("get", Some(window)) => window.get("data", ..).map(drop),
        (_, Some(window)) => window.put("data", 0, &data),
        ("all_reduce", _) => comm.all_reduce(&data, ReduceOp::Sum).map(drop),
        _ => comm.all_to_all(&parts).map(drop),
    };
    (0..WARM_UP).try_for_each(call)?;
    comm.barrier()?;
    let start = Instant::now();
    (0..calls).try_for_each(call)?;
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

fn medians<const N: usize>(mut rounds: Vec<[f64; N]>) -> [f64; N] {
    std::array::from_fn(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[rounds.len() / 2][column]
    })
}

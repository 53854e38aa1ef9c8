//! Decides how a job runs.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::job::Job;
use super::observe::Observers;
use super::rank::{Options, no_thread};
use super::variables::{MOST_THREADS, check_host_kernels, count, switch, variable};
use super::view::World;
use crate::comm::{Monitor, MpiLauncher, Permissions, Settings, TO_RUN_ALONE, Threads};
use crate::error::{Error, Result, ensure, say};
use crate::local::cuda::Choices;
use crate::local::device::DeviceKind;
use crate::local::memory::keep_freed_memory;

/// Runs `program` on every rank, with the defaults of [`Launcher`].
pub fn launch<T: Send>(program: impl Fn(&World) -> Result<T> + Sync) -> Result<Vec<T>> {
    Launcher::new().run(program)
}

/// Starts a job: on threads when the program was started plainly, and on the processes of
/// `mpirun` or `srun` when one of them started it.
///
/// An option that is not set here comes from its environment variable, or else has its default.
///
/// ```
/// let ranks = shardtensor::Launcher::new().ranks(3).run(|world| Ok(world.rank()))?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "nothing happens until `run`"]
pub struct Launcher {
    ranks: Option<usize>,
    default_ranks: Option<usize>,
    device: Option<DeviceKind>,
    gpu: Option<usize>,
    transport: Option<&'static str>,
    threads_per_rank: Option<usize>,
    timeout: Option<Duration>,
    checks: Option<bool>,
    strict: Option<bool>,
    tf32: Option<bool>,
    trace: Option<PathBuf>,
    tune_malloc: Option<bool>,
    may: Permissions,
}

impl Launcher {
    /// A launcher with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of ranks. Under `mpirun` it must be the number of processes. On threads the
    /// default is `SHARDTENSOR_RANKS`, or 1. `None` leaves it open.
    pub fn ranks(mut self, ranks: impl Into<Option<usize>>) -> Self {
        self.ranks = ranks.into();
        self
    }

    /// What the ranks compute on (`SHARDTENSOR_DEVICE`; the CPU). The GPUs that
    /// `CUDA_VISIBLE_DEVICES` shows go to the ranks of each machine in turn. A device that the
    /// build or the machine lacks is an error. `None` leaves it open.
    pub fn device(mut self, device: impl Into<Option<DeviceKind>>) -> Self {
        self.device = device.into();
        self
    }

    /// Computes on the GPU with this CUDA ordinal in this process, as a host program that has chosen one needs.
    pub fn gpu(mut self, ordinal: usize) -> Self {
        self.gpu = Some(ordinal);
        self.device(DeviceKind::Cuda)
    }

    /// The number of thread ranks when nothing else sets it. It has no effect under `mpirun`.
    pub fn default_ranks(mut self, ranks: usize) -> Self {
        self.default_ranks = Some(ranks);
        self
    }

    /// Runs the ranks as threads of this process, even under `mpirun`
    /// (`SHARDTENSOR_TRANSPORT=threads`).
    pub fn threads(mut self) -> Self {
        self.transport = Some("threads");
        self
    }

    /// Runs a rank in each process of MPI, whatever started them (`SHARDTENSOR_TRANSPORT=mpi`).
    ///
    /// An MPI that the program has started, with `MPI_THREAD_SERIALIZED` or more, is adopted: under a
    /// recognized launcher, also without this. The program then finalizes it, after its last job.
    pub fn mpi(mut self) -> Self {
        self.transport = Some("mpi");
        self
    }

    /// The size of each rank's rayon pool (`SHARDTENSOR_THREADS`). By default the ranks of a
    /// machine divide its cores.
    pub fn threads_per_rank(mut self, threads: usize) -> Self {
        self.threads_per_rank = Some(threads);
        self
    }

    /// How long a rank waits for another (`SHARDTENSOR_TIMEOUT`, in seconds; 600).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Whether each collective first checks that all ranks make the same call on the same tensor
    /// (`SHARDTENSOR_CHECKS`; on). Without this, ranks that diverge may compute wrong numbers.
    pub fn checks(mut self, checks: bool) -> Self {
        self.checks = Some(checks);
        self
    }

    /// Whether an op with no sharded handler fails, where it would gather its inputs with a
    /// warning (`SHARDTENSOR_STRICT`; off).
    pub fn strict(mut self, strict: bool) -> Self {
        self.strict = Some(strict);
        self
    }

    /// Whether matrix products and convolutions in f32 may round their operands to the 10 bits of TF32,
    /// and so use a GPU's tensor cores (`SHARDTENSOR_TF32`; off).
    pub fn tf32(mut self, tf32: bool) -> Self {
        self.tf32 = Some(tf32);
        self
    }

    /// Writes a timeline of all ranks, which [Perfetto](https://ui.perfetto.dev) opens, to a file that
    /// they all see (`SHARDTENSOR_TRACE`). Later jobs of the process add to it.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.trace = Some(file.into());
        self
    }

    /// Leaves the process to the program that hosts the job: turns off [`exit_process`](Self::exit_process),
    /// [`tune_malloc`](Self::tune_malloc), [`catch_signals`](Self::catch_signals) and [`monitor`](Self::monitor).
    pub fn embedded(self) -> Self {
        self.exit_process(false).tune_malloc(false).catch_signals(false).monitor(false)
    }

    /// Whether a failed job with a stuck rank prints its error and exits with status 1 (on).
    /// Otherwise it prints a warning, and waits for that rank.
    pub fn exit_process(mut self, exits: bool) -> Self {
        self.may.exit = exits;
        self
    }

    /// Whether glibc's malloc is told, for good, to keep freed memory (`SHARDTENSOR_KEEP_MEMORY`; on).
    pub fn tune_malloc(mut self, tunes: bool) -> Self {
        self.tune_malloc = Some(tunes);
        self
    }

    /// Whether a job with a monitor holds back Ctrl-C and `SIGTERM`, to say where it was and to remove
    /// half-written files (on). If not, the handlers that MPI installs as it starts are undone too.
    pub fn catch_signals(mut self, catches: bool) -> Self {
        self.may.catch_signals = catches;
        self
    }

    /// Whether a thread that lasts as long as the process watches the job (on). Without it, calls that
    /// are stuck within MPI or CUDA have no timeout, a stalled rank does not say where it is, and one that
    /// works on alone at the end of a run must finish within the timeout.
    pub fn monitor(mut self, monitors: bool) -> Self {
        self.may.monitor = monitors;
        self
    }

    /// Runs `program` on every rank, and gives one result for each rank of this process.
    ///
    /// An error or panic on any rank is the error of the whole job. A rank that does not notice
    /// within seconds, because it never communicates again, cannot be stopped: see
    /// [`exit_process`](Self::exit_process).
    pub fn run<T: Send>(&self, program: impl Fn(&World) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.connect()?.collect(true, &|_, world| program(world))
    }

    /// Starts a job that runs any number of programs in the same worlds. Communicates.
    pub fn start(&self) -> Result<Job> {
        let mut job = self.connect()?;
        job.execute(false, None)?;
        Ok(job)
    }

    fn options(&self) -> Result<Options> {
        let timeout = match self.timeout {
            Some(timeout) => timeout,
            None => {
                let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
                variable("SHARDTENSOR_TIMEOUT", "a number of seconds", seconds)?
                    .unwrap_or(Duration::from_secs(600))
            }
        };
        ensure!(!timeout.is_zero(), "launch", "the timeout must be above zero");
        let device = variable("SHARDTENSOR_DEVICE", "cpu or cuda", |text| text.parse().ok())?;
        let settings = Settings {
            timeout,
            device: self.device.or(device).unwrap_or_default(),
            gpu: self.gpu,
            choices: Choices {
                tf32: self.tf32.or(switch("SHARDTENSOR_TF32")?).unwrap_or(Choices::DEFAULT.tf32),
                cudnn: switch("SHARDTENSOR_CUDNN")?.unwrap_or(Choices::DEFAULT.cudnn),
            },
            nccl: switch("SHARDTENSOR_NCCL")?,
            checks: self.checks.or(switch("SHARDTENSOR_CHECKS")?).unwrap_or(true),
            strict: self.strict.or(switch("SHARDTENSOR_STRICT")?).unwrap_or(false),
            may: self.may,
        };
        check_host_kernels()?;
        let threads = count("threads per rank", self.threads_per_rank, "SHARDTENSOR_THREADS")?;
        let named = std::env::var_os("SHARDTENSOR_TRACE").filter(|name| !name.is_empty());
        let observers = Observers {
            timeline: self.trace.clone().or(named.map(PathBuf::from)),
            profile: switch("SHARDTENSOR_PROFILE")?.unwrap_or(false),
        };
        Ok(Options { settings, threads, observers })
    }

    fn connect(&self) -> Result<Job> {
        let options = self.options()?;
        if self.tune_malloc.or(switch("SHARDTENSOR_KEEP_MEMORY")?).unwrap_or(true) {
            keep_freed_memory();
        }
        if self.may.monitor {
            Monitor::start().map_err(no_thread)?;
        }
        let Some(mpi) = self.mpi_launcher()? else {
            let ranks = count("ranks", self.ranks, "SHARDTENSOR_RANKS")?;
            let ranks = ranks.or(self.default_ranks).unwrap_or(1).clamp(1, MOST_THREADS);
            let transports = Threads::connect(ranks).into_iter().map(|end| Box::new(end) as _);
            return Ok(Job::new(transports.collect(), options));
        };
        let check_size = |size: usize| {
            let ranks = self.ranks.unwrap_or(size);
            ensure!(
                ranks == size,
                "launch",
                "{ranks} ranks were asked for, but the launcher started {size} processes; {TO_RUN_ALONE}"
            );
            Ok(())
        };
        mpi.size.map_or(Ok(()), check_size)?;
        check_size(mpi.start(options.settings)?)?;
        Ok(Job::new(vec![mpi.connect(options.settings)?], options))
    }

    /// The launcher to join, unless the ranks are threads.
    pub(crate) fn mpi_launcher(&self) -> Result<Option<MpiLauncher>> {
        let known = |text: &str| {
            ["auto", "threads", "mpi"].into_iter().find(|name| text.eq_ignore_ascii_case(name))
        };
        match self.transport.or(variable("SHARDTENSOR_TRANSPORT", "auto, threads or mpi", known)?) {
            Some("threads") => Ok(None),
            chosen => MpiLauncher::detect(chosen == Some("mpi")),
        }
    }
}

/// Ends a `main`: prints a job's error once, and not once for each process, and gives the status.
///
/// ```no_run
/// fn main() -> std::process::ExitCode {
///     shardtensor::exit_code(shardtensor::launch(|world| world.comm().barrier()))
/// }
/// ```
pub fn exit_code<T>(result: Result<T>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let known_to_all = matches!(error, Error::Failed { .. });
    if !known_to_all || MpiLauncher::process_rank().unwrap_or(0) == 0 {
        say!("error: {error}");
    }
    ExitCode::FAILURE
}

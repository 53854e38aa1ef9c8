//! A test that starts itself again as a job of three ranks, to see from outside how that ends.

use std::ffi::c_int;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use shardtensor::{Launcher, Result, World};
use tempfile::TempDir;

use super::mpi;

const FOLDER: &str = "SHARDTENSOR_TEST_CHILD";

/// Far more than any job needs, and less than the default timeout or [`stall`].
const PATIENCE: Duration = Duration::from_secs(300);

/// Never communicates again.
pub fn stall() -> Result<()> {
    std::thread::sleep(Duration::from_secs(500));
    Ok(())
}

/// In a job that [`Job::start`] started, runs `program` with a folder for its files, and exits.
pub fn be_the_job(program: impl Fn(&World, &Path) -> Result<()> + Sync) {
    let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else { return };
    let result = Launcher::new().ranks(3).run(|world| {
        world.comm().barrier()?;
        let name = folder.join(format!("rank-{}", world.rank()));
        fs::write(name.with_extension("new"), std::process::id().to_string())?;
        fs::rename(name.with_extension("new"), name)?;
        // A fault must not stop a rank before it has said who it is.
        while !(0..3).all(|rank| folder.join(format!("rank-{rank}")).exists()) {
            std::thread::sleep(Duration::from_millis(5));
        }
        program(world, &folder.join("files"))
    });
    let failed = result.is_err();
    shardtensor::exit_code(result);
    std::process::exit(failed.into());
}

/// The commands that start this binary under each MPI, and then plainly.
pub fn commands() -> Vec<Command> {
    let this = std::env::current_exe().unwrap();
    let under_mpi = mpi::installed().into_iter().map(|mpi| mpi.command(3, &this));
    under_mpi.chain([Command::new(&this)]).collect()
}

pub struct Job {
    child: Child,
    folder: TempDir,
    start: Instant,
    pub command: String,
}

pub struct Ending {
    pub status: ExitStatus,
    pub stderr: String,
    /// The launcher's and the ranks' output, with the command.
    pub log: String,
    folder: TempDir,
}

impl Job {
    /// Runs the calling test by a command.
    pub fn start(mut command: Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = |name| File::create(folder.path().join(name)).unwrap();
        fs::create_dir(folder.path().join("files")).unwrap();
        let test = std::thread::current().name().unwrap().to_owned();
        command
            .args([&test, "--exact", "--include-ignored", "--nocapture"])
            .env(FOLDER, folder.path());
        // SAFETY: `signal` may be called after a fork. A shell's background jobs ignore Ctrl-C.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let child = command.stdout(log("stdout")).stderr(log("stderr")).spawn().unwrap();
        Self { child, folder, start: Instant::now(), command: format!("{command:?}") }
    }

    pub fn files(&self) -> PathBuf {
        self.folder.path().join("files")
    }

    /// The process of a rank, once that runs the program.
    pub fn process(&self, rank: usize) -> u32 {
        let path = self.folder.path().join(format!("rank-{rank}"));
        self.until("a rank to start", || path.exists());
        fs::read_to_string(path).unwrap().parse().unwrap()
    }

    /// The process that was started: the launcher, or the one that has all threads.
    pub fn launcher(&self) -> u32 {
        self.child.id()
    }

    pub fn until(&self, what: &str, mut happened: impl FnMut() -> bool) {
        while !happened() {
            if self.start.elapsed() > PATIENCE {
                signal(self.launcher(), libc::SIGTERM);
                panic!("waited in vain for {what}: {}", self.log());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Waits until no rank's process is left.
    pub fn outlive_the_ranks(&self) {
        let processes = [0, 1, 2].map(|rank| self.process(rank));
        self.until("the ranks to end", || !processes.into_iter().any(is_alive));
    }

    /// Waits until the job has ended, and none of its processes is left.
    pub fn end(mut self) -> Ending {
        self.outlive_the_ranks();
        self.until("the launcher to end", || !is_alive(self.launcher()));
        let status = self.child.wait().unwrap();
        Ending { status, stderr: self.read("stderr"), log: self.log(), folder: self.folder }
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(name)).unwrap()).into()
    }

    fn log(&self) -> String {
        format!("{}\n{}\n{}", self.command, self.read("stdout"), self.read("stderr"))
    }
}

impl Ending {
    pub fn files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder.path().join("files")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    pub fn errors(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| line.starts_with("error: ")).collect()
    }

    /// Asserts a failure with one message, which has all these parts.
    #[track_caller]
    pub fn assert_one_error(&self, parts: &[&str]) {
        let fits =
            matches!(self.errors()[..], [one] if parts.iter().all(|part| one.contains(part)));
        assert!(fits && !self.status.success(), "not one error with {parts:?}: {}", self.log);
    }
}

pub fn signal(process: u32, signal: c_int) {
    // SAFETY: takes no pointers. The process is one that this test started.
    unsafe { libc::kill(process as libc::pid_t, signal) };
}

fn is_alive(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

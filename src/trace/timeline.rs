//! One file of Chrome's trace events, to which all ranks append as they go. It is whole after each
//! append, so a job that is killed leaves a timeline too.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::activity::Activity;
use super::site::Site;
use crate::error::say;

const HEAD: &str = "{\"traceEvents\":[";
const TAIL: &str = "\n]}\n";

/// Events wait until there are so many bytes of them, or for so long.
const BATCH: (usize, Duration) = (1 << 20, Duration::from_secs(1));

/// One rank's track.
pub(crate) struct Timeline {
    /// Gone after a failed write: a full disk should not end the job that is being watched.
    file: Option<File>,
    /// Perfetto takes process 0 for the idle one.
    process: usize,
    /// When it was opened, and that moment on the file's clock.
    opened: (Instant, Duration),
    /// Each begins with a comma.
    events: String,
    written: Instant,
}

impl Timeline {
    /// Empties the file unless an earlier job of this process did, and gives its time zero.
    pub fn create(path: &Path) -> io::Result<SystemTime> {
        static CREATED: Mutex<BTreeMap<PathBuf, SystemTime>> = Mutex::new(BTreeMap::new());
        let mut created = CREATED.lock();
        if !created.contains_key(path) || !path.exists() {
            std::fs::write(path, [HEAD, TAIL].concat())?;
            created.insert(path.into(), SystemTime::now());
        }
        Ok(created[path])
    }

    pub fn open(path: &Path, zero: SystemTime, rank: usize) -> io::Result<Self> {
        let (file, now) = (Some(File::options().write(true).open(path)?), Instant::now());
        let opened = (now, zero.elapsed().unwrap_or_default());
        let mut timeline =
            Self { file, process: rank + 1, opened, events: String::new(), written: now };
        let name = format!("rank {rank}");
        timeline.push(json!({"ph": "M", "name": "process_name", "args": {"name": name}}));
        Ok(timeline)
    }

    pub(super) fn add(
        &mut self,
        activity: Activity,
        start: Instant,
        elapsed: Duration,
        bytes: u64,
    ) {
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let source = Site::current().map(|site| site.to_string());
        let (category, args) = if activity.communicates {
            ("comm", json!({"bytes": bytes, "source": source}))
        } else {
            ("op", json!({"handler": activity.handler, "source": source}))
        };
        let (ts, dur) = (micros(start - self.opened.0 + self.opened.1), micros(elapsed));
        self.push(
            json!({"ph": "X", "name": activity.name, "cat": category, "ts": ts, "dur": dur, "args": args}),
        );
        if self.events.len() > BATCH.0 || self.written.elapsed() > BATCH.1 {
            self.flush(Duration::ZERO);
        }
    }

    fn push(&mut self, mut event: Value) {
        (event["pid"], event["tid"]) = (self.process.into(), self.process.into());
        self.events += &format!(",\n{event}");
    }

    /// A lock, and not `O_APPEND`, orders the ranks: it also works over NFS. A rank that has stalled
    /// may hold it, so the events wait for the next time if it is not free within `patience`.
    fn flush(&mut self, patience: Duration) {
        self.written = Instant::now();
        let Some(file) = &self.file else { return self.events.clear() };
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if self.written.elapsed() > patience {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let appended = append(file, &std::mem::take(&mut self.events));
        let _ = file.unlock();
        if let Err(error) = appended {
            say!("warning: the timeline of rank {} stops here: {error}", self.process - 1);
            self.file = None;
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.flush(Duration::from_secs(3));
    }
}

fn append(file: &File, events: &str) -> io::Result<()> {
    let len = file.metadata()?.len();
    let end = len.saturating_sub(TAIL.len() as u64);
    let events = if end == HEAD.len() as u64 { events.trim_start_matches(',') } else { events };
    file.write_all_at([events, TAIL].concat().as_bytes(), end).inspect_err(|_| {
        let _ = file.set_len(len).and_then(|()| file.write_all_at(TAIL.as_bytes(), end));
    })
}

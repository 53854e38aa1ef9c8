//! Times this thread's spans, for as long as a profile or a timeline wants them.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use super::activity::Activity;
use super::profile::{Profile, Row};
use super::timeline::Timeline;

thread_local! {
    static RECORDER: RefCell<Recorder> =
        const { RefCell::new(Recorder { open: Vec::new(), profiles: Vec::new(), timeline: None }) };
}

struct Recorder {
    open: Vec<Open>,
    profiles: Vec<Profile>,
    timeline: Option<Timeline>,
}

struct Open {
    activity: Activity,
    start: Instant,
    /// The time of the spans within it that have rows of their own.
    nested: Duration,
    /// These two leave those spans out.
    bytes: u64,
    communicating: Duration,
}

/// Opens a span and gives true, unless nobody listens.
pub(super) fn begin(activity: Activity) -> bool {
    RECORDER.with_borrow_mut(|recorder| {
        let wanted = !recorder.profiles.is_empty() || recorder.timeline.is_some();
        if wanted {
            let (start, zero) = (Instant::now(), Duration::ZERO);
            recorder.open.push(Open {
                activity,
                start,
                nested: zero,
                bytes: 0,
                communicating: zero,
            });
        }
        wanted
    })
}

/// Closes the innermost span, which itself sent so many bytes.
pub(super) fn end(sent: u64) {
    RECORDER.with_borrow_mut(|Recorder { open, profiles, timeline }| {
        let Some(Open { activity, start, nested, bytes, communicating }) = open.pop() else {
            return;
        };
        let elapsed = start.elapsed();
        if let Some(timeline) = timeline {
            timeline.add(activity, start, elapsed, sent);
        }
        let communicating = if activity.communicates { elapsed } else { communicating };
        match open.last_mut() {
            // Steps that bypass the registry count for the op that they serve.
            Some(outer) if activity.handler.is_none() => {
                outer.nested += nested;
                outer.bytes += bytes + sent;
                outer.communicating += communicating;
            }
            outer => {
                outer.into_iter().for_each(|outer| outer.nested += elapsed);
                let (op, handler, time) = (activity.name, activity.handler, elapsed - nested);
                let row = Row { op, handler, calls: 1, bytes: bytes + sent, time, communicating };
                profiles.iter_mut().for_each(|profile| profile.add(&row));
            }
        }
    });
}

/// Runs `f`, and gives with its result what this rank spent on each op. Does not communicate.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, trace};
/// Launcher::new().ranks(2).run(|world| {
///     let x = ShardTensor::arange(0f32, 10., &world.mesh(), &[Shard(0)])?;
///     let (total, profile) = trace::profile(|| x.sqr()?.sum_all());
///     assert!(profile.rows().iter().any(|row| row.op == "sqr" && row.bytes == 0));
///     println!("{profile}");
///     total
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub fn profile<T>(f: impl FnOnce() -> T) -> (T, Profile) {
    RECORDER.with_borrow_mut(|recorder| recorder.profiles.push(Profile::default()));
    let result = f();
    let profile = RECORDER.with_borrow_mut(|recorder| recorder.profiles.pop());
    (result, profile.unwrap_or_default().sorted())
}

/// Runs `f`, and writes its spans to a timeline.
pub(crate) fn with_timeline<T>(timeline: Option<Timeline>, f: impl FnOnce() -> T) -> T {
    RECORDER.with_borrow_mut(|recorder| recorder.timeline = timeline);
    let result = f();
    RECORDER.with_borrow_mut(|recorder| recorder.timeline = None);
    result
}

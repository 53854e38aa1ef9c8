//! Profiles, timelines and `tracing` spans.

use std::sync::{Arc, Mutex};

use serde_json::Value;
use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::DType;
use shardtensor::{Launcher, Result, ShardTensor, World, trace};
use tracing::{Event, Metadata, Subscriber, span};

use crate::common::job::{Job, be_the_job, commands};
use crate::common::{assert_fails, on_ranks};

/// Gives the line on which it gathers.
fn step(world: &World) -> Result<u32> {
    let x = ShardTensor::ones((6, 4), DType::F32, &world.mesh(), &[Shard(0)])?;
    let weight =
        ShardTensor::ones((4, 5), DType::F32, &world.mesh(), &[Replicate])?.requires_grad();
    x.matmul(&weight)?.sqr()?.sqr()?.sum_all()?.backward()?;
    x.full_tensor().map(|_| line!())
}

#[test]
fn a_profile_counts_every_call_and_byte_once() {
    on_ranks(&[3], |world| {
        let (before, start) = (world.traffic(), std::time::Instant::now());
        let (result, profile) = trace::profile(|| step(world));
        let rows = profile.rows();
        let row = |op: &str, gradient: bool| {
            let row = rows
                .iter()
                .find(|row| row.op == op && (row.handler == Some("gradient")) == gradient);
            row.map(|row| (row.calls, row.bytes))
        };
        assert_eq!([row("sqr", false), row("sqr", true)], [Some((2, 0)); 2], "{profile}");
        assert_eq!(row("backward", false), Some((1, 4 * 5 * 4)), "{profile}");
        assert_eq!(row("full_tensor", false), Some((1, 2 * (2 * 4 * 4))), "{profile}");
        assert_eq!(
            rows.iter().map(|row| row.bytes).sum::<u64>(),
            (world.traffic() - before).bytes()
        );
        assert!(rows.iter().map(|row| row.time).sum::<std::time::Duration>() <= start.elapsed());
        assert!(rows.iter().all(|row| row.communicating <= row.time));
        assert_eq!(profile.to_string().lines().count(), rows.len() + 1);
        result.map(drop)
    });
}

#[test]
fn a_timeline_has_a_track_of_nested_spans_for_each_rank() {
    be_the_job(|world, _| (0..50).try_for_each(|_| step(world).map(drop)));
    let line = Launcher::new().run(step).unwrap()[0];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("timeline.json");
    for mut command in commands() {
        command.env("SHARDTENSOR_TRACE", &path).env("SHARDTENSOR_PROFILE", "1");
        let ending = Job::start(command).end();
        assert!(ending.status.success(), "{}", ending.log);
        assert_eq!(ending.stderr.matches("\nfull_tensor ").count(), 1, "{}", ending.log);

        let file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        for rank in 0..3 {
            let track: Vec<&Value> = file["traceEvents"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|event| event["pid"] == rank + 1)
                .collect();
            let named =
                |name: &str| track.iter().filter(|event| event["name"] == name).collect::<Vec<_>>();
            assert_eq!(track[0]["args"]["name"], format!("rank {rank}"));
            let (ops, gathers) = (named("full_tensor"), named("all_gather"));
            assert_eq!([ops.len(), gathers.len()], [50, 50]);
            let times = |event: &Value| ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
            for (op, gather) in ops.into_iter().zip(gathers) {
                let ([start, length], [inner, part]) = (times(op), times(gather));
                assert!(start <= inner && inner + part <= start + length + 1e-3);
                assert_eq!(gather["args"]["bytes"], 64);
                assert_eq!(gather["args"]["source"], format!("at {}:{line}", file!()));
            }
        }
    }
}

#[test]
fn a_timeline_that_cannot_be_written_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let launcher = Launcher::new().ranks(2).trace(folder.path().join("missing/timeline.json"));
    assert_fails(launcher.run(step), &["timeline.json: cannot write the timeline"]);
}

/// Keeps each span's name and fields.
#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<String>>>);

impl Subscriber for Spans {
    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        let mut spans = self.0.lock().unwrap();
        spans.push(format!("{} {}", span.metadata().name(), span.values()));
        span::Id::from_u64(spans.len() as u64)
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_subscriber_sees_ops_and_communication() {
    be_the_job(|world, _| {
        static SPANS: std::sync::LazyLock<Spans> = std::sync::LazyLock::new(|| {
            let spans = Spans::default();
            tracing::subscriber::set_global_default(spans.clone()).unwrap();
            spans
        });
        let spans = &SPANS.0;
        step(world)?;
        for words in [["op ", "\"matmul\"", "\"contraction\""], ["comm ", "call", "\"all_gather\""]]
        {
            let spans = spans.lock().unwrap();
            assert!(
                spans.iter().any(|span| words.iter().all(|word| span.contains(word))),
                "{spans:?}"
            );
        }
        Ok(())
    });
    let ending = Job::start(commands().pop().unwrap()).end();
    assert!(ending.status.success(), "{}", ending.log);
}

#[test]
fn a_closed_pipe_takes_the_profile_and_not_the_job() {
    be_the_job(|world, _| {
        let (reader, writer) = std::io::pipe()?;
        drop(reader);
        // SAFETY: both descriptors are open, and stderr stays so.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&writer), libc::STDERR_FILENO) };
        step(world).map(drop)
    });
    let mut command = commands().pop().unwrap();
    command.env("SHARDTENSOR_PROFILE", "1");
    assert!(Job::start(command).end().status.success());
}

//! What rank 0 shows while a job runs. The bar appears only on a terminal.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use shardtensor::{Result, World};

const STEPS: u64 = 1000;

static BAR: LazyLock<ProgressBar> =
    LazyLock::new(|| ProgressBar::with_draw_target(Some(STEPS), ProgressDrawTarget::stderr()));

/// Prints a note or a warning once for the whole job.
pub fn tell(world: &World, message: fmt::Arguments) {
    if world.rank() == 0 {
        BAR.suspend(|| eprintln!("{message}"));
    }
}

/// Shows a stage's name while it runs, and gives its seconds until the last rank is done. Communicates.
pub fn stage<T>(
    world: &World,
    name: &'static str,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, f64)> {
    let shown = world.rank() == 0 && !BAR.is_hidden();
    if shown {
        set_template("{spinner} {msg} {elapsed}");
        BAR.set_message(name);
        BAR.reset();
        BAR.enable_steady_tick(Duration::from_millis(100));
    }
    let start = Instant::now();
    let outcome = work().and_then(|done| world.comm().barrier().map(|()| done));
    let seconds = start.elapsed().as_secs_f64();
    if shown {
        BAR.disable_steady_tick();
        BAR.finish_and_clear();
    }
    Ok((outcome?, seconds))
}

/// Shows what part of the stage is done, from 0 to 1.
pub fn advance(done: f64) {
    set_template("{spinner} {msg} {elapsed} {bar:30} {percent}%");
    BAR.set_position((done * STEPS as f64) as u64);
}

fn set_template(template: &str) {
    BAR.set_style(ProgressStyle::with_template(template).expect("a valid template"));
}

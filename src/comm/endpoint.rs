//! One rank's end of a world, and who may communicate through it.

use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use candle_core::Device;
use parking_lot::{Mutex, MutexGuard};

use super::backend::{Backend, Transfers};
use super::context::{Context, State};
use super::health::{Health, tell};
use super::settings::Settings;
use super::traffic::Traffic;
use super::transport::{Transport, pause};
use crate::error::{Error, Result};
use crate::trace::Span;

pub(crate) struct Endpoint {
    pub(super) transport: Box<dyn Transport>,
    pub settings: Settings,
    /// These two are known once the ranks have met.
    pub(super) device: OnceLock<Device>,
    pub(super) backend: OnceLock<Box<dyn Backend>>,
    pub(super) health: Health,
    /// A rank holds it for as long as it waits.
    pub(super) state: Mutex<State>,
}

impl Endpoint {
    pub fn new(transport: Box<dyn Transport>, settings: Settings) -> Self {
        let (device, backend, health, state) = Default::default();
        Self { transport, settings, device, backend, health, state }
    }

    /// Begins a run of the job, on the calling thread.
    pub fn begin_run(&self) -> Result<()> {
        self.transport.begin_run()?;
        // A watchdog may have found it between runs, when it could tell nobody.
        self.health.failure().inspect(|failure| tell(&*self.transport, failure));
        self.claim();
        Ok(())
    }

    /// Makes the calling thread the one that may communicate.
    pub fn claim(&self) {
        self.state.lock().owner = Some(thread::current().id());
    }

    /// Ends a run, and gives the job's first error if there was one.
    pub fn end_run(&self, is_last: bool) -> Result<()> {
        let (mut context, rank) = (self.context(), self.transport.rank());
        self.health.report_timeout(rank);
        context.state.owner = None;
        let late = self.transport.end_run(self.health.failure(), is_last)?;
        self.health.check()?;
        late.into_iter().try_for_each(|envelope| context.handle(envelope))?;
        if is_last { context.state.inbox.check_empty(rank) } else { Ok(()) }
    }

    /// No run follows.
    pub fn end(&self) {
        self.state.lock().has_ended = true;
    }

    pub fn traffic(&self) -> Traffic {
        self.state.lock().traffic
    }

    /// Fails the job: every rank gets this error at its next communication.
    pub fn poison(&self, error: &Error) {
        self.context().poison(error);
    }

    /// Communicates. An error in `talk` is this rank's alone, so it poisons the world.
    #[track_caller]
    pub(super) fn call<T>(
        &self,
        name: &'static str,
        talk: impl FnOnce(&mut Context) -> Result<T>,
    ) -> Result<T> {
        let (mut talk, mut result) = (Some(talk), None);
        self.call_once(name, &mut |context| {
            result = talk.take().map(|talk| talk(context)).transpose()?;
            Ok(())
        })?;
        Ok(result.expect("it has talked"))
    }

    /// Compiled once, and not for each caller.
    #[track_caller]
    fn call_once(
        &self,
        name: &'static str,
        talk: &mut dyn FnMut(&mut Context) -> Result<()>,
    ) -> Result<()> {
        let mut context = self.enter(name)?;
        let (mut span, before) = (Span::comm(name), context.state.traffic.bytes());
        self.health.journal.lock().begin(name);
        let result = context.progress().and_then(|()| talk(&mut context));
        let result = result.inspect_err(|error| context.poison(error));
        self.health.journal.lock().end();
        span.sent(context.state.traffic.bytes() - before);
        result
    }

    fn enter(&self, name: &'static str) -> Result<Context<'_>> {
        let context = self.context();
        let reason = match context.state.owner {
            Some(owner) if owner == thread::current().id() => {
                return self.health.check().map(|()| context);
            }
            Some(_) => "only the thread that runs the rank may communicate for it",
            None if context.state.has_ended => {
                "this world's job has ended; its tensors and meshes cannot communicate any more"
            }
            None => "this world's tensors and meshes can communicate only within `Job::run`",
        };
        Err(Error::invalid(name, reason))
    }

    /// Lets another thread act for a rank that runs, but is not communicating.
    pub(super) fn if_idle(&self, act: impl FnOnce(&mut Context) -> Result<()>) {
        let Some(state) = self.state.try_lock().filter(|state| state.owner.is_some()) else {
            return;
        };
        let mut context = self.context_with(state);
        if let Err(error) = act(&mut context) {
            context.poison(&error);
        }
    }

    pub(super) fn backend(&self) -> Option<&dyn Backend> {
        self.backend.get().map(Box::as_ref)
    }

    /// The watchdog turns a transfer that takes too long into the job's failure.
    pub(super) fn wait_for(&self, which: Transfers) -> Result<()> {
        let Some(backend) = self.backend() else { return Ok(()) };
        let start = Instant::now();
        while !backend.has_finished(which)? {
            self.health.check()?;
            pause(start);
        }
        Ok(())
    }

    fn context(&self) -> Context<'_> {
        self.context_with(self.state.lock())
    }

    fn context_with<'a>(&'a self, state: MutexGuard<'a, State>) -> Context<'a> {
        let Self { transport, settings, health, .. } = self;
        let (transport, backend, settings) = (&**transport, self.backend(), *settings);
        Context { transport, backend, health, settings, is_patient: false, state }
    }
}

#[cfg(feature = "nccl")]
impl crate::local::cuda::Gate for Endpoint {
    fn pass(&self) -> Result<()> {
        self.wait_for(Transfers::Awaited)
    }
}

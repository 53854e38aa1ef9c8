//! Sends a tensor to another mesh, and its gradient back.

use candle_core::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::crossing::{Crossing, Side};
use super::shard_tensor::ShardTensor;
use super::spec::Spec;
use super::tape::{self, State, Step, Visit};
use crate::comm::Scope;
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::copy::to_host;
use crate::local::device::zeros;
use crate::sharding::{Along, Placement, Sharding, Split};
use crate::world::Mesh;

/// What the receivers learn before the data: enough to make the senders' plan.
#[derive(Serialize, Deserialize)]
struct Label {
    dims: Vec<usize>,
    dtype: String,
    from: Axes,
    to: Axes,
    tracked: bool,
    /// Names this transfer. Its data goes over this link, and its gradient over the complement.
    link: u64,
}

/// A sharding without lists: each placement, with its shares.
type Axes = Vec<(Placement, Option<Vec<usize>>)>;

impl ShardTensor {
    /// Sends the tensor to another mesh of the same world, where [`recv_from`](Self::recv_from)
    /// gives it this sharding. A collective of the tensor's mesh, which does not wait for the other.
    ///
    /// Each element crosses once, however many replicas either side has.
    ///
    /// The result is a *token*: a scalar zero that stands for the loss beyond. Its `backward`
    /// waits for the gradient from the other mesh and carries on with it. Tokens can be added to
    /// each other and to a loss, to go through the tape once.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Mesh, Placement::{Replicate, Shard}, ShardTensor, candle::Tensor};
    /// Launcher::new().ranks(4).run(|world| {
    ///     let mesh = Mesh::new(world, &[("stage", 2), ("data", 2)])?;
    ///     let (first, second) = (mesh.slice("stage", 0)?.flatten(), mesh.slice("stage", 1)?.flatten());
    ///     if first.coordinate().is_some() {
    ///         let whole = Tensor::new(&[1f32, 2., 3.], world.device())?;
    ///         ShardTensor::from_full(&whole, &first, &[Shard(0)])?.send_to(&second, &[Replicate])?;
    ///     } else {
    ///         assert_eq!(ShardTensor::recv_from(&first, &second)?.to_vec1::<f32>()?, [1., 2., 3.]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn send_to(&self, mesh: &Mesh, sharding: impl Into<Sharding>) -> Result<Self> {
        const OP: &str = "send_to";
        let (home, comm) = (self.mesh(), self.mesh().comm()?);
        check_worlds(OP, home, mesh)?;
        let target = sharding.into().resolve(OP, self.dims(), mesh.shape())?;
        ensure!(
            !target.axes().iter().filter_map(Along::sharded).any(|(_, split)| split.is_scattered()),
            OP,
            "only the receivers know the lists of {target:?}; send ranges, and redistribute there"
        );
        let tracked = tape::wanted(&[self]);
        let lineage = fingerprint((self.lineage, mesh.id(), &target, tracked));
        let _scope = Scope::enter(OP, lineage);
        check_agreement(home)?;
        let link = fingerprint((lineage, comm.id(), comm.serial(OP)?));
        let from = Side { mesh: home.clone(), sharding: self.sharding().reduced().in_ranges() };
        let to = Side { mesh: mesh.clone(), sharding: target.reduced() };
        let label = Label {
            dims: self.dims().to_vec(),
            dtype: self.dtype().as_str().to_owned(),
            from: axes(&from.sharding),
            to: axes(&target),
            tracked,
            link,
        };
        let note = postcard::to_stdvec(&label).map_err(Error::other)?;
        for &receiver in mesh.ranks().iter().skip(comm.rank()).step_by(comm.size()) {
            home.world().comm().send_note(label_link(home, mesh), &note, receiver)?;
        }
        let crossing = Crossing { dims: label.dims, dtype: self.dtype(), from, to };
        self.send_across(OP, &crossing, link)?;

        let dtype = if self.dtype().is_float() { self.dtype() } else { DType::F32 };
        let scalar = Spec::new((), dtype, home, Sharding::replicated(home.shape().len()))?;
        let zero = Self::from_share(zeros((), dtype, self.device())?, scalar)?;
        let mut token = [zero.with_lineage(link)];
        if tracked {
            let rule = move |visit: Visit| {
                const OP: &str = "the backward of send_to";
                ensure!(
                    !visit.keeps_tape,
                    "grad",
                    "it cannot follow `send_to` to another mesh; only `backward` does"
                );
                visit
                    .gradients
                    .iter()
                    .flatten()
                    .try_for_each(|weight| check_unscaled(OP, weight))?;
                Ok(Step::Gradients(vec![Some(Self::arrive(OP, &crossing.reversed(), !link)?)]))
            };
            tape::record(OP, &[self], &mut token, rule);
        }
        let [token] = token;
        Ok(token)
    }

    /// Waits for the next tensor that the mesh `from` [sends](Self::send_to) to `mesh`. A
    /// collective of `mesh`.
    ///
    /// The shape, dtype and sharding come with the data. If the tensor was on the tape, so is the
    /// result, and a `backward` that reaches it sends its gradient back without waiting.
    #[track_caller]
    pub fn recv_from(from: &Mesh, mesh: &Mesh) -> Result<Self> {
        const OP: &str = "recv_from";
        check_worlds(OP, from, mesh)?;
        let sender = from.ranks()[mesh.comm()?.rank() % from.size()];
        let note = mesh.world().comm().recv_note(OP, label_link(from, mesh), sender)?;
        let label: Label = postcard::from_bytes(&note).map_err(Error::other)?;
        let (link, dtype) = (label.link, label.dtype.parse().map_err(Error::other)?);
        let target = Spec::resolve(OP, Shape::from(&*label.dims), dtype, mesh, sharding(label.to))?;
        let from = Side { mesh: from.clone(), sharding: sharding(label.from) };
        let to = Side { mesh: mesh.clone(), sharding: target.sharding().reduced() };
        let crossing = Crossing { dims: label.dims, dtype, from, to };
        let mut tensor = [Self::arrive(OP, &crossing, link)?.moved(&target)?];
        if label.tracked && tape::is_recording() {
            let spec = target.with_sharding(OP, crossing.to.sharding.clone())?;
            let rule = move |visit: Visit| {
                const OP: &str = "the backward of recv_from";
                ensure!(
                    !visit.keeps_tape,
                    "grad",
                    "it cannot follow `recv_from` to another mesh, where an older input may have had an effect; call `requires_grad` on the inputs after `recv_from`"
                );
                let device = spec.mesh().world().device();
                let zeros =
                    || Self::from_share(zeros(spec.local_shape(), dtype, device)?, spec.clone());
                let gradient = visit.gradients[0].clone().map_or_else(zeros, Ok)?;
                let _scope = Scope::enter(OP, fingerprint((link, gradient.lineage)));
                check_agreement(spec.mesh())?;
                gradient.send_across(OP, &crossing.reversed(), !link)?;
                Ok(Step::Gradients(Vec::new()))
            };
            let state = State::Recorded { inputs: Vec::new(), rule: Box::new(rule), is_open: true };
            tape::attach(OP, state, &mut tensor);
        }
        let [tensor] = tensor;
        Ok(tensor)
    }

    fn send_across(&self, op: &'static str, crossing: &Crossing, link: u64) -> Result<()> {
        let Side { mesh, sharding } = &crossing.from;
        let spec = Spec::resolve(op, self.shape().clone(), self.dtype(), mesh, sharding.clone())?;
        let share = self.moved(&spec)?.local;
        crossing
            .send(&share, link)
            .inspect_err(|error| mesh.world().comm().endpoint().poison(error))
    }

    fn arrive(op: &'static str, crossing: &Crossing, link: u64) -> Result<Self> {
        let Side { mesh, sharding } = &crossing.to;
        let _scope = Scope::enter(op, link);
        let spec = Spec::resolve(
            op,
            Shape::from(&*crossing.dims),
            crossing.dtype,
            mesh,
            sharding.clone(),
        )?;
        let share = crossing.receive(op, link);
        let share = share.inspect_err(|error| mesh.world().comm().endpoint().poison(error))?;
        Ok(Self::from_share(share, spec)?.with_lineage(link))
    }
}

/// A factor on a token would reach this stage alone, or twice if the loss comes back here.
fn check_unscaled(op: &'static str, weight: &ShardTensor) -> Result<()> {
    let weight = weight.reduced()?;
    let weight = cast(&to_host(&weight.local)?, DType::F64)?.to_scalar::<f64>()?;
    ensure!(
        weight == 1.,
        op,
        "the token counts {weight} times in the loss; scale the loss, and then add the token once"
    );
    Ok(())
}

fn check_worlds(op: &'static str, from: &Mesh, to: &Mesh) -> Result<()> {
    ensure!(from.world() == to.world(), op, "{from:?} and {to:?} belong to different worlds");
    Ok(())
}

/// Each sender gives a slice, so replicas that differ would otherwise be spliced in silence.
fn check_agreement(mesh: &Mesh) -> Result<()> {
    if mesh.world().settings().checks {
        mesh.comm()?.meet("a check of the senders")
    } else {
        Ok(())
    }
}

/// The link on which labels go, in order, from one mesh to another.
fn label_link(from: &Mesh, to: &Mesh) -> u64 {
    fingerprint((from.id(), to.id()))
}

fn axes(sharding: &Sharding) -> Axes {
    let axis = |along: &Along| (along.placement, along.split.as_ref().map(Split::shares));
    sharding.axes().iter().map(axis).collect()
}

fn sharding(axes: Axes) -> Sharding {
    Sharding::from_axes(axes.into_iter().map(|(placement, shares)| Along {
        placement,
        split: shares.map(|shares| Split::from_shares(&shares)),
    }))
}

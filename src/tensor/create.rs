//! Makes a sharded tensor from candle tensors.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::shard_tensor::{ShardTensor, own};
use super::spec::Spec;
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::checksum::checksum;
use crate::local::copy::compact;
use crate::local::device::zeros;
use crate::local::dims::with_len;
use crate::sharding::{Placement, Sharding, Split, grid};
use crate::world::Mesh;

/// What a rank tells the others about the share that it brings.
#[derive(Hash, Serialize, Deserialize)]
struct Offer {
    dtype: String,
    dims: Vec<usize>,
    sharding: u64,
    /// Of the values, if some other rank should have the same.
    checksum: Option<u64>,
}

impl ShardTensor {
    /// Joins the ranks' shares, which may be uneven or empty, into one tensor. Communicates their
    /// shapes, and checks that replicas are equal.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::{DType, Tensor}};
    /// Launcher::new().ranks(3).run(|world| {
    ///     let mine = Tensor::ones((world.rank(), 4), DType::F32, world.device())?;
    ///     assert_eq!(ShardTensor::from_local(mine, &world.mesh(), &[Shard(0)])?.dims(), [3, 4]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn from_local(local: Tensor, mesh: &Mesh, sharding: impl Into<Sharding>) -> Result<Self> {
        const OP: &str = "from_local";
        let (comm, mut sharding) = (mesh.comm()?, sharding.into());
        let has_replicas = sharding.placements().contains(&Placement::Replicate);
        let offer = Offer {
            dtype: local.dtype().as_str().to_owned(),
            dims: local.dims().to_vec(),
            sharding: fingerprint((&sharding, mesh.id())),
            checksum: (has_replicas && mesh.world().settings().checks)
                .then(|| checksum(&local))
                .transpose()?,
        };
        let offers = comm.all_gather_object(OP, &offer)?;
        let first = &offers[0];
        for (offer, rank) in offers.iter().zip(mesh.ranks()) {
            let other = mesh.ranks()[0];
            ensure!(
                offer.sharding == first.sharding,
                OP,
                "ranks {other} and {rank} gave different meshes or shardings"
            );
            ensure!(
                (&offer.dtype, offer.dims.len()) == (&first.dtype, first.dims.len()),
                OP,
                "rank {other} gave {} {:?}, but rank {rank} gave {} {:?}",
                first.dtype,
                first.dims,
                offer.dtype,
                offer.dims
            );
        }
        sharding.check(OP, first.dims.len(), mesh.shape())?;

        let (mut dims, origin) = (first.dims.clone(), vec![0; mesh.shape().len()]);
        for (axis, placement) in sharding.placements().into_iter().enumerate() {
            let Placement::Shard(dim) = placement else { continue };
            let line = grid::span(&origin, &[axis], mesh.shape());
            let shares: Vec<usize> =
                line.iter().map(|cell| offers[grid::index(cell, mesh.shape())].dims[dim]).collect();
            let split =
                sharding.split_of(dim).cloned().unwrap_or_else(|| Split::from_shares(&shares));
            dims[dim] = split.len();
            sharding = sharding.with_split(dim, split);
        }
        let spec = Spec::resolve(OP, dims.into(), local.dtype(), mesh, sharding)?;
        check_offers(&offers, &spec)?;
        Ok(Self::from_share(local, spec)?.with_lineage(fingerprint((comm.serial(OP)?, offers))))
    }

    /// Keeps this rank's share of a tensor that every rank has whole. Does not communicate; if
    /// the ranks' tensors differ, the first collective on the result fails.
    #[track_caller]
    pub fn from_full(full: &Tensor, mesh: &Mesh, sharding: impl Into<Sharding>) -> Result<Self> {
        const OP: &str = "from_full";
        let target = Spec::resolve(OP, full.shape().clone(), full.dtype(), mesh, sharding.into())?;
        let values = mesh.world().settings().checks.then(|| checksum(full)).transpose()?;
        let whole = target.with_sharding(OP, mesh.replicated())?;
        // Only the share goes to the device, and in memory of its own, so that the whole can be freed.
        let whole = Self { local: full.detach(), spec: whole, lineage: 0, edge: None };
        let mut share = whole.keep_shares(&target)?.keep_terms(&target)?.local;
        if share.shape() != full.shape() || full.track_op() {
            share = compact(&share)?;
        }
        let lineage = fingerprint((values, target.fingerprint()));
        Ok(Self::from_share(share, target)?.with_lineage(lineage))
    }

    /// Spreads a tensor that one rank of the mesh has. The others pass `None`. Communicates.
    ///
    /// `root` counts within the mesh.
    #[track_caller]
    pub fn from_root(
        full: Option<&Tensor>,
        root: usize,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        const OP: &str = "from_root";
        let (comm, device) = (mesh.comm()?, mesh.world().device());
        let full = full
            .filter(|_| comm.rank() == root)
            .map(|full| own(full.clone(), device))
            .transpose()?;
        let (dtype, mut shapes) =
            comm.announce(OP, full.as_ref().map(std::slice::from_ref), root)?;
        let target = Spec::resolve(OP, shapes.swap_remove(0), dtype, mesh, sharding.into())?;
        let lineage = fingerprint((comm.serial(OP)?, target.fingerprint()));
        let _scope = Scope::enter(OP, lineage);
        let source = if target.sharding().is_sharded() {
            let nothing = || zeros(with_len(target.dims(), 0, 0), dtype, device);
            Self::from_share(full.map_or_else(nothing, Ok)?, target.at_root(OP, root)?)?
        } else {
            let everywhere = target.with_sharding(OP, target.sharding().reduced())?;
            Self::from_share(comm.broadcast(full.as_ref(), root)?, everywhere)?
        };
        let mut moved = source.moved(&target)?;
        if !target.sharding().is_replicated() {
            // Between threads a share would be a view, which keeps the whole alive.
            moved.local = compact(&moved.local)?;
        }
        Ok(moved.with_lineage(lineage))
    }
}

/// Checks each rank's offer against its share, and against the first of its replicas.
fn check_offers(offers: &[Offer], spec: &Spec) -> Result<()> {
    let mesh = spec.mesh();
    for (cell, (offer, rank)) in offers.iter().zip(mesh.ranks()).enumerate() {
        let mut coordinate = grid::coordinate(cell, mesh.shape());
        let share = spec.sharding().share_dims(spec.dims(), &coordinate);
        ensure!(
            offer.dims == share,
            "from_local",
            "rank {rank} gave {:?}, but its share of {spec:?} is {share:?}",
            offer.dims
        );
        for (at, along) in coordinate.iter_mut().zip(spec.axes()) {
            if along.placement == Placement::Replicate {
                *at = 0;
            }
        }
        let first = grid::index(&coordinate, mesh.shape());
        let twin = mesh.ranks()[first];
        ensure!(
            offer.checksum == offers[first].checksum,
            "from_local",
            "ranks {twin} and {rank} are replicas, but gave different values"
        );
    }
    Ok(())
}

//! A halo exchange that is planned once.

use std::fmt;
use std::ops::Range;

use candle_core::Tensor;

use super::boundary::Boundary;
use super::fetch::{Extension, contract, extend};
use crate::comm::Scope;
use crate::dispatch::check_numbers;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "halo";

/// A plan by which each rank gets its share with a halo of neighboring rows, corners included.
///
/// The halo may be wider than other ranks' shares. Keep the plan to run it on many tensors. It is
/// off the tape, so an op that uses it calls [`reverse`](Self::reverse) in its gradient.
///
/// ```
/// # use shardtensor::{Boundary, Halo, Launcher, Placement::Shard, ShardTensor, candle::Tensor};
/// Launcher::new().ranks(2).run(|world| {
///     let whole = Tensor::new(&[1f32, 2., 4., 8.], world.device())?;
///     let x = ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])?;
///     let wide = Halo::new(x.spec()).along(0, 1, 1, Boundary::Periodic)?.forward(&x)?;
///     let rows = wide.dim(0)? - 2;
///     let slope = (wide.narrow(0, 2, rows)? - wide.narrow(0, 0, rows)?)?;
///     let slope = ShardTensor::from_share(slope, x.spec().clone())?;
///     assert_eq!(slope.full_tensor()?.to_vec1::<f32>()?, [-6., 3., 6., -3.]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub struct Halo {
    spec: Spec,
    extensions: Vec<Extension>,
    /// Each dim with the halo's widths and boundary, which all ranks must agree on.
    settings: Vec<(usize, usize, usize, Boundary)>,
}

impl Halo {
    /// A plan for tensors of this spec, with no halo yet. Does not communicate.
    pub fn new(spec: &Spec) -> Self {
        Self { spec: spec.clone(), extensions: Vec::new(), settings: Vec::new() }
    }

    /// Adds `before` and `after` rows around every share, along a dim that is whole or in ranges.
    /// Does not communicate.
    #[track_caller]
    pub fn along(
        mut self,
        dim: usize,
        before: usize,
        after: usize,
        boundary: Boundary,
    ) -> Result<Self> {
        let (spec, sharding) = (&self.spec, self.spec.sharding());
        check_numbers(OP, &[spec], 1)?;
        boundary.check(OP, spec.dims(), dim, before.max(after))?;
        ensure!(
            self.extensions.iter().all(|other| other.dim != dim),
            OP,
            "dim {dim} has a halo already"
        );
        ensure!(
            !sharding.is_partial()
                && !sharding.split_of(dim).is_some_and(|split| split.is_scattered()),
            OP,
            "the shares of {spec:?} are no blocks along dim {dim}; reduce it if it is partial, and `rebalance` it if it is scattered"
        );
        let reach =
            |rows: Range<usize>| rows.start as i64 - before as i64..(rows.end + after) as i64;
        self.extensions.push(Extension::new(spec, spec, dim, boundary, &reach)?);
        self.settings.push((dim, before, after, boundary));
        Ok(self)
    }

    /// This rank's share with its halo. Communicates the halo.
    #[track_caller]
    pub fn forward(&self, tensor: &ShardTensor) -> Result<Tensor> {
        ensure!(*tensor.spec() == self.spec, OP, "{self:?} does not fit {tensor}");
        let _scope = Scope::enter(OP, fingerprint((tensor.lineage, &self.settings)));
        extend(&self.extensions, tensor.to_local()?)
    }

    /// The transpose of [`forward`](Self::forward): adds each halo into the rows that it came from.
    /// Communicates the halo.
    #[track_caller]
    pub fn reverse(&self, wide: &Tensor) -> Result<ShardTensor> {
        let _scope = Scope::enter(OP, fingerprint(&self.settings));
        contract(OP, &self.extensions, wide, &self.spec)
    }
}

/// The same on every rank, so that an op may hold a halo.
impl fmt::Debug for Halo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the halo {:?} of {:?}", self.settings, self.spec)
    }
}

//! Random meshes and shardings.

use candle_core::{Device, Tensor};

use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::binary::select;
use crate::local::device::zeros;
use crate::local::generate::Stream;
use crate::local::kernel::Movable;
use crate::sharding::{Along, Placement, ReduceOp, Sharding, Split};
use crate::tensor::ShardTensor;
use crate::world::{Mesh, World};

/// A source of random meshes and shardings. With one seed, every rank draws the same.
pub struct Layouts {
    stream: Stream,
    drawn: u64,
}

impl Layouts {
    /// A source that starts from a seed.
    pub fn new(seed: u64) -> Self {
        Self { stream: Stream(fingerprint(seed)), drawn: 0 }
    }

    /// The world's ranks, shuffled, along one to three axes. Does not communicate.
    pub fn mesh(&mut self, world: &World) -> Result<Mesh> {
        let (mut axes, mut left) = (Vec::new(), world.size());
        for name in &["x", "y"][..[0, 0, 1, 1, 1, 2][self.below(6)]] {
            // Where it can, an axis leaves some ranks for the next.
            let lens: Vec<usize> = (2..left).filter(|len| left % len == 0).collect();
            let len = if lens.is_empty() {
                [1, left][self.below(2)]
            } else {
                lens[self.below(lens.len())]
            };
            axes.push((*name, len));
            left /= len;
        }
        axes.push(("z", left));
        Mesh::from_ranks(world, &self.shuffled(world.size()), &axes)
    }

    /// Even, uneven or scattered, often with empty parts. Communicates along the axis.
    pub fn split(&mut self, len: usize, mesh: &Mesh, axis: usize) -> Result<Split> {
        let comm = mesh.axis_comm(axis)?;
        let mut cuts: Vec<usize> =
            (1..comm.size()).map(|_| self.below(len + 1)).chain([0, len]).collect();
        cuts.sort_unstable();
        match self.below(3) {
            0 => Ok(Split::even(len, comm.size())),
            1 => Ok(Split::from_shares(
                &cuts.windows(2).map(|cut| cut[1] - cut[0]).collect::<Vec<_>>(),
            )),
            _ => Split::scattered(
                comm,
                self.shuffled(len)[cuts[comm.rank()]..cuts[comm.rank() + 1]].to_vec(),
            ),
        }
    }

    /// Any sharding of a tensor with these dims, whose partial axes reduce by `op`. Communicates.
    pub fn sharding(&mut self, dims: &[usize], mesh: &Mesh, op: ReduceOp) -> Result<Sharding> {
        let mut free = self.shuffled(dims.len());
        let along = |axis| {
            Ok(match (self.below(6), free.last().copied()) {
                (0, _) => Along::bare(Placement::Partial(op)),
                (1, _) | (_, None) => Along::REPLICATE,
                (_, Some(dim)) => {
                    free.pop();
                    Along::shard(dim, self.split(dims[dim], mesh, axis)?)
                }
            })
        };
        Ok(Sharding::from_axes((0..mesh.shape().len()).map(along).collect::<Result<Vec<_>>>()?))
    }

    /// A tensor under any sharding. Where that is a sum, each element is on one rank of the axis,
    /// so that every term matters and the sum is exact.
    pub(super) fn place(&mut self, whole: &Tensor, mesh: &Mesh) -> Result<ShardTensor> {
        let sharding = self.sharding(whole.dims(), mesh, ReduceOp::Sum)?;
        let mut tensor = ShardTensor::from_full(whole, mesh, sharding.reduced())?;
        let (shape, mut positions) = (tensor.spec.local_shape().clone(), tensor.spec.positions()?);
        positions.move_to(&Device::Cpu)?;
        for axis in (0..mesh.shape().len())
            .filter(|&axis| sharding.axes()[axis] == Along::SUM && whole.elem_count() > 0)
        {
            let (ranks, me) = (mesh.shape()[axis] as u64, tensor.spec.part(axis) as u64);
            let mine =
                positions.map(|_, at| u8::from(Stream(axis as u64).bits(at) % ranks == me))?;
            let mine = Tensor::from_vec(mine, &shape, tensor.device())?;
            let nothing = zeros(&shape, tensor.dtype(), tensor.device())?;
            tensor.local = select(&mine, &tensor.local, &nothing)?;
        }
        let spec = tensor.spec.with_sharding("check", sharding)?;
        Ok(ShardTensor::from_share(tensor.local, spec)?.with_lineage(tensor.lineage))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.drawn += 1;
        (self.stream.bits(self.drawn) % bound as u64) as usize
    }

    fn shuffled(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        (1..len).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }
}

//! Collectives that combine the ranks' tensors. Floats narrower than f32 are combined in f32.

use candle_core::{DType, Shape, Tensor};

use super::backend::Work;
use super::communicator::Communicator;
use super::context::Context;
use super::header::Header;
use super::traffic::Kind;
use super::transport::Plan;
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::combine::combine;
use crate::local::copy::join;
use crate::local::host::byte_len;
use crate::local::rows::Rows;
use crate::sharding::{ReduceOp, Split};

/// Up to this many bytes from all ranks together, a second round costs more than it saves.
const SMALL: usize = 1 << 16;

impl Communicator {
    /// Gives every rank the elementwise reduction of the ranks' tensors, with the same bits.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let work = self.start_all_reduce(tensor, op)?;
        Ok(work.wait().inspect_err(|error| self.endpoint.poison(error))?.swap_remove(0))
    }

    /// Like `all_reduce`, but a GPU goes on computing until it is told to wait for the result.
    #[track_caller]
    pub(crate) fn start_all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Work> {
        let tensor = self.pack("all_reduce", tensor)?;
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let details = format_args!("by {op} of {dtype:?} {shape:?}");
        self.collective(Kind::AllReduce, details, self.bytes_of_term(&tensor), |context, header| {
            let plan = Plan::Reduce { tensor: &tensor, op, root: None };
            if let Some(work) = self.start_offload(context, &header, dtype, plan)? {
                return Ok(work);
            }
            if self.size() <= 2 || byte_len(&tensor) * self.size() <= SMALL {
                let terms = self.all_gather_transfer(
                    context,
                    &header,
                    &tensor,
                    &vec![shape.clone(); self.size()],
                )?;
                return combine(&terms, op).map(Work::done);
            }
            let (flat, split) =
                (tensor.flatten_all()?, Split::even(shape.elem_count(), self.size()));
            let parts = (0..self.size()).map(|rank| Rows::Range(split.span(rank)).select(&flat, 0));
            let mine =
                self.reduce_parts(context, &header, &parts.collect::<Result<Vec<_>>>()?, op)?;
            let shapes: Vec<Shape> = split.shares().into_iter().map(Shape::from).collect();
            Ok(Work::done(
                join(&self.all_gather_transfer(context, &header, &mine, &shapes)?, 0)?
                    .reshape(shape)?,
            ))
        })
    }

    /// Gives the root the elementwise reduction of the ranks' tensors, and the others `None`.
    #[track_caller]
    pub fn reduce(&self, tensor: &Tensor, op: ReduceOp, root: usize) -> Result<Option<Tensor>> {
        self.check_rank("reduce", root)?;
        let tensor = self.pack("reduce", tensor)?;
        let (dtype, at_root) = (tensor.dtype(), self.rank() == root);
        let details = format_args!("by {op} of {dtype:?} {:?} to rank {root}", tensor.shape());
        let bytes = if at_root { 0 } else { byte_len(&tensor) };
        self.collective(Kind::Reduce, details, bytes, |context, header| {
            if let Some(mut total) = self.offload(
                context,
                &header,
                dtype,
                Plan::Reduce { tensor: &tensor, op, root: Some(root) },
            )? {
                return Ok(total.pop());
            }
            let mut parts = vec![self.nothing(dtype)?; self.size()];
            parts[root] = tensor.clone();
            let total = self.reduce_parts(context, &header, &parts, op)?;
            Ok(at_root.then_some(total))
        })
    }

    /// Gives rank `i` the elementwise reduction of the ranks' `parts[i]`. Parts may differ in shape
    /// from each other, but not from rank to rank.
    #[track_caller]
    pub fn reduce_scatter(&self, parts: &[Tensor], op: ReduceOp) -> Result<Tensor> {
        let parts = self.pack_parts("reduce_scatter", parts)?;
        let dtype: DType = parts[0].dtype();
        let shapes = fingerprint(parts.iter().map(Tensor::dims).collect::<Vec<_>>()) as u32;
        let details = format_args!("by {op} of {dtype:?} parts whose shapes hash to {shapes:08x}");
        self.collective(
            Kind::ReduceScatter,
            details,
            self.bytes_to_others(&parts),
            |context, header| match self.offload(
                context,
                &header,
                dtype,
                Plan::ReduceScatter { parts: &parts, op },
            )? {
                Some(mut total) => Ok(total.swap_remove(0)),
                None => self.reduce_parts(context, &header, &parts, op),
            },
        )
    }

    /// A reduce-scatter composed from an all-to-all.
    #[track_caller]
    fn reduce_parts(
        &self,
        context: &mut Context,
        header: &Header,
        parts: &[Tensor],
        op: ReduceOp,
    ) -> Result<Tensor> {
        let shapes = vec![parts[self.rank()].shape().clone(); self.size()];
        combine(&self.exchange(context, header, parts, &shapes)?, op)
    }

    fn bytes_of_term(&self, tensor: &Tensor) -> usize {
        if self.size() == 1 { 0 } else { byte_len(tensor) }
    }
}

//! Collectives that move tensors as they are.
//!
//! The public ones first tell each rank the shapes that it will get. Callers that know those from
//! a spec use the `_into` forms.

use candle_core::{DType, Device, Shape, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agreement::agree;
use super::backend::{Call, Work};
use super::communicator::Communicator;
use super::context::Context;
use super::header::Header;
use super::messenger::Messenger;
use super::point_to_point::Pending;
use super::traffic::Kind;
use super::transport::Plan;
use crate::error::{Error, Result};
use crate::local::copy::to_host;
use crate::local::device::zeros;
use crate::local::host::{self, byte_len};
use crate::local::ids::{id_tensor, tensor_ids};

/// Up to this many ranks, the shapes of all parts of an all-to-all ride along with its header.
/// That saves a round, but their number is the square of the ranks'.
const FEW: usize = 16;

impl Communicator {
    /// Gives every rank the root's tensor. The others pass `None`, or anything.
    #[track_caller]
    pub fn broadcast(&self, tensor: Option<&Tensor>, root: usize) -> Result<Tensor> {
        let tensor = tensor.filter(|_| self.rank() == root);
        let tensor = tensor.map(|tensor| self.pack("broadcast", tensor)).transpose()?;
        let (dtype, shapes) =
            self.announce("broadcast", tensor.as_ref().map(std::slice::from_ref), root)?;
        let bytes = tensor.as_ref().map_or(0, byte_len) * (self.size() - 1);
        let details = format_args!("of {dtype:?} from rank {root}");
        self.collective(Kind::Broadcast, details, bytes, |context, header| {
            let plan = Plan::Broadcast { tensor: tensor.as_ref(), shape: &shapes[0], root };
            if let Some(mut copy) = self.offload(context, &header, dtype, plan)? {
                return Ok(copy.swap_remove(0));
            }
            let part = tensor.map_or_else(|| self.nothing(dtype), Ok)?;
            let shapes = self.only_from(root, &shapes[0]);
            Ok(self
                .exchange(context, &header, &vec![part; self.size()], &shapes)?
                .swap_remove(root))
        })
    }

    /// Gives each rank its part of the root's list. The others pass `None`, or anything.
    #[track_caller]
    pub fn scatter(&self, parts: Option<&[Tensor]>, root: usize) -> Result<Tensor> {
        let parts = parts.filter(|_| self.rank() == root);
        let parts = parts.map(|parts| self.pack_parts("scatter", parts)).transpose()?;
        let (dtype, shapes) = self.announce("scatter", parts.as_deref(), root)?;
        let parts = match parts {
            Some(parts) => parts,
            None => vec![self.nothing(dtype)?; self.size()],
        };
        let shapes = self.only_from(root, &shapes[self.rank()]);
        let details = format_args!("of {dtype:?} from rank {root}");
        self.collective(Kind::Scatter, details, self.bytes_to_others(&parts), |context, header| {
            Ok(self.exchange(context, &header, &parts, &shapes)?.swap_remove(root))
        })
    }

    /// Gives the root every rank's tensor, and the others `None`. Shapes may differ.
    #[track_caller]
    pub fn gather(&self, tensor: &Tensor, root: usize) -> Result<Option<Vec<Tensor>>> {
        self.check_rank("gather", root)?;
        let (dtype, at_root) = (tensor.dtype(), self.rank() == root);
        let mut shapes = self.shapes("gather", tensor)?;
        if !at_root {
            shapes.fill(Shape::from(0));
        }
        let mut parts = vec![self.nothing(dtype)?; self.size()];
        parts[root] = self.pack("gather", tensor)?;
        let details = format_args!("of {dtype:?} to rank {root}");
        self.collective(Kind::Gather, details, self.bytes_to_others(&parts), |context, header| {
            let all = self.exchange(context, &header, &parts, &shapes)?;
            Ok(at_root.then_some(all))
        })
    }

    /// Gives every rank every rank's tensor. Shapes may differ.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        self.all_gather_into(tensor, &self.shapes("all_gather", tensor)?)
    }

    #[track_caller]
    pub(crate) fn all_gather_into(&self, tensor: &Tensor, shapes: &[Shape]) -> Result<Vec<Tensor>> {
        let tensor = self.pack("all_gather", tensor)?;
        let bytes = byte_len(&tensor) * (self.size() - 1);
        self.collective(
            Kind::AllGather,
            format_args!("of {:?}", tensor.dtype()),
            bytes,
            |context, header| self.all_gather_transfer(context, &header, &tensor, shapes),
        )
    }

    /// Sends `parts[i]` to rank `i`, and gives what each rank sent here. All parts have one dtype
    /// and one number of dims, and any lengths.
    #[track_caller]
    pub fn all_to_all(&self, parts: &[Tensor]) -> Result<Vec<Tensor>> {
        let parts = self.pack_parts("all_to_all", parts)?;
        let (dtype, dims) = (parts[0].dtype(), parts[0].rank());
        if parts.iter().any(|part| part.rank() != dims) {
            return Err(self.fail("all_to_all", "the parts differ in their number of dims".into()));
        }
        self.endpoint.call("all_to_all", |context| {
            context.count(Kind::AllToAll, self.bytes_to_others(&parts));
            let call = format_args!("all_to_all of {dtype:?} in {dims} dims");
            let header = context.header(&self.group, call);
            let shapes = self.exchange_shapes(context, &header, &parts)?;
            self.exchange(context, &header, &parts, &shapes)
        })
    }

    /// An all-to-all of values that are not tensors, and may be large.
    #[track_caller]
    pub(crate) fn all_to_all_object<T: Serialize + DeserializeOwned>(
        &self,
        values: &[T],
    ) -> Result<Vec<T>> {
        let encode = |value| {
            let bytes = postcard::to_stdvec(value).map_err(Error::other)?;
            Ok(Tensor::new(bytes, &Device::Cpu)?)
        };
        let decode = |part: Tensor| {
            host::with_bytes(&to_host(&part)?, |bytes| postcard::from_bytes(bytes))?
                .map_err(Error::other)
        };
        let parts = values.iter().map(encode).collect::<Result<Vec<_>>>()?;
        self.all_to_all(&parts)?.into_iter().map(decode).collect()
    }

    /// Gives the first rank every rank's value, and the others none.
    #[track_caller]
    pub(crate) fn gather_object<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<Vec<T>> {
        let values = std::iter::once(Some(value)).chain((1..self.size()).map(|_| None));
        Ok(self.all_to_all_object(&Vec::from_iter(values))?.into_iter().flatten().collect())
    }

    /// Compares the headers of an all-to-all, and gives the shape of the part from each rank.
    fn exchange_shapes(
        &self,
        context: &mut Context,
        header: &Header,
        parts: &[Tensor],
    ) -> Result<Vec<Shape>> {
        if self.size() <= FEW {
            let mine: Vec<&[usize]> = parts.iter().map(Tensor::dims).collect();
            let note = postcard::to_stdvec(&mine).map_err(Error::other)?;
            let for_me = |note: Vec<u8>| {
                let mut all: Vec<Vec<usize>> = postcard::from_bytes(&note).map_err(Error::other)?;
                Ok(all.swap_remove(self.rank()).into())
            };
            return agree(context, header, &self.group, Some(note))?
                .into_iter()
                .map(for_me)
                .collect();
        }
        if context.settings.checks {
            agree(context, header, &self.group, None)?;
        }
        let dims = parts[0].rank();
        context.count(Kind::Header, (self.size() - 1) * dims * size_of::<i64>());
        let mine = parts.iter().map(|part| id_tensor(part.dims(), self.device()));
        let mine = mine.collect::<Result<Vec<_>>>()?;
        let theirs = self.exchange(context, header, &mine, &vec![dims.into(); self.size()])?;
        theirs.iter().map(|dims| Ok(tensor_ids(dims)?.into())).collect()
    }

    #[track_caller]
    pub(crate) fn all_to_all_into(
        &self,
        parts: &[Tensor],
        shapes: &[Shape],
    ) -> Result<Vec<Tensor>> {
        self.with_parts(parts, |context, header, parts| {
            self.exchange(context, header, parts, shapes)
        })
    }

    /// Like `all_to_all_into`, but returns while the parts travel.
    pub(crate) fn start_all_to_all(&self, parts: &[Tensor], shapes: &[Shape]) -> Result<Pending> {
        self.with_parts(parts, |context, header, parts| {
            self.send_parts(context, header, parts, shapes)
        })
    }

    #[track_caller]
    fn with_parts<T>(
        &self,
        parts: &[Tensor],
        transfer: impl FnOnce(&mut Context, &Header, &[Tensor]) -> Result<T>,
    ) -> Result<T> {
        let parts = self.pack_parts("all_to_all", parts)?;
        let (dtype, bytes) = (parts[0].dtype(), self.bytes_to_others(&parts));
        self.collective(Kind::AllToAll, format_args!("of {dtype:?}"), bytes, |context, header| {
            transfer(context, &header, &parts)
        })
    }

    /// The all-to-all from which every other collective can be composed.
    #[track_caller]
    pub(super) fn exchange(
        &self,
        context: &mut Context,
        header: &Header,
        parts: &[Tensor],
        shapes: &[Shape],
    ) -> Result<Vec<Tensor>> {
        match self.offload(context, header, parts[0].dtype(), Plan::AllToAll { parts, shapes })? {
            Some(received) => Ok(received),
            None => self.send_parts(context, header, parts, shapes)?.finish(context),
        }
    }

    /// The transfer of an all-gather.
    #[track_caller]
    pub(super) fn all_gather_transfer(
        &self,
        context: &mut Context,
        header: &Header,
        tensor: &Tensor,
        shapes: &[Shape],
    ) -> Result<Vec<Tensor>> {
        match self.offload(context, header, tensor.dtype(), Plan::AllGather { tensor, shapes })? {
            Some(received) => Ok(received),
            None => self.exchange(context, header, &vec![tensor.clone(); self.size()], shapes),
        }
    }

    pub(super) fn offload(
        &self,
        context: &mut Context,
        header: &Header,
        dtype: DType,
        plan: Plan,
    ) -> Result<Option<Vec<Tensor>>> {
        self.start_offload(context, header, dtype, plan)?.map(Work::wait).transpose()
    }

    pub(super) fn start_offload(
        &self,
        context: &mut Context,
        header: &Header,
        dtype: DType,
        plan: Plan,
    ) -> Result<Option<Work>> {
        if let Some(backend) = self.backend() {
            backend.offload(Call { messenger: context, header, group: &self.group }, dtype, plan)
        } else if self.size() > 1 && self.device().is_cpu() {
            let tensors = context.transport.offload(&self.group, dtype, plan)?;
            Ok(tensors.map(|tensors| Work::new(|| Ok(tensors))))
        } else {
            Ok(None)
        }
    }

    /// The shape of each rank's tensor.
    fn shapes(&self, op: &'static str, tensor: &Tensor) -> Result<Vec<Shape>> {
        Ok(self
            .all_gather_object(op, &tensor.dims().to_vec())?
            .into_iter()
            .map(Shape::from)
            .collect())
    }

    /// Tells every rank the dtype and the shapes of the root's tensors.
    #[track_caller]
    pub(crate) fn announce(
        &self,
        op: &'static str,
        tensors: Option<&[Tensor]>,
        root: usize,
    ) -> Result<(DType, Vec<Shape>)> {
        self.check_rank(op, root)?;
        let describe = |tensors: &[Tensor]| {
            let dims: Vec<Vec<usize>> =
                tensors.iter().map(|tensor| tensor.dims().to_vec()).collect();
            (tensors[0].dtype().as_str().to_owned(), dims)
        };
        let mut notes = self.all_gather_object(op, &(root, tensors.map(describe)))?;
        if let Some(other) = notes.iter().position(|note| note.0 != notes[0].0) {
            let reason = format!(
                "the root is {} on rank 0, but {} on rank {other}",
                notes[0].0, notes[other].0
            );
            return Err(self.fail(op, reason));
        }
        let missing = || Error::invalid(op, format!("the root, rank {root}, passed nothing"));
        let (dtype, dims) = notes.swap_remove(root).1.ok_or_else(missing)?;
        Ok((dtype.parse().map_err(Error::other)?, dims.into_iter().map(Shape::from).collect()))
    }

    /// Packs a list that has a part for each rank.
    pub(super) fn pack_parts(&self, op: &'static str, parts: &[Tensor]) -> Result<Vec<Tensor>> {
        if parts.len() != self.size() {
            return Err(
                self.fail(op, format!("got {} parts for {} ranks", parts.len(), self.size()))
            );
        }
        if let Some(odd) = parts.iter().find(|part| part.dtype() != parts[0].dtype()) {
            return Err(self
                .fail(op, format!("the parts mix {:?} and {:?}", parts[0].dtype(), odd.dtype())));
        }
        self.pack_all(op, parts)
    }

    pub(super) fn bytes_to_others(&self, parts: &[Tensor]) -> usize {
        parts.iter().map(byte_len).sum::<usize>() - byte_len(&parts[self.rank()])
    }

    pub(super) fn nothing(&self, dtype: DType) -> Result<Tensor> {
        zeros(0, dtype, self.device())
    }

    fn only_from(&self, root: usize, shape: &Shape) -> Vec<Shape> {
        let mut shapes = vec![Shape::from(0); self.size()];
        shapes[root] = shape.clone();
        shapes
    }
}

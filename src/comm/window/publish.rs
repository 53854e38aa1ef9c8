//! Makes windows and frees them, which takes every rank of the group.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;

use super::ledger::Open;
use super::memory::Extent;
use super::transfers::staged;
use super::{BufferInfo, Window};
use crate::comm::Communicator;
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::host::with_bytes;

const OP: &str = "publish";

impl Communicator {
    /// Copies this rank's tensors, if it has any, into flat buffers that every rank of the group
    /// can reach by their keys.
    ///
    /// A key that is published twice is an error on all ranks. So is a tag that names a window of
    /// this group which some rank still has.
    #[track_caller]
    pub fn publish(&self, tag: u32, buffers: &[(&str, &Tensor)]) -> Result<Window> {
        self.open_window(Some(tag), buffers)
    }

    pub(crate) fn open_window(&self, tag: Option<u32>, mine: &[(&str, &Tensor)]) -> Result<Window> {
        self.free_dropped_windows(OP)?;
        let buffers = self.list_buffers(tag, mine)?;
        let mut indices = HashMap::new();
        for (index, BufferInfo { key, owner, dtype, .. }) in buffers.iter().enumerate() {
            let whole = dtype.size_in_bytes() > 0;
            ensure!(whole, OP, "the {dtype:?} elements of {key:?} are not whole bytes");
            if let Some(earlier) = indices.insert(key.clone(), index) {
                let first = buffers[earlier].owner;
                let reason = format!("{key:?} is published twice, by ranks {first} and {owner}");
                return Err(Error::invalid(OP, reason));
            }
        }
        let taken = |open: &Open| (open.group, open.tag) == (self.id(), tag) && tag.is_some();
        let taken =
            self.endpoint.call(OP, |context| Ok(context.ledger().open.iter().any(taken)))?;
        ensure!(!taken, OP, "tag {} is in use; close its window first", tag.unwrap_or_default());

        let id = fingerprint((self.id(), self.serial(OP)?));
        let extent = |info: &BufferInfo| Extent {
            owner: info.owner,
            bytes: info.len * info.dtype.size_in_bytes(),
        };
        let extents: Vec<Extent> = buffers.iter().map(extent).collect();
        let memory = self.endpoint.call(OP, |context| {
            let memory = context.transport.expose(&self.group, id, &extents)?;
            context.ledger().open.push(Open { id, group: self.id(), tag, memory: memory.clone() });
            for &(key, tensor) in mine {
                with_bytes(&staged(tensor)?, |bytes| memory.write(indices[key], 0, bytes))??;
            }
            Ok(memory)
        })?;
        self.meet(OP)?;
        let (destroyed, doomed) = (vec![false; buffers.len()], Default::default());
        Ok(Window { comm: self.clone(), id, tag, buffers, indices, destroyed, doomed, memory })
    }

    /// Tells every rank what each one publishes.
    fn list_buffers(&self, tag: Option<u32>, mine: &[(&str, &Tensor)]) -> Result<Vec<BufferInfo>> {
        let describe = |&(key, tensor): &(&str, &Tensor)| {
            (key.to_owned(), tensor.elem_count(), tensor.dtype().as_str().to_owned())
        };
        let offers =
            self.all_gather_object(OP, &(tag, mine.iter().map(describe).collect::<Vec<_>>()))?;
        let (first, mut buffers) = (offers[0].0, Vec::new());
        let name = |tag: Option<u32>| tag.map_or("no tag".into(), |tag| format!("tag {tag}"));
        for (owner, (tag, offer)) in offers.into_iter().enumerate() {
            ensure!(
                tag == first,
                OP,
                "rank 0 gave {}, but rank {owner} {}",
                name(first),
                name(tag)
            );
            for (key, len, dtype) in offer {
                let dtype = dtype.parse().map_err(Error::other)?;
                buffers.push(BufferInfo { key, owner, len, dtype });
            }
        }
        Ok(buffers)
    }

    /// Frees the windows of this group that no rank has any more.
    pub(super) fn free_dropped_windows(&self, op: &'static str) -> Result<()> {
        let mine: Vec<u64> = self.endpoint.call(op, |context| {
            let kept =
                context.ledger().open.iter().filter(|open| Arc::strong_count(&open.memory) > 1);
            Ok(kept.map(|open| open.id).collect())
        })?;
        let kept = self.all_gather_object(op, &mine)?.concat();
        self.endpoint.call(op, |context| {
            let dropped = |open: &mut Open| open.group == self.id() && !kept.contains(&open.id);
            context.ledger().open.extract_if(.., dropped).try_for_each(|open| open.memory.free())
        })
    }
}

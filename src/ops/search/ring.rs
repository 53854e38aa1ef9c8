//! The ring: queries stay, and every rank's tree passes by.

use candle_core::{DType, Tensor};

use super::goal::Goal;
use crate::comm::Communicator;
use crate::error::{Error, Result};
use crate::local::binary::Binary;
use crate::local::device::zeros;
use crate::local::search::{Capacity, Cloud, Lists, Tree};

#[derive(Clone)]
pub(super) struct Ring {
    /// The ranks among which the points are divided, if they are.
    pub comm: Option<Communicator>,
    /// The tree that this rank holds at present.
    pub tree: Tree,
}

impl Ring {
    pub fn steps(&self) -> usize {
        self.comm.as_ref().map_or(1, Communicator::size)
    }

    pub fn count(&mut self, goal: &Goal, queries: &Cloud) -> Result<Tensor> {
        let mut counts = zeros(queries.len(), DType::I64, queries.rows.device())?;
        self.circle(|tree| {
            let more = goal.with_probe(queries, |probe| probe.count(tree, goal.most_counted()))?;
            counts = Binary::Add.apply(&counts, &more)?;
            Ok(())
        })?;
        Ok(counts)
    }

    pub fn search(&mut self, goal: &Goal, queries: &Cloud, capacity: Capacity) -> Result<Lists> {
        let mut lists = Lists::new(&queries.rows, capacity)?;
        self.circle(|tree| goal.with_probe(queries, |probe| probe.search(tree, &mut lists)))?;
        Ok(lists)
    }

    /// Shows every tree to `visit` while the next one travels. The last one stays, so that a rank
    /// never holds more than two, and another circle can start from it.
    fn circle(&mut self, mut visit: impl FnMut(&Tree) -> Result<()>) -> Result<()> {
        if let Some(comm) = &self.comm {
            for _ in 1..comm.size() {
                let next = comm.ring_shift(&self.tree.to_tensors())?;
                visit(&self.tree)?;
                let tensors = next
                    .wait()?
                    .try_into()
                    .map_err(|_| Error::other("the ring carried no tree"))?;
                self.tree = Tree::from_tensors(tensors);
            }
        }
        visit(&self.tree)
    }
}

//! Any rows of a sharded table, on demand and without their owners' help.

use std::fmt;

use candle_core::{DType, Device, Shape, Tensor};

use super::shard_tensor::ShardTensor;
use super::spec::Spec;
use crate::comm::{Scope, Window};
use crate::error::{Error, Result, ensure};
use crate::local::copy::to_host;
use crate::local::dims::with_len;
use crate::local::ids::{id_tensor, tensor_ids};
use crate::local::rows::Rows;
use crate::local::sort::distinct;
use crate::sharding::{Placement, Split};

const OP: &str = "RowStore::new";

/// A read-only copy of a table, in host memory, from which any rank fetches any rows at any time.
///
/// `index_select` needs every rank at the same call, and has a gradient. This needs nobody else,
/// and has none. Dropping a store does not communicate, and the other ranks can still use it.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, RowStore, ShardTensor, candle::Tensor};
/// Launcher::new().ranks(3).run(|world| {
///     let whole = Tensor::arange(0f32, 20., world.device())?.reshape((10, 2))?;
///     let store = RowStore::new(&ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])?)?;
///     if world.rank() == 1 {
///         assert_eq!(store.fetch(&[9, 0, 9])?.to_vec2::<f32>()?, [[18., 19.], [0., 1.], [18., 19.]]);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub struct RowStore {
    window: Window,
    spec: Spec,
    split: Split,
    /// For each part of the split, the key of its rows on the replica that this rank uses.
    rows: Vec<String>,
    /// The same for the pages of a scattered split's directory.
    pages: Vec<String>,
}

impl RowStore {
    /// Exposes the rows (dim 0) of a table to the ranks of its mesh. A collective.
    ///
    /// The rows stay on their ranks, unless the table is partial or split on another dim: then it
    /// is first redistributed into even shares of whole rows.
    #[track_caller]
    pub fn new(table: &ShardTensor) -> Result<Self> {
        ensure!(table.rank() > 0, OP, "{table} has no rows");
        let _scope = Scope::enter(OP, table.lineage);
        let whole_rows =
            |placement| matches!(placement, Placement::Shard(0) | Placement::Replicate);
        let table = if table.placements().into_iter().all(whole_rows) {
            table.detach()
        } else {
            let (mesh, rows) = (table.mesh().flatten(), &[Placement::Shard(0)]);
            table.moved(&Spec::new(table.shape(), table.dtype(), &mesh, rows)?)?
        };
        let (mesh, me) = (table.mesh(), table.mesh().world().rank());
        let (split, owners) = match table.sharding().sharded(0) {
            Some((axis, split)) => (split.clone(), mesh.axis_comm(axis)?.members().to_vec()),
            None => (Split::even(table.dims()[0], 1), vec![me]),
        };
        let [rows, page] =
            ["rows", "page"].map(|what| move |rank: &usize| format!("{what} {rank}"));
        let directory = match split.scatter() {
            Some((scatter, _)) => to_host(&scatter.directory)?,
            None => id_tensor(&[], &Device::Cpu)?,
        };
        let mine = [(&*rows(&me), &table.local), (&*page(&me), &directory)];
        Ok(Self {
            window: mesh.comm()?.open_window(None, &mine)?,
            spec: table.spec.clone(),
            split,
            rows: owners.iter().map(rows).collect(),
            pages: owners.iter().map(page).collect(),
        })
    }

    /// The shape of the whole table. Does not communicate.
    pub fn shape(&self) -> &Shape {
        self.spec.shape()
    }

    /// The type of the elements. Does not communicate.
    pub fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    /// The rows with these global ids, in this order, on the rank's device. One-sided.
    ///
    /// Each distinct row moves once, in one transfer from each owner. A scattered split takes one
    /// more from each rank whose page of the directory is needed.
    #[track_caller]
    pub fn fetch(&self, ids: &[usize]) -> Result<Tensor> {
        if let Some(id) = ids.iter().find(|&&id| id >= self.split.len()) {
            let reason = format!("there is no row {id} in a table of shape {:?}", self.shape());
            return Err(Error::invalid("fetch", reason));
        }
        let (dims, device) = (self.spec.dims(), self.spec.mesh().world().device());
        let (positions, places) = distinct(&self.positions(ids)?);
        let rows = self.read(&self.rows, &self.split, &positions, dims[1..].iter().product())?;
        let rows = rows.reshape(with_len(dims, 0, positions.len()))?.to_device(device)?;
        Rows::new(&places, device)?.select(&rows, 0)
    }

    /// Frees the store's memory. A collective.
    ///
    /// A store that all ranks have merely dropped is freed when the mesh next makes one, or at the
    /// end of the job.
    #[track_caller]
    pub fn close(self) -> Result<()> {
        self.window.close()
    }

    fn positions(&self, ids: &[usize]) -> Result<Vec<usize>> {
        let Some((_, block)) = self.split.scatter() else { return Ok(ids.to_vec()) };
        let (entries, places) = distinct(&ids.iter().map(|id| id / block).collect::<Vec<_>>());
        let found = tensor_ids(&self.read(&self.pages, &self.split.pages(block), &entries, 1)?)?;
        Ok(ids.iter().zip(places).map(|(id, place)| found[place] * block + id % block).collect())
    }

    /// The rows at ascending positions of buffers that are split like this.
    fn read(&self, keys: &[String], split: &Split, at: &[usize], width: usize) -> Result<Tensor> {
        let rows = split.offsets().array_windows().map(|&[start, end]| {
            let [from, to] = [start, end].map(|bound| at.partition_point(|&at| at < bound));
            at[from..to].iter().map(|position| position - start).collect::<Vec<_>>()
        });
        let lists: Vec<_> = keys.iter().map(String::as_str).zip(rows).collect();
        self.window.get_rows("fetch", &lists, width)
    }
}

impl fmt::Debug for RowStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RowStore({:?})", self.spec)
    }
}

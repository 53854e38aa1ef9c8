//! Points or queries, in an order that keeps near ones together.

use candle_core::{DType, Device, Tensor};

use super::cpu::names::RowIds;
use super::space::metric;
use super::{LEAF, NONE, Space, cpu};
use crate::error::{Error, Result};
use crate::local::binary::Binary;
use crate::local::cast::cast;
use crate::local::check::check;
use crate::local::copy::{contiguous, join, to_host};
use crate::local::cuda::{Argument, Gpu, Grid, typed};
use crate::local::host::view;
use crate::local::ids::tensor_ids;
use crate::local::indices::{vector, with_each};
use crate::local::kernel::{Kernel, Movable, movable};
use crate::local::real::with_real;
use crate::local::rows::Rows;
use crate::local::sort::sort;

/// As in `kernels/exact/tree.cu`.
const MOST_AXES: usize = 12;

/// The global id of each row. They are distinct and not negative.
#[derive(Clone)]
pub(crate) enum Ids {
    /// Consecutive, from this one.
    From(usize),
    /// A contiguous i64 vector.
    List(Tensor),
}

impl Ids {
    /// The ids of some rows, as an i64 vector.
    pub fn select(&self, rows: &Rows, device: &Device) -> Result<Tensor> {
        match (self, rows) {
            (Self::List(ids), _) => rows.select(ids, 0),
            (Self::From(first), Rows::Range(rows)) => {
                Rows::Range(first + rows.start..first + rows.end).list(device)
            }
            (&Self::From(first), Rows::List(rows)) => with_each(rows, Binary::Add, first),
        }
    }
}

impl From<Rows> for Ids {
    fn from(rows: Rows) -> Self {
        match rows {
            Rows::Range(rows) => Self::From(rows.start),
            Rows::List(rows) => Self::List(rows),
        }
    }
}

impl Movable for Ids {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        match self {
            Self::From(_) => Ok(()),
            Self::List(ids) => ids.move_to(device),
        }
    }
}

impl Argument for Ids {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        let (list, first) = match self {
            &Self::From(first) => (None, first),
            Self::List(ids) => (Some(ids), 0),
        };
        <[&dyn Argument; _]>::write(&[&list, &first], words)
    }
}

#[derive(Clone)]
pub(crate) struct Cloud {
    /// `[n, columns]`, from [`Space::rows`].
    pub rows: Tensor,
    pub ids: Ids,
    /// The rows whose values are all finite, as u32, each once, and with near ones together.
    pub order: Tensor,
}
movable!(Cloud { rows, ids, order });

impl Cloud {
    pub fn new(space: &Space, rows: Tensor, ids: Ids) -> Result<Self> {
        let len = rows.dim(0)?;
        if len >= NONE as usize - LEAF {
            return Err(Error::other(format!(
                "a rank can search at most 2^32 - 34 rows, not {len}: use more ranks"
            )));
        }
        let rows = contiguous(&rows)?;
        let order = Order { space, rows: rows.clone() }.run(rows.device())?;
        Ok(Self { rows, ids, order })
    }

    pub fn len(&self) -> usize {
        self.rows.dims()[0]
    }

    /// The number of finite rows.
    pub fn usable(&self) -> usize {
        self.order.elem_count()
    }
}

/// Each device orders in the way that suits it. No result of a search depends on that.
struct Order<'a> {
    space: &'a Space,
    rows: Tensor,
}
movable!(Order<'_> { rows });

impl Kernel for Order<'_> {
    const NAME: &'static str = "order_points";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        order_on_host(self.space, &self.rows)
    }

    /// One radix sort of places on a Hilbert curve. Clusters that are tiny beside the distances
    /// between them crowd into few cells, and get keys of twice the length.
    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { space, rows } = self;
        let (len, axes) = (rows.dim(0)?, space.dim.min(MOST_AXES));
        if len == 0 {
            return gpu.uninit(0, DType::U32);
        }
        let batch_bits = if space.batched { Space::BATCHES.ilog2() as usize } else { 0 };
        let most_bits = |taken: usize| ((63 - taken) / axes).min(31);
        let bits = most_bits(batch_bits);
        let bulks = gpu.uninit((axes, 2), DType::F64)?;
        // SAFETY: the fields of `find_bulk` in `kernels/exact/tree.cu`.
        unsafe {
            gpu.launch(
                &typed("find_bulk", rows.dtype()),
                Grid::blocks(axes),
                &[&rows, &bulks, &len, &space.columns()],
            )
        }?;
        // Of rows that are not finite, and of crowds.
        let (counts, space) = (gpu.zeros(2, DType::U32)?, space.beside(&rows)?);
        let keys = |fine_bits: usize| {
            let keys = gpu.uninit(len, DType::I64)?;
            // SAFETY: the fields of `curve_keys` in `kernels/exact/tree.cu`.
            unsafe {
                gpu.launch(
                    &typed("curve_keys", rows.dtype()),
                    Grid::threads(len),
                    &[&space, &rows, &bulks, &keys, &counts, &len, &axes, &bits, &fine_bits],
                )
            }?;
            Result::<_>::Ok(keys)
        };
        let (cells, end) = (keys(0)?, 1 << (batch_bits + axes * bits));
        let [sorted, mut order] = sort(&cells, end)?;
        let grid = Grid::threads(len / LEAF);
        // SAFETY: the fields of `find_crowd` in `kernels/exact/tree.cu`.
        unsafe { gpu.launch("find_crowd", grid, &[&sorted, &counts.narrow(0, 1, 1)?, &len]) }?;
        let found = tensor_ids(&counts)?;
        if found[1] > 0 {
            let [_, within] = sort(&keys(most_bits(0))?, 1 << (axes * most_bits(0)))?;
            let [_, by_cell] = sort(&Rows::List(within.clone()).select(&cells, 0)?, end)?;
            order = Rows::List(by_cell).select(&within, 0)?;
        }
        cast(&order.narrow(0, 0, len - found[0])?, DType::U32)
    }
}

check!(Order, |trial| {
    for ((space, dtype), len) in Space::samples().zip([0, 1, 700, 33, 129, 300, 64, 200]) {
        let order = Cloud::new(&space, space.sample(trial, len, dtype)?, Ids::From(0))?.order;
        let [rows, _] = sort(&vector(&order)?, len as u64)?;
        trial.exact(format_args!("the finite rows of {len} in {space:?}"), &rows)?;
    }
    // Neighbors in the order must be near each other, also in two unit cubes that lie far apart.
    for (dtype, apart) in [(DType::F32, 0.), (DType::F64, 1e9)] {
        let space = Space { dim: 3, batched: false, periods: Vec::new() };
        let mut cube = |corner| trial.draw(&[1200, 3], dtype, |uniform| corner + uniform);
        let cloud = Cloud::new(&space, join(&[cube(0.)?, cube(apart)?], 0)?, Ids::From(0))?;
        let ordered = Rows::List(vector(&cloud.order)?).select(&cloud.rows, 0)?;
        let ordered = to_host(&cast(&ordered, DType::F64)?)?.to_vec2::<f64>()?;
        let is_near = |pair: &&[Vec<f64>]| (0..3).all(|at| (pair[0][at] - pair[1][at]).abs() < 0.4);
        let are_near = ordered.windows(2).filter(is_near).count() > ordered.len() * 3 / 4;
        let case = format_args!("whether the order follows cubes that are {apart} apart");
        trial.exact(case, &Tensor::new(u8::from(are_near), &Device::Cpu)?)?;
    }
    Ok(())
});

fn order_on_host(space: &Space, rows: &Tensor) -> Result<Tensor> {
    cpu::vector(
        with_real!(rows.dtype(), T => cpu::build::order(&view::<T>(rows)?, metric(space, &[]))),
    )
}

pub(super) fn with_ids<R>(ids: &Ids, run: impl FnOnce(RowIds) -> R) -> Result<R> {
    Ok(match ids {
        &Ids::From(first) => run(RowIds::From(first as i64)),
        Ids::List(ids) => run(RowIds::List(&view(ids)?)),
    })
}

//! Neighborhood attention: each token of a grid attends to a window around it.

mod composed;
mod plan;

use candle_core::{DType, Shape};

use self::plan::{OP, Plan};
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, call, check_floats};
use crate::error::{Result, ensure};
use crate::local::neighborhood::Windows;
use crate::register;
use crate::rules::like;
use crate::tensor::{ShardTensor, Spec};

/// The attention of each query to a window of keys and values. All three inputs are
/// `[batch, heads, spatial dims.., width]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct NeighborhoodAttention {
    /// The keys of a window along each spatial dim.
    pub window: Vec<usize>,
    /// The rows from one of them to the next.
    pub dilation: Vec<usize>,
}

impl NeighborhoodAttention {
    fn windows(&self, dims: &[usize]) -> Vec<Windows> {
        let each = dims[2..].iter().zip(&self.window).zip(&self.dilation);
        each.map(|((&len, &size), &dilation)| Windows { len, size, dilation }).collect()
    }
}

impl Op for NeighborhoodAttention {
    const NAME: &str = OP;

    fn cast(&self) -> Cast {
        Cast::Narrow
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(OP, inputs, 3)?;
        let ([q, k, v], Self { window, dilation }) = ([0, 1, 2].map(|at| inputs[at].dims()), self);
        ensure!(
            (4..=6).contains(&q.len()),
            OP,
            "the queries must be [batch, heads, 1 to 3 spatial dims.., width], but are {q:?}"
        );
        let last = q.len() - 1;
        ensure!(
            q == k && v.len() == q.len() && v[..last] == q[..last] && q[last].min(v[last]) > 0,
            OP,
            "the queries {q:?}, the keys {k:?} and the values {v:?} must have one shape but for the values' width, and no width may be 0"
        );
        ensure!(
            [window.len(), dilation.len()] == [last - 2; 2],
            OP,
            "the window {window:?} and the dilation {dilation:?} each need a number for the {} spatial dims of {q:?}",
            last - 2
        );
        for (dim, Windows { len, size, dilation }) in (2..).zip(self.windows(q)) {
            ensure!(
                size > 0 && dilation > 0,
                OP,
                "the window {window:?} and the dilation {:?} must be above zero",
                self.dilation
            );
            ensure!(
                size <= len / dilation,
                OP,
                "a window of {size} with dilation {dilation} is wider than dim {dim} of {q:?}: their product may be {len} at most"
            );
        }
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[2])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let windows = self.windows(backward.spec(0)?.dims());
        if backward.is_recorded() {
            return composed::gradient(&windows, backward);
        }
        Plan::new(&windows, [backward.input(0)?, backward.input(1)?, backward.input(2)?])?
            .backward(&backward.grad()?, [0, 1, 2].map(|input| backward.needs(input)))
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<NeighborhoodAttention>::new("halo", |op, inputs| {
    let plan = Plan::new(&op.windows(inputs[0].dims()), [inputs[0], inputs[1], inputs[2]])?;
    Ok(plan.forward()?.into())
}));

impl ShardTensor {
    /// The attention of each of these queries to a window of `keys` and `values` around it, as in NATTEN.
    /// All are `[batch, heads, spatial dims.., width]`, and the scale is `1 / √width`.
    ///
    /// `window` and `dilation` have a number for each of the 1 to 3 spatial dims, whose length must be
    /// at least their product. At an edge a window shifts, and keeps its size. Communicates the halos of
    /// the keys and the values.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let v = ShardTensor::arange(0f64, 5., &world.mesh(), &[Shard(0)])?.reshape((1, 1, 5, 1))?;
    ///     let means = v.zeros_like()?.neighborhood_attention(&v, &v, &[2], &[1])?;
    ///     assert_eq!(means.full_tensor()?.flatten_all()?.to_vec1::<f64>()?, [0.5, 0.5, 1.5, 2.5, 3.5]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn neighborhood_attention(
        &self,
        keys: &Self,
        values: &Self,
        window: &[usize],
        dilation: &[usize],
    ) -> Result<Self> {
        let op = NeighborhoodAttention { window: window.to_vec(), dilation: dilation.to_vec() };
        call(op, &[self, keys, values])
    }
}

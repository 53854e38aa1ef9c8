//! Where neighborhood attention runs. Queries stay, and the keys and values around them are fetched.

use std::ops::Range;

use candle_core::Tensor;

use crate::error::Result;
use crate::local::neighborhood::{Neighborhoods, Windows};
use crate::rules::Fetch;
use crate::rules::boundary::Boundary;
use crate::sharding::{Along, Sharding};
use crate::tensor::{ShardTensor, Spec};

pub(super) const OP: &str = "neighborhood_attention";

/// The sharding of all inputs and of the result: that of the first input that is sharded, with
/// whole rows and with the spatial dims in order.
pub(super) fn place(inputs: [&Spec; 3]) -> Sharding {
    let lead = inputs.into_iter().find(|x| x.sharding().is_sharded()).unwrap_or(inputs[0]);
    let last = lead.dims().len() - 1;
    let sharding = lead.sharding().reduced().map(|along| {
        let (dim, split) = along.sharded().filter(|&(dim, _)| dim > 1)?;
        Some(Along::shard(dim, split.as_ranges()))
    });
    match sharding.axis_of(last) {
        Some(axis) => sharding.onto_longest(axis, lead.dims(), 0..last),
        None => sharding,
    }
}

pub(super) struct Plan {
    /// The queries, the keys and the values.
    specs: [Spec; 3],
    fetches: Vec<Fetch>,
    kernel: Neighborhoods,
}

impl Plan {
    /// Communicates the halos of the keys and of the values.
    pub fn new(windows: &[Windows], inputs: [&ShardTensor; 3]) -> Result<Self> {
        let sharding = place(inputs.map(ShardTensor::spec));
        let [q, k, v] = inputs.map(|x| x.moved(&x.spec.with_sharding(OP, sharding.clone())?));
        let (q, k, v) = (q?, k?, v?);
        let (mut dims, mut fetches) = (Vec::new(), Vec::new());
        for (dim, windows) in (2..).zip(windows) {
            let reach = |queries| {
                let Range { start, end } = windows.reach(queries);
                start as i64..end as i64
            };
            fetches.push(Fetch::new(&k.spec, &q.spec, dim, Boundary::Zeros, reach)?);
            dims.push((*windows, q.spec.span(dim)));
        }
        let wide = |x: Tensor| fetches.iter().try_fold(x, |x, fetch| fetch.forward(&x));
        let kernel = Neighborhoods::new(&dims, [&q.local, &wide(k.local)?, &wide(v.local)?])?;
        Ok(Self { specs: [q.spec, k.spec, v.spec], fetches, kernel })
    }

    pub fn forward(self) -> Result<ShardTensor> {
        let [.., like_values] = self.specs;
        ShardTensor::from_share(self.kernel.forward()?, like_values)
    }

    /// The gradients of the inputs for which they are `needed`. Those of halos go to their owners.
    pub fn backward(self, g: &ShardTensor, needed: [bool; 3]) -> Result<Vec<Option<ShardTensor>>> {
        let Self { specs, fetches, kernel } = self;
        let sums = kernel.backward(&g.moved(&specs[2])?.local)?;
        let finish = |(input, (sums, spec)): (usize, (Tensor, Spec))| {
            let fetches = if input == 0 { &[] } else { &fetches[..] };
            let own = || fetches.iter().rev().try_fold(sums, |x, fetch| fetch.reverse(&x));
            needed[input].then(|| ShardTensor::from_sums(&own()?, spec)).transpose()
        };
        sums.into_iter().zip(specs).enumerate().map(finish).collect()
    }
}

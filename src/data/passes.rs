//! One pass over a dataset, in which the replicas divide the samples.

use candle_core::{DType, Device, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::dataset::Dataset;
use super::failure::Failure;
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;

use crate::tensor::ShardTensor;

const OP: &str = "dataset";

/// The mean and the standard deviation of a field over all rows of all samples. Each has the shape of
/// one row, is in f64, and is replicated.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statistics {
    /// The mean.
    pub mean: ShardTensor,
    /// The root of the mean squared deviation from it.
    pub deviation: ShardTensor,
}

impl Statistics {
    /// A field less the mean and over the deviation, in f32. A constant component becomes 0.
    /// Communicates only to reduce a `Partial` tensor.
    #[track_caller]
    pub fn standardize(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let deviation = self.deviation.masked_fill(&self.deviation.eq(0)?, 1)?;
        x.to_dtype(DType::F64)?
            .broadcast_sub(&self.mean)?
            .broadcast_div(&deviation)?
            .to_dtype(DType::F32)
    }

    /// The inverse of [`standardize`](Self::standardize), in f64.
    #[track_caller]
    pub fn restore(&self, x: &ShardTensor) -> Result<ShardTensor> {
        x.to_dtype(DType::F64)?.broadcast_mul(&self.deviation)?.broadcast_add(&self.mean)
    }
}

/// A field's dims, and for each component the mean and the sum of squared deviations.
type Moments = (Vec<usize>, Vec<[f64; 2]>);

fn moments(field: &ShardTensor) -> Result<Moments> {
    ensure!(field.rank() > 0, OP, "a field needs rows, but got {field}");
    let (x, dims) = (field.detach().reduced()?.to_dtype(DType::F64)?, field.dims().to_vec());
    if dims[0] == 0 {
        return Ok((dims.clone(), vec![[0.; 2]; dims[1..].iter().product()]));
    }
    // From one of its own rows, a constant component has exactly no deviation.
    let first = x.get(0)?;
    let x = x.broadcast_sub(&first)?;
    let mean = x.mean(0)?.reduced()?;
    let squares = x.broadcast_sub(&mean)?.sqr()?.sum(0)?;
    let list = |x: ShardTensor| x.replicated()?.flatten_all()?.to_vec1::<f64>();
    let pairs = Vec::from_iter(
        list((mean + first)?)?.into_iter().zip(list(squares)?).map(<[f64; 2]>::from),
    );
    ensure!(
        pairs.as_flattened().iter().all(|number| number.is_finite()),
        OP,
        "a field of shape {dims:?} has values that are not finite"
    );
    Ok((dims, pairs))
}

/// The moments of two sets of rows together (Chan, Golub and LeVeque).
fn merge((dims, all): &mut Moments, (more, new): &Moments) {
    let (before, added) = (dims[0] as f64, more[0] as f64);
    let part = added / (before + added).max(1.);
    for ([mean, squares], [other, theirs]) in all.iter_mut().zip(new) {
        let gap = other - *mean;
        (*mean, *squares) = (*mean + gap * part, *squares + theirs + gap * gap * before * part);
    }
    dims[0] += more[0];
}

impl<S> Dataset<'_, S> {
    /// What `f` gives for each sample, in order and on every rank.
    fn pass<T: Serialize + DeserializeOwned>(
        &self,
        mut f: impl FnMut(S) -> Result<T>,
    ) -> Result<Vec<T>> {
        ensure!(!self.is_empty(), OP, "there are no samples");
        let (mesh, mut found) = (&self.mesh, Vec::new());
        let mut indices = (mesh.replica_index()..self.len()).step_by(mesh.replica_count());
        let mut begin = || indices.next().map(|index| (index, self.begin(index)));
        let mut ahead = begin();
        // Replicas meet after each sample, so that none waits for another's whole pass.
        for first in (0..self.len()).step_by(mesh.replica_count()) {
            let mut report = None;
            if let Some((index, loading)) = ahead.take() {
                let result = self.finish(index, loading).and_then(|sample| {
                    ahead = begin();
                    mesh.world().with_seed(fingerprint(("pass", index)), || f(sample))
                });
                report = Some(match result {
                    Ok(result) => Ok((index, result)),
                    Err(error) => Err(self.failure(error, index, index)?),
                });
            }
            let is_first = mesh.comm()?.rank() == 0;
            let _scope = Scope::enter(OP, fingerprint((first, self.len())));
            let report = report.filter(|_| is_first);
            let reports = mesh.comm_of_replicas()?.all_gather_object(OP, &report)?;
            Failure::first(reports.iter().flatten().filter_map(|x| x.as_ref().err().cloned()))?;
            found.extend(reports.into_iter().flatten().flatten());
        }
        found.sort_by_key(|result| result.0);
        Ok(found.into_iter().map(|result| result.1).collect())
    }

    /// The mean over the samples of one number for each, such as an error.
    /// Communicates over all replicas.
    #[track_caller]
    pub fn mean(&self, mut f: impl FnMut(S) -> Result<ShardTensor>) -> Result<f64> {
        let all = self.pass(|sample| {
            let number = f(sample)?;
            ensure!(
                number.elem_count() == 1,
                OP,
                "a sample must give one number, but gave {number}"
            );
            number.reshape(())?.reduced()?.to_dtype(DType::F64)?.to_scalar::<f64>()
        })?;
        Ok(all.iter().sum::<f64>() / all.len() as f64)
    }

    /// The statistics of each of the `fields` of a sample, along dim 0. Communicates over all replicas.
    #[track_caller]
    pub fn statistics<const N: usize>(
        &self,
        mut fields: impl FnMut(S) -> Result<[ShardTensor; N]>,
    ) -> Result<[Statistics; N]> {
        let samples =
            self.pass(|sample| fields(sample)?.iter().map(moments).collect::<Result<Vec<_>>>())?;
        let mut totals = samples[0].clone();
        for (index, sample) in samples.iter().enumerate().skip(1) {
            for (total, field) in totals.iter_mut().zip(sample) {
                let (first, own) = (&total.0[1..], &field.0[1..]);
                if first != own {
                    let reason = format!(
                        "a field's rows have shape {own:?}, but {first:?} in the first sample"
                    );
                    return Err(self.failure(crate::Error::invalid(OP, reason), 0, index)?.into());
                }
                merge(total, field);
            }
        }
        let statistics = totals.iter().map(|(dims, pairs)| {
            ensure!(dims[0] > 0, OP, "a field has no rows in any sample");
            let tensor = |number: &dyn Fn(&[f64; 2]) -> f64| {
                let whole =
                    Tensor::from_vec(pairs.iter().map(number).collect(), &dims[1..], &Device::Cpu)?;
                ShardTensor::from_full(&whole, &self.mesh, self.mesh.replicated())
            };
            Ok(Statistics {
                mean: tensor(&|pair| pair[0])?,
                deviation: tensor(&|pair| (pair[1] / dims[0] as f64).sqrt())?,
            })
        });
        Ok(statistics.collect::<Result<Vec<_>>>()?.try_into().expect("one for each field"))
    }
}

//! Limits the norm of gradients.

use super::param::{Param, distinct};
use crate::autograd::Gradients;
use crate::error::{Result, ensure};

use crate::tensor::ShardTensor;
use crate::trace::Span;
use crate::world::Mesh;

const OP: &str = "clip_grad_norm";

/// Scales the gradients of these parameters so that together their norm is at most `max_norm`,
/// and gives the norm that they had. Communicates one number if any is sharded.
///
/// The stages of a pipeline need [`clip_grad_norm_across`].
#[track_caller]
pub fn clip_grad_norm(gradients: &mut Gradients, params: &[Param], max_norm: f64) -> Result<f64> {
    clip(gradients, params, max_norm, |squares| {
        squares.iter().map(ShardTensor::to_scalar::<f64>).sum()
    })
}

/// [`clip_grad_norm`] by the norm of all stages of a pipeline. Communicates: every rank of `mesh`
/// calls it with the parameters that it has, whose meshes must lie within that one.
#[track_caller]
pub fn clip_grad_norm_across(
    gradients: &mut Gradients,
    params: &[Param],
    max_norm: f64,
    mesh: &Mesh,
) -> Result<f64> {
    clip(gradients, params, max_norm, |squares| {
        let mut members = mesh.ranks().to_vec();
        members.sort_unstable();
        let is_within = |sum: &ShardTensor| {
            sum.mesh().ranks().iter().all(|rank| members.binary_search(rank).is_ok())
        };
        // The first rank of a stage speaks for it.
        let mine = squares.iter().filter(|sum| sum.mesh().ranks()[0] == mesh.world().rank());
        let mine = mine.map(ShardTensor::to_scalar::<f64>).sum::<Result<f64>>()?;
        let all = mesh.comm()?.all_gather_object(OP, &(mine, squares.iter().all(is_within)))?;
        ensure!(all.iter().all(|rank| rank.1), OP, "a parameter has ranks outside {mesh:?}");
        Ok(all.iter().map(|rank| rank.0).sum())
    })
}

/// `total` adds up some replicated sums of squares.
#[track_caller]
fn clip(
    gradients: &mut Gradients,
    params: &[Param],
    max_norm: f64,
    total: impl FnOnce(&[ShardTensor]) -> Result<f64>,
) -> Result<f64> {
    let _span = Span::op(OP, None);
    ensure!(max_norm >= 0., OP, "the norm must be at least 0, not {max_norm}");
    let ids = Vec::from_iter(distinct(params).map(Param::id));
    let norm = total(&gradients.squares(&ids)?)?.sqrt();
    if norm > max_norm {
        gradients.scale_some(&ids, max_norm / (norm + 1e-6))?;
    }
    Ok(norm)
}

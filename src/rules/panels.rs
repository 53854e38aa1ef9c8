//! Runs a labelled rule in panels, where it would otherwise gather much more than a share.

use super::plan::{Kernel, Label, Rule, run_on};
use crate::error::Result;
use crate::local::copy::join;
use crate::local::dims::with_len;
use crate::sharding::{Sharding, Split};
use crate::tensor::{ShardTensor, Spec};

/// Less than this is not worth a collective of its own.
const LEAST_PANEL: usize = 2 << 20;

impl Rule {
    /// [`run`](Self::run), with no buffer of much more than twice the largest share.
    ///
    /// `value` is the sharding of the tensor whose gradient this is. Terms that are larger than
    /// its shares are reduced into those, panel by panel.
    pub fn run_in_panels(
        &self,
        inputs: &[&ShardTensor],
        value: Option<&Sharding>,
        kernel: &Kernel,
    ) -> Result<ShardTensor> {
        let (shardings, spec) = self.plan(inputs)?;
        let whole = || run_on(inputs, &shardings, spec.clone(), kernel);
        let stays = inputs.iter().zip(&shardings).all(|(input, to)| input.sharding() == to);
        if stays && !(value.is_some() && spec.sharding().is_partial()) {
            return whole();
        }
        let goal = match value.filter(|_| spec.sharding().is_partial()) {
            Some(value) => value.in_ranges().of_gradient(spec.sharding()),
            None => spec.sharding().clone(),
        };
        let goal = spec.with_sharding(self.op, goal)?;
        let shares = inputs.iter().map(|input| input.spec()).chain([&goal]);
        let panel = shares.map(|spec| 2 * spec.largest_share()).fold(LEAST_PANEL, usize::max);

        let aligned =
            |(input, to): (&&ShardTensor, &Sharding)| input.spec.with_sharding(self.op, to.clone());
        let aligned = inputs.iter().zip(&shardings).map(aligned).collect::<Result<Vec<_>>>()?;
        let buffers = aligned.iter().zip(&self.inputs).chain([(&spec, &self.output)]);
        let (largest, labels) = buffers.max_by_key(|(spec, _)| spec.largest_share()).expect("one");
        let is_free = |dim: &usize| {
            let label = self.output[*dim];
            label.is_some() && labels.contains(&label) && spec.sharding().axis_of(*dim).is_none()
        };
        let dim = (0..self.output.len()).filter(is_free).max_by_key(|&dim| spec.dims()[dim]);
        let count = largest.largest_share().div_ceil(panel);
        let Some(dim) = dim.filter(|_| count > 1) else { return whole() };

        let (label, len) = (self.output[dim], spec.dims()[dim]);
        let place = |labels: &Vec<Label>| labels.iter().position(|&other| other == label);
        let places = Vec::from_iter(self.inputs.iter().map(place));
        let ready = inputs.iter().zip(&shardings).zip(&places).map(|((input, to), place)| {
            place.map_or_else(|| input.redistribute(to), |dim| input.in_order(dim))
        });
        let (ready, panels) =
            (ready.collect::<Result<Vec<_>>>()?, Split::even(len, count.min(len)));
        let mut results = Vec::new();
        for rows in (0..panels.parts()).map(|panel| panels.span(panel)) {
            let cut = |(input, place): (&ShardTensor, &Option<usize>)| {
                place.map_or(Ok(input.clone()), |dim| input.narrow(dim, rows.start, rows.len()))
            };
            let parts = ready.iter().zip(&places).map(cut).collect::<Result<Vec<_>>>()?;
            let dims = with_len(spec.dims(), dim, rows.len());
            let part = Spec::new(dims, spec.dtype(), spec.mesh(), spec.sharding())?;
            let part = run_on(&Vec::from_iter(&parts), &shardings, part, kernel)?;
            results.push(part.redistribute(goal.sharding().window(dim, rows))?.local);
        }
        ShardTensor::from_share(join(&results, dim)?, goal)
    }
}

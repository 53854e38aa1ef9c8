//! Runs a function sharded and whole, and compares.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};

use super::layouts::Layouts;
use super::slopes::{check_alike, check_slopes, elements, epsilon, largest};
use crate::autograd::grad;
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::copy::{flatten, join};
use crate::local::device::DeviceKind;
use crate::local::generate::sample;
use crate::sharding::{Placement, Sharding};
use crate::tensor::ShardTensor;
use crate::trace::profile;
use crate::world::{Launcher, Mesh, World};

/// Runs a function on thread ranks, over rank counts, meshes and shardings.
///
/// Its values, and its gradients in every float input, must match those on one rank. The gradients
/// must also match finite differences there. Those are taken in f64 if the function accepts its inputs
/// so, and else more coarsely in their own dtype. On GPUs they must also match the CPU's, if it runs there.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `check`"]
pub struct Checker {
    launcher: Launcher,
    ranks: Vec<usize>,
    layouts: usize,
    seed: u64,
    tolerance: Option<f64>,
    gradients: bool,
    order: usize,
    /// The seed by which the weights on the value are jostled, if they are.
    jostled: Option<u64>,
}

/// What a passed check saw.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// The function's value on one rank.
    pub value: Tensor,
    /// The registered ops that it ran there.
    pub ops: BTreeSet<&'static str>,
}

type Function<'a> = &'a (dyn Fn(&[ShardTensor]) -> Result<ShardTensor> + Sync);

/// A function's value, and the gradient of each input under fixed weights on that value.
struct Outcome {
    value: Tensor,
    gradients: Vec<Option<Tensor>>,
}

impl Outcome {
    fn tensors(&self) -> impl Iterator<Item = Option<&Tensor>> {
        [Some(&self.value)].into_iter().chain(self.gradients.iter().map(Option::as_ref))
    }
}

impl Default for Checker {
    fn default() -> Self {
        Self {
            launcher: Launcher::new().threads(),
            ranks: vec![2, 3, 4],
            layouts: 8,
            seed: 0,
            tolerance: None,
            gradients: true,
            order: 1,
            jostled: None,
        }
    }
}

impl Checker {
    /// A checker for 8 layouts on each of 2, 3 and 4 ranks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how jobs are launched; the default is always on threads. With `Launcher::new()` under
    /// `mpirun`, the processes are the ranks, in place of the rank counts.
    pub fn launcher(self, launcher: Launcher) -> Self {
        Self { launcher, ..self }
    }

    /// Sets the rank counts.
    pub fn ranks(self, ranks: &[usize]) -> Self {
        Self { ranks: ranks.to_vec(), ..self }
    }

    /// Sets how many layouts are tried on each rank count. The first shards dim 0 of every input
    /// evenly, and the others are random.
    pub fn layouts(self, layouts: usize) -> Self {
        Self { layouts, ..self }
    }

    /// Sets the seed of the layouts.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how far a float may be from its value on one rank, as a fraction of the tensor's
    /// largest element. The default is 1e-11 in f64, 1e-4 in f32 and 3e-2 in 16 bits.
    ///
    /// A small tensor that is what cancellation leaves of larger terms gets more: a multiple of how
    /// far it moves when the inputs move in their last place, up to the tolerance itself.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Checks values alone, for a function that has no gradient.
    pub fn without_gradients(self) -> Self {
        Self { gradients: false, ..self }
    }

    /// Sets the highest order of the derivatives; the default is 1. At 2, the results of
    /// [`grad`] must be those of `backward`, and pass the whole check as a function of their own.
    pub fn order(self, order: usize) -> Self {
        Self { order, ..self }
    }

    /// Checks `f` on these whole inputs. The error names the layout and the first wrong element.
    pub fn check(
        &self,
        inputs: &[Tensor],
        f: impl Fn(&[ShardTensor]) -> Result<ShardTensor> + Sync,
    ) -> Result<Report> {
        self.check_function(inputs, &f)
    }

    fn check_function(&self, inputs: &[Tensor], f: Function) -> Result<Report> {
        let (expected, ops, is_on_cpu) = self.alone(|mesh| {
            let (outcome, profile) = profile(|| self.run(&place(inputs, mesh, false)?, f));
            let dispatched =
                profile.rows().iter().filter(|row| !matches!(row.handler, None | Some("gradient")));
            Ok((
                outcome?,
                dispatched.map(|row| row.op).collect::<BTreeSet<_>>(),
                mesh.world().device().is_cpu(),
            ))
        })?;
        let noise = self.noise(inputs, &expected, f)?;
        if !is_on_cpu {
            self.check_devices(inputs, (&expected, &noise), f)?;
        }
        self.check_slopes(inputs, (&expected, &noise), f)?;
        let counts = match self.launcher.mpi_launcher()? {
            Some(_) => vec![None],
            None => self.ranks.iter().copied().map(Some).collect(),
        };
        for ranks in counts {
            self.launcher.clone().ranks(ranks).checks(true).run(|world| {
                (0..self.layouts).try_for_each(|turn| {
                    self.check_layout(inputs, (&expected, &noise), world, turn, f)
                })
            })?;
        }
        let mut report = Report { value: expected.value.clone(), ops };
        if self.order > 1 && expected.gradients.iter().any(Option::is_some) {
            let higher = self.check_grad(inputs, (&expected, &noise), f).map_err(|error| {
                Error::data(
                    "check",
                    format!("in the gradients that `grad` gives, laid end to end: {error}"),
                )
            });
            report.ops.extend(higher?.ops);
        }
        Ok(report)
    }

    /// Checks the gradients as a function of the inputs and of the weights on the value.
    fn check_grad(
        &self,
        inputs: &[Tensor],
        (first, noise): (&Outcome, &[f64]),
        f: Function,
    ) -> Result<Report> {
        let used = Vec::from_iter((0..inputs.len()).filter(|&at| first.gradients[at].is_some()));
        let gradients = |x: &[ShardTensor]| {
            let taped = |x: &ShardTensor| if x.track_op() { x.clone() } else { x.requires_grad() };
            let (weights, x) =
                (&x[inputs.len()], Vec::from_iter(x[..inputs.len()].iter().map(taped)));
            let value = f(&x)?;
            // The value may be on another mesh of the same ranks.
            let like = value.spec.with_sharding("check", value.sharding().reduced())?;
            let loss =
                value.mul(&weights.to_dtype(value.dtype())?.move_on_tape("check", &like)?)?;
            let found = grad(&loss, &Vec::from_iter(used.iter().map(|&at| &x[at])))?;
            let dtypes = found.iter().map(ShardTensor::dtype).chain([weights.dtype()]);
            let dtype = dtypes.min_by_key(DType::size_in_bytes).expect("one");
            let flat = found.iter().map(|gradient| gradient.to_dtype(dtype)?.flatten_all());
            ShardTensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)
        };
        let weights = cast(&weights(first.value.dims()), first.value.dtype())?;
        let lower = Self { order: self.order - 1, ..self.clone() };
        let report = lower.check_function(&[inputs, &[weights]].concat(), &gradients)?;
        let expected =
            first.gradients.iter().flatten().map(|x| cast(&flatten(x)?, report.value.dtype()));
        let expected = join(&expected.collect::<Result<Vec<_>>>()?, 0)?;
        let what = "the value, beside that of `backward`,";
        self.compare(what, Some(&report.value), Some(&expected), largest(&noise[1..]))?;
        Ok(report)
    }

    fn alone<T: Send>(&self, job: impl Fn(&Mesh) -> Result<T> + Sync) -> Result<T> {
        let launcher = self.launcher.clone().threads().ranks(1).checks(true);
        Ok(launcher.run(|world| job(&world.mesh()))?.swap_remove(0))
    }

    /// Compares one GPU with the CPU, unless the function does not run there.
    fn check_devices(
        &self,
        inputs: &[Tensor],
        (got, noise): (&Outcome, &[f64]),
        f: Function,
    ) -> Result<()> {
        let on_cpu = self.clone().launcher(self.launcher.clone().device(DeviceKind::Cpu));
        let Ok(expected) = on_cpu.alone(|mesh| self.run(&place(inputs, mesh, false)?, f)) else {
            return Ok(());
        };
        self.compare_all(got, &expected, noise).map_err(|error| {
            Error::data(
                "check",
                format!("the GPU differs from the CPU, which stands for one rank here: {error}"),
            )
        })
    }

    fn compare_all(&self, got: &Outcome, expected: &Outcome, noise: &[f64]) -> Result<()> {
        let gradients = (0..).map(|input| format!("the gradient of input {input}"));
        let names = ["the value".into()].into_iter().chain(gradients);
        let mut pairs = names.zip(got.tensors().zip(expected.tensors())).zip(noise);
        pairs.try_for_each(|((what, (got, expected)), &noise)| {
            self.compare(&what, got, expected, noise)
        })
    }

    fn check_layout(
        &self,
        inputs: &[Tensor],
        (expected, noise): (&Outcome, &[f64]),
        world: &World,
        turn: usize,
        f: Function,
    ) -> Result<()> {
        let mut layouts = Layouts::new(fingerprint((self.seed, world.size(), turn)));
        let placed = if turn == 0 {
            place(inputs, &world.mesh(), true)?
        } else {
            let mesh = layouts.mesh(world)?;
            inputs.iter().map(|input| layouts.place(input, &mesh)).collect::<Result<_>>()?
        };
        self.run(&placed, f)
            .and_then(|got| self.compare_all(&got, expected, noise))
            .map_err(|error| Error::data("check", format!("{error}\n  with inputs {placed:#?}")))
    }

    fn run(&self, inputs: &[ShardTensor], f: Function) -> Result<Outcome> {
        let inputs: Vec<_> = inputs
            .iter()
            .map(|input| if self.gradients { input.requires_grad() } else { input.clone() })
            .collect();
        inputs.iter().take(1).for_each(|input| input.mesh().set_seed(self.seed));
        let value = f(&inputs)?;
        let whole = |tensor: &ShardTensor| Ok(tensor.full_tensor()?.to_device(&Device::Cpu)?);
        let mut gradients = vec![None; inputs.len()];
        if value.track_op() {
            let mut weights = cast(&weights(value.dims()), value.dtype())?;
            if let Some(seed) = self.jostled {
                weights = jostle(&weights, seed)?;
            }
            let weights =
                ShardTensor::from_full(&weights, value.mesh(), value.mesh().replicated())?;
            let found = value.mul(&weights)?.sum_all()?.backward()?;
            gradients = inputs
                .iter()
                .map(|input| found.get(input).map(whole).transpose())
                .collect::<Result<_>>()?;
        }
        Ok(Outcome { value: whole(&value)?, gradients })
    }

    /// How far the outcome moves when the inputs and the weights move by their own rounding.
    fn noise(&self, inputs: &[Tensor], outcome: &Outcome, f: Function) -> Result<Vec<f64>> {
        let mut noise = vec![0f64; 1 + inputs.len()];
        for seed in 0..3 {
            let jostled =
                inputs.iter().map(|input| jostle(input, seed)).collect::<Result<Vec<_>>>()?;
            // The function may refuse them. On a rank of its own that ends nothing else.
            let shaken = Self { jostled: Some(!seed), ..self.clone() };
            let moved = self.alone(|mesh| shaken.run(&place(&jostled, mesh, false)?, f));
            let Ok(moved) = moved else { continue };
            for ((noise, one), other) in
                noise.iter_mut().zip(outcome.tensors()).zip(moved.tensors())
            {
                let Some((one, other)) = one.zip(other) else { continue };
                let gaps = elements(one)?.into_iter().zip(elements(other)?).map(|(a, b)| a - b);
                *noise = noise.max(largest(&Vec::from_iter(gaps)));
            }
        }
        Ok(noise)
    }

    /// Compares the gradients with finite differences: in f64, if the function takes that.
    fn check_slopes(
        &self,
        inputs: &[Tensor],
        (outcome, noise): (&Outcome, &[f64]),
        f: Function,
    ) -> Result<()> {
        if !self.gradients || outcome.value.dtype().is_int() {
            return Ok(());
        }
        let values_only = self.clone().without_gradients();
        let value = |inputs: &[Tensor], mesh: &Mesh| {
            Ok(values_only.run(&place(inputs, mesh, false)?, f)?.value)
        };
        let check = |inputs: &[Tensor], outcome: &Outcome, inner: DType| {
            let weights = elements(&weights(outcome.value.dims()))?;
            let here = (&outcome.value, self.noise(inputs, outcome, f)?[0], epsilon(inner));
            self.alone(|mesh| {
                check_slopes(inputs, here, &outcome.gradients, &weights, &|inputs| {
                    value(inputs, mesh)
                })
            })
        };
        let widened = |factor: f64| {
            let widen = |input: &Tensor| match input.dtype().is_float() {
                true => Ok(cast(input, DType::F64)?.affine(factor, 0.)?),
                false => Ok(input.clone()),
            };
            inputs.iter().map(widen).collect::<Result<Vec<_>>>()
        };
        let is_narrow = |input: &Tensor| input.dtype().is_float() && input.dtype() != DType::F64;
        let exact = widened(1.)?;
        let run = || self.alone(|mesh| self.run(&place(&exact, mesh, false)?, f)).ok();
        let wide = inputs.iter().any(is_narrow).then(run).flatten();
        let Some(wide) = wide.filter(|wide| wide.value.dtype() == DType::F64) else {
            return check(inputs, outcome, DType::F64);
        };
        if let Err(error) = check(&exact, &wide, DType::F64) {
            // It may compute in narrower floats and cast back. Then it is flat below their last place.
            let slopes = |step: f64| {
                let there = self.alone(|mesh| value(&widened(1. + step)?, mesh))?;
                elements(&there.sub(&wide.value)?.affine(1. / step, 0.)?)
            };
            let (fine, coarse) = (slopes(1e-10)?, slopes(1e-5)?);
            let gaps = Vec::from_iter(fine.iter().zip(&coarse).map(|(a, b)| a - b));
            let inner = match largest(&coarse) {
                0. => DType::BF16,
                size if largest(&gaps) > 0.01 * size => DType::F32,
                _ => return Err(error),
            };
            check(&exact, &wide, inner)?;
        }
        for (input, (narrow, wide)) in outcome.gradients.iter().zip(&wide.gradients).enumerate() {
            if let Some((narrow, wide)) = narrow.as_ref().zip(wide.as_ref()) {
                check_alike(input, [narrow, wide], noise[1 + input])?;
            }
        }
        Ok(())
    }

    fn compare(
        &self,
        what: &str,
        got: Option<&Tensor>,
        expected: Option<&Tensor>,
        noise: f64,
    ) -> Result<()> {
        let form =
            |tensor: Option<&Tensor>| tensor.map(|tensor| (tensor.dtype(), tensor.dims().to_vec()));
        if form(got) != form(expected) {
            return Err(Error::other(format!(
                "{what} is {:?}, but {:?} on one rank",
                form(got),
                form(expected)
            )));
        }
        let Some((got, expected)) = got.zip(expected) else { return Ok(()) };
        let tolerance = match got.dtype() {
            dtype if dtype.is_int() => 0.,
            DType::F64 => self.tolerance.unwrap_or(1e-11),
            DType::F32 => self.tolerance.unwrap_or(1e-4),
            _ => self.tolerance.unwrap_or(3e-2),
        };
        let (rounding, got, expected) = (epsilon(got.dtype()), elements(got)?, elements(expected)?);
        // Terms that cancel exactly on one rank tell nothing of their size.
        let noise = if largest(&expected) + noise == 0. { rounding } else { noise };
        let times = if rounding > f32::EPSILON.into() { 4. } else { 32. };
        let limit = (tolerance * largest(&expected)).max((times * noise).min(tolerance));
        let close =
            |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= limit || (a.is_nan() && b.is_nan());
        match got.iter().zip(&expected).position(|pair| !close(pair)) {
            Some(at) => Err(Error::other(format!(
                "element {at} of {what} is {}, but {} on one rank",
                got[at], expected[at]
            ))),
            None => Ok(()),
        }
    }
}

/// The inputs on a 1-D mesh: replicated, or with their rows sharded.
fn place(inputs: &[Tensor], mesh: &Mesh, by_rows: bool) -> Result<Vec<ShardTensor>> {
    let sharding = |input: &Tensor| {
        if by_rows && input.rank() > 0 {
            Sharding::from(&[Placement::Shard(0)])
        } else {
            mesh.replicated()
        }
    };
    inputs.iter().map(|input| ShardTensor::from_full(input, mesh, sharding(input))).collect()
}

/// Unequal weights on a value, so that a gradient in the wrong place shows.
fn weights(dims: &[usize]) -> Tensor {
    sample(dims, u64::MAX)
}

/// Each float moved by up to two of its last places.
fn jostle(input: &Tensor, seed: u64) -> Result<Tensor> {
    if input.dtype().is_int() || input.elem_count() == 0 {
        return Ok(input.clone());
    }
    let factors = sample(input.dims(), seed).affine(2. * epsilon(input.dtype()), 1.)?;
    cast(&cast(&input.to_device(&Device::Cpu)?, DType::F64)?.mul(&factors)?, input.dtype())
}

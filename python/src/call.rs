//! One call from arrays to arrays, and its gradient.

use pyo3::prelude::*;
use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::{Error, Result, ShardTensor, Sharding, World};

use crate::array::Array;
use crate::job::{Interrupt, Job};
use crate::loan::{Input, Loan};

/// What Python gives every call. `tracked` asks for a pullback.
pub struct Arguments<'py> {
    job: Bound<'py, Job>,
    inputs: Vec<Input>,
    tracked: bool,
    /// A hash of the name of the calling thread.
    thread: u32,
}

// A derived one would hide the message of an array that is refused.
impl<'py> FromPyObject<'_, 'py> for Arguments<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (job, inputs, tracked, thread) = object.extract()?;
        Ok(Self { job, inputs, tracked, thread })
    }
}

/// The arrays of the results, and the way back if it was asked for.
pub type Outputs = (Vec<Array>, Option<Pullback>);

/// What a call's program works with.
pub struct Call<'a> {
    pub world: &'a World,
    pub interrupt: &'a Interrupt,
    loans: &'a [Loan],
    tracked: bool,
    /// What is on the tape for each input.
    leaves: Vec<Option<ShardTensor>>,
    outputs: Vec<Tensor>,
    differentiable: Vec<(usize, ShardTensor)>,
}

impl Call<'_> {
    pub fn has(&self, input: usize) -> bool {
        input < self.loans.len()
    }

    /// An input as the rows of this rank, which follow those of the rank before it.
    pub fn rows(&mut self, input: usize) -> Result<ShardTensor> {
        self.share(input, &[Shard(0)])
    }

    pub fn share(&mut self, input: usize, sharding: impl Into<Sharding>) -> Result<ShardTensor> {
        self.join(input, self.loans[input].tensor.clone(), sharding)
    }

    /// [`rows`](Self::rows) in a copy, which may outlive the call.
    pub fn kept_rows(&mut self, input: usize) -> Result<ShardTensor> {
        self.join(input, self.loans[input].tensor.force_contiguous()?, &[Shard(0)])
    }

    fn join(
        &mut self,
        input: usize,
        local: Tensor,
        sharding: impl Into<Sharding>,
    ) -> Result<ShardTensor> {
        let whole = ShardTensor::from_local(local, &self.world.mesh(), sharding)?;
        if !(self.tracked && whole.dtype().is_float()) {
            return Ok(whole);
        }
        Ok(self.leaves[input].insert(whole.requires_grad()).clone())
    }

    /// Adds a tensor that an earlier call has kept to those that get gradients, after the inputs.
    pub fn add_leaf(&mut self, leaf: &ShardTensor) {
        self.leaves.push(Some(leaf.clone()));
    }

    /// Adds this rank's share to the results.
    pub fn give(&mut self, output: &ShardTensor) -> Result<()> {
        if self.tracked && output.track_op() {
            self.differentiable.push((self.outputs.len(), output.clone()));
        }
        self.give_local(output.to_local()?);
        Ok(())
    }

    pub fn give_local(&mut self, output: Tensor) {
        self.outputs.push(output);
    }
}

impl Arguments<'_> {
    pub fn call(
        self,
        program: impl FnOnce(&mut Call) -> Result<()> + Send + 'static,
    ) -> PyResult<Outputs> {
        Ok(self.call_for(program)?.0)
    }

    /// [`call`](Self::call), for a program that also makes something.
    pub fn call_for<T: Send + 'static>(
        self,
        program: impl FnOnce(&mut Call) -> Result<T> + Send + 'static,
    ) -> PyResult<(Outputs, T)> {
        let Self { job, inputs, tracked, thread } = self;
        let ((arrays, leaves, outputs, made), loans) =
            job.get().run(job.py(), Vec::new(), move |world, loans, interrupt| {
                check_thread(world, thread)?;
                for input in inputs {
                    loans.push(Loan::new(input, world.device())?);
                }
                let (leaves, outputs) = (vec![None; loans.len()], Vec::new());
                let mut call = Call {
                    world,
                    interrupt,
                    loans,
                    tracked,
                    leaves,
                    outputs,
                    differentiable: Vec::new(),
                };
                let made = program(&mut call);
                let arrays: Result<Vec<_>> =
                    call.outputs.iter().map(|output| Array::new(output, loans)).collect();
                // No kernel may read an input once it is returned, also after an error.
                world.device().synchronize()?;
                let made = made?;
                Ok((arrays?, call.leaves, call.differentiable, made))
            })?;
        let pullback = tracked.then(|| Pullback { leaves, outputs, _loans: loans });
        Ok(((arrays, pullback), made))
    }
}

/// Ranks pair their calls in order, which two threads may not keep alike.
fn check_thread(world: &World, thread: u32) -> Result<()> {
    let threads = world.comm().all_gather(&Tensor::new(&[thread], world.device())?)?;
    if Tensor::cat(&threads, 0)?.to_vec1::<u32>()?.iter().all(|&other| other == thread) {
        return Ok(());
    }
    Err(Error::invalid(
        "python",
        "the ranks called from threads of different names: make all calls from one, or pass ranks=False",
    ))
}

/// The tape of one call, with the inputs that it reads.
#[pyclass(frozen)]
pub struct Pullback {
    leaves: Vec<Option<ShardTensor>>,
    /// Each with its place among the results.
    outputs: Vec<(usize, ShardTensor)>,
    _loans: Vec<Loan>,
}

#[pymethods]
impl Pullback {
    /// The places of the results that take a gradient.
    #[getter]
    fn differentiable(&self) -> Vec<usize> {
        self.outputs.iter().map(|output| output.0).collect()
    }

    /// From the gradients of those results, the gradients of some inputs, and which inputs they are.
    fn backward(this: Py<Self>, arguments: Arguments) -> PyResult<(Vec<Array>, Vec<usize>)> {
        let ((arrays, _), reached) = arguments.call_for(move |call| {
            let Self { leaves, outputs, .. } = this.get();
            let seeds = outputs
                .iter()
                .enumerate()
                .map(|(at, (_, output))| call.share(at, output.sharding()));
            let seeds: Vec<_> = seeds.collect::<Result<_>>()?;
            let gradients = match &outputs[..] {
                [(_, output)] => output.backward_with(&seeds[0])?,
                _ => {
                    let terms = outputs
                        .iter()
                        .zip(&seeds)
                        .map(|((_, output), seed)| output.mul(seed)?.sum_all());
                    ShardTensor::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.backward()?
                }
            };
            let mut reached = Vec::new();
            for (input, leaf) in leaves.iter().enumerate() {
                if let Some(leaf) = leaf
                    && let Some(gradient) = gradients.get(leaf)
                {
                    call.give(&gradient.redistribute(leaf.sharding())?)?;
                    reached.push(input);
                }
            }
            Ok(reached)
        })?;
        Ok((arrays, reached))
    }
}

//! The five-point Laplacian over the last two dims, as an op that takes any sharding.

use shardtensor::candle::{D, DType, Shape, Tensor, WithDType};
use shardtensor::dispatch::{self, Backward, Handler, Keep, Op};
use shardtensor::kernel::{CudaKernel, Output, view};
use shardtensor::rules::Stencil;
use shardtensor::{Boundary, Error, Result, ShardTensor, Spec};

pub fn laplacian(x: &ShardTensor, boundary: Boundary) -> Result<ShardTensor> {
    dispatch::call(Laplacian(boundary), &[x])
}

#[derive(Clone, Debug)]
struct Laplacian(Boundary);

impl Laplacian {
    fn stencil(&self, x: &Spec) -> Stencil {
        let last = x.dims().len() - 1;
        Stencil::new(Self::NAME).along(last - 1, 1, 1, self.0).along(last, 1, 1, self.0)
    }
}

impl Op for Laplacian {
    const NAME: &str = "laplacian";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        match inputs {
            [x] if x.dims().len() >= 2 && matches!(x.dtype(), DType::F32 | DType::F64) => Ok(()),
            _ => Err(Error::invalid(Self::NAME, format!("needs f32 or f64 planes: {inputs:?}"))),
        }
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(inputs[0].shape().clone(), inputs[0].dtype())])
    }

    // The kernel is symmetric, so its transpose is itself on a gradient with zeros around it.
    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (x, stencil) = (backward.spec(0)?, self.stencil(backward.spec(0)?));
        let pad = |g: &Tensor| g.pad_with_zeros(D::Minus2, 2, 2)?.pad_with_zeros(D::Minus1, 2, 2);
        backward.transposed(self, |g| stencil.backward(x, g, [], |g, []| kernel(&pad(g)?)))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

shardtensor::register!(Handler::<Laplacian>::new("stencil", |op, inputs| {
    Ok(op.stencil(inputs[0].spec()).forward([inputs[0]], |[wide]| kernel(wide))?.into())
}));

// SAFETY: it uses only the spans' `[]`, and each thread writes an element of its own.
const CUDA: CudaKernel = unsafe { CudaKernel::new(include_str!("laplacian.cu"), "laplacian") };

/// The Laplacian of all but the outermost rows and columns.
fn kernel(wide: &Tensor) -> Result<Tensor> {
    let (height, width) = (wide.dim(D::Minus2)? - 2, wide.dim(D::Minus1)? - 2);
    let shape = Shape::from(&wide.dims()[..wide.rank() - 2]).extend(&[height, width]);
    match wide.dtype() {
        dtype if wide.device().is_cuda() => {
            let y = Output::zeros(&shape, dtype, wide.device())?;
            CUDA.launch(wide.device(), shape.elem_count(), &[wide, &y, &height, &width])?;
            Ok(y.into_tensor())
        }
        DType::F32 => on_cpu::<f32>(&wide.contiguous()?, shape, height, width),
        _ => on_cpu::<f64>(&wide.contiguous()?, shape, height, width),
    }
}

fn on_cpu<T: WithDType>(wide: &Tensor, shape: Shape, rows: usize, width: usize) -> Result<Tensor> {
    let (x, pitch) = (&*view::<T>(wide)?, width + 2);
    let y = (0..shape.elem_count()).map(|at| {
        let row = at / width;
        let m = (row + row / rows * 2 + 1) * pitch + at % width + 1;
        x[m - pitch] + x[m + pitch] + x[m - 1] + x[m + 1] - T::from_f64(4.) * x[m]
    });
    Ok(Tensor::from_vec(y.collect(), shape, wide.device())?)
}

#[test]
fn it_passes_the_checker() -> Result<()> {
    use shardtensor::testing::{Checker, sample};

    // With this launcher, the ranks are the processes when `mpirun` starts the test.
    let checker = Checker::new().launcher(shardtensor::Launcher::new()).order(2);
    for boundary in [Boundary::Zeros, Boundary::Reflect, Boundary::Periodic] {
        checker.check(&[sample(&[2, 5, 3], 1)], |x| laplacian(&x[0], boundary))?;
    }
    Ok(())
}

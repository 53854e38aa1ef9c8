//! Users' own CUDA kernels.

use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::kernel::{Argument, CudaKernel, Output};
use shardtensor::testing::{Checker, sample};
use shardtensor::{DeviceKind, Launcher, Result, ShardTensor};

use crate::common::{assert_fails, counting, launcher, values};

const SOURCE: &str = "
    template <class T> __device__ void
    mix(Span<const T> x, Span<double> y, bool negate, i32 a, float b, u32 c, double d, i64 e, u64 f) {
        const double total = float(x[thread_index()]) + a + b + c + d + e + f;
        y[thread_index()] = negate ? -total : total;
    }";

// SAFETY: it uses only the spans' `[]`, and each thread writes an element of its own.
const MIX: CudaKernel = unsafe { CudaKernel::new(SOURCE, "mix") };

fn mix(x: &Tensor, device: &Device, b: &dyn Argument) -> Result<Vec<f64>> {
    let y = Output::zeros(x.shape(), DType::F64, device)?;
    MIX.launch(
        device,
        x.elem_count(),
        &[x, &y, &true, &-3i32, b, &7u32, &0.25f64, &100usize, &1000u64],
    )?;
    Ok(values(&y.into_tensor()))
}

#[test]
fn every_kind_of_argument_arrives_and_a_wrong_one_is_refused() -> Result<()> {
    launcher(2).device(DeviceKind::Cuda).run(|world| {
        let (whole, device) = (counting(0, &[13, 11]), world.device());
        for dtype in [DType::BF16, DType::U8] {
            let x = whole.to_dtype(dtype)?.to_device(device)?.t()?;
            let expected = values(&whole.t()?.affine(-1., -1104.75)?);
            assert_eq!(mix(&x, device, &0.5f32)?, expected);
            assert_eq!(mix(&x.narrow(0, 0, 0)?, device, &0.5f32)?, [0.; 0]);
        }
        let x = whole.to_device(device)?;
        assert_fails(
            mix(&x, device, &0.5f64),
            &[
                "kernel mix",
                "bool, i32, double, u32",
                "must be a function whose parameters are exactly",
            ],
        );
        assert_fails(mix(&whole, device, &0.5f32), &["argument 0", "another device"]);
        assert_fails(mix(&whole, &Device::Cpu, &0.5f32), &["no GPU"]);
        // SAFETY: it does not compile.
        let broken = unsafe { CudaKernel::new("\n__device__ void f() { oops; }", "f") };
        assert_fails(broken.launch(device, 1, &[]), &["f(2)", "oops"]);
        // SAFETY: it is refused.
        let global = unsafe { CudaKernel::new("__global__ void f() {}", "f") };
        assert_fails(global.launch(device, 1, &[]), &["`__device__`"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_checker_compares_a_gpu_with_the_cpu() {
    let checker = Checker::new().launcher(Launcher::new().threads().device(DeviceKind::Cuda));
    let unlike = |x: &[ShardTensor]| &x[0] * if x[0].device().is_cuda() { 3. } else { 2. };
    assert_fails(checker.check(&[sample(&[5], 1)], unlike), &["the GPU differs from the CPU"]);
}

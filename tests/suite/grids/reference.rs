//! Values and gradients against PyTorch's, in f64.

use std::collections::HashMap;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{Device, Tensor, safetensors};
use shardtensor::{Boundary, Mesh, Result, ShardTensor};

use crate::common::{on_ranks, on_threads, shared, values};

type Function = fn(&[ShardTensor]) -> Result<ShardTensor>;

fn padded(x: &[ShardTensor], boundary: Boundary) -> Result<ShardTensor> {
    x[0].pad(2, 1, 1, boundary)?.pad(3, 1, 1, boundary)?.conv2d(&x[1], 0, 1, 1, 1)
}

const OPS: [(&str, Function); 18] = [
    ("avgpool2", |x| x[0].avg_pool2d(2)),
    ("bilinear2", |x| x[0].upsample_bilinear2d(26, 22, false)),
    ("conv3_circular", |x| padded(x, Boundary::Periodic)),
    ("conv3_dil4_pad4", |x| x[0].conv2d(&x[1], 4, 1, 4, 1)),
    ("conv3_pad0", |x| x[0].conv2d(&x[1], 0, 1, 1, 1)),
    ("conv3_pad1", |x| x[0].conv2d(&x[1], 1, 1, 1, 1)),
    ("conv3_reflect", |x| padded(x, Boundary::Reflect)),
    ("conv3_stride2_pad1", |x| x[0].conv2d(&x[1], 1, 2, 1, 1)),
    ("conv3d3_pad1", |x| x[0].conv3d(&x[1], 1, 1, 1, 1)),
    ("conv4_stride2_pad1", |x| x[0].conv2d(&x[1], 1, 2, 1, 1)),
    ("convT4_stride2_pad1", |x| x[0].conv_transpose2d(&x[1], 1, 0, 2, 1)),
    ("groupnorm2", |x| x[0].group_norm(2, None, None, 1e-5)),
    ("maxpool2", |x| x[0].max_pool2d(2)),
    ("nearest2", |x| x[0].upsample_nearest2d(26, 22)),
    ("sdpa", |x| x[0].scaled_dot_product_attention(&x[1], &x[2], false, None)),
    ("sdpa_causal", |x| x[0].scaled_dot_product_attention(&x[1], &x[2], true, None)),
    ("softmax_dim2", |x| x[0].softmax(2)),
    ("var_dim2", |x| x[0].var(2)),
];

/// Runs every op with the mesh's axes on each choice of its spatial dims.
fn check_all(file: &HashMap<String, Tensor>, mesh: &Mesh) -> Result<()> {
    assert_eq!(file.keys().filter(|key| key.ends_with(".out")).count(), OPS.len());
    for (name, op) in OPS {
        let get = |key: &str| file.get(&format!("{name}.{key}"));
        let (rank, axes) = (get("in0").unwrap().rank(), mesh.shape().len());
        let first = if name.starts_with("sdpa") { 1 } else { 2 };
        let choices = super::indices(&vec![rank - first; axes]);
        for dims in choices.iter().filter(|dims| axes == 1 || dims[0] != dims[1]) {
            let place = |input: usize| {
                let is_weight = input > 0 && name.starts_with("conv");
                let along = |dim| if is_weight { Replicate } else { Shard(first + dim) };
                let placements: Vec<_> = dims.iter().map(along).collect();
                get(&format!("in{input}")).map(|whole| {
                    Ok(ShardTensor::from_full(whole, mesh, &placements)?.requires_grad())
                })
            };
            let inputs = (0..).map_while(place).collect::<Result<Vec<_>>>()?;
            let compare = |got: &ShardTensor, key: &str| {
                let (got, expected) = (got.full_tensor().unwrap(), get(key).unwrap());
                let close =
                    values(&got).iter().zip(values(expected)).all(|(a, b)| (a - b).abs() < 1e-10);
                assert!(close && got.dims() == expected.dims(), "{name}.{key} of {}", inputs[0]);
            };
            let y = op(&inputs)?;
            compare(&y, "out");
            let upstream =
                ShardTensor::from_full(get("grad_out").unwrap(), mesh, mesh.replicated())?;
            let gradients = y.mul(&upstream)?.sum_all()?.backward()?;
            for (index, input) in inputs.iter().enumerate() {
                compare(gradients.get(input).unwrap(), &format!("grad_in{index}"));
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the shared data"]
fn all_ops_match_pytorch_on_any_split() {
    let file = safetensors::load(shared("reference/grid_ops.safetensors"), &Device::Cpu).unwrap();
    on_ranks(&[1, 2, 3, 7], |world| check_all(&file, &world.mesh()));
    for columns in [2, 3] {
        on_threads(2 * columns, |world| {
            check_all(&file, &Mesh::new(world, &[("y", 2), ("x", columns)])?)
        });
    }
}

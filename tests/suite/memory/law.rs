//! Every registered op, forward and backward, stays within a few shares on 8 ranks. Its shares are as
//! large as on 2 ranks, so what grows between the two grows with the whole.

use std::collections::BTreeSet;

use shardtensor::Boundary::Zeros;
use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::DType::{F64, I64};
use shardtensor::graph::{Aggregation, Graph};
use shardtensor::nn::{self, AdamW, GatConv, LayerNorm, MeshGraphBlock, Optimizer, Param, Weights};
use shardtensor::ops::AttentionOptions;
use shardtensor::search::{Method, SearchOptions};
use shardtensor::{Mesh, Result, ShardTensor, World, geometry, grad, trace};

use super::on_each;
use crate::common::allocations::heap;
use crate::common::built_in_ops;

const WIDTH: usize = 64;
/// The rows of a share, which then has 256 KiB.
const ROWS: usize = 1024;

/// What the programs take, made before they are measured.
struct Inputs {
    /// `[rows, WIDTH]`, by rows.
    x: ShardTensor,
    /// The same elements in one row for each rank, in two rows split across, and as an image.
    short: ShardTensor,
    across: ShardTensor,
    image: ShardTensor,
    vector: ShardTensor,
    /// A row's number for each row, and for each element.
    ids: ShardTensor,
    each: ShardTensor,
    /// From each node to the next.
    graph: Graph,
    mesh: Mesh,
}

impl Inputs {
    fn new(world: &World) -> Result<Self> {
        let (mesh, rows) = (world.mesh(), ROWS * world.size());
        let random =
            |dims: &[usize], dim| ShardTensor::rand(0.1f32, 1., dims, &mesh, &[Shard(dim)]);
        let ids = |dims: &[usize]| (random(dims, 0)? * rows as f64)?.to_dtype(I64);
        let nodes = ShardTensor::arange(0, rows as i64, &mesh, &[Shard(0)])?;
        Ok(Self {
            x: random(&[rows, WIDTH], 0)?.requires_grad(),
            short: random(&[world.size(), ROWS * WIDTH], 0)?.requires_grad(),
            across: random(&[2, rows * WIDTH / 2], 1)?.requires_grad(),
            image: random(&[1, 4, rows / 4, WIDTH], 2)?.requires_grad(),
            vector: random(&[WIDTH], 0)?.redistribute(&[Replicate])?.requires_grad(),
            ids: ids(&[rows])?,
            each: ids(&[rows, WIDTH])?,
            graph: Graph::from_edges(&nodes.roll(1, 0)?, &nodes, rows)?,
            mesh,
        })
    }

    fn masks(&self) -> Result<AttentionOptions> {
        let padding = self.image.detach().max(3)?.max(1)?.lt(0.5)?;
        Ok(AttentionOptions::new().key_padding(&padding).dropout(0.1))
    }

    /// Points, and a triangle for each.
    fn surface(&self) -> Result<[ShardTensor; 2]> {
        Ok([self.x.narrow(1, 0, 3)?, self.each.narrow(1, 0, 3)?])
    }

    fn weights(&self) -> Weights<'static> {
        Weights::seeded(0, &self.mesh)
    }

    fn square(&self) -> Result<ShardTensor> {
        self.vector.broadcast_left(WIDTH)
    }

    /// Points all over the image.
    fn places(&self) -> Result<ShardTensor> {
        self.x.narrow(1, 0, 2)?.affine(2., -1.)?.unsqueeze(0)
    }

    fn points(&self) -> Result<ShardTensor> {
        self.x.narrow(1, 0, 3)
    }
}

type Program = fn(&Inputs) -> Result<ShardTensor>;

macro_rules! programs {
    (|$i:ident| $($body:expr),+ $(,)?) => {
        [$((stringify!($body), (|$i| $body) as Program)),+]
    };
}

macro_rules! unary {
    ($($method:ident($($number:expr),*)),+) => { programs!(|i| $(i.x.$method($($number),*)),+) };
}

fn step(i: &Inputs) -> Result<ShardTensor> {
    let params = [Param::new("x", &i.x)?];
    let mut gradients = params[0].tensor().backward()?;
    nn::clip_grad_norm(&mut gradients, &params, 1.)?;
    AdamW::new(params.to_vec(), 0.1).step(&gradients)?;
    Ok(params[0].tensor())
}

fn all_programs() -> Vec<(&'static str, Program)> {
    [
        &unary!(
            abs(),
            affine(2., 1.),
            ceil(),
            cos(),
            elu(1.),
            erf(),
            exp(),
            floor(),
            gelu(),
            gelu_erf(),
            log(),
            neg()
        )[..],
        &unary!(
            powf(3.),
            recip(),
            relu(),
            round(),
            sigmoid(),
            sign(),
            silu(),
            sin(),
            sqr(),
            sqrt(),
            tanh(),
            dropout(0.5)
        ),
        &programs!(
            |i| &i.x + &i.x,
            i.x.sub(&i.x),
            &i.x * &i.x,
            i.x.div(&i.x),
            &i.x / 3.,
            i.x.pow(&i.x),
            i.points()?.cross(&i.points()?.sqr()?, 1),
            i.x.clamp(0.3, 0.6),
            i.x.to_dtype(F64),
            i.x.randn_like(0., 1.),
            i.x.broadcast_add(&i.x.mean(0)?),
            i.x.gt(0.5)?.where_cond(&i.x, &i.vector),
            &i.x + i.x.redistribute(&[Shard(1)])?,
            &i.x * i.vector.broadcast_as(i.x.shape())?,
            step(i)
        ),
        &programs!(
            |i| i.x.sum(0),
            i.x.max(0),
            i.x.argmax(0),
            i.x.cumsum(0),
            i.x.softmax(0),
            i.x.softmax(1),
            i.short.sum(0),
            i.short.max(0),
            i.short.argmin(0),
            i.short.cumsum(0),
            i.short.softmax(0),
            i.across.cumsum(1),
            i.x.layer_norm(&i.vector, &i.vector, 1e-5),
            LayerNorm::new(WIDTH, 1e-5, &i.weights())?.forward_add(&i.x, &i.x),
            i.x.matmul(&i.square()?),
            i.x.t()?.matmul(&i.x),
            i.x.linear(&i.square()?, Some(&i.vector))
        ),
        &programs!(
            |i| i.x.t(),
            i.x.flatten_all(),
            i.x.t()?.flatten_all(),
            i.x.reshape((2, ())),
            i.across.flatten_all(),
            i.across.reshape((4, ())),
            i.x.narrow(0, 5, 9),
            ShardTensor::cat(&[&i.x, &i.x], 0),
            ShardTensor::stack(&[&i.x, &i.x], 0),
            i.x.index_select(&i.ids, 0),
            i.x.index_add(&i.ids, &i.x, 0),
            i.x.gather(&i.each, 0),
            i.x.scatter_add(&i.each, &i.x, 0)
        ),
        &programs!(
            |i| i.x.flip(&[0]),
            i.x.repeat(2),
            i.x.unfold(0, 3, 2),
            i.x.slice_scatter0(&i.x.narrow(0, 9, i.x.dim(0)? / 2)?, 700),
            i.x.scatter(&i.each, &i.x, 0),
            i.x.masked_select(&i.x.gt(0.5)?),
            i.x.gt(0.5)?.nonzero(),
            Ok(i.across.sort_last_dim(true)?.0),
            Ok(i.x.topk(9, 0)?.0),
            i.x.quantile(0.5, 0),
            ShardTensor::einsum("ij,ik,kl->jl", &[&i.x, &i.x, &i.square()?]),
            {
                let weight = i.vector.reshape((4, 4, 2, 2))?;
                Ok(grad(&i.image.conv2d(&weight, 1, 1, 1, 1)?.tanh()?, &[&weight])?.remove(0))
            }
        ),
        &programs!(
            |i| i.image.conv2d(&i.vector.reshape((4, 4, 2, 2))?, 1, 1, 1, 1),
            i.image.avg_pool2d(2),
            i.image.max_pool2d(2),
            i.image.pad_with_same(2, 3, 3),
            i.x.roll(3000, 0),
            i.image.upsample_nearest2d(i.image.dim(2)?, 80),
            i.image.upsample_bilinear2d(i.image.dim(2)? + 9, WIDTH, false),
            i.image.group_norm(2, None, None, 1e-5),
            i.image.batch_norm(None, None, 1e-5),
            i.x.rfft(0),
            i.image.scaled_dot_product_attention(&i.image, &i.image, true, None),
            i.image.scaled_dot_product_attention_with(&i.image, &i.image, &i.masks()?)
        ),
        &programs!(
            |i| geometry::farthest_points(&i.x, 9, &Default::default()),
            geometry::voxel_points(&i.x.narrow(1, 0, 3)?, 0.01),
            i.surface()
                .and_then(|[x, faces]| Ok(geometry::signed_distance(&x, &x, &faces)?.distance)),
            i.surface()
                .and_then(|[x, faces]| Ok(geometry::surface_points(&x, &faces, x.dim(0)?)?.points))
        ),
        &programs!(
            |i| i.image.grid_sample(&i.places()?, Zeros, false),
            grad(&i.image.grid_sample(&i.places()?, Zeros, false)?, &[&i.x])?[0].sqr(),
            i.x.narrow(1, 0, 4)?.t()?.unsqueeze(0)?.grid_splat(
                &i.places()?,
                i.image.shape(),
                &[Shard(2)],
                Zeros,
                false
            ),
            i.points()?
                .knn_with(&i.x.narrow(1, 3, 3)?, 2, &SearchOptions::new().method(Method::Routed))?
                .interpolate(&i.x, 2.),
            i.image.neighborhood_attention(&i.image, &i.image, &[7], &[2])
        ),
        &programs!(
            |i| i.graph.gather_sources(&i.x),
            i.graph.gather_destinations(&i.x),
            i.graph.aggregate(&i.x, Aggregation::Max),
            i.graph.edge_softmax(&i.x),
            i.graph.sum_sources(&i.x, None),
            i.graph.with_halo(&i.x),
            GatConv::new(WIDTH, 8, 2, &i.weights())?.forward(&i.graph, &i.x),
            Ok(MeshGraphBlock::new(WIDTH, &i.weights().pp(0), &i.weights().pp(1))?
                .forward(&i.graph, &i.x, &i.x, &i.x)?[0]
                .clone()),
            Ok(i.points()?
                .knn_with(&i.points()?, 16, &SearchOptions::new().method(Method::Routed))?
                .distances),
            Ok(i.points()?
                .knn_with(&i.points()?, 16, &SearchOptions::new().method(Method::Ring))?
                .distances),
            Ok(i.points()?
                .radius_with(
                    &i.points()?,
                    0.2,
                    &SearchOptions::new().method(Method::Routed).max_neighbors(16)
                )?
                .distances)
        ),
    ]
    .concat()
}

/// In shares: the most heap of any rank forward and backward, and the most that any sent.
fn measure(ranks: usize) -> (Vec<[f64; 3]>, BTreeSet<&'static str>) {
    let all = on_each(ranks, |world| {
        let (inputs, mut ops) = (Inputs::new(world)?, BTreeSet::new());
        let mut run = |(_, program): (_, Program)| {
            let before = world.traffic();
            let (costs, profile) = trace::profile(|| {
                let (y, forward) = heap(|| program(&inputs));
                let y = y?;
                let (gradients, backward) = heap(|| y.track_op().then(|| y.backward()).transpose());
                gradients.map(|_| [forward, backward, (world.traffic() - before).bytes() as usize])
            });
            ops.extend(profile.rows().iter().map(|row| row.op));
            Ok(costs?.map(|bytes| bytes as f64 / (4 * ROWS * WIDTH) as f64))
        };
        Ok((all_programs().into_iter().map(&mut run).collect::<Result<Vec<_>>>()?, ops))
    });
    let most = |program: usize| {
        [0, 1, 2].map(|at| all.iter().map(|rank| rank.0[program][at]).fold(0., f64::max))
    };
    ((0..all[0].0.len()).map(most).collect(), all[0].1.clone())
}

#[test]
fn every_op_keeps_the_law() {
    let ((few, _), (many, ops)) = (measure(2), measure(8));
    let registered = built_in_ops().map(|op| op.name);
    let missed = Vec::from_iter(registered.filter(|op| !ops.contains(op)));
    assert!(missed.is_empty(), "no program runs {missed:?}");

    let mut breaches = Vec::new();
    for (((name, _), few), many) in all_programs().into_iter().zip(few).zip(many) {
        println!("{few:5.1?} {many:5.1?} {name}");
        // On 2 ranks half of what is traded stays, and on 8 an eighth. The whole is 6 shares larger.
        let grows = |at: usize, part: f64| many[at] > part * few[at] + 2.;
        let all_meet_all =
            ["product_attention", "Ring", "signed_distance"].iter().any(|op| name.contains(op));
        if grows(0, 1.25) || grows(1, 1.25) || (grows(2, 1.75) && !all_meet_all) {
            breaches.push(name);
        }
    }
    assert!(breaches.is_empty(), "{breaches:#?}");
}

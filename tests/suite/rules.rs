//! Users' ops that are a shared rule, a kernel and a gradient.

use std::fmt;

use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::candle::{D, DType, Tensor};
use shardtensor::dispatch::{Backward, Handler, Op, call};
use shardtensor::rules::{Labelled, Linearity, Pick, Picks, Stencil, pointwise};
use shardtensor::testing::{Checker, sample};
use shardtensor::{Boundary, Mesh, ReduceOp, Result, ShardTensor, register};

use crate::common::{
    assert_close, assert_fails, bytes_moved, counting, launcher, on_threads, values,
};
use crate::laplacian::laplacian;

/// An op from its handler and the gradient of one input.
#[derive(Clone, Copy)]
struct Custom(
    fn(&[&ShardTensor]) -> Result<ShardTensor>,
    fn(&Backward, usize) -> Result<ShardTensor>,
);

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Custom")
    }
}

const OP: &str = "test_custom";

impl Op for Custom {
    const NAME: &str = OP;

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|input| self.1(backward, input))
    }
}

register!(Handler::<Custom>::new("rule", |op, inputs| Ok(op.0(inputs)?.into())));

impl Custom {
    fn check(self, inputs: &[Tensor]) -> Vec<f64> {
        values(&Checker::new().check(inputs, |x| call(self, &Vec::from_iter(x))).unwrap().value)
    }

    fn without_gradient(
        run: fn(&[&ShardTensor]) -> Result<ShardTensor>,
        inputs: &[Tensor],
    ) -> Vec<f64> {
        let (op, checker) = (Self(run, |_, _| unreachable!()), Checker::new().without_gradients());
        values(&checker.check(inputs, |x| call(op, &Vec::from_iter(x))).unwrap().value)
    }
}

#[test]
fn a_pointwise_op_broadcasts() -> Result<()> {
    let hypot = Custom(
        |x| {
            pointwise(OP, [x[0], x[1]], x[0].dtype(), Linearity::None, |[a, b]| {
                assert!(a.elem_count() > 0);
                Ok((a.sqr()? + b.sqr()?)?.sqrt()?)
            })
        },
        |backward, input| {
            let (g, x, y) = (&backward.grad()?, backward.input(input)?, backward.output(0)?);
            pointwise(OP, [g, x, y], g.dtype(), Linearity::First, |[g, x, y]| Ok(((g * x)? / y)?))?
                .sum_to(x.dims())
        },
    );
    let [a, b] = [sample(&[3, 1, 4], 1), sample(&[2, 4], 2)];
    let expected = a.sqr()?.broadcast_add(&b.sqr()?)?.sqrt()?;
    assert_close(&hypot.check(&[a, b]), &values(&expected), 1e-14);
    Ok(())
}

#[test]
fn a_labelled_op_reduces_mixes_and_makes_dims() -> Result<()> {
    let distances = Custom(
        |x| {
            let rule = Labelled::new(OP, "...ik, ...jk -> ...ij").reduction(ReduceOp::Sum);
            rule.run([x[0], x[1]], |[a, b]| {
                assert!(a.elem_count() > 0 && a.dims()[..2] == b.dims()[..2]);
                Ok(a.unsqueeze(3)?.broadcast_sub(&b.unsqueeze(2)?)?.sqr()?.sum(D::Minus1)?)
            })
        },
        |backward, input| {
            let (a, b) = (backward.input(0)?, backward.input(1)?);
            let pulls = a
                .unsqueeze(3)?
                .broadcast_sub(&b.unsqueeze(1)?)?
                .broadcast_mul(&backward.grad()?.unsqueeze(4)?)?;
            (pulls.sum(3 - input)? * [2., -2.][input])?.sum_to(backward.spec(input)?.dims())
        },
    );
    let [a, b] = [sample(&[2, 1, 3, 4], 1), sample(&[2, 2, 4], 2)];
    let expected = a.unsqueeze(3)?.broadcast_sub(&b.unsqueeze(1)?)?.sqr()?.sum(4)?;
    assert_close(&distances.check(&[a, b.clone()]), &values(&expected), 1e-14);

    // Each of these kernels would be wrong on a piece of some dim.
    let x = [counting(0, &[3, 3])];
    let centered = |x: &[&ShardTensor]| {
        Labelled::new(OP, "ij->ij")
            .whole("j")
            .run([x[0]], |[x]| Ok(x.broadcast_sub(&x.mean_keepdim(1)?)?))
    };
    assert_eq!(Custom::without_gradient(centered, &x), [-1., 0., 1.].repeat(3));
    let ends = |x: &[&ShardTensor]| {
        let rule = Labelled::new(OP, "ij->kj").with_len('k', 2).dtype(DType::F32);
        rule.run([x[0]], |[x]| Ok(Tensor::stack(&[x.min(0)?, x.max(0)?], 0)?.to_dtype(DType::F32)?))
    };
    assert_eq!(Custom::without_gradient(ends, &x), [0., 1., 2., 6., 7., 8.]);
    let diagonal = |x: &[&ShardTensor]| {
        Labelled::new(OP, "ii->i")
            .run([x[0]], |[x]| Ok((x * Tensor::eye(3, x.dtype(), x.device())?)?.sum(1)?))
    };
    assert_eq!(Custom::without_gradient(diagonal, &x), [0., 4., 8.]);
    let least = |x: &[&ShardTensor]| {
        Labelled::new(OP, "ij->j").reduction(ReduceOp::Min).run([x[0]], |[x]| Ok(x.min(0)?))
    };
    assert_eq!(Custom::without_gradient(least, &[counting(5, &[2, 3])]), [5., 6., 7.]);
    Ok(())
}

#[test]
fn a_split_leaves_a_whole_dim_for_another_and_a_reduced_one_stays() {
    on_threads(4, |world| {
        let x = ShardTensor::from_full(&counting(0, &[40, 8]), &world.mesh(), &[Shard(1)])?;
        let same = Labelled::new(OP, "ij->ij").whole("j").run([&x], |[x]| Ok(x.clone()))?;
        assert_eq!(same.placements(), [Shard(0)]);
        let rule = Labelled::new(OP, "ij->i").reduction(ReduceOp::Sum);
        let sums = || rule.run([&x], |[x]| Ok(x.sum(1)?));
        assert_eq!(
            (sums()?.placements(), bytes_moved(world, sums)?),
            (vec![Partial(ReduceOp::Sum)], 0)
        );
        Ok(())
    });
}

/// `a[2r - 1] * b[2r + 1]` along dim 0.
fn strided(boundary: Boundary) -> Stencil {
    Stencil::new(OP).windows(0, 3, 2, [1, 2], boundary)
}

/// The rows of a wide tensor at one place of each window.
fn taps(wide: &Tensor, tap: u32) -> Result<Tensor> {
    Ok(Tensor::arange_step(tap, tap + wide.dim(0)? as u32 - 2, 2, wide.device())?)
}

#[test]
fn a_stencil_may_have_a_stride_and_several_inputs() {
    let product = Custom(
        |x| {
            strided(Boundary::Periodic).forward([x[0], x[1]], |[a, b]| {
                Ok((a.index_select(&taps(a, 0)?, 0)? * b.index_select(&taps(b, 2)?, 0)?)?)
            })
        },
        |backward, input| {
            let (other, grad) = (backward.input(1 - input)?, backward.grad()?);
            strided(Boundary::Periodic).backward(
                backward.spec(input)?,
                &grad,
                [other],
                |g, [other]| {
                    let [mine, theirs] =
                        [input, 1 - input].map(|side| taps(other, 2 * side as u32));
                    Ok(other.zeros_like()?.index_add(
                        &mine?,
                        &(g * other.index_select(&theirs?, 0)?)?,
                        0,
                    )?)
                },
            )
        },
    );
    let inputs = [sample(&[6, 2], 1), sample(&[6, 2], 2)];
    let [a, b] = inputs.each_ref().map(values);
    let expected = (0..8)
        .map(|at| a[(at / 2 * 2 + 5) % 6 * 2 + at % 2] * b[(at / 2 * 2 + 1) % 6 * 2 + at % 2]);
    assert_eq!(product.check(&inputs), Vec::from_iter(expected));
}

#[test]
fn the_example_laplacian_is_the_convolution_and_moves_only_its_halo() {
    on_threads(4, |world| {
        let mesh = Mesh::new(world, &[("rows", 2), ("columns", 2)])?;
        let whole = sample(&[2, 1, 20, 10], 1).to_dtype(DType::F32)?;
        let x = ShardTensor::from_full(&whole, &mesh, &[Shard(2), Shard(3)])?;
        let weights =
            Tensor::new(&[[[[0f32, 1., 0.], [1., -4., 1.], [0., 1., 0.]]]], whole.device())?;
        let y = laplacian(&x, Boundary::Zeros)?;
        assert_close(
            &values(&y.full_tensor()?),
            &values(&whole.conv2d(&weights, 1, 1, 1, 1)?),
            1e-6,
        );
        assert_eq!(y.sharding(), x.sharding());
        // Each of 4 ranks gets a row of 5, and a column of 10 with its two ends, of 2 planes.
        assert_eq!(bytes_moved(world, || laplacian(&x, Boundary::Zeros))?, 4 * (5 + 12) * 2 * 4);
        Ok(())
    });
}

#[test]
fn a_routed_op_picks_and_adds() -> Result<()> {
    fn picks(table: &ShardTensor, ids: &ShardTensor) -> Result<Picks> {
        Picks::new(OP, Pick::Row, table.spec(), 0, ids, None)
    }

    let squared_rows = Custom(
        |x| picks(x[0], x[1])?.take(x[0])?.sqr(),
        |backward, _| {
            let (table, picks) =
                (backward.input(0)?, picks(backward.input(0)?, backward.input(1)?)?);
            picks.add(&((backward.grad()? * picks.take(table)?)? * 2.)?)
        },
    );
    let table = sample(&[5, 2], 1);
    let ids = Tensor::new(&[4i64, 0, 4, 2], table.device())?;
    let expected = table.index_select(&ids, 0)?.sqr()?;
    assert_eq!(squared_rows.check(&[table, ids]), values(&expected));
    Ok(())
}

#[test]
fn bad_calls_of_a_rule_are_refused_on_every_rank() {
    on_threads(2, |world| {
        let new =
            |dims: &[usize]| ShardTensor::from_full(&counting(0, dims), &world.mesh(), &[Shard(0)]);
        let (x, short, same) = (new(&[4, 3])?, new(&[2, 3])?, |[x]: [&Tensor; 1]| Ok(x.clone()));
        for (equation, why) in [
            ("ij", "no `->`"),
            ("ij,ij->i", "a term for each input"),
            ("i->i", "another number of dims"),
            ("ijk...->i", "another number of dims"),
            ("i1->i", "only letters"),
            ("......->i", "at most one"),
            ("ii->i", "i has two lengths"),
            ("ij->k", "no input has k"),
        ] {
            assert_fails(Labelled::new(OP, equation).run([&x], same), &[equation, "[[4, 3]]", why]);
        }
        assert_fails(Labelled::new(OP, "ij->ij").whole("k").run([&x], same), &["lacks a letter"]);
        assert_fails(
            Labelled::new(OP, "...,...->...").run([&x, &short], |[x, _]| same([x])),
            &["do not broadcast"],
        );

        let along = |dim, width| Stencil::new(OP).along(dim, width, 0, Boundary::Reflect);
        let windows = |size, stride, padding| {
            Stencil::new(OP).windows(0, size, stride, padding, Boundary::Zeros)
        };
        for (stencil, why) in [
            (along(2, 1), "no dim 2"),
            (along(0, 4), "3 rows at most"),
            (along(0, usize::MAX), "3 rows at most"),
            (along(0, 1).along(0, 1, 1, Boundary::Zeros), "twice"),
            (windows(0, 1, [0, 0]), "cannot have 0 rows"),
            (windows(1, 0, [0, 0]), "a stride of 0"),
            (windows(6, 1, [0, 0]), "does not fit"),
            (windows(1, 1, [i64::MIN, i64::MIN]), "does not fit"),
        ] {
            assert_fails(stencil.forward([&x], same), &[why]);
        }
        assert_fails(
            along(0, 1).forward([&x, &short], |[x, _]| same([x])),
            &["expected shape [4, 3]"],
        );

        let ids = ShardTensor::zeros(3, DType::I64, &world.mesh(), &[Replicate])?;
        let picks = |dim, ids, values| Picks::new(OP, Pick::Row, x.spec(), dim, ids, values);
        assert_fails(picks(2, &ids, None).map(drop), &["no dim 2"]);
        assert_fails(picks(0, &x, None).map(drop), &["must be integers"]);
        assert_fails(picks(0, &ids, Some(short.spec())).map(drop), &["must have shape [3, 3]"]);
        assert_fails(picks(0, &ids, None)?.take(&short), &["expected f64 [4, 3]"]);
        assert_fails(picks(0, &ids, None)?.add(&short), &["expected f64 [3, 3]"]);

        let (taped, lost) = (x.requires_grad(), ["a rule has no gradient"]);
        assert_fails(pointwise(OP, [&taped], DType::F64, Linearity::None, same), &lost);
        assert_fails(Labelled::new(OP, "ij->ij").run([&taped], same), &lost);
        assert_fails(along(0, 0).forward([&taped], same), &lost);
        assert_fails(picks(0, &ids, None)?.take(&taped), &lost);

        let reversed = Mesh::from_ranks(world, &[1, 0], &[("world", 2)])?;
        let other = ShardTensor::from_full(&counting(0, &[4, 3]), &reversed, &[Shard(0)])?;
        assert_fails(
            pointwise(OP, [&x, &other], DType::F64, Linearity::None, |[x, _]| same([x])),
            &["different meshes"],
        );
        assert_fails(x.sum_to(&[2, 3]), &["does not broadcast"]);
        assert_fails(x.cross(&x, 0), &["vectors of 3"]);
        Ok(())
    });
}

#[test]
fn a_kernel_whose_result_does_not_fit_fails_the_job() {
    let run = |backward: bool| {
        launcher(2).run(|world| {
            let x = ShardTensor::from_full(&counting(0, &[4]), &world.mesh(), &[Shard(0)])?;
            let stencil = Stencil::new(OP).along(0, 1, 1, Boundary::Zeros);
            match backward {
                false => stencil.forward([&x], |[wide]| Ok(wide.clone())),
                true => stencil.backward(x.spec(), &x, [], |g, []| Ok(g.clone())),
            }
        })
    };
    assert_fails(
        run(false),
        &["test_custom: the kernel gave f64 [4], but on this rank must give f64 [2]"],
    );
    assert_fails(run(true), &["the kernel gave f64 [2]", "must give f64 [4]"]);
}

#[test]
fn the_terms_of_a_narrow_sum_are_not_rounded() {
    on_threads(2, |world| {
        let whole =
            Tensor::new(&[6e4f32, 6e4, -6e4, -6e4], world.device())?.to_dtype(DType::F16)?;
        let x = ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])?;
        let sum =
            Labelled::new(OP, "i->").reduction(ReduceOp::Sum).run([&x], |[x]| Ok(x.sum(0)?))?;
        assert_eq!(values(&sum.full_tensor()?), [0.]);
        Ok(())
    });
}

#[test]
fn a_kernels_refusal_fails_the_ranks_that_skipped_it() {
    let failed = launcher(2).run(|world| {
        let x = ShardTensor::from_full(&counting(0, &[1]), &world.mesh(), &[Shard(0)])?;
        let refuse = |_: [&Tensor; 1]| Err(shardtensor::Error::invalid(OP, "not today"));
        let _ignored = pointwise(OP, [&x], DType::F64, Linearity::None, refuse);
        Ok(())
    });
    assert_fails(failed, &["test_custom: not today"]);
}

#[test]
fn strict_mode_refuses_to_gather_a_large_whole_dim() {
    let run = |len| {
        launcher(2).strict(true).run(|world| {
            let x = ShardTensor::from_full(&counting(0, &[1, len]), &world.mesh(), &[Shard(1)])?;
            Labelled::new(OP, "ij->ij").whole("j").run([&x], |[x]| Ok(x.clone()))
        })
    };
    run(3).unwrap();
    assert_fails(run(10_000), &["needs a sharded dim", "strict mode"]);
}

//! What users' handlers can do: take any name, hand calls on, replace gradients and read terms.

use shardtensor::Placement::{Partial, Shard};
use shardtensor::candle::{DType, Shape, Tensor};
use shardtensor::dispatch::{self, Backward, Handler, Op, Outputs, call, call_next};
use shardtensor::{ReduceOp, Result, Route, ShardTensor, Spec, World, ops, register, trace};

use crate::common::{assert_fails, launcher, on_ranks, on_threads, values};

fn counting(world: &World) -> Result<ShardTensor> {
    ShardTensor::arange(-2f64, 3., &world.mesh(), &[Shard(0)])
}

fn whole(x: Result<ShardTensor>) -> Vec<f64> {
    values(&x.unwrap().full_tensor().unwrap())
}

macro_rules! namesake {
    ($module:ident, $add:literal) => {
        mod $module {
            use super::*;

            #[derive(Debug)]
            pub struct Relu;

            impl Op for Relu {
                const NAME: &str = "relu";
            }

            register!(Handler::<Relu>::new("test_namesake", |_, x| {
                Ok(ShardTensor::from_share((x[0].to_local()? + $add)?, x[0].spec().clone())?.into())
            }));
        }
    };
}
namesake!(first, 1.);
namesake!(second, 2.);

#[test]
fn ops_of_one_name_stay_apart() {
    on_ranks(&[2], |world| {
        let x = counting(world)?;
        assert_eq!(whole(x.relu()), [0., 0., 0., 1., 2.]);
        assert_eq!(whole(call(first::Relu, &[&x])), [-1., 0., 1., 2., 3.]);
        assert_eq!(whole(call(second::Relu, &[&x])), [0., 1., 2., 3., 4.]);
        Ok(())
    });
    let listed = dispatch::ops().unwrap().into_iter().filter(|op| op.name == "relu");
    let modules = Vec::from_iter(listed.map(|op| op.type_name.rsplit("::").nth(1).unwrap()));
    assert_eq!(modules, ["first", "second", "unary"]);

    let mixed = launcher(2).run(|world| {
        let x = counting(world)?;
        if world.rank() == 0 { call(first::Relu, &[&x]) } else { call(second::Relu, &[&x]) }?
            .full_tensor()
    });
    assert_fails(mixed, &["different tensors"]);
}

/// Each handler appends its digit to what the next gives.
#[derive(Debug)]
struct Digits {
    odd: bool,
}

impl Op for Digits {
    const NAME: &str = "test_digits";
}

fn append<const DIGIT: u8>(op: &Digits, inputs: &[&ShardTensor]) -> Result<Outputs> {
    // A call of another op in between must not lose the place.
    let next = call_next(op, &[&inputs[0].abs()?])?;
    Ok(next.tensors()[0].affine(10., DIGIT.into())?.into())
}

register!(
    Handler::new("four", append::<4>).priority(4),
    Handler::new("three", append::<3>).priority(3).when(|op, _| op.odd),
    Handler::new("two", append::<2>).priority(2),
    Handler::<Digits>::new("last", |_, x| Ok(x[0].clone().into())).when(|_, x| x[0].dims() == [5]),
);

#[test]
fn a_call_passes_down_the_handlers_that_accept_it() {
    on_ranks(&[2], |world| {
        let x = counting(world)?;
        assert_eq!(whole(call(Digits { odd: true }, &[&x])), [2234., 1234., 234., 1234., 2234.]);
        assert_eq!(whole(call(Digits { odd: false }, &[&x])), [224., 124., 24., 124., 224.]);
        assert_fails(
            call(Digits { odd: true }, &[&x.narrow(0, 0, 2)?]),
            &["no handler below priority 2"],
        );
        assert_fails(call_next(&Digits { odd: true }, &[&x]).map(drop), &["only a handler"]);
        Ok(())
    });
}

/// Settings that no other test uses.
const SHIFT: i32 = 7001;
const ALPHA: f64 = 7.001;

/// It reads the input, which a roll does not keep.
fn times_input(op: &ops::Roll, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
    let built_in = op.gradient(backward)?.remove(0).unwrap();
    backward.each(|_| &built_in * backward.input(0)?)
}

register!(
    Handler::<ops::Roll>::new("test_outer", call_next).when(|op, _| op.shift == SHIFT).priority(2),
    Handler::new("test_gradient", call_next)
        .gradient(times_input)
        .when(|op, _| op.shift == SHIFT)
        .priority(1),
    Handler::<ops::UnaryBackward>::new("test_slope", |_, x| Ok((x[0] * x[1])?.into()))
        .when(|op, _| (op.of, op.attribute()) == ("elu", Some(ALPHA)))
        .priority(1),
);

#[test]
fn backward_is_overridden_by_a_handlers_gradient_or_by_its_own_op() {
    on_ranks(&[1, 3], |world| {
        let x = counting(world)?.requires_grad();
        let gradient = |y: ShardTensor| Ok((y * 2.)?.backward()?.get(&x).unwrap().clone());
        assert_eq!(whole(x.roll(SHIFT, 0)), [2., -2., -1., 0., 1.]);
        assert_eq!(whole(gradient(x.roll(1, 0)?)), [2.; 5]);
        assert_eq!(whole(gradient(x.roll(SHIFT, 0)?)), [-4., -2., 0., 2., 4.]);
        assert_eq!(whole(gradient(x.elu(ALPHA)?)), [-4., -2., 0., 2., 4.]);
        Ok(())
    });
}

#[derive(Debug)]
struct Wrong(fn(&ShardTensor) -> Result<Vec<ShardTensor>>);

impl Op for Wrong {
    const NAME: &str = "test_wrong";

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(inputs[0].shape().clone(), inputs[0].dtype())])
    }
}

register!(
    Handler::<Wrong>::new("careless", |op, x| Ok(op.0(x[0])?.into())),
    Handler::<ops::Elu>::new("test_scalar", |_, x| Ok(x[0].sum_all()?.into()))
        .when(|op, _| op.alpha == -ALPHA)
        .priority(1),
);

#[test]
fn a_handler_is_held_to_the_outputs_that_its_op_declares() {
    let run = |op: fn(&ShardTensor) -> _| {
        launcher(2).run(|world| dispatch::call_many(Wrong(op), &[&counting(world)?]))
    };
    run(|x| Ok(vec![x.neg()?])).unwrap();
    let declared = "but the op declares (f64 [5])";
    assert_fails(run(|x| Ok(vec![x.unsqueeze(0)?])), &["careless returned (f64 [1, 5])", declared]);
    assert_fails(run(|x| Ok(vec![x.to_dtype(DType::F32)?])), &["returned (f32 [5])", declared]);
    assert_fails(run(|x| Ok(vec![x.clone(); 2])), &["returned (f64 [5], f64 [5])", declared]);
    assert_fails(
        launcher(2).run(|world| counting(world)?.elu(-ALPHA)),
        &["elu: the handler test_scalar", declared],
    );
}

#[test]
fn the_terms_of_a_partial_tensor_go_out_and_come_back() {
    on_threads(3, |world| {
        let mine = Tensor::new(&[world.rank() as f32], world.device())?.to_dtype(DType::BF16)?;
        let x = ShardTensor::from_local(mine, &world.mesh(), &[Partial(ReduceOp::Sum)])?;
        assert_fails(x.to_local(), &["to_term"]);
        let term = x.to_term();
        assert_eq!((term.dtype(), values(&term)), (DType::F32, vec![world.rank() as f64]));
        assert_eq!(whole(ShardTensor::from_share((term * 2.)?, x.spec().clone())), [6.]);
        Ok(())
    });
}

#[test]
fn a_started_route_has_sent_its_rows_and_lets_other_calls_pass() {
    on_threads(3, |world| {
        let x = counting(world)?;
        let route = Route::to_rows_of(x.spec(), 0, &[4, world.rank(), 0, 2])?;
        let (y, before) = (x.neg()?, world.traffic());
        let (first, second) = (route.start(&x, 0)?, route.start(&y, 0)?);
        assert!((world.traffic() - before).bytes() > 0);
        assert_eq!(whole(x.sqr()?.sum_all()), [10.]);
        let (rows, profile) = trace::profile(|| Result::<_>::Ok([second.wait()?, first.wait()?]));
        assert!(profile.rows().iter().all(|row| row.bytes == 0));
        let mine = world.rank() as f64 - 2.;
        assert_eq!(rows?.map(|rows| values(&rows)), [[-2., -mine, 2., 0.], [2., mine, -2., 0.]]);
        assert_fails(route.start(&x.narrow(0, 0, 2)?, 0).map(drop), &["does not fit"]);
        Ok(())
    });
}

#[test]
fn the_manual_quotes_the_example_crate_as_it_is() {
    let source = concat!(
        include_str!("../../examples/laplacian/src/lib.rs"),
        include_str!("../../examples/laplacian/src/laplacian.cu")
    );
    let blocks = include_str!("../../docs/handlers.md").split("```");
    let quotes = Vec::from_iter(
        blocks.filter_map(|block| block.strip_prefix("rust,ignore").or(block.strip_prefix("cpp"))),
    );
    assert!(!quotes.is_empty());
    assert_eq!(quotes.into_iter().find(|quote| !source.contains(quote.trim())), None);
}

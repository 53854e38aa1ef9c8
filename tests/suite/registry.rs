//! Ops and handlers registered from outside the crate.

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::Tensor;
use shardtensor::dispatch::{self, Handler, Op, Outputs};
use shardtensor::{Error, Mesh, Placement, Result, ShardTensor, World, register};

use crate::common::{assert_fails, assert_same, counting, launcher, on_ranks, on_threads};

fn tensor(world: &World, placement: Placement) -> Result<ShardTensor> {
    ShardTensor::from_full(&counting(0, &[4, 2]), &world.mesh(), &[placement])
}

/// Its attribute says which handlers accept it.
#[derive(Debug)]
struct Pick(&'static str);

impl Op for Pick {
    const NAME: &str = "test_pick";
}

fn first_input<O>(_: &O, inputs: &[&ShardTensor]) -> Result<Outputs> {
    Ok(inputs[0].clone().into())
}

fn fail_on_rank_1(op: &Pick, inputs: &[&ShardTensor]) -> Result<Outputs> {
    match inputs[0].mesh().world().rank() {
        1 => Err(Error::other("bad row")),
        _ => first_input(op, inputs),
    }
}

register!(
    Handler::<Pick>::new("a", first_input).when(|op, _| op.0.contains('a')),
    Handler::<Pick>::new("b", first_input).when(|op, _| op.0.contains('b')),
    Handler::<Pick>::new("c", first_input)
        .when(|op, specs| op.0.contains('c') && specs[0].sharding().is_replicated())
        .priority(5),
    Handler::new("f", fail_on_rank_1).when(|op, _| op.0 == "f"),
);

#[test]
fn the_highest_priority_that_accepts_runs_and_a_tie_is_an_error() {
    on_ranks(&[2], |world| {
        let (whole, rows) = (tensor(world, Replicate)?, tensor(world, Shard(0))?);
        assert_eq!(dispatch::handler_for(&Pick("abc"), &[&whole])?, "c");
        assert_eq!(dispatch::handler_for(&Pick("bc"), &[&rows])?, "b");
        assert_fails(
            dispatch::call(Pick("ab"), &[&rows]),
            &["handlers a and b both accept", "priority 0"],
        );
        assert_fails(
            dispatch::call(Pick("c"), &[&rows]),
            &["no handler accepts", "Shard(0) shares [2, 2]", "c, a, b, f"],
        );
        Ok(())
    });
}

#[test]
fn a_handlers_error_on_one_rank_poisons_the_world() {
    let result = launcher(3).run(|world| {
        let _ignored = dispatch::call(Pick("f"), &[&tensor(world, Shard(0))?]);
        Ok(())
    });
    assert_fails(result, &["rank 1: test_pick: bad row"]);
}

#[test]
fn attributes_that_differ_between_ranks_are_caught() {
    let result = launcher(2).run(|world| {
        dispatch::call(Pick(["a", "b"][world.rank()]), &[&tensor(world, Shard(0))?])?.full_tensor()
    });
    assert_fails(result, &["different tensors"]);
}

#[test]
fn inputs_of_other_meshes_and_worlds_are_refused() {
    let old = launcher(2).run(|world| tensor(world, Replicate)).unwrap();
    on_threads(2, |world| {
        let backwards = Mesh::from_ranks(world, &[1, 0], &[("x", 2)])?;
        let (x, y) = (
            tensor(world, Replicate)?,
            ShardTensor::from_full(&counting(0, &[1]), &backwards, &[Replicate])?,
        );
        assert_fails(dispatch::call(Pick("a"), &[&x, &y]), &["different meshes"]);
        assert_fails(dispatch::call(Pick("a"), &[&x, &old[world.rank()]]), &["different worlds"]);
        Ok(())
    });
}

#[test]
fn a_type_does_not_get_the_handlers_of_its_namesake() {
    #[derive(Debug)]
    struct Impostor;

    impl Op for Impostor {
        const NAME: &str = "test_pick";
    }

    on_ranks(&[1], |world| {
        assert_fails(
            dispatch::call(Impostor, &[&tensor(world, Replicate)?]),
            &["Impostor", "Pick", "same name"],
        );
        Ok(())
    });
}

#[test]
fn the_registry_lists_its_ops() {
    let ops = dispatch::ops().unwrap();
    assert!(ops.is_sorted_by_key(|op| op.name));
    let pick = ops.iter().find(|op| op.name == "test_pick").unwrap();
    assert_eq!(
        pick.handlers.iter().map(|one| (one.name, one.priority)).collect::<Vec<_>>(),
        [("c", 5), ("a", 0), ("b", 0), ("f", 0)]
    );
}

#[derive(Debug)]
struct Flip;

impl Op for Flip {
    const NAME: &str = "test_flip";
}

fn flip(_: &Flip, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    Ok(vec![inputs[0].flip(&[0])?])
}

register!(Handler::whole(flip));

#[test]
fn an_op_without_a_sharded_handler_gathers_unless_strict() {
    let flipped = |world: &World, placement| {
        dispatch::call(Flip, &[&tensor(world, placement)?])?.full_tensor()
    };
    for got in launcher(2).run(|world| flipped(world, Shard(0))).unwrap() {
        assert_same(&got, &counting(0, &[4, 2]).flip(&[0]).unwrap());
    }
    assert_fails(
        launcher(2).strict(true).run(|world| flipped(world, Shard(0))),
        &["test_flip", "64 bytes", "strict"],
    );
    launcher(2).strict(true).run(|world| flipped(world, Replicate)).unwrap();
}

#[test]
fn a_gather_is_announced_once_for_the_job() {
    use crate::common::job::{Job, be_the_job, commands};
    be_the_job(|world, _| {
        (0..3).try_for_each(|_| dispatch::call(Flip, &[&tensor(world, Shard(0))?]).map(drop))
    });
    for ending in commands().into_iter().map(|command| Job::start(command).end()) {
        let warnings: Vec<_> =
            ending.stderr.lines().filter(|line| line.contains("warning: test_flip")).collect();
        assert!(matches!(warnings[..], [one] if one.contains("64 bytes")), "{}", ending.log);
    }
}

//! Which samples come when, and what becomes of bad ones.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Tensor};
use shardtensor::data::{Batch, Dataset, Loader};
use shardtensor::nn::{Init, Param, Weights};
use shardtensor::{Error, Mesh, Result, ShardTensor, checkpoint};

use super::{all, cloud, clouds};
use crate::common::{assert_close, assert_fails, launcher, on_ranks, on_threads, values};

fn one(mesh: &Mesh) -> Result<Param> {
    Weights::seeded(0, mesh).to_dtype(DType::F64).get((), "one", Init::Const(1.))
}

/// A batch whose loss is the mean of a number for each sample.
fn next<S>(
    loader: &mut Loader<S>,
    one: &Param,
    mut number: impl FnMut(S) -> Result<f64>,
) -> Result<Batch> {
    loader.backward(std::slice::from_ref(one), |sample| one.tensor() * number(sample)?)
}

#[test]
fn an_epoch_has_each_sample_once_in_an_order_of_its_seed() {
    on_ranks(&[1, 3], |world| {
        let (mesh, mut orders) = (world.replicas(world.size())?, BTreeSet::new());
        for seed in [0, 1] {
            let (one, mut loader) = (one(&mesh)?, Loader::new(clouds(10, &mesh), 4)?.seed(seed));
            for epoch in 0..3 {
                let mut order = Vec::new();
                for len in [4, 4, 2] {
                    let batch = next(&mut loader, &one, |(index, _)| Ok(f64::from(1 << index)))?;
                    // The bits of the sum show which samples the replicas really took.
                    let bits: usize = batch.indices.iter().map(|index| 1 << index).sum();
                    assert_eq!((batch.loss * len as f64, batch.epoch), (bits as f64, epoch));
                    assert_eq!(all(batch.gradients.get(&one).unwrap()), [batch.loss]);
                    order.extend(batch.indices);
                }
                assert_eq!(BTreeSet::from_iter(order.clone()), BTreeSet::from_iter(0..10));
                orders.insert(order);
            }
        }
        assert_eq!(orders.len(), 6);
        Ok(())
    });
}

#[test]
fn random_numbers_differ_by_step_and_place_and_leave_the_others_alone() {
    on_threads(1, |world| {
        let (mesh, mut draws) = (world.mesh(), BTreeSet::new());
        let draw = || ShardTensor::rand(0f64, 1., (), &mesh, mesh.replicated())?.to_scalar::<f64>();
        let (one, mut loader) = (one(&mesh)?, Loader::new(clouds(1, &mesh).subset([0; 3])?, 3)?);
        let first = draw()?;
        mesh.set_seed(0);
        for _ in 0..2 {
            next(&mut loader, &one, |_| {
                draw().inspect(|number| _ = draws.insert(number.to_bits()))
            })?;
        }
        assert_eq!((draws.len(), draw()?), (6, first));
        Ok(())
    });
}

#[test]
fn the_next_sample_is_read_while_this_one_trains() {
    on_threads(4, |world| {
        let (mesh, (sender, reads)) = (world.replicas(2)?, channel());
        let read = move |index, part: shardtensor::data::Part| {
            let rows = part.rows(cloud(index).dim(0)?);
            _ = sender.send(index);
            Ok((index, cloud(index).narrow(0, rows.start, rows.len())?))
        };
        let make = |(index, mine), mesh: &Mesh| {
            Ok((index, ShardTensor::from_local(mine, mesh, &[Shard(0)])?))
        };
        // In the last batch of an epoch the second replica has none.
        let (one, mut loader) =
            (one(&mesh)?, Loader::new(Dataset::from_reader(5, &mesh, read, make), 4)?);
        let (mut promised, wait) = (None, || reads.recv_timeout(Duration::from_secs(60)).unwrap());
        for _ in 0..5 {
            next(&mut loader, &one, |(index, x)| {
                assert_eq!(
                    (index, all(&x)),
                    (promised.unwrap_or_else(wait), values(&cloud(index)))
                );
                promised = Some(wait());
                Ok(0.)
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_plan_is_made_once_for_each_sample() {
    on_threads(2, |world| {
        let (mesh, made) = (world.mesh(), AtomicUsize::new(0));
        let planned = clouds(3, &mesh).with_plans(|(_, x)| {
            made.fetch_add(1, Ordering::Relaxed);
            shardtensor::partition::bisect(x)
        });
        let (one, mut loader) = (one(&mesh)?, Loader::new(planned, 2)?);
        for _ in 0..6 {
            next(&mut loader, &one, |((_, x), split)| {
                x.redistribute(split)?.sum_all()?.to_scalar()
            })?;
        }
        assert_eq!(made.load(Ordering::Relaxed), 3);
        Ok(())
    });
}

#[test]
fn statistics_and_means_are_those_of_all_rows_and_samples() -> Result<()> {
    let rows = Tensor::cat(&Vec::from_iter((0..7).map(cloud)), 0)?;
    let deviation = rows.broadcast_sub(&rows.mean(0)?)?.sqr()?.mean(0)?.sqrt()?;
    on_ranks(&[1, 6], |world| {
        let samples = clouds(7, &world.replicas(world.size().min(3))?);
        let fields = |(index, x): (usize, ShardTensor)| {
            let constant = (x.i((..index % 3, 0))?.ones_like()? * 0.1)?;
            Ok([(&x + 1e7)?, x, constant])
        };
        let [far, near, constant] = samples.statistics(fields)?;
        assert_close(&all(&near.mean), &values(&rows.mean(0)?), 1e-13);
        assert_close(&all(&near.deviation), &values(&deviation), 1e-13);
        assert_close(&all(&far.deviation), &values(&deviation), 1e-8);
        assert_eq!((all(&constant.mean), all(&constant.deviation)), (vec![0.1], vec![0.]));
        let [_, x, tenths] = fields(samples.get(2)?)?;
        assert_close(&all(&near.restore(&near.standardize(&x)?)?), &all(&x), 1e-6);
        assert_eq!(all(&constant.standardize(&tenths)?), [0.; 2]);
        let held_out = samples.subset(2..6)?.subset([3, 0])?;
        assert_eq!(held_out.mean(|(index, x)| x.mean_all()?.affine(0., index as f64))?, 3.5);

        assert_fails(
            samples.statistics(|(index, x)| Ok([x.narrow(1, 0, 4 - index / 5)?])),
            &["sample 5", "[3]"],
        );
        assert_fails(
            samples.statistics(|(index, x)| Ok([(x / (index as f64 - 4.))?])),
            &["sample 4", "not finite"],
        );
        assert_fails(samples.mean(|(_, x)| Ok(x)), &["sample 0", "one number"]);
        assert_fails(samples.subset(0..0)?.mean(|(_, x)| x.sum_all()), &["no samples"]);
        assert_fails(samples.subset([7]), &["no sample 7"]);
        assert_fails(Loader::new(samples.subset(0..0)?, 1), &["no samples"]);
        assert_fails(Loader::new(samples, 0), &["at least one"]);
        Ok(())
    });
    Ok(())
}

#[cfg(feature = "formats")]
#[test]
fn a_bad_file_is_named_on_every_rank_and_training_goes_on() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (index, name) in
        ["a.npy", "b.NPY", "c.npy", "d.npy", ".e.npy", "f.txt"].into_iter().enumerate()
    {
        cloud(index).write_npy(folder.path().join(name))?;
    }
    std::fs::File::options().write(true).open(folder.path().join("c.npy"))?.set_len(140)?;
    on_threads(4, |world| {
        let mesh = world.replicas(2)?;
        let files = Dataset::from_folder(&folder, &["npy"], &mesh, |file| file.points())?;
        assert_eq!((files.len(), all(&files.get(3)?)), (4, values(&cloud(3))));
        let (one, mut loader) = (one(&mesh)?, Loader::new(files.clone(), 2)?);
        let results = [(); 4].map(|()| next(&mut loader, &one, |x| x.sum_all()?.to_scalar()));
        let is_named = |result: &&Result<Batch>| matches!(result, Err(Error::File { path, .. }) if path.ends_with("c.npy"));
        assert_eq!(results.iter().filter(is_named).count(), 2);
        for batch in results.into_iter().flatten() {
            let sums = batch.indices.iter().flat_map(|&index| values(&cloud(index)));
            assert_close(&[2. * batch.loss], &[sums.sum()], 1e-13);
        }
        assert_fails(files.statistics(|x| Ok([x])), &["c.npy"]);
        let mut loader = Loader::new(files.subset([1])?, 1)?;
        assert_fails(next(&mut loader, &one, |x| x.to_scalar()), &["b.NPY", "to_scalar"]);
        assert_fails(
            Dataset::from_folder(&folder, &["vtu"], &mesh, |_| Ok(())),
            &["no file", "vtu"],
        );
        assert_fails(
            Dataset::from_folder(folder.path().join("none"), &["vtu"], &mesh, |_| Ok(())),
            &["none"],
        );
        Ok(())
    });
    Ok(())
}

#[test]
fn a_reader_that_fails_on_one_rank_fails_on_all() {
    on_threads(4, |world| {
        let mesh = world.replicas(2)?;
        let read = |index, part: shardtensor::data::Part| match (index, part.index) {
            (1, 1) => Err(Error::other("the store is down")),
            _ => Ok(()),
        };
        let mut loader = Loader::new(Dataset::from_reader(2, &mesh, read, |(), _| Ok(())), 2)?;
        assert_fails(
            next(&mut loader, &one(&mesh)?, |()| Ok(1.)),
            &["sample 1", "the store is down"],
        );
        Ok(())
    });
    let panics = launcher(2).threads().ranks(2).run(|world| {
        Dataset::from_reader(
            1,
            &world.mesh(),
            |_, _| -> Result<()> { panic!("no store") },
            |(), _| Ok(()),
        )
        .get(0)
    });
    assert_fails(panics, &["panicked", "no store"]);
}

#[test]
fn a_place_does_not_resume_in_another_dataset() {
    let folder = tempfile::tempdir().unwrap();
    on_threads(2, |world| {
        let loader = |len| Loader::new(clouds(len, &world.mesh()), 2);
        checkpoint::save(&folder, world, 0, &[&loader(5)?])?;
        assert_fails(
            checkpoint::resume(&folder, world, &mut [&mut loader(6)?]),
            &["5 samples", "has 6"],
        );
        Ok(())
    });
}

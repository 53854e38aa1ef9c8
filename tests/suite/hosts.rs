//! Jobs across three hosts: network namespaces on a bridge, with Open MPI over TCP.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::{ShardTensor, World};
use tempfile::TempDir;

use crate::common::job::{Job, be_the_job};
use crate::common::{assert_same, counting};

struct Hosts {
    /// Of the namespaces.
    prefix: String,
    folder: TempDir,
}

fn ip(arguments: &str) {
    let output = Command::new("ip").args(arguments.split(' ')).output().expect("iproute2");
    assert!(output.status.success(), "ip {arguments}: {output:?}");
}

impl Hosts {
    fn new(name: &str) -> Self {
        let prefix = format!("shardtensor-{}-{name}", std::process::id());
        let hosts = Self { prefix: prefix.clone(), folder: tempfile::tempdir().unwrap() };
        ip(&format!("netns add {prefix}-0"));
        ip(&format!("-n {prefix}-0 link add switch up type bridge"));
        for host in 1..=3 {
            ip(&format!("netns add {prefix}-{host}"));
            ip(&format!(
                "-n {prefix}-0 link add port{host} type veth peer name eth0 netns {prefix}-{host}"
            ));
            ip(&format!("-n {prefix}-0 link set port{host} master switch up"));
            ip(&format!("-n {prefix}-{host} address add 10.77.0.{host}/24 dev eth0"));
            ip(&format!("-n {prefix}-{host} link set eth0 up"));
            ip(&format!("-n {prefix}-{host} link set lo up"));
        }
        // Stands in for ssh.
        let login = format!(
            "#!/bin/sh\nhost=${{1##*.}}\nshift\n\
             exec ip netns exec {prefix}-$host unshare --uts sh -c \"hostname host$host; $*\"\n"
        );
        let path = hosts.folder.path().join("login");
        std::fs::write(&path, login).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        hosts
    }

    fn mpirun(&self, timeout: u32) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("{}-1", self.prefix), "mpirun.openmpi"]);
        command.args(["--allow-run-as-root", "--bind-to", "none", "-n", "3"]);
        command
            .args(["--host", "10.77.0.1,10.77.0.2,10.77.0.3"])
            .arg(std::env::current_exe().unwrap());
        command.env("OMPI_MCA_plm_rsh_agent", self.folder.path().join("login")).envs([
            ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,tcp"),
            ("OMPI_MCA_osc", "pt2pt"),
            ("OMPI_MCA_oob_tcp_if_include", "eth0"),
            ("OMPI_MCA_btl_tcp_if_include", "eth0"),
            ("OMPI_MCA_rtc", "^hwloc"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("SHARDTENSOR_TIMEOUT", &timeout.to_string()),
        ]);
        command
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in 0..=3 {
            let _ = Command::new("ip")
                .args(["netns", "delete", &format!("{}-{host}", self.prefix)])
                .output();
        }
    }
}

/// The neighbors of some points, and the gradient of their distances.
fn search(world: &World) -> shardtensor::Result<[Tensor; 2]> {
    let points =
        ShardTensor::rand(0f64, 1., (3000, 3), &world.mesh(), &[Shard(0)])?.requires_grad();
    let near = points.knn(&points, 4)?;
    let gradients = near.distances.sum_all()?.backward()?;
    Ok([near.indices.full_tensor()?, gradients.get(&points).unwrap().full_tensor()?])
}

#[test]
#[ignore = "needs root, iproute2 and Open MPI"]
fn three_hosts_give_the_answer_of_one_rank() {
    be_the_job(|world, _folder| {
        let name = world.environment()?.host;
        assert_eq!(name.starts_with("host"), world.rank() > 0, "{name}");
        let [indices, gradient] = search(world)?;
        let [expected, slope] = shardtensor::Launcher::new().threads().run(search)?.swap_remove(0);
        assert_same(&indices, &expected);
        assert!((gradient - slope)?.abs()?.max_all()?.to_scalar::<f64>()? < 1e-12);

        let table = ShardTensor::from_full(&counting(0, &[9, 2]), &world.mesh(), &[Shard(0)])?;
        #[cfg(feature = "formats")]
        shardtensor::io::write_safetensors(
            _folder.join("table.safetensors"),
            &[("table", &table)],
        )?;
        let window = world
            .comm()
            .publish(0, &[(&world.rank().to_string(), &table.to_local()?.flatten_all()?)])?;
        assert_same(&window.get("2", ..)?, &counting(12, &[6]));
        window.close()
    });
    let hosts = Hosts::new("whole");
    let ending = Job::start(hosts.mpirun(100)).end();
    assert!(ending.status.success(), "{}", ending.log);
    #[cfg(feature = "formats")]
    {
        let [file] = &ending.files()[..] else { panic!("{:?}", ending.files()) };
        let tensors =
            shardtensor::candle::safetensors::load(file, &shardtensor::candle::Device::Cpu);
        assert_same(&tensors.unwrap()["table"], &counting(0, &[9, 2]));
    }
}

#[test]
#[ignore = "needs root, iproute2 and Open MPI"]
fn a_cut_link_ends_the_job_on_every_host() {
    be_the_job(|world, _| {
        loop {
            search(world)?;
        }
    });
    let hosts = Hosts::new("cut");
    let job = Job::start(hosts.mpirun(8));
    (0..3).for_each(|rank| _ = job.process(rank));
    ip(&format!("-n {}-0 link set port3 down", hosts.prefix));
    job.outlive_the_ranks();
    // Open MPI's launcher waits for its daemon beyond the cut, for as long as TCP does.
    ip(&format!("-n {}-0 link set port3 up", hosts.prefix));
    let ending = job.end();
    let names_the_op =
        |error: &&str| error.contains("rank ") && error.contains("timed out after 8 s in");
    assert!(!ending.status.success() && ending.errors().iter().any(names_the_op), "{}", ending.log);
    assert!(ending.stderr.contains(&format!("at {}:", file!())), "{}", ending.log);
}

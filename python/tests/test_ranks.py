"""Under mpirun."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import ROOT, run, script


def test_uneven_and_empty_rows_give_the_answer_of_one_process(tmp_path):
    source = f"""
        import threading, torch
        from shardtensor.torch import Graph, lookup
        rank = st.rank()
        store = torch.distributed.FileStore({str(tmp_path / "store")!r}, 3)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=3)
        def share(whole, *cuts):
            return np.split(whole, cuts)[rank]

        points, queries = cloud(300), cloud(40, 1)
        mine = share(points, 0, 100)
        for cuts in [(25, 25), (10, 40), (0, 0), (1, 2)]:
            asked = share(queries, *cuts)
            table = all_distances(points, asked)
            for method in ["ring", "routed"]:
                assert_nearest(st.knn(mine, asked, 5, method=method), table, 5)
                assert_within(st.radius(mine, asked, 0.2, method=method), table, 0.2)
            assert_within(st.SearchIndex(mine).radius(asked, 0.2), table, 0.2)
        same_on_some = mine if rank else mine.copy()
        assert_nearest(st.knn(mine, same_on_some, 3), all_distances(points, mine), 3)
        assert_nearest(st.knn(points, queries, 3, ranks=False), all_distances(points, queries), 3)
        vertices, faces = cube()
        distance, _, _ = st.signed_distance(2 * mine, share(vertices, 3, 8), share(faces, 0, 5))
        np.testing.assert_allclose(distance, to_cube(2 * mine), atol=1e-12)
        assert (st.farthest_points(mine, 9) == st.farthest_points(points, 9, ranks=False)).all()

        def check(sharded, plain, ids):
            '''The values, and the gradient of all ranks' losses, found on another thread.'''
            whole = torch.tensor(points, requires_grad=True)
            own = whole.detach()[ids].requires_grad_()
            found, expected = sharded(own), plain(whole)
            torch.testing.assert_close(found, expected)
            thread = threading.Thread(target=found.sin().sum().backward)
            thread.start(), thread.join()
            expected.sin().sum().backward()
            torch.distributed.all_reduce(whole.grad)
            torch.testing.assert_close(own.grad, whole.grad[ids])

        rows, wanted = share(np.arange(300), 0, 100), share(np.arange(60) * 37 % 50 * 6, 20, 20)
        asked = torch.tensor(share(queries, 25, 25))
        by_sorting = lambda x: (asked[:, None] - x).norm(dim=2).sort()[0][:, :3]
        check(lambda x: st.knn(x, asked, 3)[1], by_sorting, rows)
        check(lambda x: lookup(x, wanted), lambda x: x[wanted], rows)
        edges = np.random.default_rng(2).integers(0, 300, (2, 900))
        given = share(edges.T, 700, 700).T
        by_metis = st.partition(edge_index=given, num_nodes=300)
        for owners in [None, st.partition(mine), by_metis, rows % 2]:
            graph = Graph(given, 300 if owners is None else None, owners=owners)
            ids = torch.cat([graph.node_ids, graph.halo_ids])
            assert (ids[graph.edge_index].numpy() == edges[:, graph.edge_ids.numpy()]).all()
            assert len(graph.edge_ids) == np.isin(edges[1], graph.node_ids).sum()
            check(graph.with_halo, lambda x: x[ids], graph.node_ids)
            check(lambda x: graph.lookup(x, wanted), lambda x: x[wanted], graph.node_ids)
        assert graph.node_ids.tolist() == (list(range(rank, 300, 2)) if rank < 2 else [])
        torch.distributed.destroy_process_group()
    """
    script(source, ranks=3, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("first", ["from mpi4py import MPI", "st.size()"])
def test_before_or_after_mpi4py(first):
    source = f"""
        {first}
        from mpi4py import MPI
        mine = cloud(10, st.rank())
        points = np.concatenate(MPI.COMM_WORLD.allgather(mine))
        assert_nearest(st.knn(mine, mine, 3), all_distances(points, mine), 3)
        assert MPI.COMM_WORLD.allreduce(1) == st.size() == 2
    """
    script(source, ranks=2, MPI4PY_LIBMPI="libmpi.so.40")


def test_a_bad_call_on_one_rank_fails_on_all_and_the_next_works():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from pytest import raises
        class Elsewhere:
            __dlpack__, __dlpack_device__ = None, lambda _: (8, 0)
        mine = cloud(10, st.rank())
        for kind, call in [
            (TypeError, lambda: st.knn(mine, mine, "3")),
            (TypeError, lambda: st.knn(Elsewhere(), mine, 3)),
            (st.Error, lambda: ThreadPoolExecutor().submit(st.knn, mine, mine, 3).result()),
        ]:
            with raises(kind if st.rank() == 1 else st.Error):
                call() if st.rank() == 1 else st.knn(mine, mine, 3)
            assert st.knn(mine, mine, 30)[0].max() == 29
    """
    script(source, ranks=3)


def test_a_rank_that_raises_exits_while_the_others_wait_elsewhere():
    source = """
        import threading
        if st.rank() == 1:
            raise KeyError("a fault of the model")
        threading.Event().wait()
    """
    assert "a fault of the model" in script(source, ranks=2, succeeds=False)


@pytest.mark.parametrize("first", ["pass", "from mpi4py import MPI"])
def test_an_exception_on_one_rank_ends_the_waits_of_the_others(first):
    source = f"""
        {first}
        if st.rank() == 1:
            raise KeyError("a fault of the model")
        try:
            st.knn(cloud(5), cloud(5), 1)
        except st.Error as error:
            print("caught", error, flush=True)
    """
    printed = script(source, ranks=3, succeeds=False, MPI4PY_LIBMPI="libmpi.so.40")
    assert "a fault of the model" in printed and "caught" in printed


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_scan_has_the_bits_of_the_command(ranks, tmp_path):
    scan = Path(os.environ["SHARDTENSOR_TEST_DATA"], "data/scans/autzen_trim.laz")
    command = [
        os.environ["SHARDTENSOR_TEST_COMMAND"],
        "knn",
        scan,
        "-k",
        8,
        "-o",
        "near.safetensors",
    ]
    assert run(command, cwd=tmp_path).returncode == 0
    source = f"""
        points = st.read({str(scan)!r})
        np.savez(f"{tmp_path}/{{st.rank()}}.npz", *st.knn(points, points, 8))
    """
    script(source, ranks)
    parts = [np.load(tmp_path / f"{rank}.npz") for rank in range(ranks or 1)]
    expected = load_file(tmp_path / "near.safetensors")
    for key, name in [("arr_0", "indices"), ("arr_1", "distances")]:
        assert b"".join(part[key].tobytes() for part in parts) == expected[name].tobytes()


def test_the_example_has_the_losses_of_one_process():
    def losses(ranks):
        example = [sys.executable, ROOT / "python/examples/train_on_mesh.py", "--steps", 20]
        done = run(example, ranks, MPI4PY_LIBMPI="libmpi.so.40")
        assert done.returncode == 0, done.stderr
        return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]

    alone = losses(None)
    assert len(alone) == 20 and alone[-1] < alone[0] / 2
    np.testing.assert_allclose(losses(3), alone, rtol=1e-5)


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_manual(ranks, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(blocks) >= 2
    script("\n".join(blocks), ranks)

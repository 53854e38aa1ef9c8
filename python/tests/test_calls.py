"""Each function in one process, beside brute force."""

import gc
import math
import tracemalloc
import weakref

import numpy as np
import pytest
import shardtensor as st
import torch
from shardtensor.torch import Graph, lookup
from support import all_distances, assert_nearest, assert_within, cloud, cube, to_cube

POINTS, QUERIES = cloud(200), cloud(30, 1)
TABLE = all_distances(POINTS, QUERIES)


def test_searches_and_their_keywords():
    assert_nearest(st.knn(POINTS, QUERIES, 5), TABLE, 5)
    assert_within(st.radius(POINTS, QUERIES, 0.2), TABLE, 0.2)
    assert_within(st.radius(POINTS, QUERIES, 1, max_neighbors=3), TABLE, 1, 3)
    others = all_distances(POINTS, POINTS) + np.diag([math.inf] * 200)
    assert_nearest(st.knn(POINTS, POINTS, 4, exclude_self=True), others, 4)
    gaps = abs(QUERIES[:, None] - POINTS[None])
    gaps[..., 0] = np.minimum(gaps[..., 0], 1 - gaps[..., 0])
    found = st.knn(POINTS, QUERIES, 5, periodic=[1, math.inf, math.inf])
    assert_nearest(found, np.linalg.norm(gaps, axis=-1), 5)
    ids = np.arange(200) % 3, np.arange(30) % 3
    own = np.where(ids[1][:, None] == ids[0], TABLE, math.inf)
    assert_nearest(st.knn(POINTS, QUERIES, 5, batches=ids), own, 5)
    index = st.SearchIndex(POINTS, batch=ids[0])
    assert_nearest(index.knn(QUERIES, 5, batch=ids[1]), own, 5)
    with pytest.raises(st.InvalidError, match="queries need them"):
        index.knn(POINTS, 5)


def test_an_index_keeps_its_own_points():
    points = POINTS.copy()
    index = st.SearchIndex(points)
    points[:] = 0
    assert_nearest(index.knn(QUERIES, 5), TABLE, 5)
    assert_within(index.radius(QUERIES, 0.2), TABLE, 0.2)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        read_only,
        lambda x: np.repeat(x, 2, 0)[::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f8"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape),
        lambda x: x.tolist(),
        lambda x: torch.tensor(x.T.copy()).T,
        lambda x: torch.tensor(np.concatenate([x, x]))[len(x) :],
    ],
)
def test_any_layout(layout):
    points = layout(POINTS)
    found = st.knn(points, layout(QUERIES), 5)
    assert_nearest(found, TABLE, 5)
    assert all(torch.is_tensor(array) == torch.is_tensor(points) for array in found)
    found[1][0] = 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_distances_keep_the_dtype(dtype):
    points = torch.tensor([[0.0], [1], [3]], dtype=dtype)
    indices, distances = st.knn(points, points, 2)
    assert (indices.dtype, distances.dtype) == (torch.int64, dtype)
    assert distances.tolist() == [[0, 1], [0, 1], [0, 2]]


def test_an_input_is_read_in_place_and_then_let_go():
    points = cloud(50)
    alive = weakref.ref(points)
    _, distances = st.knn(torch.from_numpy(points), torch.tensor(QUERIES, requires_grad=True), 1)
    del points
    distances.sum().backward()
    gc.collect()
    assert alive() is None
    large = cloud(100_000)
    tracemalloc.start()
    st.knn(large, QUERIES, 1)
    assert tracemalloc.get_traced_memory()[1] < large.nbytes / 10
    tracemalloc.stop()


def test_a_result_is_never_the_input():
    rows = torch.ones(3, 1)
    Graph([[0], [1]], 3).with_halo(rows).zero_()
    assert rows.all() and lookup(rows, []).shape == (0, 1)


def test_a_later_change_of_an_input_leaves_the_gradient():
    points = torch.tensor(POINTS, requires_grad=True)
    (expected,) = torch.autograd.grad(st.knn(points, QUERIES, 2)[1].sum(), points)
    changed, queries = points * 1, QUERIES.copy()
    index = st.SearchIndex(changed)
    changed *= 2
    distances = index.knn(queries, 2)[1]
    queries[:] = 7
    assert torch.autograd.grad(distances.sum(), points)[0].equal(expected)


def test_gradients_are_those_of_finite_differences():
    points, queries = (torch.tensor(x[:12], requires_grad=True) for x in (POINTS, QUERIES))
    vertices, faces = map(torch.tensor, cube())
    vertices = (vertices + 0.1 * torch.tensor(cloud(8))).requires_grad_()
    calls = [
        (lambda p, q: st.knn(p, q, 3)[1], points, queries),
        (lambda p, _: st.knn(p, p, 3, exclude_self=True)[1], points, queries),
        (lambda p, q: st.radius(p, q, 0.5)[2], points, queries),
        (lambda p, q: st.SearchIndex(p).knn(q, 3)[1], points, queries),
        (
            lambda p, v: torch.column_stack(st.signed_distance(2 * p, v, faces)[:2]),
            points,
            vertices,
        ),
        (lambda p, q: lookup(p, [[0, 3], [3, 3]]) * q[0], points, queries),
    ]
    for function, *inputs in calls:
        output = function(*inputs)
        weights = torch.rand_like(output)
        steps = [1e-7 * torch.randn_like(x) for x in inputs]
        gradients = torch.autograd.grad(output, inputs, weights, materialize_grads=True)
        for at, step in enumerate(steps):
            with torch.no_grad():
                ends = [
                    function(*(x + sign * step if i == at else x for i, x in enumerate(inputs)))
                    for sign in (1, -1)
                ]
            change = ((ends[0] - ends[1]) * weights).sum().item() / 2
            assert (gradients[at] * step).sum().item() == pytest.approx(change, 1e-5, 1e-14)


def test_a_backward_that_would_be_wrong_is_refused():
    points = torch.tensor(POINTS, requires_grad=True) * 1
    distances = st.knn(points, QUERIES, 2)[1]
    distances.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward"):
        distances.sum().backward()
    distances = st.knn(points, QUERIES, 2)[1]
    points += 1
    with pytest.raises(RuntimeError, match="inplace"):
        distances.sum().backward()
    for loss in [torch.sum, lambda d: (d**2).sum()]:
        distances = st.knn(points, QUERIES, 2)[1]
        with pytest.raises(RuntimeError, match="gradients of gradients"):
            torch.autograd.grad(loss(distances), points, create_graph=True)


def test_geometry():
    points = 4 * POINTS - 2
    distance, closest, face = st.signed_distance(points, *cube())
    np.testing.assert_allclose(distance, to_cube(points), atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(points - closest, axis=1), abs(distance))
    assert set(face) == set(range(12))
    chosen = [7]
    while len(chosen) < 10:
        chosen.append(all_distances(POINTS[chosen], POINTS).min(1).argmax())
    assert st.farthest_points(POINTS, 10, first=7).tolist() == chosen
    assert np.bincount(st.partition(POINTS, 4)).tolist() == [50] * 4
    rings = [[*range(20)], [i // 10 * 10 + (i + 1) % 10 for i in range(20)]]
    owners = st.partition(edge_index=rings, num_nodes=20, parts=2)
    assert {*owners[:10]} == {1 - owners[10]} and {*owners[10:]} == {owners[10]}


def test_files(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,p\n1,2,3,4\n5,6,7,8\n")
    assert st.read(tmp_path / "a.csv").tolist() == [[1, 2, 3], [5, 6, 7]]
    assert st.read(tmp_path / "a.csv", "p").tolist() == [4, 8]
    assert st.read(tmp_path / "a.csv", columns=["p", 1]).tolist() == [[4, 1], [8, 5]]
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nf 1 2 3 4\n")
    assert st.read(tmp_path / "a.obj", kind="edges").shape == (2, 8)
    assert st.read(tmp_path / "a.obj", kind="triangles").shape == (2, 3)
    (tmp_path / "e.csv").write_text("3,9\n9,4\n")
    assert st.read(tmp_path / "e.csv", kind="edges", num_nodes=10).tolist() == [[3, 9], [9, 4]]
    with pytest.warns(match="numbered anew"):
        assert st.read(tmp_path / "e.csv", kind="edges").tolist() == [[0, 2], [2, 1]]


class OnAGpu:
    def __dlpack__(self, **_):
        raise AssertionError("it is refused before this")

    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda: st.knn(POINTS, QUERIES, 201), st.InvalidError, "201"),
        (lambda: st.knn(POINTS, QUERIES, -1), ValueError, "k must be a count"),
        (lambda: st.knn(POINTS, QUERIES, 2.0), TypeError, "k must be an integer"),
        (lambda: st.knn(POINTS, QUERIES[:, :2], 1), st.InvalidError, "knn"),
        (lambda: st.knn(POINTS, QUERIES.astype("f4"), 1), st.InvalidError, "f32"),
        (lambda: st.knn(POINTS + 0j, QUERIES, 1), TypeError, "dtype"),
        (lambda: st.knn(np.ma.masked_less(POINTS, 0.5), QUERIES, 1), TypeError, "masked"),
        (lambda: st.knn(POINTS, QUERIES, 1, method="fast"), st.InvalidError, "ring or routed"),
        (lambda: st.knn(POINTS, OnAGpu(), 1), ValueError, "cpu and cuda:0"),
        (lambda: st.knn(OnAGpu(), OnAGpu(), 1), st.InvalidError, "--features cuda,nccl"),
        (lambda: st.radius(POINTS, QUERIES, -1), st.InvalidError, "radius"),
        (lambda: st.read("missing.ply"), OSError, "missing.ply"),
        (lambda: st.partition(), TypeError, "either points"),
        (lambda: Graph(np.zeros((3, 2), int), 3), ValueError, r"\[2, edges\]"),
        (lambda: Graph([[0], [5]], 3), st.Error, "5"),
        (lambda: Graph([[0], [1]], 3).with_halo(torch.ones(4)), st.InvalidError, "4"),
        (lambda: lookup(torch.ones(4), [4]), st.Error, "4"),
    ],
)
def test_bad_input_is_an_exception_and_the_next_call_works(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
    assert_nearest(st.knn(POINTS, QUERIES, 1), TABLE, 1)

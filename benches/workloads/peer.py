"""The jobs of jobs.rs in PyTorch, each in the fastest eager form that we know.

Prints one line of JSON: the seconds of the best step, and the MiB by which host memory rose.
"""

import argparse
import importlib
import json
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Step = Callable[[], object]
Options = argparse.Namespace
K = 16


def training(options: Options, model: nn.Module, forward: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward = torch.compile(forward) if options.compiled else forward

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(options.device, torch.bfloat16, enabled=options.mixed):
            loss = forward().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


def meshgraphnet(options: Options, side: int, width: int, layers: int) -> Step:
    def mlp(inputs: int, outputs: int = width) -> nn.Sequential:
        hidden = [nn.Linear(inputs, width), nn.ReLU(True), nn.Linear(width, width), nn.ReLU(True)]
        norm = [nn.LayerNorm(width)] if outputs > 1 else []
        return nn.Sequential(*hidden, nn.Linear(width, outputs), *norm)

    ids = torch.arange(side * side).view(side, side)
    a = torch.cat([ids[:-1].flatten(), ids[:, :-1].flatten(), ids[:-1, :-1].flatten()])
    b = torch.cat([ids[1:].flatten(), ids[:, 1:].flatten(), ids[1:, 1:].flatten()])
    dst, order = torch.cat([b, a]).sort(stable=True)
    src = torch.cat([a, b])[order]
    nodes, edges = torch.randn(side * side, 3), torch.randn(len(src), 4)
    blocks = [(mlp(3 * width), mlp(2 * width)) for _ in range(layers)]
    ends = [mlp(3), mlp(4), mlp(width, 1)]

    def forward() -> Tensor:
        x, e = ends[0](nodes), ends[1](edges)
        for on_edges, on_nodes in blocks:
            first, *rest = on_edges
            own, of_source, of_destination = first.weight.chunk(3, 1)
            hidden = functional.linear(e, own, first.bias) + (x @ of_source.T).index_select(0, src)
            hidden = hidden + (x @ of_destination.T).index_select(0, dst)
            for layer in rest:
                hidden = layer(hidden)
            e = e + hidden
            x = x + on_nodes(torch.cat([x, torch.zeros_like(x).index_add_(0, dst, e)], 1))
        return ends[2](x)

    return training(options, nn.ModuleList([*ends, *sum(blocks, ())]), forward)


def unet(options: Options, side: int, base: int, levels: int) -> Step:
    def block(inputs: int, outputs: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for width in [inputs, outputs]:
            layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False)]
            layers += [nn.GroupNorm(4, outputs), nn.ReLU(True)]
        return nn.Sequential(*layers)

    widths = [base << level for level in range(levels - 1)]
    down = [block(3, base)] + [block(width, 2 * width) for width in widths]
    up = [(nn.ConvTranspose2d(2 * width, width, 2, 2), block(2 * width, width)) for width in widths]
    head = nn.Conv2d(base, 1, 1)
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    model = nn.ModuleList([*down, *sum(up, ()), head]).to(memory_format=layout)
    image = torch.randn(1, 3, side, side).to(memory_format=layout)

    def forward() -> Tensor:
        x, skips = down[0](image), []
        for layers in down[1:]:
            skips.append(x)
            x = layers(functional.max_pool2d(x, 2))
        for double, layers in reversed(up):
            x = layers(torch.cat([skips.pop(), double(x)], 1))
        return head(x)

    return training(options, model, forward)


def transolver(options: Options, points: int, width: int, slices: int, layers: int) -> Step:
    each = width // 8
    sizes = [(width, width)] * 3 + [(each, slices), (each, 3 * each)]
    sizes += [(width, 2 * width), (2 * width, width)]
    blocks = [
        [*(nn.Linear(*size) for size in sizes), nn.LayerNorm(width), nn.LayerNorm(width)]
        for _ in range(layers)
    ]
    inputs = torch.randn(points, width)

    def forward() -> Tensor:
        x = inputs
        for u, f, out, to_slices, qkv, up, down, first, second in blocks:
            normed = first(x)
            keys, values = (layer(normed).view(points, 8, each).transpose(0, 1) for layer in (u, f))
            w = (to_slices(keys) * 2).softmax(2)
            tokens = w.mT @ values / (w.sum(1) + 0.01)[..., None]
            tokens = functional.scaled_dot_product_attention(*qkv(tokens)[None].chunk(3, 3))[0]
            x = out((w @ tokens).transpose(0, 1).reshape(points, width)) + x
            x = functional.dropout(down(functional.gelu(up(second(x)))), 0.1) + x
        return x

    return training(options, nn.ModuleList(sum(blocks, [])), forward)


def attention(_: Options, tokens: int, heads: int, width: int) -> Step:
    qkv = [torch.randn(1, heads, tokens, width, requires_grad=True) for _ in range(3)]
    return lambda: torch.autograd.grad(
        functional.scaled_dot_product_attention(*qkv, is_causal=True).mean(), qkv
    )


def search_by_scipy(cloud: Tensor) -> Tensor:
    tree = importlib.import_module("scipy.spatial").cKDTree(cloud.numpy(), balanced_tree=False)
    return torch.from_numpy(tree.query(cloud.numpy(), K, workers=torch.get_num_threads())[1])


def search_by_cupy(cloud: Tensor) -> Tensor:
    points = importlib.import_module("cupy").from_dlpack(cloud)
    tree = importlib.import_module("cupyx.scipy.spatial").KDTree(points)
    return torch.from_dlpack(tree.query(points, K)[1])


def search_by_cdist(cloud: Tensor) -> Tensor:
    # The distances of one batch of queries take 4 GiB.
    batches = cloud.split(max(1, (1 << 30) // len(cloud)))
    return torch.cat([torch.cdist(batch, cloud).topk(K, largest=False)[1] for batch in batches])


SEARCHES = {"scipy": search_by_scipy, "cupy": search_by_cupy, "cdist": search_by_cdist}


def neighbors(options: Options, points: int, width: int) -> Step:
    cloud = torch.randn(points, 3, dtype=torch.float32, requires_grad=True)
    features = torch.randn(points, width, requires_grad=True)

    def step() -> None:
        near = SEARCHES[options.search](cloud.detach()).flatten()
        distances = (cloud.index_select(0, near).view(points, K, 3) - cloud[:, None]).norm(dim=2)
        around = features.index_select(0, near).view(points, K, width)
        loss = (around * distances.to(features.dtype)[..., None]).sum(1).square().mean()
        torch.autograd.grad(loss, [cloud, features])

    return step


def product(options: Options, rows: int, inputs: int, outputs: int) -> Step:
    x, g = torch.randn(rows, inputs), torch.randn(rows, outputs)
    weight = torch.randn(outputs, inputs)
    a, b = {"forward": (x, weight.T), "input": (g, weight), "weight": (g.T, x)}[options.product]
    return lambda: a @ b


JOBS: dict[str, tuple[Callable[..., Step], dict[str, list[int]]]] = {
    "meshgraphnet": (meshgraphnet, {"small": [16, 32, 15], "full": [141, 128, 4]}),
    "unet": (unet, {"small": [48, 8, 3], "full": [512, 32, 4]}),
    "transolver": (transolver, {"small": [512, 64, 32, 2], "full": [20_000, 256, 64, 4]}),
    "attention": (attention, {"small": [1024, 2, 64], "full": [8192, 8, 64]}),
    "neighbors": (neighbors, {"small": [4000, 8], "full": [200_000, 16]}),
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class Count(TorchDispatchMode):
    """The ops that write memory, each a launch at least on a GPU, and the bytes they allocate."""

    launches = allocated = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(tree: Any) -> list[Any]:
            return [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor)]

        result = op(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in storages((args, kwargs))}
        fresh = [storage for storage in storages(result) if storage.data_ptr() not in given]
        self.launches += bool(fresh) or op._schema.is_mutable
        self.allocated += sum(storage.nbytes() for storage in fresh)
        return result


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS, nargs="?", default="meshgraphnet")
    parser.add_argument("--size", choices=["small", "full"], default="full")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--mixed", action="store_true", help="trains under autocast")
    parser.add_argument("--product", choices=["forward", "input", "weight"])
    parser.add_argument("--layer", type=int, nargs=3, help="the product's rows, inputs and outputs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--search", choices=SEARCHES, default="scipy")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--count", action="store_true", help="adds one more step's ops and bytes")
    options = parser.parse_args()

    idle, (job, sizes) = peak(), JOBS[options.job]
    torch.backends.cudnn.benchmark = True
    torch.set_default_dtype(DTYPES[options.dtype])
    # A default device costs every call some time, so it ends before the steps.
    with torch.device(options.device):
        if options.product:
            step = product(options, *options.layer)
        else:
            step = job(options, *sizes[options.size])
    synchronize, times = getattr(torch, options.device).synchronize, []
    for _ in range(options.steps):
        synchronize()
        start = time.perf_counter()
        step()
        synchronize()
        times.append(time.perf_counter() - start)
    report = {"seconds": min(times), "memory": peak() - idle}
    if options.count:
        with Count() as count:
            step()
        report |= {"launches": count.launches, "allocated": count.allocated}
    print(json.dumps(report))


if __name__ == "__main__":
    main()

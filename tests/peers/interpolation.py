"""Prints PyTorch's values and gradients, which `grids/pytorch.rs` compares with.

$(benches/peers) tests/peers/interpolation.py >tests/fixtures/interpolation.json
"""

import itertools
import json
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Dims = tuple[int, ...]
Case = dict[str, object]


def numbers(dims: Dims, seed: int) -> Tensor:
    """Values from -1 to 1, which Rust makes as well."""
    at = torch.arange(math.prod(dims))
    whole = (31 * at * at + 17 * at + 101 * seed) % 1009
    return ((whole.double() + 0.3) / 504.5 - 1).view(dims)


def case(function: Callable[..., Tensor], shapes: list[Dims], **settings: object) -> Case:
    inputs = [numbers(dims, seed).requires_grad_() for seed, dims in enumerate(shapes)]
    result = function(*inputs, **settings)
    gradients = torch.autograd.grad(result, inputs, numbers(tuple(result.shape), 9))
    found = [[round(x, 11) for x in each.flatten().tolist()] for each in [result, *gradients]]
    return settings | {"shapes": shapes, "expected": found}


def grid_sample(grid: Tensor, points: Tensor, padding: str, aligned: bool, reach: float) -> Tensor:
    sample = partial(functional.grid_sample, padding_mode=padding, align_corners=aligned)
    if grid.dim() > 3:
        return sample(grid, points * reach)
    # PyTorch has no grid of one dim, so this is an image of one row.
    return sample(grid[:, :, None], functional.pad(points * reach, (0, 1))[:, None])[:, :, 0]


def sees(length: int, window: int, dilation: int) -> Tensor:
    """NATTEN's mask along one dim."""
    mask = torch.zeros(length, length, dtype=torch.bool)
    before, after = window // 2, (window - 1) // 2
    for offset in range(dilation):
        group = list(range(offset, length, dilation))
        for at, query in enumerate(group):
            center = min(max(at, before), len(group) - 1 - after)
            mask[query, group[center - before : center + after + 1]] = True
    return mask


def attention(q: Tensor, k: Tensor, v: Tensor, window: Dims, dilation: Dims) -> Tensor:
    mask = torch.ones(1, 1, dtype=torch.bool)
    for along in zip(q.shape[2:-1], window, dilation, strict=True):
        mask = torch.kron(mask, sees(*along))
    flat = [x.flatten(2, -2) for x in (q, k, v)]
    return functional.scaled_dot_product_attention(*flat, attn_mask=mask).view(v.shape)


def interpolate(values: Tensor, points: Tensor, queries: Tensor, k: int, power: float) -> Tensor:
    distances = (queries[:, None] - points).norm(dim=2)
    assert distances.sort().values.diff()[:, k - 1].min() > 1e-4, "rounding would break a tie"
    near = distances.topk(k, largest=False)
    weights = near.values[..., None] ** -power
    return (values[near.indices] * weights).sum(1) / weights.sum(1)


def main() -> None:
    grids: list[list[Dims]] = [
        [(2, 2, 5), (2, 7, 1)],
        [(2, 2, 3, 4), (2, 3, 2, 2)],
        [(1, 2, 3, 2, 4), (1, 2, 1, 5, 3)],
    ]
    paddings = [("zeros", 1.3), ("border", 1.3), ("reflection", 5.0)]
    windows: list[tuple[Dims, Dims, Dims]] = [
        ((2, 2, 7), (3,), (1,)),
        ((1, 1, 14), (4,), (3,)),
        ((1, 1, 5, 7), (3, 3), (1, 2)),
        ((1, 1, 3, 4, 5), (2, 3, 2), (1, 1, 2)),
    ]
    found = {
        "grid_sample": [
            case(grid_sample, shapes, padding=padding, aligned=aligned, reach=reach)
            for shapes, (padding, reach), aligned in itertools.product(
                grids, paddings, [False, True]
            )
        ],
        "attention": [
            case(attention, [(*dims, 3), (*dims, 3), (*dims, 2)], window=window, dilation=dilation)
            for dims, window, dilation in windows
        ],
        "interpolate": [
            case(interpolate, [(11, 2), (11, 3), (5, 3)], k=k, power=power)
            for k, power in [(3, 2.0), (4, 0.5)]
        ],
    }
    print(json.dumps(found, separators=(",", ":")))


if __name__ == "__main__":
    main()

"""PyTorch's side of `benches/grid/run`. Takes a model and a number of steps."""

import json
import resource
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional


def block(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in [inputs, outputs]:
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False)]
        layers += [nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


def unet() -> Callable[[], object]:
    """The model of examples/models/unet.rs."""
    down = [block(3, 32), block(32, 64), block(64, 128), block(128, 256)]
    doubles = [nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in [128, 64, 32]]
    up = [block(2 * width, width) for width in [128, 64, 32]]
    head = nn.Conv2d(32, 1, 1)
    optimizer = torch.optim.AdamW(nn.ModuleList([*down, *doubles, *up, head]).parameters())
    image, target = torch.randn(1, 3, 512, 512), torch.randn(1, 1, 512, 512)

    def step() -> None:
        x, skips = down[0](image), []
        for layers in down[1:]:
            skips.append(x)
            x = layers(functional.max_pool2d(x, 2))
        for double, layers in zip(doubles, up, strict=True):
            x = layers(torch.cat([skips.pop(), double(x)], 1))
        optimizer.zero_grad()
        functional.mse_loss(head(x), target).backward()
        optimizer.step()

    return step


def attention() -> Callable[[], object]:
    q, k, v, gradient = (torch.randn(1, 8, 8192, 64, requires_grad=True) for _ in range(4))
    return lambda: torch.autograd.grad(
        functional.scaled_dot_product_attention(q, k, v, is_causal=True), [q, k, v], gradient
    )


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    idle = peak()
    step, times = {"unet": unet, "attention": attention}[sys.argv[1]](), []
    for _ in range(int(sys.argv[2])):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"seconds": min(times), "memory": peak() - idle}))


if __name__ == "__main__":
    main()

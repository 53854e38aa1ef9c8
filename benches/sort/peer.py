"""PyTorch's side of `benches/sort/run`."""

import timeit

import torch

torch.set_num_threads(2)
x = torch.randn(10_000_000)
calls = {
    "sort": lambda: torch.sort(x),
    "stable sort": lambda: torch.sort(x, stable=True),
    "top 100": lambda: torch.topk(x, 100),
}
for name, call in calls.items():
    print(f"PyTorch {torch.__version__}, {name}: {min(timeit.repeat(call, number=1)):.3f} s")

"""Any call as a function of PyTorch's autograd."""

from copy import deepcopy
from typing import Any

import torch

from . import _jobs
from ._calls import Native, lend
from ._native import Job


class Call(torch.autograd.Function):
    """The first `lent` arrays are the inputs of `native`, which has kept the others."""

    @staticmethod
    def forward(ctx: Any, job: Job, native: Native, lent: int, *arrays: Any) -> tuple[Any, ...]:
        # PyTorch would not notice a change of any other array before backward.
        inputs = [array if torch.is_tensor(array) else deepcopy(array) for array in arrays[:lent]]
        results, pullback = native(lend(job, inputs, tracked=True))
        outputs = tuple(map(torch.from_dlpack, results))
        ctx.job, ctx.pullback = job, pullback
        ctx.mark_non_differentiable(*(out for out in outputs if not out.is_floating_point()))
        # The tape reads their memory, so PyTorch must refuse a backward after a change in place.
        ctx.save_for_backward(*filter(torch.is_tensor, arrays[:lent]), *outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        with _jobs.telling_others(ctx.job):
            if torch.is_grad_enabled():
                raise RuntimeError("shardtensor has no gradients of gradients under PyTorch")
            _ = ctx.saved_tensors
            pullback, ctx.pullback = ctx.pullback, None
            if pullback is None:
                raise RuntimeError("a call of shardtensor takes one backward: make the call again")
            seeds = [gradients[place] for place in pullback.differentiable]
            # The ranks know a backward by its tape, whatever thread it comes on.
            results, inputs = pullback.backward(lend(ctx.job, seeds)._replace(thread=0))
        found = dict(zip(inputs, map(torch.from_dlpack, results), strict=True))
        needed = enumerate(ctx.needs_input_grad[3:])
        return None, None, None, *(found.get(at) if needs else None for at, needs in needed)

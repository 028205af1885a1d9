"""Reduces a student's logits to those of the teacher's ids and one for the rest, without a copy of them all."""

from collections.abc import Iterator
from typing import Any

import torch

_LOGITS_AT_ONCE = 1 << 22
"""On a CPU, where that fits the cache. A GPU takes 16 times as many, since each call costs more there."""
_NO_MASS = -1e4
"""It is finite, so that the loss is too if `ids` are all there are, and rounding leaves the teacher a rest."""


def _slices(logits: torch.Tensor) -> Iterator[slice]:
    rows = max(_LOGITS_AT_ONCE * (1 if logits.is_cpu else 16) // logits.shape[1], 1)
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


class BucketLogits(torch.autograd.Function):  # type: ignore[misc]
    """Gives the logits of `ids`, and then the log-sum-exp of all others, in float32 at least.

    Summing the others keeps their mass exact where 1 less that of `ids` would round to 0. Autograd would keep a copy of
    the logits for that, so the gradient is written out.
    """

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        flat, flat_ids = logits.flatten(0, -2), ids.flatten(0, -2)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        rest = flat.new_empty((len(flat), 1), dtype=dtype)
        for rows in _slices(flat):
            others = flat[rows].to(dtype, copy=True).scatter_(1, flat_ids[rows], _NO_MASS)
            most = others.amax(1, keepdim=True)
            rest[rows] = most + others.sub_(most).exp_().sum(1, keepdim=True).log()
        context.save_for_backward(logits, ids, rest)
        return torch.cat([flat.gather(1, flat_ids).to(dtype), rest], 1).reshape(*ids.shape[:-1], -1)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, of_buckets: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, ids, rest = context.saved_tensors
        flat, flat_ids, of_buckets = (tensor.flatten(0, -2) for tensor in (logits, ids, of_buckets))
        gradient = torch.empty_like(flat)
        for rows in _slices(flat):
            of_rest = (flat[rows] - rest[rows]).exp_().mul_(of_buckets[rows, -1:])
            gradient[rows] = of_rest.scatter_(1, flat_ids[rows], of_buckets[rows, :-1])
        return gradient.reshape(logits.shape), None

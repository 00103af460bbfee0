"""A gather along the last axis, by an index that all matrices share. DeBERTa makes its bias of two.

torch's backward adds each element atomically, in 16 bits. For one row of the index, though, the gradients of all the
matrices are one GEMM with that row's one-hot matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pullback import coords
from pullback.runtime import _torch_compat as compat
from pullback.switching import frames, gains
from pullback.switching.deferred import computed
from pullback.switching.layer import ENTRY

GATHERS = {torch.gather, Tensor.gather}
WIDEST_INPUT = 1024  # the GEMM's work grows with it
MOST_ONE_HOT = 2  # times the result's size
_HALVES = torch.float16, torch.bfloat16


def shared_gather(input: Any, dim: Any, index: Any, sparse_grad: Any = False, out: Any = None) -> Tensor | None:
    """None for any other gather, and where it would not gain."""
    input = computed(input)  # a product with the positions looks like scores at first
    if sparse_grad or out is not None or not gains.are_plain(input, index) or input.dtype not in _HALVES:
        return None
    if input.ndim < 3 or dim not in (-1, input.ndim - 1) or index.shape[:-1] != input.shape[:-1] or 0 in index.shape:
        return None
    is_shared = all(size == 1 or stride == 0 for size, stride in zip(index.shape[:-2], index.stride(), strict=False))
    is_narrow = input.shape[-1] <= min(WIDEST_INPUT, MOST_ONE_HOT * math.prod(input.shape[:-2]))
    if not (is_shared and is_narrow and input.requires_grad) or frames.is_checkpointed_within(ENTRY):
        return None
    result: Tensor = _gather(input, index)
    return result


class _SharedGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index[(0,) * (index.ndim - 2)])
        ctx.shape = input.shape
        return input.gather(-1, index)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        one_hot = cotangent.new_zeros(*index.shape, ctx.shape[-1]).scatter_(2, index[..., None].long(), 1)
        if cotangent.stride(-1) != 1:  # torch's own transpose is several times slower
            cotangent = coords.gather(cotangent, coords.View(cotangent.shape))
        out = None if torch.is_grad_enabled() else _by_row(cotangent.new_empty(ctx.shape))
        with torch.autocast(cotangent.device.type, enabled=False):
            gradient = torch.bmm(_by_row(cotangent), one_hot, out=out)
        return gradient.transpose(0, 1).contiguous().view(ctx.shape), None


def _by_row(matrices: Tensor) -> Tensor:
    return matrices.flatten(0, -3).transpose(0, 1)


_gather = compat.bare_apply(_SharedGather)

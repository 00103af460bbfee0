"""One checked call of attention, and the shapes and strides of all that it returns."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Causal(enum.IntEnum):
    NONE = 0
    TOP_LEFT = 1
    BOTTOM_RIGHT = 2


class Call(NamedTuple):
    """The arguments of the forward operator, in its order."""

    q: Tensor
    k: Tensor
    v: Tensor
    biases: Sequence[Tensor]
    masks: Sequence[Tensor]
    seed: Tensor | None
    causal: int
    scale: float
    dropout: float

    @property
    def is_empty(self) -> bool:
        """Whether there is no score at all."""
        return self.q.numel() == 0 or self.k.numel() == 0

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.promote_types(self.q.dtype, torch.float32)


class Outputs(NamedTuple):
    """`statistics` is `[..., H, 2, Lq]`: each row's largest score, and the log of its sum of exp(score - largest).

    Their sum is the log-sum-exp. They stay apart because a largest score of -1e9 would swallow the logarithm.
    A row with no key holds a finite number and -inf.
    """

    out: Tensor
    statistics: Tensor


class Cotangents(NamedTuple):
    out: Tensor
    lse: Tensor | None


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    biases: list[Tensor | None]  # None where no gradient is wanted


def empty_outputs(call: Call) -> Outputs:
    q = call.q
    # Interleaved, so that fewer strides depend on the length, whose alignment Triton compiles for.
    statistics = q.new_empty((*q.shape[:-1], 2), dtype=call.accumulator_dtype).mT
    return Outputs(_empty_rows_like(q, call.v.shape[-1]), statistics)


def empty_gradients(call: Call, wanted: Sequence[bool]) -> Gradients:
    dq, dk, dv = (_empty_rows_like(x, x.shape[-1]) for x in (call.q, call.k, call.v))
    biases = [bias.new_empty(bias.shape) if want else None for bias, want in zip(call.biases, wanted, strict=True)]
    return Gradients(dq, dk, dv, biases)


def _empty_rows_like(like: Tensor, width: int) -> Tensor:
    """Contiguous rows, with the other axes in `like`'s order, so that undoing the caller's transpose is free."""
    last = like.ndim - 1
    strides = like.stride()
    order: list[int] = []
    for axis in range(last):
        # An expanded axis has no place in memory, so it keeps its logical one.
        ahead = [place for place, other in enumerate(order) if 0 < strides[other] < strides[axis]]
        order.insert(ahead[0] if ahead else len(order), axis)
    return torch.empty_permuted((*like.shape[:-1], width), (*order, last), dtype=like.dtype, device=like.device)


def matrix_shape(term: Tensor) -> tuple[int, int]:
    """The sizes of a bias or mask along the queries and the keys."""
    queries, keys = (1, 1, *term.shape)[-2:]
    return queries, keys


def varies(term: Tensor, axis: int) -> bool:
    """Whether a bias or mask may differ along a negative `axis`. An expanded one does not."""
    return term.ndim >= -axis and term.shape[axis] > 1 and term.stride(axis) != 0


def is_pair_term(term: Tensor) -> bool:
    return varies(term, -2) and varies(term, -1)


def split_heads(tensor: Tensor, call: Call) -> Tensor:
    """View `[..., H or Hkv or 1, rows, columns]` as `[..., Hkv or 1, group or 1, rows, columns]`, at full rank."""
    tensor = tensor[(None,) * (call.q.ndim - tensor.ndim)]
    if tensor.shape[-3] == call.q.shape[-3]:
        return torch.unflatten(tensor, -3, (call.k.shape[-3], -1))
    return tensor.unsqueeze(-3)

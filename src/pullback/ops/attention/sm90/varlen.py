"""Packed sequences, which TMA bounds like whole tensors: past their ends it reads zeros, and writes nothing.

A descriptor's axes are `[wrap, head, end, row, column]`, where `end` and `row` both step by a token. There are `BOUND`
rows, and a sequence takes the last of them, so row `BOUND - length` is its first. `end` moves that to its place, and
`wrap` takes the `BOUND` tokens away again, modulo the 64 bits of an address.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pullback.ops.attention.call import MAX_LENGTH
from pullback.ops.attention.common.seqlen_info import sequence_of
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams, SchedulerParams

BOUND = gl.constexpr(MAX_LENGTH)


def ragged_axes(tensor: Tensor) -> tuple[list[int], list[int]]:
    """A descriptor's shape and strides, for `[H, total, D]`."""
    (heads, total, size), (head, token, _) = tensor.shape, tensor.stride()
    head, token = head * (heads > 1), token * (total > 1)
    return [MAX_LENGTH + 1, heads, total + 1, MAX_LENGTH, size], [2**64 // MAX_LENGTH - token, head, token, token, 1]


class Side(NamedTuple):
    """A work tile's stationary rows, or its streamed ones."""

    origin: gl.tuple  # TMA's coordinates of row 0
    length: gl.tensor
    first_vector: gl.tensor  # where its rows' numbers start


@gluon.jit
def _side(bounds: gl.tuple, number: gl.tensor, longest: gl.tensor, head: gl.tensor, SPACING: gl.constexpr) -> Side:
    """The forward's statistics have a `SPACING`. In the backward's, each sequence starts at a whole tile."""
    start, length = sequence_of(bounds[0], number, bounds[1], longest)
    first_vector = start * SPACING if SPACING > 1 else (start // ROWS + number) * ROWS
    return Side((gl.cast(BOUND, gl.int32), head, start + length, BOUND - length), length, first_vector)


@gluon.jit
def sides_of(index: gl.tuple, scheduler: SchedulerParams, params: ConsumerParams) -> gl.tuple:
    """The stationary side and the streamed one, and by how much the diagonal lies further along the latter."""
    zero = gl.cast(0, gl.int32)
    if params.is_varlen:
        of_queries = index[1] * scheduler.sizes[0] * params.heads + index[0]
        heads = (index[1], of_queries) if scheduler.by_key else (of_queries, index[1])
        stationary = _side(scheduler.bounds[:2], index[2], params.length, heads[0], params.spacing)
        streamed = _side(scheduler.bounds[2:], index[2], scheduler.length, heads[1], params.spacing)
        return stationary, streamed, zero if scheduler.top_left else streamed.length - stationary.length
    else:
        origin, lengths = index + (zero,), (zero + params.length, zero + scheduler.length)
        return Side(origin, lengths[0], zero), Side(origin, lengths[1], zero), zero

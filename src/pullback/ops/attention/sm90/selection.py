"""Chosen blocks. A work tile is one stationary block, and its steps count through the entries of its list.

No two blocks stream the same tiles. So a block of 64 is a program with one consumer, and two of those share an SM.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pullback.ops.attention.call import Call
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams
from pullback.ops.block_layout import selection_schedule as selected
from pullback.runtime.plan import fixed, opaque

LONG = 2  # times the mean


class Lists(NamedTuple):
    records: Tensor | None = None
    entries: Tensor | None = None


def lists_of(call: Call, step: int, by_key: bool) -> Lists:
    if call.selection is None:
        return Lists()
    lists, key_blocks = fixed((call.selection, call.key_blocks))
    tiling = selected.Tiling(key_blocks, call.block_size, call.block_size, call.block_size, step)
    if by_key:
        return Lists(*opaque(selected.schedule_by_key, lists, tiling, selected.Split(1, lists.shape[-2], 0, 1)))
    return Lists(opaque(selected.records_by_query, lists, tiling), lists.contiguous())


def long_first(records: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """The numbers of the work tiles. All but the long ones keep their order, in which L2 holds what they stream."""
    counts = records[..., selected.COUNT]
    counts = counts.as_strided((*sizes[::-1], counts.shape[-1]), (*strides[::-1], counts.stride(-1))).flatten()
    return (counts <= LONG * counts.float().mean()).argsort(stable=True).int()


@gluon.jit
def position_of(params: ConsumerParams, passed: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Where the step lies that a mainloop reaches after so many rows."""
    if params.entries is None:
        return passed
    else:
        BLOCK: gl.constexpr = ROWS * CONFIG.consumers
        entry = passed // BLOCK
        return passed + (gl.load(params.entries + entry) - entry) * BLOCK

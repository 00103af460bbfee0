"""Copy the keys that key-only masks keep to the front, so that scattered keys fill whole tiles.

The copy is linear in the length, and unlike a gather it leaves the mainloop's loads as they are. The kernels look up a
key's true position only for the window, ALiBi and dropout, and to store its gradients.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, unravel
from pullback.ops.attention.call import joint_batch, varies
from pullback.ops.attention.common.block_mask import list_keys, listed, rank_of
from pullback.ops.attention.common.head_tiles import load_rows, store_rows
from pullback.ops.attention.common.params import Problem, Setup
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div, round_up

ROWS = tl.constexpr(32)


@triton.jit
def pullback_attn_compact_keys(
    sources: tl.tuple, copies: tl.tuple, kept: Matrices, sizes: tl.tuple, keys: tl.tensor, WIDTHS: tl.constexpr
) -> None:
    tile, matrix = unravel(tl.program_id(0), (tl.cdiv(keys, ROWS),))
    index, first = unravel(matrix, sizes)[0], tile[0] * ROWS
    ranks, count = first + tl.arange(0, ROWS), rank_of(kept, index, 0, keys)
    if first < count:
        positions = listed(kept, index, 0, ranks, count, 0)[0]
        for n in tl.static_range(len(sources)):
            rows = load_rows(sources[n], index, positions, ranks < count, WIDTHS[n])
            store_rows(copies[n], index, first, ranks < count, rows, WIDTHS[n])


def compacted(problem: Problem, setup: Setup) -> Problem:
    if not setup.compacts:
        return problem
    call, axes = setup.call, setup.axes
    kept = list_keys(setup)

    def copy(sources: list[Matrices], copies: list[Matrices], widths: tuple[int, ...]) -> None:
        sizes = axes.sizes_of(copies[0])
        programs = math.prod(sizes) * ceil_div(problem.keys, ROWS.value)
        launch(pullback_attn_compact_keys, programs, tuple(sources), tuple(copies), kept, sizes, problem.keys, widths)

    def key_bias(bias: Tensor) -> Matrices:
        if not varies(bias, -1):
            return axes.term(bias)
        shape = (*joint_batch([bias, *call.key_masks]), 1, round_up(problem.keys, 16))
        source, target = axes.term(bias), axes.term(setup.buffer(shape, torch.float32))
        copy([_as_column(source)], [_as_column(target)], (1,))
        return target

    k, v = (axes.rows(setup.buffer(x.shape, x.dtype)) for x in (call.k, call.v))
    copy([problem.k, problem.v], [k, v], (call.k.shape[-1], call.v.shape[-1]))
    key_biases = tuple(key_bias(bias) for bias in call.biases if not varies(bias, -2))
    return problem._replace(k=k, v=v, key_biases=key_biases, key_masks=(), kept_keys=kept)


def _as_column(row: Matrices) -> Matrices:
    return row._replace(row=row.column * row.itemsize.value, column=1)

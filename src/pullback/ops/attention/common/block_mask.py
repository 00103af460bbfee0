"""Lists made on the device: of the tiles that dense masks leave, or of the keys that key-only masks leave.

A list is one row of ints, for one stationary tile. Its places alternate:

    2 * i       the *rank* of item i: how many listed items come before it
    2 * i + 1   the i-th listed item, doubled, plus 1 if it is *partial*: the masks hide some of it

So any range of items, such as a window or a split, maps to a range of the list with two loads.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, row_pointers, unravel
from pullback.ops.attention import bitmask
from pullback.ops.attention.call import joint_batch
from pullback.ops.attention.common.params import Setup
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

MASK_BLOCK, KEEPS, HIDES = map(tl.constexpr, (bitmask.MASK_BLOCK, bitmask.KEEPS, bitmask.HIDES))
TILES_AT_ONCE, KEYS_AT_ONCE = 256, 4096


@triton.jit
def rank_of(lists: Matrices, index: tl.tuple, work_id: tl.tensor, item: tl.tensor) -> tl.tensor:
    return tl.load(row_pointers(lists, index, work_id, 2 * item))


@triton.jit
def listed(
    lists: Matrices, index: tl.tuple, work_id: tl.tensor, rank: tl.tensor, count: tl.tensor, otherwise: tl.tensor
) -> tl.tuple:
    """The item of that rank and whether it is partial. From `count` on it is `otherwise`, and partial."""
    entry = tl.load(row_pointers(lists, index, work_id, 2 * rank + 1), rank < count, other=2 * otherwise + 1)
    return entry >> 1, entry & 1 != 0


@triton.jit
def pullback_attn_list_tiles(
    summaries: tl.tuple,
    lists: Matrices,
    sizes: tl.tuple,
    shape: tl.tuple,
    STATIONARY: tl.constexpr,
    STREAMED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program makes one list. A tile is empty if any mask leaves it so, and full if all do."""
    digits, matrix = unravel(tl.program_id(0), (tl.cdiv(shape[0], STATIONARY),))
    index, work_id, tiles = unravel(matrix, sizes)[0], digits[0], tl.cdiv(shape[1], STREAMED)
    tl.store(row_pointers(lists, index, work_id, 0), 0)
    count = tl.full([], 0, tl.int32)
    for first in range(0, tiles, STEP):
        items = first + tl.arange(0, STEP)
        is_listed, is_partial = items < tiles, tl.full([STEP], False, tl.int1)
        for n in tl.static_range(len(summaries)):
            kinds = tl.zeros([STEP], tl.int32)
            for down in tl.static_range(0, STATIONARY, BLOCK):
                for across in tl.static_range(0, STREAMED, BLOCK):
                    row, columns = work_id * STATIONARY + down, items * STREAMED + across
                    pointers = row_pointers(summaries[n], index, row // BLOCK, columns // BLOCK)
                    kinds |= tl.load(pointers, (row < shape[0]) & (columns < shape[1]), other=0).to(tl.int32)
            is_listed &= kinds & KEEPS != 0
            is_partial |= kinds & HIDES != 0
        counts = count + tl.cumsum(is_listed.to(tl.int32), 0)
        tl.store(row_pointers(lists, index, work_id, 2 * items + 2), counts, items < tiles)
        tl.store(row_pointers(lists, index, work_id, 2 * counts - 1), 2 * items + is_partial.to(tl.int32), is_listed)
        count = tl.max(counts, 0)


def list_tiles(setup: Setup, tile: tuple[int, int], by_key: bool = False) -> Matrices | None:
    """For each tile of queries, its tiles of keys; or the other way round."""
    if not (block_masks := setup.call.block_masks) or setup.traits.block:
        return None
    summaries, shape = list(map(setup.axes.term, block_masks)), setup.call.shape[-2:]
    if by_key:
        summaries = [own._replace(row=own.column, column=own.row) for own in summaries]  # an entry is one byte
        shape, tile = shape[::-1], tile[::-1]
    return _make(setup, block_masks, summaries, shape, tile, bitmask.MASK_BLOCK, TILES_AT_ONCE)


def list_keys(setup: Setup) -> Matrices:
    """A key is a tile of its own here, and True reads as KEEPS."""
    key_masks = setup.call.key_masks
    summaries = list(map(setup.axes.term, key_masks))
    return _make(setup, key_masks, summaries, (1, setup.call.shape[-1]), (1, 1), 1, KEYS_AT_ONCE)


def _make(
    setup: Setup,
    tensors: Sequence[Tensor],
    summaries: Sequence[Matrices],
    shape: tuple[int, ...],
    tile: tuple[int, ...],
    block: int,
    step: int,
) -> Matrices:
    work_tiles, items = map(ceil_div, shape, tile)
    # Whole multiples of 16 bytes, or Triton would compile for each alignment.
    buffer = setup.buffer((*joint_batch(tensors), work_tiles, 4 * ceil_div(2 * items + 1, 4)), torch.int32)
    lists = setup.axes.matrices(buffer)
    sizes = setup.axes.sizes_of(lists)
    arguments = (tuple(summaries), lists, sizes, shape, *tile, block, step)
    launch(pullback_attn_list_tiles, math.prod(sizes) * work_tiles, *arguments, num_warps=4 if step <= 256 else 8)
    return lists

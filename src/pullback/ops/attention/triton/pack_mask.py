"""Pack a mask as `masks.py` describes. A program owns a tile of the mask, and reads it once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, load_tile, store_tile, unravel
from pullback.ops.attention import bitmask as masks
from pullback.ops.attention.common.batch_axes import Axes
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

CELL, KEEPS, HIDES = map(tl.constexpr, (masks.CELL, masks.KEEPS, masks.HIDES))
ROWS, COLUMNS = tl.constexpr(2), tl.constexpr(8)  # cells in a tile


@triton.jit
def pack_kernel(mask: Matrices, bits: Matrices, cells: Matrices, sizes: tl.tuple, shape: tl.tuple) -> None:
    QUERIES: tl.constexpr = ROWS * CELL
    KEYS: tl.constexpr = COLUMNS * CELL
    tile, matrix = unravel(tl.program_id(0), (tl.cdiv(shape[1], KEYS), tl.cdiv(shape[0], QUERIES)))
    index, query, key = unravel(matrix, sizes)[0], tile[1] * QUERIES, tile[0] * KEYS
    kept = tl.broadcast_to(load_tile(mask, index, query, key, shape, QUERIES, KEYS), [QUERIES, KEYS])
    words = tl.sum(kept.reshape(QUERIES, COLUMNS, CELL).to(tl.int32) << tl.arange(0, CELL)[None, None, :], 2)

    # Scores past the ends are neither kept nor hidden.
    present = (tl.arange(0, QUERIES) < shape[0] - query)[:, None]
    absent_keys = tl.minimum(tl.maximum(key + CELL * tl.arange(1, COLUMNS + 1) - shape[1], 0), CELL - 1)[None, :]
    keeps, hides = present & (words != 0), present & (~words << absent_keys != 0)
    kinds = tl.max(tl.where(keeps, KEEPS, 0).reshape(ROWS, CELL, COLUMNS), 1)
    kinds |= tl.max(tl.where(hides, HIDES, 0).reshape(ROWS, CELL, COLUMNS), 1)

    cell_counts = (tl.cdiv(shape[0], CELL), tl.cdiv(shape[1], CELL))
    store_tile(bits, index, tile[0] * COLUMNS, query, (cell_counts[1], shape[0]), tl.trans(words))
    store_tile(cells, index, tile[1] * ROWS, tile[0] * COLUMNS, cell_counts, kinds)


def pack_mask(mask: Tensor, bits: Tensor, cells: Tensor) -> None:
    axes, shape = Axes.over(mask.shape[:-2]), tuple(mask.shape[-2:])
    tiles = ceil_div(shape[0], ROWS.value * masks.CELL) * ceil_div(shape[1], COLUMNS.value * masks.CELL)
    operands = axes.term(mask), axes.matrices(bits), axes.matrices(cells)
    launch(pack_kernel, math.prod(axes.sizes) * tiles, *operands, axes.sizes, shape)

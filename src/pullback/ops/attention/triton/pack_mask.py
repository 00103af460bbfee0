"""Pack a mask as `bitmask.py` describes. A program takes a tile of the mask, and reads it once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, load_tile, store_tile, unravel
from pullback.ops.attention.common.batch_axes import Axes
from pullback.ops.attention.common.block_mask import HIDES, KEEPS, MASK_BLOCK
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

ROWS, COLUMNS = tl.constexpr(2), tl.constexpr(8)  # blocks in a tile


@triton.jit
def pullback_attn_pack_mask(
    mask: Matrices, bits: Matrices, block_mask: Matrices, sizes: tl.tuple, shape: tl.tuple
) -> None:
    QUERIES: tl.constexpr = ROWS * MASK_BLOCK
    KEYS: tl.constexpr = COLUMNS * MASK_BLOCK
    tile, matrix = unravel(tl.program_id(0), (tl.cdiv(shape[1], KEYS), tl.cdiv(shape[0], QUERIES)))
    index, query, key = unravel(matrix, sizes)[0], tile[1] * QUERIES, tile[0] * KEYS
    kept = tl.broadcast_to(load_tile(mask, index, query, key, shape, QUERIES, KEYS), [QUERIES, KEYS])
    words = tl.sum(
        kept.reshape(QUERIES, COLUMNS, MASK_BLOCK).to(tl.int32) << tl.arange(0, MASK_BLOCK)[None, None, :], 2
    )

    # Scores past the ends are neither kept nor hidden.
    present = (tl.arange(0, QUERIES) < shape[0] - query)[:, None]
    absent_keys = tl.minimum(tl.maximum(key + MASK_BLOCK * tl.arange(1, COLUMNS + 1) - shape[1], 0), MASK_BLOCK - 1)[
        None, :
    ]
    keeps, hides = present & (words != 0), present & (~words << absent_keys != 0)
    kinds = tl.max(tl.where(keeps, KEEPS, 0).reshape(ROWS, MASK_BLOCK, COLUMNS), 1)
    kinds |= tl.max(tl.where(hides, HIDES, 0).reshape(ROWS, MASK_BLOCK, COLUMNS), 1)

    block_counts = (tl.cdiv(shape[0], MASK_BLOCK), tl.cdiv(shape[1], MASK_BLOCK))
    store_tile(bits, index, tile[0] * COLUMNS, query, (block_counts[1], shape[0]), tl.trans(words))
    store_tile(block_mask, index, tile[1] * ROWS, tile[0] * COLUMNS, block_counts, kinds)


def unsupported(operation: str) -> None:
    """It packs any mask."""


def kernels(operation: str) -> list[str]:
    return [pullback_attn_pack_mask.__name__]


def pack_mask(mask: Tensor, bits: Tensor, block_mask: Tensor) -> None:
    axes, shape = Axes.over(mask.shape[:-2]), tuple(mask.shape[-2:])
    tiles = ceil_div(shape[0], ROWS.value * MASK_BLOCK.value) * ceil_div(shape[1], COLUMNS.value * MASK_BLOCK.value)
    operands = axes.term(mask), axes.matrices(bits), axes.matrices(block_mask)
    launch(pullback_attn_pack_mask, math.prod(axes.sizes) * tiles, *operands, axes.sizes, shape)

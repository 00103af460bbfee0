"""Pair biases and their gradients, laid out as tensor cores hold scores.

An MMA gives each warp 16 rows, and each of its threads two neighbouring columns of rows g and g + 8 in
every block of 8 columns. In a plain matrix these are scattered, and reaching them takes a trip through shared memory
with its barriers. In *fragment order* a tile is one contiguous run in which each thread's share is 16 bytes at a time:
loads and atomic additions go straight to its registers, and the reshapes below compile to nothing. On other hardware
the order is merely a permutation, and still right.

A matrix is stored as `[strips, strip height * columns]`, where a strip is as high as the tiles of the kernel that
reads it. It is padded with zeros to whole tiles, so no access needs a bounds check.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, load_tile, start_of_row, store_tile, unravel
from pullback.ops.attention.call import varies
from pullback.ops.attention.common.params import Setup
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div, round_up

# Atomic additions to one address take turns, and a small bias lies in too few slices of L2 to keep them all busy.
SMALL_BIAS = 2**16  # elements of a matrix
SMALL_BIAS_COPIES = 16


class Sums(NamedTuple):
    """fp32 accumulators for the gradient of a shared bias, whose total it is."""

    stack: Matrices
    copies: tl.constexpr


@triton.jit
def _fragment_pointers(
    matrices: Matrices,
    index: tl.tuple,
    corner: tl.tuple,
    STRIPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    start = start_of_row(matrices, index, corner[0] // HEIGHT) + tl.cast(corner[1], tl.int64) * HEIGHT
    strips = tl.arange(0, STRIPS).to(tl.int64) * (matrices.row // matrices.itemsize)
    return start + (strips[:, None] + tl.arange(0, HEIGHT * WIDTH)[None, :])


@triton.jit
def load_fragments(
    matrices: Matrices, index: tl.tuple, corner: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A tile that is one strip high."""
    blocks: tl.constexpr = 4 // matrices.itemsize
    run = tl.load(_fragment_pointers(matrices, index, corner, 1, HEIGHT, WIDTH))
    # [fragment, warp, g, thread of four, block of 8 columns, g or g + 8, neighbour]
    run = run.reshape(WIDTH // (8 * blocks), HEIGHT // 16, 8, 4, blocks, 2, 2)
    return run.permute(1, 5, 2, 0, 4, 3, 6).reshape(HEIGHT, WIDTH)


@triton.jit
def write_fragments(
    matrices: Matrices, index: tl.tuple, corner: tl.tuple, tile: tl.tensor, HEIGHT: tl.constexpr, ADD: tl.constexpr
) -> None:
    """Store or add a tile of one or more strips."""
    blocks: tl.constexpr = 4 // matrices.itemsize
    strips: tl.constexpr = tile.shape[0] // HEIGHT
    pointers = _fragment_pointers(matrices, index, corner, strips, HEIGHT, tile.shape[1])
    runs = tile.reshape(strips, HEIGHT // 16, 2, 8, tile.shape[1] // (8 * blocks), blocks, 4, 2)
    runs = runs.permute(0, 4, 1, 3, 6, 5, 2, 7).reshape(pointers.shape)
    if ADD:
        tl.atomic_add(pointers, runs, sem="relaxed")
    else:
        tl.store(pointers, runs)


@triton.jit
def add_to_sums(sums: Sums, index: tl.tuple, corner: tl.tuple, tile: tl.tensor, batch_group: tl.tensor) -> None:
    """Neighbouring batch groups add to different copies."""
    write_fragments(sums.stack, (batch_group % sums.copies,) + index, corner, tile, tile.shape[0], ADD=True)


@triton.jit
def _own_copy_tile(sizes: tl.tuple, shape: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    tile, matrix = unravel(tl.program_id(0), (tl.cdiv(shape[1], WIDTH), tl.cdiv(shape[0], HEIGHT)))
    return unravel(matrix, sizes)[0], tile[1] * HEIGHT, tile[0] * WIDTH


@triton.jit(do_not_specialize=["tiles"])
def pullback_attn_stage_bias(
    bias: Matrices,
    copies: tl.tuple,
    sizes: tl.tuple,
    shape: tl.tuple,
    tiles: tl.tensor,
    sums: tl.tensor | None,
    sums_size: tl.tensor | None,
    BLOCK: tl.constexpr,
    HEIGHTS: tl.constexpr,
) -> None:
    """The programs after the first `tiles` zero the `sums`, which saves the backward a launch."""
    if sums is not None and tl.program_id(0) >= tiles:
        places = (tl.program_id(0) - tiles).to(tl.int64) * (BLOCK * BLOCK) + tl.arange(0, BLOCK * BLOCK)
        tl.store(sums + places, 0, places < sums_size)
        return
    index, row, column = _own_copy_tile(sizes, shape, BLOCK, BLOCK)
    tile = load_tile(bias, index, row, column, shape, BLOCK, BLOCK)
    write_fragments(copies[0], index, (row, column), tile, HEIGHTS[0], ADD=False)
    if len(copies) > 1:
        write_fragments(copies[1], index, (column, row), tl.trans(tile), HEIGHTS[1], ADD=False)


@triton.jit
def pullback_attn_unstage_dbias(
    sums: Sums,
    dbias: Matrices,
    sizes: tl.tuple,
    shape: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    index, row, column = _own_copy_tile(sizes, shape, HEIGHT, WIDTH)
    total = load_fragments(sums.stack, (0,) + index, (row, column), HEIGHT, WIDTH)
    for copy in tl.static_range(1, sums.copies):
        total += load_fragments(sums.stack, (copy,) + index, (row, column), HEIGHT, WIDTH)
    # Triton knows only whether 16 divides the length, but 8 is enough for whole vectors.
    store_tile(dbias, index, row, column, (shape[0], shape[1] // VECTOR * VECTOR), total)


def _padded(batch: Sequence[int], shape: Sequence[int], height: int, setup: Setup) -> tuple[int, ...]:
    rows, columns = (round_up(size, setup.padding) for size in shape)
    return (*batch, rows // height, height * columns)


def _programs(sizes: Sequence[int], shape: Sequence[int], height: int, width: int) -> int:
    return math.prod(sizes) * ceil_div(shape[0], height) * ceil_div(shape[1], width)


def stage(bias: Tensor, setup: Setup, *heights: int, zeroing: Sums | None = None) -> tuple[Matrices, ...]:
    """A copy of a pair bias in strips of the first height and, given a second, one of its transpose in those."""
    axes, block, shape = setup.axes, setup.padding, tuple(bias.shape[-2:])
    batch = [bias.shape[axis] if varies(bias, axis) else 1 for axis in range(-bias.ndim, -2)]
    dtype = torch.float32 if bias.dtype == torch.float64 else bias.dtype
    copies = tuple(
        axes.matrices(setup.buffer(_padded(batch, oriented, height, setup), dtype))
        for oriented, height in zip((shape, shape[::-1]), heights, strict=False)
    )
    sizes = axes.sizes_of(copies[0])
    tiles, sums = _programs(sizes, shape, block, block), zeroing and zeroing.stack.pointer
    sums_size = None if sums is None else sums.numel()
    programs = tiles if sums_size is None else tiles + ceil_div(sums_size, block * block)
    arguments = (axes.term(bias), copies, sizes, shape, tiles, sums, sums_size, block, heights)
    launch(pullback_attn_stage_bias, programs, *arguments, num_warps=4 if block <= 64 else 8)
    return copies


def new_sums(dbias: Tensor, setup: Setup, zeroed: bool) -> Sums:
    """Accumulators for `dbias`, in the strips of bwd_dq."""
    shape = _padded(dbias.shape[:-2], dbias.shape[-2:], setup.dq_rows, setup)
    affordable = SMALL_BIAS_COPIES * math.prod(shape) <= setup.call.q.numel() // 4
    copies = SMALL_BIAS_COPIES if shape[-2] * shape[-1] < SMALL_BIAS and affordable else 1
    stack = setup.buffer((copies, *shape), torch.float32, zeroed)
    return Sums(setup.axes.stacked(stack), tl.constexpr(copies))


def unstage(sums: Sums, dbias: Tensor, setup: Setup) -> None:
    target, shape = setup.axes.matrices(dbias), tuple(dbias.shape[-2:])
    sizes, tile = setup.axes.sizes_of(target), (setup.dq_rows, min(setup.padding, 64))
    arguments = (sums, target, sizes, shape, *tile, 1 if shape[1] % 8 else 8)
    launch(pullback_attn_unstage_dbias, _programs(sizes, shape, *tile), *arguments)

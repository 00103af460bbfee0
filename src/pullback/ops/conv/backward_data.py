"""Backward-data as an implicit GEMM. `products.py` says what is multiplied; no column matrix is ever stored.

A program owns one tile of one phase's product, and walks the reads and the depth. Every pixel has one writer, so the
bits repeat. A phase with no taps writes zeros, or the bias.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._index import Index, Trace
from pullback.coords._move import Move, as_it_is
from pullback.coords._move_kernel import launch_move
from pullback.coords._operand import Operand, as_operand, load, store, tile_columns, tile_rows
from pullback.coords._program import Program, compile_map
from pullback.device_lib.matrices import dot
from pullback.ops.conv.call import Convolution
from pullback.ops.conv.layout import empty_image, is_channels_last, relaying
from pullback.ops.conv.products import Indices, Products
from pullback.ops.conv.triton.heuristics import ProductTiles, choose_products, product_tiles
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div, round_up


class Walk(NamedTuple):
    """The counts that a program needs. The tuples have an entry for each axis."""

    column_tiles: int
    depth_tiles: int
    bundles: int
    interleaved: int
    phases: tuple[int, ...]
    periods: tuple[int, ...]
    taps: tuple[int, ...]
    tf32: bool
    is_biased: bool  # Triton cannot compare an operand with None


@triton.jit
def backward_data_kernel(
    responses: Operand, weight: Operand, bias: Operand | None, image: Operand, WALK: tl.constexpr, TILES: tl.constexpr
) -> None:
    ROWS: tl.constexpr = TILES.rows
    COLUMNS: tl.constexpr = TILES.columns
    DEPTH: tl.constexpr = TILES.depth
    INTERLEAVED: tl.constexpr = WALK.interleaved
    # Programs that read the same responses run together.
    column_tile, rest = tl.program_id(0) % WALK.column_tiles, tl.program_id(0) // WALK.column_tiles
    phases, read_counts, steps = (), (), WALK.depth_tiles
    for axis in tl.static_range(len(WALK.phases)):
        phase, rest = rest % WALK.phases[axis], rest // WALK.phases[axis]
        count = tl.where(
            phase < WALK.periods[axis], (WALK.taps[axis] + WALK.periods[axis] - 1 - phase) // WALK.periods[axis], 0
        )
        phases += (phase,)
        read_counts += (count,)
        steps *= count
    bundle, row_tile = rest % WALK.bundles, rest // WALK.bundles

    rows, columns = tile_rows(row_tile, ROWS, responses.is_wide), tile_columns(column_tile, COLUMNS, False)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        depth_tile, read = step % WALK.depth_tiles, step // WALK.depth_tiles
        scalars = (bundle,) + phases
        for axis in tl.static_range(len(WALK.phases) - 1):
            scalars += (read % read_counts[axis],)
            read //= read_counts[axis]
        scalars += (read,)
        a = load(responses, (rows, tile_columns(depth_tile, DEPTH, False)) + scalars)
        b = load(weight, (tile_rows(depth_tile, DEPTH, False), columns) + scalars)
        a, b = tl.broadcast_to(a, [ROWS, DEPTH]), tl.broadcast_to(b, [DEPTH, COLUMNS])
        total = dot(a, b, total, WALK.tf32)

    if INTERLEAVED > 1:
        total = total.reshape(ROWS, COLUMNS // INTERLEAVED, INTERLEAVED).permute(0, 2, 1)
        total = total.reshape(ROWS * INTERLEAVED, COLUMNS // INTERLEAVED)
    rows = tile_rows(row_tile, ROWS * INTERLEAVED, image.is_wide)
    columns = tile_columns(column_tile, COLUMNS // INTERLEAVED, False)
    if WALK.is_biased:
        total += load(bias, (rows, columns, bundle)).to(tl.float32)
    store(image, (rows, columns, bundle) + phases, total.to(image.pointer.dtype.element_ty))


def _loads_vectors(tensor: Tensor, program: Program) -> bool:
    return max(program.vectors[:2]) * tensor.itemsize >= 16


def _weight_operand(weight: Tensor, products: Products, tiles: ProductTiles) -> Operand:
    """The weight itself if it can be read in vectors; or else a copy, with its zeros written out."""
    depth, columns = round_up(products.depth, tiles.depth), round_up(products.columns, tiles.columns)

    def in_original(trace: Trace, k: Index, column: Index, bundle: Index, *rest: Index) -> Indices:
        return products.in_weight(trace, k, column, bundle, *products.taps_of(rest))

    def in_copy(trace: Trace, k: Index, column: Index, bundle: Index, *rest: Index) -> Indices:
        return bundle, k, *products.taps_of(rest), column

    def for_copy(trace: Trace, bundle: Index, k: Index, *rest: Index) -> Indices:
        return products.in_weight(trace, k, rest[-1], bundle, *rest[:-1])

    program = compile_map(weight, (depth, columns, *products.scalars), in_original)
    if _loads_vectors(weight, program) and products.bundled == 1:
        return as_operand(weight, program)
    copy = empty(weight, (products.bundles, products.depth, *products.taps, round_up(products.columns, 8)))
    launch_move(weight, copy, Move(copy.shape[:-1], copy.shape[-1:], for_copy, as_it_is))
    return as_operand(copy, compile_map(copy, (depth, columns, *products.scalars), in_copy))


def multiply(call: Convolution, allows_tf32: bool) -> None:
    image, responses = call.image, call.responses
    products = choose_products(call, is_channels_last(image))
    tiles = product_tiles(products, image.itemsize, current_gpu())
    column_tiles, depth_tiles = ceil_div(products.columns, tiles.columns), ceil_div(products.depth, tiles.depth)
    counts = products.bundles, products.interleaved, products.phases, products.periods, products.taps
    walk = Walk(column_tiles, depth_tiles, *counts, allows_tf32 and image.dtype == torch.float32, call.bias is not None)
    stored_columns = column_tiles * tiles.columns // products.interleaved

    weight, bias = _weight_operand(call.weight, products, tiles), None
    if call.bias is not None:
        bias = as_operand(call.bias, compile_map(call.bias, (1, stored_columns, products.bundles), products.in_bias))

    def reading(tensor: Tensor, samples: range) -> Program:
        sizes = (math.prod(products.rows(len(samples))) + 1, depth_tiles * tiles.depth, *products.scalars)
        return compile_map(tensor, sizes, lambda trace, *at: products.in_responses(trace, samples, *at))

    def launch_for(source: Tensor, program: Program, samples: range) -> None:
        rows = math.prod(products.rows(len(samples)))
        sizes = (rows * products.interleaved + 1, stored_columns, products.bundles, *products.phases)
        writing = compile_map(image, sizes, lambda trace, *at: products.in_image(trace, samples, *at))
        target = as_operand(image, writing, axis=int(products.channels_last))
        programs = ceil_div(rows, tiles.rows) * column_tiles * products.bundles * math.prod(products.phases)
        arguments = as_operand(source, program), weight, bias, target, walk, tiles
        launch(backward_data_kernel, programs, *arguments, num_warps=tiles.warps, num_stages=tiles.stages)

    # A shifted row of pixels cannot be read in vectors. So channels-first responses are copied channels-last, as many
    # samples at a time as fit in the size of an fp32 image.
    samples, direct = len(image), reading(responses, range(len(image)))
    at_once = min(4 * image.numel() // (responses[0].numel() * responses.itemsize), samples)
    if _loads_vectors(responses, direct) or is_channels_last(responses) or at_once == 0 or products.depth % 2:
        launch_for(responses, direct, range(samples))
        return
    at_once = ceil_div(samples, ceil_div(samples, at_once))
    copy = empty_image(responses, (at_once, *responses.shape[1:]), channels_last=True)
    for first in range(0, samples, at_once):
        own = range(first, min(first + at_once, samples))
        launch_move(responses, copy, relaying((len(own), *responses.shape[1:]), first))
        launch_for(copy, reading(copy, range(len(own))), own)

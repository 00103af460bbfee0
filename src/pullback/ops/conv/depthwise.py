"""A depthwise layer's forward and backward-data, which are one stencil.

    target[pixel, channel] = bias[channel] + sum(source[pixel, read, channel] * weight[read, channel] for each read)

A program owns a tile of pixels and channels, over a block of rows (see `stencils.py`). It multiplies in fp32.
"""

import math

import torch
import triton
import triton.language as tl

from pullback.coords._index import Index, Trace
from pullback.coords._move import Move, as_it_is
from pullback.coords._move_kernel import launch_move
from pullback.coords._operand import Operand, load, tile_columns, tile_rows
from pullback.ops.conv.call import IMAGE, Convolution
from pullback.ops.conv.geometry import Cells
from pullback.ops.conv.layout import is_channels_last
from pullback.ops.conv.products import Indices
from pullback.ops.conv.staging import in_layout
from pullback.ops.conv.stencils import Stencil, load_block, open_rows, store_row
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div


@triton.jit(do_not_specialize=["source_rows", "source_stride", "target_rows", "target_stride", "channel_tiles"])
def depthwise_kernel(
    source: Operand,
    source_rows: tl.tensor,
    source_stride: tl.tensor,
    target: Operand,
    target_rows: tl.tensor,
    target_stride: tl.tensor,
    weight: Operand,
    bias: Operand | None,
    channel_tiles: tl.tensor,
    BIASED: tl.constexpr,
    READS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    PIXELS: tl.constexpr = TILES.pixels
    CHANNELS: tl.constexpr = TILES.channels
    ROWS: tl.constexpr = BLOCK.rows
    TAPS: tl.constexpr = BLOCK.taps
    blocks = tl.cdiv(target_rows, ROWS)
    block, tile = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    pixels = tile_rows(tile // channel_tiles, PIXELS, source.is_wide or target.is_wide)
    channels = tile_columns(tile % channel_tiles, CHANNELS, False)

    start = tl.zeros([PIXELS, CHANNELS], tl.float32)
    if BIASED:
        start += load(bias, (pixels, channels)).to(tl.float32)
    totals = ()
    for _ in tl.static_range(ROWS):
        totals += (start,)

    for read in range(READS):
        rows = open_rows(source, (pixels, channels, read), source_rows, source_stride)
        values = load_block(rows, block, BLOCK, source.is_turned)
        for tap in tl.static_range(TAPS):
            factor = load(weight, (pixels, channels, read, tap))
            advanced = ()
            for row in tl.static_range(ROWS):
                if BLOCK.partners[tap * ROWS + row] < 0:
                    advanced += (totals[row],)
                else:
                    advanced += (totals[row] + factor * values[BLOCK.partners[tap * ROWS + row]],)
            totals = advanced

    results = open_rows(target, (pixels, channels), target_rows, target_stride)
    for row in tl.static_range(ROWS):
        store_row(results, block * ROWS + row, totals[row], target.is_turned)


def depthwise(call: Convolution, made: int) -> None:
    is_backward = made == IMAGE
    source, target = (call.responses, call.image) if is_backward else (call.image, call.responses)
    stencil = Stencil.of(call, is_channels_last(target), made)
    source, tiles = in_layout(source, stencil.channels_last), stencil.tiles
    all_cells = [Cells.of(axis) for axis in stencil.walked]
    extents = [len(target), *(axis.pixels if is_backward else axis.positions for axis in stencil.walked)]
    reads = [cells.reads if is_backward else cells.axis.taps for cells in all_cells]
    slots = [cells.slots if is_backward else 1 for cells in all_cells]

    def in_source(trace: Trace, pixel: Index, channel: Index, read: Index) -> Indices:
        sample, *own = trace.digits(pixel, extents)
        others = [
            cells.position(cells.cell_and_slot(trace, at)[0], step) if is_backward else cells.axis.pixel(at, step)
            for cells, at, step in zip(all_cells, own, trace.digits(read, reads), strict=True)
        ]
        return sample, channel, *stencil.joined(others)

    def in_target(trace: Trace, pixel: Index, channel: Index) -> Indices:
        sample, *own = trace.digits(pixel, extents)
        return sample, channel, *stencil.joined(own)

    def for_copy(trace: Trace, read: Index, tap: Index, *rest: Index) -> Indices:
        steps = zip(all_cells, rest, trace.digits(read, reads), strict=False)
        taps = [cells.tap(trace, slot, step) if is_backward else step for cells, slot, step in steps]
        return rest[-1], 0, *stencil.joined(taps, tap)

    def in_copy(trace: Trace, pixel: Index, channel: Index, read: Index, tap: Index) -> Indices:
        if math.prod(slots) == 1:
            return read, tap, *[0] * len(slots), channel
        own = zip(all_cells, trace.digits(pixel, extents)[1:], strict=True)
        return read, tap, *(cells.cell_and_slot(trace, at)[1] for cells, at in own), channel

    copy = empty(source, (math.prod(reads), stencil.unrolled.taps, *slots, call.groups), torch.float32)
    launch_move(call.weight, copy, Move(copy.shape[:-1], copy.shape[-1:], for_copy, as_it_is))
    bias = None
    if call.bias is not None:
        bias = stencil.operand(call.bias, extents, (), lambda trace, pixel, channel: [channel], is_image=False)
    block, channel_tiles = stencil.block(of_pixels=is_backward), ceil_div(call.groups, tiles.channels)
    launch(
        depthwise_kernel,
        ceil_div(math.prod(extents), tiles.pixels) * channel_tiles * ceil_div(stencil.rows_of(target)[0], block.rows),
        *(stencil.operand(source, extents, copy.shape[:1], in_source), *stencil.rows_of(source)),
        *(stencil.operand(target, extents, (), in_target), *stencil.rows_of(target)),
        stencil.operand(copy, extents, copy.shape[:2], in_copy, is_image=False),
        *(bias, channel_tiles, bias is not None, len(copy), block, tiles),
        num_warps=tiles.warps,
        num_stages=1,
    )

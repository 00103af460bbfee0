"""A depthwise layer's fprop and dgrad, which are one stencil.

    target[pixel, channel] = bias[channel] + sum(source[pixel, tap, channel] * weight[tap, channel] for each tap)

A program computes a tile of pixels and channels, for a block of rows (see `stencil.py`). It uses fp32 FMAs, and no
tensor cores.
"""

import math

import torch
import triton
import triton.language as tl

from pullback.coords._copy import Copy, identity
from pullback.coords._index import Index, Indices, Trace
from pullback.coords._triton.copy import copy
from pullback.coords._triton.operand import Operand, load, tile_columns, tile_rows
from pullback.device_lib.tuples import repeated
from pullback.ops.conv.call import DGRAD, Convolution
from pullback.ops.conv.geometry import SubPixel
from pullback.ops.conv.triton.heuristics import DepthwiseConfig
from pullback.ops.conv.triton.stencil import Stencil, load_block, locate_rows, store_row
from pullback.ops.conv.triton.transpose import in_format
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div


@triton.jit(do_not_specialize=["source_rows", "source_stride", "target_rows", "target_stride", "channel_tiles"])
def pullback_conv_depthwise(
    source: Operand,
    source_rows: tl.tensor,
    source_stride: tl.tensor,
    target: Operand,
    target_rows: tl.tensor,
    target_stride: tl.tensor,
    weight: Operand,
    bias: Operand | None,
    channel_tiles: tl.tensor,
    HAS_BIAS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    PIXELS: tl.constexpr = CONFIG.pixels
    CHANNELS: tl.constexpr = CONFIG.channels
    ROWS: tl.constexpr = BLOCK.rows
    KERNEL_SIZE: tl.constexpr = BLOCK.kernel_size
    blocks = tl.cdiv(target_rows, ROWS)
    block, tile = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    pixels = tile_rows(tile // channel_tiles, PIXELS, source.is_int64 or target.is_int64)
    channels = tile_columns(tile % channel_tiles, CHANNELS, False)

    start = tl.zeros([PIXELS, CHANNELS], tl.float32)
    if HAS_BIAS:
        start += load(bias, (pixels, channels)).to(target.pointer.dtype.element_ty).to(tl.float32)
    totals = repeated(start, ROWS)

    for step in range(STEPS):
        rows = locate_rows(source, (pixels, channels, step), source_rows, source_stride)
        values = load_block(rows, block, BLOCK, source.is_transposed)
        for tap in tl.static_range(KERNEL_SIZE):
            factor = load(weight, (pixels, channels, step, tap))
            updated = ()
            for row in tl.static_range(ROWS):
                if BLOCK.reads[tap * ROWS + row] < 0:
                    updated += (totals[row],)
                else:
                    updated += (totals[row] + factor * values[BLOCK.reads[tap * ROWS + row]],)
            totals = updated

    results = locate_rows(target, (pixels, channels), target_rows, target_stride)
    for row in tl.static_range(ROWS):
        store_row(results, block * ROWS + row, totals[row], target.is_transposed)


def depthwise(call: Convolution, kind: int, config: DepthwiseConfig) -> None:
    is_dgrad = kind == DGRAD
    source, target = (call.output, call.input) if is_dgrad else (call.input, call.output)
    stencil = Stencil.of(call, kind, config)
    source = in_format(source, stencil.channels_last)
    splits = [SubPixel.of(axis) for axis in stencil.looped]
    extents = [len(target), *(axis.input_size if is_dgrad else axis.output_size for axis in stencil.looped)]
    steps = [split.steps if is_dgrad else split.axis.kernel_size for split in splits]
    cell_sizes = [split.cell_size if is_dgrad else 1 for split in splits]

    def in_source(trace: Trace, pixel: Index, channel: Index, step: Index) -> Indices:
        sample, *own = trace.digits(pixel, extents)
        others = [
            split.output_index(split.cell_and_offset(trace, at)[0], by) if is_dgrad else split.axis.input_index(at, by)
            for split, at, by in zip(splits, own, trace.digits(step, steps), strict=True)
        ]
        return sample, channel, *stencil.joined(others)

    def in_target(trace: Trace, pixel: Index, channel: Index) -> Indices:
        sample, *own = trace.digits(pixel, extents)
        return sample, channel, *stencil.joined(own)

    def to_pack(trace: Trace, step: Index, tap: Index, *rest: Index) -> Indices:
        triples = zip(splits, rest, trace.digits(step, steps), strict=False)
        taps = [split.tap(trace, offset, at) if is_dgrad else at for split, offset, at in triples]
        return rest[-1], 0, *stencil.joined(taps, tap)

    def in_packed(trace: Trace, pixel: Index, channel: Index, step: Index, tap: Index) -> Indices:
        if math.prod(cell_sizes) == 1:
            return step, tap, *[0] * len(cell_sizes), channel
        own = zip(splits, trace.digits(pixel, extents)[1:], strict=True)
        return step, tap, *(split.cell_and_offset(trace, at)[1] for split, at in own), channel

    packed = empty(source, (math.prod(steps), stencil.unrolled.kernel_size, *cell_sizes, call.groups), torch.float32)
    packing = Copy(packed.shape[:-1], packed.shape[-1:], to_pack, identity)
    copy(call.weight, packed, packing, rounds_like=None if call.weight.dtype == source.dtype else source)
    bias = None
    if call.bias is not None:
        bias = stencil.operand(call.bias, extents, (), lambda trace, pixel, channel: [channel], has_rows=False)
    block, channel_tiles = stencil.block(of_input=is_dgrad), ceil_div(call.groups, config.channels)
    launch(
        pullback_conv_depthwise,
        ceil_div(math.prod(extents), config.pixels) * channel_tiles * ceil_div(stencil.rows_of(target)[0], block.rows),
        *(stencil.operand(source, extents, packed.shape[:1], in_source), *stencil.rows_of(source)),
        *(stencil.operand(target, extents, (), in_target), *stencil.rows_of(target)),
        stencil.operand(packed, extents, packed.shape[:2], in_packed, has_rows=False),
        *(bias, channel_tiles, bias is not None, len(packed), block, config),
        num_warps=config.warps,
        num_stages=1,
    )

"""A depthwise layer's wgrad, with its bias's gradient.

    dweight[channel, tap] = sum(doutput[pixel, channel] * input[pixel, tap, channel] for each output pixel)
    dbias[channel] = sum(doutput[pixel, channel] for each output pixel)

A program accumulates a tile of channels, for as many taps as its registers hold. The pixels are split over programs, as
in split-K, and a second kernel adds the partial sums in a fixed order, so the result is deterministic.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._index import Index, Indices, Trace
from pullback.coords._triton.operand import Operand, store, tile_columns, tile_rows
from pullback.device_lib.splits import sum_splits
from pullback.device_lib.tuples import repeated
from pullback.ops.conv.call import WGRAD, Convolution
from pullback.ops.conv.triton.heuristics import DepthwiseConfig
from pullback.ops.conv.triton.stencil import Stencil, load_block, load_row, locate_rows
from pullback.ops.conv.triton.transpose import in_format
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div

MOST_ACCUMULATORS = 16  # tiles, in a program's registers
PROGRAMS_PER_SM = 8
SUM_ROWS, SUM_COLUMNS = tl.constexpr(256), tl.constexpr(16)  # each step of the sum waits for memory, so tiles are tall

_SIZES = ["input_rows", "input_stride", "doutput_rows", "doutput_stride", "channel_tiles", "pixel_tiles", "splits"]


@triton.jit(do_not_specialize=_SIZES)
def pullback_conv_depthwise_wgrad(
    input: Operand,
    input_rows: tl.tensor,
    input_stride: tl.tensor,
    doutput: Operand,
    doutput_rows: tl.tensor,
    doutput_stride: tl.tensor,
    partials: Operand,
    bias_partials: Operand | None,
    channel_tiles: tl.tensor,
    pixel_tiles: tl.tensor,
    splits: tl.tensor,
    HAS_BIAS: tl.constexpr,  # Triton 3.6 cannot ask whether an `Operand` is None
    STEP_GROUPS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A program takes `STEPS` taps of the looped axes, and all those of the unrolled one."""
    PIXELS: tl.constexpr = CONFIG.pixels
    CHANNELS: tl.constexpr = CONFIG.channels
    ROWS: tl.constexpr = BLOCK.rows
    KERNEL_SIZE: tl.constexpr = BLOCK.kernel_size
    channels, rest = tile_columns(tl.program_id(0) % channel_tiles, CHANNELS, False), tl.program_id(0) // channel_tiles
    # Programs that read the same pixels run together, and share them in L2.
    split, first_step = rest // STEP_GROUPS, rest % STEP_GROUPS * STEPS
    blocks = tl.cdiv(doutput_rows, ROWS)

    totals = repeated(tl.zeros([PIXELS, CHANNELS], tl.float32), STEPS * KERNEL_SIZE)
    bias_total = tl.zeros([PIXELS, CHANNELS], tl.float32)
    for work_tile in range(split, pixel_tiles * blocks, splits):
        block, pixels = work_tile % blocks, tile_rows(work_tile // blocks, PIXELS, input.is_int64 or doutput.is_int64)
        own_rows = locate_rows(doutput, (pixels, channels), doutput_rows, doutput_stride)
        gradients = ()
        for row in tl.static_range(ROWS):
            gradients += (load_row(own_rows, block * ROWS + row, doutput.is_transposed),)
            if HAS_BIAS:
                bias_total += gradients[row]
        updated = ()
        for step in tl.static_range(STEPS):
            rows = locate_rows(input, (pixels, channels, first_step + step), input_rows, input_stride)
            values = load_block(rows, block, BLOCK, input.is_transposed)
            for tap in tl.static_range(KERNEL_SIZE):
                total = totals[step * KERNEL_SIZE + tap]
                for row in tl.static_range(ROWS):
                    total += gradients[row] * values[BLOCK.reads[tap * ROWS + row]]
                updated += (total,)
        totals = updated

    for step in tl.static_range(STEPS):
        for tap in tl.static_range(KERNEL_SIZE):
            store(
                partials,
                (0, channels, split, first_step + step, tap),
                tl.sum(totals[step * KERNEL_SIZE + tap], 0, keep_dims=True),
            )
    if HAS_BIAS:  # noqa: SIM102 (this one is settled when compiling)
        if first_step == 0:
            store(bias_partials, (0, channels, split), tl.sum(bias_total, 0, keep_dims=True))


@triton.jit
def _add_splits(partials: tl.tensor, result: tl.tensor, size: tl.tensor, splits: tl.tensor, tile: tl.tensor) -> None:
    columns = tile.to(tl.int64) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
    tl.store(result + columns, sum_splits(partials + columns, columns < size, splits, size, SUM_ROWS), columns < size)


@triton.jit(do_not_specialize=["channels", "size", "splits"])
def pullback_conv_depthwise_wgrad_sum(
    partials: tl.tensor,
    dweight: tl.tensor,
    bias_partials: tl.tensor | None,
    dbias: tl.tensor | None,
    channels: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
) -> None:
    """All four are dense. With one input channel to a group, both memory formats order a weight alike."""
    tile, weight_tiles = tl.program_id(0), tl.cdiv(size, SUM_COLUMNS)
    if tile < weight_tiles:
        _add_splits(partials, dweight, size, splits, tile)
    elif dbias is not None:
        _add_splits(bias_partials, dbias, channels, splits, tile - weight_tiles)


def depthwise_wgrad(call: Convolution, config: DepthwiseConfig) -> None:
    stencil = Stencil.of(call, WGRAD, config)
    input, doutput = call.input, in_format(call.output, stencil.channels_last)
    extents = [len(input), *(axis.output_size for axis in stencil.looped)]
    kernel_size = [axis.kernel_size for axis in stencil.looped]
    block = stencil.block(of_input=False)
    step_groups = ceil_div(math.prod(kernel_size), min(max(MOST_ACCUMULATORS // block.kernel_size, 1), 9))
    steps = ceil_div(math.prod(kernel_size), step_groups)

    def in_input(trace: Trace, pixel: Index, channel: Index, step: Index) -> Indices:
        sample, *own = trace.digits(pixel, extents)
        triples = zip(stencil.looped, own, trace.digits(step, kernel_size), strict=True)
        return sample, channel, *stencil.joined([axis.input_index(at, tap) for axis, at, tap in triples])

    def in_output(trace: Trace, pixel: Index, channel: Index) -> Indices:
        sample, *own = trace.digits(pixel, extents)
        return sample, channel, *stencil.joined(own)

    def in_partials(trace: Trace, _: Index, channel: Index, split: Index, step: Index, tap: Index) -> Indices:
        return split, channel, 0, *stencil.joined(trace.digits(step, kernel_size), tap)

    channel_tiles, pixel_tiles = ceil_div(call.groups, config.channels), ceil_div(math.prod(extents), config.pixels)
    work_tiles = pixel_tiles * ceil_div(stencil.unrolled.output_size, block.rows)
    splits = min(ceil_div(PROGRAMS_PER_SM * current_gpu().sms, channel_tiles * step_groups), work_tiles)
    partials = empty(input, (splits, *call.weight.shape), torch.float32)
    bias_partials = in_bias_partials = None
    if call.bias is not None:
        bias_partials = empty(input, (splits, call.groups), torch.float32)
        in_bias_partials = stencil.operand(
            bias_partials, (), (splits,), lambda trace, _, channel, split: (split, channel), has_rows=False
        )
    launch(
        pullback_conv_depthwise_wgrad,
        channel_tiles * splits * step_groups,
        *(stencil.operand(input, extents, [steps * step_groups], in_input), *stencil.rows_of(input)),
        *(stencil.operand(doutput, extents, (), in_output), *stencil.rows_of(doutput)),
        stencil.operand(partials, (), (splits, steps * step_groups, block.kernel_size), in_partials, has_rows=False),
        in_bias_partials,
        *(channel_tiles, pixel_tiles, splits, call.bias is not None, step_groups, steps, block, config),
        num_warps=config.warps,
        num_stages=1,
    )
    add_splits(call, partials, bias_partials)


def add_splits(call: Convolution, partials: Any, bias_partials: Tensor | None) -> None:
    """Into the call's weight and bias."""
    programs = sum(ceil_div(own.numel(), SUM_COLUMNS.value) for own in (call.weight, call.bias) if own is not None)
    sums = partials, call.weight, bias_partials, call.bias
    launch(pullback_conv_depthwise_wgrad_sum, programs, *sums, call.groups, call.weight.numel(), partials.shape[0])

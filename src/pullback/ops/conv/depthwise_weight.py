"""A depthwise layer's weight gradient.

    dweight[channel, tap] = sum(responses[position, channel] * image[position, tap, channel] for each position)

A program owns some channels and as many taps as its registers hold, and walks a share of the positions. The shares
are then added in order, so the bits repeat.
"""

import math

import torch
import triton
import triton.language as tl

from pullback.coords._index import Index, Trace
from pullback.coords._operand import Operand, store, tile_columns, tile_rows
from pullback.ops.conv.call import WEIGHT, Convolution
from pullback.ops.conv.layout import is_channels_last
from pullback.ops.conv.products import Indices
from pullback.ops.conv.staging import in_layout
from pullback.ops.conv.stencils import Stencil, load_block, load_row, open_rows
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div

MOST_SUMS = 16  # that a thread keeps
PROGRAMS_PER_PROCESSOR = 8

_SIZES = ["image_rows", "image_stride", "response_rows", "response_stride", "channel_tiles", "position_tiles", "shares"]


@triton.jit(do_not_specialize=_SIZES)
def depthwise_weight_kernel(
    image: Operand,
    image_rows: tl.tensor,
    image_stride: tl.tensor,
    responses: Operand,
    response_rows: tl.tensor,
    response_stride: tl.tensor,
    sums: Operand,
    channel_tiles: tl.tensor,
    position_tiles: tl.tensor,
    shares: tl.tensor,
    READ_GROUPS: tl.constexpr,
    READS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """`READS` is the count of walked taps for each program."""
    PIXELS: tl.constexpr = TILES.pixels
    CHANNELS: tl.constexpr = TILES.channels
    ROWS: tl.constexpr = BLOCK.rows
    TAPS: tl.constexpr = BLOCK.taps
    channels, rest = tile_columns(tl.program_id(0) % channel_tiles, CHANNELS, False), tl.program_id(0) // channel_tiles
    # Programs that read the same positions run together.
    share, first_read = rest // READ_GROUPS, rest % READ_GROUPS * READS
    blocks = tl.cdiv(response_rows, ROWS)

    totals = ()
    for _ in tl.static_range(READS * TAPS):
        totals += (tl.zeros([PIXELS, CHANNELS], tl.float32),)
    for job in range(share, position_tiles * blocks, shares):
        block, positions = job % blocks, tile_rows(job // blocks, PIXELS, image.is_wide or responses.is_wide)
        own_rows = open_rows(responses, (positions, channels), response_rows, response_stride)
        gradients = ()
        for row in tl.static_range(ROWS):
            gradients += (load_row(own_rows, block * ROWS + row, responses.is_turned),)
        advanced = ()
        for read in tl.static_range(READS):
            rows = open_rows(image, (positions, channels, first_read + read), image_rows, image_stride)
            values = load_block(rows, block, BLOCK, image.is_turned)
            for tap in tl.static_range(TAPS):
                total = totals[read * TAPS + tap]
                for row in tl.static_range(ROWS):
                    total += gradients[row] * values[BLOCK.partners[tap * ROWS + row]]
                advanced += (total,)
        totals = advanced

    for read in tl.static_range(READS):
        for tap in tl.static_range(TAPS):
            store(
                sums, (0, channels, share, first_read + read, tap), tl.sum(totals[read * TAPS + tap], 0, keep_dims=True)
            )


def depthwise_weight(call: Convolution) -> None:
    stencil = Stencil.of(call, is_channels_last(call.image), WEIGHT)
    image, responses, tiles = call.image, in_layout(call.responses, stencil.channels_last), stencil.tiles
    extents, taps = [len(image), *(axis.positions for axis in stencil.walked)], [axis.taps for axis in stencil.walked]
    block = stencil.block(of_pixels=False)
    read_groups = ceil_div(math.prod(taps), min(max(MOST_SUMS // block.taps, 1), 9))
    reads = ceil_div(math.prod(taps), read_groups)

    def in_image(trace: Trace, position: Index, channel: Index, read: Index) -> Indices:
        sample, *own = trace.digits(position, extents)
        steps = zip(stencil.walked, own, trace.digits(read, taps), strict=True)
        return sample, channel, *stencil.joined([axis.pixel(at, tap) for axis, at, tap in steps])

    def in_responses(trace: Trace, position: Index, channel: Index) -> Indices:
        sample, *own = trace.digits(position, extents)
        return sample, channel, *stencil.joined(own)

    def in_sums(trace: Trace, _: Index, channel: Index, share: Index, read: Index, tap: Index) -> Indices:
        return share, channel, 0, *stencil.joined(trace.digits(read, taps), tap)

    channel_tiles, position_tiles = ceil_div(call.groups, tiles.channels), ceil_div(math.prod(extents), tiles.pixels)
    jobs = position_tiles * ceil_div(stencil.unrolled.positions, block.rows)
    shares = min(ceil_div(PROGRAMS_PER_PROCESSOR * current_gpu().sms, channel_tiles * read_groups), jobs)
    sums = empty(image, (shares, *call.weight.shape), torch.float32)
    launch(
        depthwise_weight_kernel,
        channel_tiles * shares * read_groups,
        *(stencil.operand(image, extents, [reads * read_groups], in_image), *stencil.rows_of(image)),
        *(stencil.operand(responses, extents, (), in_responses), *stencil.rows_of(responses)),
        stencil.operand(sums, (), (shares, reads * read_groups, block.taps), in_sums, is_image=False),
        *(channel_tiles, position_tiles, shares, read_groups, reads, block, tiles),
        num_warps=tiles.warps,
        num_stages=1,
    )
    call.weight.copy_(sums.sum(0))

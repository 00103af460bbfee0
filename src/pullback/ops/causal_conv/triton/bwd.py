"""The backward, which reads x and the output's gradient once, and gives all three gradients.

    d[t] = dout[t] * silu'(sum[t])
    dx[t] = sum(weight[k] * d[t + (width - 1) - k])
    dweight[k] = sum(d[t] * x[t - (width - 1) + k] over t)
    dbias = sum(d[t] over t)

The tokens of a tile of channels are split over programs, as in split-K. A second kernel adds their partial sums in
order, so the result is deterministic.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.exponentials import sigmoid
from pullback.device_lib.splits import sum_splits
from pullback.device_lib.strided import Strided, strided
from pullback.device_lib.tuples import repeated
from pullback.ops.causal_conv.call import CausalConvolution, empty_like_sequence
from pullback.ops.causal_conv.triton.heuristics import WARPS, Config
from pullback.ops.causal_conv.triton.runs import (
    Operands,
    grid_kernel,
    grid_of,
    if_visible,
    load_filter,
    load_inputs,
    load_run,
    operands_of,
    place_of,
    store_run,
    traits_of,
    weighted_sum,
)
from pullback.ops.conv.memory_format import is_channels_last
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div

SPLITS_AT_ONCE, CHANNELS_AT_ONCE = tl.constexpr(32), tl.constexpr(32)


@triton.jit
def _through_activation(
    douts: tl.tuple, taps: tl.tuple, xs: tl.tuple, documents: tl.tuple, TRAITS: tl.constexpr
) -> tl.tuple:
    dsums = ()
    for token in tl.static_range(len(douts)):
        dsum = douts[token]
        if TRAITS.silu:
            total = weighted_sum(taps, xs, documents, token)
            gate = sigmoid(total)
            dsum *= gate * (1 + total * (1 - gate))
        dsums += (if_visible(dsum, documents, token + TRAITS.width - 1, token + TRAITS.width - 1),)
    return dsums


@grid_kernel
def pullback_causal_conv_bwd(
    operands: Operands,
    dout: Strided,
    dx: Strided,
    partials: tl.tensor,
    channel_count: tl.tensor,
    length: tl.tensor,
    channel_tiles: tl.tensor,
    work_tiles: tl.tensor,
    splits: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TRAITS.width
    REACH: tl.constexpr = WIDTH - 1
    TOKENS: tl.constexpr = TRAITS.tokens
    split, channel_tile = tl.program_id(0) // channel_tiles, tl.program_id(0) % channel_tiles
    first = place_of(channel_tile, split, channel_count, length, TRAITS)
    taps = load_filter(operands.weight, operands.bias, first.channels, first.is_channel, WIDTH)
    totals = repeated(tl.zeros([first.channels.shape[0], first.firsts.shape[1]], tl.float32), WIDTH + 1)

    for work_tile in range(split, work_tiles, splits):
        place = place_of(channel_tile, work_tile, channel_count, length, TRAITS)
        xs, documents = load_inputs(operands, place, REACH, TRAITS)
        dsums = _through_activation(load_run(dout, place, 0, REACH, TRAITS), taps, xs, documents, TRAITS)
        results = ()
        for token in tl.static_range(TOKENS):
            result = taps[REACH] * dsums[token]
            for ahead in tl.static_range(1, WIDTH):
                result += taps[REACH - ahead] * if_visible(
                    dsums[token + ahead], documents, token + REACH + ahead, token + REACH
                )
            results += (result,)
        store_run(dx, place, results, TRAITS)

        updated = ()
        for tap in tl.static_range(WIDTH + 1):
            total = totals[tap]
            for token in tl.static_range(TOKENS):
                if tap == WIDTH:
                    total += dsums[token]
                else:
                    total += if_visible(dsums[token] * xs[token + tap], documents, token + REACH, token + tap)
            updated += (total,)
        totals = updated

    for tap in tl.static_range(WIDTH + 1):
        pointers = partials + (split.to(tl.int64) * (WIDTH + 1) + tap) * channel_count + first.channels
        tl.store(pointers, tl.sum(totals[tap], 1, keep_dims=True), first.is_channel)


@triton.jit(do_not_specialize=["channel_count", "splits"])
def pullback_causal_conv_bwd_reduce(
    partials: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor | None,
    channel_count: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    tap = tl.program_id(0) % (WIDTH + 1)
    channels = (tl.program_id(0) // (WIDTH + 1)).to(tl.int64) * CHANNELS_AT_ONCE + tl.arange(0, CHANNELS_AT_ONCE)
    row = channel_count.to(tl.int64)
    total = sum_splits(partials + tap * row + channels, channels < row, splits, (WIDTH + 1) * row, SPLITS_AT_ONCE)
    tl.store(dweight + channels * WIDTH + tap, total, (channels < channel_count) & (tap < WIDTH))
    if dbias is not None:
        tl.store(dbias + channels, total, (channels < channel_count) & (tap == WIDTH))


def backward(call: CausalConvolution, dout: Tensor, results: Sequence[Tensor], config: Config) -> None:
    (dx, dweight, *dbias), (channels, width) = results, call.weight.shape
    if is_channels_last(dout) != config.channels_last:
        dout = empty_like_sequence(call.x).copy_(dout)
    grid = grid_of(call.x, config)
    partials = empty(dx, (grid.splits, width + 1, channels), torch.float32)
    arguments = operands_of(call), strided(dout), strided(dx), partials, *grid, traits_of(call, config, dout, dx)
    launch(pullback_causal_conv_bwd, grid.channel_tiles * grid.splits, *arguments, num_warps=WARPS, num_stages=1)
    programs = ceil_div(channels, CHANNELS_AT_ONCE.value) * (width + 1)
    launch(
        pullback_causal_conv_bwd_reduce,
        programs,
        partials,
        dweight,
        dbias[0] if dbias else None,
        channels,
        grid.splits,
        width,
    )

"""The forward.

out[t] = silu(bias + sum(weight[k] * x[t - (width - 1) + k] for each tap k that lies in t's document))
"""

import triton.language as tl
from torch import Tensor

from pullback.device_lib.exponentials import sigmoid
from pullback.device_lib.strided import Strided, strided
from pullback.ops.causal_conv.call import CausalConvolution
from pullback.ops.causal_conv.triton.heuristics import WARPS, Config
from pullback.ops.causal_conv.triton.runs import (
    Operands,
    grid_kernel,
    grid_of,
    if_visible,
    load_filter,
    load_inputs,
    operands_of,
    place_of,
    store_run,
    traits_of,
    weighted_sum,
)
from pullback.runtime.launch import launch


@grid_kernel
def pullback_causal_conv_fwd(
    operands: Operands,
    out: Strided,
    channel_count: tl.tensor,
    length: tl.tensor,
    channel_tiles: tl.tensor,
    work_tiles: tl.tensor,
    splits: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    REACH: tl.constexpr = TRAITS.width - 1
    TOKENS: tl.constexpr = TRAITS.tokens
    split, channel_tile = tl.program_id(0) // channel_tiles, tl.program_id(0) % channel_tiles
    first = place_of(channel_tile, split, channel_count, length, TRAITS)
    taps = load_filter(operands.weight, operands.bias, first.channels, first.is_channel, TRAITS.width)
    for work_tile in range(split, work_tiles, splits):
        place = place_of(channel_tile, work_tile, channel_count, length, TRAITS)
        xs, documents = load_inputs(operands, place, 0, TRAITS)
        results = ()
        for token in tl.static_range(TOKENS):
            total = weighted_sum(taps, xs, documents, token)
            if TRAITS.silu:
                total *= sigmoid(total)
            results += (if_visible(total, documents, token + REACH, token + REACH),)
        store_run(out, place, results, TRAITS)


def forward(call: CausalConvolution, out: Tensor, config: Config) -> None:
    grid = grid_of(call.x, config)
    arguments = operands_of(call), strided(out), *grid, traits_of(call, config, out)
    launch(pullback_causal_conv_fwd, grid.channel_tiles * grid.splits, *arguments, num_warps=WARPS, num_stages=1)

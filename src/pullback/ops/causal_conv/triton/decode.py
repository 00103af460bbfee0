"""Decoding: filter a few tokens that follow a state, and append them to it in place.

A thread owns one channel of one sample, so no two touch the same element of the state.
"""

import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.exponentials import sigmoid
from pullback.device_lib.strided import Strided, strided
from pullback.ops.causal_conv.call import Decoding
from pullback.ops.causal_conv.triton.heuristics import WARPS
from pullback.ops.causal_conv.triton.runs import load_filter, weighted_sum
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div


@triton.jit(do_not_specialize=["channel_count", "length", "entry_count", "size"])
def pullback_causal_conv_decode(
    x: Strided,
    state: Strided,
    weight: Strided,
    bias: Strided | None,
    lengths: Strided | None,
    entries: Strided | None,
    out: Strided,
    channel_count: tl.tensor,
    length: tl.tensor,
    entry_count: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(channel_count, CHANNELS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    channels = (tl.program_id(0) % tiles).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    entry = sample if entries is None else tl.load(entries.base + sample * entries.strides[0]).to(tl.int64)
    is_channel = channels < channel_count
    in_state = is_channel & (entry >= 0) & (entry < entry_count)
    held = state.base + entry * state.strides[0] + channels * state.strides[1]
    taps, ring = load_filter(weight, bias, channels, is_channel, WIDTH), tl.maximum(size, 1).to(tl.int64)

    head = ring  # where the first token goes, in a ring; from 1 to 2 * size - 1
    if lengths is not None:
        head += tl.load(lengths.base + sample * lengths.strides[0]) % ring
    window = ()
    for tap in tl.static_range(WIDTH - 1):
        place = (head + ring - (WIDTH - 1) + tap) % ring
        window += (tl.load(held + place * state.strides[2], in_state, 0.0).to(tl.float32),)
    if lengths is None:
        for kept in range(0, size - length):
            moved = tl.load(held + tl.cast(kept + length, tl.int64) * state.strides[2], in_state)
            tl.store(held + tl.cast(kept, tl.int64) * state.strides[2], moved, in_state)

    for step in range(0, length):
        token = tl.cast(step, tl.int64)
        given = tl.load(
            x.base + sample * x.strides[0] + channels * x.strides[1] + token * x.strides[2], is_channel, 0.0
        )
        values = window + (given.to(tl.float32),)
        total = weighted_sum(taps, values, (), 0)
        if SILU:
            total *= sigmoid(total)
        total = tl.where(entry < 0, 0.0, tl.where(entry < entry_count, total, float("nan")))
        tl.store(
            out.base + sample * out.strides[0] + channels * out.strides[1] + token * out.strides[2], total, is_channel
        )
        slot = size - length + token if lengths is None else (head + token) % ring
        tl.store(held + slot * state.strides[2], given, in_state & (slot >= 0) & (slot < size))
        window = ()
        for tap in tl.static_range(1, WIDTH):
            window += (values[tap],)


def decode(call: Decoding, out: Tensor, threads: int) -> None:
    (samples, channels, length), (entries, _, size) = call.x.shape, call.state.shape
    tensors = map(strided, (*call[:-1], out))
    arguments = *tensors, channels, length, entries, size, call.weight.shape[1], call.silu, threads
    launch(
        pullback_causal_conv_decode, samples * ceil_div(channels, threads), *arguments, num_warps=WARPS, num_stages=1
    )

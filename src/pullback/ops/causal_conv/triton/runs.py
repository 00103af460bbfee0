"""Runs of tokens in registers, as tuples of tiles: what the forward and the backward share.

A thread holds a run and the few tokens around it (its halo), so the taps need no shuffles and no shared memory.
Channels first, it loads several tokens as one vector, and splits that.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.strided import Strided, divisible, strided, widest_vector
from pullback.ops.causal_conv.call import CausalConvolution
from pullback.ops.causal_conv.triton.heuristics import Config
from pullback.runtime.sizes import ceil_div


class Operands(NamedTuple):
    """A `CausalConvolution`'s tensors."""

    x: Strided
    weight: Strided
    bias: Strided | None
    documents: Strided | None
    history: Strided | None


class Traits(NamedTuple):
    channels: int
    runs: int
    tokens: int
    width: int
    silu: bool
    vector: int  # of tokens, in every access to a sequence
    channel_vector: int


class Grid(NamedTuple):
    """A program takes a tile of channels, and every `splits`-th work tile of their tokens."""

    channel_count: int
    length: int
    channel_tiles: int
    work_tiles: int
    splits: int


grid_kernel = triton.jit(do_not_specialize=Grid._fields)


class Place(NamedTuple):
    sample: tl.tensor
    channels: tl.tensor  # [channels, 1]
    firsts: tl.tensor  # [1, runs]: each run's first token
    is_channel: tl.tensor
    length: tl.tensor


def operands_of(call: CausalConvolution) -> Operands:
    return Operands._make(map(strided, call[:-1]))


def grid_of(x: Tensor, config: Config) -> Grid:
    samples, channels, length = x.shape
    channel_tiles, work_tiles = (
        ceil_div(channels, config.channels),
        samples * ceil_div(length, config.runs * config.tokens),
    )
    return Grid(channels, length, channel_tiles, work_tiles, min(ceil_div(config.programs, channel_tiles), work_tiles))


def traits_of(call: CausalConvolution, config: Config, *others: Tensor) -> Traits:
    """`others` are the sequences beside x."""
    sequences = call.x, *others
    vectors = (
        (1, widest_vector(1, config.vector, *sequences))
        if config.channels_last
        else (widest_vector(2, 16 // call.x.itemsize, *sequences), 1)
    )
    return Traits(*config[:3], call.weight.shape[1], call.silu, *vectors)


@triton.jit
def place_of(
    channel_tile: tl.tensor, work_tile: tl.tensor, channel_count: tl.tensor, length: tl.tensor, TRAITS: tl.constexpr
) -> Place:
    """Work tiles go along a sample's tokens, and then along the samples."""
    blocks = tl.cdiv(length, TRAITS.runs * TRAITS.tokens)
    channels = (channel_tile * TRAITS.channels + tl.arange(0, TRAITS.channels))[:, None]
    firsts = ((work_tile % blocks * TRAITS.runs + tl.arange(0, TRAITS.runs)) * TRAITS.tokens)[None, :]
    is_channel = channels < divisible(channel_count, TRAITS.channel_vector)
    length = divisible(length, TRAITS.vector)
    return Place((work_tile // blocks).to(tl.int64), channels.to(tl.int64), firsts, is_channel, length)


@triton.jit
def _locate(
    sequence: Strided, place: Place, OFFSET: tl.constexpr, COUNT: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tuple:
    """Pointers to `COUNT` tokens of each run, from `OFFSET` on, and their mask. Several make a third axis."""
    step = tl.cast(divisible(sequence.strides[2], TRAITS.channel_vector), tl.int64)
    pointers = sequence.base + place.sample * divisible(sequence.strides[0], TRAITS.vector * TRAITS.channel_vector)
    pointers += place.channels * divisible(sequence.strides[1], TRAITS.vector) + place.firsts * step
    pointers += OFFSET * step
    present = place.is_channel & ((place.firsts + OFFSET).to(tl.uint32) < place.length.to(tl.uint32))
    if COUNT == 1:
        return pointers, present
    else:
        return pointers[:, :, None] + tl.arange(0, COUNT)[None, None, :], present[:, :, None]


@triton.jit
def _split(tile: tl.tensor) -> tl.tuple:
    """`[channels, runs, n]` as n tiles, which moves no register."""
    if tile.shape[2] == 2:
        return tl.split(tile)
    else:
        even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2]))
        evens, odds, tiles = _split(even), _split(odd), ()
        for number in tl.static_range(len(evens)):
            tiles += (evens[number], odds[number])
        return tiles


@triton.jit
def _joined(tiles: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The inverse of `_split`, for `COUNT` of the tiles."""
    if COUNT == 1:
        return tiles[FIRST]
    else:
        pairs = tl.join(_joined(tiles, FIRST, 2 * STEP, COUNT // 2), _joined(tiles, FIRST + STEP, 2 * STEP, COUNT // 2))
        return tl.reshape(pairs, [pairs.shape[0], pairs.shape[1], COUNT])


@triton.jit
def load_run(
    sequence: Strided, place: Place, BEFORE: tl.constexpr, AFTER: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tuple:
    """Each run's tokens in fp32, with so many before and after them. There are zeros outside the sequence."""
    VECTOR: tl.constexpr = TRAITS.vector
    END: tl.constexpr = TRAITS.tokens + AFTER
    tiles = ()
    for offset in tl.static_range(-((BEFORE + VECTOR - 1) // VECTOR) * VECTOR, END, VECTOR):
        pointers, present = _locate(sequence, place, offset, VECTOR, TRAITS)
        loaded = tl.load(pointers, present, 0.0).to(tl.float32)
        parts = (loaded,) if VECTOR == 1 else _split(loaded)
        for part in tl.static_range(VECTOR):
            if offset + part >= -BEFORE and offset + part < END:
                tiles += (parts[part],)
    return tiles


@triton.jit
def store_run(sequence: Strided, place: Place, tiles: tl.tuple, TRAITS: tl.constexpr) -> None:
    VECTOR: tl.constexpr = TRAITS.vector
    for offset in tl.static_range(0, len(tiles), VECTOR):
        pointers, present = _locate(sequence, place, offset, VECTOR, TRAITS)
        tl.store(pointers, _joined(tiles, offset, 1, VECTOR), present)


@triton.jit
def load_inputs(operands: Operands, place: Place, AFTER: tl.constexpr, TRAITS: tl.constexpr) -> tl.tuple:
    """x and the documents, from `width - 1` tokens before each run. There is no document past the end."""
    REACH: tl.constexpr = TRAITS.width - 1
    xs, documents = load_run(operands.x, place, REACH, AFTER, TRAITS), ()
    if operands.history is not None:
        history, merged = operands.history, ()
        start = history.base + place.sample * history.strides[0] + place.channels * history.strides[1]
        for number in tl.static_range(len(xs)):
            if number < REACH:  # a run is longer than the history, so only the first reaches it
                early = tl.load(start + number * tl.cast(history.strides[2], tl.int64), place.is_channel, 0.0).to(
                    tl.float32
                )
                merged += (tl.where(place.firsts == 0, early, xs[number]),)
            else:
                merged += (xs[number],)
        xs = merged
    if operands.documents is not None:
        row = operands.documents.base + place.sample * operands.documents.strides[0]
        for offset in tl.static_range(-REACH, len(xs) - REACH):
            tokens = tl.maximum(place.firsts + offset, 0)
            documents += (
                tl.load(row + tokens.to(tl.int64) * operands.documents.strides[1], tokens < place.length, -1),
            )
    return xs, documents


@triton.jit
def load_filter(
    weight: Strided, bias: Strided | None, channels: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """The taps, and then the bias."""
    values = ()
    for tap in tl.static_range(WIDTH):
        pointers = weight.base + channels * weight.strides[0] + tap * tl.cast(weight.strides[1], tl.int64)
        values += (tl.load(pointers, present, 0.0).to(tl.float32),)
    if bias is None:
        return values + (tl.zeros(channels.shape, tl.float32),)
    else:
        return values + (tl.load(bias.base + channels * bias.strides[0], present, 0.0).to(tl.float32),)


@triton.jit
def if_visible(values: tl.tensor, documents: tl.tuple, READER: tl.constexpr, READ: tl.constexpr) -> tl.tensor:
    """Zero, unless the one token may read the other. Both count as `load_inputs` lists them."""
    if len(documents) == 0:
        return values
    else:
        return tl.where((documents[READER] >= 0) & (documents[READER] == documents[READ]), values, 0.0)


@triton.jit
def weighted_sum(taps: tl.tuple, xs: tl.tuple, documents: tl.tuple, TOKEN: tl.constexpr) -> tl.tensor:
    """For a run's token, before the activation."""
    WIDTH: tl.constexpr = len(taps) - 1
    total = taps[WIDTH] + taps[WIDTH - 1] * xs[TOKEN + WIDTH - 1]
    for tap in tl.static_range(WIDTH - 1):
        total += taps[tap] * if_visible(xs[TOKEN + tap], documents, TOKEN + WIDTH - 1, TOKEN + tap)
    return total

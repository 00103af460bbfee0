"""A depthwise layer with a sliding window: fprop, or the whole backward in one pass over the gradient.

    dinput[pixel] = sum(doutput[pixel, tap] * weight[tap] for each tap)
    dweight[tap] = sum(doutput[pixel, tap] * input[pixel] for each input pixel)

Both sums read the same `doutput[pixel, tap]`. A thread keeps a few channels' whole filter in registers, and slides down
a patch of columns (see `sliding_window.py`), so each value that it loads meets every tap. It uses fp32 FMAs.

Where patches are too few, the rows are cut into chunks. As in `depthwise_bwd.py`, programs leave partial sums of the
weight's and the bias's gradients, which a second kernel adds in order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import unravel
from pullback.device_lib.strided import Strided, divisible, strided, widest_vector
from pullback.device_lib.tuples import repeated
from pullback.ops.conv.call import DGRAD, FPROP, Convolution
from pullback.ops.conv.memory_format import is_channels_last
from pullback.ops.conv.triton.depthwise_bwd import add_splits
from pullback.ops.conv.triton.heuristics import SlidingConfig
from pullback.ops.conv.triton.sliding_window import Window, window_of
from pullback.ops.conv.triton.transpose import in_format
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div


class Volume(NamedTuple):
    """With three spatial axes. The last one's stride is compiled in, so a patch's addresses are immediates."""

    base: Any
    sizes: tuple[int, ...]  # spatial
    strides: tuple[int, ...]  # of the samples, the channels, and the first two spatial axes
    column: tl.constexpr


class Traits(NamedTuple):
    channels: int
    vector: int  # of channels, in loads and stores
    has_target: bool
    has_input: bool  # which lies as the target does, and asks for the weight's gradient


class Patch(NamedTuple):
    pointers: tl.tensor  # to its corner in row 0
    y: tl.tensor
    x: tl.tensor
    exists: tl.tensor


@triton.jit
def _patch_of(volume: Volume, work: tl.tuple, SIDE: tl.constexpr, VECTOR: tl.constexpr) -> Patch:
    sample, patch, channels, exists = work
    y, x = patch[1] * SIDE.height, patch[0] * SIDE.width
    start = sample.to(tl.int64) * divisible(volume.strides[0], VECTOR) + x.to(tl.int64) * volume.column
    start += y.to(tl.int64) * divisible(volume.strides[3], VECTOR)
    return Patch(volume.base + (start + channels.to(tl.int64) * volume.strides[1]), y, x, exists)


@triton.jit
def _pixel(
    volume: Volume,
    patch: Patch,
    first: tl.tensor,
    rows: tl.tuple,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Pointers and their mask, for a patch's pixel `N` from row `first` on. `rows` bounds the rows that count."""
    Y: tl.constexpr = SIDE.ys[N % len(SIDE.ys)]
    X: tl.constexpr = SIDE.xs[N % len(SIDE.xs)]
    row = first + N // len(SIDE.xs)
    start = tl.cast(row, tl.int64) * divisible(volume.strides[2], VECTOR)
    start += tl.cast(divisible(volume.strides[3], VECTOR), tl.int64) * Y
    inside = patch.exists & ((patch.y + Y).to(tl.uint32) < tl.cast(volume.sizes[1], tl.uint32))
    inside &= (patch.x + X).to(tl.uint32) < tl.cast(volume.sizes[2], tl.uint32)
    return patch.pointers + start + tl.cast(volume.column, tl.int64) * X, inside & ((row >= rows[0]) & (row < rows[1]))


@triton.jit
def _load(
    volume: Volume,
    patch: Patch,
    first: tl.tensor,
    rows: tl.tuple,
    COUNT: tl.constexpr,
    SIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """`COUNT` pixels, in the tensor's dtype."""
    values = ()
    for n in tl.static_range(COUNT):
        pointers, inside = _pixel(volume, patch, first, rows, n, SIDE, VECTOR)
        values += (tl.load(pointers, inside, 0.0),)
    return values


@triton.jit
def _store(
    volume: Volume,
    patch: Patch,
    first: tl.tensor,
    rows: tl.tuple,
    values: tl.tuple,
    SIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    for n in tl.static_range(len(values)):
        pointers, inside = _pixel(volume, patch, first, rows, n, SIDE, VECTOR)
        tl.store(pointers, values[n], inside)


@triton.jit
def _widened(values: tl.tuple) -> tl.tuple:
    return [own.to(tl.float32) for own in values]


@triton.jit
def _add_products(totals: tl.tuple, first: tl.tuple, second: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    """See `Sums`. Triton 3.6 does not take a constant's fields for constants."""
    updated = ()
    for n in tl.static_range(len(totals)):
        total = totals[n]
        for term in tl.static_range(tl.constexpr(SUMS.starts[n]), tl.constexpr(SUMS.starts[n + 1])):
            total += first[SUMS.left[term]] * second[SUMS.right[term]]
        updated += (total,)
    return updated


@triton.jit
def _load_parameter(pointers: tl.tensor, exists: tl.tensor, source: Volume) -> tl.tensor:
    """Rounded as autocast would have."""
    return tl.load(pointers, exists, 0.0).to(source.base.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["samples", "first_step", "last_step", "chunk_steps", "chunks", "work_tiles", "splits"])
def pullback_conv_sliding(
    source: Volume,
    target: Volume,
    input: Volume,
    weight: Strided,
    bias: Strided | None,
    partials: tl.tensor | None,
    bias_partials: tl.tensor | None,
    patches: tl.tuple,
    samples: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    chunk_steps: tl.tensor,
    chunks: tl.tensor,
    work_tiles: tl.tensor,
    splits: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    RING: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    OF_TARGETS: tl.constexpr,
    OF_TAPS: tl.constexpr,
    OWN_SOURCES: tl.constexpr,
    TRAITS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """What `TRAITS` does not have is None. A `Window`'s fields come apart, or Triton would lose their names."""
    PATCHES: tl.constexpr = CONFIG.patches
    CHANNELS: tl.constexpr = CONFIG.channels
    VECTOR: tl.constexpr = TRAITS.vector
    TAPS: tl.constexpr = len(OF_TAPS.starts) - 1
    ARRIVING: tl.constexpr = SOURCE.rows * len(SOURCE.xs)  # pixels, at each step
    DONE: tl.constexpr = TARGET.rows * len(TARGET.xs)
    KEPT: tl.constexpr = RING * len(TARGET.xs) - DONE  # from one step to the next
    tile, split = unravel(tl.program_id(0), (tl.cdiv(TRAITS.channels, CHANNELS),))
    channels = tile[0] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel = (channels < TRAITS.channels) | (TRAITS.channels % CHANNELS == 0)
    zeros = tl.zeros([PATCHES, CHANNELS], tl.float32)

    weights, start = (), zeros
    for tap in tl.static_range(TAPS * TRAITS.has_target):
        pointers = weight.base + channels.to(tl.int64) * weight.strides[0] + tl.cast(weight.strides[1], tl.int64) * tap
        weights += (_load_parameter(pointers, is_channel, source),)
    if bias is not None:
        start += _load_parameter(bias.base + channels.to(tl.int64) * bias.strides[0], is_channel, source)
    dweights, dbias = repeated(zeros, TAPS * TRAITS.has_input), zeros

    for work_tile in range(split, work_tiles, splits):
        chunk, patch_tile = unravel(work_tile, (chunks,))
        place, sample = unravel(patch_tile * PATCHES + tl.arange(0, PATCHES)[:, None], patches)
        work = sample, place, channels, (sample < samples) & is_channel
        # A chunk owns the rows that its steps complete, and takes a few steps before those to fill the ring.
        owned = first_step + chunk[0] * chunk_steps
        begin = tl.maximum(owned - (RING - 1) // TARGET.rows, first_step)
        end = tl.minimum(owned + chunk_steps, last_step)
        height = target.sizes[0] if TRAITS.has_target else input.sizes[0]
        past_own = tl.where(end == last_step, height, tl.minimum(end * TARGET.rows + FIRST_ROW, height))
        own, whole = (tl.maximum(owned * TARGET.rows + FIRST_ROW, 0), past_own), (0, source.sizes[0])

        of_source = _patch_of(source, work, SOURCE, VECTOR)
        arriving = _load(source, of_source, begin * SOURCE.rows, whole, ARRIVING, SOURCE, VECTOR)
        totals, inputs, arriving_inputs = repeated(start, KEPT * TRAITS.has_target), (), ()
        if TRAITS.has_target:
            of_target = _patch_of(target, work, TARGET, VECTOR)
        if TRAITS.has_input:
            of_input = _patch_of(input, work, TARGET, VECTOR)
            ring = _load(input, of_input, begin * TARGET.rows + FIRST_ROW, own, KEPT + DONE, TARGET, VECTOR)
            inputs, arriving_inputs = _widened(ring[:KEPT]), ring[KEPT:]

        for step in range(begin, end):
            # Each step loads for the next, as few warps fit beside these registers to hide the wait.
            sources, row = _widened(arriving), step * TARGET.rows + FIRST_ROW
            ahead = (step + 1) * SOURCE.rows
            arriving = _load(source, of_source, ahead, whole, ARRIVING, SOURCE, VECTOR)
            if TRAITS.has_input:
                filled = inputs + _widened(arriving_inputs)
                arriving_inputs = _load(input, of_input, row + RING, own, DONE, TARGET, VECTOR)
                dweights = _add_products(dweights, filled, sources, OF_TAPS)
                inputs = filled[DONE:]
                for n in tl.static_range(len(OWN_SOURCES) * (bias_partials is not None)):
                    dbias = tl.where(step >= owned, dbias + sources[OWN_SOURCES[n]], dbias)
            if TRAITS.has_target:
                sums = totals + repeated(start, DONE)
                sums = _add_products(sums, weights, sources, OF_TARGETS)
                _store(target, of_target, row, own, sums[:DONE], TARGET, VECTOR)
                totals = sums[DONE:]
        if TRAITS.has_target:
            _store(target, of_target, end * TARGET.rows + FIRST_ROW, own, totals, TARGET, VECTOR)

    sums_at = split.to(tl.int64) * TRAITS.channels + channels
    for tap in tl.static_range(len(dweights)):
        tl.store(partials + sums_at * TAPS + tap, tl.sum(dweights[tap], 0, keep_dims=True), is_channel)
    if bias_partials is not None:
        tl.store(bias_partials + sums_at, tl.sum(dbias, 0, keep_dims=True), is_channel)


def _volume(tensor: Tensor) -> Volume:
    sizes, strides, missing = tuple(tensor.shape[2:]), tuple(tensor.stride()), 5 - tensor.ndim
    *leading, column = (*strides[:3], *[0] * missing, *strides[3:])
    return Volume(tensor, (sizes[0], *[1] * missing, *sizes[1:]), tuple(leading), tl.constexpr(column))


class Grid(NamedTuple):
    """The kernel's arguments of these names."""

    patches: tuple[int, int]  # along the last axis, and the one before
    samples: int
    first_step: int
    last_step: int
    chunk_steps: int
    chunks: int
    work_tiles: int
    splits: int


def _grid_of(source: Volume, target: Volume, window: Window, config: SlidingConfig) -> Grid:
    (samples, channels, *_), sides = source.base.shape, [(target, window.target), (source, window.source)]
    patches = [
        (ceil_div(volume.sizes[2], side.width), ceil_div(volume.sizes[1], side.height))
        for volume, side in sides[: 2 if window.own_sources else 1]
    ]
    across, down = map(max, zip(*patches, strict=True))
    # Every source row arrives, and every target row passes through the ring.
    rows, lead = window.target.rows, ceil_div(window.ring, window.target.rows) - 1
    first = min(0, -window.first_row // rows)
    past_ring = target.sizes[0] - window.first_row - window.ring
    last = max(ceil_div(source.sizes[0], window.source.rows), ceil_div(past_ring, rows) + 1)
    tiles: int = ceil_div(samples * down * across, config.patches)
    slots: int = max(config.occupancy * current_gpu().sms // ceil_div(channels, config.channels), 1)

    def steps_taken(chunk_steps: int) -> int:
        """By the busiest program. Starting a work tile costs about two."""
        chunks = ceil_div(last - first, chunk_steps)
        return ceil_div(tiles * chunks, slots) * (chunk_steps + 2 + lead * (chunks > 1))

    counts = (*range(1, 9), *(ceil_div(slots * rounds, tiles) for rounds in (1, 4)), max(slots // tiles, 1))
    chunk_steps = min((ceil_div(last - first, count) for count in counts), key=steps_taken)
    work_tiles = tiles * (chunks := ceil_div(last - first, chunk_steps))
    splits = ceil_div(work_tiles, ceil_div(work_tiles, slots))
    return Grid((across, down), samples, first, last, chunk_steps, chunks, work_tiles, splits)


def _slide(
    call: Convolution, kind: int, config: SlidingConfig, stencil: Convolution | None, wgrad: Convolution | None
) -> None:
    """`stencil` has the weight and the target, and `wgrad` the input and the gradients to fill. `call` is either."""
    source = in_format(call.input if kind == FPROP else call.output, is_channels_last(call.result(kind)))
    target, input = stencil.result(kind) if stencil else None, wgrad.input if wgrad else None
    tensors = [own for own in (source, target, input) if own is not None]
    window = window_of(call.axes, config.width, is_backward=kind != FPROP)
    grid = _grid_of(_volume(source), _volume(tensors[1]), window, config)
    volumes = [None if own is None else _volume(own) for own in (source, target, input)]
    parameters = (strided(stencil.weight.flatten(1)), strided(stencil.bias)) if stencil else (None, None)
    gradients = (wgrad.weight, wgrad.bias) if wgrad else (None, None)
    partials = [None if own is None else empty(source, (grid.splits, *own.shape), torch.float32) for own in gradients]
    traits = Traits(call.groups, widest_vector(1, config.vector, *tensors), stencil is not None, wgrad is not None)
    arguments = *volumes, *parameters, *partials, *grid, *window, traits, config
    launch(pullback_conv_sliding, ceil_div(call.groups, config.channels) * grid.splits, *arguments, **config.options)
    if wgrad:
        add_splits(wgrad, *partials)


def sliding(call: Convolution, kind: int, config: SlidingConfig) -> None:
    """fprop or dgrad."""
    _slide(call, kind, config, call, None)


def sliding_wgrad(call: Convolution, config: SlidingConfig, dgrad: Convolution | None = None) -> None:
    """With the same layer's `dgrad`, if there is one."""
    _slide(call, DGRAD, config, dgrad, call)

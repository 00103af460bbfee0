"""Depthwise layers with wide filters, on tensor cores. Each row of a filter is a banded (Toeplitz) matrix.

    output[row, :] = sum(input[row + r, :] @ band[r] for each row r of the filter),  band[r][j, i] = weight[r, j - i]

A GEMM's rows are one channel's rows of pixels, over all samples. dgrad is the same with the filter flipped. For wgrad,
`input[rows + r, :].T @ doutput[rows, :]` has each tap's terms on one diagonal. The bands' zeros cost MMAs, but those
are cheap enough: L2 binds, as each input row is read once for each row of the filter.

The GEMMs need a channel's pixels side by side, so a channels-last layer is transposed, a few samples at a time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import unravel
from pullback.device_lib.strided import Strided, divisible, strided, widest_vector
from pullback.ops.conv.call import DGRAD, WGRAD, Convolution
from pullback.ops.conv.geometry import Axis
from pullback.ops.conv.memory_format import is_channels_last
from pullback.ops.conv.triton.depthwise_bwd import add_splits
from pullback.ops.conv.triton.heuristics import BandedConfig, banded_axes, transposed_samples
from pullback.ops.conv.triton.transpose import copy_samples, in_format
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div, next_power_of_two


class Filter(NamedTuple):
    """With three spatial axes, as is every tensor here."""

    size: tuple[int, ...]
    left: tuple[int, ...]
    is_flipped: bool
    vector: int  # of pixels, in loads and stores


@triton.jit
def _tile_of(
    planes: Strided,
    sizes: tl.tuple,
    channel: tl.tensor,
    rows: tl.tuple,
    columns: tl.tensor,
    shift: tl.tuple,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Pointers and their mask. `rows` is each one's height, depth and sample; `sizes` is `[N, D, H, W]`.

    `shift` is added to the heights and the depths last, so that a loop over it computes the rest once.
    """
    height, depth, sample = rows
    down, deeper = divisible(planes.strides[3], VECTOR), divisible(planes.strides[2], VECTOR)
    starts = tl.cast(channel, tl.int64) * divisible(planes.strides[1], VECTOR)
    starts += (
        sample.to(tl.int64) * divisible(planes.strides[0], VECTOR)
        + depth.to(tl.int64) * deeper
        + height.to(tl.int64) * down
    )
    pointers = planes.base + starts[:, None] + columns.to(tl.int64)[None, :] * planes.strides[4]
    pointers += tl.cast(shift[0], tl.int64) * down + tl.cast(shift[1], tl.int64) * deeper
    is_row = (sample < sizes[0]) & _is_within(depth + shift[1], sizes[1]) & _is_within(height + shift[0], sizes[2])
    return pointers, is_row[:, None] & ((columns >= 0) & (columns < divisible(sizes[3], VECTOR)))[None, :]


@triton.jit
def _is_within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Triton 3.6 takes no field of a constant tuple in a shape."""
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _rows_of(row_tile: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    place, sample = unravel(row_tile * ROWS + tl.arange(0, ROWS), (sizes[2], sizes[1]))
    return place[0], place[1], sample


@triton.jit
def _load_window(
    source: Strided,
    sizes: tl.tuple,
    channel: tl.tensor,
    rows: tl.tuple,
    column_tile: tl.tensor,
    filter_row: tl.tensor,
    FILTER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """What a tile of the output reads through one row of the filter."""
    shift = (filter_row % FILTER.size[1] - FILTER.left[1], filter_row // FILTER.size[1] - FILTER.left[0])
    columns = column_tile * CONFIG.columns - CONFIG.margin + tl.arange(0, CONFIG.window)
    pointers, present = _tile_of(source, sizes, channel, rows, columns, shift, FILTER.vector)
    return tl.load(pointers, present, 0.0)


@triton.jit
def _taps_of(
    weight: Strided, channel: tl.tensor, filter_row: tl.tensor, taps: tl.tensor, FILTER: tl.constexpr
) -> tl.tensor:
    if FILTER.is_flipped:
        filter_row, taps = FILTER.size[0] * FILTER.size[1] - 1 - filter_row, FILTER.size[2] - 1 - taps
    start = (
        tl.cast(channel, tl.int64) * weight.strides[0]
        + tl.cast(filter_row // FILTER.size[1], tl.int64) * weight.strides[2]
    )
    start += tl.cast(filter_row % FILTER.size[1], tl.int64) * weight.strides[3]
    return weight.base + start + taps.to(tl.int64) * weight.strides[4]


@triton.jit
def _band_of(bands: tl.tensor, number: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    start = bands + tl.cast(number, tl.int64) * (CONFIG.window * CONFIG.columns)
    return start + tl.arange(0, CONFIG.window)[:, None] * CONFIG.columns + tl.arange(0, CONFIG.columns)[None, :]


@triton.jit
def pullback_conv_banded_expand(weight: Strided, bands: tl.tensor, FILTER: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Once for all tiles, so that the GEMM's mainloop only copies."""
    FILTER_ROWS: tl.constexpr = FILTER.size[0] * FILTER.size[1]
    taps = (
        tl.arange(0, CONFIG.window)[:, None] - tl.arange(0, CONFIG.columns)[None, :] + (FILTER.left[2] - CONFIG.margin)
    )
    pointers = _taps_of(weight, tl.program_id(0) // FILTER_ROWS, tl.program_id(0) % FILTER_ROWS, taps, FILTER)
    tl.store(_band_of(bands, tl.program_id(0), CONFIG), tl.load(pointers, (taps >= 0) & (taps < FILTER.size[2]), 0.0))


@triton.jit
def pullback_conv_banded(
    source: Strided,
    source_sizes: tl.tuple,
    target: Strided,
    target_sizes: tl.tuple,
    bands: tl.tensor,
    bias: Strided | None,
    tiles: tl.tuple,
    FILTER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    FILTER_ROWS: tl.constexpr = FILTER.size[0] * FILTER.size[1]
    tile, channel = unravel(tl.program_id(0), tiles)  # a channel's programs run together, and share its bands in L2
    rows, total = _rows_of(tile[1], target_sizes, CONFIG.rows), _zeros(CONFIG.rows, CONFIG.columns)
    for filter_row in range(FILTER_ROWS):
        window = _load_window(source, source_sizes, channel, rows, tile[0], filter_row, FILTER, CONFIG)
        total = tl.dot(window, tl.load(_band_of(bands, channel * FILTER_ROWS + filter_row, CONFIG)), total)
    if bias is not None:
        total += tl.load(bias.base + channel.to(tl.int64) * bias.strides[0]).to(bands.dtype.element_ty)
    columns = tile[0] * CONFIG.columns + tl.arange(0, CONFIG.columns)
    pointers, present = _tile_of(target, target_sizes, channel, rows, columns, (0, 0), FILTER.vector)
    tl.store(pointers, total, present)


@triton.jit
def pullback_conv_banded_wgrad(
    input: Strided,
    input_sizes: tl.tuple,
    doutput: Strided,
    output_sizes: tl.tuple,
    dweight: Strided,
    tiles: tl.tuple,
    TAPS: tl.constexpr,
    FILTER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A program sums one row of one channel's filter over all pixels, so the result is deterministic."""
    FILTER_ROWS: tl.constexpr = FILTER.size[0] * FILTER.size[1]
    channel, filter_row = tl.program_id(0) // FILTER_ROWS, tl.program_id(0) % FILTER_ROWS
    products = _zeros(CONFIG.window, CONFIG.columns)
    for number in range(tiles[0] * tiles[1]):
        column_tile, rows = number % tiles[0], _rows_of(number // tiles[0], output_sizes, CONFIG.rows)
        window = _load_window(input, input_sizes, channel, rows, column_tile, filter_row, FILTER, CONFIG)
        columns = column_tile * CONFIG.columns + tl.arange(0, CONFIG.columns)
        pointers, present = _tile_of(doutput, output_sizes, channel, rows, columns, (0, 0), FILTER.vector)
        products = tl.dot(tl.trans(window), tl.load(pointers, present, 0.0), products)

    taps = tl.arange(0, TAPS)
    diagonals = taps[:, None] + tl.arange(0, CONFIG.columns)[None, :] + (CONFIG.margin - FILTER.left[2])
    exists = (diagonals >= 0) & (diagonals < CONFIG.window)
    terms = tl.where(exists, tl.gather(products, tl.where(exists, diagonals, 0), 0), 0.0)
    tl.store(_taps_of(dweight, channel, filter_row, taps, FILTER), tl.sum(terms, 1), taps < FILTER.size[2])


def _in_3d(tensor: Tensor) -> Strided:
    strides = tuple(tensor.stride())
    return Strided(tensor, (*strides[:2], *[0] * (5 - tensor.ndim), *strides[2:]))


def _operands(source: Tensor, target: Tensor, axes: tuple[Axis, ...]) -> tuple[object, ...]:
    sizes = zip(*((axis.input_size, axis.output_size) for axis in axes), strict=True)
    pairs = zip((source, target), sizes, strict=True)
    return tuple(own for tensor, extents in pairs for own in (_in_3d(tensor), (tensor.shape[0], *extents)))


def _filter_of(source: Tensor, target: Tensor, axes: tuple[Axis, ...], is_flipped: bool) -> Filter:
    vector = widest_vector(source.ndim - 1, 16 // source.itemsize, source, target)
    return Filter(tuple(axis.kernel_size for axis in axes), tuple(axis.left for axis in axes), is_flipped, vector)


def _tiles_of(target: Tensor, config: BandedConfig) -> tuple[int, int]:
    """Along one channel's columns, and along its rows."""
    rows = target.shape[0] * math.prod(target.shape[2:-1])
    return ceil_div(target.shape[-1], config.columns), ceil_div(rows, config.rows)


def _chunks(call: Convolution, bands: int | None, *tensors: Tensor) -> Iterator[tuple[range, list[Tensor]]]:
    """A few samples at a time, with channels-first buffers for them."""
    samples = len(call.input)
    chunk = transposed_samples(call, bands) or ceil_div(samples, 3)  # the interpreter takes calls of any size
    buffers = [empty(own, (chunk, *own.shape[1:])) for own in tensors]
    for first in range(0, samples, chunk):
        own = range(first, min(first + chunk, samples))
        yield own, [buffer[: len(own)] for buffer in buffers]


def banded(call: Convolution, kind: int, config: BandedConfig) -> None:
    source, target = (call.output, call.input) if kind == DGRAD else (call.input, call.output)
    axes = banded_axes(call, kind)
    filter_rows = math.prod(axis.kernel_size for axis in axes[:2])
    bands = empty(source, (call.groups * filter_rows, config.window, config.columns))

    def multiply(source: Tensor, target: Tensor, expands: bool) -> None:
        traits, tiles = _filter_of(source, target, axes, kind == DGRAD), _tiles_of(target, config)
        if expands:
            launch(pullback_conv_banded_expand, bands.shape[0], _in_3d(call.weight), bands, traits, config)
        arguments = *_operands(source, target, axes), bands, strided(call.bias), tiles, traits, config
        launch(pullback_conv_banded, call.groups * math.prod(tiles), *arguments, num_stages=config.stages)

    if not is_channels_last(target):
        multiply(in_format(source, channels_last=False), target, expands=True)
        return
    for samples, (copied, result) in _chunks(call, bands.numel(), source, target):
        copy_samples(source, copied, samples)
        multiply(copied, result, expands=samples.start == 0)
        copy_samples(result, target[samples.start : samples.stop], range(len(samples)))


def banded_wgrad(call: Convolution, config: BandedConfig) -> None:
    axes = banded_axes(call, WGRAD)

    def multiply(input: Tensor, doutput: Tensor, dweight: Tensor) -> None:
        traits, tiles = _filter_of(input, doutput, axes, is_flipped=False), _tiles_of(doutput, config)
        arguments = *_operands(input, doutput, axes), _in_3d(dweight), tiles, next_power_of_two(traits.size[2])
        programs = call.groups * math.prod(traits.size[:2])
        launch(pullback_conv_banded_wgrad, programs, *arguments, traits, config, num_stages=config.stages)

    if is_channels_last(call.input):
        chunks = list(_chunks(call, None, call.input, call.output))
        partials = empty(call.input, (len(chunks), *call.weight.shape), torch.float32)
        for number, (samples, (input, doutput)) in enumerate(chunks):
            copy_samples(call.input, input, samples)
            copy_samples(call.output, doutput, samples)
            multiply(input, doutput, partials[number])
        add_splits(call._replace(bias=None), partials, None)
    else:
        multiply(call.input, in_format(call.output, channels_last=False), call.weight)
    if call.bias is not None:
        call.bias.copy_(call.output.sum((0, *range(2, call.output.ndim))))

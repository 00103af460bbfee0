"""(convolution, GPU) -> the form of the implicit GEMM, and launch configurations."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from pullback.ops.conv.call import DGRAD, FPROP, WGRAD, Convolution
from pullback.ops.conv.geometry import NO_AXIS, Axis, Polyphase, SubPixel
from pullback.ops.conv.memory_format import is_channels_last
from pullback.ops.conv.triton.implicit_gemm import ImplicitGemm
from pullback.ops.conv.triton.sliding_window import window_of
from pullback.runtime.device import INTERPRETER, Gpu, current_gpu
from pullback.runtime.sizes import ceil_div, next_power_of_two, round_up

LOAD_COST = 96  # loading a tile of A takes as long as its MMA with this many more columns
STRIDED_STORE_COST = 256  # an uncoalesced store of an element takes as long as this much more K

MOST_UNROLLED_TAPS, LARGEST_UNROLLED_STRIDE = 32, 8
LEAST_BANDED_TAPS, WIDEST_WINDOW, MOST_BANDED_ROWS = 11, 128, 2**30
LEAST_TRANSPOSED_TAPS, MOST_CHUNKS = 400, 16  # with fewer taps in all, the transposes cost more than they save
MOST_SLIDING_TAPS, MOST_SLIDING_SPAN, MOST_PATCHES = 49, 32, 2**30


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


def choose_gemm(call: Convolution) -> ImplicitGemm:
    channels, filters = call.weight.shape[1], call.weight.shape[0] // call.groups
    return _cheapest_gemm(call.axes, call.groups, channels, filters, is_channels_last(call.input))


@functools.lru_cache(maxsize=16)  # the configuration and the launcher both ask
def _cheapest_gemm(
    axes: tuple[Axis, ...], groups: int, channels: int, filters: int, channels_last: bool
) -> ImplicitGemm:
    mergeable = [count for count in range(1, 65) if groups % count == 0 and (count - 1) * filters < 64]
    candidates = [
        ImplicitGemm(splits, groups, channels, filters, merged, channels_last)
        for splits in itertools.product(*map(_splits_of, axes))
        for merged in mergeable
    ]
    return min(candidates, key=_cost)


def _splits_of(axis: Axis) -> list[SubPixel | Polyphase]:
    counts = [strides for strides in (1, 2, 4, 8) if 1 < strides * axis.stride <= 32]
    return [Polyphase(axis), *(SubPixel.of(axis, strides) for strides in counts)]


def _cost(gemm: ImplicitGemm) -> float:
    """In multiplications, for each element of the result."""
    block_n = min(max(next_power_of_two(gemm.n), 32), 128)
    work = math.prod(gemm.kernel_size) * round_up(gemm.k, 32) * ceil_div(gemm.n, block_n) * (block_n + LOAD_COST)
    elements = gemm.channels * math.prod(gemm.cell_sizes) * math.prod(gemm.phases)
    last = gemm.splits[-1]
    contiguous = gemm.channels if gemm.channels_last else 1
    is_strided = isinstance(last, Polyphase) and last.axis.stride > 1 and contiguous < 16
    return work / elements + is_strided * STRIDED_STORE_COST * min(last.axis.stride, 16) / contiguous


def gemm_config(call: Convolution, gpu: Gpu) -> GemmConfig:
    gemm = choose_gemm(call)
    if gpu == INTERPRETER:
        return GemmConfig(16, max(16, gemm.interleaved), 16, 4, 1)
    block_n, itemsize = min(max(next_power_of_two(gemm.n), 16), 128), gpu.operand_size(call.input.itemsize)
    block_k = min(max(next_power_of_two(gemm.k), 16), 128 // itemsize)
    whole_k = gemm.k * math.prod(gemm.kernel_size) // math.prod(gemm.phases)
    if whole_k <= block_k:  # a mainloop of one step would prefetch nothing
        block_k = max(block_k // 2, 16)
    config = GemmConfig(128, block_n, block_k, 8 if block_n == 128 and whole_k >= 768 else 4, 3)
    while (config.block_m + config.block_n) * config.block_k * itemsize * config.stages > gpu.shared_memory:
        config = config._replace(stages=config.stages - 1)
    return config


class DepthwiseConfig(NamedTuple):
    pixels: int
    channels: int
    vector: int
    rows: int  # of the unrolled axis, for each thread
    warps: int


def depthwise_axes(call: Convolution, kind: int) -> tuple[bool, int | None]:
    """Whether threads lie along the channels, and which spatial axis is unrolled.

    Otherwise they lie along the last axis, so that one is not unrolled.
    """
    axes, channels_last = call.axes, is_channels_last(call.output if kind == FPROP else call.input)
    place = len(axes) - 2 if len(axes) > 1 else 0 if channels_last else None
    if place is None or axes[place].kernel_size > MOST_UNROLLED_TAPS or axes[place].stride > LARGEST_UNROLLED_STRIDE:
        return channels_last, None
    return channels_last, place


def depthwise_config(call: Convolution, kind: int, gpu: Gpu) -> DepthwiseConfig:
    if gpu == INTERPRETER:
        return DepthwiseConfig(32, 4, 2, 3, 4)
    channels, (channels_last, place) = call.groups, depthwise_axes(call, kind)
    axis = NO_AXIS if place is None else call.axes[place]
    extent = axis.input_size if kind == DGRAD else axis.output_size
    # A thread's registers go to a vector of four channels if it can have one and the filter is small; else to rows.
    per_thread, heights = (4, (8, 7)) if channels_last and axis.kernel_size <= 8 else (2, (16, 14, 8, 7))
    rows = min(heights, key=lambda rows: ceil_div(extent, rows) * (rows + axis.kernel_size // 2))
    width = min(next_power_of_two(channels), 64 if channels % 64 == 0 else 32) if channels_last else 1
    return DepthwiseConfig(128 * per_thread // width, width, per_thread if channels_last else 1, rows, warps=4)


class SlidingConfig(NamedTuple):
    patches: int
    channels: int
    vector: int  # of channels, for each thread
    width: int  # of a patch, in pixels of the output
    occupancy: int  # programs on an SM

    @property
    def fuses_dgrad(self) -> bool:
        """With wgrad."""
        return True

    @property
    def options(self) -> dict[str, Any]:
        cap = {"maxnreg": min(512 // self.occupancy // 8 * 8, 255)} if current_gpu().backend == "cuda" else {}
        return {"num_warps": 4, "num_stages": 1, **cap}


def sliding_configs(call: Convolution, kind: int) -> list[SlidingConfig]:
    """Those that registers can hold, by their cost for each result. wgrad's have room for dgrad too."""
    channels_last, taps = depthwise_axes(call, kind)[0], math.prod(axis.kernel_size for axis in call.axes)
    if len(call.axes) == 1 and not channels_last:  # neighbouring threads would have no neighbouring addresses
        return []
    if max(call.input.numel(), call.output.numel()) // call.groups > MOST_PATCHES:
        return []
    if taps > MOST_SLIDING_TAPS or any(max(axis.span, axis.stride) > MOST_SLIDING_SPAN for axis in call.axes):
        return []
    # Up to a fifth of the lanes may idle for longer runs of memory.
    channels = next((own for own in (64, 32) if round_up(call.groups, own) <= 1.2 * call.groups), 16)
    # With channels first, threads lie along the last axis, and wide patches would scatter their accesses.
    channels, vectors, widths = (channels, (1, 2, 4), (1, 2, 4, 7, 8)) if channels_last else (1, (1,), (1, 2))
    passes, columns, costs = 2 if kind == WGRAD else 1, call.axes[-1].output_size if len(call.axes) > 1 else 1, {}
    for vector, width in itertools.product(vectors, widths if len(call.axes) > 1 else (1,)):
        window = window_of(call.axes, width, is_backward=kind != FPROP)
        sources, targets = (side.rows * len(side.xs) for side in (window.source, window.target))
        ring, loads = window.ring * len(window.target.xs), sources + (passes - 1) * targets
        registers = vector * (passes * (taps + ring) + sources) + loads * ceil_div(vector * call.input.itemsize, 4) + 32
        if registers <= 255 and call.groups % vector == 0:
            moves = (passes - 1) * (ring - targets)
            # In FMAs, as fitted on an H200. Few warps are there to hide an access.
            step = passes * len(window.of_targets.left) + moves + (loads + targets) * (12 + 16 / vector)
            lanes, occupancy = min(channels, 32 * vector), min(512 // round_up(registers, 8), 8)
            config = SlidingConfig(128 * vector // lanes, lanes, vector, width, occupancy)
            costs[config] = ceil_div(columns, width) * step * (1 + 0.25 / occupancy)
    return sorted(costs, key=costs.__getitem__)


class BandedConfig(NamedTuple):
    rows: int
    columns: int  # of the output, in a tile
    window: int  # the input's columns that those read
    margin: int  # by which the window starts earlier; a multiple of any vector
    stages: int


def banded_axes(call: Convolution, kind: int) -> tuple[Axis, ...]:
    """Three of them. dgrad's are those of an fprop from the output to the input."""
    axes = (NO_AXIS,) * (3 - len(call.axes)) + call.axes
    return tuple(own.mirrored for own in axes) if kind == DGRAD else axes


def transposed_samples(call: Convolution, bands: int | None) -> int:
    """How many to transpose at a time within the input's memory, or 0. `bands` is their size, or None in wgrad."""
    samples = len(call.input)
    for chunks in range(2, MOST_CHUNKS):
        chunk = ceil_div(samples, chunks)
        others = 2 * chunks * call.weight.numel() if bands is None else bands  # each chunk's sums are float32
        if chunk * (call.input.numel() + call.output.numel()) // samples + others <= call.input.numel():
            return chunk
    return 0


def banded_config(call: Convolution, kind: int, gpu: Gpu) -> BandedConfig | None:
    """None for a call that only the FMA kernels can take well."""
    is_transposed = is_channels_last(call.output if kind == FPROP else call.input)
    if call.input.itemsize != 2 or gpu.is_before_ampere:
        return None
    if call.axes[-1].kernel_size < LEAST_BANDED_TAPS or any(axis.stride * axis.dilation > 1 for axis in call.axes):
        return None
    *leading, last = banded_axes(call, kind)
    widest = 16 if gpu == INTERPRETER else 64
    columns, margin = min(max(next_power_of_two(last.output_size), 16), widest), round_up(max(last.left, 0), 8)
    reach = margin + columns + last.kernel_size - 1 - last.left
    if max(last.input_size, last.output_size) <= widest:  # one tile holds whole rows, and needs no padding
        margin, reach = 0, last.input_size
    window, filter_rows = max(next_power_of_two(reach), 16), math.prod(axis.kernel_size for axis in leading)
    rows = call.input.shape[0] * math.prod(axis.output_size for axis in leading)
    if window > WIDEST_WINDOW or rows > MOST_BANDED_ROWS:
        return None
    if gpu == INTERPRETER:
        return BandedConfig(16, columns, window, margin, 1)
    # The bands and any copies must take less memory than the input, and wgrad needs a program for every SM.
    bands = call.groups * filter_rows
    scratch = 0 if kind == WGRAD else bands * window * columns
    if (kind == WGRAD and bands < gpu.sms) or scratch > call.input.numel():
        return None
    if is_transposed and not transposed_samples(call, None if kind == WGRAD else scratch):
        return None
    config = BandedConfig(64 if kind == WGRAD or window > 64 or rows <= 64 else 128, columns, window, margin, 3)
    tile_bytes = 2 * (config.rows * window + (config.rows if kind == WGRAD else window) * columns)
    return config._replace(stages=min(3, gpu.shared_memory // tile_bytes))


def best_depthwise_config(call: Convolution, kind: int, gpu: Gpu) -> BandedConfig | SlidingConfig | DepthwiseConfig:
    channels_last, taps = depthwise_axes(call, kind)[0], math.prod(axis.kernel_size for axis in call.axes)
    if (taps >= LEAST_TRANSPOSED_TAPS or not channels_last) and (banded := banded_config(call, kind, gpu)):
        return banded
    # The sliding window gains by joining two passes. In one alone, only where its patches are wide and all taps count.
    is_dense = kind == FPROP or all(axis.stride == 1 for axis in call.axes)
    gains = call.with_dgrad if kind == WGRAD else channels_last and is_dense
    if gains and len(call.axes) > 1 and (sliding := sliding_configs(call, kind)):
        return sliding[0]
    return depthwise_config(call, kind, gpu)

"""(convolution, GPU) -> the form of the products, and launch configurations."""

import itertools
import math
from typing import NamedTuple

from pullback.ops.conv.call import Convolution
from pullback.ops.conv.geometry import Phases
from pullback.ops.conv.products import Products, ways_of
from pullback.runtime.device import INTERPRETER, Gpu
from pullback.runtime.sizes import ceil_div, next_power_of_two, round_up

LOAD_COST = 96  # loading a tile's rows takes as long as multiplying them by this many columns
STRIDED_STORE_COST = 256  # and storing an element apart from its neighbours, as this many steps of depth


class ProductTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_products(call: Convolution, channels_last: bool) -> Products:
    channels, filters = call.weight.shape[1], call.weight.shape[0] // call.groups
    bundlings = [count for count in range(1, 65) if call.groups % count == 0 and (count - 1) * filters < 64]
    candidates = [
        Products(ways, call.groups, channels, filters, bundled, channels_last)
        for ways in itertools.product(*map(ways_of, call.axes))
        for bundled in bundlings
    ]
    return min(candidates, key=_cost)


def _cost(products: Products) -> float:
    """For each element of the image, in multiplications."""
    columns = min(max(next_power_of_two(products.columns), 32), 128)
    depth = round_up(products.depth, 32)
    work = math.prod(products.taps) * depth * ceil_div(products.columns, columns) * (columns + LOAD_COST)
    elements = products.channels * math.prod(products.slots) * math.prod(products.phases)
    last = products.ways[-1]
    run = products.channels if products.channels_last else 1
    is_strided = isinstance(last, Phases) and last.axis.stride > 1 and run < 16
    return work / elements + is_strided * STRIDED_STORE_COST * min(last.axis.stride, 16) / run


def product_tiles(products: Products, itemsize: int, gpu: Gpu) -> ProductTiles:
    if gpu == INTERPRETER:
        return ProductTiles(16, max(16, products.interleaved), 16, 4, 1)
    columns, itemsize = min(max(next_power_of_two(products.columns), 16), 128), gpu.operand_size(itemsize)
    depth = min(max(next_power_of_two(products.depth), 16), 128 // itemsize)
    whole_depth = products.depth * math.prod(products.taps) // math.prod(products.phases)
    if whole_depth <= depth:  # in one step, nothing would be loaded ahead
        depth = max(depth // 2, 16)
    tiles = ProductTiles(128, columns, depth, 8 if columns == 128 and whole_depth >= 768 else 4, 3)
    while (tiles.rows + tiles.columns) * tiles.depth * itemsize * tiles.stages > gpu.shared_memory:
        tiles = tiles._replace(stages=tiles.stages - 1)
    return tiles


class StencilTiles(NamedTuple):
    pixels: int
    channels: int
    vector: int
    rows: int  # of the unrolled axis, that each thread works on
    warps: int


def stencil_tiles(channels: int, channels_last: bool, taps: int, extent: int, gpu: Gpu) -> StencilTiles:
    """`taps` are those of the unrolled axis, and `extent` is the rows that blocks are cut from."""
    if gpu == INTERPRETER:
        return StencilTiles(32, 4, 2, 3, 4)
    # A thread's registers go to a vector of four channels if it can have one and the taps are few; else to more rows.
    held, heights = (4, (8, 7)) if channels_last and taps <= 8 else (2, (16, 14, 8, 7))
    rows = min(heights, key=lambda rows: ceil_div(extent, rows) * (rows + taps // 2))
    width = min(next_power_of_two(channels), 64 if channels % 64 == 0 else 32) if channels_last else 1
    return StencilTiles(128 * held // width, width, held if channels_last else 1, rows, warps=4)

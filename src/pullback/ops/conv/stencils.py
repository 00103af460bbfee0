"""What the depthwise kernels share: one axis is *unrolled*, and the others are *walked*.

A thread works on a block of rows along the unrolled axis, so each value that it loads meets several taps. Which ones
is worked out here, and compiled in. The walked axes are ordinary index maps, and a loop goes over their taps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._index import Index
from pullback.coords._operand import Operand, as_operand, load_at, locate, store_at
from pullback.coords._program import IndexMap, compile_map
from pullback.ops.conv.call import IMAGE, Convolution
from pullback.ops.conv.geometry import Axis
from pullback.ops.conv.triton.heuristics import StencilTiles, stencil_tiles
from pullback.runtime.device import current_gpu
from pullback.runtime.sizes import round_up

MOST_UNROLLED_TAPS, LARGEST_UNROLLED_STRIDE = 32, 8
NO_AXIS = Axis(1, 1, 1, 1, 1, 0)


class Block(NamedTuple):
    """How the rows of a block meet the rows that it loads."""

    rows: int
    taps: int
    advance: int  # of the loaded rows, from one block to the next
    loaded: tuple[int, ...]  # relative to `block * advance`
    partners: tuple[int, ...]  # [tap, own row]: the place in `loaded` of the row that the tap joins it to, or -1


@dataclass(frozen=True)
class Stencil:
    axes: tuple[Axis, ...]
    place: int | None  # of the unrolled axis
    tiles: StencilTiles
    channels: int
    channels_last: bool

    @classmethod
    def of(cls, call: Convolution, channels_last: bool, made: int) -> "Stencil":
        """Channels first, threads lie along the last axis, so that one is never unrolled."""
        axes, channels = call.axes, call.groups
        place = len(axes) - 2 if len(axes) > 1 else 0 if channels_last else None
        if place is not None and (
            axes[place].taps > MOST_UNROLLED_TAPS or axes[place].stride > LARGEST_UNROLLED_STRIDE
        ):
            place = None
        axis = NO_AXIS if place is None else axes[place]
        extent = axis.pixels if made == IMAGE else axis.positions
        tiles = stencil_tiles(channels, channels_last, axis.taps, extent, current_gpu())
        return cls(axes, place, tiles, channels, channels_last)

    @property
    def unrolled(self) -> Axis:
        return NO_AXIS if self.place is None else self.axes[self.place]

    @property
    def walked(self) -> list[Axis]:
        return [axis for place, axis in enumerate(self.axes) if place != self.place]

    def joined(self, walked: Sequence[Index | int], unrolled: Index | int = 0) -> list[Index | int]:
        """An index for each axis."""
        return list(walked) if self.place is None else [*walked[: self.place], unrolled, *walked[self.place :]]

    def block(self, of_pixels: bool) -> Block:
        """A block of pixels loads positions, and a block of positions loads pixels."""
        axis = self.unrolled
        rows = 1 if self.place is None else self.tiles.rows
        rows = round_up(rows, axis.stride) if of_pixels else rows

        def partner(tap: int, row: int) -> int | None:
            if not of_pixels:
                return axis.pixel(row, tap)
            position, rest = divmod(row - axis.pixel(0, tap), axis.stride)
            return None if rest else position

        others = [partner(tap, row) for tap in range(axis.taps) for row in range(rows)]
        loaded = tuple(sorted({other for other in others if other is not None}))
        partners = tuple(-1 if other is None else loaded.index(other) for other in others)
        return Block(rows, axis.taps, rows // axis.stride if of_pixels else rows * axis.stride, loaded, partners)

    def operand(
        self, tensor: Tensor, pixels: Sequence[int], scalars: Sequence[int], index_map: IndexMap, is_image: bool = True
    ) -> Operand:
        """`index_map` takes a pixel, which is a sample and an index on each walked axis; a channel; and `scalars`."""
        sizes = (math.prod(pixels) + 1, round_up(self.channels, self.tiles.channels), *scalars)
        vector = math.gcd(self.tiles.vector, self.rows_of(tensor)[1]) if is_image else self.tiles.vector
        return as_operand(tensor, compile_map(tensor, sizes, index_map), vector, axis=int(self.channels_last))

    def rows_of(self, image: Tensor) -> tuple[int, int]:
        """The count and the stride of an image's rows."""
        return (1, 0) if self.place is None else (image.shape[2 + self.place], image.stride(2 + self.place))


class Rows(NamedTuple):
    """A tile at row 0 of the unrolled axis, and how to reach the others."""

    pointers: tl.tensor
    valid: tl.tensor
    total: tl.tensor
    stride: tl.tensor


@triton.jit
def open_rows(operand: Operand, uppers: tl.tuple, total: tl.tensor, stride: tl.tensor) -> Rows:
    pointers, valid = locate(operand, uppers)
    pointers, valid = tl.broadcast(pointers, valid)
    stride = stride // operand.vector * operand.vector  # tells the compiler that it divides
    return Rows(pointers, valid, total, stride)


@triton.jit
def _at_row(rows: Rows, row: tl.tensor) -> tl.tuple:
    return rows.pointers + row.to(tl.int64) * rows.stride, rows.valid & (row.to(tl.uint32) < rows.total.to(tl.uint32))


@triton.jit
def load_row(rows: Rows, row: tl.tensor, IS_TURNED: tl.constexpr) -> tl.tensor:
    pointers, valid = _at_row(rows, row)
    return load_at(pointers, valid, IS_TURNED).to(tl.float32)


@triton.jit
def store_row(rows: Rows, row: tl.tensor, tile: tl.tensor, IS_TURNED: tl.constexpr) -> None:
    pointers, valid = _at_row(rows, row)
    store_at(pointers, valid, tile, IS_TURNED)


@triton.jit
def load_block(rows: Rows, block: tl.tensor, BLOCK: tl.constexpr, IS_TURNED: tl.constexpr) -> tl.tuple:
    values = ()
    for place in tl.static_range(len(BLOCK.loaded)):
        values += (load_row(rows, block * BLOCK.advance + BLOCK.loaded[place], IS_TURNED),)
    return values

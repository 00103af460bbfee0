"""What the depthwise kernels share: one spatial axis is *unrolled*, and the others are *looped* over.

A thread computes a block of rows along the unrolled axis (register tiling), so it reuses each loaded value for several
taps. Which ones is worked out here, and compiled in. The looped axes are index maps, with one of their taps at each
*step* of the mainloop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._index import Index
from pullback.coords._program import IndexMap, compile_map
from pullback.coords._triton.operand import Operand, as_operand, load_at, locate, store_at
from pullback.device_lib.strided import divisible
from pullback.ops.conv.call import Convolution
from pullback.ops.conv.geometry import NO_AXIS, Axis, RowBlock, row_block
from pullback.ops.conv.triton.heuristics import DepthwiseConfig, depthwise_axes
from pullback.runtime.sizes import round_up


@dataclass(frozen=True)
class Stencil:
    axes: tuple[Axis, ...]
    place: int | None  # of the unrolled axis
    config: DepthwiseConfig
    channels: int
    channels_last: bool

    @classmethod
    def of(cls, call: Convolution, kind: int, config: DepthwiseConfig) -> "Stencil":
        channels_last, place = depthwise_axes(call, kind)
        return cls(call.axes, place, config, call.groups, channels_last)

    @property
    def unrolled(self) -> Axis:
        return NO_AXIS if self.place is None else self.axes[self.place]

    @property
    def looped(self) -> list[Axis]:
        return [axis for place, axis in enumerate(self.axes) if place != self.place]

    def joined(self, looped: Sequence[Index | int], unrolled: Index | int = 0) -> list[Index | int]:
        """An index for each axis."""
        return list(looped) if self.place is None else [*looped[: self.place], unrolled, *looped[self.place :]]

    def block(self, of_input: bool) -> RowBlock:
        return row_block(self.unrolled, 1 if self.place is None else self.config.rows, of_input)

    def operand(
        self, tensor: Tensor, pixels: Sequence[int], scalars: Sequence[int], index_map: IndexMap, has_rows: bool = True
    ) -> Operand:
        """`index_map` takes a pixel, which is a sample and an index on each looped axis; a channel; and `scalars`."""
        sizes = (math.prod(pixels) + 1, round_up(self.channels, self.config.channels), *scalars)
        vector = math.gcd(self.config.vector, self.rows_of(tensor)[1]) if has_rows else self.config.vector
        return as_operand(tensor, compile_map(tensor, sizes, index_map), vector, axis=int(self.channels_last))

    def rows_of(self, tensor: Tensor) -> tuple[int, int]:
        """The size and the stride of the unrolled axis, in the input or the output."""
        return (1, 0) if self.place is None else (tensor.shape[2 + self.place], tensor.stride(2 + self.place))


class Rows(NamedTuple):
    """A tile at row 0 of the unrolled axis, and how to reach the others."""

    pointers: tl.tensor
    valid: tl.tensor
    total: tl.tensor
    stride: tl.tensor


@triton.jit
def locate_rows(operand: Operand, uppers: tl.tuple, total: tl.tensor, stride: tl.tensor) -> Rows:
    pointers, valid = locate(operand, uppers)
    pointers, valid = tl.broadcast(pointers, valid)
    return Rows(pointers, valid, total, divisible(stride, operand.vector))


@triton.jit
def _at_row(rows: Rows, row: tl.tensor) -> tl.tuple:
    return rows.pointers + row.to(tl.int64) * rows.stride, rows.valid & (row.to(tl.uint32) < rows.total.to(tl.uint32))


@triton.jit
def load_row(rows: Rows, row: tl.tensor, IS_TRANSPOSED: tl.constexpr) -> tl.tensor:
    pointers, valid = _at_row(rows, row)
    return load_at(pointers, valid, IS_TRANSPOSED).to(tl.float32)


@triton.jit
def store_row(rows: Rows, row: tl.tensor, tile: tl.tensor, IS_TRANSPOSED: tl.constexpr) -> None:
    pointers, valid = _at_row(rows, row)
    store_at(pointers, valid, tile, IS_TRANSPOSED)


@triton.jit
def load_block(rows: Rows, block: tl.tensor, BLOCK: tl.constexpr, IS_TRANSPOSED: tl.constexpr) -> tl.tuple:
    values = ()
    for place in tl.static_range(len(BLOCK.loaded)):
        values += (load_row(rows, block * BLOCK.advance + BLOCK.loaded[place], IS_TRANSPOSED),)
    return values

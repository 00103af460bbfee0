"""A convolution's geometry, stated once: `pixel = position * stride + tap * dilation - left`, on each axis.

`column_view` is that equation as a view. Reading through it is unfold, and adding through it is fold or backward-data.
Adding needs atomics, so `Cells` and `Phases` solve it the other way: for the positions and taps that reach a pixel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from pullback.coords import Embed, Merge, PassThrough, View
from pullback.coords._index import Index, Trace
from pullback.runtime.sizes import ceil_div

Number = TypeVar("Number", Index, int)


class Axis(NamedTuple):
    """The right padding is whatever makes `positions` windows fit."""

    pixels: int
    positions: int
    taps: int
    stride: int
    dilation: int
    left: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def right(self) -> int:
        """Negative if the last pixels are in no window."""
        return (self.positions - 1) * self.stride + self.span - self.left - self.pixels

    def pixel(self, position: Number, tap: Number) -> Number:
        return position * self.stride + tap * self.dilation - self.left


def as_axes(*fields: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(map(Axis._make, zip(*fields, strict=True)))


def column_view(samples: int, channels: int, axes: Sequence[Axis]) -> View:
    """An image as `[samples, channels * taps, positions]`. Embed's offset does the padding."""
    rank = len(axes)
    windows = [Embed((axis.taps, axis.positions), (axis.dilation, axis.stride), -axis.left) for axis in axes]
    view = View((samples, channels, *(axis.pixels for axis in axes))).transform(PassThrough(), PassThrough(), *windows)
    view = view.permute(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))
    return view.transform(PassThrough(), Merge(1 + rank), Merge(rank))


class Cells(NamedTuple):
    """An axis cut into cells of `hop * stride` pixels, its *slots*. All slots of a cell read the same few positions.

    A slot may have no tap for one of those *reads*. Its weight is then zero.
    """

    axis: Axis
    hop: int
    shift: int  # slots of the first cell that lie before the first pixel

    @classmethod
    def of(cls, axis: Axis, hop: int = 1) -> "Cells":
        """Cells that start with a window need the fewest reads, and cells that start with the image are the fewest."""
        return min(cls(axis, hop, 0), cls(axis, hop, axis.left % axis.stride), key=lambda cells: cells.reads)

    @property
    def slots(self) -> int:
        return self.hop * self.axis.stride

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.axis.pixels + self.shift, self.slots)

    @property
    def reads(self) -> int:
        if self.slots == 1:
            return self.axis.taps
        return self._first_read + (self.axis.span - 1 + self.shift - self.axis.left) // self.axis.stride + 1

    @property
    def _first_read(self) -> int:
        return (self.slots - 1 - self.shift + self.axis.left) // self.axis.stride

    def pixel(self, cell: Index, slot: Index) -> Index:
        return cell * self.slots + slot - self.shift

    def cell_and_slot(self, trace: Trace, pixel: Index) -> list[Index]:
        return trace.digits(pixel + self.shift, (self.count, self.slots))

    def position(self, cell: Index, read: Index) -> Index:
        return cell * self.hop + self._first_read - read * (self.axis.dilation if self.slots == 1 else 1)

    def tap(self, trace: Trace, slot: Index, read: Index) -> Index:
        if self.slots == 1:
            return read
        axis = self.axis
        distance = slot - self.shift + axis.left + (read - self._first_read) * axis.stride
        tap, between = trace.digits(distance, (axis.taps, axis.dilation))
        trace.within(between, 1)
        return tap


class Phases(NamedTuple):
    """An axis dealt into `stride` phases. The pixels of one phase have the same taps, so no weight is zero.

    With `g = gcd(stride, dilation)`, phase `p` has the taps from `p` on, `period = stride / g` apart. It has none if
    `p >= period`.
    """

    axis: Axis

    @property
    def period(self) -> int:
        return self.axis.stride // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.axis.pixels, self.axis.stride)

    def pixel(self, trace: Trace, cell: Index, phase: Index) -> Index:
        return cell * self.axis.stride + self._first_pixel(trace, phase)[1]

    def position(self, trace: Trace, cell: Index, phase: Index, read: Index) -> Index:
        step = self.axis.dilation * self.period // self.axis.stride
        return cell - self._first_pixel(trace, phase)[0] - read * step

    def tap(self, phase: Index, read: Index) -> Index:
        return phase + read * self.period

    def _first_pixel(self, trace: Trace, phase: Index) -> tuple[Index, Index]:
        """The pixel that position 0 reaches with the phase's first tap, as a multiple of the stride and a rest."""
        axis = self.axis
        gap, tap = trace.digits(phase, (axis.stride // self.period, self.period))
        lead = ceil_div(axis.left, axis.stride)  # keeps what is divided from being negative
        pixel = gap + axis.pixel(Index({}, lead), tap)
        cells, rest = trace.digits(pixel, (pixel.bounds[1] // axis.stride + 1, axis.stride))
        return cells - lead, rest

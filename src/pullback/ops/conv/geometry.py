"""A convolution's geometry on each axis, where a *tap* is an index into the filter:

    input_index = output_index * stride + tap * dilation - left

`im2col_view` is that equation as a view: a gather through it is unfold, and a scatter-add is fold or dgrad. Scattering
needs atomics, so `SubPixel` and `Polyphase` invert it: they list the outputs and taps that reach a given input.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from pullback.coords import Embed, Merge, PassThrough, View
from pullback.coords._index import Index, Trace
from pullback.runtime.sizes import ceil_div, round_up

Number = TypeVar("Number", Index, int)


class Axis(NamedTuple):
    input_size: int
    output_size: int
    kernel_size: int
    stride: int
    dilation: int
    left: int  # padding

    @property
    def span(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def right(self) -> int:
        """The padding that `output_size` implies. Negative if the last inputs are in no window."""
        return (self.output_size - 1) * self.stride + self.span - self.left - self.input_size

    @property
    def mirrored(self) -> "Axis":
        """With a stride of 1: from the output to the input, under the reversed filter."""
        return Axis(self.output_size, self.input_size, self.kernel_size, 1, self.dilation, self.span - 1 - self.left)

    def input_index(self, output_index: Number, tap: Number) -> Number:
        return output_index * self.stride + tap * self.dilation - self.left


NO_AXIS = Axis(1, 1, 1, 1, 1, 0)


def as_axes(*fields: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(map(Axis._make, zip(*fields, strict=True)))


class RowBlock(NamedTuple):
    """Which rows a block loads, and which of them each of its own rows reads at each tap."""

    rows: int
    kernel_size: int
    advance: int  # of the loaded rows, from one block to the next
    loaded: tuple[int, ...]  # relative to `block * advance`
    reads: tuple[int, ...]  # [tap, own row]: an index into `loaded`, or -1


def row_block(axis: Axis, rows: int, of_input: bool) -> RowBlock:
    """A block of the input's rows, as in dgrad, loads the output's; and the other way round."""
    rows = round_up(rows, axis.stride) if of_input else rows

    def row_read(tap: int, row: int) -> int | None:
        if not of_input:
            return axis.input_index(row, tap)
        output_index, rest = divmod(row - axis.input_index(0, tap), axis.stride)
        return None if rest else output_index

    others = [row_read(tap, row) for tap in range(axis.kernel_size) for row in range(rows)]
    loaded = tuple(sorted({other for other in others if other is not None}))
    reads = tuple(-1 if other is None else loaded.index(other) for other in others)
    return RowBlock(rows, axis.kernel_size, rows // axis.stride if of_input else rows * axis.stride, loaded, reads)


def im2col_view(samples: int, channels: int, axes: Sequence[Axis]) -> View:
    """The input as `[N, C * prod(kernel_size), prod(output_size)]`. Embed's offset does the padding."""
    rank = len(axes)
    windows = [Embed((axis.kernel_size, axis.output_size), (axis.dilation, axis.stride), -axis.left) for axis in axes]
    view = View((samples, channels, *(axis.input_size for axis in axes)))
    view = view.transform(PassThrough(), PassThrough(), *windows)
    view = view.permute(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))
    return view.transform(PassThrough(), Merge(1 + rank), Merge(rank))


class SubPixel(NamedTuple):
    """As in a sub-pixel (depth-to-space) convolution: the input is cut into *cells* of whole strides.

    All inputs of a cell read the same few outputs, one at each *step*. The weight is zero for an input that no tap
    joins to that output.
    """

    axis: Axis
    strides_per_cell: int
    shift: int  # how far the first cell starts before the input

    @classmethod
    def of(cls, axis: Axis, strides_per_cell: int = 1) -> "SubPixel":
        """Aligning cells with the windows may save a step. If not, align them with the input, which may save a cell."""
        candidates = (cls(axis, strides_per_cell, shift) for shift in (0, axis.left % axis.stride))
        return min(candidates, key=lambda candidate: candidate.steps)

    @property
    def cell_size(self) -> int:
        return self.strides_per_cell * self.axis.stride

    @property
    def cells(self) -> int:
        return ceil_div(self.axis.input_size + self.shift, self.cell_size)

    @property
    def steps(self) -> int:
        if self.cell_size == 1:
            return self.axis.kernel_size
        return self._first_output + (self.axis.span - 1 + self.shift - self.axis.left) // self.axis.stride + 1

    @property
    def _first_output(self) -> int:
        """That cell 0 reads at step 0. Later steps go backwards."""
        return (self.cell_size - 1 - self.shift + self.axis.left) // self.axis.stride

    def input_index(self, cell: Index, offset: Index) -> Index:
        return cell * self.cell_size + offset - self.shift

    def cell_and_offset(self, trace: Trace, input_index: Index) -> list[Index]:
        return trace.digits(input_index + self.shift, (self.cells, self.cell_size))

    def output_index(self, cell: Index, step: Index) -> Index:
        distance = self.axis.dilation if self.cell_size == 1 else 1
        return cell * self.strides_per_cell + self._first_output - step * distance

    def tap(self, trace: Trace, offset: Index, step: Index) -> Index:
        if self.cell_size == 1:
            return step
        axis = self.axis
        distance = offset - self.shift + axis.left + (step - self._first_output) * axis.stride
        tap, between = trace.digits(distance, (axis.kernel_size, axis.dilation))
        trace.within(between, 1)
        return tap


class Polyphase(NamedTuple):
    """The input is split into `stride` phases. All inputs of a phase use the same taps, so no weight is zero.

    With `period = stride / gcd(stride, dilation)`, phase `p` uses tap `p + step * period` at each *step*. It uses none
    if `p >= period`. A *cell* holds one input of each phase.
    """

    axis: Axis

    @property
    def period(self) -> int:
        return self.axis.stride // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def cells(self) -> int:
        return ceil_div(self.axis.input_size, self.axis.stride)

    def input_index(self, trace: Trace, cell: Index, phase: Index) -> Index:
        return cell * self.axis.stride + self._first_input(trace, phase)[1]

    def output_index(self, trace: Trace, cell: Index, phase: Index, step: Index) -> Index:
        distance = self.axis.dilation * self.period // self.axis.stride
        return cell - self._first_input(trace, phase)[0] - step * distance

    def tap(self, phase: Index, step: Index) -> Index:
        return phase + step * self.period

    def _first_input(self, trace: Trace, phase: Index) -> tuple[Index, Index]:
        """The input that output 0 reaches with the phase's first tap, as `divmod(input_index, stride)`."""
        axis = self.axis
        gap, tap = trace.digits(phase, (axis.stride // self.period, self.period))
        lead = ceil_div(axis.left, axis.stride)  # keeps the dividend from being negative
        index = gap + axis.input_index(Index({}, lead), tap)
        cells, rest = trace.digits(index, (index.bounds[1] // axis.stride + 1, axis.stride))
        return cells - lead, rest

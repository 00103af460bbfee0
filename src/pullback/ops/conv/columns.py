"""Unfold and fold, on any device. Unfold reads through the column view. Fold has each pixel read its own terms."""

from collections.abc import Sequence

from torch import Tensor

from pullback.coords._autograd import gather_by_chain, scattering
from pullback.coords._index import Index, Trace, linear_index
from pullback.coords._move import Move, as_it_is, move
from pullback.ops.conv.geometry import Axis, Cells, column_view


def unfold(image: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    view = column_view(image.shape[0], image.shape[1], axes)
    return gather_by_chain(image, view.shape, view._chain)


def fold(columns: Tensor, image: Tensor, axes: tuple[Axis, ...]) -> None:
    if columns.numel() == 0 or image.numel() == 0:
        image.zero_()
    elif all(axis.span == axis.taps == axis.stride and axis.right >= 0 for axis in axes):
        # The windows tile the image, so this is only a permutation.
        move(columns, image, scattering(columns.shape, column_view(image.shape[0], image.shape[1], axes)._chain, False))
    else:
        move(columns, image, _summing(columns.shape, image.shape, axes))


def _summing(columns_shape: Sequence[int], shape: Sequence[int], axes: Sequence[Axis]) -> Move:
    all_cells = [Cells.of(axis) for axis in axes]

    def in_columns(trace: Trace, sample: Index, channel: Index, *rest: Index) -> Sequence[Index]:
        taps, positions = [], []
        for cells, pixel, read in zip(all_cells, rest, rest[len(axes) :], strict=False):
            cell, slot = cells.cell_and_slot(trace, pixel)
            taps.append(trace.within(cells.tap(trace, slot, read), cells.axis.taps))
            positions.append(trace.within(cells.position(cell, read), cells.axis.positions))
        row = linear_index([channel, *taps], [shape[1], *(axis.taps for axis in axes)])
        column = linear_index(positions, [axis.positions for axis in axes])
        return sample, trace.trusting(row, columns_shape[1]), trace.trusting(column, columns_shape[2])

    return Move(shape[:2], shape[2:], in_columns, as_it_is, [cells.reads for cells in all_cells])

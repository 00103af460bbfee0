"""Unfold (im2col) and fold (col2im), as index maps. `coords` chooses the backend that copies through them."""

from collections.abc import Sequence

from torch import Tensor

from pullback.coords._autograd import gather_by_chain
from pullback.coords._copy import Copy, identity, scattering
from pullback.coords._dispatch import run_copy
from pullback.coords._index import Index, Indices, Trace, linear_index
from pullback.ops.conv.geometry import Axis, SubPixel, im2col_view


def unfold(input: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    view = im2col_view(input.shape[0], input.shape[1], axes)
    return gather_by_chain(input, view.shape, view._chain)


def fold(columns: Tensor, folded: Tensor, axes: tuple[Axis, ...]) -> None:
    if columns.numel() == 0 or folded.numel() == 0:
        folded.zero_()
    elif all(axis.span == axis.kernel_size == axis.stride and axis.right >= 0 for axis in axes):
        # The windows tile the result, so this is only a permutation.
        view = im2col_view(folded.shape[0], folded.shape[1], axes)
        run_copy(columns, folded, scattering(columns.shape, view._chain, accumulates=False))
    else:
        run_copy(columns, folded, _col2im(columns.shape, folded.shape, axes))


def _col2im(columns_shape: Sequence[int], shape: Sequence[int], axes: Sequence[Axis]) -> Copy:
    """Each element of the result gathers its own terms, so there are no atomics."""
    splits = [SubPixel.of(axis) for axis in axes]

    def in_columns(trace: Trace, sample: Index, channel: Index, *rest: Index) -> Indices:
        taps, outputs = [], []
        for split, input_index, step in zip(splits, rest, rest[len(axes) :], strict=False):
            cell, offset = split.cell_and_offset(trace, input_index)
            taps.append(trace.within(split.tap(trace, offset, step), split.axis.kernel_size))
            outputs.append(trace.within(split.output_index(cell, step), split.axis.output_size))
        row = linear_index([channel, *taps], [shape[1], *(axis.kernel_size for axis in axes)])
        column = linear_index(outputs, [axis.output_size for axis in axes])
        return sample, trace.assume_within(row, columns_shape[1]), trace.assume_within(column, columns_shape[2])

    return Copy(shape[:2], shape[2:], in_columns, identity, [split.steps for split in splits])

"""Between dense and compressed tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.ops.block_layout.structure import HEADER, Array, Structure, places_of, structure_of
from pullback.runtime._torch_compat import is_exporting_onnx
from pullback.runtime.ops import UNCAPTURED, define_operator

# An operator, so that compiled code finds the places on the device too.
_block_places = define_operator(
    "block_places",
    "(Tensor layout, Device device) -> Tensor",
    lambda layout, device: torch.stack(structure_of(layout).tables(device, places_of)),
    lambda layout, device: layout.new_empty((3, layout.shape[0] - HEADER), device=device),
    UNCAPTURED,
)


def places_on(handle: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The head, row and column of each stored block."""
    if is_exporting_onnx():
        handle = handle.to(device)
        flat, rows, columns = handle[HEADER:], handle[1], handle[2]
        return flat // (rows * columns), flat // columns % rows, flat % columns
    head, row, column = _block_places(handle, device)
    return head, row, column


def as_blocks(dense: Tensor, height: int, width: int) -> Tensor:
    """View `[B, H, M, N]` as `[B, H, block row, block column, height, width]`."""
    batch, heads, rows, columns = dense.shape
    return dense.view(batch, heads, rows // height, height, columns // width, width).transpose(3, 4)


def compress(dense: Tensor, handle: Tensor, block: int) -> Tensor:
    head, row, column = places_on(handle, dense.device)
    return as_blocks(dense, block, block)[:, head, row, column].contiguous()


def to_dense(x: Tensor, handle: Tensor, shape: tuple[int, int, int], fill: float) -> Tensor:
    head, row, column = places_on(handle, x.device)
    if is_exporting_onnx():  # the TorchScript exporter loses what is written through a view
        heads, rows, columns, block = shape[0], shape[1] // x.shape[2], shape[2] // x.shape[3], x.shape[2]
        index = ((head * rows + row) * columns + column)[:, None, None].expand_as(x)
        blocks = x.new_full((x.shape[0], heads * rows * columns, block, block), fill).scatter(1, index, x)
        return blocks.view(x.shape[0], heads, rows, columns, block, block).transpose(3, 4).reshape(x.shape[0], *shape)
    dense = x.new_full((x.shape[0], *shape), fill)
    as_blocks(dense, x.shape[2], x.shape[3])[:, head, row, column] = x
    return dense


class _Targets(NamedTuple):
    """The blocks of a broadcast tensor that stored blocks read, and for each stored block, which of them."""

    head: Array
    row: Array
    column: Array
    number: Array


def _targets(structure: Structure, varies: tuple[bool, ...]) -> _Targets:
    sizes = structure.heads, structure.rows, structure.columns
    flat = np.ravel_multi_index([place * own for place, own in zip(structure.places, varies, strict=True)], sizes)
    distinct, number = np.unique(flat, return_inverse=True)
    head, row, column = np.unravel_index(distinct, sizes)
    return _Targets(head, row, column, number)


def sum_into_dense(dense: Tensor, x: Tensor, structure: Structure) -> None:
    """Set `dense`, of four axes, to a compressed tensor summed over those on which it has size 1."""
    height, width = (min(size, structure.block) for size in dense.shape[2:])
    x = x.sum_to_size(dense.shape[0], x.shape[1], height, width)
    head, row, column, number = structure.tables(x.device, _targets, tuple(size > 1 for size in dense.shape[1:]))
    sums = x.new_zeros((len(x), len(head), height, width)).index_add_(1, number, x)  # type: ignore[arg-type]
    as_blocks(dense.zero_(), height, width)[:, head, row, column] = sums.to(dense.dtype)

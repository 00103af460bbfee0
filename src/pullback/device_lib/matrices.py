"""A tensor as kernels see it: a batch of strided matrices, addressed by an index tuple and a tile's corner.

Triton 3.6 is strict about tuples of arguments. One that holds both values and tuples must end in a constant, and must
not hold None if its `len` is taken. One that holds a constant tuple cannot be compared with None. A named tuple inside
a constant tuple loses its names.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

# A stride of 0 that is known at compile time, and so costs no instruction.
BROADCAST = tl.constexpr(0)
Stride: TypeAlias = int | tl.constexpr


class Matrices(NamedTuple):
    """A pointer with its strides.

    Batch and row strides are in bytes. Triton specialises on integers that 16 divides, so in bytes it learns just what
    a vector load needs; in elements, 16-bit rows of 8 or 24 would be loaded one element at a time.
    """

    pointer: Any
    batch: tuple[Stride, ...]
    row: Stride
    column: Stride
    itemsize: tl.constexpr  # last, or Triton 3.6 would lose the constants in `batch`


def matrices_of(tensor: Tensor) -> Matrices:
    """With its leading axes as the batch, in their order. An axis of size 1 broadcasts."""
    itemsize = tensor.element_size()
    *batch, row, column = (step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    in_bytes = tuple(stride * itemsize or BROADCAST for stride in batch)
    return Matrices(tensor, in_bytes, row * itemsize, column, tl.constexpr(itemsize))


@triton.jit
def unravel(number: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The digits of `number` in the mixed radix `sizes`, fastest first, and what is left of it."""
    index = ()
    for axis in tl.static_range(len(sizes)):
        # Unsigned division is the shorter.
        quotient = (tl.cast(number, tl.uint32) // tl.cast(sizes[axis], tl.uint32)).to(tl.int32)
        index += (number - quotient * sizes[axis],)
        number = quotient
    return index, number


@triton.jit
def offset_of(index: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = tl.cast(0, tl.int64)  # Gluon calls this too, and has no tl.full
    for axis in tl.static_range(len(strides)):
        if strides[axis] is not BROADCAST:
            offset += tl.cast(index[axis], tl.int64) * strides[axis]
    return offset


@triton.jit
def start_of_row(matrices: Matrices, index: tl.tuple, row: tl.tensor) -> tl.tensor:
    offset = offset_of(index, matrices.batch) + offset_of((row,), (matrices.row,))
    return (matrices.pointer.to(tl.pointer_type(tl.int8)) + offset).to(matrices.pointer.dtype)


@triton.jit
def rows_from(row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A tile's rows. Here and below, `row` is the first of them, or a vector of them all; and so is `column`."""
    if len(tl.cast(row, tl.int32).shape) == 0:
        return row + tl.arange(0, ROWS)
    else:
        return row


@triton.jit
def tile_pointers(
    matrices: Matrices, index: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Pointers to a tile. A broadcast axis has size 1. If `row` is a vector, the index's entries may be too."""
    corner = start_of_row(matrices, index, row)
    if len(tl.cast(column, tl.int32).shape) == 0:
        corner += offset_of((column,), (matrices.column,))
        columns = tl.arange(0, COLUMNS)
    else:
        columns = column
    if len(corner.shape) > 0:
        corner = corner[:, None]
    # The steps within the tile do not depend on its corner, so a loop computes them once.
    steps = tl.zeros([1, 1], tl.int64)
    if matrices.row is not BROADCAST and len(tl.cast(row, tl.int32).shape) == 0:
        steps += tl.arange(0, ROWS).to(tl.int64)[:, None] * (matrices.row // matrices.itemsize)
    if matrices.column is not BROADCAST:
        steps += columns.to(tl.int64)[None, :] * matrices.column
    return corner + steps


@triton.jit
def tile_inside(
    matrices: Matrices, row: tl.tensor, column: tl.tensor, shape: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Which of `tile_pointers` lie within a matrix of `shape`."""
    inside = tl.full([1, 1], True, tl.int1)
    if len(tl.cast(row, tl.int32).shape) > 0:
        inside &= (row < shape[0])[:, None]
    elif matrices.row is not BROADCAST:
        inside &= (tl.arange(0, ROWS) < tl.cast(shape[0], tl.int32) - row)[:, None]
    if len(tl.cast(column, tl.int32).shape) > 0:
        inside &= (column < shape[1])[None, :]
    elif matrices.column is not BROADCAST:
        inside &= (tl.arange(0, COLUMNS) < tl.cast(shape[1], tl.int32) - column)[None, :]
    return inside


@triton.jit
def load_tile(
    matrices: Matrices,
    index: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    shape: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile, with zeros outside `shape`."""
    pointers = tile_pointers(matrices, index, row, column, ROWS, COLUMNS)
    pointers, inside = tl.broadcast(pointers, tile_inside(matrices, row, column, shape, ROWS, COLUMNS))
    return tl.load(pointers, inside, other=0)


@triton.jit
def store_tile(
    matrices: Matrices, index: tl.tuple, row: tl.tensor, column: tl.tensor, shape: tl.tuple, tile: tl.tensor
) -> None:
    pointers = tile_pointers(matrices, index, row, column, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, tile_inside(matrices, row, column, shape, tile.shape[0], tile.shape[1]))


@triton.jit
def row_pointers(matrices: Matrices, index: tl.tuple, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to one or a vector of columns, of one row."""
    return start_of_row(matrices, index, row) + tl.cast(columns, tl.int64) * matrices.column


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Triton's own default is TF32 on the GPUs that have it. Asking for it by name fails on the others.

    Triton 3.6's pipeliner can fail if the result's first use is inside a branch.
    """
    if b.dtype == tl.float32 and not TF32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)

"""The batch axes of a call, in the order that programs take them.

The heads split into (Hkv, group), after which every tensor is a batch of matrices over the same axes: k merely
broadcasts along the group, as a bias does along the batch. Fastest first, the order is the group, the *inner* axis,
then the rest. The inner axis is one that all pair biases share, where there is one. So neighbouring programs find
a bias and its gradient in L2, and one program can take a *batch group* of matrices along it for one load of the bias.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import BROADCAST, Matrices, Stride
from pullback.ops.attention.call import Call, matrix_shape, varies

Strides = tuple[Stride, ...]


class Axes(NamedTuple):
    natural: tuple[int, ...]  # the sizes as (*leading, Hkv, group)
    order: tuple[int, ...]  # places in `natural`, fastest first
    sizes: tuple[int, ...]  # the sizes in that order
    shared: bool = False  # whether the matrices along the inner axis share every pair bias
    varlen: bool = False

    @staticmethod
    def over(batch: Sequence[int]) -> "Axes":
        """For a tensor on its own."""
        natural = (*(batch or [1]), 1)
        return Axes(natural, tuple(reversed(range(len(natural)))), natural[::-1])

    def matrices(self, tensor: Tensor) -> Matrices:
        """A tensor of shape `[..., H or Hkv or 1, rows, columns]`."""
        itemsize = tensor.element_size()
        natural = _natural_strides(self.natural, tensor.shape[:-2], tensor.stride()[:-2])
        batch = tuple(natural[axis] * itemsize or BROADCAST for axis in self.order)
        row, column = (0, 0, *tensor.stride())[-2:]
        return Matrices(tensor, batch, row * itemsize, column, tl.constexpr(itemsize))

    def stacked(self, tensor: Tensor) -> Matrices:
        """Several such tensors along a first axis, which comes first in an index too."""
        first = self.matrices(tensor[0])
        return first._replace(pointer=tensor, batch=(tensor.stride(0) * tensor.element_size(), *first.batch))

    def rows(self, tensor: Tensor) -> Matrices:
        """q, k, v or their like. Its row stride is compiled in when it is a constant of the model, such as D or H * D.

        Addresses within a tile are then immediates, which frees the registers for one more program on an SM.
        A stride that spans a batch axis would compile anew for each batch size, and stays a variable.
        """
        matrices, row = self.matrices(tensor), tensor.stride(-2)
        spans_batch = any(varies(tensor, axis) and tensor.stride(axis) < row for axis in range(-tensor.ndim, -3))
        return matrices if spans_batch or row == 0 else matrices._replace(row=tl.constexpr(matrices.row))

    def of_queries(self, matrices: Matrices) -> Matrices:
        """With a row for each query. In a varlen call, the index says where they start; see seqlen_info.py."""
        return self._starting(matrices, matrices.row)

    def of_keys(self, matrices: Matrices) -> Matrices:
        return self._starting(matrices, BROADCAST, matrices.row)

    def by_query(self, matrices: Matrices) -> Matrices:
        """With a column for each query."""
        return self._starting(matrices, matrices.column * matrices.itemsize.value)

    def by_block(self, matrices: Matrices, block: int) -> Matrices:
        """The same, where each sequence starts at a whole block of columns."""
        return self._starting(matrices, BROADCAST, BROADCAST, block * matrices.itemsize.value)

    def _starting(self, matrices: Matrices, *strides: Stride) -> Matrices:
        return matrices._replace(batch=matrices.batch + strides) if self.varlen else matrices

    def term(self, tensor: Tensor) -> Matrices:
        """A bias or mask, which may also broadcast along the queries and the keys."""
        _, batch, row, column, itemsize = self.matrices(tensor)
        row, column = row if varies(tensor, -2) else BROADCAST, column if varies(tensor, -1) else BROADCAST
        return Matrices(tensor, batch, row, column, itemsize)

    def counting(self, with_heads: bool = True) -> Strides:
        """Strides that number the matrices, or else the samples, in their natural order."""
        sizes = self.natural if with_heads else (*self.natural[:-2], 1, 1)
        return tuple(math.prod(sizes[axis + 1 :]) if sizes[axis] > 1 else BROADCAST for axis in self.order)

    def sizes_of(self, matrices: Matrices) -> tuple[int, ...]:
        """The sizes, with 1 wherever `matrices` broadcasts."""
        return tuple(1 if step is BROADCAST else size for size, step in zip(self.sizes, matrices.batch, strict=True))


def axes_of(call: Call) -> Axes:
    *leading, heads = call.shape[:-2]
    natural = (*leading, call.k.shape[-3], heads // call.k.shape[-3])
    pair_biases = [bias.shape[:-2] for bias in call.biases if min(matrix_shape(bias)) > 1]
    pair_biases += [] if call.table is None else [call.table.shape[:-2]]
    group = len(natural) - 1
    others = list(reversed(range(group)))
    biases = [_natural_strides(natural, shape, [1] * len(shape)) for shape in pair_biases]
    shared = [axis for axis in others if biases and natural[axis] > 1 and not any(bias[axis] for bias in biases)]
    inner = max(shared, key=natural.__getitem__, default=others[0])
    order = (group, inner, *(axis for axis in others if axis != inner))
    return Axes(natural, order, tuple(natural[axis] for axis in order), bool(shared), call.is_varlen)


def _natural_strides(natural: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Strides along `(*leading, Hkv, group)`, 0 where the tensor broadcasts."""
    missing = [0] * (len(natural) - 1 - len(shape))
    *leading, head = missing + [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    kv_heads, group = natural[-2:]
    if head == 0 or shape[-1] == kv_heads:
        return [*leading, head, 0]
    return [*leading, head * group if kv_heads > 1 else 0, head]

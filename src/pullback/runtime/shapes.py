"""The sizes and strides of tensors while a plan is recorded, where some are symbols.

Only the views and copies below carry symbols through. Reading the shape of any other result pins them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]

    @staticmethod
    def dense(sizes: Sequence[Any], order: Sequence[int] | None = None) -> "Shape":
        """`order` lists the axes from the slowest in memory to the fastest."""
        strides, step = [1] * len(sizes), 1
        for axis in reversed(range(len(sizes)) if order is None else order):
            strides[axis], step = step, step * (sizes[axis] or 1)
        return Shape(tuple(sizes), tuple(strides))

    @property
    def extent(self) -> Any:
        """In elements, from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))

    def is_contiguous(self) -> bool:
        axes = zip(self.sizes, self.strides, Shape.dense(self.sizes).strides, strict=True)
        return 0 in self.sizes or all(stride == dense or size == 1 for size, stride, dense in axes)


def _along(numbers: tuple[Any, ...], dim: int | None = None) -> Any:
    return numbers if dim is None else numbers[dim]


# By the name of a tensor's method or attribute. Each takes the shape, the tensor and the method's arguments.
READS: dict[str, Callable[..., Any]] = {
    "shape": lambda shape, _: shape.sizes,
    "size": lambda shape, _, *dim: _along(shape.sizes, *dim),
    "stride": lambda shape, _, *dim: _along(shape.strides, *dim),
    "numel": lambda shape, _: math.prod(shape.sizes),
    "nbytes": lambda shape, tensor: math.prod(shape.sizes) * tensor.itemsize,
    "__len__": lambda shape, _: shape.sizes[0],
    "is_contiguous": lambda shape, _: shape.is_contiguous(),
}


def _transposed(shape: Shape, result: Tensor, first: int = -2, second: int = -1) -> Shape:
    order = list(range(len(shape.sizes)))
    order[first], order[second] = order[second], order[first]
    return Shape(*(tuple(numbers[axis] for axis in order) for numbers in shape))


def _indexed(shape: Shape, result: Tensor, index: Any) -> Shape | None:
    """By indices that start at the first element."""
    items, rest = list(index) if isinstance(index, tuple) else [index], list(zip(*shape, strict=True))
    if any(isinstance(item, (Tensor, list, bool)) for item in items):
        return None
    if Ellipsis in items:
        at, taken = items.index(Ellipsis), sum(item is not None for item in items) - 1
        items[at : at + 1] = [slice(None)] * (len(rest) - taken)
    axes = []
    for item in items:
        if item is None:
            axes.append((1, math.prod(rest[0]) if rest else 1))
            continue
        size, stride = rest.pop(0)
        if item in (slice(None), slice(1)):
            axes.append((size if item == slice(None) else min(1, size), stride))
        elif item != 0:
            return None
    axes += rest
    return Shape(tuple(size for size, _ in axes), tuple(stride for _, stride in axes))


def _unsqueezed(shape: Shape, result: Tensor, dim: int) -> Shape | None:
    return _indexed(shape, result, (*[slice(None)] * (dim % result.ndim), None))


def _selected(shape: Shape, result: Tensor, dim: int, index: int) -> Shape | None:
    return _indexed(shape, result, (*[slice(None)] * (dim % len(shape.sizes)), index))


def _copied(shape: Shape, result: Tensor, *_: Any, memory_format: Any = None, **__: Any) -> Shape | None:
    """torch keeps the order of the axes, where their strides leave no doubt of it."""
    if memory_format == torch.contiguous_format:
        return Shape.dense(shape.sizes)
    order = sorted(range(result.ndim), key=lambda axis: (-result.stride()[axis], result.shape[axis] == 1))
    strides = [shape.strides[axis] for axis in order if shape.sizes[axis] != 1]
    is_plain = memory_format is None and 0 not in shape.sizes and 0 not in shape.strides
    return Shape.dense(shape.sizes, order) if is_plain and all(a > b for a, b in itertools.pairwise(strides)) else None


def _padded(shape: Shape, result: Tensor, pad: Sequence[int], *_: Any, **__: Any) -> Shape | None:
    return Shape.dense([shape.sizes[0] + sum(pad)]) if len(shape.sizes) == 1 else None


def _accumulated(shape: Shape, result: Tensor, *_: Any, **__: Any) -> Shape | None:
    return Shape.dense(shape.sizes) if len(shape.sizes) == 1 else None


# The same, given the result. None means that its shape is not known. None of these has an effect besides its result.
RESULTS: dict[str, Callable[..., Shape | None]] = {
    "transpose": _transposed,
    "mT": _transposed,
    "__getitem__": _indexed,
    "unsqueeze": _unsqueezed,
    "select": _selected,
    "detach": lambda shape, result: shape,
    "contiguous": lambda shape, result: shape if shape.is_contiguous() else Shape.dense(shape.sizes),
    "clone": _copied,
    "to": _copied,
    "float": _copied,
    "pad": _padded,
    "cumsum": _accumulated,
}

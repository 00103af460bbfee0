"""A shape seen through a chain of transforms."""

import math
from collections.abc import Iterator, Sequence

from pullback.coords._index import Index, Trace
from pullback.coords._transforms import Merge, Transform, checked_sizes
from pullback.runtime.checks import as_integer

LARGEST = 2**60  # kernels work out indices in 64 bits, with room to spare

# A chain is a flat tuple of ints, so that it can cross an operator's schema. Each step is (kind, length, *contents).
LINEAR, MERGE, PERMUTE = range(3)


class View:
    """A tensor of `base_shape`, seen as one of `shape`. It holds no data, so one view serves any such tensor."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.base_shape = self.shape = checked_sizes("shape", shape)
        self._chain: tuple[int, ...] = ()

    def _plan_key(self) -> tuple[object, tuple[()]]:
        return (self.base_shape, self.shape, self._chain), ()

    def transform(self, *transforms: Transform) -> "View":
        """Apply transforms side by side, from the first axis on. Merge takes several axes, and the others one each."""
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"each transform must be one from pullback.coords, but got {type(transform).__name__}")
        counts = [as_integer("Merge's axes", t.axes) if isinstance(t, Merge) else 1 for t in transforms]
        if sum(counts) != len(self.shape) or any(count < 1 for count in counts):
            raise ValueError(
                f"the transforms must take all {len(self.shape)} axes of shape {self.shape}, one or more each, but "
                f"take {counts}. PassThrough() keeps an axis as it is"
            )
        view, axis = self, 0
        for transform, count in zip(transforms, counts, strict=True):
            before, lower, after = view.shape[:axis], view.shape[axis : axis + count], view.shape[axis + count :]
            if isinstance(transform, Merge):
                sizes: tuple[int, ...] = (math.prod(lower),)
                view = view._then(before + sizes + after, MERGE, axis, *lower)
            else:
                sizes, weights, offset = transform._over(lower[0])
                _check_size(abs(offset) + sum([abs(w) * size for w, size in zip(weights, sizes, strict=True)]))
                view = view._then(before + sizes + after, LINEAR, axis, lower[0], offset, *weights)
            axis += len(sizes)
        return view

    def permute(self, *order: int) -> "View":
        """Reorder the axes, as `Tensor.permute` does."""
        order = tuple([as_integer("each axis", axis) for axis in order])
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(f"order must name each of the axes 0 to {len(self.shape) - 1} once, but got {order}")
        return self._then(tuple([self.shape[axis] for axis in order]), PERMUTE, *order)

    def lower(self, *index: int) -> tuple[int, ...] | None:
        """The base's index for one of the view's, or None where that is not valid."""
        if len(index) != len(self.shape) or not all(0 <= i < size for i, size in zip(index, self.shape, strict=True)):
            raise IndexError(f"index must lie within the view's shape {self.shape}, but got {index}")
        trace = Trace(())
        lower = follow(self._chain, trace, [Index({}, as_integer("each index", i)) for i in index])
        return None if trace.checks else tuple(index.constant for index in lower)

    def __repr__(self) -> str:
        return f"View({self.base_shape} as {self.shape})"

    def _then(self, shape: tuple[int, ...], kind: int, *contents: int) -> "View":
        _check_size(math.prod(shape))
        view = View(self.base_shape)
        view.shape, view._chain = shape, (kind, len(contents), *contents, *self._chain)
        return view


def _check_size(size: int) -> None:
    if size >= LARGEST:
        raise ValueError(f"a view's sizes and indices must stay under 2**60, but one reaches {size}")


def _steps(chain: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
    while chain:
        kind, length, *rest = chain
        yield kind, rest[:length]
        chain = rest[length:]


def with_leading_axis(chain: Sequence[int]) -> list[int]:
    """The same view of each tensor of a batch."""
    batched: list[int] = []
    for kind, contents in _steps(chain):
        moved = [0, *(axis + 1 for axis in contents)] if kind == PERMUTE else [contents[0] + 1, *contents[1:]]
        batched += kind, len(moved), *moved
    return batched


def follow(chain: Sequence[int], trace: Trace, uppers: Sequence[Index]) -> list[Index]:
    """From a view's coordinates down to its base's."""
    indices = list(uppers)
    for kind, contents in _steps(chain):
        if kind == PERMUTE:
            indices = [indices[contents.index(axis)] for axis in range(len(indices))]
        elif kind == MERGE:
            axis, *sizes = contents
            indices[axis : axis + 1] = trace.digits(indices[axis], sizes)
        else:
            axis, size, offset, *weights = contents
            own = slice(axis, axis + len(weights))
            total = sum(
                (index * weight for index, weight in zip(indices[own], weights, strict=True)), Index({}, offset)
            )
            indices[own] = [trace.within(total, size)]
    return indices

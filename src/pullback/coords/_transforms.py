"""The transforms. Each maps *upper* coordinates, those of the new view, to *lower* ones, those of the old."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pullback.runtime.checks import as_integer


class Linear(NamedTuple):
    """`lower = offset + sum(weights * uppers)`. All transforms but Merge are one of these."""

    sizes: tuple[int, ...]
    weights: tuple[int, ...]
    offset: int = 0


def _integers(name: str, values: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{name} must be a tuple of ints, but got {type(values).__name__}")
    return tuple([as_integer(f"each of {name}", value) for value in values])


def checked_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    sizes = _integers(name, sizes)
    if any(size < 0 for size in sizes):
        raise ValueError(f"{name} must not be negative, but got {sizes}")
    return sizes


@dataclass(frozen=True)
class PassThrough:
    """`lower = upper`"""

    def _over(self, size: int) -> Linear:
        return Linear((size,), (1,))


@dataclass(frozen=True)
class Pad:
    """`lower = upper - left`, which is not valid in the padding."""

    left: int
    right: int

    def _over(self, size: int) -> Linear:
        left, right = checked_sizes("Pad's left and right", (self.left, self.right))
        return Linear((left + size + right,), (1,), -left)


@dataclass(frozen=True)
class Slice:
    """`lower = upper + begin`, up to `end`."""

    begin: int
    end: int

    def _over(self, size: int) -> Linear:
        begin, end = _integers("Slice's begin and end", (self.begin, self.end))
        if not 0 <= begin <= end <= size:
            raise ValueError(f"Slice needs 0 <= begin <= end <= {size}, the axis's size, but got {begin} and {end}")
        return Linear((end - begin,), (1,), begin)


@dataclass(frozen=True)
class Embed:
    """`lower = offset + sum(weights * uppers)`, for uppers of `sizes`. It may overlap; off the axis it is invalid."""

    sizes: Sequence[int]
    weights: Sequence[int]
    offset: int = 0

    def _over(self, size: int) -> Linear:
        sizes, weights = checked_sizes("Embed's sizes", self.sizes), _integers("Embed's weights", self.weights)
        if len(sizes) != len(weights):
            raise ValueError(f"Embed needs a weight for each size, but got sizes {sizes} and weights {weights}")
        return Linear(sizes, weights, as_integer("Embed's offset", self.offset))


@dataclass(frozen=True)
class UnMerge:
    """One axis as several of `sizes`, in row-major order."""

    sizes: Sequence[int]

    def _over(self, size: int) -> Linear:
        sizes = checked_sizes("UnMerge's sizes", self.sizes)
        if math.prod(sizes) != size:
            raise ValueError(f"UnMerge's sizes must multiply to {size}, the axis's size, but got {sizes}")
        return Linear(sizes, tuple([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]))


@dataclass(frozen=True)
class Freeze:
    """`lower = index`. The axis is gone."""

    index: int

    def _over(self, size: int) -> Linear:
        if not 0 <= (index := as_integer("Freeze's index", self.index)) < size:
            raise ValueError(f"Freeze's index must be 0 to {size - 1}, but got {index}")
        return Linear((), (), index)


@dataclass(frozen=True)
class Merge:
    """The next `axes` axes as one, in row-major order."""

    axes: int


Transform = PassThrough | Pad | Slice | Embed | UnMerge | Freeze | Merge

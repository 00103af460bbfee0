"""Strides, dilations, paddings and sizes: checked, and expanded to an entry for each spatial axis."""

from collections.abc import Sequence
from typing import NamedTuple

from pullback.runtime._torch_compat import assert_when_exported
from pullback.runtime.checks import as_integer, surely

LARGEST = 2**30  # of any size along one axis, padding included

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]


class Windows(NamedTuple):
    kernel_size: list[int]
    stride: list[int]
    dilation: list[int]
    left: list[int]
    right: list[int]

    def span(self, axis: int) -> int:
        return (self.kernel_size[axis] - 1) * self.dilation[axis] + 1

    def least_size(self, axis: int, count: int) -> int:
        """Of an input in which `count` windows fit."""
        return (count - 1) * self.stride[axis] + self.span(axis) - self.left[axis] - self.right[axis]

    def output_size(self, name: str, input_size: Sequence[int]) -> list[int]:
        """How many windows fit along each axis."""
        counts = []
        for axis, size in enumerate(input_size):
            room = self.left[axis] + size + self.right[axis] - self.span(axis)
            if surely(room < 0):
                raise ValueError(
                    f"{name} must be at least {size - room} long on spatial axis {axis}, for a window that spans "
                    f"{self.span(axis)} with padding {(self.left[axis], self.right[axis])}, but is {size}"
                )
            counts.append(_size(f"the number of windows along an axis of {name}", room // self.stride[axis] + 1, 1))
        return counts

    def check_fit(self, name: str, input_size: Sequence[int], other: str, output_size: Sequence[int]) -> None:
        for axis, (size, count) in enumerate(zip(input_size, output_size, strict=True)):
            stride, padding = self.stride[axis], (self.left[axis], self.right[axis])
            least = self.least_size(axis, count)
            if surely(count < 1) or surely(size < least) or surely(size >= least + stride):
                most = least + stride - 1
                fitting = f"the sizes {max(least, 0)} to {most} fit" if stride > 1 else f"only {most} fits"
                fitting = "no size fits" if count < 1 or most < 0 else fitting
                raise ValueError(
                    f"{name} is {size} on spatial axis {axis}, but {fitting} {other}'s {count} there, with a window "
                    f"that spans {self.span(axis)}, stride {stride} and padding {padding}"
                )
            # The operator is not told the padding on the right, so it cannot check this itself.
            assert_when_exported(size - least, stride, f"{name} does not fit {other} on spatial axis {axis}")


def _spread(name: str, value: object, rank: int) -> Sequence[object]:
    items = value if isinstance(value, (tuple, list)) else [value]
    if len(items) != rank and len(items) != 1:
        hint = ". To pad one axis unevenly, write ((left, right),)" if name == "padding" and rank == 1 else ""
        raise ValueError(
            f"{name} must be one number, or have an entry for each of {rank} spatial axes, but got {value}{hint}"
        )
    return items if len(items) == rank else [items[0]] * rank


def _size(name: str, value: object, least: int) -> int:
    size = as_integer(name, value)
    if surely(size < least) or surely(size > LARGEST):
        raise ValueError(f"{name} must be {least} to 2**30, but got {size}")
    return size


def per_axis(name: str, value: object, rank: int, least: int) -> list[int]:
    return [_size(name, item, least) for item in _spread(name, value, rank)]


def check_sizes(input_size: Sequence[int], output_size: Sequence[int]) -> None:
    """For the operators. An exported program has made no check of the sizes that vary."""
    per_axis("each spatial size of input", list(input_size), len(input_size), 0)
    per_axis("the number of windows along each axis", list(output_size), len(output_size), 1)


def checked_windows(kernel_size: Sequence[int], stride: PerAxis, padding: Padding, dilation: PerAxis) -> Windows:
    rank, sides = len(kernel_size), []
    if isinstance(padding, str) or (isinstance(padding, tuple) and any(isinstance(item, str) for item in padding)):
        raise TypeError(
            'padding must be numbers here: only convolutions that are not transposed take "same" or "valid"'
        )
    for item in _spread("padding", padding, rank):
        pair = item if isinstance(item, (tuple, list)) else (item, item)
        if len(pair) != 2:
            raise ValueError(f"an axis's padding must be a number or (left, right), but got {item}")
        sides.append([_size("padding", side, 0) for side in pair])
    left, right = [pair[0] for pair in sides], [pair[1] for pair in sides]
    kernel_size = per_axis("the window's size", list(kernel_size), rank, 1)
    windows = Windows(
        kernel_size, per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1), left, right
    )
    for axis in range(rank):
        _size("a dilated window's span", windows.span(axis), 1)
    return windows

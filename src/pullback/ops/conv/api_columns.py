"""`fold` and `unfold`: their arguments checked, and their errors worded."""

import math

from torch import Tensor

from pullback.coords._autograd import on_real_numbers
from pullback.ops.conv.checks import Padding, PerAxis, Windows, checked_windows, per_axis
from pullback.ops.conv.ops import run_fold, run_unfold
from pullback.runtime.checks import check_tensor
from pullback.runtime.dtensors import is_dtensor, over_batch
from pullback.runtime.plan import planned


@planned
def unfold(
    input: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, padding: Padding = 0, stride: PerAxis = 1
) -> Tensor:
    """`[N, C, *sizes]` as columns `[N, C * taps, positions]`, for one to three spatial axes.

    A tuple's length sets the number of spatial axes; with plain numbers there are two. An axis's padding is a number
    or `(left, right)`. N may be absent.
    """
    check_tensor("input", input)
    windows = _windows(kernel_size, dilation, padding, stride)
    rank = len(windows.taps)
    if input.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"input must be [N, C, {rank} spatial sizes], with or without N, but got {list(input.shape)}. "
            "The length of a tuple, such as kernel_size, sets the number of spatial axes"
        )
    pixels = per_axis("each spatial size of input", list(input.shape[-rank:]), rank, 0)
    return _apply(run_unfold, input, rank + 2, pixels, windows.positions("input", pixels), windows)


@planned
def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """Add columns `[N, C * taps, positions]` into an image `[N, C, *output_size]`. It is `unfold`'s gradient."""
    check_tensor("input", input)
    windows = _windows(kernel_size, dilation, padding, stride, output_size)
    pixels = per_axis("output_size", output_size, len(windows.taps), 0)
    positions, taps = windows.positions("output_size", pixels), math.prod(windows.taps)
    if input.ndim not in (2, 3) or input.shape[-2] % taps != 0 or input.shape[-1] != math.prod(positions):
        raise ValueError(
            f"input must be [N, C * {taps}, {math.prod(positions)}], with or without N, for output_size {pixels} has "
            f"{positions} windows along its spatial axes, but got {list(input.shape)}"
        )
    return _apply(run_fold, input, 3, pixels, positions, windows)


def _windows(kernel_size: PerAxis, dilation: PerAxis, padding: Padding, stride: PerAxis, size: PerAxis = 0) -> Windows:
    given = {
        "kernel_size": kernel_size,
        "dilation": dilation,
        "padding": padding,
        "stride": stride,
        "output_size": size,
    }
    lengths = {name: len(value) for name, value in given.items() if isinstance(value, (tuple, list))}
    for name, length in lengths.items():
        if not 1 <= length <= 3:
            raise ValueError(f"{name} must have an entry for each of 1 to 3 spatial axes, but has {length}")
    rank = max(lengths.values()) if lengths else 2
    return checked_windows(per_axis("kernel_size", kernel_size, rank, 1), stride, padding, dilation)


def _apply(
    operator: object, input: Tensor, axes: int, pixels: list[int], positions: list[int], windows: Windows
) -> Tensor:
    batched = input if input.ndim == axes else input.unsqueeze(0)

    def run(own: Tensor) -> Tensor:
        geometry = pixels, positions, windows.taps, windows.stride, windows.dilation, windows.left
        return on_real_numbers("input", operator, own, *geometry)

    result = over_batch(run, batched) if is_dtensor(batched) else run(batched)
    return result if input.ndim == axes else result.squeeze(0)

"""Convolutions, fold and unfold in operators that ONNX has; see `runtime/onnx.py`."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.conv.checks import Windows


def _fixed(windows: Windows) -> Windows:
    return Windows._make([int(size) for size in field] for field in windows)


def _sides(left: Sequence[int], right: Sequence[int]) -> list[int]:
    """For `F.pad`."""
    return [side for pair in reversed(list(zip(left, right, strict=True))) for side in pair]


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> Tensor:
    _, stride, dilation, left, right = _fixed(windows)
    if left != right:
        input, left = F.pad(input, _sides(left, right)), [0] * len(left)
    result: Tensor = getattr(F, f"conv{len(left)}d")(input, weight, bias, stride, left, dilation, groups)
    return result


def convolve_transposed(
    input: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int, extra: Sequence[int]
) -> Tensor:
    """`extra` is the output's padding. It need not be fixed."""
    _, stride, dilation, left, right = _fixed(windows)
    transposed = getattr(F, f"conv_transpose{len(left)}d")
    # ONNX Runtime takes no output padding that only the dilation allows.
    if left == right and all(type(own) is int and own < step for own, step in zip(extra, stride, strict=True)):
        result: Tensor = transposed(input, weight, bias, stride, left, extra, groups, dilation)
        return result
    result = F.pad(transposed(input, weight, None, stride, 0, 0, groups, dilation), _sides([0] * len(left), extra))
    for axis, (before, after) in enumerate(zip(left, right, strict=True), 2):
        result = result[(*[slice(None)] * axis, slice(before, -after or None))]
    return result if bias is None else result + bias.view(-1, *[1] * len(left))


def _pixels(like: Tensor, sizes: Sequence[int], counts: Sequence[int], windows: Windows) -> Tensor:
    """`[taps * windows]`: the flat place of the pixel that each reads. Padding reads one past the last."""
    rank, total = len(sizes), 1
    flat = torch.zeros((), dtype=torch.int64, device=like.device)
    is_inside = flat == 0
    for axis, (taps, stride, dilation, left, _) in enumerate(zip(*_fixed(windows), strict=True)):
        tap = torch.arange(taps, device=like.device).view(-1, *[1] * (2 * rank - 1 - axis))
        window = torch.arange(counts[axis], device=like.device).view(-1, *[1] * (rank - 1 - axis))
        index = tap * dilation + window * stride - left
        is_inside = is_inside & (index >= 0) & (index < sizes[axis])
        flat, total = flat * sizes[axis] + index, total * sizes[axis]
    return torch.where(is_inside, flat, torch.zeros_like(flat) + total).flatten()


def unfold(input: Tensor, sizes: Sequence[int], counts: Sequence[int], windows: Windows) -> Tensor:
    columns = F.pad(input.flatten(2), (0, 1)).index_select(2, _pixels(input, sizes, counts, windows))
    return columns.reshape(input.shape[0], input.shape[1] * math.prod(windows.kernel_size), math.prod(counts))


def fold(columns: Tensor, sizes: Sequence[int], counts: Sequence[int], windows: Windows) -> Tensor:
    samples, channels = columns.shape[0], columns.shape[1] // math.prod(windows.kernel_size)
    wide = torch.promote_types(columns.dtype, torch.float32) if columns.is_floating_point() else columns.dtype
    terms = columns.reshape(samples, channels, -1).to(wide)
    pixels = _pixels(columns, sizes, counts, windows).expand_as(terms)
    sums = terms.new_zeros((samples, channels, math.prod(sizes) + 1)).scatter_add(2, pixels, terms)
    return sums[..., :-1].reshape(samples, channels, *sizes).to(columns.dtype)

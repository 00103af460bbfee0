"""The public convolutions, `fold` and `unfold`: they check their arguments, and call the operators."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from pullback.coords._autograd import on_any_dtype
from pullback.ops.conv import onnx
from pullback.ops.conv.call import DGRAD, FPROP
from pullback.ops.conv.checks import Padding, PerAxis, Windows, checked_windows, per_axis
from pullback.ops.conv.dispatch import takes_whole_layer
from pullback.ops.conv.memory_format import is_channels_last
from pullback.ops.conv.ops import run_fold, run_pass, run_unfold
from pullback.runtime._torch_compat import is_exporting_onnx
from pullback.runtime.checks import as_integer, check_tensor, checked_alike, surely
from pullback.runtime.dtensors import is_dtensor, over_batch
from pullback.runtime.ops import narrowed, widened
from pullback.runtime.plan import planned


@planned
def conv_backward_data(
    grad_output: Tensor,
    weight: Tensor,
    input_size: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution's gradient with respect to its input, which is also a transposed convolution.

    Args:
        grad_output: `[N, K, *output_size]`, with one to three spatial axes, channels first or last.
        weight: `[K, C / groups, *kernel_size]`, as the convolution has it.
        input_size: The input's whole shape, or its spatial sizes.
        padding: A number, or an entry for each axis: a number or `(left, right)`.

    Returns:
        `[N, C, *sizes]`, in the memory format of `grad_output`. It is differentiable to any order.
    """
    grad_output, weight, _ = _checked_tensors("grad_output", grad_output, weight, None, rank=None)
    rank, groups = weight.ndim - 2, _checked_groups(groups, weight)
    if grad_output.ndim != weight.ndim or grad_output.shape[1] != weight.shape[0]:
        raise ValueError(
            f"grad_output must be [N, {weight.shape[0]}, {rank} spatial sizes] to fit weight of shape "
            f"{list(weight.shape)}, but got {list(grad_output.shape)}"
        )
    leading = [grad_output.shape[0], weight.shape[1] * groups]
    if (
        not isinstance(input_size, (tuple, list))
        or len(input_size) not in (rank, rank + 2)
        or list(input_size[:-rank]) not in ([], leading)
    ):
        raise ValueError(f"input_size must be {rank} spatial sizes, alone or after {leading}, but got {input_size}")
    sizes = per_axis("input_size", input_size[-rank:], rank, 0)
    windows = checked_windows(list(weight.shape)[2:], stride, padding, dilation)
    windows.check_fit("input_size", sizes, "grad_output", grad_output.shape[2:])
    if is_exporting_onnx():
        extra = [size - windows.least_size(axis, grad_output.shape[2 + axis]) for axis, size in enumerate(sizes)]
        return onnx.convolve_transposed(grad_output, weight, None, windows, groups, extra)
    return _run(DGRAD, grad_output, weight, None, leading + sizes, is_channels_last(grad_output), windows, groups)


@planned
def convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding | str,
    dilation: PerAxis,
    groups: int,
) -> Tensor:
    uncast = weight, bias
    input, weight, bias = _checked_tensors("input", input, weight, bias, rank)
    groups = _checked_groups(groups, weight)
    batched = _batched(input, weight, weight.shape[1] * groups, groups)
    _check_bias(bias, weight.shape[0])
    windows = checked_windows(list(weight.shape)[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str) and padding != "valid":
        if padding != "same" or windows.stride != [1] * rank:
            raise ValueError(
                f'padding as a string must be "valid", or "same" with stride 1, but got {padding!r} and stride {stride}'
            )
        spans = [windows.span(axis) for axis in range(rank)]
        windows = windows._replace(left=[(span - 1) // 2 for span in spans], right=[span // 2 for span in spans])
    shape = [batched.shape[0], weight.shape[0], *windows.output_size("input", batched.shape[2:])]
    if is_exporting_onnx():
        result = onnx.convolve(batched, weight, bias, windows, groups)
    else:
        channels_last = _wants_channels_last(batched, weight)
        result = _run(FPROP, batched, weight, bias, shape, channels_last, windows, groups, uncast)
    return result if input.ndim == weight.ndim else result.squeeze(0)


@planned
def convolve_transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Tensor:
    input, weight, bias = _checked_tensors("input", input, weight, bias, rank)
    groups = _checked_groups(groups, weight)
    batched = _batched(input, weight, weight.shape[0], groups)
    shape = [batched.shape[0], weight.shape[1] * groups]
    _check_bias(bias, shape[1])
    windows = checked_windows(list(weight.shape)[2:], stride, padding, dilation)
    extras = per_axis("output_padding", output_padding, rank, 0)
    for axis, extra in enumerate(extras):
        if extra >= (limit := max(windows.stride[axis], windows.dilation[axis])):
            raise ValueError(
                f"output_padding must be under {limit}, the larger of stride and dilation, on spatial axis {axis}, "
                f"but got {extra}"
            )
        shape.append(windows.least_size(axis, count := batched.shape[2 + axis]) + extra)
        if surely(count < 1) or surely(shape[-1] < 1):
            least = max(count - (shape[-1] - 1) // windows.stride[axis], 1)
            raise ValueError(
                f"input must be at least {least} long on spatial axis {axis} to leave any output, but is {count}"
            )
    per_axis("each spatial size of the output, which input and stride set,", shape[2:], rank, 1)
    if is_exporting_onnx():
        result = onnx.convolve_transposed(batched, weight, bias, windows, groups, extras)
    else:
        result = _run(DGRAD, batched, weight, bias, shape, _wants_channels_last(batched, weight), windows, groups)
    return result if input.ndim == weight.ndim else result.squeeze(0)


@planned
def unfold(
    input: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, padding: Padding = 0, stride: PerAxis = 1
) -> Tensor:
    """`[N, C, *sizes]` as columns `[N, C * prod(kernel_size), windows]`, for one to three spatial axes.

    A tuple's length sets the number of spatial axes; with plain numbers there are two. An axis's padding is a number
    or `(left, right)`. N may be absent.
    """
    check_tensor("input", input)
    windows = _im2col_windows(kernel_size, dilation, padding, stride)
    rank = len(windows.kernel_size)
    if input.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"input must be [N, C, {rank} spatial sizes], with or without N, but got {list(input.shape)}. "
            "The length of a tuple, such as kernel_size, sets the number of spatial axes"
        )
    sizes = per_axis("each spatial size of input", list(input.shape[-rank:]), rank, 0)
    return _run_im2col(run_unfold, onnx.unfold, input, rank + 2, sizes, windows.output_size("input", sizes), windows)


@planned
def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """Add columns `[N, C * prod(kernel_size), windows]` into `[N, C, *output_size]`. It is `unfold`'s gradient."""
    check_tensor("input", input)
    windows = _im2col_windows(kernel_size, dilation, padding, stride, output_size)
    sizes = per_axis("output_size", output_size, len(windows.kernel_size), 0)
    counts, window_size = windows.output_size("output_size", sizes), math.prod(windows.kernel_size)
    if input.ndim not in (2, 3) or input.shape[-2] % window_size != 0 or surely(input.shape[-1] != math.prod(counts)):
        raise ValueError(
            f"input must be [N, C * {window_size}, {math.prod(counts)}], with or without N, for output_size {sizes} "
            f"has {counts} windows along its spatial axes, but got {list(input.shape)}"
        )
    return _run_im2col(run_fold, onnx.fold, input, 3, sizes, counts, windows)


def _run(
    kind: int,
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: list[int],
    channels_last: bool,
    windows: Windows,
    groups: int,
    uncast: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    """`uncast` is the weight and the bias before autocast. A plan that takes those drops the casts, as unused."""
    if is_dtensor(data) or is_dtensor(weight) or is_dtensor(bias):

        def on_part(data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return _run(kind, data, weight, bias, [data.shape[0], *shape[1:]], channels_last, windows, groups)

        return over_batch(on_part, data, weight=weight, bias=bias)
    dtype = data.dtype
    data, weight, bias = widened(data), widened(weight), widened(bias)
    settings = shape, channels_last, windows.stride, windows.dilation, windows.left, groups
    if uncast is not None and data.dtype == dtype and takes_whole_layer(data, shape, groups):
        weight, bias = map(widened, uncast)
    first, second = (weight, data) if kind == DGRAD else (data, weight)
    return narrowed(run_pass(kind, first, second, bias, *settings), dtype)


def _wants_channels_last(data: Tensor, weight: Tensor) -> bool:
    """torch has no such format for one spatial axis."""
    return data.ndim > 3 and (is_channels_last(data) or is_channels_last(weight))


def _checked_tensors(
    name: str, data: Tensor, weight: Tensor, bias: Tensor | None, rank: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if bias is None:
        data, weight = checked_alike((name, "weight"), data, weight)
    else:
        data, weight, bias = checked_alike((name, "weight", "bias"), data, weight, bias)
    if weight.ndim - 2 not in ((1, 2, 3) if rank is None else (rank,)):
        raise ValueError(
            f"weight must have two channel axes and {rank or '1 to 3'} spatial axes, but has shape {list(weight.shape)}"
        )
    return data, weight, bias


def _checked_groups(groups: int, weight: Tensor) -> int:
    groups = as_integer("groups", groups)
    if groups < 1 or weight.shape[0] % groups != 0:
        raise ValueError(
            f"groups must be at least 1 and divide weight's first size, {weight.shape[0]}, but got {groups}"
        )
    return groups


def _batched(input: Tensor, weight: Tensor, channels: int, groups: int) -> Tensor:
    batched = input.unsqueeze(0) if input.ndim == weight.ndim - 1 else input
    if batched.ndim != weight.ndim or batched.shape[1] != channels:
        raise ValueError(
            f"input must be [N, {channels}, {weight.ndim - 2} spatial sizes], with or without N, to fit weight of "
            f"shape {list(weight.shape)} in {groups} groups, but got {list(input.shape)}"
        )
    per_axis("each spatial size of input", list(batched.shape[2:]), weight.ndim - 2, 0)
    return batched


def _check_bias(bias: Tensor | None, channels: int) -> None:
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != channels):
        raise ValueError(f"bias must be [{channels}], a number for each output channel, but got {list(bias.shape)}")


def _im2col_windows(
    kernel_size: PerAxis, dilation: PerAxis, padding: Padding, stride: PerAxis, size: PerAxis = 0
) -> Windows:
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


def _run_im2col(
    operator: object,
    for_onnx: Callable[..., Tensor],
    input: Tensor,
    axes: int,
    sizes: list[int],
    counts: list[int],
    windows: Windows,
) -> Tensor:
    batched = input if input.ndim == axes else input.unsqueeze(0)

    def run(own: Tensor) -> Tensor:
        if is_exporting_onnx():
            return on_any_dtype("input", for_onnx, own, sizes, counts, windows)
        geometry = sizes, counts, windows.kernel_size, windows.stride, windows.dilation, windows.left
        return on_any_dtype("input", operator, own, *geometry)

    result = over_batch(run, batched) if is_dtensor(batched) else run(batched)
    return result if input.ndim == axes else result.squeeze(0)

"""The convolutions: their arguments checked, and their errors worded."""

from collections.abc import Sequence

from torch import Tensor

from pullback.ops.conv.call import IMAGE, RESPONSES
from pullback.ops.conv.checks import Padding, PerAxis, Windows, checked_windows, per_axis
from pullback.ops.conv.layout import is_channels_last
from pullback.ops.conv.ops import run_pass
from pullback.runtime.checks import as_integer, checked_alike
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
        grad_output: `[N, K, *positions]`, with one to three spatial axes, channels first or last.
        weight: `[K, C / groups, *taps]`, as the convolution has it.
        input_size: The input's whole shape, or its spatial sizes.
        padding: A number, or an entry for each axis: a number or `(left, right)`.

    Returns:
        `[N, C, *sizes]`, in the layout of `grad_output`. It is differentiable to any order.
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
    pixels, windows = (
        per_axis("input_size", input_size[-rank:], rank, 0),
        checked_windows(list(weight.shape)[2:], stride, padding, dilation),
    )
    windows.check_fit("input_size", pixels, "grad_output", grad_output.shape[2:])
    return _run(IMAGE, grad_output, weight, None, leading + pixels, is_channels_last(grad_output), windows, groups)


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
    input, weight, bias = _checked_tensors("input", input, weight, bias, rank)
    groups = _checked_groups(groups, weight)
    image = _batched(input, weight, weight.shape[1] * groups, groups)
    _check_bias(bias, weight.shape[0])
    windows = checked_windows(list(weight.shape)[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str) and padding != "valid":
        if padding != "same" or windows.stride != [1] * rank:
            raise ValueError(
                f'padding as a string must be "valid", or "same" with stride 1, but got {padding!r} and stride {stride}'
            )
        spans = [windows.span(axis) for axis in range(rank)]
        windows = windows._replace(left=[(span - 1) // 2 for span in spans], right=[span // 2 for span in spans])
    shape = [image.shape[0], weight.shape[0], *windows.positions("input", image.shape[2:])]
    result = _run(RESPONSES, image, weight, bias, shape, _wants_channels_last(image, weight), windows, groups)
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
    responses = _batched(input, weight, weight.shape[0], groups)
    shape = [responses.shape[0], weight.shape[1] * groups]
    _check_bias(bias, shape[1])
    windows = checked_windows(list(weight.shape)[2:], stride, padding, dilation)
    for axis, extra in enumerate(per_axis("output_padding", output_padding, rank, 0)):
        if extra >= (limit := max(windows.stride[axis], windows.dilation[axis])):
            raise ValueError(
                f"output_padding must be under {limit}, the larger of stride and dilation, on spatial axis {axis}, "
                f"but got {extra}"
            )
        count, cut = responses.shape[2 + axis], windows.left[axis] + windows.right[axis]
        shape.append((count - 1) * windows.stride[axis] + windows.span(axis) + extra - cut)
        if count < 1 or shape[-1] < 1:
            least = max(count - (shape[-1] - 1) // windows.stride[axis], 1)
            raise ValueError(
                f"input must be at least {least} long on spatial axis {axis} to leave any output, but is {count}"
            )
    per_axis("each spatial size of the output, which input and stride set,", shape[2:], rank, 1)
    result = _run(IMAGE, responses, weight, bias, shape, _wants_channels_last(responses, weight), windows, groups)
    return result if input.ndim == weight.ndim else result.squeeze(0)


def _run(
    made: int,
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: list[int],
    channels_last: bool,
    windows: Windows,
    groups: int,
) -> Tensor:
    if is_dtensor(data) or is_dtensor(weight) or is_dtensor(bias):

        def on_part(data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return _run(made, data, weight, bias, [data.shape[0], *shape[1:]], channels_last, windows, groups)

        return over_batch(on_part, data, weight=weight, bias=bias)
    dtype = data.dtype
    data, weight, bias = widened(data), widened(weight), widened(bias)
    first, second = (weight, data) if made == IMAGE else (data, weight)
    settings = windows.stride, windows.dilation, windows.left, groups
    return narrowed(run_pass(made, first, second, bias, shape, channels_last, *settings), dtype)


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

"""The three passes in torch's own convolutions: for CPUs and float64, and for dense layers where cuDNN is faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.conv.call import Convolution


def _extra_padding(call: Convolution) -> list[int] | None:
    """For `F.pad`. None if torch's own padding, which is the same on both sides, gives the same output."""
    if all(0 <= axis.left - axis.right < axis.stride for axis in call.axes):
        return None
    return [side for axis in reversed(call.axes) for side in (axis.left, axis.right)]


def _pad(tensor: Tensor, sides: list[int]) -> Tensor:
    """Negative sides crop. `F.pad` refuses to crop more than there was before it padded."""
    return F.pad(F.pad(tensor, [max(side, 0) for side in sides]), [min(side, 0) for side in sides])


def _settings(call: Convolution, is_padded: bool) -> tuple[Any, ...]:
    padding = [0 if is_padded else axis.left for axis in call.axes]
    strides, dilations = [axis.stride for axis in call.axes], [axis.dilation for axis in call.axes]
    return strides, padding, dilations, False, [0] * len(padding), call.groups


def _upcast(tensor: Tensor) -> Tensor:
    """Some of torch's CPU kernels sum in 16 bits."""
    return tensor.float() if tensor.is_cpu and tensor.itemsize == 2 else tensor


def _convolve(data: Tensor, *arguments: Any) -> Tensor:
    with torch.autocast(data.device.type, enabled=False):
        return torch.convolution(data, *arguments)


def _padded_input(call: Convolution) -> tuple[Tensor, tuple[Any, ...]]:
    sides = _extra_padding(call)
    return _upcast(call.input if sides is None else _pad(call.input, sides)), _settings(call, sides is not None)


def fprop(call: Convolution) -> Tensor:
    input, settings = _padded_input(call)
    bias = None if call.bias is None else _upcast(call.bias)
    return _convolve(input, _upcast(call.weight), bias, *settings)


def wgrad(call: Convolution) -> Tensor:
    input, settings = _padded_input(call)
    gradients = torch.ops.aten.convolution_backward(
        _upcast(call.output), input, call.weight.to(input.dtype), None, *settings, [False, True, False]
    )
    dweight: Tensor = gradients[1]
    return dweight


def fits_cudnn(call: Convolution) -> bool:
    """Whether its dgrad is one call of cuDNN's, on tensor cores."""
    return call.input.itemsize == 2 and call.bias is None and _extra_padding(call) is None and _has_cudnn()


def _has_cudnn() -> bool:
    return torch.version.cuda is not None and bool(torch.backends.cudnn.is_available())


def _cudnn_dgrad(call: Convolution) -> Tensor:
    """Bitwise repeatable, as our kernels are, whatever torch's setting is."""
    strides, padding, dilations, *_ = _settings(call, is_padded=False)
    uncovered = [axis.left - axis.right for axis in call.axes]
    geometry = padding, uncovered, strides, dilations, call.groups
    with torch.autocast(call.output.device.type, enabled=False):
        return torch.cudnn_convolution_transpose(
            call.output, call.weight, *geometry, torch.backends.cudnn.benchmark, deterministic=True, allow_tf32=False
        )


def dgrad(call: Convolution) -> Tensor:
    """A transposed convolution over the padded input, which is then cropped."""
    if call.output.is_cuda and len(call.axes) > 1 and torch.backends.cudnn.enabled and fits_cudnn(call):
        return _cudnn_dgrad(call)
    strides, padding, dilations, _, output_padding, groups = _settings(call, is_padded=True)
    output, weight = _upcast(call.output), _upcast(call.weight)
    covered = _convolve(output, weight, None, strides, padding, dilations, True, output_padding, groups)
    input = _pad(covered, [-side for axis in reversed(call.axes) for side in (axis.left, axis.right)])
    return input if call.bias is None else input + call.bias.view(-1, *[1] * len(call.axes))

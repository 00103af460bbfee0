"""The three passes in torch's own convolutions: the CPU path, and the forward and weight gradient of dense layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.conv.call import Convolution


def _extra_padding(call: Convolution) -> list[int] | None:
    """For `F.pad`. None if torch's own padding, which is the same on both sides, gives the same positions."""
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


def _summable(tensor: Tensor) -> Tensor:
    """Some of torch's CPU kernels sum in 16 bits."""
    return tensor.float() if tensor.is_cpu and tensor.itemsize == 2 else tensor


def _convolve(data: Tensor, *arguments: Any) -> Tensor:
    with torch.autocast(data.device.type, enabled=False):
        return torch.convolution(data, *arguments)


def _padded_image(call: Convolution) -> tuple[Tensor, tuple[Any, ...]]:
    sides = _extra_padding(call)
    return _summable(call.image if sides is None else _pad(call.image, sides)), _settings(call, sides is not None)


def forward(call: Convolution) -> Tensor:
    image, settings = _padded_image(call)
    bias = None if call.bias is None else _summable(call.bias)
    return _convolve(image, _summable(call.weight), bias, *settings)


def backward_weight(call: Convolution) -> Tensor:
    image, settings = _padded_image(call)
    gradients = torch.ops.aten.convolution_backward(
        _summable(call.responses), image, call.weight.to(image.dtype), None, *settings, [False, True, False]
    )
    dweight: Tensor = gradients[1]
    return dweight


def backward_data(call: Convolution) -> Tensor:
    """Every pixel that a window covers, padding included; then cut to the image."""
    strides, padding, dilations, _, output_padding, groups = _settings(call, is_padded=True)
    responses, weight = _summable(call.responses), _summable(call.weight)
    covered = _convolve(responses, weight, None, strides, padding, dilations, True, output_padding, groups)
    image = _pad(covered, [-side for axis in reversed(call.axes) for side in (axis.left, axis.right)])
    return image if call.bias is None else image + call.bias.view(-1, *[1] * len(call.axes))

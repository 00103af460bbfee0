from unittest import mock

import torch

from pullback.ops.conv.call import Convolution
from pullback.ops.conv.checks import checked_windows
from pullback.ops.conv.geometry import as_axes
from pullback.ops.conv.layout import empty_image


def convolution(
    shape, weight, stride=1, padding=0, dilation=1, groups=1, channels_last=True, dtype=torch.bfloat16, bias=False
):
    """Backward-data; and for a depthwise layer, the other two passes."""
    from pullback.ops.conv.triton import backend as kernels

    like, windows = torch.empty(0, dtype=dtype, device="meta"), checked_windows(weight[2:], stride, padding, dilation)
    positions = windows.positions("input", shape[2:])
    tensors = [empty_image(like, own, channels_last) for own in (shape, weight, (shape[0], weight[0], *positions))]
    axes = as_axes(shape[2:], positions, windows.taps, windows.stride, windows.dilation, windows.left)
    call = Convolution(*tensors, like.new_empty(shape[1]) if bias else None, axes, groups)
    kernels.backward_data(call)
    if call.is_depthwise:
        kernels.forward(call), kernels.backward_weight(call)


def columns(shape, taps, stride=1, padding=0, dilation=1, dtype=torch.bfloat16):
    from pullback.coords import _move
    from pullback.ops.conv.columns import fold, unfold

    image, windows = torch.empty(shape, dtype=dtype, device="meta"), checked_windows(taps, stride, padding, dilation)
    axes = as_axes(
        shape[2:], windows.positions("input", shape[2:]), taps, windows.stride, windows.dilation, windows.left
    )
    with mock.patch.object(_move, "runs_kernels", return_value=True):
        fold(unfold(image, axes), image, axes)

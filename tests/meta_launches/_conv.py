import torch

from pullback.ops.conv import im2col
from pullback.ops.conv.call import FPROP, PASSES, Convolution
from pullback.ops.conv.checks import checked_windows
from pullback.ops.conv.dispatch import DISPATCHER, run, run_backward
from pullback.ops.conv.geometry import as_axes
from pullback.ops.conv.memory_format import empty_in_format


def _axes(shape, windows):
    output_size = windows.output_size("input", shape[2:])
    return as_axes(shape[2:], output_size, windows.kernel_size, windows.stride, windows.dilation, windows.left)


def convolution(
    shape, weight, stride=1, padding=0, dilation=1, groups=1, channels_last=True, dtype=torch.bfloat16, bias=False
):
    """Dgrad; and for a depthwise layer, fprop and wgrad."""
    like = torch.empty(0, dtype=dtype, device="meta")
    axes = _axes(shape, checked_windows(weight[2:], stride, padding, dilation))
    shapes = shape, weight, (shape[0], weight[0], *(axis.output_size for axis in axes))
    tensors = [empty_in_format(like, own, channels_last) for own in shapes]
    call = Convolution(*tensors, like.new_empty(shape[1]) if bias else None, axes, groups)
    for operation in ("dgrad", "fprop", "wgrad") if call.is_depthwise else ("dgrad",):
        with DISPATCHER.override("triton"):
            choice = DISPATCHER.choose(operation, like, call)
        choice.run(call, choice.config)


def sliding(number=0):
    """For an override: that one of each pass's configs for the sliding window, which must exist."""
    from pullback.ops.conv.triton import backend
    from pullback.ops.conv.triton.heuristics import sliding_configs

    def config(operation, call):
        if len(call.axes) == 1 and (operation == "fprop" or call.input.is_contiguous()):  # its channels are first
            return backend.config(operation, call)
        configs = sliding_configs(call, PASSES.index(operation))
        return configs[number % len(configs)]

    return config


def sliding_layer(shape, kernel_size, stride=1, dtype=torch.bfloat16, number=0, channels_last=True):
    """fprop, and the backward in one pass."""
    like, sizes = torch.empty(0, dtype=dtype, device="meta"), [kernel_size] * (len(shape) - 2)
    axes = _axes(shape, checked_windows(sizes, stride, kernel_size // 2, 1))
    x, y = (
        empty_in_format(like, own, channels_last) for own in (shape, (*shape[:2], *(axis.output_size for axis in axes)))
    )
    call = Convolution(x, like.new_empty(shape[1], 1, *sizes), y, like.new_empty(shape[1]), axes, shape[1])
    with DISPATCHER.override("triton", sliding(number)):
        run(FPROP, call)
        run_backward(call._replace(bias=None), call)


def columns(shape, kernel_size, stride=1, padding=0, dilation=1, dtype=torch.bfloat16):
    x = torch.empty(shape, dtype=dtype, device="meta")
    axes = _axes(shape, checked_windows(kernel_size, stride, padding, dilation))
    im2col.fold(im2col.unfold(x, axes), x, axes)

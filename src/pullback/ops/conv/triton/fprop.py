"""With a stride of 1, fprop is the dgrad of the mirrored layer, whose filter is reversed and swaps its channel axes."""

from pullback.coords._copy import Copy
from pullback.coords._index import Index, Indices, Trace
from pullback.coords._triton.copy import copy
from pullback.ops.conv.call import Convolution
from pullback.ops.conv.memory_format import empty_in_format
from pullback.ops.conv.triton.dgrad import gemm_dgrad
from pullback.ops.conv.triton.heuristics import GemmConfig


def mirrored(call: Convolution) -> Convolution:
    """Its weight is not yet written."""
    filters, channels, *kernel_size = call.weight.shape
    shape = call.groups * channels, filters // call.groups, *kernel_size
    weight, axes = empty_in_format(call.weight, shape, channels_last=True), tuple(own.mirrored for own in call.axes)
    return Convolution(call.output, weight, call.input, call.bias, axes, call.groups)


def gemm_fprop(call: Convolution, config: GemmConfig) -> None:
    mirror = mirrored(call)
    channels, filters, kernel_size = call.weight.shape[1], mirror.weight.shape[1], call.weight.shape[2:]

    def in_weight(trace: Trace, group: Index, channel: Index, *rest: Index) -> Indices:
        taps = [size - 1 - tap for size, tap in zip(kernel_size, rest, strict=False)]
        return group * filters + rest[-1], channel, *taps

    def in_mirror(trace: Trace, group: Index, channel: Index, *rest: Index) -> Indices:
        return group * channels + channel, rest[-1], *rest[:-1]

    copy(call.weight, mirror.weight, Copy((call.groups, channels, *kernel_size), (filters,), in_weight, in_mirror))
    gemm_dgrad(mirror, config)

"""Copies between channels first and channels last."""

from torch import Tensor

from pullback.coords._copy import Copy
from pullback.coords._index import Index, Indices, Trace
from pullback.coords._triton.copy import copy
from pullback.ops.conv.memory_format import empty_in_format, is_channels_last


def copy_samples(source: Tensor, target: Tensor, samples: range) -> None:
    """`target[: len(samples)] = source[samples]`, whatever their memory formats."""

    def in_target(trace: Trace, sample: Index, *rest: Index) -> Indices:
        return sample, rest[-1], *rest[:-1]

    def in_source(trace: Trace, sample: Index, *rest: Index) -> Indices:
        return in_target(trace, sample + samples.start, *rest)

    copy(source, target, Copy((len(samples), *source.shape[2:]), source.shape[1:2], in_source, in_target))


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    if is_channels_last(tensor) == channels_last:
        return tensor
    transposed = empty_in_format(tensor, tensor.shape, channels_last)
    copy_samples(tensor, transposed, range(tensor.shape[0]))
    return transposed

"""Channels first (NCHW) or channels last (NHWC), for any number of spatial axes."""

from collections.abc import Sequence

from torch import Tensor

from pullback.runtime.plan import empty


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the channel stride is below every spatial one. With one channel or one pixel, either answer is right."""
    shape, strides = tensor.shape, tensor.stride()
    spatial = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    return shape[1] > 1 and len(spatial) > 0 and all(0 < strides[1] < stride for stride in spatial)


def empty_in_format(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return empty(like, shape, order=(0, *range(2, len(shape)), 1) if channels_last else None)

"""Channels first, or channels last."""

from collections.abc import Sequence

from torch import Tensor

from pullback.coords._index import Index, Trace
from pullback.coords._move import Move
from pullback.runtime.plan import empty


def is_channels_last(tensor: Tensor) -> bool:
    """Whether channels lie closer together than pixels. With one channel, or one pixel, either answer is right."""
    shape, strides = tensor.shape, tensor.stride()
    spatial = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    return shape[1] > 1 and len(spatial) > 0 and all(0 < strides[1] < stride for stride in spatial)


def empty_image(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return empty(like, shape, order=(0, *range(2, len(shape)), 1) if channels_last else None)


def relaying(shape: Sequence[int], first_sample: int = 0) -> Move:
    """Fill an image of `shape` from the samples of another that start at `first_sample`, whatever their layouts."""

    def in_target(trace: Trace, sample: Index, *rest: Index) -> Sequence[Index]:
        return sample, rest[-1], *rest[:-1]

    def in_source(trace: Trace, sample: Index, *rest: Index) -> Sequence[Index]:
        return in_target(trace, sample + first_sample, *rest)

    return Move((shape[0], *shape[2:]), shape[1:2], in_source, in_target)

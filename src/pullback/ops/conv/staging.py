"""Copies in the layout that a kernel wants, as steps of its script."""

from collections.abc import Sequence

from torch import Tensor

from pullback.coords._move_kernel import add_move
from pullback.ops.conv.layout import image_order, is_channels_last, relaying
from pullback.runtime.script import Script


def image_buffer(script: Script, like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return script.buffer(shape, like.dtype, order=image_order(len(shape), channels_last))


def in_layout(script: Script, image: Tensor, channels_last: bool) -> Tensor:
    if is_channels_last(image) == channels_last:
        return image
    copy = image_buffer(script, image, image.shape, channels_last)
    add_move(script, image, copy, relaying(image.shape))
    return copy

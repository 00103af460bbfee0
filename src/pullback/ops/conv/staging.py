"""Copies in the layout that a kernel wants."""

from torch import Tensor

from pullback.coords._move_kernel import launch_move
from pullback.ops.conv.layout import empty_image, is_channels_last, relaying


def in_layout(image: Tensor, channels_last: bool) -> Tensor:
    if is_channels_last(image) == channels_last:
        return image
    copy = empty_image(image, image.shape, channels_last)
    launch_move(image, copy, relaying(image.shape))
    return copy

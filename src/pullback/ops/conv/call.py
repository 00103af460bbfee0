"""One checked convolution. Each of its three passes makes one of its three tensors from the other two."""

from typing import NamedTuple

from torch import Tensor

from pullback.ops.conv.geometry import Axis

IMAGE, WEIGHT, RESPONSES = range(3)  # what a pass makes


class Convolution(NamedTuple):
    image: Tensor  # [samples, channels, *pixels]: the input, or its gradient
    weight: Tensor  # [filters, channels / groups, *taps]
    responses: Tensor  # [samples, filters, *positions]: the output, or its gradient
    bias: Tensor | None  # for each channel of the tensor that is made
    axes: tuple[Axis, ...]
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.image.shape[1] == self.responses.shape[1]

    @property
    def is_empty(self) -> bool:
        return self.image.numel() == 0 or self.responses.numel() == 0

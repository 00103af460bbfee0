"""One checked convolution. Each of its three passes computes one of its three tensors from the other two."""

from typing import NamedTuple

from torch import Tensor

from pullback.ops.conv.geometry import Axis

# A pass's number is that of the field which it computes.
DGRAD, WGRAD, FPROP = range(3)
PASSES = ("dgrad", "wgrad", "fprop")
LONG_FILTER = 33  # taps on one axis, from which our 16-bit fprop in groups is over twice as fast as cuDNN's


class Convolution(NamedTuple):
    """Each tensor may be a gradient. A transposed convolution is a dgrad, so its result is `input` here."""

    input: Tensor  # [N, C, *input_size]
    weight: Tensor  # [K, C / groups, *kernel_size]
    output: Tensor  # [N, K, *output_size]
    bias: Tensor | None  # for each channel of the pass's result; or for a depthwise wgrad to fill with its gradient
    axes: tuple[Axis, ...]
    groups: int
    with_dgrad: bool = False  # whether a wgrad's launch may give the input's gradient too

    def result(self, kind: int) -> Tensor:
        return (self.input, self.weight, self.output)[kind]

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.input.shape[1] == self.output.shape[1]

    @property
    def is_empty(self) -> bool:
        return self.input.numel() == 0 or self.output.numel() == 0

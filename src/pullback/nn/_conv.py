"""torch's convolution modules with our kernels."""

import operator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pullback.ops.conv.api import convolve, convolve_transposed
from pullback.ops.conv.checks import checked_windows
from pullback.runtime._torch_compat import ConvNd, ConvTransposeNd


class _Conv(ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        """As torch's. `pullback.explain` takes only a module whose forward is ours."""
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            if not isinstance(padding, str):
                windows = checked_windows(self.kernel_size, self.stride, padding, self.dilation)
                sides = [side for pair in zip(windows.left[::-1], windows.right[::-1], strict=True) for side in pair]
            input, padding = F.pad(input, sides, mode=self.padding_mode), 0
        return convolve(len(self.kernel_size), input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        settings: list[Any] = [self.stride, self.padding, self.kernel_size, rank, self.dilation]
        if output_size is not None:
            # torch works out the output's padding from twice one side's, so give it the mean of ours.
            windows = checked_windows(self.kernel_size, self.stride, settings[1], self.dilation)
            settings[1] = [
                total / 2 if total % 2 else total // 2 for total in map(operator.add, windows.left, windows.right)
            ]
        extra = [int(size) for size in self._output_padding(input, output_size, *settings)]
        padding: Any = self.padding
        return convolve_transposed(
            rank, input, self.weight, self.bias, self.stride, padding, extra, self.groups, self.dilation
        )


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` on `pullback.functional.conv1d`."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` on `pullback.functional.conv2d`."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` on `pullback.functional.conv3d`."""


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `pullback.functional.conv_transpose1d`."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `pullback.functional.conv_transpose2d`."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `pullback.functional.conv_transpose3d`."""

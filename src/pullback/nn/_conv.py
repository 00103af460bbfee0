"""torch's convolution modules with our kernels, and the rule for which layers gain from them."""

import math
import operator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from pullback.ops.conv.api import convolve, convolve_transposed
from pullback.ops.conv.checks import checked_windows
from pullback.runtime._torch_compat import ConvNd, ConvTransposeNd

NARROW_GROUP = 8  # channels
THIN_OUTPUT = 32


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


OURS = {cls.__bases__[1]: cls for cls in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)}


def swap_convolutions(model: nn.Module) -> dict[str, str]:
    """Give our kernels, in place, to those layers of `model` that train faster with them in either memory format.

    Parameters, parametrizations, hooks and state dict keys stay. Subclasses of torch's layers are left alone.

    Returns:
        The name of each layer that was swapped, and the kind of layer that it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    swapped = {}
    for name, layer in model.named_modules():
        ours: Any = OURS.get(type_before_parametrizations(layer))
        if ours is not None and (kind := _kind_that_gains(layer)) is not None:
            if is_parametrized(layer):  # its class holds the parametrizations, and copies of the layer share it
                ours = type(type(layer).__name__, (ours,), dict(vars(type(layer))))
            layer.__class__, swapped[name] = ours, kind
    return swapped


def _kind_that_gains(layer: Any) -> str | None:
    """From the measurements in docs/benchmarks.md."""
    # Not layer.weight: reading that would advance a spectral norm.
    if any(parameter.is_complex() for parameter in layer.parameters()) or math.prod(layer.kernel_size) == 1:
        return None
    if layer.groups == layer.in_channels == layer.out_channels:
        return "depthwise" if layer.groups > 1 else None
    if layer.groups >= NARROW_GROUP and max(layer.in_channels, layer.out_channels) <= NARROW_GROUP * layer.groups:
        return "narrow groups"
    if layer.transposed and layer.groups == 1 and layer.out_channels <= THIN_OUTPUT and min(layer.stride) > 1:
        return "transposed, with few output channels"
    return None

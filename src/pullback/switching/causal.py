"""A causal filter as transformers writes it: `silu(conv1d(x, weight, padding=width - 1)[:, :, :length])`.

The convolution and the slice are deferred, so that all three become one fused call. Any other use computes them.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.causal_conv.api import causal_conv1d_fn
from pullback.ops.causal_conv.call import WIDEST_FILTER
from pullback.ops.conv.api import convolve
from pullback.switching import frames, gains
from pullback.switching.deferred import Deferred, Step, defer
from pullback.switching.layer import ENTRY
from pullback.switching.scores import Scores


def is_causal_filter(input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> bool:
    """Of a depthwise call. In a function of this name the three steps come at once, so nothing changes x between."""
    if input.ndim != 3 or weight.ndim != 3 or weight.shape[2] > WIDEST_FILTER or input.shape[2] == 0:
        return False
    if torch.compiler.is_compiling() or (stride, padding, dilation) != (1, weight.shape[2] - 1, 1):
        return False
    return any(frame.f_code.co_name == "causal_conv1d_fn" for frame in frames.frames_within(ENTRY))


class CausalFilter:
    """The owner of one call's deferred steps."""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.steps: list[weakref.ref[Step]] = []
        self._tensors, self._dtype = (input, weight, bias), gains.computed_dtype(input)

    def padded(self) -> Tensor:
        input, weight, _ = self._tensors
        reach, channels = weight.shape[2] - 1, weight.shape[0]
        whole = functools.partial(convolve, 1, stride=1, padding=reach, dilation=1, groups=channels)
        return self._deferred(whole, input.shape[2] + reach)

    def continued(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call that has a deferred argument, or None if that must be computed."""
        if not args or not isinstance(args[0], Deferred) or args[0].step.scores is None:
            return None
        length, filtered = self._tensors[0].shape[2], functools.partial(_filtered, self._dtype)
        if args[0].shape[2] == length:
            return filtered(*self._tensors, "silu") if func is F.silu and not kwargs.get("inplace") else None
        if func is not Tensor.__getitem__ or not isinstance(index := args[1], tuple):
            return None
        is_crop = all(isinstance(own, slice) for own in index) and index == (slice(None), slice(None), slice(length))
        return self._deferred(filtered, length) if is_crop else None

    def note_read(self, step: Step) -> None:
        """Computing a step loses nothing."""

    def _deferred(self, function: Callable[..., Tensor], length: int) -> Tensor:
        return defer(self, Scores((*self._tensors[0].shape[:2], length), self._dtype), function, self._tensors, {})


def _filtered(dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None, activation: Any = None) -> Any:
    return causal_conv1d_fn(input.to(dtype), weight.squeeze(1), bias, activation=activation)

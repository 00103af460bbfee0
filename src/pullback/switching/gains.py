"""Which calls are worth taking from torch. The rules come from the H200's times in docs/benchmarks.md."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Parameter

from pullback.ops.conv.call import LONG_FILTER
from pullback.runtime._torch_compat import autocast_dtype, constant_when_compiled
from pullback.runtime.device import current_gpu, has_gpu, has_triton, interpreting

# Under these sizes the GPU's saving is less than what catching a call costs the host.
LEAST_SCORES = {"masked": 2**25, "written out": 3 * 2**25, "plain": 2**27}
HANDED_OVER = 4  # times fewer are enough for a call that transformers' interface hands us, which needs no catching
WIDEST_HEAD, WIDEST_PLAIN_HEAD, MOST_PLAIN_KEYS = 128, 64, 1024
NARROW_GROUP, THIN_OUTPUT = 8, 32  # channels

DEPTHWISE, NARROW_GROUPS, THIN_TRANSPOSED = "depthwise", "narrow groups", "transposed, with few output channels"
LONG_GROUPED = "long filters in groups"
# Seconds of the GPU's that a convolution's step saves, for each input element and tap.
SAVINGS = {DEPTHWISE: 2e-12, NARROW_GROUPS: 0.2e-12, THIN_TRANSPOSED: 0.1e-12, LONG_GROUPED: 1e-12}
SAVING_OVER_CUDNN = 0.4e-12  # which has fast depthwise kernels for 2-D, channels last
# Of the host's that it costs. Within a model that is three times what a loop of such calls shows.
CONVOLUTION_COST = 180e-6

Kind = Literal["masked", "written out", "plain"]

NOT_PLAIN = "its tensors are nested, sparse or of a subclass"


def are_plain(*values: object) -> bool:
    """None counts as plain."""
    for value in values:
        if value is not None and not (
            isinstance(value, Tensor)
            and type(value) in (Tensor, Parameter)
            and value.layout == torch.strided
            and not value.is_nested
        ):
            return False
    return True


def computed_dtype(tensor: Tensor) -> torch.dtype:
    """Of a matmul or convolution."""
    casts = tensor.is_floating_point() and tensor.dtype != torch.float64
    return (autocast_dtype(tensor.device) if casts else None) or tensor.dtype


def why_attention_loses(
    q: Tensor, scores: Sequence[int], kind: Kind, always: bool, is_handed_over: bool = False
) -> str | None:
    """A *plain* call has no bias or mask, so torch has a fused kernel for it. `scores` is their shape."""
    if always or interpreting():
        return None
    if reason := _why_no_gpu(q):
        return reason
    if (dtype := computed_dtype(q)) not in (torch.float16, torch.bfloat16) and not (
        dtype == torch.float32 and _is_hopper()
    ):
        return "torch is as fast unless attention is in 16 bits; try autocast"
    if q.shape[-1] > WIDEST_HEAD:
        return f"torch is faster for heads wider than {WIDEST_HEAD}"
    if kind == "plain" and (q.shape[-1] > WIDEST_PLAIN_HEAD or scores[-1] > MOST_PLAIN_KEYS):
        return "with no bias or mask, torch is as fast at this head size and length"
    least = LEAST_SCORES[kind] // (HANDED_OVER if is_handed_over else 1)
    return "it is too small to gain" if math.prod(scores) < least else None


def why_convolution_loses(input: Tensor, taps: int, kind: str, always: bool) -> str | None:
    """`kind` is its `kind_of_convolution`."""
    if always or interpreting():
        return None
    if reason := _why_no_gpu(input):
        return reason
    if input.dtype == torch.float64:
        return "its tensors are float64"
    if kind == LONG_GROUPED and computed_dtype(input) == torch.float32:
        return "torch is as fast unless these filters are in 16 bits; try autocast"
    saving = SAVING_OVER_CUDNN if kind == DEPTHWISE and input.ndim == 4 and input.stride(1) == 1 else SAVINGS[kind]
    return "it is too small to gain" if input.numel() * taps < round(CONVOLUTION_COST / saving) else None


def kind_of_convolution(
    channels: tuple[int, int], kernel_size: Sequence[int], stride: Sequence[int], groups: int, transposed: bool
) -> str | None:
    """Of those that gain in both memory formats. `channels` is the input's and the output's."""
    if math.prod(kernel_size) == 1:
        return None
    if groups == channels[0] == channels[1]:
        return DEPTHWISE if groups > 1 else None
    if groups > 1 and not transposed and max(kernel_size) >= LONG_FILTER and max(stride) == 1:
        return LONG_GROUPED
    if groups >= NARROW_GROUP and max(channels) <= NARROW_GROUP * groups:
        return NARROW_GROUPS
    if transposed and groups == 1 and channels[1] <= THIN_OUTPUT and min(stride) > 1:
        return THIN_TRANSPOSED
    return None


@constant_when_compiled
def _is_hopper() -> bool:
    """Only there is float32 attention on tensor cores."""
    return has_gpu() and current_gpu().is_hopper


def _why_no_gpu(tensor: Tensor) -> str | None:
    if not tensor.is_cuda:
        return "it is not on a GPU"
    return None if has_triton() else "Triton is not installed"

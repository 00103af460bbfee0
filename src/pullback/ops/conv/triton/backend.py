"""The Triton backend, as `runtime/dispatch.py` describes one. Importing this needs Triton."""

from typing import Any

from pullback.ops.conv.call import DGRAD, FPROP, LONG_FILTER, PASSES, Convolution
from pullback.ops.conv.memory_format import is_channels_last
from pullback.ops.conv.reference import fits_cudnn
from pullback.ops.conv.triton.banded import banded, banded_wgrad, pullback_conv_banded, pullback_conv_banded_wgrad
from pullback.ops.conv.triton.depthwise import depthwise, pullback_conv_depthwise
from pullback.ops.conv.triton.depthwise_bwd import depthwise_wgrad, pullback_conv_depthwise_wgrad
from pullback.ops.conv.triton.dgrad import gemm_dgrad, pullback_conv_dgrad
from pullback.ops.conv.triton.fprop import gemm_fprop, mirrored
from pullback.ops.conv.triton.heuristics import (
    BandedConfig,
    DepthwiseConfig,
    GemmConfig,
    SlidingConfig,
    best_depthwise_config,
    gemm_config,
)
from pullback.ops.conv.triton.sliding import pullback_conv_sliding, sliding, sliding_wgrad
from pullback.runtime.device import current_gpu

LEAST_CUDNN_CHANNELS = 64

_STENCILS: dict[type, Any] = {DepthwiseConfig: depthwise, BandedConfig: banded, SlidingConfig: sliding}
_WGRADS: dict[type, Any] = {DepthwiseConfig: depthwise_wgrad, BandedConfig: banded_wgrad, SlidingConfig: sliding_wgrad}


def unsupported(operation: str, call: Convolution) -> str | None:
    if operation == "dgrad" or call.is_depthwise:
        return None
    if operation == "wgrad":
        return "its wgrad is for depthwise layers only"
    return None if all(axis.stride == 1 for axis in call.axes) else "its fprop takes strides in depthwise layers only"


def unprofitable(operation: str, call: Convolution) -> str | None:
    """cuDNN loses to transposes, groups, dilation and thin layers. Where it meets none, it is about a tenth faster."""
    if operation == "fprop" and not call.is_depthwise:
        is_long = call.groups > 1 and max(axis.kernel_size for axis in call.axes) >= LONG_FILTER
        reason = "torch's fprop is slow only for depthwise layers and long 16-bit filters in groups"
        return None if is_long and call.input.itemsize == 2 else reason
    if call.groups > 1 or len(call.axes) != 2 or not fits_cudnn(call) or not current_gpu().is_hopper:
        return None
    is_wide = all(count >= LEAST_CUDNN_CHANNELS and count % 8 == 0 for count in call.weight.shape[:2])
    is_gemm = all(axis.kernel_size == axis.stride == 1 for axis in call.axes)
    is_ordinary = is_channels_last(call.input) and all(axis.dilation == 1 and axis.stride <= 2 for axis in call.axes)
    return "cuDNN is faster for an ordinary dense layer" if is_wide and (is_gemm or is_ordinary) else None


def kernels(operation: str, call: Convolution) -> list[str]:
    if not call.is_depthwise:
        return [pullback_conv_dgrad.__name__]
    if isinstance(chosen := config(operation, call), SlidingConfig):
        return [pullback_conv_sliding.__name__]
    if isinstance(chosen, BandedConfig):
        return [(pullback_conv_banded_wgrad if operation == "wgrad" else pullback_conv_banded).__name__]
    return [(pullback_conv_depthwise_wgrad if operation == "wgrad" else pullback_conv_depthwise).__name__]


def config(operation: str, call: Convolution) -> GemmConfig | DepthwiseConfig | BandedConfig | SlidingConfig:
    if not call.is_depthwise:
        return gemm_config(mirrored(call) if operation == "fprop" else call, current_gpu())
    return best_depthwise_config(call, PASSES.index(operation), current_gpu())


def fprop(call: Convolution, config: Any) -> None:
    if call.is_depthwise:
        _STENCILS[type(config)](call, FPROP, config)
    else:
        gemm_fprop(call, config)


def dgrad(call: Convolution, config: Any) -> None:
    if call.is_depthwise:
        _STENCILS[type(config)](call, DGRAD, config)
    else:
        gemm_dgrad(call, config)


def wgrad(call: Convolution, config: Any, *dgrad: Convolution) -> None:
    """It takes the same layer's `dgrad` along if the config `fuses_dgrad`."""
    _WGRADS[type(config)](call, config, *dgrad)

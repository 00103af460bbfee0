"""The Triton backend, as `runtime/dispatch.py` describes one. Importing this needs Triton."""

from typing import Any

from pullback.ops.conv.call import DGRAD, FPROP, PASSES, Convolution
from pullback.ops.conv.triton.banded import banded, banded_wgrad, pullback_conv_banded, pullback_conv_banded_wgrad
from pullback.ops.conv.triton.depthwise import depthwise, pullback_conv_depthwise
from pullback.ops.conv.triton.depthwise_bwd import depthwise_wgrad, pullback_conv_depthwise_wgrad
from pullback.ops.conv.triton.dgrad import gemm_dgrad, pullback_conv_dgrad
from pullback.ops.conv.triton.heuristics import (
    BandedConfig,
    DepthwiseConfig,
    GemmConfig,
    SlidingConfig,
    banded_config,
    depthwise_config,
    gemm_config,
)
from pullback.ops.conv.triton.sliding import sliding, sliding_wgrad
from pullback.runtime.device import current_gpu

_STENCILS: dict[type, Any] = {DepthwiseConfig: depthwise, BandedConfig: banded, SlidingConfig: sliding}
_WGRADS: dict[type, Any] = {DepthwiseConfig: depthwise_wgrad, BandedConfig: banded_wgrad, SlidingConfig: sliding_wgrad}


def unsupported(operation: str, call: Convolution) -> str | None:
    if operation == "dgrad" or call.is_depthwise:
        return None
    return f"its {operation} is for depthwise layers only"


def kernels(operation: str, call: Convolution) -> list[str]:
    if not call.is_depthwise:
        return [pullback_conv_dgrad.__name__]
    if isinstance(config(operation, call), BandedConfig):
        return [(pullback_conv_banded_wgrad if operation == "wgrad" else pullback_conv_banded).__name__]
    return [(pullback_conv_depthwise_wgrad if operation == "wgrad" else pullback_conv_depthwise).__name__]


def config(operation: str, call: Convolution) -> GemmConfig | DepthwiseConfig | BandedConfig:
    """Only an override gives a `SlidingConfig`, until that kernel has been timed."""
    if not call.is_depthwise:
        return gemm_config(call, current_gpu())
    given = call, PASSES.index(operation), current_gpu()
    return banded_config(*given) or depthwise_config(*given)


def fprop(call: Convolution, config: Any) -> None:
    _STENCILS[type(config)](call, FPROP, config)


def dgrad(call: Convolution, config: Any) -> None:
    if call.is_depthwise:
        _STENCILS[type(config)](call, DGRAD, config)
    else:
        gemm_dgrad(call, config)


def wgrad(call: Convolution, config: Any, *dgrad: Convolution) -> None:
    """It takes the same layer's `dgrad` along if the config `fuses_dgrad`."""
    _WGRADS[type(config)](call, config, *dgrad)

"""The Triton backend, as `runtime/dispatch.py` describes one. Importing this needs Triton."""

from typing import Any

from pullback.ops.conv.call import DGRAD, FPROP, PASSES, Convolution
from pullback.ops.conv.triton.depthwise import depthwise, pullback_conv_depthwise
from pullback.ops.conv.triton.depthwise_bwd import depthwise_wgrad, pullback_conv_depthwise_wgrad
from pullback.ops.conv.triton.dgrad import gemm_dgrad, pullback_conv_dgrad
from pullback.ops.conv.triton.heuristics import DepthwiseConfig, GemmConfig, depthwise_config, gemm_config
from pullback.runtime.device import current_gpu


def unsupported(operation: str, call: Convolution) -> str | None:
    if operation == "dgrad" or call.is_depthwise:
        return None
    return f"its {operation} is for depthwise layers only"


def kernels(operation: str, call: Convolution) -> list[str]:
    if not call.is_depthwise:
        return [pullback_conv_dgrad.__name__]
    return [(pullback_conv_depthwise_wgrad if operation == "wgrad" else pullback_conv_depthwise).__name__]


def config(operation: str, call: Convolution) -> GemmConfig | DepthwiseConfig:
    if call.is_depthwise:
        return depthwise_config(call, PASSES.index(operation), current_gpu())
    return gemm_config(call, current_gpu())


def fprop(call: Convolution, config: DepthwiseConfig) -> None:
    depthwise(call, FPROP, config)


def dgrad(call: Convolution, config: Any) -> None:
    if call.is_depthwise:
        depthwise(call, DGRAD, config)
    else:
        gemm_dgrad(call, config)


wgrad = depthwise_wgrad

"""Which backend runs a pass of a causal convolution."""

from typing import Any

from pullback.ops.causal_conv import reference
from pullback.ops.causal_conv.call import CausalConvolution, Decoding
from pullback.runtime.dispatch import PYTORCH, Dispatcher
from pullback.runtime.plan import opaque

DISPATCHER = Dispatcher("causal-conv", {"triton": "pullback.ops.causal_conv.triton.backend"}, reference)


def run(operation: str, call: CausalConvolution | Decoding, *tensors: Any) -> None:
    choice = DISPATCHER.choose(operation, call.x, call)
    if choice.backend == PYTORCH:
        opaque(choice.run, call, *tensors)
    else:
        choice.run(call, *tensors, choice.config)

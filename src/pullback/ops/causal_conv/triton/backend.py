"""The Triton backend, as `runtime/dispatch.py` describes one."""

import torch

from pullback.ops.causal_conv.call import WIDEST_FILTER, CausalConvolution, Decoding
from pullback.ops.causal_conv.triton.bwd import backward, pullback_causal_conv_bwd, pullback_causal_conv_bwd_reduce
from pullback.ops.causal_conv.triton.decode import decode, pullback_causal_conv_decode
from pullback.ops.causal_conv.triton.fwd import forward, pullback_causal_conv_fwd
from pullback.ops.causal_conv.triton.heuristics import Config, sequence_config, threads_of
from pullback.runtime.device import current_gpu, interpreting

__all__ = ["backward", "config", "decode", "forward", "kernels", "unsupported"]

_KERNELS = {
    "forward": [pullback_causal_conv_fwd],
    "backward": [pullback_causal_conv_bwd, pullback_causal_conv_bwd_reduce],
    "decode": [pullback_causal_conv_decode],
}


def unsupported(operation: str, call: CausalConvolution | Decoding) -> str | None:
    if call.weight.shape[1] > WIDEST_FILTER:
        return f"the filter is wider than {WIDEST_FILTER}"
    if interpreting() and any(isinstance(own, torch.Tensor) and own.dtype == torch.bfloat16 for own in call):
        return "the interpreter's bfloat16 is wrong"
    return None


def kernels(operation: str, call: CausalConvolution | Decoding) -> list[str]:
    return [kernel.fn.__name__ for kernel in _KERNELS[operation]]


def config(operation: str, call: CausalConvolution | Decoding) -> Config | int:
    gpu = current_gpu()
    return threads_of(gpu) if isinstance(call, Decoding) else sequence_config(call, gpu, operation == "forward")

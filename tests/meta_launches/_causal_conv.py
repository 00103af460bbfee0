import torch

from pullback.ops.causal_conv.call import CausalConvolution, Decoding, empty_gradients, empty_like_sequence
from pullback.ops.conv.memory_format import empty_in_format


def causal_convolution(shape, width=4, last=False, dtype=torch.bfloat16, packed=False, resumes=False, decodes=False):
    from pullback.ops.causal_conv.triton import backend

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, weight, bias = empty_in_format(empty(), shape, last), empty(shape[1], width), empty(shape[1])
    documents, history = empty(shape[0], shape[2], dtype=torch.int32), empty(*shape[:2], width - 1)
    call, out = (
        CausalConvolution(x, weight, bias, documents if packed else None, history if resumes else None, True),
        empty_like_sequence(x),
    )
    if decodes:
        call = Decoding(x, history, weight, bias, *[documents[:, 0] if packed else None] * 2, True)
        backend.decode(call, out, backend.config("decode", call))
        return
    backend.forward(call, out, backend.config("forward", call))
    backend.backward(call, out, empty_gradients(out, *call), backend.config("backward", call))

"""Launches on meta tensors, for `compile_only.compile_for`."""

import torch

from pullback.ops.attention.call import Call, Cotangents, empty_gradients, empty_outputs


def attention(
    size, length=512, dtype=torch.bfloat16, biases=(), masks=(), causal=0, dropout=0.0, kv_heads=4, deterministic=False
):
    """`biases` and `masks` are names of shapes."""
    from pullback.ops.attention.backward import backward
    from pullback.ops.attention.forward import forward

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    shapes = {"shared": (1, 4, length, length), "own": (8, 4, length, length), "key": (8, 1, 1, length)}
    call = Call(
        empty(8, 4, length, size),
        empty(8, kv_heads, length, size),
        empty(8, kv_heads, length, size),
        [empty(*shapes[name], dtype=torch.float32 if len(biases) > 1 else dtype) for name in biases],
        [empty(*shapes[name], dtype=torch.bool) for name in masks],
        empty(2, dtype=torch.int64) if dropout else None,
        causal,
        0.1,
        dropout,
    )
    outputs = empty_outputs(call)
    forward(call, outputs)
    torch.use_deterministic_algorithms(deterministic)
    try:
        backward(call, outputs, Cotangents(outputs.out, None), empty_gradients(call, [True] * len(biases)))
    finally:
        torch.use_deterministic_algorithms(False)

from unittest import mock

import torch

from meta_launches._layouts import layout_of
from pullback.ops.attention.call import Cotangents, empty_gradients, empty_outputs
from pullback.ops.attention.checks import Options, checked_qkv, checked_sequences, with_options


def attention_call(
    size,
    length=512,
    queries=None,
    dtype=torch.bfloat16,
    biases=(),
    bias_dtype=None,
    masks=(),
    kv_heads=4,
    packed=False,
    per_head=(),
    block=None,
    **options,
):
    """`biases` and `masks` name shapes, and `per_head` may name sinks and slopes."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    queries = queries or length
    shapes = {"shared": (1, 4, queries, length), "own": (8, 4, queries, length), "key": (8, 1, 1, length)}
    shapes["row"] = (8, 1, queries, 1)
    qkv = empty(8, 4, queries, size), empty(8, kv_heads, length, size), empty(8, kv_heads, length, size)
    if packed:
        bounds = empty(9, dtype=torch.int32)
        call = checked_sequences(*(x.transpose(1, 2).flatten(0, 1) for x in qkv), bounds, bounds, queries, length)
    else:
        call = checked_qkv(*qkv)
    options["bias"] = [empty(*shapes[name], dtype=bias_dtype or dtype) for name in biases]
    options["mask"] = [empty(*shapes[name], dtype=torch.bool) for name in masks]
    options |= {name: empty(4) if name == "sinks" else empty(4, 1, 1) for name in per_head}
    return with_options(call, Options(**options, layout=block and layout_of(length, block)))


def attention(hopper=None, **arguments):
    """`hopper` is a choice of the Hopper kernel's tiles, or None for the portable ones."""
    from pullback.ops.attention.sm90 import heuristics as tiles
    from pullback.ops.attention.triton import backend as kernels

    call = attention_call(**arguments)
    for bits, cells in zip(call.bits, call.cells, strict=True):
        kernels.pack_mask(bits.new_empty((*bits.shape[:-2], *call.shape[-2:]), dtype=torch.bool), bits, cells)
    outputs, gradients = empty_outputs(call), empty_gradients(call, [True] * (1 + len(call.biases)))
    with mock.patch.object(tiles, "pays", return_value=False) if hopper is None else tiles.forcing(hopper):
        kernels.forward(call, outputs)
        kernels.backward(call, outputs, Cotangents(outputs.out, None), gradients)

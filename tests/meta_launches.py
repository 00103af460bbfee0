"""Launches on meta tensors, for `compile_only.compile_for`."""

from unittest import mock

import torch

import pullback
from pullback.nn import EmbeddingTables, Table
from pullback.ops.attention.call import Call, Cotangents, empty_gradients, empty_outputs
from pullback.ops.embedding.api import output_shape
from pullback.ops.embedding.call import Batch, Pullback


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


def embedding(
    widths,
    dtypes=(torch.float32,),
    optimizer="RowWiseAdagrad",
    pooling="sum",
    weighted=False,
    weights_gradient=False,
    uneven=False,
    rows=1000,
    ids_dtype=torch.int64,
    bad_ids="error",
    **options,
):
    from pullback.ops.embedding import kernels, paths

    specs = {f"t{n}": Table(rows, width, pooling, dtype=dtypes[n % len(dtypes)]) for n, width in enumerate(widths)}
    tables = EmbeddingTables(specs, bad_ids=bad_ids, output_dtype=torch.float32, device="cpu")
    updater = getattr(pullback.optim, optimizer)(tables, **options)._updater
    bank, weights = tables._bank, tables.to("meta")._bank.tables()
    ids, offsets = (torch.empty(size, dtype=ids_dtype, device="meta") for size in (5000, 100 * len(widths) + 1))
    batch = Batch(ids, offsets, torch.empty(5000, device="meta") if weighted else None, [100] * len(widths) * uneven)
    out = torch.empty(output_shape(bank.schema, batch), device="meta")
    with mock.patch.object(paths, "runs_kernels", return_value=True):
        bank.check(weights)
        kernels.forward(bank, weights, batch, out)
        if weights_gradient:
            kernels.weights_gradient(bank, weights, Pullback(batch, out), batch.weights)
        updater.receive(bank, Pullback(batch, out))
        updater.apply_kept(bank, out.new_empty(()), out.new_empty(()))

import torch

import pullback
from pullback.compat.fbgemm._module import _Tables as FbgemmsTables
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.call import Batch, LookupGradient
from pullback.ops.embedding.checks import output_shape
from pullback.ops.embedding.host_tensor import host_copy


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
    clips=False,
    padding_idx=None,
    on_host=False,
    **options,
):
    from pullback.ops.embedding.triton import backend as kernels

    specs = {
        f"t{n}": Table(rows, width, pooling, dtype=dtypes[n % len(dtypes)], padding_idx=padding_idx)
        for n, width in enumerate(widths)
    }
    module = FbgemmsTables if bad_ids in FbgemmsTables._BAD_IDS else EmbeddingTables
    tables = module(specs, bad_ids=bad_ids, output_dtype=torch.float32, device="cpu")
    updater = getattr(pullback.optim, optimizer)(tables, in_backward=False, **options)._updater
    tables.to("meta")
    if on_host:  # which a module on meta leaves for later
        tables["t0"].weight = torch.nn.Parameter(host_copy(tables["t0"].weight))
    table_set, weights = tables._table_set, tables._table_set.tables()
    ids, offsets = (torch.empty(size, dtype=ids_dtype, device="meta") for size in (5000, 100 * len(widths) + 1))
    batch = Batch(ids, offsets, torch.empty(5000, device="meta") if weighted else None, [100] * len(widths) * uneven)
    out = torch.empty(output_shape(table_set.schema, batch), device="meta")
    checked, lookup = table_set.checked(weights), LookupGradient(batch, out)
    kernels.forward(checked, weights, batch, out)
    if weights_gradient:
        kernels.weights_gradient(checked, weights, lookup, batch.weights)
    updater.receive(checked, weights, lookup, is_borrowed=False)
    if clips:
        updater.kept().squared_norms()
    updater.apply_kept(None, None)
    table_set.cache.flush()

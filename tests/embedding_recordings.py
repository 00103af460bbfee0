"""Count the plans that embeddings record for some first sizes of a batch, and then for new ones."""

import functools
from unittest import mock

import logged_launches
import torch

import pullback
from pullback.distributed._routes import Routes
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.call import BadIds, Batch, Schema
from pullback.runtime import plan

# Of ids, and of samples.
FIRST = [(100 + 7 * n, 3 + n) for n in range(plan.SHAPES_BEFORE_SYMBOLS + 1)]
NEW = [(2, 2), (256, 16), (257, 17), (4096, 129), (4999, 2)]


def _stepping(form, pooling, device, **options):
    tables = EmbeddingTables(
        {name: Table(4000, 8, pooling, **options) for name in "ab"}, device=device, cache_bytes=2**16
    )
    optimizer = pullback.optim.SGD(tables)

    def step(ids, offsets):
        bags, samples = {"lengths": offsets[:-1]} if form == "lengths" else {"offsets": offsets}, len(offsets) // 2
        sizes = [samples - 1, samples + 1] if form == "batch_sizes" else None
        weights = torch.ones(len(ids), device=device, requires_grad=True)
        tables(ids, weights=weights, batch_sizes=sizes, **bags).sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()

    return step


def _routing(shard_rows, device):
    routes = Routes(Schema(("t",), (4,), (8,), ("mean",), (0, 0), BadIds(reported=True)), [shard_rows])
    return lambda ids, offsets: routes.route(Batch(ids, offsets, None, []), torch.float32)


CALLS = {
    **{
        f"{pooling} with {form}": functools.partial(_stepping, form, pooling)
        for pooling in ("mean", "none")
        for form in ("offsets", "lengths", "batch_sizes")
    },
    "on the host, with padding": functools.partial(_stepping, "offsets", "mean", location="host", padding_idx=1),
    **{f"routing to shards of {rows} rows": functools.partial(_routing, rows) for rows in (2, 4)},
}


def recordings(name, device):
    plan.forget_plans()
    call, counts = CALLS[name](device), []
    for sizes in (FIRST, NEW):
        with mock.patch.object(plan, "_record", wraps=plan._record) as record:
            for count, samples in sizes:
                call(*(torch.zeros(size, dtype=torch.int64, device=device) for size in (count, 2 * samples + 1)))
        counts.append(record.call_count)
    return counts


def through_tritons_dispatch():
    """Unlike the interpreter, it asks about every argument. That needs a process of its own."""
    logged_launches._set_up("cuda")
    with logged_launches.cpu_tensors_on_the_gpu():
        return {name: recordings(name, "cpu") for name in CALLS}

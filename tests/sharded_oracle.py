"""Sharded tables beside unsharded ones that take all ranks' samples. Every rank draws everything, from one seed."""

import itertools

import torch
import torch.nn.functional as F
from embedding_oracle import attach, draw_batch

from pullback.distributed import ShardedEmbeddingTables
from pullback.nn import EmbeddingTables, Table

TABLES = {"a": Table(11, 4), "b": Table(2, 8, "mean"), "c": Table(30, 3, "mean"), "d": Table(7, 4, frozen=True)}
FEATURES = ["c", "a", "b", "d", "a"]
UNPOOLED = {name: Table(table.rows, 4, "none", table.frozen) for name, table in TABLES.items()}


def places(kind, size):
    return {
        "tables": {"a": size - 1, "b": 0, "c": size - 1, "d": 0},  # of three ranks, one holds nothing
        "rows": dict.fromkeys(TABLES, "rows"),
        "mixed": {"a": "rows", "b": size - 1, "c": 0},
    }[kind]


def close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def draw_batches(whole, samples, weighted=False):
    """For each rank: ids with padding on both sides, offsets, and weights."""
    batches = []
    for count in samples:
        ids, offsets = draw_batch(whole, count, padding=2)
        weights = torch.randn(len(ids) + 1).to(ids.device).requires_grad_() if weighted else None
        batches.append((F.pad(ids, (1, 0), value=-5), offsets + 1, weights))
    return batches


class Twins:
    def __init__(self, mesh, plan, tables=TABLES, optimizer="adam", bad_ids="error", **options):
        self.mesh, self.rank = mesh, mesh.get_local_rank()
        self.whole = EmbeddingTables(tables, FEATURES, device=mesh.device_type, bad_ids=bad_ids)
        self.sharded = ShardedEmbeddingTables(tables, mesh, FEATURES, bad_ids=bad_ids, plan=places(plan, mesh.size()))
        self.sharded.load_state_dict(self.whole.state_dict())
        self.optimizers = [attach(self.whole, optimizer, **options | {"in_backward": False, "replicated": False})]
        self.optimizers.append(attach(self.sharded, optimizer, **options))

    def step(self, batches, look_up=None):
        """The unsharded loss is the mean of the ranks' losses."""
        outs = [self.whole(*batch) for batch in batches]
        gradients, own = [torch.randn(out.shape).to(out.device) for out in outs], batches[self.rank]
        out = self.sharded(*own) if look_up is None else look_up()
        close(out, outs[self.rank])
        out.backward(gradients[self.rank])
        if own[2] is not None:
            dweights, own[2].grad = own[2].grad, None
        torch.autograd.backward(outs, [gradient / len(outs) for gradient in gradients])
        if own[2] is not None:
            close(dweights, own[2].grad * len(outs))
        for optimizer in self.optimizers:
            optimizer.step()
        self.check()

    def check(self):
        check_shards(self.sharded, self.optimizers[1], self.whole, self.optimizers[0], self.rank)


def check_shards(sharded, optimizer, whole, whole_optimizer, rank):
    assert optimizer.state_dict()["step"] == whole_optimizer.state_dict()["step"]
    for name in sharded.plan:
        rows, own, other = sharded.plan.rows_on(name, rank), sharded[name].weight, whole[name].weight
        tensors = ([x, *states.state[x].values()] for x, states in ((own, optimizer), (other, whole_optimizer)))
        for ours, expected in itertools.zip_longest(*tensors):
            close(ours, expected[rows.start : rows.stop])

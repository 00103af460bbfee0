"""The program whose files lie here. `write.py` ran it under release 4087d2a, and tests/test_stored.py resumes it."""

import torch
from torch import nn

from pullback import optim
from pullback.compat import fbgemm
from pullback.distributed import ShardedEmbeddingTables
from pullback.nn import EmbeddingTables, Table

OPTIMIZERS = {
    "sgd": (optim.SGD, {}),
    "adagrad": (optim.Adagrad, {}),
    "row_wise_adagrad": (optim.RowWiseAdagrad, {"weight_decay": 0.1}),
    "row_wise_adagrad_decoupled": (optim.RowWiseAdagrad, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "adam": (optim.Adam, {"weight_decay": 0.1}),
    "partial_row_wise_adam": (optim.PartialRowWiseAdam, {"weight_decay": 0.1}),
    "lamb": (optim.LAMB, {"weight_decay": 0.1}),
    "partial_row_wise_lamb": (optim.PartialRowWiseLAMB, {"weight_decay": 0.1}),
    "lars": (optim.LARS, {"eta": 0.5, "weight_decay": 0.1}),
}
DROP_INS = ["EXACT_ROWWISE_ADAGRAD", "ADAM", "PARTIAL_ROWWISE_ADAM"]
SHARDED = {"cut": Table(5, 4), "whole": Table(5, 2, "mean")}
PLAIN = SHARDED | {"narrow": Table(5, 4, dtype=torch.bfloat16), "frozen": Table(5, 2, frozen=True)}


def attach(tables, rule):
    kind, settings = OPTIMIZERS[rule]
    return kind(tables, lr=0.1, **settings)


def batch(step, features):
    """Three samples. It draws nothing, as a seed need not give the same numbers under every torch."""
    lengths = torch.tensor([2, 0, 1] * features)
    return (torch.arange(3 * features) * 2 + step) % 5, torch.cat([torch.zeros(1).long(), lengths.cumsum(0)])


def train(module, optimizers, step, features):
    (module(*batch(step, features)) - 1).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def drop_in(name):
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(5, dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for dim in (4, 8)],
        optimizer=fbgemm.OptimType[name],
        learning_rate=0.1,
        weight_decay=0.1,
        weight_decay_mode=fbgemm.WeightDecayMode.L2,
    )


def tables_on(mesh):
    if mesh is None:
        return EmbeddingTables(SHARDED)
    return ShardedEmbeddingTables(SHARDED, mesh, plan={"cut": "rows", "whole": mesh.size() - 1})


class Model(nn.Module):
    """All ranks take the same samples, so the world size changes nothing. `unused` never gets a gradient."""

    def __init__(self, mesh):
        super().__init__()
        self.tables = nn.ModuleDict({rule: tables_on(mesh) for rule in OPTIMIZERS})
        self.top, self.unused = nn.Linear(6 * len(OPTIMIZERS), 2), nn.Linear(1, 1)

    def forward(self, *batch):
        return self.top(torch.cat([tables(*batch) for tables in self.tables.values()], 1))

    def optimizers(self):
        dense = torch.optim.Adam(self.parameters(), lr=0.05)
        return {"dense": dense} | {rule: attach(tables, rule) for rule, tables in self.tables.items()}


def values(module, optimizers=()):
    """Copies of all the numbers that training changes, whole, by name."""
    found = dict(module.state_dict())
    for number, optimizer in enumerate(optimizers):
        if isinstance(optimizer, optim.FusedOptimizer):
            states = (saved := optimizer.state_dict())["state"] | {"all": {"step": saved["step"]}}
        else:
            states = {name: optimizer.state.get(own, {}) for name, own in module.named_parameters()}
        found |= {f"{number}.{name}.{key}": x for name, own in states.items() for key, x in own.items()}
    whole = {key: x.full_tensor() if hasattr(x, "full_tensor") else x for key, x in found.items()}
    return {key: x.clone() for key, x in whole.items() if not key.endswith("format_version")}

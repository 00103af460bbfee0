"""The exchanges of sharded tables have one derivative."""

import pytest
import torch
from embedding_oracle import as_batch
from ranks import CPU_RANKS, on_ranks

import pullback
from pullback.distributed import ShardedEmbeddingTables
from pullback.nn import Table


@on_ranks(CPU_RANKS[0])
def test_a_penalty_on_the_weights_is_refused(mesh):
    tables = ShardedEmbeddingTables({"t": Table(4, 2)}, mesh, plan={"t": "rows"})
    pullback.optim.SGD(tables)
    weights = torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="sharded tables have no second derivative"):
        torch.autograd.grad(tables(*as_batch("cpu", [[0, 3]]), weights).sum(), weights, create_graph=True)

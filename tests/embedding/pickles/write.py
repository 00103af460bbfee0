"""Wrote 4087d2a.pt, under that release: `python write.py 4087d2a.pt`. Never write it again."""

import copy
import sys

import torch

import pullback
from pullback.compat import fbgemm
from pullback.nn import EmbeddingTables, Table


def step(module, optimizer):
    """Returns the output, which shows all earlier steps."""
    out = module(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 3]))
    out.cos().sum().backward()
    if optimizer is not None:
        optimizer.step()
    return out.detach()


def models():
    for in_backward in (True, False):
        tables = EmbeddingTables({"t": Table(3, 4)})
        yield f"in_backward={in_backward}", (tables, pullback.optim.Adam(tables, lr=0.1, in_backward=in_backward))
    yield "tables", (EmbeddingTables({"t": Table(3, 4)}), None)
    spec = 3, 4, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    drop_in = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=fbgemm.OptimType.ADAM)
    drop_in.init_embedding_weights_uniform(-1, 1)
    yield "fbgemm", (drop_in, None)


if __name__ == "__main__":
    torch.manual_seed(0)
    saved = {}
    for name, model in models():
        step(*model)
        model[0].zero_grad()
        saved[name] = copy.deepcopy(model), [step(*model) for _ in range(3)]
    torch.save(saved, sys.argv[1])

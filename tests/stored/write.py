"""Wrote the folder 4087d2a/, under that release and torch 2.11: `python ../write.py`, from an empty folder.

Never write those files again. For a later format, add a folder beside them.
"""

import os
import tempfile

import program
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pullback.distributed import save_checkpoint
from pullback.nn import EmbeddingTables


def record(module, optimizers, features, save):
    """Two steps, the save, and a third. The values are lists, which take a tenth of the space of such small tensors."""
    results = {}
    for step in range(3):
        program.train(module, optimizers, step, features)
        if step == 1:
            save()
        if step >= 1:
            results[step + 1] = {key: x.tolist() for key, x in program.values(module, optimizers).items()}
    return results


def plain(rule):
    optimizer = program.attach(tables := EmbeddingTables(program.PLAIN), rule)
    return record(
        tables,
        [optimizer],
        len(program.PLAIN),
        lambda: torch.save({"tables": tables.state_dict(), "optimizer": optimizer.state_dict()}, f"{rule}.pt"),
    )


def drop_in(name):
    (module := program.drop_in(name)).init_embedding_weights_uniform(-1, 1)
    return record(module, [], 2, lambda: torch.save(module.state_dict(), f"fbgemm_{name.lower()}.pt"))


def on_rank(rank, store, expected):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    others = (model := program.Model(init_device_mesh("cpu", (2,)))).optimizers()
    # The path is relative, as torch records it.
    expected["run"] = record(model, others.values(), 2, lambda: save_checkpoint("run", 2, model, others))
    if rank == 0:
        torch.save(expected, "expected.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    expected = {rule: plain(rule) for rule in program.OPTIMIZERS} | {name: drop_in(name) for name in program.DROP_INS}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"{folder}/store", expected), nprocs=2)

"""Checkpoints load under any world size or plan, and survive an interrupted save."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from embedding_oracle import attach, draw_batch, same_bits, snapshot
from ranks import CPU_RANKS, GPU_RANKS, on_ranks, run_on_ranks
from sharded_oracle import FEATURES, TABLES, Twins, close, draw_batches, places
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

from pullback.distributed import ShardedEmbeddingTables, load_checkpoint, save_checkpoint
from pullback.nn import EmbeddingTables, Table


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.top = tables, nn.Linear(23, 2)

    def forward(self, *batch):
        return self.top(self.tables(*batch)).square().mean()


def run_steps(mesh, folder, until, plan=None, wrapper=None):
    """Resume, train and save. All ranks take the same samples, so the world size changes nothing."""
    torch.manual_seed(0 if until == 2 or folder is None else until)
    whole = Model(EmbeddingTables(TABLES, FEATURES))
    model = wrapped = whole
    if mesh is not None:
        model = Model(ShardedEmbeddingTables(TABLES, mesh, FEATURES, plan=places(plan, mesh.size())))
        model.to(mesh.device_type).load_state_dict(whole.state_dict())
        wrapped = nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else fully_shard(model, mesh=mesh)
    optimizers = {
        "tables": attach(model.tables, "partial-adam"),
        "dense": torch.optim.Adam(model.top.parameters(), 0.1),
    }
    others = optimizers | {"schedule": torch.optim.lr_scheduler.ExponentialLR(optimizers["tables"], 0.8)}
    losses = []
    for step in range(load_checkpoint(folder, wrapped, others) or 0 if folder else 0, until):
        torch.manual_seed(step)
        batch = draw_batch(whole.tables, 4)
        losses.append(wrapped(*(own.to(mesh.device_type if mesh else "cpu") for own in batch)))
        losses[-1].backward()
        for other in others.values():
            other.step()
        optimizers["dense"].zero_grad()
    if folder:
        save_checkpoint(folder, until, wrapped, others)
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("first", [CPU_RANKS[0], GPU_RANKS[0]], ids=str)
def test_resuming_under_other_shardings(tmp_path, first):
    losses = run_on_ranks(run_steps, first, folder=tmp_path, until=2, plan="rows", wrapper="DDP")[0]
    losses += run_on_ranks(run_steps, CPU_RANKS[1], folder=tmp_path, until=4, plan="tables", wrapper="FSDP2")[0]
    losses += run_steps(None, tmp_path, until=6)
    losses += run_on_ranks(run_steps, CPU_RANKS[1], folder=tmp_path, until=8, plan="rows", wrapper="DDP")[0]
    losses += run_on_ranks(run_steps, first, folder=tmp_path, until=10, plan="mixed", wrapper="FSDP2")[0]
    assert losses == pytest.approx(run_steps(None, None, until=10), rel=1e-4)
    keys = [set(dcp.FileSystemReader(path).read_metadata().state_dict_metadata) for path in tmp_path.iterdir()]
    assert len(keys) == 5 and all(own == keys[0] for own in keys)


def save_twice(mesh, folder):
    twins, write = Twins(mesh, "rows"), dcp.FileSystemWriter.write_data
    save_checkpoint(folder, 1, twins.whole, keep=1)
    save_checkpoint(folder, 2, twins.sharded, keep=1)
    twins.step(draw_batches(twins.whole, [3, 3]))

    def write_and_die(*arguments):
        written = write(*arguments)
        return os._exit(1) if twins.rank == 1 else written

    with mock.patch.object(dcp.FileSystemWriter, "write_data", write_and_die), pytest.raises(RuntimeError):
        save_checkpoint(folder, 3, twins.sharded, keep=1)


def test_interrupted_save(tmp_path):
    assert run_on_ranks(save_twice, CPU_RANKS[0], folder=tmp_path) == [None, "died"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-00000002", "step-00000003"]
    first, loaded = EmbeddingTables(TABLES, FEATURES), EmbeddingTables(TABLES, FEATURES)
    assert load_checkpoint(tmp_path, loaded) == 2
    assert same_bits(loaded.parameters(), first.parameters())
    save_checkpoint(tmp_path, 3, loaded)
    assert load_checkpoint(tmp_path, loaded) == 3


def test_what_does_not_fit_changes_nothing(tmp_path):
    saved = EmbeddingTables(TABLES)
    assert load_checkpoint(tmp_path / "absent", saved) is None
    save_checkpoint(tmp_path, 5, saved, {"optimizer": attach(saved, "adam")})
    with pytest.raises(ValueError, match="step must be at least 6"):
        save_checkpoint(tmp_path, 5, saved)
    with pytest.raises(ValueError, match="is itself a checkpoint"):
        load_checkpoint(tmp_path / "step-00000005", saved)
    for tables, rule, message in (
        (TABLES, "lamb", "optimizer.rule is 'adam_l2'"),
        (TABLES | {"c": Table(31, 3)}, "adam", r"model.c.weight must have shape \[31, 3\]"),
        ({"a": TABLES["a"]}, "adam", "has the unexpected.*model.b.weight"),
    ):
        optimizer = attach(target := EmbeddingTables(tables), rule)
        before = snapshot(target, optimizer)
        with pytest.raises(RuntimeError, match=message):
            load_checkpoint(tmp_path, target, {"optimizer": optimizer})
        assert same_bits(snapshot(target, optimizer), before)


class Cursor(dict):
    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update


def save_as_ranks_may(mesh, folder):
    rank, model, loaded = mesh.get_local_rank(), nn.Linear(1, 1), {"own": Cursor(), "shared": Cursor()}
    save_checkpoint(folder, 1, model, {"own": Cursor(at=rank), "shared": Cursor(seen=[torch.ones(2)])})
    with pytest.raises(ValueError, match="step must be the same on all ranks, but they have 10, 11"):
        save_checkpoint(folder, 10 + rank, model, keep=1)
    for call in (lambda own: save_checkpoint(own, 1, model), lambda own: load_checkpoint(own, model)):
        with pytest.raises(RuntimeError, match="directory must be shared"):
            call(folder / f"private-{rank}")
    assert load_checkpoint(folder, model, loaded) == 1
    return loaded["own"]["at"]


def test_state_that_differs_by_rank(tmp_path):
    assert run_on_ranks(save_as_ranks_may, CPU_RANKS[0], folder=tmp_path) == [0, 1]
    load_checkpoint(tmp_path, nn.Linear(1, 1), {"shared": (shared := Cursor())})
    assert shared["seen"][0].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="'own' differs among 2 ranks"):
        load_checkpoint(tmp_path, nn.Linear(1, 1), {"own": Cursor()})
    with pytest.raises(RuntimeError, match="on the meta device"):
        load_checkpoint(tmp_path, nn.Linear(1, 1, device="meta"))
    for path in tmp_path.glob("step-*/*.distcp"):
        path.write_bytes(b"")
    with pytest.raises(RuntimeError, match="step-00000001 failed"):
        load_checkpoint(tmp_path, nn.Linear(1, 1))


def test_later_format_is_refused(tmp_path):
    saved, target = EmbeddingTables(TABLES), EmbeddingTables(TABLES)
    with mock.patch("pullback.nn._embedding.FORMAT_VERSION", 99):
        save_checkpoint(tmp_path, 0, saved)
    with pytest.raises(RuntimeError, match="format_version is 99"):
        load_checkpoint(tmp_path, target)
    assert not torch.equal(target["a"].weight, saved["a"].weight)


def test_frozen_on_one_side_alone(tmp_path):
    saved, target = (
        EmbeddingTables({"a": Table(3, 2, frozen=f), "b": Table(3, 2, frozen=not f)}) for f in (False, True)
    )
    optimizers = [attach(tables, "adagrad") for tables in (saved, target)]
    optimizers[0].state[saved["a"].weight]["sum"].fill_(7), optimizers[1].state[target["b"].weight]["sum"].fill_(9)
    save_checkpoint(tmp_path, 0, saved, {"optimizer": optimizers[0]})
    load_checkpoint(tmp_path, target, {"optimizer": optimizers[1]})
    assert [optimizers[1].state[own]["sum"].mean() for own in target.parameters()] == [7, 0]


@on_ranks(CPU_RANKS[0])
def test_state_dicts(mesh):
    twins, other = Twins(mesh, "mixed"), Twins(mesh, "mixed")
    twins.step(draw_batches(twins.whole, [3, 3]))
    assert list(twins.sharded.state_dict()) == list(twins.whole.state_dict())
    close(twins.sharded.state_dict()["b.weight"].full_tensor(), twins.whole["b"].weight)
    gathered = get_model_state_dict(twins.sharded, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    close(gathered, twins.whole.state_dict() if twins.rank == 0 else {})
    for source in (0, 1):  # whole tensors, then DTensors
        other.sharded.load_state_dict((twins.whole, twins.sharded)[source].state_dict())
        other.optimizers[1].load_state_dict(twins.optimizers[source].state_dict())
    other.whole, other.optimizers[0] = twins.whole, twins.optimizers[0]
    other.check()
    with pytest.raises(RuntimeError, match="sharded in another way"):
        Twins(mesh, "rows").sharded.load_state_dict(twins.sharded.state_dict())

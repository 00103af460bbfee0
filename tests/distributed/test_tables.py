"""Sharded tables match the single-process run."""

import copy
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from embedding_oracle import as_batch, attach, same_bits
from ranks import CPU_RANKS, GPU_RANKS, on_ranks, run_on_ranks
from sharded_oracle import FEATURES, TABLES, UNPOOLED, Twins, check_shards, close, draw_batches, places
from torch import nn
from torch.distributed.fsdp import fully_shard

import pullback
from pullback.distributed import Plan, ShardedEmbeddingTables
from pullback.distributed._collectives import Splits
from pullback.nn import EmbeddingTables, Table

TWO = CPU_RANKS[0]


@on_ranks(*CPU_RANKS, *GPU_RANKS)
def test_training(mesh):
    for plan, in_backward in (("tables", None), ("rows", True), ("mixed", None)):
        for tables, weighted in ((TABLES, False), (TABLES, True), (UNPOOLED, True)):
            twins = Twins(mesh, plan, tables, max_gradient=0.4, in_backward=in_backward)
            for samples in ([4, 4, 4], [5, 0, 2], [0, 0, 0], [1, 3, 0]):
                twins.step(draw_batches(twins.whole, samples[: mesh.size()], weighted))


@on_ranks(GPU_RANKS[0])
def test_one_rank_through_nccl(mesh):
    with mock.patch.object(Splits, "is_local", False):
        for tables in (TABLES, UNPOOLED):
            twins = Twins(mesh, "mixed", tables)
            for samples in (300, 0, 7):
                twins.step(draw_batches(twins.whole, [samples], weighted=True))


@on_ranks(TWO, *GPU_RANKS)
def test_routing_ahead(mesh):
    twins = Twins(mesh, "mixed")
    steps = [draw_batches(twins.whole, [3, 2][: mesh.size()], weighted=True) for _ in range(3)]
    routed = [twins.sharded.route(*batches[twins.rank]) for batches in steps]
    routed[1].send()
    for batches, own in zip(steps, routed, strict=True):
        twins.step(batches, lambda own=own: twins.sharded(own))


@on_ranks(TWO)
def test_mean_over_two_ranks_and_one_step_count(mesh):
    tables = ShardedEmbeddingTables({"t": Table(4, 1, "mean")}, mesh, plan={"t": "rows"})
    nn.init.constant_(tables["t"].weight, 2)
    optimizer = pullback.optim.Adam(tables)
    assert tables(*as_batch("cpu", [[0, 3]])).item() == 2
    for bag in ([0], [], [1, 0]):  # no row of rank 1's
        tables(*as_batch("cpu", [bag])).sum().backward()
        optimizer.step()
    assert optimizer.state_dict()["step"] == 2


@on_ranks(CPU_RANKS[1])
def test_each_rank_builds_its_own_rows(mesh):
    specs = {"big": Table(3001, 8), "small": Table(5, 2, dtype=torch.float16)}
    with torch.device("meta"):
        model = nn.Sequential(ShardedEmbeddingTables(specs, mesh, plan=Plan(specs, 3, places={"big": "rows"})))
    model.to_empty(device="cpu")[0].reset_parameters()
    shards, drawn = [own.detach() for own in model[0].parameters()], [None] * 3
    dist.all_gather_object(drawn, (list(map(len, shards)), shards[0][0, 0].item(), torch.rand(()).item()))
    lengths, firsts, later = zip(*drawn, strict=True)
    assert lengths == ([1001, 0], [1001, 0], [999, 5])
    assert len(set(firsts)) == 3 and len(set(later)) == 1 and 0.9 < shards[0].std() < 1.1
    assert [own.numel() for own in model.parameters()] == [1]
    assert same_bits(copy.deepcopy(model)[0].parameters(), shards)


@on_ranks(TWO, GPU_RANKS[1])
def test_bounds_errors_raise_on_every_rank_and_change_nothing(mesh):
    for plan in ("tables", "rows"):
        twins = Twins(mesh, plan)
        ids, offsets = as_batch(mesh.device_type, [[1]] * 5)
        bad_batches = [
            (
                (ids.where(offsets[1:] != 2, 11), offsets),
                IndexError,
                "table 'a' must be 0 to 10, but feature 1 has id 11",
            ),
            ((-ids, offsets), IndexError, "has id -1"),
            ((ids, offsets.flip(0)), ValueError, "offsets must not fall"),
            ((ids.float(), offsets), TypeError, "ids must be int32 or int64"),
            ((ids, offsets, ids.float()), ValueError, "has weights that need no gradient"),
        ]
        for batch, kind, message in bad_batches:
            with pytest.raises(kind, match=f"rank 1.*{message}"):
                twins.sharded(*(batch if twins.rank == 1 else (ids, offsets)))
        twins.step(draw_batches(twins.whole, [2, 2]))
    with pytest.raises(ValueError, match="every rank must pass the same"):
        ShardedEmbeddingTables(TABLES, mesh, plan={"a": twins.rank})
    with pytest.raises(ValueError, match="every rank must make the same optimizer"):
        attach(twins.sharded, "adam", lr=1 + twins.rank)
    with pytest.raises(ValueError, match="on rank 1: batch_sizes must be None"):
        twins.sharded(ids, offsets, batch_sizes=[None, [1] * 5][twins.rank])


@on_ranks(TWO, GPU_RANKS[1])
def test_skipped_ids(mesh):
    for tables in (TABLES, UNPOOLED):
        twins = Twins(mesh, "tables", tables, bad_ids="skip")
        batches = draw_batches(twins.whole, [6, 5], weighted=True)
        batches[1][0][::3] = 12
        twins.step(batches)
        assert twins.sharded.skipped_ids() == twins.whole.skipped_ids() != dict.fromkeys(TABLES, 0)


@on_ranks(TWO)
def test_loss_scaling_skips_on_all_ranks(mesh):
    tables = ShardedEmbeddingTables({"t": Table(2, 1)}, mesh, plan={"t": "rows"})
    nn.init.zeros_(tables["t"].weight)
    optimizer, scaler = pullback.optim.SGD(tables, lr=1, in_backward=False), torch.amp.GradScaler("cpu")
    for spoilt in (True, False):
        for _ in range(2):
            out = tables(*as_batch("cpu", [[mesh.get_local_rank()]]))
            scaler.scale(out.sum()).backward()
        if spoilt:
            out = tables(*as_batch("cpu", [[0]]))  # rank 0 alone gets this gradient
            out.backward(torch.full_like(out, torch.inf))
        scaler.step(optimizer), scaler.update()
    assert (tables["t"].weight.item(), optimizer.state_dict()["step"], scaler.get_scale()) == (-1, 1, 2**15)


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.gate, self.top = tables, nn.Linear(1, 1), nn.Linear(23, 2)

    def forward(self, ids, offsets, weights):
        return self.top(self.tables(ids, offsets, self.gate(weights.detach()[:, None])[:, 0])).square().mean()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@on_ranks(*CPU_RANKS, GPU_RANKS[0])
def test_inside_a_data_parallel_model(mesh, wrapper):
    rank, size = mesh.get_local_rank(), mesh.size()
    whole = Model(EmbeddingTables(TABLES, FEATURES)).to(mesh.device_type)
    sharded = Model(ShardedEmbeddingTables(TABLES, mesh, FEATURES, plan=places("mixed", size))).to(mesh.device_type)
    sharded.load_state_dict(whole.state_dict())
    wrapped = nn.parallel.DistributedDataParallel(sharded) if wrapper == "DDP" else fully_shard(sharded, mesh=mesh)
    fused = attach(whole.tables, "sgd", replicated=False), attach(sharded.tables, "sgd")
    dense = [torch.optim.SGD(model.parameters(), 0.1) for model in (whole, sharded)]
    for _ in range(3):
        batches = draw_batches(whole.tables, [4, 2, 3][:size], weighted=True)
        wrapped(*batches[rank]).backward()
        (sum(whole(*batch) for batch in batches) / size).backward()
        for optimizer in (*fused, *dense):
            optimizer.step(), optimizer.zero_grad()
    check_shards(sharded.tables, fused[1], whole.tables, fused[0], rank)
    for name, own in [*sharded.gate.named_parameters("gate"), *sharded.top.named_parameters("top")]:
        close(own.full_tensor() if wrapper == "FSDP2" else own, whole.get_parameter(name))


def lose_rank_1(mesh, how):
    twins = Twins(mesh, "rows")
    out = twins.sharded(*draw_batches(twins.whole, [2])[0])
    if twins.rank == 1:
        time.sleep(5 * (how == "stalls"))
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        out.sum().backward()
    twins.check()
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_is_an_error_on_the_others(how):
    first, lost, last = run_on_ranks(lose_rank_1, CPU_RANKS[1], time_out=3 if how == "stalls" else 60, how=how)
    assert lost == "died" and max(first, last) < 4.5

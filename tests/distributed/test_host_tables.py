"""Sharded tables in host memory, with padding rows, and with parameter groups."""

import dataclasses
from unittest import mock

import pytest
import torch
from embedding_oracle import as_batch, attach, same_bits
from ranks import CPU_RANKS, GPU_RANKS, INTERPRETED_RANKS, on_ranks
from sharded_oracle import FEATURES, TABLES, UNPOOLED, Twins, draw_batches, places
from torch.distributed.fsdp import fully_shard

import pullback
from pullback.distributed import Plan, ShardedEmbeddingTables, load_checkpoint, save_checkpoint
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.host_tensor import HostTensor
from pullback.runtime.device import has_triton

TWO = CPU_RANKS[0]


def changed(tables, names, **fields):
    return {name: dataclasses.replace(table, **fields) if name in names else table for name, table in tables.items()}


def made(mesh, specs, plan="mixed", **options):
    torch.manual_seed(1)
    tables = ShardedEmbeddingTables(specs, mesh, FEATURES, plan=places(plan, mesh.size()), **options)
    return tables, attach(tables, "adam", groups=[{"params": ["b"], "lr": 0.3}])


def held(tables, optimizer):
    return [own.detach().clone() for table in tables.parameters() for own in (table, *optimizer.state[table].values())]


@pytest.mark.slow
@pytest.mark.skipif(not has_triton(), reason="needs Triton")
@on_ranks(INTERPRETED_RANKS, *GPU_RANKS)
def test_they_train_and_resume_like_shards_on_the_device(mesh, tmp_path):
    on_host, rank = changed(TABLES, "acd", location="host"), mesh.get_local_rank()
    (ours, optimizer), theirs = made(mesh, on_host, cache_bytes=500), made(mesh, TABLES)
    whole = EmbeddingTables(TABLES, FEATURES, device=mesh.device_type)
    batches = [draw_batches(whole, [3, 2][: mesh.size()])[rank] for _ in range(5)]
    ahead = ours.prefetch(*batches[0])
    for step, batch in enumerate(batches[:-1]):
        outs = ours(ahead), theirs[0](*batch)
        ahead = ours.prefetch(ours.route(*batches[step + 1]))
        assert torch.equal(*outs)
        for out, own in zip(outs, (optimizer, theirs[1]), strict=True):
            out.square().sum().backward()
            own.step()
        if step == 0:
            entries = ours.state_dict(), theirs[0].state_dict()
    assert same_bits(*([own[f"{name}.weight"].to_local() for name in TABLES] for own in entries))
    assert ours.cache_stats().rows_fetched > 0
    save_checkpoint(tmp_path, 1, ours, {"optimizer": optimizer})
    assert same_bits(held(ours, optimizer), held(*theirs))

    resumed = [made(mesh, specs, "rows") for specs in (on_host, TABLES)]
    for tables, own in resumed:
        tables(*batches[0])  # whose cached rows the load replaces
        load_checkpoint(tmp_path, tables, {"optimizer": own})
    assert torch.equal(*(tables(*batches[0]) for tables, _ in resumed))
    assert same_bits(*(held(*both) for both in resumed))
    torch.testing.assert_close(resumed[0][0](*batches[0]), theirs[0](*batches[0]))


@on_ranks(TWO, *GPU_RANKS)
def test_padding_under_every_plan(mesh):
    for plan, bad_ids in (("tables", "error"), ("tables", "skip"), ("rows", "error"), ("mixed", "error")):
        for tables in (TABLES, UNPOOLED):
            twins = Twins(
                mesh, plan, changed(changed(tables, "ac", padding_idx=0), "b", padding_idx=1), bad_ids=bad_ids
            )
            for samples in ([4, 4], [5, 0]):
                twins.step(draw_batches(twins.whole, samples[: mesh.size()], weighted=True))


@on_ranks(TWO)
def test_a_rank_that_gets_only_padding_counts_the_step(mesh):
    tables = ShardedEmbeddingTables({"t": Table(4, 1, padding_idx=3)}, mesh, plan={"t": "rows"})
    assert (tables["t"].weight == 0).flatten().tolist() == [False, mesh.get_local_rank() == 1]
    optimizer = pullback.optim.Adam(tables)
    for bag in ([0, 3], [3], [2, 3]):
        tables(*as_batch("cpu", [bag])).sum().backward()
        optimizer.step()
    assert optimizer.state_dict()["step"] == 2


@on_ranks(TWO)
def test_the_ranks_of_one_machine_share_its_memory(mesh):
    specs, free = {"t": Table(1000, 8, location="host")}, "pullback.distributed._collectives.free_host_memory"
    with mock.patch(free, lambda: 20000), pytest.raises(MemoryError, match=r"host tables would take 31\.25 KiB"):
        ShardedEmbeddingTables(specs, mesh, plan={"t": "rows"})
    tables = ShardedEmbeddingTables(specs, mesh, plan={"t": 0})
    with mock.patch(free, lambda: 20000), pytest.raises(MemoryError, match="the optimizer's state"):
        pullback.optim.Adagrad(tables)


@on_ranks(TWO)
def test_fully_shard_is_refused(mesh):
    module = fully_shard(pullback.nn.Embedding(4, 2, location="host"), mesh=mesh)
    with pytest.raises(RuntimeError, match="Use ShardedEmbeddingTables"):
        module(torch.tensor([1]))


SPECS = {name: Table(1000, 15) for name in "abc"}  # 64,000 bytes each
LOOKUPS = {"a": 5, "b": 1, "c": 3}


@on_ranks(TWO)
def test_a_module_takes_its_plans_locations_and_cache(mesh):
    plan = Plan(SPECS, 2, lookups=LOOKUPS, memory=70000, host_memory=10**6, cache_bytes=1000)
    tables = ShardedEmbeddingTables(SPECS, mesh, plan=plan, device="meta").to_empty(device="cpu")
    assert [isinstance(own, HostTensor) for own in tables.parameters()] == [False, True, False]
    assert tables._table_set.cache.cache_bytes == 1000


@pytest.mark.parametrize(("memory", "on_host"), [(192000, ""), (140000, "b"), (80000, "bc"), (13000, "abc")])
def test_the_planner_moves_the_least_read_tables_until_the_rest_fit(memory, on_host):
    plan = Plan(SPECS, 1, lookups=LOOKUPS, memory=memory, host_memory=10**6, cache_bytes=1000)
    assert [name for name in plan if plan.location(name) == "host"] == list(on_host)
    assert repr(plan).endswith(f"for a rank: {', '.join(on_host)}") == bool(on_host)


def test_the_planner_splits_host_tables_and_then_refuses():
    tables = changed(SPECS, "abc", location="host")
    assert list(Plan(tables, 2, memory=6000, host_memory=96000).values()) == ["rows", 0, 1]
    with pytest.raises(ValueError, match=r"take 187\.50 KiB, .* but host_memory is 87\.89 KiB on each of 2"):
        Plan(tables, 2, host_memory=90000)
    with pytest.raises(ValueError, match=r"but memory is 97\.66 KiB"):
        Plan(SPECS, 1, memory=100000, host_memory=64000)

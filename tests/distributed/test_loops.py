"""On two ranks, an ordinary loop gives what one process gives on the mean of their losses."""

import functools

import pytest
import torch
from loops import MODELS, Habits, check_loop
from ranks import CPU_RANKS, GPU_RANKS, on_ranks
from tiers import sweep
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from pullback.distributed import ShardedEmbeddingTables
from pullback.nn import EmbeddingTables

TWO = CPU_RANKS[0]


def in_ddp(model, mesh, **options):
    wrapped = DDP(model, **options)
    return {"forward": wrapped, "no_sync": wrapped.no_sync}


def beside_ddp(model, mesh):
    dense = DDP(model.dense)
    return {"forward": lambda batch: dense(*model.embed(batch), batch), "no_sync": dense.no_sync}


def in_ddp_but_looked_up_outside(model, mesh):
    wrapped, model.forward = DDP(model), model.dense.forward
    return {"forward": lambda batch: wrapped(*model.embed(batch), batch), "no_sync": wrapped.no_sync}


def in_fsdp(model, mesh):
    fully_shard(model, mesh=mesh)
    return {}


def in_fsdp_by_parts(model, mesh):
    if "user" in model.specs:  # a tied table must be whole outside the lookup too
        fully_shard(model.tables, mesh=mesh)
    fully_shard(model.dense, mesh=mesh)
    return in_fsdp(model, mesh)


in_ddp_with_bucket_views = functools.partial(in_ddp, gradient_as_bucket_view=True)
WAYS = [
    "in_ddp",
    "in_ddp_with_bucket_views",
    "beside_ddp",
    "in_ddp_but_looked_up_outside",
    "in_fsdp",
    "in_fsdp_by_parts",
]
SEEDS = [range(6), *sweep(range(6, 36))]


def check(mesh, way, seeds, kinds=tuple(MODELS), make_tables=EmbeddingTables, backend=None, **fixed):
    def wrap(model):
        options = globals()[way](model, mesh)
        return options | ({"forward": torch.compile(options.get("forward", model), backend=backend)} if backend else {})

    for seed in seeds:
        habits = Habits.drawn(seed, **fixed)
        if "fsdp" in way and habits.clips:  # the dense layers' DTensors have no other kind where a shard is empty
            habits = habits._replace(clips="norm")
        check_loop(kinds[seed % len(kinds)], habits, torch.device(mesh.device_type), make_tables, wrap)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("way", WAYS)
@on_ranks(TWO)
def test_plain_tables(mesh, way, seeds):
    check(mesh, way, seeds)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("way", ["in_ddp", "beside_ddp", "in_fsdp"])
@on_ranks(TWO)
def test_sharded_tables(mesh, way, seeds):
    for clips, plan in (("norm", {"item": "rows"}), (None, {"item": 1})):
        sharded = functools.partial(ShardedEmbeddingTables, mesh=mesh, plan=plan)
        check(mesh, way, seeds, ("TwoTowers", "DLRM"), sharded, clips=clips)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["in_ddp", *sweep("beside_ddp", "in_fsdp")])
@on_ranks(TWO)
def test_compiled(mesh, way):
    check(mesh, way, [0, 2], backend="aot_eager")


@on_ranks(("gloo", "cpu", 1))
def test_on_one_rank(mesh):
    """Only a rank that is alone watches its gradients, and looks up outside the model's forward for that."""
    for way in WAYS:
        check(mesh, way, range(3), watches=True)


@on_ranks(*GPU_RANKS)
def test_on_a_gpu(mesh):
    for way in ["in_ddp", "beside_ddp"] + ["in_fsdp"] * (mesh.size() == 1):
        check(mesh, way, range(3), clips="norm")
    sharded = functools.partial(ShardedEmbeddingTables, mesh=mesh, plan={"item": "rows"})
    check(mesh, "in_ddp", range(3), ("TwoTowers", "DLRM"), sharded, clips="norm")

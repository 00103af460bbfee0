"""One model under TorchRec twice, on pullback's kernels and on FBGEMM's, and what compares the two."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import os

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DeviceMesh, DTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv, sharding_plan
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.distributed.utils import _group_sharded_modules
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from pullback.compat import fbgemm
from pullback.compat import torchrec as ours

# FBGEMM's CPU code forgets weight decay for a table with one feature.
FEATURES = {"small": ["s0", "s1"], "large": ["l0", "l1"], "tiny": ["t0", "t1"]}
KEYS = [key for own in FEATURES.values() for key in own]
TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}
BATCH = 3


@dataclasses.dataclass(frozen=True)
class Case:
    sharding: str | tuple[str, ...] = "table"  # one for all tables, or one for each
    pooling: str | tuple[str, ...] = "sum"  # or "none", for an EmbeddingCollection
    kernel: str | tuple[str, ...] = "fused"
    optimizer: type | None = RowWiseAdagrad  # None leaves it to `fused_params`
    fused_params: dict | None = None
    weighted: bool = False
    variable: bool = False
    dedup: bool = False
    dtensors: bool = False  # in checkpoints, in place of sharded tensors
    rows: tuple[int, ...] = (7, 40, 4)
    dims: tuple[int, ...] = (16, 32, 16)
    table_options: dict = dataclasses.field(default_factory=dict)

    def each(self, name):
        value = getattr(self, name)
        return dict(zip(FEATURES, [value] * len(FEATURES) if isinstance(value, str) else value, strict=True))


@dataclasses.dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        if self.features.device().type == "cuda":  # the prefetch pipeline calls this on a CPU too
            self.features.record_stream(stream)


class Model(nn.Module):
    def __init__(self, case, device, tables_device="meta"):
        super().__init__()
        self.is_pooled, where = case.pooling != "none", torch.device(tables_device)
        common = {
            name: {"name": name, "num_embeddings": rows, "feature_names": FEATURES[name], **case.table_options}
            for name, rows in case.each("rows").items()
        }
        if self.is_pooled:
            tables = [
                torchrec.EmbeddingBagConfig(embedding_dim=dim, pooling=torchrec.PoolingType[pooling.upper()], **own)
                for own, dim, pooling in zip(common.values(), case.dims, case.each("pooling").values(), strict=True)
            ]
            self.sparse = torchrec.EmbeddingBagCollection(tables, case.weighted, where)
        else:
            tables = [torchrec.EmbeddingConfig(embedding_dim=16, **own) for own in common.values()]
            self.sparse = torchrec.EmbeddingCollection(tables, where)
        self.scale = nn.Parameter(torch.ones((), device=device))

    def forward(self, batch):
        found = self.sparse(batch.features)
        found = found[0] if isinstance(found, tuple) else found  # managed collisions also return their ids
        out = (
            torch.cat([found[key] for key in KEYS], 1)
            if self.is_pooled
            else torch.cat([found[key].values() for key in KEYS])
        )
        return (self.scale * out + 1).sin().sum(), out.detach()


def placed(sharding, kernel, number):
    ranks = list(range(dist.get_world_size()))
    hosts = list(range(len(ranks) // get_local_size()))
    generator = {
        "table": lambda: sharding_plan.table_wise(ranks[number % len(ranks)]),
        "first rank": lambda: sharding_plan.table_wise(0),
        "row": sharding_plan.row_wise,
        "column": lambda: sharding_plan.column_wise((ranks * 4)[:4]),  # several shards on a rank
        "table-column": lambda: sharding_plan.column_wise((ranks * 2)[:2]),
        "table-row": lambda: sharding_plan.table_row_wise(hosts[number % len(hosts)]),
        "grid": lambda: sharding_plan.grid_shard(hosts),
        "data": sharding_plan.data_parallel,
    }[sharding]()

    def generate(*arguments):
        plan = generator(*arguments)
        plan.compute_kernel = "dense" if sharding == "data" else kernel
        if sharding == "table-column":
            plan.sharding_type = "table_column_wise"
        return plan

    return generate


def sharder_of(case, is_ours):
    if case.pooling == "none":
        make = ours.EmbeddingCollectionSharder if is_ours else EmbeddingCollectionSharder
        return make(case.fused_params, use_index_dedup=case.dedup)
    return (ours.EmbeddingBagCollectionSharder if is_ours else EmbeddingBagCollectionSharder)(case.fused_params)


def plan_of(case, module, sharder, device):
    choices = zip(FEATURES, case.each("sharding").values(), case.each("kernel").values(), strict=True)
    generators = {name: placed(sharding, kernel, number) for number, (name, sharding, kernel) in enumerate(choices)}
    sizes = get_local_size(), dist.get_world_size()
    return sharding_plan.construct_module_sharding_plan(module, generators, sharder, *sizes, device.type)


def build(case, device, is_ours=True, seed=0):
    torch.manual_seed(seed + dist.get_rank())
    model, sharder = Model(case, device), sharder_of(case, is_ours)
    if case.optimizer is not None:
        # A larger eps, or the first step is the sign of a gradient that may be all rounding.
        apply_optimizer_in_backward(case.optimizer, model.sparse.parameters(), {"lr": 0.1, **eps_of(case.optimizer)})
    plan = ShardingPlan({"sparse": plan_of(case, model.sparse, sharder, device)})
    env = world()
    if case.dtensors:
        env.output_dtensor, env.device_mesh = True, DeviceMesh.from_group(dist.group.WORLD, device.type)
    return Trainer(DistributedModelParallel(model, env, device, plan, [sharder]), is_ours)


def eps_of(optimizer):
    return {} if "SGD" in optimizer.__name__ else {"eps": 0.1}


def world():
    return ShardingEnv.from_process_group(dist.group.WORLD)


class Trainer:
    def __init__(self, model, is_ours):
        self.model = model
        dense = dict(in_backward_optimizer_filter(model.named_parameters()))
        dense = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.SGD(parameters, lr=0.001))
        self.optimizer = CombinedOptimizer([model.fused_optimizer, dense])
        assert all(isinstance(own, fbgemm.SplitTableBatchedEmbeddingBagsCodegen) == is_ours for own in self.modules())

    def modules(self):
        """Those that TorchRec takes for FBGEMM's fused ones."""
        return _group_sharded_modules(getattr(self.model.module.sparse, "_embedding_module", self.model))

    def updates(self):
        """How many pullback's optimizers have made, on all ranks."""
        own = torch.tensor(sum(int(module.fused.step) for module in self.modules()), device=self.model.device)
        dist.all_reduce(own)
        return int(own)

    def step(self, batch):
        torch.manual_seed(0)  # managed collisions draw new rows
        self.optimizer.zero_grad()
        loss, out = self.model(batch)
        loss.backward()
        self.optimizer.step()
        return out

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.model.fused_optimizer.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.model.fused_optimizer.load_state_dict(state["optimizer"])

    def local_state(self):
        """Every tensor of a checkpoint and every parameter, as this rank holds them."""
        return local({**self.state(), "parameters": dict(self.model.named_parameters())})


def local(value):
    if isinstance(value, dict):
        return {key: local(own) for key, own in value.items()}
    if isinstance(value, ShardedTensor):
        return {(*value.size(), *own.metadata.shard_offsets): local(own.tensor) for own in value.local_shards()}
    if isinstance(value, DTensor):
        return [local(own) for own in value.to_local().local_shards()]
    return value.detach().to("cpu", copy=True)


def draw(case, device, step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 * step + rank)
    keys, rows = zip(*[(key, case.each("rows")[table]) for table, own in FEATURES.items() for key in own], strict=True)
    # They differ by rank, but not in a table's total: gloo cannot gather parts of unequal sizes.
    sizes = [1 + (number // 2 + step + (number + rank) % 2) % BATCH for number in range(len(keys))]
    lengths = [torch.randint(4, (size if case.variable else BATCH,), generator=generator) for size in sizes]
    ids = [
        torch.randint(count, (int(own.sum()),), generator=generator) for count, own in zip(rows, lengths, strict=True)
    ]
    options = {"weights": torch.rand(sum(map(len, ids)), generator=generator)} if case.weighted else {}
    if case.variable:
        inverse = torch.stack([torch.randint(size, (BATCH,), generator=generator) for size in sizes])
        options |= {"stride_per_key_per_rank": [[size] for size in sizes], "inverse_indices": (list(keys), inverse)}
    features = torchrec.KeyedJaggedTensor(list(keys), torch.cat(ids), lengths=torch.cat(lengths), **options)
    return Batch(features).to(device)


def assert_same(first, second, exactly=False):
    torch.testing.assert_close(first, second, **{"rtol": 0, "atol": 0} if exactly else TOLERANCE)


def train_both(case, mine, other, steps=range(3), exactly=False):
    before = mine.updates()
    for step in steps:
        assert_same(*(own.step(draw(case, own.model.device, step)) for own in (mine, other)), exactly)
        assert_same(mine.local_state(), other.local_state(), exactly)
    assert mine.updates() >= before + len(steps)


def compare(case, device):
    mine, theirs = build(case, device), build(case, device, is_ours=False)
    assert_same(mine.local_state(), theirs.local_state(), exactly=True)
    train_both(case, mine, theirs)


def compare_unsharded(case, device):
    """Against whole tables under torch's optimizer, for what FBGEMM's CPU code cannot run."""
    torch.manual_seed(5)
    whole, mine, ranks = Model(case, "cpu", "cpu"), build(case, device), range(dist.get_world_size())
    mine.model.load_state_dict(whole.state_dict())
    optimizer = case.optimizer(whole.sparse.parameters(), lr=0.1, **eps_of(case.optimizer))
    optimizers = optimizer, torch.optim.SGD([whole.scale], lr=0.001)
    for step in range(3):
        whole.zero_grad()
        losses, outs = zip(*[whole(draw(case, "cpu", step, rank)) for rank in ranks], strict=True)
        torch.stack(losses).mean().backward()
        for own in optimizers:
            own.step()
        assert_same(mine.step(draw(case, device, step)).cpu(), outs[dist.get_rank()])
    for key, table in whole.sparse.state_dict().items():
        for (_, _, row, column), shard in mine.local_state()["model"][f"sparse.{key}"].items():
            assert_same(shard, table[row:, column:][: len(shard), : shard.shape[1]])
    assert mine.updates() >= 3


def run_pipeline(kind, case, trainer, steps=4):
    pipeline = kind(trainer.model, trainer.optimizer, trainer.model.device)
    batches, outs = (draw(case, "cpu", step) for step in range(steps)), []
    with contextlib.suppress(StopIteration):
        while True:
            outs.append(pipeline.progress(batches))
    assert len(outs) == steps
    return outs


def enter_interpreter():
    """For a rank. Returns how often each pass of the Triton backend is called from now on."""
    from triton.runtime import JITFunction, interpreter

    # A rank has imported Triton's own helpers already, so they were not made for the interpreter.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda helper, *arguments, **options: interpreted(helper.fn)(*arguments, **options)
    importlib.import_module("conftest")  # it speeds the interpreter up
    os.environ["TRITON_INTERPRET"] = "1"
    from pullback.ops.embedding.triton import backend

    def counted(name, function, *arguments):
        counts[name] += 1
        return function(*arguments)

    counts = collections.Counter()
    for name in ("forward", "weights_gradient", "update"):
        setattr(backend, name, functools.partial(counted, name, getattr(backend, name)))
    return counts

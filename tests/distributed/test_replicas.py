"""Plain tables on several ranks: which are copies, and what is refused."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from embedding_oracle import as_batch, attach, holding
from ranks import CPU_RANKS, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import pullback
from pullback.distributed import ShardedEmbeddingTables, load_checkpoint, save_checkpoint
from pullback.distributed._collectives import gathered
from pullback.nn import EmbeddingTables, Table

TWO, THREE = CPU_RANKS


def after_a_step(tables, forward=None, bag=None, **options):
    """Each rank looks up the row of its own number."""
    optimizer = pullback.optim.SGD(tables, lr=1, **options)
    (forward or tables)(*as_batch("cpu", [[dist.get_rank()] if bag is None else bag])).sum().backward()
    optimizer.step()
    return tables["t"].weight[:, 0].tolist()


def zeros(rows=2, **options):
    return holding("cpu", torch.zeros(rows, 4), **options)


@on_ranks(TWO)
def test_they_are_copies_if_the_rest_is_or_if_told(mesh):
    rank = dist.get_rank()
    own = [-1 * (row == rank) for row in range(2)]
    assert after_a_step(zeros()) == own
    assert after_a_step(zeros(), replicated=True) == [-0.5, -0.5]
    beside = DDP(nn.Linear(1, 1))
    assert after_a_step(zeros()) == [-0.5, -0.5]
    assert after_a_step(zeros(), bag=[0] * rank) == [-0.5, 0]
    assert after_a_step(zeros(), replicated=False) == after_a_step(zeros(), in_backward=True) == own
    assert after_a_step(zeros(3 + rank))[:2] == own
    with pytest.raises(RuntimeError, match=r"different values.*replicated=False"):
        after_a_step(holding("cpu", torch.full((2, 4), rank)))
    with mock.patch("pullback.optim._replicas.PATIENCE", 0.2):
        assert rank or after_a_step(zeros(9))[:2] == own
    del beside


@on_ranks(TWO)
def test_copies_exchange_no_dense_gradient(mesh):
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        assert after_a_step(zeros(), replicated=True) == [-0.5, -0.5]


@on_ranks(THREE)
def test_copies_on_some_ranks_must_be_named(mesh):
    beside, pair, rank = DDP(nn.Linear(1, 1)), dist.new_group([0, 1]), dist.get_rank()
    if rank == 2:
        assert after_a_step(zeros(3)) == [0, 0, -1]
        return
    with pytest.raises(RuntimeError, match=r"only \[0, 1\] hold these tables"):
        after_a_step(zeros())
    assert after_a_step(zeros(), replicated=pair) == [-0.5, -0.5]
    del beside


@on_ranks(TWO)
def test_copies_round_alike_from_different_seeds(mesh):
    torch.manual_seed(dist.get_rank())
    for inside in (True, False):
        tables = holding("cpu", torch.ones(2, 64), dtype=torch.float16)
        wrapped, optimizer = DDP(tables if inside else nn.Linear(1, 1)), pullback.optim.SGD(tables, lr=2**-12)
        (wrapped if inside else tables)(*as_batch("cpu", [[0]])).sum().backward()
        optimizer.step()
        first, second = gathered(tables["t"].weight[0].tolist())
        assert first == second and len(set(first)) == 2


@on_ranks(TWO)
def test_torchs_optimizers_get_dense_gradients(mesh):
    for wrap in (DDP, lambda tables: fully_shard(tables, mesh=mesh)):
        wrapped = wrap(tables := zeros())
        wrapped(*as_batch("cpu", [[dist.get_rank()]])).sum().backward()
        gradient = tables["t"].weight.grad
        assert getattr(gradient, "full_tensor", gradient.clone)().tolist() == [[0.5] * 4] * 2


@on_ranks(TWO)
def test_what_would_drift_or_not_train_is_refused(mesh):
    wrapped = DDP(tables := zeros())
    with pytest.raises(RuntimeError, match="drift apart"):
        after_a_step(tables, in_backward=True)
    del wrapped
    pullback.optim.SGD(tables := zeros())
    with pytest.raises(RuntimeError, match="after fully_shard"):
        fully_shard(tables, mesh=mesh)(*as_batch("cpu", [[0]]))
    with pytest.raises(ValueError, match="in_backward must not be True"):
        pullback.optim.SGD(fully_shard(zeros(), mesh=mesh), in_backward=True)


@on_ranks(TWO)
def test_state_under_fully_shard_is_that_of_plain_tables(mesh):
    """Of one row, rank 1 holds nothing, and still counts the steps."""
    for rows in (1, 5):
        plain, batch = holding("cpu", torch.randn(rows, 4)), as_batch("cpu", [list(range(rows))])
        sharded, theirs = fully_shard(copy.deepcopy(plain), mesh=mesh), attach(plain, "partial-adam", replicated=False)
        ours = attach(sharded, "partial-adam")
        for load in (theirs.state_dict, ours.state_dict):
            for tables, optimizer in ((plain, theirs), (sharded, ours)):
                tables(*batch).sin().sum().backward()
                optimizer.step()
            saved, expected = ours.state_dict(), theirs.state_dict()
            assert saved["step"] == expected["step"]
            states = {name: own.full_tensor() for name, own in saved["state"]["t"].items()}
            torch.testing.assert_close(states, expected["state"]["t"])
            ours.load_state_dict(load())


class Enclosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingTables({"a": Table(5, 4), "b": Table(1, 4, "mean")})

    def forward(self, outside, *batch):
        return (outside * self.tables(*batch)).sin().sum()


@pytest.mark.parametrize(
    ("optimizer", "is_hybrid"), [("ours", False), ("ours", True), ("torch's", False), ("frozen", False)]
)
@on_ranks(("gloo", "cpu", 1), TWO)
def test_a_lookup_outside_the_forward_of_fully_shard(mesh, optimizer, is_hybrid):
    """There the tables are DTensors. The twin takes the mean of all ranks' losses."""
    plain, rank, size = Enclosing().requires_grad_(optimizer != "frozen"), dist.get_rank(), mesh.size()
    if is_hybrid:
        mesh = init_device_mesh("cpu", (size, 1), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(copy.deepcopy(plain), mesh=mesh)
    optimizers = [torch.optim.SGD(plain.parameters(), 0.5)]
    optimizers += [
        pullback.optim.SGD(model.tables, 0.5) if optimizer == "ours" else torch.optim.SGD(model.parameters(), 0.5)
    ]
    batches = [as_batch("cpu", [[own, 4], [0]]) for own in range(size)]

    def loss(model, batch, weights, is_mixed):
        outside = model.tables(*batch, weights)
        return model(outside, *batch) if is_mixed else outside.sin().sum()

    for backwards in ([False], [True], [False, False, True, False]):
        for is_mixed in backwards:
            weights = torch.ones(size + 1, 3, requires_grad=True)
            loss(model, batches[rank], weights[size], is_mixed).backward()
            (sum(loss(plain, batches[own], weights[own], is_mixed) for own in range(size)) / size).backward()
            torch.testing.assert_close(weights.grad[size], size * weights.grad[rank])
        for own in optimizers:
            own.step(), own.zero_grad()
        with torch.no_grad():
            model.tables.prefetch(*batches[rank])
            torch.testing.assert_close(model.tables(*batches[rank]), plain.tables(*batches[rank]))
    torch.testing.assert_close([own.full_tensor() for own in model.parameters()], list(plain.parameters()))


@pytest.mark.parametrize("resumed_under", ["fully_shard", "nothing"])
@on_ranks(TWO)
def test_a_checkpoint_under_fully_shard(mesh, tmp_path, resumed_under):
    def run(is_sharded):
        model = nn.ModuleDict({"tables": holding("cpu", torch.randn(5, 4))})
        if is_sharded:
            fully_shard(model.tables, mesh=mesh)
        others = {"sparse": attach(model.tables, "partial-adam", replicated=False)}
        others["dense"] = torch.optim.Adam(model.parameters())

        def step():
            out = model.tables(*as_batch("cpu", [range(5)]))
            out.sin().sum().backward()
            for optimizer in others.values():
                optimizer.step()
            return out.detach()

        return (model, others), step

    (saved, step), (resumed, resumed_step) = run(True), run(resumed_under == "fully_shard")
    step()
    save_checkpoint(tmp_path, 1, *saved)
    load_checkpoint(tmp_path, *resumed)
    torch.testing.assert_close([resumed_step(), resumed_step()], [step(), step()])


@on_ranks(TWO)
def test_one_rank_alone_can_explain(mesh):
    sharded, batch = ShardedEmbeddingTables({"t": Table(2, 4)}, mesh), as_batch("cpu", [[0]])
    in_fsdp, wrapped = fully_shard(zeros(), mesh=mesh), DDP(zeros())
    if dist.get_rank() == 0:
        for function, reason in ((sharded, "collective"), (in_fsdp, "all-gathered")):
            with pytest.raises(NotImplementedError, match=reason):
                pullback.explain(function, *batch)
        with pytest.raises(TypeError, match="function must be one of"):
            pullback.explain(sharded.route, *batch)
        assert pullback.explain(wrapped.module, *batch)[-1].operation == "embedding dense_gradient"
        pullback.optim.SGD(wrapped.module)
        last = [own.operation for own in pullback.explain(wrapped.module, *batch)[-2:]]
        assert last == ["embedding dense_gradient", "embedding update"]
    assert sharded(*batch).shape == (1, 4)


@on_ranks(TWO)
def test_a_sharded_module_is_not_pickled(mesh):
    with pytest.raises(RuntimeError, match="only this rank's rows"):
        pickle.dumps(ShardedEmbeddingTables({"t": Table(2, 4)}, mesh))


@on_ranks(TWO)
def test_uneven_inputs_are_refused(mesh):
    dense = DDP(nn.Linear(1, 1))
    for tables in (zeros(), ShardedEmbeddingTables({"t": Table(2, 4)}, mesh)):
        with pytest.raises(RuntimeError, match="throw_on_early_termination"), dense.join():
            after_a_step(tables)


@on_ranks(TWO)
def test_the_stand_in_is_not_replaced_in_silence(mesh):
    model = nn.Sequential(ShardedEmbeddingTables({"t": Table(2, 4)}, mesh))
    (stand_in,), optimizer = model.parameters(), pullback.optim.SGD(model[0])
    stand_in.register_hook(lambda gradient: gradient * 1)  # as a logger would
    model[0](*as_batch("cpu", [[0]])).sum().backward()
    with pytest.raises(NotImplementedError, match="scaled in place"):
        stand_in.grad.data = stand_in.grad.data / 4
    stand_in.grad = stand_in.grad / 4
    with pytest.raises(RuntimeError, match="was replaced"):
        optimizer.step()


@on_ranks(TWO)
def test_a_shard_that_is_used_directly(mesh):
    model = nn.Sequential(ShardedEmbeddingTables({"t": Table(2, 4)}, mesh, plan={"t": "rows"}))
    shard, optimizer = nn.init.zeros_(model[0]["t"].weight), pullback.optim.SGD(model[0], lr=1)
    for _ in range(2):
        model.zero_grad()
        (model[0](*as_batch("cpu", [[0]])).sum() + 4 * shard.sum()).backward()
    assert nn.utils.get_total_norm([own.grad for own in model.parameters()]) == pytest.approx(52**0.5)
    with pytest.raises(NotImplementedError, match="max_gradient"):
        nn.utils.clip_grad_value_(model.parameters(), 1)
    with pytest.raises(NotImplementedError, match="norm_type must be 2"):
        nn.utils.clip_grad_norm_(model.parameters(), 1, "inf")
    optimizer.step()
    assert shard[0, 0] == [-3, -2][dist.get_rank()]

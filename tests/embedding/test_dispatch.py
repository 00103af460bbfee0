"""Which backend each pass gets, and what `pullback.explain` says of it."""

import copy

import pytest
import torch
from embedding_oracle import as_batch, attach, draw_batch, holding, same_bits, snapshot

import pullback
from pullback.compat import fbgemm
from pullback.distributed._routes import Routes
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.call import Batch
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.runtime import plan

# The passes that each case gets after "forward".
CASES = {
    "step": ["backward", "update"],
    "in_backward": ["backward", "update"],
    "no pooling": ["backward", "update"],
    "lengths": ["backward", "update"],
    "batch_sizes": ["backward", "update"],
    "weights": ["weights_gradient", "backward", "update"],
    "hooked": ["backward", "dense_gradient", "update"],
    "no optimizer": ["backward", "sparse_gradient"],
    "frozen": [],
    "frozen, weights": ["weights_gradient"],
    "fbgemm": ["backward", "update"],
    "fbgemm, weights": ["weights_gradient", "backward", "update"],
}


def build(case, device):
    """A module, its optimizer, and the arguments of a call."""
    ids, offsets = as_batch(device, [[0, 2], [1], [], [2]])
    weights = torch.ones(4, device=device, requires_grad=True) if "weights" in case else None
    if "fbgemm" in case:
        places = ("DEVICE", "CUDA") if device.type == "cuda" else ("HOST", "CPU")
        spec = 3, 4, fbgemm.EmbeddingLocation[places[0]], fbgemm.ComputeDevice[places[1]]
        module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec] * 2, gradient_clipping=True)
        return module, None, (ids, offsets, weights), {"feature_requires_grad": torch.tensor([1, 0], device=device)}
    spec = Table(3, 4, "none" if case == "no pooling" else "sum", frozen="frozen" in case)
    tables = EmbeddingTables({"a": spec, "b": spec}, device=device)
    optimizer = None if case == "no optimizer" else attach(tables, "adam", in_backward=case == "in_backward")
    if case == "hooked":
        tables["a"].weight.register_hook(lambda gradient: None)
    if case == "lengths":
        return tables, optimizer, (ids,), {"lengths": offsets.diff()}
    return tables, optimizer, (ids, offsets, weights), {"batch_sizes": [1, 3]} if case == "batch_sizes" else {}


def train(module, optimizer, args, kwargs):
    if (out := module(*args, **kwargs)).requires_grad:
        out.cos().sum().backward()
    if optimizer is not None:
        optimizer.step()


@pytest.fixture
def launched(kernel_device, monkeypatch):
    """The names of the kernels that run. No call finds a plan, whose launches on a GPU would pass unseen."""
    from pullback.runtime import launch

    names, run = [], launch._run
    monkeypatch.setattr(launch, "_run", lambda kernel, *rest: names.append(kernel.fn.__name__) or run(kernel, *rest))
    monkeypatch.setattr(plan, "_can_record", lambda *_: False)
    return names


@pytest.mark.parametrize("case", CASES)
def test_it_names_the_kernels_that_a_step_launches(kernel_device, launched, case):
    module, _, args, kwargs = model = build(case, kernel_device)
    routes = pullback.explain(module, *args, **kwargs)
    assert not launched
    assert [own.operation for own in routes] == [f"embedding {name}" for name in ("forward", *CASES[case])]
    assert all(own.backend == "triton" and not own.refusals for own in routes)
    train(*model)
    assert [name for own in routes for name in own.kernels] == launched
    assert all(name.startswith("pullback_emb_") for name in launched)


def test_the_kernels_of_norms_and_of_routing(kernel_device, launched):
    tables, _, args, _ = build("step", kernel_device)
    tables(*args).sum().backward()
    for operation, call in (
        ("squared_norms", lambda: torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)),
        ("bucketize", lambda: Routes(tables._schema, [2, 2]).route(Batch(*args, []), torch.float32)),
    ):
        launched.clear(), call()
        route = DISPATCHER.explain(operation, tables["a"].weight, tables._schema, [torch.float32])
        assert list(route.kernels) == launched != []


@pytest.mark.parametrize("case", CASES)
def test_it_changes_nothing(device, case):
    module, _, args, kwargs = build(case, device)
    table_set, random_state = getattr(module, "tables", module)._table_set, torch.get_rng_state()
    versions = [table._version for table in table_set.tables()]
    pullback.explain(module, *args, **kwargs)
    assert not table_set._checked and not table_set.bounds_errors._buffers and not plan._plans
    assert [(table._version, table.grad) for table in table_set.tables()] == [(own, None) for own in versions]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("case", ["step", "in_backward", "hooked", "batch_sizes"])
def test_training_is_as_if_it_had_not_been_called(device, case):
    results = []
    for explains in (False, True):
        torch.manual_seed(0)
        tables, optimizer, args, kwargs = build(case, device)
        for _ in range(2):
            for work in (lambda: tables(*args, **kwargs).cos().sum().backward(), optimizer.step):  # noqa: B023
                if explains:
                    pullback.explain(tables, *args, **kwargs)
                work()
        results.append(snapshot(tables, optimizer))
    assert same_bits(*results)


def test_a_pending_bounds_error_stays_pending(kernel_device):
    tables = holding(kernel_device, torch.zeros(2, 4))
    tables(*(batch := as_batch(kernel_device, [[5]])))
    pullback.explain(tables, *batch)
    with pytest.raises(IndexError, match="has id 5"):
        tables.check_lookups()


def test_without_gradients_there_is_only_the_lookup(kernel_device):
    tables, _, args, _ = build("weights", kernel_device)
    with torch.no_grad():
        assert str(pullback.explain(tables, *args)) == "embedding forward: triton (pullback_emb_fwd)"


@pytest.mark.parametrize("case", ["step", "lengths", "batch_sizes", "weights", "no optimizer"])
def test_meta_tensors_stand_for_the_gpus(kernel_device, case):
    tables, _, args, kwargs = build(case, kernel_device)
    expected = pullback.explain(tables, *args, **kwargs)
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda own: own.to("meta"), (args, kwargs))
    assert pullback.explain(tables.to("meta"), *args, **kwargs) == expected


@pytest.mark.parametrize(("dtype", "reason"), [(torch.float32, "on the CPU"), (torch.float64, "float64")])
def test_it_says_why_pytorch_runs(dtype, reason):
    tables = holding("cpu", torch.zeros(2, 4), dtype=dtype)
    routes = pullback.explain(tables, *as_batch("cpu", [[0]]))
    assert len(routes) == 3
    assert all(own[1:5] == ("pytorch", (), None, {"triton": f"the tensors are {reason}"}) for own in routes)


def test_bad_arguments_and_tables_raise_as_in_the_call(device):
    tables, _, (ids, offsets, _), _ = build("step", device)
    with pytest.raises(ValueError, match=r"offsets must have 2 \* B \+ 1 entries"):
        pullback.explain(tables, ids, offsets[:2])
    tables["b"].weight = tables["a"].weight
    with pytest.raises(ValueError, match="share memory"):
        pullback.explain(tables, ids, offsets)


def test_a_feature_that_the_backend_does_not_list_is_refused(kernel_device):
    tables = holding(kernel_device, torch.zeros(2, 4))
    schema, like = tables._schema, tables["t"].weight
    for arguments, reason in (
        ((schema._replace(poolings=("max",)), [like.dtype]), "a table has pooling='max'"),
        ((schema._replace(widths=(8192,)), [like.dtype]), "a table's dim is above 4096"),
        ((schema, [torch.float8_e5m2]), "a table is torch.float8_e5m2"),
    ):
        assert DISPATCHER.explain("forward", like, *arguments).refusals == {"triton": reason}


def test_an_override_takes_effect_in_a_warm_step_and_ends(kernel_device, monkeypatch):
    from pullback.ops.embedding import reference

    tables = EmbeddingTables({"a": Table(5, 4)}, device=kernel_device)
    twin, batch, in_pytorch = copy.deepcopy(tables), draw_batch(tables, 3), []
    for name in ("forward", "backward", "update"):
        run = getattr(reference, name)
        monkeypatch.setattr(reference, name, lambda *own, name=name, run=run: in_pytorch.append(name) or run(*own))
    model, twin_model = ((own, attach(own, "adam"), batch, {}) for own in (tables, twin))
    train(*model), train(*model)
    with DISPATCHER.override("pytorch"):
        assert {own.backend for own in pullback.explain(tables, *batch)} == {"pytorch"}
        train(*model), train(*model)
    train(*model)
    assert in_pytorch == ["forward", "backward", "update"] * 2
    for _ in range(5):
        train(*twin_model)
    torch.testing.assert_close(tables["a"].weight, twin["a"].weight)

"""Embedding tables under the rest of PyTorch."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from embedding_oracle import Shadow, as_batch, attach, draw_batch, holding, same_bits, snapshot
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pullback
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.rules import RULES

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def two_tables(device):
    return EmbeddingTables({"a": Table(4, 8), "b": Table(40, 6, "mean")}, ["a", "b", "a"], device=device)


@pytest.mark.slow
@pytest.mark.parametrize("in_backward", [True, False])
def test_compiled_once_for_any_batch_size_and_learning_rate(device, in_backward):
    shadow, counter = Shadow(two_tables(device), "adam", in_backward=in_backward), CompileCounterWithBackend("inductor")
    compiled = torch.compile(shadow.tables, fullgraph=True, dynamic=True, backend=counter)
    for samples, lr in ((3, 0.1), (4, 0.03)):
        shadow.optimizer.param_groups[0]["lr"] = shadow.settings["lr"] = lr
        shadow.train(*draw_batch(shadow.tables, samples), weighted=in_backward, lookup=compiled)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_compiled_with_repeated_lookups(device):
    tables, (ids, offsets) = holding(device, torch.zeros(2, 4)), as_batch(device, [[0]])
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    twice = torch.compile(lambda: (tables(ids, offsets) + tables(ids, lengths=offsets.diff())).sum(), fullgraph=True)
    (twice() + twice()).backward()
    assert tables["t"].weight[:, 0].tolist() == [-4, 0]
    with torch.no_grad():
        assert twice() == -32


@pytest.mark.slow
def test_compiled_with_a_tied_weight_and_a_deferred_update(device):
    tables, batch = holding(device, torch.ones(2, 4)), as_batch(device, [[0]])
    optimizer, x = pullback.optim.SGD(tables, lr=1), torch.ones(4, device=device, requires_grad=True)
    torch.compile(lambda: (tables["t"].weight @ x).sum() + tables(*batch).sum(), fullgraph=True)().backward()
    optimizer.step()
    assert x.grad.tolist() == [2] * 4 and tables["t"].weight[:, 0].tolist() == [-1, 0]


def test_compiled_with_a_batch_size_per_feature(device):
    shadow = Shadow(two_tables(device), "row-wise")
    compiled = torch.compile(shadow.tables, fullgraph=True, backend="aot_eager")
    for sizes in ([[2], [3], [4]], [[4], [2], [3]]):
        shadow.train(*draw_batch(shadow.tables, [size for (size,) in sizes]), batch_sizes=sizes, lookup=compiled)


def test_unfrozen_after_compiling(device):
    tables, batch = holding(device, torch.zeros(1, 4)).requires_grad_(False), as_batch(device, [[0]])
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    compiled, gain = torch.compile(tables, fullgraph=True, backend="aot_eager"), torch.ones((), requires_grad=True)
    for is_trained in (False, True):
        tables.requires_grad_(is_trained)
        (gain * compiled(*batch)).sum().backward()
        assert tables["t"].weight[0, 0] == -is_trained


def test_functional_call_does_not_train_the_modules_own_tables(device):
    tables, other = holding(device, torch.zeros(1, 4)), torch.ones(1, 4, device=device, requires_grad=True)
    pullback.optim.SGD(tables, in_backward=True)
    with pytest.raises(RuntimeError, match="functional_call"):
        torch.func.functional_call(tables, {"t.weight": other}, as_batch(device, [[0]])).sum().backward()
    assert not tables["t"].weight.any()


def test_compiled_with_sparse_gradients(device):
    tables = holding(device, torch.ones(2, 4))
    torch.compile(lambda *batch: (2 * tables(*batch)).sum(), backend="aot_eager")(*as_batch(device, [[1]])).backward()
    assert tables["t"].weight.grad.to_dense()[:, 0].tolist() == [0, 2]


def test_checkpointing_updates_once(device):
    shadow = Shadow(two_tables(device), "row-wise")

    def lookup(*batch, batch_sizes):
        return checkpoint(lambda: shadow.tables(*batch).exp().log(), use_reentrant=False)

    shadow.train(*draw_batch(shadow.tables, 3, longest=2), weighted=True, lookup=lookup)


def test_autocast_leaves_the_dtype(device):
    shadow = Shadow(two_tables(device), "row-wise")
    with torch.autocast(device.type, torch.bfloat16):
        shadow.train(*draw_batch(shadow.tables, 3), weighted=True)


def test_schedulers_drive_rate_and_momentum(device):
    shadow = Shadow(two_tables(device), "adam")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(shadow.optimizer, 0.3, total_steps=6, pct_start=0.5)
    for _ in range(2):
        shadow.settings |= {name: shadow.optimizer.param_groups[0][name] for name in ("lr", "betas")}
        shadow.train(*draw_batch(shadow.tables, 2))
        scheduler.step()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_is_honoured(device, unscale_first):
    tables, batch = holding(device, torch.zeros(2, 4)), as_batch(device, [[0], [1]])
    optimizer = pullback.optim.SGD(tables, lr=1, in_backward=False, max_gradient=5)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for factor, row, steps in ((3, -4, 1), (math.inf, -4, 1), (2, -7, 2)):
        for loss in (tables(*batch).sum(), factor * tables(*batch)[0].sum()):
            scaler.scale(loss).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        tables.zero_grad()
        assert tables["t"].weight[:, 0].tolist() == [row, -steps]
        assert optimizer.state_dict()["step"] == steps
    assert scaler.get_scale() == 512


def test_grad_scaler_is_refused_in_backward(device):
    tables, scaler = holding(device, torch.zeros(2, 4)), torch.amp.GradScaler(device.type)
    optimizer = pullback.optim.SGD(tables, in_backward=True)
    scaler.scale(tables(*as_batch(device, [[0]])).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot serve in_backward=True"):
        scaler.step(optimizer)


def test_kept_gradients_are_copies_and_zero_grad_drops_them(device):
    tables, (ids, offsets) = holding(device, torch.zeros(2, 4)), as_batch(device, [[0]])
    optimizer, gradient = pullback.optim.SGD(tables, lr=1, in_backward=False), torch.ones(1, 4, device=device)
    tables(ids, offsets).backward(gradient * math.nan)
    optimizer.zero_grad()
    tables(ids, offsets).backward(gradient)
    ids += 1
    gradient += 1
    for _ in range(2):
        optimizer.step()
    assert tables["t"].weight[:, 0].tolist() == [-1, 0]


def test_autograd_notices_changes_in_place(device):
    tables, (ids, offsets) = holding(device, torch.ones(2, 4)), as_batch(device, [[0]])
    pullback.optim.SGD(tables, in_backward=True)
    out, tied = tables(ids, offsets), tables["t"].weight.square().sum()
    out.sum().backward(retain_graph=True)
    ids += 1
    for stale in (out.sum(), tied):
        with pytest.raises(RuntimeError, match="inplace operation"):
            stale.backward()


def test_lazily_negated_weights_and_gradients(device):
    tables, batch = holding(device, torch.ones(2, 1)), as_batch(device, [[0]])
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    minus_two = torch.tensor([2j], device=device).conj().imag
    assert tables(*batch, minus_two).item() == -2
    tables(*batch).backward(minus_two[None])
    assert tables["t"].weight[0].item() == 3


def test_modes_and_meta_tables_get_the_operators(device):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    tables, batch, seen = holding(device, torch.zeros(2, 4)), as_batch(device, [[0]]), []
    optimizer = pullback.optim.SGD(tables, lr=1)
    for mode in (contextlib.nullcontext(), Watching(), torch.device(device)):
        with mode:
            tables(*batch).sum().backward()
            optimizer.step()
    assert tables["t"].weight[:, 0].tolist() == [-3, 0]
    assert [own for own in seen if "pullback" in own] == ["pullback::embedding_forward", "pullback::embedding_backward"]
    assert tables.to("meta")(*(own.to("meta") for own in batch)).shape == (1, 4)


def test_a_rule_of_the_users(device, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setitem(globals(), "tl", triton.language)  # the interpreter looks for it

    def averaging(w, g, state, settings, step, width):
        visits = state[0] + 1
        return w - settings[0] * settings[1] * step / width * g / visits, (visits,)

    with mock.patch.dict(RULES):
        pullback.optim.register_rule("mine", triton.jit(averaging), averaging, ["lr", "gain"], {"visits": "row"})
        tables = holding(device, torch.zeros(2, 4))
        optimizer = pullback.optim.FusedOptimizer(tables, "mine", lr=1, gain=4, in_backward=True)
    for bag in ([0], [0, 1]):
        tables(*as_batch(device, [bag])).sum().backward()
    assert tables["t"].weight[:, 0].tolist() == [-2, -2]
    assert optimizer.state_dict()["state"]["t"]["visits"].tolist() == [2, 1]


def test_a_rule_that_raises_changes_nothing():
    def fails_on_the_second_table(w, g, state, settings, step, width):
        return w - g[:, 7:8].view(len(w), 1), state

    tables = two_tables("cpu")
    with mock.patch.dict(RULES):
        pullback.optim.register_rule("bad", mock.Mock(), fails_on_the_second_table)
        optimizer = pullback.optim.FusedOptimizer(tables, "bad", lr=1, in_backward=True)
    before = snapshot(tables, optimizer)
    with pytest.raises(RuntimeError):
        tables(*as_batch("cpu", [[0]] * 3)).sum().backward()
    assert same_bits(before, snapshot(tables, optimizer))


def test_a_replaced_optimizer_says_so():
    tables = two_tables("cpu")
    old, _ = attach(tables, "sgd"), attach(tables, "adam")
    with pytest.raises(RuntimeError, match="another optimizer"):
        old.step()

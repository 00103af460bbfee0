"""Between a backward and `step()`: what a table's `grad` does, what is kept, and who is told of a missing step."""

import copy
import gc
import io
import math
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from embedding_oracle import as_batch, attach, draw_batch, holding, same_bits, snapshot
from torch import nn

import pullback
from pullback.nn import EmbeddingTables, Table
from pullback.optim import _reminder
from pullback.runtime.plan import forget_plans


def zeros_with_sgd(device="cpu", **options):
    tables = holding(device, torch.zeros(2, 4))
    return tables, pullback.optim.SGD(tables, lr=1, **options), as_batch(device, [[0]])


def column(tables):
    return tables["t"].weight[:, 0].tolist()


def twins(device):
    """The second has no optimizer, and so gets sparse gradients."""
    specs = {"a": Table(3, 8), "frozen": Table(4, 8, frozen=True), "b": Table(40, 6, "mean", dtype=torch.float16)}
    tables = EmbeddingTables(specs, ["a", "b", "frozen", "a"], device=device)
    return tables, copy.deepcopy(tables).float()


def test_it_reads_as_the_dense_gradient(device):
    tables, twin = twins(device)
    optimizer = attach(tables, "sgd")
    for samples in (9, 2):  # table a's segments cross the interpreter's chunks
        batch, gradient = draw_batch(tables, samples), torch.randn(samples, 30, device=device)
        tables(*batch).backward(gradient), twin(*batch).backward(gradient)
    assert tables["frozen"].weight.grad is None
    for name, tolerance in (("a", 1e-5), ("b", 1e-3)):
        ours, expected = tables[name].weight.grad, twin[name].weight.grad.to_dense()
        torch.testing.assert_close(ours.data.norm(), expected.norm())
        torch.testing.assert_close(ours.float().clone(), expected, rtol=tolerance, atol=1e-5)
    torch.save(tables["a"].weight.grad, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == tables["a"].weight.grad.tolist()
    optimizer.step()
    assert all(own.grad is None for own in tables.parameters())


def test_each_table_is_scaled_and_dropped_alone(device):
    tables = EmbeddingTables({name: Table(1, 4) for name in "abcd"}, device=device)
    a, b, c, d = (nn.init.zeros_(own) for own in tables.parameters())
    optimizer, batch = pullback.optim.SGD(tables, lr=1), as_batch(device, [[0]] * 4)
    tables(*batch).backward(torch.tensor([[1, math.nan, math.inf, 1]], device=device).repeat_interleave(4, 1))
    assert nn.utils.clip_grad_norm_([a], 1.0) == 2
    b.grad = None
    c.grad.zero_()
    d.grad /= 4
    tables(*batch).sum().backward()
    d.grad = d.grad * 2
    optimizer.step()
    assert [own[0, 0].item() for own in (a, b, c, d)] == pytest.approx([-1.5, -1, -1, -2.5])


def test_a_view_writes_through_and_moves_no_other_row(device):
    tables = holding(device, torch.ones(3, 4))
    optimizer = pullback.optim.AdamW(tables, lr=0.5, weight_decay=1)
    tables(*as_batch(device, [[0, 1]])).sum().backward()
    tables["t"].weight.grad[0].zero_()  # as for a padding row
    optimizer.step()
    assert column(tables) == pytest.approx([1, 0, 1], abs=1e-5)


def test_a_gradient_can_be_put_aside():
    tables, optimizer, batch = zeros_with_sgd()
    tables(*batch).sum().backward()
    aside, tables["t"].weight.grad = tables["t"].weight.grad, None
    (5 * tables(*batch)).sum().backward()
    tables["t"].weight.grad = aside
    optimizer.step()
    assert column(tables) == [-1, 0]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiles", [False, True])
def test_only_a_backward_that_reaches_the_parameters_counts(compiles):
    (tables, optimizer, batch), weights = zeros_with_sgd(), torch.ones(1, requires_grad=True)
    lookup = torch.compile(tables, backend="aot_eager", fullgraph=True) if compiles else tables
    torch.autograd.grad(lookup(*batch, weights).sum(), weights)
    torch.autograd.grad(lookup(*batch, weights).sum(), [weights, *tables.parameters()], allow_unused=True)
    lookup(*batch, weights).sum().backward(inputs=[weights])
    assert tables["t"].weight.grad is None
    lookup(*batch, weights).sum().backward(inputs=list(tables.parameters()))
    optimizer.step()
    assert column(tables) == [-1, 0]


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_needs_in_backward():
    def train(in_backward):
        tables, _, batch = zeros_with_sgd(in_backward=in_backward)
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="aot_eager")(tables(*batch).sum())
        return column(tables)

    assert train(True) == [-1, 0]
    with pytest.raises(NotImplementedError, match="needs in_backward=True"):
        train(None)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_whole_step_compiled():
    tables, optimizer, batch = zeros_with_sgd()
    dense = torch.optim.SGD(tables.parameters(), 100)

    def step():
        tables(*batch).sum().backward()
        nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        dense.step(), optimizer.step()
        tables.zero_grad()

    for _ in range(2):
        torch.compile(step, backend="aot_eager")()
    assert column(tables) == pytest.approx([-1, 0])


def test_a_backward_that_fails_leaves_nothing():
    (tables, optimizer, batch), weights = zeros_with_sgd(), torch.ones(1, requires_grad=True)
    weights.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tables(*batch, weights).sum().backward()
    tables(*batch).sum().backward()
    optimizer.step()
    assert column(tables) == [-1, 0]


def test_a_temporary_gradient_is_kept_without_a_copy(device):
    tables, optimizer, batch = zeros_with_sgd(device, in_backward=False)
    out, addresses = tables(*batch), []
    out.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    out.cos().sum().backward()
    (linearised,) = optimizer._updater.kept()._parts
    assert [linearised.gradient.data_ptr()] == addresses
    kept = weakref.ref(linearised.gradient)
    del linearised
    tables.zero_grad()
    assert kept() is None


def test_the_default_launches_what_in_backward_does(kernel_device):
    from pullback.ops.embedding.triton import bwd, bwd_sort

    runs = []
    for in_backward in (True, None):
        (tables, optimizer, batch), work = zeros_with_sgd(kernel_device, in_backward=in_backward), []
        for module in (bwd, bwd_sort):
            mock.patch.object(module, "launch", lambda kernel, *_, work=work, **__: work.append(kernel)).start()
        try:
            for _ in range(2):
                loss = tables(*batch).cos().sum()
                work.clear(), forget_plans()
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                    loss.backward()
                    optimizer.step()
        finally:
            mock.patch.stopall()
        moves = [
            own.name for own in profile.events() if own.name in ("aten::copy_", "aten::cat", "aten::mul", "aten::sort")
        ]
        runs.append((work, sorted(moves)))
    assert runs[0] == runs[1] and len(runs[0][0]) == 3


@pytest.mark.parametrize("holder", ["caller", "numpy", "parameter"])
def test_a_gradient_that_others_hold_is_copied(holder):
    (tables, optimizer, batch), array = zeros_with_sgd(), np.ones((1, 4), np.float32)
    out, shared, bias = tables(*batch), torch.ones(1, 4), torch.zeros(4, requires_grad=True)
    if holder == "numpy":
        out.register_hook(lambda _: torch.from_numpy(array))
    ((out + bias.view(1, 4)) * 1 if holder == "parameter" else out).backward(shared)
    for written in (shared, array, bias.grad if holder == "parameter" else shared):
        written *= 7
    optimizer.step()
    assert column(tables) == [-1, 0]


def test_tables_with_a_gradient_are_freed_at_once():
    tables, optimizer, batch = zeros_with_sgd(in_backward=False)
    tables(*batch).sum().backward()
    weight = weakref.ref(tables["t"].weight)
    gc.disable()
    try:
        del tables, optimizer
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("in_backward", [None, True])
def test_threads_lose_no_update(in_backward):
    tables, optimizer, batch = zeros_with_sgd(in_backward=in_backward)

    def train(_):
        tables(*batch).sum().backward()
        optimizer.step()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(400)))
    assert column(tables) == [-400, 0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_together_in_any_order(duplicate):
    tables, replaced, batch = zeros_with_sgd()
    optimizer = pullback.optim.SGD(tables, lr=2)
    pairs = [duplicate((tables, optimizer, replaced))[:2], duplicate((optimizer, tables))[::-1]]
    tables.optimizer = optimizer
    pairs += [(twin := duplicate(tables), twin.optimizer), ((own := duplicate(optimizer))._tables, own)]
    for twin, own in pairs:
        (twin(*batch).sum() + twin["t"].weight.sum()).backward()
        own.step()
        assert column(twin) == [-4, -2]
    assert column(tables) == [0, 0]


def test_a_torch_optimizer_passes_the_tables_by_within_a_closure_too():
    tables, optimizer, batch = zeros_with_sgd()
    gain = torch.ones((), requires_grad=True)
    dense = torch.optim.Adam([gain, *tables.parameters()], lr=0.5)
    with pytest.raises(ZeroDivisionError):
        dense.step(lambda: 1 / 0)
    assert len(dense.state_dict()["param_groups"][0]["params"]) == 2
    dense.step(lambda: dense.zero_grad() or (gain + tables(*batch).sum() + tables["t"].weight.sum()).backward())
    optimizer.step()
    assert column(tables) == [-2, -1] and gain.item() == pytest.approx(0.5)
    assert list(dense.state_dict()["state"]) == [0] and len(dense.param_groups[0]["params"]) == 2


def test_float16_tables_under_a_scaler_and_clipping(device):
    tables = holding(device, torch.zeros(2, 4), dtype=torch.float16, output_dtype=torch.float32)
    optimizer, scaler = pullback.optim.SGD(tables, lr=1), torch.amp.GradScaler(device.type)
    scaler.scale(4 * tables(*as_batch(device, [[0]])).sum()).backward()
    scaler.unscale_(optimizer)
    assert nn.utils.clip_grad_norm_(tables.parameters(), 2) == 8
    scaler.step(optimizer)
    assert column(tables) == pytest.approx([-1, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [([1.0], [-1, 0]), ([1.0, math.nan], [-1, 0]), ([math.inf], [0, 0])],
    ids=["finite", "NaN after the last offset", "infinite"],
)
def test_a_scaler_skips_only_for_ids_that_count(device, weights, expected):
    (tables, optimizer, (ids, offsets)), scaler = zeros_with_sgd(device), torch.amp.GradScaler(device.type)
    scaler.scale(tables(ids.repeat(len(weights)), offsets, torch.tensor(weights, device=device)).sum()).backward()
    scaler.step(optimizer)
    assert column(tables) == expected


@pytest.mark.parametrize("scale", [torch.Tensor.mul_, torch.Tensor.div_])
def test_scaling_reads_no_value_on_the_host(scale):
    """On a GPU that waits. torch prints the arguments of each overload that it tries in vain."""
    tables, optimizer, batch = zeros_with_sgd()
    tables(*batch).sum().backward()
    gradient, factor = tables["t"].weight.grad, torch.tensor(2.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scale(gradient, factor), scale(gradient, 2)
    assert "aten::item" not in {own.name for own in profile.events()}
    optimizer.step()
    assert column(tables) == [-scale(torch.ones(()), 4).item(), 0]


def test_a_bad_id_is_raised_before_anything_is_trained_or_saved(kernel_device):
    tables = holding(kernel_device, torch.zeros(2, 4))
    optimizer = attach(tables, "adam")
    before = snapshot(tables, optimizer)
    for save in (tables.state_dict, optimizer.state_dict):
        with pytest.raises(IndexError, match="has id 2"):
            tables(*as_batch(kernel_device, [[0, 2]])).sum().backward()
            optimizer.step()
            save()
        with pytest.raises(IndexError, match="has id 3"):
            tables(*as_batch(kernel_device, [[3]]))
            save()
    assert same_bits(before, snapshot(tables, optimizer))


def test_a_graph_sees_a_limit_lifted_and_refuses_one_that_it_lacks():
    tables, optimizer, batch = zeros_with_sgd(max_norm=1.0)
    tables(*batch).sum().backward()
    with mock.patch("pullback.optim._state.is_capturing", return_value=True):
        optimizer.step()
    group = optimizer.param_groups[0]
    group["max_norm"] = None
    assert group.on_device.tolist() == [math.inf, math.inf, 1]
    with pytest.raises(ValueError, match="max_gradient was None when a graph captured"):
        group["max_gradient"] = 1.0


@pytest.mark.parametrize("kind", ["Adam", "PartialRowWiseAdam"])
@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_resumes_with_the_decay_that_it_had(kind, decoupled):
    results, make = [], getattr(pullback.optim, kind)
    for resumes in (False, True):
        tables = holding("cpu", torch.ones(2, 4))
        optimizer = make(tables, 0.1, weight_decay=0.5, decoupled_weight_decay=decoupled)
        if resumes:
            saved, optimizer = optimizer.state_dict(), make(tables, decoupled_weight_decay=not decoupled)
            optimizer.load_state_dict(saved)
        tables(*as_batch("cpu", [[0]])).sum().backward()
        optimizer.step()
        results.append(column(tables)[0])
    assert results == pytest.approx([0.85 if decoupled else 0.9] * 2)


def test_writes_through_data_and_numpy():
    tables, optimizer, batch = zeros_with_sgd()
    weight = tables["t"].weight
    tables(*batch).sum().backward()
    weight.grad.data = weight.grad.data.clamp(-0.5, 0.5)
    optimizer.step()
    tables(*batch).sum().backward()
    weight.grad.numpy()[0] = 4
    optimizer.step()
    assert column(tables) == [-4.5, 0]


def test_a_cast_between_the_backward_and_the_step():
    tables, optimizer, batch = zeros_with_sgd()
    tables(*batch).sum().backward()
    tables.to("cpu").double()
    tables(*batch).sum().backward()
    optimizer.step()
    assert column(tables) == [-2, 0]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiles", [False, True])
def test_hooks_get_the_gradient(compiles):
    tables, batch = holding("cpu", torch.ones(2, 4)), as_batch("cpu", [[0]])
    optimizer, weight = pullback.optim.RowWiseAdagrad(tables, lr=1, weight_decay=1), tables["t"].weight
    lookup = torch.compile(tables, backend="aot_eager", fullgraph=True) if compiles else tables
    weight.register_hook(lambda gradient: gradient * 3)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    lookup(*batch).sum().backward()
    assert column(tables) == pytest.approx([0, 1]) and optimizer.state[weight]["sum"].tolist() == [16, 0]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_hook_that_comes_after_compiling_is_refused():
    tables, optimizer, batch = zeros_with_sgd()
    lookup = torch.compile(tables, backend="aot_eager", fullgraph=True)
    lookup(*batch).sum().backward()
    optimizer.step()
    tables["t"].weight.register_hook(lambda gradient: None)
    with pytest.raises(RuntimeError, match="before its lookup is compiled"):
        lookup(*batch).sum().backward()


def test_in_backward_calls_no_hook():
    tables, _, batch = zeros_with_sgd(in_backward=True)
    tables["t"].weight.register_hook(lambda gradient: gradient * 3)
    tables(*batch).sum().backward()
    assert column(tables) == [-1, 0]


def test_a_part_of_a_tied_gradient_is_not_given_for_the_whole():
    tables, _, batch = zeros_with_sgd()
    with pytest.raises(NotImplementedError, match="lookups' part would be missing"):
        torch.autograd.grad(tables(*batch).sum() + tables["t"].weight.sum(), tables["t"].weight)


@pytest.mark.parametrize("is_tied", [False, True])
def test_another_optimizers_zero_grad_drops_a_skipped_step(is_tied):
    tables, optimizer, batch = zeros_with_sgd()
    dense = torch.optim.SGD(tables.parameters())
    with pytest.warns(RuntimeWarning, match="SGD holds embedding tables and passes them by"):
        for step in range(30):
            dense.zero_grad()
            (tables(*batch).sum() + (tables["t"].weight.sum() if is_tied else 0)).backward()
            dense.step()
            if step in (0, 29):
                optimizer.step()
    assert column(tables) == ([-4, -2] if is_tied else [-2, 0])


def test_deleting_the_optimizer_hands_the_tables_over():
    tables, optimizer, batch = zeros_with_sgd()
    for _ in range(2):
        tables(*batch).sum().backward()
        optimizer.step()
        optimizer = torch.optim.SGD(tables.parameters(), lr=10)
    assert column(tables) == [-11, 0]


def test_adam_counts_no_step_for_a_frozen_table(device):
    def build():
        tables = EmbeddingTables({"a": Table(1, 4), "b": Table(1, 4, frozen=True)}, device=device)
        return tables, pullback.optim.Adam(tables, lr=0.1)

    (tables, optimizer), batch = build(), as_batch(device, [[0], [0]])
    twin = tables["b"].weight.detach().clone().requires_grad_()
    theirs = torch.optim.Adam([twin], lr=0.1)
    for step, is_trained in enumerate([False, False, True, False, False, True]):
        if step == 4:
            saved, (tables, optimizer) = (tables.state_dict(), optimizer.state_dict()), build()
            tables.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        tables["b"].requires_grad_(is_trained)
        tables(*batch).square().sum().backward()
        optimizer.step()
        if is_trained:
            twin.square().sum().backward()
            theirs.step(), theirs.zero_grad()
    torch.testing.assert_close(tables["b"].weight, twin)
    assert optimizer.state_dict()["param_groups"][0]["missed_steps"] == (0, 4)


class TestALoopThatNeverSteps:
    ADVICE = r"no step\(\) has applied one.*in_backward=True"

    @pytest.mark.parametrize("habit", ["steps another", "zeroes"])
    def test_is_warned_and_then_stopped(self, habit):
        tables, _, batch = zeros_with_sgd()
        dense, rounds = torch.optim.SGD([torch.ones(1)]), 0
        with pytest.warns(RuntimeWarning, match=self.ADVICE), pytest.raises(RuntimeError, match=self.ADVICE):
            for rounds in range(100):  # noqa: B007
                tables(*batch).sum().backward()
                (dense.step if habit == "steps another" else tables.zero_grad)()
        assert rounds == 10

    def test_is_stopped_before_memory_runs_out(self, monkeypatch):
        tables, optimizer, batch = zeros_with_sgd()
        monkeypatch.setattr(_reminder, "_memory", lambda device: 16000)
        with pytest.warns(RuntimeWarning, match=self.ADVICE), pytest.raises(RuntimeError, match=self.ADVICE):
            for _ in range(100):
                tables(*batch).sum().backward()
        assert 2000 < optimizer._updater.kept().nbytes < 2100

    def test_is_told_when_it_saves(self):
        tables, _, batch = zeros_with_sgd()
        tables(*batch).sum().backward()
        with pytest.warns(RuntimeWarning, match=self.ADVICE):
            tables.state_dict()

    @pytest.mark.sweep
    def test_is_told_when_it_ends(self):
        program = (
            "import torch, pullback; t = pullback.nn.EmbeddingTables({'t': pullback.nn.Table(2, 4)}); "
            "pullback.optim.SGD(t); t(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()"
        )
        ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
        assert "no step() has applied one" in ended.stderr

    @pytest.mark.parametrize(("in_backward", "counts"), [(None, (32, 100)), (False, (100, 100))])
    def test_is_not_one_that_accumulates(self, in_backward, counts):
        tables, optimizer, batch = zeros_with_sgd(in_backward=in_backward)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for count in counts:
                for _ in range(count):
                    (tables(*batch) + tables(*batch)).sum().backward()
                optimizer.step()
        assert column(tables) == [-2 * sum(counts), 0]

    @pytest.mark.parametrize("in_backward", [None, False])
    def test_includes_one_that_steps_after_zeroing(self, in_backward):
        tables, optimizer, batch = zeros_with_sgd(in_backward=in_backward)
        with pytest.warns(RuntimeWarning, match=self.ADVICE), pytest.raises(RuntimeError, match=self.ADVICE):
            for _ in range(12):
                tables(*batch).sum().backward()
                tables.zero_grad()
                optimizer.step()

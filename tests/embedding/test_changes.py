"""Nothing that one step remembers may serve a later step that it does not fit."""

import functools
import random
import weakref
from unittest import mock

import pytest
import torch
from embedding_oracle import as_batch, assert_near, attach, holding
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import pullback
from pullback.nn import EmbeddingTables, Table
from pullback.runtime import plan

SPECS = {"a": Table(5, 8), "b": Table(7, 8), "c": Table(3, 4)}
BEFORE_LOOKUP, BEFORE_BACKWARD, BEFORE_STEP = range(3)


def shifted(tensor, by):
    """A copy that starts `by` elements into its memory. Beside wider tables, a 16-bit one would falsify a hint."""
    by *= tensor.itemsize > 2
    return tensor.new_empty(tensor.numel() + by)[by:].view(tensor.shape).copy_(tensor.detach())


class Run:
    """A model, and the changes that a user can make to it. Each takes a table's name and a number from 0 to 3."""

    def __init__(self, device, dtype, in_backward):
        self.tables = EmbeddingTables(SPECS, dtype=dtype, device=device)
        self.optimizer = attach(self.tables, "adam", in_backward=in_backward, stochastic_rounding=False)
        self.call = {"samples": 2, "longest": 2, "ids": torch.int64, "shift": 0, "weights": None, "lengths": False}
        self.hooks, self.left, self.held = {}, [], []

    def cold_twin(self, in_backward):
        """In float64, and so on the PyTorch path."""
        twin = Run("cpu", torch.float64, in_backward)
        for name in SPECS:
            if name in self.hooks:
                twin.hook(name, 0)
            twin.tables[name].requires_grad_(self.tables[name].weight.requires_grad)
        twin.optimizer = attach(twin.tables, "adam", in_backward=in_backward)
        twin.tables.load_state_dict(self.tables.state_dict())
        twin.optimizer.load_state_dict(self.optimizer.state_dict())
        twin.call = dict(self.call)
        return twin

    def leave(self, tensor):
        self.left.append((tensor.detach(), tensor.detach().clone()))
        return tensor

    def data(self, name, number):
        weight = self.tables[name].weight
        weight.data = shifted(self.leave(weight), number)

    def parameter(self, name, number):
        old = self.leave(self.tables[name].weight)
        self.tables[name].weight = nn.Parameter(shifted(old, number), old.requires_grad)
        self.hooks.pop(name, None)

    def dtype(self, name, number):
        weight = self.tables[name].weight
        dtype = {torch.float32: torch.float16, torch.float16: torch.float32}.get(weight.dtype, weight.dtype)
        weight.data = self.leave(weight).detach().round().to(dtype)

    def requires_grad(self, name, number):
        self.tables[name].requires_grad_(not self.tables[name].weight.requires_grad)

    def state(self, name, number):
        states = list(self.optimizer.state.values())[list(SPECS).index(name)]
        for key, state in states.items():
            if number % 2:
                states[key] = shifted(self.leave(state) / 2, number)
            else:
                state.data = shifted(self.leave(state) / 2, number)

    def hook(self, name, number):
        if name in self.hooks:
            self.hooks.pop(name).remove()
        elif self.tables[name].weight.requires_grad:
            self.hooks[name] = self.tables[name].weight.register_hook(lambda gradient: gradient * 2)

    def hold(self, name, number):
        if (gradient := self.tables[name].weight.grad) is not None:
            self.held.append(gradient.detach() if number == 0 else gradient)

    def drop(self, name, number):
        self.tables[name].weight.grad = None

    def lr(self, name, number):
        self.optimizer.param_groups[0]["lr"] = 0.05 * (number + 1)

    def max_norm(self, name, number):
        self.optimizer.param_groups[0]["max_norm"] = number or None

    def ids_dtype(self, name, number):
        self.call["ids"] = (torch.int32, torch.int64)[number % 2]

    def alignment(self, name, number):
        self.call["shift"] = number

    def samples(self, name, number):
        self.call["samples"] = number

    def longest(self, name, number):
        self.call["longest"] = 2 * number

    def weights(self, name, number):
        self.call["weights"] = (None, False, True, True)[number]

    def lengths(self, name, number):
        self.call["lengths"] = not self.call["lengths"]

    def step(self, seed, moment, change):
        """Gradients and weights are small integers, so that their sums are exact in any dtype."""
        draw, call, device = random.Random(seed), self.call, self.tables["a"].weight.device
        change() if moment == BEFORE_LOOKUP else None
        counts = [
            (spec.rows, draw.randint(0, call["longest"])) for spec in SPECS.values() for _ in range(call["samples"])
        ]
        batch = as_batch(device, [draw.choices(range(rows), k=count) for rows, count in counts], call["ids"])
        ids, offsets = (shifted(own, call["shift"]) for own in batch)
        weights = None
        if call["weights"] is not None:
            weights = shifted(torch.tensor([draw.randint(1, 2) for _ in ids], device=device).float(), call["shift"])
            weights.requires_grad_(call["weights"])
        bags = {"lengths": offsets.diff()} if call["lengths"] else {"offsets": offsets}
        out = self.tables(ids, weights=weights, **bags)
        change() if moment == BEFORE_BACKWARD else None
        if out.requires_grad:
            gradient = torch.tensor([draw.randint(-2, 2) for _ in range(out.numel())]).view(out.shape).to(out)
            out.backward(shifted(gradient, call["shift"]))
        change() if moment == BEFORE_STEP else None
        self.optimizer.step()
        saved = self.optimizer.state_dict()
        states = [state for own in saved["state"].values() for state in own.values()]
        dweights = [weights.grad] if call["weights"] else []
        return [out, *dweights, *self.tables.parameters(), *states]


AT_ANY_TIME = [Run.data, Run.requires_grad, Run.state, Run.lr, Run.max_norm]
OF_THE_CALL = [Run.ids_dtype, Run.alignment, Run.samples, Run.longest, Run.weights, Run.lengths]
CHANGES = [
    *((BEFORE_LOOKUP, own) for own in (*AT_ANY_TIME, *OF_THE_CALL, Run.parameter, Run.dtype, Run.hook)),
    *((BEFORE_BACKWARD, own) for own in AT_ANY_TIME),
    *((BEFORE_STEP, own) for own in (*AT_ANY_TIME, Run.parameter, Run.dtype, Run.hold, Run.hold, Run.drop)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("in_backward", "has_symbols"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))])
def test_a_step_after_any_one_change_equals_a_first_step(device, in_backward, has_symbols, seed, monkeypatch):
    if has_symbols:  # for every number, and from the first plan on
        monkeypatch.setattr(plan, "_varying_places", lambda similar, values: set(range(len(values))))
    draw, run, expected_gradients = random.Random(seed), Run(device, torch.float32, in_backward), []
    for moment, change in draw.sample(CHANGES, len(CHANGES)):
        twin, arguments, batch = (
            run.cold_twin(in_backward),
            (draw.choice(list(SPECS)), draw.randrange(4)),
            draw.random(),
        )
        ours, exact = (own.step(batch, moment, functools.partial(change, own, *arguments)) for own in (run, twin))
        for place, pair in enumerate(zip(ours, exact, strict=True)):
            assert_near(f"result {place} after {change.__name__} at {moment}", pair[0], pair[1].detach().double())
        expected_gradients += [own.tolist() for own in twin.held]
    assert [own.tolist() for own in run.held] == expected_gradients
    assert all(torch.equal(*pair) for pair in run.left)


def stepper(**options):
    tables, batch = holding("cpu", torch.zeros(2, 4)), as_batch("cpu", [[0]])
    optimizer = pullback.optim.SGD(tables, lr=1, **options)
    return tables["t"].weight, optimizer, lambda factor=1: (factor * tables(*batch)).sum().backward()


def in_another_grad(gradient):
    holder = torch.zeros(2, 4)
    holder.grad = gradient
    return lambda: holder.grad


@pytest.mark.parametrize("hold", [lambda own: lambda: own, lambda own: own.detach().detach, in_another_grad])
def test_a_gradient_that_is_held_keeps_the_values_of_its_own_step(hold):
    (weight, optimizer, backward), held = stepper(), []
    for factor in range(1, 6):
        backward(factor)
        if factor % 2:
            held.append(hold(weight.grad))
        optimizer.step()
    assert [own()[0, 0].item() for own in held] == [1, 3, 5]


def test_no_trace_of_one_steps_gradient_reaches_the_next():
    weight, optimizer, backward = stepper()
    backward()
    weight.grad.was_seen = True
    optimizer.step()
    backward()
    assert not hasattr(weight.grad, "was_seen")
    reference = weakref.ref(weight.grad)
    optimizer.step()
    assert reference() is None


def test_a_step_frees_what_was_kept():
    weight, optimizer, backward = stepper()
    for _ in range(2):
        backward()
        kept = weakref.ref(weight.grad.kept)
        optimizer.step()
        assert kept() is None


def test_a_later_table_is_cast_before_the_backward():
    tables, batch = EmbeddingTables({name: Table(1, 4) for name in "ab"}), as_batch("cpu", [[0], [0]])
    optimizer, weight = pullback.optim.SGD(tables, lr=1), nn.init.zeros_(tables["b"].weight)
    for dtype in (torch.float32, torch.bfloat16):
        out = tables(*batch)
        weight.data = weight.data.to(dtype)
        out.sum().backward()
        assert weight.grad.dtype == dtype
        optimizer.step()
    assert weight.tolist() == [[-2] * 4]


def test_a_table_that_is_replaced_is_freed():
    tables = holding("cpu", torch.zeros(2, 4))
    tables(*as_batch("cpu", [[0]]))
    old, tables["t"].weight = weakref.ref(tables["t"].weight), nn.Parameter(torch.ones(2, 4))
    assert old() is None


def test_step_hooks_and_the_profiler_see_a_step():
    _, optimizer, _ = stepper()
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(hook := mock.Mock(return_value=None)):
            optimizer.step()
        optimizer.step()
        assert hook.call_count == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]

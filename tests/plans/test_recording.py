"""What a plan may hold, when a call goes without one, and how many are kept."""

import gc
import itertools
import math
import operator
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pullback
from pullback.runtime import ops, plan
from pullback.runtime.recorder import Recorder
from pullback.runtime.symbols import calculated

pytestmark = pytest.mark.real_plans
GIVE_UP = Recorder.give_up


@pytest.fixture
def counted(monkeypatch):
    """Plans a function of CPU tensors. `runs` counts the calls that no plan served."""
    monkeypatch.setattr(plan, "launches_on", lambda device: True)
    monkeypatch.setattr(Recorder, "give_up", GIVE_UP)

    def decorate(function):
        def run(*args, **kwargs):
            call.runs += 1
            return function(*args, **kwargs)

        call = plan.planned(run)
        call.runs = 0
        return call

    return decorate


def test_equal_numbers_of_other_types_get_plans_of_their_own(counted):
    given, kind = (1, 1.0, True, [1], (1,)), counted(lambda x, value: type(value).__name__)
    assert [kind(torch.ones(1), own) for own in given * 2] == ["int", "float", "bool", "list", "tuple"] * 2
    assert kind.runs == 5


def test_a_plan_for_one_tensor_twice_does_not_serve_two(counted):
    subtract, x, y = counted(operator.sub), torch.ones(2), torch.zeros(2)
    assert [subtract(*pair)[0].item() for pair in ((x, x), (x, y), (y, x), (y, y))] == [0, 1, -1, 0]
    assert subtract.runs == 2


def _views():
    """Each differs from the first in one fact."""
    base = torch.randn(64, dtype=torch.complex64)
    first = base[:16].view(4, 4)
    return [
        *(first, first.T, base[1:17].view(4, 4), base[:12].view(3, 4), base[:4].expand(4, 4)),
        *(first.conj(), first.to(torch.complex128), first.clone().requires_grad_(), first.to_sparse(), None),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_known_call_stands_for_no_other(counted, seed):
    def facts(numbers, tensors):
        facts.runs += 1
        x, y = tensors
        if x is None or x.layout != torch.strided:
            return x is None, numbers
        return tuple(x.shape), x.stride(), x.dtype, x.requires_grad, plan.is_aligned(x), x - y[0, 0], numbers

    facts.runs, draw, views, other = 0, random.Random(seed), _views(), _views()[0]
    for _ in range(60):
        arguments = (draw.choice([2, 3]),), (draw.choice(views), other)
        assert repr(plan.run_again(facts, *arguments)) == repr(facts(*arguments))
    plan.run_again(facts, (2,), (views[0], other))
    before = facts.runs
    plan.run_again(facts, (2,), (views[0].clone(), other))
    assert facts.runs == before


OUTSIDE = torch.zeros(2)


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x + OUTSIDE, lambda x: x * bool(x[0] > 1)]
)
def test_what_no_key_covers_gets_no_plan(counted, function):
    call = counted(function)
    for value in (1.0, 2.0, 3.0):
        x = torch.full((2,), value)
        OUTSIDE.add_(1)
        assert torch.equal(call(x), function(x))
    assert call.runs == 3


def test_opaque_steps_run_on_every_call(counted):
    seen = []
    call = counted(lambda x: plan.opaque(seen.append, x.shape[0] + 1))
    for size in range(2, 12):
        call(torch.ones(size))
    assert seen == list(range(3, 13))
    assert call.runs == plan.SHAPES_BEFORE_SYMBOLS + 1


def random_formula(draw, depth=4):
    if depth == 0:
        leaf = draw.choice([0, 0, 1, 1, None])
        constant = draw.randint(-3, 20)
        return lambda *numbers: constant if leaf is None else numbers[leaf]
    a, b, c = (random_formula(draw, depth - 1) for _ in range(3))
    compare = draw.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
    join = draw.choice([operator.add, operator.sub, operator.mul, operator.and_, min, max])
    return draw.choice(
        [
            lambda *own: join(a(*own), b(*own)),
            lambda *own: a(*own) if compare(b(*own), c(*own)) else -a(*own),
            lambda *own: a(*own) + compare(own[0], depth * 5),
            lambda *own: a(*own) // (b(*own) or 3) + a(*own) % 4,
            lambda *own: round(a(*own) / 3) + b(*own).bit_length(),
            lambda *own: calculated(math.gcd, a(*own), 8) + (5, 7)[b(*own) % 2],
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_guards_keep_any_arithmetic_right(counted, seed):
    draw = random.Random(seed)
    call = counted(formula := random_formula(draw))
    pairs = draw.sample(list(itertools.product(range(-2, 30), repeat=2)), 400)
    assert [call(*pair) for pair in pairs] == [formula(*pair) for pair in pairs]
    assert call.runs < len(pairs)


VIEWS = {
    "transpose": lambda x: x.transpose(0, -1),
    "mT": lambda x: x.mT,
    "index": lambda x: x[None, :, :1, ..., 0],
    "offset": lambda x: x[1:],
    "unsqueeze": lambda x: x.unsqueeze(-2),
    "select": lambda x: x.select(-2, 0),
    "contiguous": torch.Tensor.contiguous,
    "clone": torch.Tensor.clone,
    "cast": lambda x: x.to(torch.float16),
    "reshape": lambda x: x.reshape(-1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_symbols_follow_views_and_copies(counted, name):
    def form(x):
        y = VIEWS[name](x)
        return [(size, stride * (size > 1)) for size, stride in zip(y.shape, y.stride(), strict=True)]

    call, draw = counted(form), random.Random(0)
    for _ in range(300):
        x = torch.empty([draw.choice([1, 2, 4, 5, 7]) for _ in range(3)]).permute(draw.sample(range(3), 3))
        x = draw.choice([x, x[:, ::2], x[:1].expand(3, -1, -1)])
        assert call(x) == form(x), (x.shape, x.stride())


def test_plans_are_bounded(counted, monkeypatch):
    monkeypatch.setattr(plan, "KEYS_KEPT", 50)
    monkeypatch.setattr(plan, "PLANS_FOR_A_KEY", 8)
    call = counted(lambda first, second: [*range(first)][-1] + second)
    assert [call(n, n) for n in range(1, 300)] == list(range(1, 599, 2))
    assert len(plan._plans) <= 50
    assert max(map(len, plan._plans.values())) <= 8


def test_threads_share_plans(counted, monkeypatch):
    monkeypatch.setattr(plan, "KEYS_KEPT", 6)
    call = counted(lambda x: x * (x.shape[0] if x.shape[0] % 3 else -1))
    with ThreadPoolExecutor(8) as threads:
        sums = list(threads.map(lambda n: call(torch.ones(n)).sum().item(), [*range(1, 40)] * 20))
    assert sums == [n * n if n % 3 else -n for n in range(1, 40)] * 20


def attention_inputs(device):
    return [torch.randn(1, 1, 20, 16, device=device, requires_grad=True) for _ in range(3)]


def step(inputs, function=pullback.attention):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), inputs)


def test_plans_keep_no_tensor_and_no_layout(kernel_device):
    inputs, layout = attention_inputs(kernel_device), pullback.BlockLayout([[1, 0], [1, 1]], 16)
    gc.disable()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or autograd's thread may still hold the gradients
            results = step(inputs, lambda *own: pullback.attention(*own, layout=layout))  # noqa: F821
        references = [weakref.ref(own) for own in (*inputs, *results, layout, layout._handle)]
        del inputs, layout, results
        gc.collect() if kernel_device.type == "cpu" else None  # the interpreter leaves cycles
        assert plan._plans
        assert [own() for own in references] == [None] * len(references)
    finally:
        gc.enable()


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class Calling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Watching, Calling])
def test_modes_see_the_operator_after_a_warm_call(kernel_device, kind):
    inputs, mode = attention_inputs(kernel_device), kind()
    expected, mode.seen = step(inputs), []
    for _ in range(2):
        with mode:
            results = step(inputs)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert mode.seen.count("pullback.attention_forward.default") == 2
    assert not any(own.is_hopeless for own in plan._plans.values())


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("way", ["default device", "subclass", "checkpoint", "offload"])
def test_later_calls_record_nothing(kernel_device, way, monkeypatch):
    def function(*inputs):
        if way == "checkpoint":
            return checkpoint(pullback.attention, *inputs, use_reentrant=False)
        if way == "subclass":
            return pullback.attention(*(own.as_subclass(Marked) for own in inputs)).as_subclass(torch.Tensor)
        with torch.device("meta") if way == "default device" else torch.autograd.graph.save_on_cpu():
            return pullback.attention(*inputs)

    inputs = attention_inputs(kernel_device)
    first = step(inputs, function)
    monkeypatch.setattr("pullback.ops.attention.triton.backend.set_up", None)
    torch.testing.assert_close(step(inputs, function), first, rtol=0, atol=0)


def test_saved_tensors_may_come_back_with_other_strides(kernel_device):
    inputs = attention_inputs(kernel_device)
    expected = step(inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        torch.testing.assert_close(step(inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_warm_call_notices_a_saved_tensor_that_changed(kernel_device):
    inputs, mask = attention_inputs(kernel_device), torch.ones(1, 20, dtype=torch.bool, device=kernel_device)
    for _ in range(2):
        out = pullback.attention(*inputs, mask=mask)
        mask.fill_(True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_compiled_autograd_takes_a_plans_node(kernel_device, fresh_compiler):
    inputs = attention_inputs(kernel_device)
    expected, loss = step(inputs)[1:], pullback.attention(*inputs).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([own.grad for own in inputs], list(expected))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_plans_launch_on_their_tensors_device():
    inputs = attention_inputs("cuda:1")
    with torch.cuda.device(1):
        expected = step(inputs)
    torch.testing.assert_close(step(inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["unfold", "fold", "gather", "scatter_add"])
def test_a_lazily_conjugated_tensor_is_read_as_such(kernel_device, name):
    view = pullback.coords.View((1, 4, 4))
    function = {
        "unfold": lambda z: pullback.functional.unfold(z[None], 2),
        "fold": lambda z: pullback.functional.fold(z, 3, 2),
        "gather": lambda z: pullback.coords.gather(z, view),
        "scatter_add": lambda z: pullback.coords.scatter_add(z, view),
    }[name]
    z = torch.randn(1, 4, 4, dtype=torch.complex64, device=kernel_device)
    expected = function(z).conj().resolve_conj()
    for _ in range(2):
        assert torch.equal(function(z.conj()), expected)


ROW_OF_BLOCKS = pullback.BlockLayout([[1, 0, 1]], 16)
CHANGING = {
    "dropout": lambda n: {"dropout": 0.1 + n / 100},
    "NumPy's scale": lambda n: {"scale": np.float64(0.1 + n / 100), "causal": np.True_},
    "length under a layout": lambda n: {"layout": ROW_OF_BLOCKS, "window": (40, 0)},
}


@pytest.mark.parametrize("case", CHANGING)
def test_a_changing_number_goes_warm(kernel_device, case):
    def attend(n):
        torch.manual_seed(n)
        k = torch.randn(1, 1, 33 + n * ("layout" in case), 16, device=kernel_device)
        return pullback.attention(torch.randn(1, 1, 1, 16, device=kernel_device), k, k, **CHANGING[case](n))

    list(map(attend, range(1, 6)))
    with mock.patch.object(plan, "_record", None), mock.patch.object(ops, "run_planned", None):
        warm = [attend(n) for n in (6, 7)]
    plan.forget_plans()
    torch.testing.assert_close(warm, [attend(n) for n in (6, 7)], rtol=0, atol=0)

"""`pullback.explain` tells the truth, and leaves no trace. Each family's own tests cover its routes."""

import logging

import pytest
import torch

import pullback
from pullback.compat import cuequivariance, deepspeed, flash_attn
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.runtime import launch

pytest.importorskip("triton")


def inputs(device, dtype=torch.float32):
    return [torch.randn(2, 2, 32, 16, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]


@pytest.fixture
def launched(monkeypatch):
    names, run = [], launch._run
    monkeypatch.setattr(launch, "_run", lambda kernel, *rest: (names.append(kernel.__name__), run(kernel, *rest))[1])
    return names


def packed(q, k, v):
    cu_seqlens = torch.tensor([0, 20, 64], dtype=torch.int32, device=q.device)
    return *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), cu_seqlens, cu_seqlens, 44, 44


CALLS = {
    "attention": lambda q, k, v: (pullback.attention, (q, k, v), {"mask": q[0, 0] @ k[0, 0].T > 0, "dropout": 0.1}),
    "varlen": lambda *qkv: (pullback.attention_varlen, packed(*qkv), {"causal": True}),
    "sdpa": lambda *qkv: (pullback.functional.scaled_dot_product_attention, qkv, {"is_causal": True}),
    "flash": lambda *qkv: (flash_attn.flash_attn_varlen_func, packed(*qkv), {}),
    "triangle": lambda q, k, v: (cuequivariance.triangle_attention, (q, k, v, q[:1] @ k[:1].mT), {}),
    "deepspeed": lambda *qkv: (
        deepspeed.SparseSelfAttention(deepspeed.DenseSparsityConfig(2), max_seq_length=64).to(qkv[0].device),
        qkv,
        {},
    ),
}


@pytest.mark.real_plans
@pytest.mark.parametrize("name", CALLS)
def test_it_launches_nothing_and_names_what_the_call_launches(kernel_device, launched, name):
    function, args, kwargs = CALLS[name](*inputs(kernel_device))
    generator = torch.get_device_module(kernel_device) if kernel_device.type == "cuda" else torch
    state = generator.get_rng_state()
    routes = pullback.explain(function, *args, **kwargs)
    assert not launched and torch.equal(generator.get_rng_state(), state)
    assert [own.operation for own in routes[-2:]] == ["attention forward", "attention backward"]
    out = function(*args, **kwargs)
    out.sum().backward()
    assert type(out) is torch.Tensor and out.isfinite().all()
    assert {kernel for route in routes for kernel in route.kernels} <= set(launched)


def test_the_report():
    assert repr(pullback.explain(pullback.attention, *(x.detach() for x in inputs("cpu")))).splitlines() == [
        "attention forward: pytorch",
        "  not sm90: the tensors are on the CPU",
        "  not triton: the tensors are on the CPU",
    ]


def test_a_backward_is_reported_only_where_there_would_be_one():
    q, k, v = (x.detach() for x in inputs("cpu"))
    bias = torch.zeros(32, 32, requires_grad=True)
    assert len(pullback.explain(pullback.attention, q, k, v, bias=bias)) == 2
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert len(pullback.explain(pullback.attention, q, k, v, bias=bias)) == 1


def test_bad_arguments_raise_as_in_the_call():
    with pytest.raises(ValueError, match="bias must broadcast"):
        pullback.explain(pullback.attention, *inputs("cpu"), bias=torch.zeros(5))


@pytest.mark.parametrize("function", [torch.nn.Linear(16, 16), lambda q: q, torch.relu, None])
def test_other_code_is_refused(function):
    with pytest.raises(TypeError, match="function must be one of pullback's"):
        pullback.explain(function, torch.zeros(16))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
def test_meta_tensors_need_a_gpu_to_stand_for():
    with pytest.raises(RuntimeError, match="but there is no GPU"):
        pullback.explain(pullback.attention, *inputs("meta"))


def test_what_would_change_something_is_refused():
    tables = pullback.nn.EmbeddingTables({"a": pullback.nn.Table(5, 4)})
    optimizer = pullback.optim.SGD(tables, lr=0.1)
    for function in (optimizer.step, tables.load_state_dict, pullback.nn.swap_convolutions, pullback.BlockLayout):
        with pytest.raises(TypeError, match="function must be one of pullback's"):
            pullback.explain(function)


def test_cu_seqlens_on_the_host_are_checked():
    q, cu_seqlens = torch.zeros(7, 1, 8), torch.tensor([0, 7, 3])
    with pytest.raises(ValueError, match="must not decrease"):
        pullback.explain(pullback.attention_varlen, q, q, q, cu_seqlens, cu_seqlens, 7, 7)


def test_a_compiled_layer_is_explained_by_the_role_of_each_pass():
    layer = torch.compile(pullback.nn.ConvTranspose2d(2, 2, 3))
    routes = pullback.explain(layer, torch.zeros(1, 2, 4, 4, requires_grad=True))
    roles = {"conv dgrad": "forward", "conv wgrad": "weight gradient", "conv fprop": "input gradient"}
    assert {own.operation: own.role for own in routes} == roles


@pytest.mark.real_plans
def test_the_log_and_an_override_reach_calls_that_have_a_plan(kernel_device, caplog):
    q = torch.randn(1, 3, 19, 16, device=kernel_device)
    pullback.attention(q, q, q)
    with caplog.at_level(logging.DEBUG, "pullback.dispatch"):
        pullback.attention(q, q, q)
        with DISPATCHER.override("pytorch"):
            pullback.attention(q, q, q), pullback.attention(q, q, q)
    first, second = (own.splitlines() for own in caplog.messages)
    assert (first[0], second[0]) == ("attention forward: triton (pullback_attn_fwd)", "attention forward: pytorch")
    assert first[-1] == f"  for torch.float32 [1, 3, 19, 16] on {q.device}"


@pytest.mark.real_plans
def test_logging_choices_keeps_plans_with_symbols(kernel_device, caplog):
    with caplog.at_level(logging.DEBUG, "pullback.dispatch"), torch.no_grad():
        for keys in range(33, 41):
            k = torch.randn(1, 1, keys, 16, device=kernel_device)
            expected = torch.nn.functional.scaled_dot_product_attention(k[:, :, :1], k, k)
            torch.testing.assert_close(pullback.attention(k[:, :, :1], k, k), expected, rtol=1e-4, atol=1e-4)
    assert 0 < len(caplog.messages) < 8

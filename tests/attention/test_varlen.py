"""`attention_varlen`."""

import math

import pytest
import torch
from oracle import check_varlen
from tiers import sweep

import pullback
from pullback.ops.attention import varlen


def packed_qkv(device, queries, keys, heads=2, kv_heads=1, size=16):
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, size)
    return [torch.randn(shape, device=device).half() for shape in shapes]


def stretched(device, *lengths):
    """To cross a GPU's larger tiles."""
    return [[length * (5 if device.type == "cuda" else 1) for length in own] for own in lengths]


@pytest.mark.parametrize("causal", [False, True, "top-left"])
def test_empty_sequences_and_tokens_left_over(device, causal):
    queries, keys = stretched(device, [35, 0, 7, 20], [18, 9, 0, 40])
    results = check_varlen(
        *packed_qkv(device, sum(queries) + 3, sum(keys) + 2), queries, keys, causal=causal, with_lse=True
    )
    assert not any(results[name][:, -2:].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("in_order", [False, True], ids=["default", "deterministic"])
def test_every_option_at_once(device, request, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    queries, keys = stretched(device, [40, 9], [21, 35])
    rows, columns = max(queries), max(keys)
    bias = [torch.randn(shape, device=device) for shape in ((1, 2, rows, columns), (2, 1, 1, columns), (2, 2, rows, 1))]
    mask = [torch.rand(shape, device=device) < 0.8 for shape in ((2, 1, rows, columns), (2, 1, 1, columns))]
    options = {"window": (25, 12), "softcap": 2.0, "sinks": torch.randn(2, device=device), "dropout": 0.2}
    qkv = packed_qkv(device, sum(queries), sum(keys))
    check_varlen(*qkv, queries, keys, bias=tuple(bias), mask=tuple(mask), with_lse=True, **options)


def test_bias_may_hold_garbage_past_a_sequence(device):
    bias = torch.randn(2, 2, 40, 40, device=device)
    bias[1, :, 9:], bias[1, :, :, 9:] = math.nan, math.nan
    check_varlen(*packed_qkv(device, 49, 49), [40, 9], [40, 9], bounds_device="cpu", bias=bias)


@pytest.mark.parametrize(
    ("size", "options"),
    [(16, {"causal": True}), *sweep([64, {}], [128, {"causal": "top-left"}], [104, {"window": (70, 9)}])],
    ids=str,
)
def test_on_sm90(kernel_device, on_sm90, size, options):
    queries, keys = stretched(kernel_device, [135, 0, 7, 64], [70, 9, 0, 200])
    qkv = packed_qkv(kernel_device, sum(queries) + 3, sum(keys) + 2, heads=4, kv_heads=2, size=size)
    results = check_varlen(*qkv, queries, keys, with_lse=True, **options)
    assert not any(results[name][:, -2:].any() for name in ("out", "dq", "dk", "dv"))
    assert on_sm90[-3:] == ["fwd", "bwd_dq", "bwd_dkdv"]


@pytest.mark.parametrize("backend", ["triton", "sm90"])
def test_nan_stays_within_its_sequence(kernel_device, request, backend):
    if backend == "sm90":
        request.getfixturevalue("on_sm90")
    bounds, results = torch.tensor([0, 21, 30, 50], device=kernel_device), []
    *qkv, dout = (torch.randn(50, 1, 16, device=kernel_device).half() for _ in range(4))
    for filling in (0, math.nan):
        for own in (*qkv, dout):
            own[21:30] = filling
        leaves = [own.clone().requires_grad_() for own in qkv]
        out = pullback.attention_varlen(*leaves, bounds, bounds, 21, 21)
        results.append([torch.cat((own[:21], own[30:])) for own in (out, *torch.autograd.grad(out, leaves, dout))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_decoding(device):
    (keys,) = stretched(device, [140, 3])
    qkv, sinks = packed_qkv(device, 5, sum(keys)), torch.randn(2, device=device)
    check_varlen(*qkv, [1, 3], keys, causal=True, sinks=sinks, with_lse=True)


@pytest.mark.parametrize(("queries", "keys"), [([0], [4]), ([4], [0]), ([], [])])
def test_nothing_to_attend(device, queries, keys):
    q, k, v = (x.requires_grad_() for x in packed_qkv(device, sum(queries) + 2, sum(keys)))
    mask = torch.ones(sum(queries), sum(keys), dtype=torch.bool, device=device)
    bounds = [torch.tensor([0, *own], device=device) for own in (queries, keys)]
    out = pullback.attention_varlen(q, k, v, *bounds, sum(queries), sum(keys), mask=mask)
    assert out.shape == q.shape
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@pytest.fixture
def unread_device(kernel_device, monkeypatch):
    """A device whose bounds the host does not read."""
    from pullback.ops.attention.common import late_checks

    if kernel_device.type == "cpu":
        for module in (late_checks, varlen):
            monkeypatch.setattr(module, "is_on_host", lambda bounds: False)
    return kernel_device


def finish(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


MALFORMED = {
    "max_seqlen_{} is 64, but cu_seqlens_{} gives sequence 1 70 tokens": [0, 10, 80],
    "cu_seqlens_{} must start at 0, but starts at 30": [30, 50, 80],
    "cu_seqlens_{} must not decrease, but entry 2 is 4, after 30": [0, 30, 4],
    "cu_seqlens_{} must stay within {}'s 80 tokens, but entry 2 is 81": [0, 30, 81],
}


@pytest.mark.real_plans  # the other modes make each call twice, and the second would report the first's fault
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_bounds_on_a_gpu_give_nan_and_then_an_error(unread_device, message, side):
    qkv, dtype = packed_qkv(unread_device, 80, 80, heads=1), {"q": torch.int32, "k": torch.int64}[side]
    good, bad = (torch.tensor(own, device=unread_device, dtype=dtype) for own in ([0, 64, 80], MALFORMED[message]))
    results = pullback.attention_varlen(*qkv, *((bad, good) if side == "q" else (good, bad)), 64, 64, return_lse=True)
    assert all(x.isnan().all() for x in results)
    with pytest.raises(ValueError, match=message.format(side, side) + r"\. That was in an earlier call"):
        pullback.attention_varlen(*qkv, good, good, 64, 64)
    assert pullback.attention_varlen(*qkv, good, good, 64, 64).isfinite().all()


@pytest.mark.real_plans
def test_the_backward_reports_a_fault_among_many_sequences(unread_device, monkeypatch):
    if unread_device.type == "cpu":  # the interpreter would take long
        monkeypatch.setattr("pullback.ops.attention.triton.fwd.forward", lambda *_: None)
    q = torch.randn(9, 1, 16, device=unread_device, requires_grad=True)
    bounds = torch.tensor([0] * 1500 + [9], device=unread_device)
    out = pullback.attention_varlen(q, q, q, bounds, bounds, 8, 8)
    finish(unread_device)
    with pytest.raises(ValueError, match="gives sequence 1499 9 tokens"):
        out.sum().backward()


@pytest.mark.gpu
def test_bounds_are_checked_without_a_wait_and_in_a_graph():
    qkv, bounds = packed_qkv("cuda", 80, 80), torch.tensor([0, 64, 80], device="cuda")
    expected, graph = pullback.attention_varlen(*qkv, bounds, bounds, 64, 64), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        pullback.attention_varlen(*qkv, bounds, bounds, 64, 64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        out = pullback.attention_varlen(*qkv, bounds, bounds, 64, 64)
    graph.replay()
    assert torch.equal(out, expected)
    bounds[1] = 70
    graph.replay()
    assert out.isnan().all()
    with pytest.raises(ValueError, match="max_seqlen_q is 64"):
        pullback.attention_varlen(*qkv, bounds, bounds, 70, 70)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_host_bounds_may_be_overwritten_after_the_call(device, compiled, fresh_compiler):
    leaves = [x.requires_grad_(not compiled) for x in packed_qkv(device, 20, 20)]
    attend = torch.compile(pullback.attention_varlen, fullgraph=True) if compiled else pullback.attention_varlen
    results = []
    for overwrites in (False, True):
        bounds = torch.tensor([0, 5, 20], dtype=torch.int32, pin_memory=device.type == "cuda")
        if device.type == "cuda":
            torch.cuda._sleep(10**8)  # so that the copy is still waiting
        out = attend(*leaves, bounds, bounds, 15, 15)
        if overwrites:
            bounds.numpy()[1] = 12
        results.append([out, *(() if compiled else torch.autograd.grad(out.sum(), leaves))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["triton", "sm90"])
@pytest.mark.parametrize("bounds", [[-9, 5, 2**40], [0, 30, 4], [2**31, -(2**31), 20], [0, 0, 30]], ids=str)
def test_malformed_bounds_stay_within_the_tensors(kernel_device, unread_device, monkeypatch, request, bounds, backend):
    if backend == "sm90":
        request.getfixturevalue("on_sm90")
    # Its NaN would hide one from the fence.
    monkeypatch.setattr("pullback.ops.attention.common.late_checks.check_cu_seqlens", lambda *_: None)
    fenced = torch.full((3, 230, 1, 16), math.nan, device=kernel_device, dtype=torch.float16)
    leaves = [x[100:130].normal_().detach().requires_grad_() for x in fenced]
    bounds = torch.tensor(bounds, device=kernel_device)
    out = pullback.attention_varlen(*leaves, bounds, bounds, 20, 20)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


ERRORS = {
    "cu_seqlens_k must start at 0": {"cu_seqlens_k": torch.tensor([1, 4, 9])},
    "cu_seqlens_q must not decrease, but entry 2 is 3": {"cu_seqlens_q": torch.tensor([0, 4, 3])},
    "cu_seqlens_q must stay within q's 9 tokens": {"cu_seqlens_q": torch.tensor([0, 5, 10])},
    "max_seqlen_k is 4, but cu_seqlens_k gives sequence 1 5": {"max_seqlen_k": 4},
    "cu_seqlens_q must be int32 or int64": {"cu_seqlens_q": torch.tensor([0.0, 4, 9])},
    "cu_seqlens_k must have cu_seqlens_q's shape": {"cu_seqlens_k": torch.tensor([0, 9])},
    "max_seqlen_q must be an int": {"max_seqlen_q": torch.tensor(5)},
    r"q must be \[total, H, D\]": {"q": torch.ones(1, 9, 2, 16).half()},
    r"bias must broadcast to the scores' shape \[2, 2, 5, 5\]": {"bias": torch.ones(9, 9)},
    r"window must be \(left, right\)": {"window": 4},
    "each side of window must be at least 0, or None": {"window": (-1, -1)},
    "softcap must be positive": {"softcap": 0},
    r"sinks must be \[2\]": {"sinks": torch.ones(1)},
    "mask must broadcast": {"mask": pullback.prepare_mask(torch.ones(9, 9, dtype=torch.bool))},
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_names_the_argument(device, message):
    arguments = dict(zip("qkv", packed_qkv("cpu", 9, 9), strict=True)) | {"max_seqlen_q": 5, "max_seqlen_k": 5}
    arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 4, 9])) | ERRORS[message]
    if "mask" not in arguments:
        arguments |= {name: x.to(device) for name, x in arguments.items() if name in ("q", "k", "v", "bias", "sinks")}
    with pytest.raises((TypeError, ValueError), match=message):
        pullback.attention_varlen(**arguments)


@pytest.mark.slow
def test_compiled_once_for_all_lengths(device, fresh_compiler):
    compiled = torch.compile(pullback.attention_varlen, fullgraph=True, dynamic=True)
    for number, bounds in enumerate(([0, 5, 12], [0, 9, 11, 21])):
        leaves = [x.requires_grad_() for x in packed_qkv(device, bounds[-1], bounds[-1])]
        arguments = *leaves, *(torch.tensor(bounds, device=device) for _ in "qk"), 7 + 3 * number, 7 + 3 * number
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            outs = [function(*arguments, causal=True) for function in (compiled, pullback.attention_varlen)]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), leaves)) for out in outs))

"""What only a GPU can show: real sizes, every shipped config, repeatability, graphs, memory and compilations."""

import math

import pytest
import torch
from oracle import assert_accurate, check_attention, formula, make_qkv, padding_mask
from precision import fp32_precision

import pullback
from pullback.ops.attention.dispatch import DISPATCHER

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def release_memory():
    """Some of these take tens of GB, and other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def step(q, k, v, bias, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v, bias)]
    out = pullback.attention(*leaves[:3], bias=leaves[3], **options)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


@pytest.mark.parametrize("size", [16, 32, 48, 64, 96, 128, 144, 256, 512])
@pytest.mark.parametrize("kind", ["plain", "shared", "own", "short"])
def test_every_config(size, kind):
    length = {"plain": 1000, "shared": 383, "own": 512, "short": 49}[kind]
    q, k, v = make_qkv("cuda", (5, 4), length, size=size, kv_heads=2 if kind == "plain" else 4, dtype=torch.bfloat16)
    bias = None if kind == "plain" else randn(5 if kind == "own" else 1, 4, length, length)
    mask = padding_mask("cuda", [length - 9 * n for n in range(5)], length) if kind == "shared" else None
    check_attention(q, k, v, bias=bias, mask=mask, causal=kind == "plain")


@pytest.mark.parametrize("size", [32, 64, 128, 256, 512])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_option_at_once(size, dtype):
    biases = tuple(randn(*shape, 208, 272, dtype=torch.float32) for shape in ((1, 4), (3, 1), (3, 4)))
    masks = tuple(torch.rand(*shape, 272, device="cuda") < 0.9 for shape in ((208,), (3, 2, 208), (3, 1, 1)))
    q, k, v = make_qkv("cuda", (3, 4), 208, 272, size=size, kv_heads=2, dtype=dtype)
    check_attention(q, k, v, bias=biases, mask=masks, causal=True, dropout=0.1, with_lse=True)


@pytest.mark.parametrize("size", [32, 48, 64, 128, 256, 512])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_relative_bias_in_every_config(size, batch, dtype):
    qkv = make_qkv("cuda", (batch, 4), 383, 1000, size=size, kv_heads=2, dtype=torch.bfloat16)
    check_attention(*qkv, bias=pullback.RelativeBias(randn(4, 1382, dtype=dtype)), causal=batch == 1)


def test_relative_bias_at_full_size():
    qkv = make_qkv("cuda", (2, 12), 4096, size=64, dtype=torch.bfloat16)
    check_attention(*qkv, bias=pullback.RelativeBias(randn(12, 8191)))


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_relative_bias_takes_linear_memory_and_repeats(request, is_deterministic):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    leaves = [*make_qkv("cuda", (2, 12), 16384, size=64, dtype=torch.bfloat16), randn(12, 32767, dtype=torch.float32)]
    q, k, v, table = (x.requires_grad_() for x in leaves)

    def gradients():
        out = pullback.attention(q, k, v, bias=pullback.RelativeBias(table))
        return torch.autograd.grad(out, leaves, out.detach())

    torch.cuda.reset_peak_memory_stats()
    before, first = torch.cuda.memory_allocated(), gradients()
    assert torch.cuda.max_memory_allocated() - before < 5 * q.nbytes  # four of those are results
    assert all(map(torch.equal, first[: 3 + is_deterministic], gradients()))


def test_tf32_only_where_torch_allows_it():
    q, k, v = make_qkv("cuda", (2, 2), 200, size=64, dtype=torch.float32)
    bias = randn(200, 200, dtype=torch.float32)
    exact = step(*(x.double() for x in (q, k, v, bias)))
    errors = []
    for precision in ("ieee", "tf32"):
        with fp32_precision(torch.backends.cuda.matmul, precision):
            errors.append(max((a - b).norm() / b.norm() for a, b in zip(step(q, k, v, bias), exact, strict=True)))
    assert errors[0] < 1e-5 < errors[1] < 1e-2


def test_more_matrices_than_a_second_grid_axis_holds():
    check_attention(*make_qkv("cuda", (70000, 1), 16), bias=randn(1, 1, 16, 16, dtype=torch.float32))


def check_part(results, inputs, dout, **options):
    """Hold parts of results to float64, given by name the inputs that those parts depend on."""

    def run(dtype):
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
        out = formula(**leaves, **options)[0]
        gradients = torch.autograd.grad(out, list(leaves.values()), dout.to(dtype))
        return {"out": out.detach()} | {f"d{name}": own for name, own in zip(leaves, gradients, strict=True)}

    plain, exact = run(dout.dtype), run(torch.float64)
    for name, result in results.items():
        assert_accurate(name, result.detach(), plain[name], exact[name])
        assert (result - exact[name]).norm() < 0.02 * exact[name].norm(), name


def test_mask_of_more_than_2_to_the_32_elements():
    length = 65537
    q, k, v = (x.requires_grad_() for x in make_qkv("cuda", (1, 1), length))
    positions = torch.arange(length, device="cuda")
    mask, dout = positions <= positions[:, None], torch.randn_like(q)
    out = pullback.attention(q, k, v, mask=mask)
    gradients = torch.autograd.grad(out, (q, k, v), dout)
    last = {"out": out[..., -70:, :], "dq": gradients[0][..., -70:, :]}
    check_part(last, {"q": q[..., -70:, :], "k": k, "v": v}, dout[..., -70:, :], causal=True)
    expected = torch.autograd.grad(pullback.attention(q, k, v, causal=True), (q, k, v), dout)
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize("rows", [3000, 6000], ids=["past 2**31 bytes", "past 2**31 elements"])
def test_huge_triangle(rows):
    q = randn(1, rows, 4, 3000, 32).requires_grad_()
    k, v, bias = q.detach().flip(-1).requires_grad_(), q.detach(), randn(1, 1, 4, 3000, 3000)
    out = pullback.attention(q, k, v, bias=bias)
    dq, dk = torch.autograd.grad(out, (q, k), v)
    last = {"out": out[:, -1:], "dq": dq[:, -1:], "dk": dk[:, -1:]}
    check_part(last, {"q": q[:, -1:], "k": k[:, -1:], "v": v[:, -1:], "bias": bias}, v[:, -1:])


def test_own_bias_of_more_than_2_to_the_31_elements():
    q, k, v = make_qkv("cuda", (1, 1), 46400, dtype=torch.bfloat16)
    bias = randn(46400, 46400)
    out, _, _, _, dbias = step(q, k, v, bias)
    last = {"out": out[..., -64:, :], "dbias": dbias[-64:]}
    check_part(last, {"q": q[..., -64:, :], "k": k, "v": v, "bias": bias[-64:]}, last["out"])


@pytest.mark.parametrize("shape", [(1, 4, 300, 300), (64, 1, 1, 300), (64, 4, 300, 300)], ids=str)
def test_equal_bits_in_deterministic_mode(deterministic, shape):
    inputs = (*make_qkv("cuda", (64, 4), 300, size=32, kv_heads=2), randn(*shape, dtype=torch.float32))
    runs = []
    for _ in range(5):
        torch.manual_seed(1)
        runs.append(step(*inputs, dropout=0.1))
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def test_only_a_shared_pair_bias_varies_by_default():
    inputs = (*make_qkv("cuda", (64, 4), 300, size=32, kv_heads=2), randn(4, 300, 300))
    torch.testing.assert_close(step(*inputs)[:4], step(*inputs)[:4], rtol=0, atol=0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_graph_replay(dropout):
    inputs = (*make_qkv("cuda", (4, 2), 100, size=32), randn(2, 100, 100, dtype=torch.float32))
    mask = padding_mask("cuda", [100, 90, 80, 70], 100)
    step(*inputs, mask=mask, dropout=dropout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*inputs, mask=mask, dropout=dropout)
    for tensor in inputs:
        tensor.normal_()
    mask[..., 50:] = False
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    torch.testing.assert_close(results, step(*inputs, mask=mask, dropout=dropout), rtol=1e-4, atol=1e-4)
    first = results[0].clone()
    graph.replay()
    assert torch.equal(results[0], first) == (dropout == 0)


def test_side_stream_and_no_host_wait():
    inputs = (*make_qkv("cuda", (4, 2), 100, size=32), randn(2, 100, 100, dtype=torch.float32))
    expected = step(*inputs)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [torch.zeros_like(x) for x in inputs]
            torch.cuda._sleep(50_000_000)
            results = step(*(target.copy_(x) for target, x in zip(late, inputs, strict=True)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("in_order", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize(
    ("batch", "length", "bias_batch"), [((16, 4), 1024, (1, 4)), ((2, 4), 1024, (2, 4)), ((4096, 3), 17, (4096, 1))]
)
def test_scratch_memory(request, in_order, batch, length, bias_batch):
    if in_order:
        request.getfixturevalue("deterministic")
    q, k, v = make_qkv("cuda", batch, length, size=32, dtype=torch.bfloat16)
    bias = randn(length, length, *bias_batch).permute(2, 3, 0, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step(q, k, v, bias)
    scratch = torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results)
    bias_copies = 0 if bias_batch == batch else 2 * 4 * bias.numel()
    row_statistics = 5 * 4 * math.prod(q.shape[:-1])
    assert scratch <= 4 * q.numel() + bias_copies + row_statistics


@DISPATCHER.override("triton")
def test_new_lengths_and_rates_compile_little(monkeypatch):
    from triton import knobs

    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["fn"].name))
    for length in range(100, 165):
        step(
            *make_qkv("cuda", (3, 2), length, size=32),
            randn(2, length, length),
            dropout=length / 1000,
            scale=1 / length,
        )
    assert 0 < compiled.count("pullback_attn_fwd") <= 4
    assert len(compiled) <= 20


def test_one_key_gives_q_and_k_no_gradient_in_float32():
    q, k, v = (x.requires_grad_() for x in make_qkv("cuda", (2, 3), 64, 11, size=100, v_size=192, dtype=torch.float32))
    out = pullback.attention(q, k, v, mask=torch.arange(11, device="cuda") == 4)
    dq, dk = torch.autograd.grad(out, (q, k), torch.randn_like(out))
    assert not dq.any()
    assert not dk.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "v_size"), [(32, 8), (24, 16), (16, 48), (48, 16), (16, 32), (40, 24)])
def test_float32_with_small_heads_of_two_sizes(size, v_size):
    check_attention(*make_qkv("cuda", (2,), 111, 266, size, v_size, dtype=torch.float32), causal=True)

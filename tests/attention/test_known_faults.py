"""Inputs that other attention kernels have got wrong. The very large ones are in test_on_gpu.py."""

import math

import pytest
import torch
from oracle import check_attention, formula, make_qkv

import pullback
from pullback.runtime.device import Gpu


def zeros(device, *shape, dtype=torch.float32):
    return torch.zeros(shape, device=device, dtype=dtype, requires_grad=True)


def test_rows_with_no_key_are_zero(device):
    mask = torch.zeros(8, 8, dtype=torch.bool, device=device)
    mask[:4, :4] = True
    results = check_attention(*make_qkv(device, (1, 1), 8, size=8), mask=mask)
    assert (results["out"][..., 4:, :] == 0).all()
    assert all(result.isfinite().all() for result in results.values())


def test_nan_cotangent_of_an_empty_rows_lse_is_ignored(device):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, (1, 1), 4, 2))
    bias = zeros(device, 4, 1)
    lse = pullback.attention(q, k, v, bias=bias, causal=True, return_lse=True)[1]
    gradients = torch.autograd.grad(lse, (q, k, bias), torch.where(lse.isinf(), math.nan, 1.0))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradients[2].flatten().tolist() == pytest.approx([0, 0, 1, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lowest", [False, True], ids=["-1e9", "finfo.min"])
@pytest.mark.parametrize("shape", [(2, 4), (2, 1), (1, 4)], ids=str)
def test_row_pushed_down_by_a_finite_number(device, dtype, lowest, shape):
    q, k = zeros(device, 2, 1, 2, 16, dtype=dtype), zeros(device, 2, 1, 4, 16, dtype=dtype)
    v = torch.randn(2, 1, 4, 16, device=device).to(dtype).requires_grad_()
    bias = torch.zeros(shape, device=device, dtype=dtype)
    bias[0] = torch.finfo(dtype).min if lowest else -1e9
    out = pullback.attention(q, k, v, bias=bias)
    out.sum().backward()
    torch.testing.assert_close(out[..., 0, :], v.mean(-2))
    torch.testing.assert_close(v.grad, torch.full_like(v, 0.5))


def test_very_negative_scores_in_a_ragged_tile(device):
    """Lanes past the last key score 0, which would overflow here if the backward did not hide them."""
    bias = torch.randn(19, 19, device=device) - 200
    check_attention(*make_qkv(device, (2, 1), 19, dtype=torch.float32), bias=bias)
    check_attention(*make_qkv(device, (2, 1), 19, dtype=torch.float32), bias=-bias[0])


HUGE_SCORES = {
    "plain": {},
    "causal": {"causal": True},
    "key bias": {"bias": (1, 1, 1, -1)},
    "pair bias": {"bias": (1, 1, -1, -1)},
    "both biases": {"bias": (1, 1, -1, -1), "key_bias": (1, 1, 1, -1)},
}


def check_huge_scores(device, case, length, size, dtype):
    """Each row's weights add up to 1, so dv's rows add up to dout's, if the backward finds the forward's weights."""
    q, k, v = make_qkv(device, (4 if device.type == "cuda" else 1, 1), length, size=size, dtype=torch.float32)
    if device.type == "cpu":  # the interpreter sums q @ k.T and k @ q.T in different orders, so make them exact
        q, k = (12 * q).round() * 256 / 3000, (12 * k).round() * 256 / 3000
    q, k, v = (3000 * q).to(dtype), (3000 * k).to(dtype), v.to(dtype)
    shapes = [[length if n < 0 else n for n in own] for name, own in HUGE_SCORES[case].items() if name != "causal"]
    options = {"bias": tuple(torch.randn(own, device=device).to(dtype) for own in shapes), "causal": case == "causal"}
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = pullback.attention(*leaves, **options)
    dq, dk, dv = torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert dq.isfinite().all() and dk.isfinite().all()
    sums = dv.double().sum(-2)
    torch.testing.assert_close(sums, torch.full_like(sums, length), rtol=max(torch.finfo(dtype).eps, 1e-5), atol=0)
    exact = [x.detach().double().requires_grad_() for x in leaves]
    (expected,) = torch.autograd.grad(formula(*exact, **options)[0].sum(), exact[2])
    # In float32 a near tie between two keys can go the other way.
    assert ((dv - expected).abs() > 0.01 * expected.abs().clamp(min=1)).double().mean() < 0.005


@pytest.mark.parametrize("case", HUGE_SCORES)
def test_huge_scores(device, case):
    check_huge_scores(device, case, 300 if device.type == "cuda" else 40, 32, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", ["plain", "key bias"])
def test_huge_scores_in_whole_tiles(case, dtype):
    check_huge_scores(torch.device("cuda"), case, 512, 128, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("case", HUGE_SCORES)
def test_huge_scores_on_sm90(on_sm90, case):
    check_huge_scores(torch.device("cuda"), case, 512, 32 if case in ("pair bias", "both biases") else 128, torch.half)
    assert len(on_sm90) == 3


def test_unaligned_length_and_small_head(device):
    check_attention(*make_qkv(device, (2, 2), 43, size=8), bias=torch.randn(43, 43, device=device).half())


def test_only_the_bias_needs_a_gradient(device):
    q, k, v = (torch.zeros(3, 1, length, 16, device=device) for length in (1, 2, 2))
    v[..., 1, 0] = 1
    bias = zeros(device, 1, 1, 1, 2)
    pullback.attention(q, k, v, bias=bias).sum().backward()
    assert bias.grad.flatten().tolist() == pytest.approx([-0.75, 0.75])


def test_fp32_bias_with_bf16_inputs(device):
    bias = torch.randn(2, 20, 20, device=device)
    results = check_attention(*make_qkv(device, (2, 2), 20, dtype=torch.bfloat16), bias=bias)
    assert results["dbias0"].dtype == torch.float32


def test_fp32_bias_under_autocast(device):
    q, k, v = make_qkv(device, (2, 2), 20, dtype=torch.float32)
    bias = torch.randn(2, 20, 20, device=device, requires_grad=True)
    expected = pullback.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), bias=bias)
    with torch.autocast(device.type, torch.bfloat16):
        out = pullback.attention(q, k.bfloat16(), v, bias=bias)
        out.sum().backward()
    assert torch.equal(out, expected)
    assert bias.grad.dtype == torch.float32
    torch.testing.assert_close(bias.grad, torch.autograd.grad(expected.sum(), bias)[0])


@pytest.mark.parametrize("batch", [1, 3])
def test_bias_permuted_as_in_t5(device, batch):
    bias = torch.randn(37, 37, 2, device=device).half().permute(2, 0, 1)[None]
    q, k, v = make_qkv(device, (batch, 2), 37)
    results = check_attention(q, k, v, bias=bias)
    assert torch.equal(results["out"], pullback.attention(q, k, v, bias=bias.contiguous()))


@pytest.mark.parametrize(("causal", "expected"), [(True, [1.5, 2]), ("top-left", [0, 0.5])])
def test_causal_alignments(device, causal, expected):
    v = torch.arange(5.0, device=device).view(1, 1, 5, 1)
    out = pullback.attention(zeros(device, 1, 1, 2, 16), zeros(device, 1, 1, 5, 16), v, causal=causal)
    assert out.flatten().tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [0, 17, 39])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_garbage_behind_a_key_mask_reaches_nothing(device, hidden, poison):
    inputs = [*make_qkv(device, (2, 2), 40, kv_heads=1), torch.randn(40, 40, device=device)]
    mask = torch.arange(40, device=device) != hidden

    def run():
        q, k, v, bias = leaves = [x.detach().requires_grad_() for x in inputs]
        out = pullback.attention(q, k, v, bias=bias, mask=mask)
        return out, *torch.autograd.grad(out.sum(), leaves)

    expected = run()
    inputs[1][..., hidden, :] = inputs[2][..., hidden, :] = inputs[3][:, hidden] = poison
    torch.testing.assert_close(run(), expected)


def test_nan_in_a_key_that_a_dense_mask_hides(device):
    q, k, v = make_qkv(device, (1, 2), 20)
    mask = torch.rand(20, 20, device=device) < 0.8
    mask[:, 7] = False
    expected = pullback.attention(q, k, v, mask=mask)
    k[..., 7, :] = math.nan
    assert torch.equal(pullback.attention(q, k, v, mask=mask), expected)


def test_nan_in_a_kept_key_shows(device):
    q, k, v = make_qkv(device, (1, 1), 20)
    k[..., 7, 0] = math.nan
    out = pullback.attention(q, k, v, causal=True)
    assert out[..., :7, :].isfinite().all()
    assert out[..., 7:, :].isnan().all()


@pytest.mark.gpu
def test_sharp_softmax_is_as_accurate_as_the_efficient_kernel():
    q, k, v = make_qkv("cuda", (2, 4), 512, size=64, dtype=torch.float32)
    inputs = [x.bfloat16() for x in (8 * q, 8 * k, 1 + 0.1 * v)]
    dout = torch.randn_like(inputs[0])

    def gradients(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, dout.to(dtype))

    exact = gradients(lambda *x: formula(*x)[0], torch.float64)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        efficient = gradients(torch.nn.functional.scaled_dot_product_attention, torch.bfloat16)
    for ours, theirs, truth in zip(gradients(pullback.attention, torch.bfloat16), efficient, exact, strict=True):
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max()
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


def test_a_t4_takes_the_widest_float32_backward_from_pytorch(kernel_device, monkeypatch):
    from pullback.ops.attention.triton import backend, bwd

    monkeypatch.setattr(backend, "current_gpu", lambda: Gpu("cuda", 75, 65536, 40))
    monkeypatch.delattr(bwd, "backward")
    qkv = make_qkv(kernel_device, (1, 2), 20, size=200, dtype=torch.float32)
    check_attention(*qkv, bias=torch.randn(20, 20, device=kernel_device), causal=True, dropout=0.2, with_lse=True)


@pytest.mark.slow
def test_the_oracle_refuses_zeros_for_the_small_gradients_of_long_decoding():
    def without_dk(q, k, v, **options):
        return pullback.attention(q, k.detach() + 0 * k, v, **options)

    qkv = make_qkv("cpu", (1, 1), 1, 200_000, size=64, dtype=torch.bfloat16)
    check_attention(*qkv)
    with pytest.raises(AssertionError, match=r"dk is wrong by \S+ in norm 2"):
        check_attention(*qkv, attention=without_dk)

"""Each option and shape against float64, on every path."""

import math

import pytest
import torch
from oracle import check_attention, make_qkv, padding_mask

import pullback
from pullback.ops.attention import reference
from pullback.ops.attention.common import params

# The scores are [3, 4, 35, 41], with two key heads.
TERM_SHAPES = [
    (3, 4, 35, 41),
    (1, 4, 35, 41),
    (3, 1, 35, 41),
    (1, 2, 35, 41),
    (35, 41),
    (3, 1, 1, 41),
    (3, 2, 1, 41),
    (4, 1, 41),
    (41,),
    (3, 4, 35, 1),
    (2, 1, 1),
    (),
]


def grouped_qkv(device, **options):
    return make_qkv(device, (3, 4), 35, 41, kv_heads=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize("shape", TERM_SHAPES, ids=str)
def test_bias_and_mask_shapes(device, shape):
    bias = torch.randn(shape, device=device).half()
    mask = torch.rand(shape, device=device) < 0.8
    check_attention(*grouped_qkv(device), bias=bias, mask=mask, with_lse=True)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 4, 35, 41), (3, 1, 35, 41), (1, 2, 35, 41), (35, 41)], ids=str)
def test_shared_bias_in_deterministic_mode(kernel_device, deterministic, monkeypatch, shape):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    bias = torch.randn(shape, device=kernel_device)
    mask = padding_mask(kernel_device, [41, 30, 5], 41)
    check_attention(*grouped_qkv(kernel_device), bias=bias, mask=mask, causal=True, dropout=0.2)


def test_bias_too_small_to_pad_is_read_in_place(kernel_device, monkeypatch):
    monkeypatch.setattr(params, "SMALL_PADDING", 0)
    check_attention(*make_qkv(kernel_device, (2, 3), 5, size=8), bias=torch.randn(2, 1, 5, 5, device=kernel_device))


def test_small_bias_is_summed_in_several_copies(kernel_device, monkeypatch):
    monkeypatch.setattr("pullback.ops.attention.common.bias_layout.SMALL_BIAS_COPIES", 3)
    check_attention(*make_qkv(kernel_device, (25, 1), 31, size=64), bias=torch.randn(31, 31, device=kernel_device))


@pytest.mark.slow
def test_three_biases_and_three_masks(device):
    shapes = [(2, 3, 1, 1, 37), (2, 1, 2, 37, 37), (2, 3, 2, 37, 37)]
    dtypes = [torch.float32, torch.float16, torch.float64]
    biases = tuple(torch.randn(shape, device=device, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    masks = tuple(torch.rand(shape, device=device) < 0.9 for shape in shapes)
    check_attention(*make_qkv(device, (2, 3, 2), 37), bias=biases, mask=masks)


@pytest.mark.slow
def test_two_pair_biases_shared_along_different_axes(device):
    table, shift = torch.randn(2, 20, 20, device=device), torch.randn(3, 1, 20, 20, device=device)
    check_attention(*make_qkv(device, (3, 3, 2), 20), bias=(table, shift))


def test_only_some_biases_need_a_gradient(device):
    q, k, v = make_qkv(device, (2, 2), 20, dtype=torch.float32)
    biases = [torch.randn(2, 20, 20, device=device, requires_grad=wanted) for wanted in (False, True)]
    merged = sum(biases).detach().requires_grad_()
    pullback.attention(q, k, v, bias=biases).square().sum().backward()
    pullback.attention(q, k, v, bias=merged).square().sum().backward()
    assert biases[0].grad is None
    torch.testing.assert_close(biases[1].grad, merged.grad)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 4, 35, 41), (3, 1, 1, 41), (3, 1, 35, 1)], ids=str)
def test_expanded_terms(device, shape):
    bias = torch.randn(shape, device=device).expand(3, 4, 35, 41)
    mask = (torch.rand(shape, device=device) < 0.8).expand(3, 4, 35, 41)
    check_attention(*grouped_qkv(device), bias=bias, mask=mask)


def test_bias_holds_minus_infinity(device):
    bias = torch.randn(2, 40, 40, device=device)
    bias[0, 3] = bias[1, :, :33] = -math.inf
    results = check_attention(*make_qkv(device, (2, 2), 40), bias=bias, with_lse=True)
    assert (results["lse"][:, 0, 3] == -math.inf).all()


@pytest.mark.parametrize("causal", [True, "top-left"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (20, 150), (150, 20), (1, 33), (33, 1)])
def test_causal(device, causal, queries, keys):
    bias = torch.randn(1, 2, queries, keys, device=device).half()
    check_attention(*make_qkv(device, (1, 2), queries, keys), bias=bias, causal=causal, with_lse=True)


@pytest.mark.parametrize(
    ("size", "v_size"),
    [(1, 1), (8, 8), (24, 24), (48, 48), (33, 7), (64, 80), (144, 144), (16, 256), (256, 256), (320, 288), (512, 512)],
)
def test_head_sizes(device, size, v_size):
    bias = torch.randn(1, 35, 35, device=device).half()
    check_attention(*make_qkv(device, (2, 1), 35, size=size, v_size=v_size), bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(32, torch.float32), (128, torch.float32), (256, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_shared_bias_in_tiles_with_few_scores_for_each_thread(deterministic, size, dtype, bias_dtype):
    """bwd_dbias is not pipelined, so its threads load their own shares."""
    bias = torch.randn(1, 70, 70, device="cuda").to(bias_dtype)
    check_attention(*make_qkv("cuda", (2, 1), 70, size=size, dtype=dtype), bias=bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_dtypes(device, dtype):
    bias = torch.randn(2, 40, 40, device=device).to(dtype)
    check_attention(*make_qkv(device, (2, 2), 40, size=32, dtype=dtype), bias=bias, with_lse=True)


@pytest.mark.parametrize("batch", [(2,), (2, 1, 2, 2)], ids=str)
def test_leading_axes(device, batch):
    check_attention(*make_qkv(device, batch, 18), bias=torch.randn(2, 18, 18, device=device))


def test_one_key_head(device):
    check_attention(*make_qkv(device, (2, 3), 20, kv_heads=1), bias=torch.randn(3, 20, 20, device=device))


@pytest.mark.parametrize("scale", [0.0, 1, -0.3])
def test_scale(device, scale):
    check_attention(*make_qkv(device, (1, 1), 20), scale=scale, causal=True)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)], ids=str)
def test_permuted_inputs(device, order):
    back = [order.index(axis) for axis in range(4)]
    q, k, v = (x.permute(order).contiguous().permute(back) for x in make_qkv(device, (2, 3), 20))
    results = check_attention(q, k, v)
    if order[-1] == 3:
        assert results["out"].stride() == results["dq"].stride() == q.stride()


def test_misaligned_sliced_and_expanded_inputs(device):
    q, k, v = make_qkv(device, (2, 2), 41, size=35)
    bias = torch.randn(2, 2, 22, 43, device=device).half()[..., 1:-1, 3:]
    check_attention(q[..., 1::2, 1:33], k[:1, :, 1:, 3:].expand(2, -1, -1, -1), v[..., 1:, ::2], bias=bias)


def test_hidden_keys_at_either_end_and_between(device):
    mask = torch.ones(4, 1, 1, 150, dtype=torch.bool, device=device)
    mask[0, ..., 140:] = mask[1, ..., :70] = mask[2, ..., 77] = mask[3] = False
    check_attention(*make_qkv(device, (4, 1), 9, 150), bias=torch.randn(9, 150, device=device), mask=mask)


def test_key_terms_beyond_the_first_scan(device):
    bias = torch.zeros(600, device=device)
    bias[530] = 4
    check_attention(*make_qkv(device, (1, 1), 3, 600), bias=bias, mask=padding_mask(device, [590], 600))


@pytest.mark.parametrize(("batch", "queries", "keys"), [((0, 2), 5, 5), ((2, 0), 5, 5), ((2, 2), 0, 5), ((2, 2), 5, 0)])
def test_empty(device, batch, queries, keys):
    leaves = [x.requires_grad_() for x in make_qkv(device, batch, queries, keys)]
    leaves.append(torch.randn(queries, keys, device=device, requires_grad=True))
    out, lse = pullback.attention(*leaves[:3], bias=leaves[3], return_lse=True)
    assert out.shape == leaves[0].shape
    assert (out == 0).all()
    assert (lse == -math.inf).all()
    for leaf, gradient in zip(leaves, torch.autograd.grad(out.sum(), leaves), strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-12, 0.1, 0.9])
def test_dropout(device, rate):
    bias = torch.randn(4, 35, 41, device=device)
    check_attention(*grouped_qkv(device), bias=bias, dropout=rate, with_lse=True)


def test_gradient_of_lse_alone(device):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, (1, 2), 20, dtype=torch.float32))
    lse = pullback.attention(q, k, v, return_lse=True)[1]
    expected = torch.autograd.grad((q @ k.mT / 4).logsumexp(-1).sum(), (q, k))
    torch.testing.assert_close(torch.autograd.grad(lse.sum(), (q, k, v)), (*expected, torch.zeros_like(v)))


def test_pytorch_path_in_many_chunks(monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", 3 * 4 * 41 * 8)
    biases = (torch.randn(2, 35, 41), torch.randn(41).expand(35, 41), torch.randn(3, 1, 1, 41))
    mask = torch.rand(35, 41) < 0.8
    check_attention(*grouped_qkv("cpu"), bias=biases, mask=mask, causal=True, dropout=0.2, with_lse=True)


def test_pytorch_path_never_holds_all_scores():
    q, k, v = (x.requires_grad_() for x in make_qkv("cpu", (1, 2), 6000, size=4, dtype=torch.float32))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        pullback.attention(q, k, v, causal=True).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4 * reference.SCORES_PER_CHUNK < 4 * 2 * 6000**2 / 16

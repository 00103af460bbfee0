"""Hopper's configs of `triton` for float32, on tensor cores; and for wide heads, whose dk and dv are apart."""

import meta_launches
import pytest
import torch
from oracle import check_attention, make_qkv, padding_mask, random_layout
from tiers import sweep

import pullback
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.runtime.device import current_gpu

pytest.importorskip("triton")


@pytest.fixture
def device(kernel_device, request):
    if request.config.getoption("sm90"):
        pytest.skip("--sm90 would replace this override")
    if kernel_device.type == "cuda" and not current_gpu().is_hopper:
        pytest.skip("needs a Hopper GPU")
    with DISPATCHER.override("triton", meta_launches.hoppers):
        yield kernel_device


@pytest.mark.parametrize("size", [32, *sweep(48, 64, 128)])
def test_float32_keeps_its_accuracy(device, size):
    qkv = make_qkv(device, (2, 1), 70, size=size, dtype=torch.float32)
    check_attention(*qkv, bias=torch.randn(70, 70, device=device), mask=padding_mask(device, [70, 33], 70))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**126])
def test_a_float32_row_with_one_key_is_exact(device, scale):
    q, k, v = make_qkv(device, (2,), 20, size=32, dtype=torch.float32)
    q, k, v = (x.requires_grad_() for x in (q, k, v.clamp(-3.99, 3.99) * scale))
    out = pullback.attention(q, k, v, window=(0, 0))
    dq, dk = torch.autograd.grad(out, (q, k), torch.randn_like(out) / 2**10)
    assert torch.equal(out, v) and not dq.any() and not dk.any()


@pytest.fixture
def sums_in_any_order(monkeypatch):
    """On some CPUs, NumPy rounds a product otherwise than its transpose. Tensor cores do not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, total, *_):
        return TensorHandle((a.data.astype("float64") @ b.data + total.data).astype(total.data.dtype), total.dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.mark.slow
def test_huge_float32_scores_are_rounded_alike_in_all_kernels(device, sums_in_any_order):
    q, k, v = make_qkv(device, (4,), 64, size=32, dtype=torch.float32)
    out = pullback.attention(q * 1e4, k * 1e4, v.requires_grad_())
    (dv,) = torch.autograd.grad(out, v, torch.ones_like(out))
    torch.testing.assert_close(dv.sum(1), torch.full_like(dv[:, 0], 64))  # each query's weights add up to 1


@pytest.mark.parametrize(("size", "v_size"), [(256, 256), *sweep([192, 128], [200, 192])])
def test_wide_heads(device, size, v_size):
    qkv = make_qkv(device, (1, 2), 70, 140, size, v_size, kv_heads=1)
    bias, mask = torch.randn(1, 140, device=device), torch.rand(140, device=device) < 0.8
    check_attention(*qkv, bias=bias, mask=mask, causal=True, dropout=0.1)


@pytest.mark.slow
def test_dk_and_dv_apart_under_a_layout(device):
    qkv = make_qkv(device, (1, 1), 384, size=256)
    check_attention(*qkv, layout=random_layout(1, 12, 12, 32))

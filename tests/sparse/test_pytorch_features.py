"""Compilation, autocast, checkpointing and derivatives."""

import gc

import pytest
import torch
from oracle import make_qkv, random_layout
from sparse_oracle import compressed, operands
from torch.utils.checkpoint import checkpoint

import pullback


def both_forms(q, k, v, bias, layout):
    scores = pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True)
    weights = pullback.sparse_softmax(scores, layout, bias=(bias, bias), causal=True)
    weights = layout.compress(layout.to_dense(weights))
    out = pullback.sparse_matmul(v, weights, layout, "dds", trans_a=True, trans_b=True).mT
    return out + pullback.attention(q, k, v, bias=bias, layout=layout)


def inputs(device, length=32):
    tensors = *make_qkv(device, (1, 1), length, dtype=torch.float32), torch.randn(length, device=device)
    return [x.requires_grad_() for x in tensors]


def results_of(function, leaves, layout):
    out = function(*leaves, layout)
    del layout  # the backward keeps what it needs
    gc.collect(0)
    return out, *torch.autograd.grad(out, leaves, out.detach())


@pytest.mark.slow
def test_compiled_with_new_layouts(device, fresh_compiler):
    compiled = torch.compile(both_forms, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for blocks in ([[1, 0], [1, 1]], [[1, 1], [0, 1]], [[1, 0, 0], [0, 1, 0], [1, 0, 1]]):
        leaves = inputs(device, 16 * len(blocks))
        results = [results_of(own, leaves, pullback.BlockLayout(blocks, 16)) for own in (compiled, both_forms)]
        torch.testing.assert_close(*results)


def test_checkpointed_after_inference_mode():
    leaves = inputs("cpu")
    with torch.inference_mode():
        layout = pullback.BlockLayout([[0, 1], [1, 1]], 16)
        both_forms(*leaves, layout)
    results = results_of(lambda *own: checkpoint(both_forms, *own, use_reentrant=False), leaves, layout)
    torch.testing.assert_close(results, results_of(both_forms, leaves, layout))


def test_autocast(device):
    leaves = inputs(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = both_forms(*leaves, random_layout(1, 2, 2, 16))
    assert out.dtype == torch.bfloat16
    assert {x.dtype for x in torch.autograd.grad(out.sum(), leaves)} == {torch.float32}


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_matmul_has_every_derivative(mode):
    layout = random_layout(1, 2, 3, 16)
    leaves = [x.requires_grad_() for x in operands(layout, mode, True, False, 2, "cpu", 1, torch.float64)]

    def product(a, b):
        return pullback.sparse_matmul(a, b, layout, mode, trans_a=True)

    assert torch.autograd.gradcheck(product, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, leaves, fast_mode=True)


def test_softmax_has_every_derivative():
    layout = random_layout(1, 2, 3, 16)
    x, bias = compressed(layout, "cpu", 1, torch.float64).requires_grad_(), torch.randn(48).double().requires_grad_()

    def softmax(x, bias):
        return pullback.sparse_softmax(x, layout, bias=bias)

    assert torch.autograd.gradcheck(softmax, (x, bias), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(softmax, (x, bias), fast_mode=True, check_fwd_over_rev=True)


def test_cpu_memory_follows_the_stored_blocks():
    """The dense scores would take 64 GiB."""
    layout = pullback.BlockLayout.sliding_window(2**17, 64, width=1)
    q = torch.randn(1, 1, 2**17, 2)
    weights = pullback.sparse_softmax(pullback.sparse_matmul(q, q.mT, layout, "sdd"), layout, bias=q[0, 0, :, 0])
    fused = pullback.attention(q, q, q, scale=1.0, bias=q[0, 0, :, 0], layout=layout)
    torch.testing.assert_close(pullback.sparse_matmul(weights, q, layout, "dsd"), fused)

"""Softmax and matmul against float64."""

import math

import pytest
import torch
from oracle import formula, random_layout
from sparse_oracle import check_matmul, check_softmax, compare, compressed, operands

import pullback
from pullback import BlockLayout


def randn(device, *shape, dtype=torch.float16):
    return torch.randn(shape, device=device).to(dtype)


def scale_of(device):
    """The interpreter is slow, and its small tiles are crossed by small layouts."""
    return 5 if device.type == "cuda" else 1


@pytest.mark.parametrize(("block", "rows", "columns"), [(16, 4, 6), (32, 2, 3), (64, 1, 2), (128, 1, 1)])
def test_softmax_blocks(device, block, rows, columns):
    layout = random_layout(1 + (block == 16), rows * scale_of(device), columns * scale_of(device), block)
    check_softmax(compressed(layout, device, batch=1 + (block == 16)), layout, scale=0.7, causal=block != 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_softmax_with_every_term(device, dtype):
    layout = random_layout(2, 2, 3, 16)
    biases = (
        randn(device, 48, 32).T,
        compressed(layout, device, 1, dtype),
        randn(device, 2, 1, 1, 48, dtype=torch.float32),
    )
    masks = randn(device, 2, 1, 1, 48) < 1, randn(device, 2, 32, 48) < 1, randn(device, 32, 1) < 1
    check_softmax(compressed(layout, device, dtype=dtype).mT, layout, bias=biases, mask=masks, scale=-2.0, causal=True)


@pytest.mark.parametrize("shape", [(2, 2, 32, 48), (2, 32, 48), (2, 1, 32, 1), (48,), (), "compressed"], ids=str)
def test_softmax_bias_shapes(device, shape):
    layout = random_layout(2, 2, 3, 16)
    bias = compressed(layout, device) if shape == "compressed" else randn(device, *shape)
    check_softmax(compressed(layout, device), layout, bias=bias)


def test_no_row_is_too_long(device):
    blocks = torch.eye(2, 4099 if device.type == "cuda" else 35)
    blocks[1] = 1
    layout = BlockLayout(blocks, 16)
    x = compressed(layout, device, batch=1, dtype=torch.float32)
    check_softmax(x, layout, mask=torch.arange(layout.shape[2], device=device) >= 300)


def test_softmax_extremes(device):
    layout = BlockLayout([[1, 1]], 16)
    x, bias = compressed(layout, device, 1, torch.float32), torch.zeros(16, 32, device=device)
    bias[0], bias[1], bias[2, 1:] = -math.inf, torch.finfo(torch.float32).min, -math.inf
    x[:, 1, 3] = math.nan
    mask = (torch.arange(32, device=device) < 16) | (torch.arange(16, device=device) != 3)[:, None]
    y = layout.to_dense(pullback.sparse_softmax(x, layout, bias=bias, mask=mask))[0, 0]
    assert y[0].eq(0).all() and y[1].eq(1 / 32).all() and y[2, 0] == 1
    torch.testing.assert_close(y[3, :16], x[0, 0, 3].softmax(0))


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_matmul_modes(device, mode, trans_a, trans_b):
    layout = random_layout(2, 4 * scale_of(device), 3 * scale_of(device), 16)
    check_matmul(*operands(layout, mode, trans_a, trans_b, 24, device, batch=1), layout, mode, trans_a, trans_b)


@pytest.mark.parametrize(
    ("block", "rows", "columns", "width", "dtype"),
    [
        (16, 7, 9, 1, torch.float32),
        (32, 2, 5, 40, torch.bfloat16),
        (64, 2, 1, 16, torch.float16),
        (128, 1, 1, 7, torch.float16),
        (16, 1, 2, 200, torch.float16),
    ],
    ids=str,
)
def test_matmul_blocks_and_widths(device, block, rows, columns, width, dtype):
    layout = random_layout(1, rows * scale_of(device), columns * scale_of(device), block)
    check_matmul(*operands(layout, "sdd", False, True, width, device, 1, dtype), layout, "sdd", trans_b=True)


def test_matmul_strides_and_a_shared_operand(device):
    layout = random_layout(2, 2, 3, 16)
    a, b = compressed(layout, device, batch=1).mT, randn(device, 2, 48, 2, 41)[..., 1::2].transpose(1, 2)
    check_matmul(a, b, layout, "dsd")


@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_operand(device, frozen):
    layout = random_layout(1, 2, 2, 16)
    both = [x.requires_grad_() for x in operands(layout, "dds", False, False, 8, device, batch=1)]
    expected = torch.autograd.grad(pullback.sparse_matmul(*both, layout, "dds").sum(), both)[1 - frozen]
    both[frozen].requires_grad_(False)
    pullback.sparse_matmul(*both, layout, "dds").sum().backward()
    assert torch.equal(both[1 - frozen].grad, expected)


@pytest.mark.parametrize(("blocks", "batch", "width"), [([[0, 0]], 1, 4), ([[1, 0]], 0, 4), ([[1, 0]], 1, 0)], ids=str)
def test_nothing_to_do(device, blocks, batch, width):
    layout = BlockLayout(blocks, 16)
    for mode in ("sdd", "dsd", "dds"):
        check_matmul(*operands(layout, mode, False, False, width, device, batch), layout, mode)
    check_softmax(compressed(layout, device, batch), layout, bias=randn(device, 32))


def test_three_operators_equal_the_fused_form(device):
    n = 4 * scale_of(device)
    layout, mask = random_layout(2, n, n, 16), torch.arange(16 * n, device=device) % 7 != 3
    inputs = *randn(device, 3, 1, 2, 16 * n, 16), randn(device, 16 * n, 16 * n)

    def unfused(q, k, v, bias):
        scores = pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True)
        weights = pullback.sparse_softmax(scores, layout, scale=0.25, bias=bias, mask=mask, causal=True)
        return pullback.sparse_matmul(weights, v, layout, "dsd")

    def plain(q, k, v, bias):
        return formula(q, k, v, bias, mask, causal=True, layout=layout)[0]

    def fused(q, k, v, bias):
        return pullback.attention(q, k, v, bias=bias, mask=mask, causal=True, layout=layout)

    for ours in (unfused, fused):
        compare(["out", "dq", "dk", "dv", "dbias"], ours, plain, inputs)

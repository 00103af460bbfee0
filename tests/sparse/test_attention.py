"""Attention under a layout, against float64."""

from unittest import mock

import pytest
import torch
from oracle import check_attention, check_varlen, make_qkv, padding_mask, random_layout

import pullback
from pullback import BlockLayout


def randn(device, *shape):
    return torch.randn(shape, device=device).half()


def fitting(heads, queries, keys, block):
    return random_layout(heads, -(-queries // block), -(-keys // block), block)


def long_on(device, length):
    """Long enough there for mainloops to be split."""
    return length + 1280 * (device.type == "cuda")


@pytest.mark.parametrize(("block", "queries", "keys"), [(16, 100, 120), (32, 70, 128), (64, 70, 65), (128, 33, 129)])
def test_blocks_and_ragged_ends(device, block, queries, keys):
    queries, keys = long_on(device, queries), long_on(device, keys)
    check_attention(*make_qkv(device, (1, 1), queries, keys), layout=fitting(1, queries, keys, block), with_lse=True)


@pytest.mark.parametrize(("layout_heads", "causal"), [(1, True), (4, "top-left")])
def test_grouped_heads(device, layout_heads, causal):
    queries, keys = long_on(device, 70), long_on(device, 48)
    q, k, v = make_qkv(device, (1, 4), queries, keys, kv_heads=2, v_size=24)
    check_attention(q, k, v, layout=fitting(layout_heads, queries, keys, 16), causal=causal)


@pytest.mark.slow
@pytest.mark.parametrize("block", [16, 64])
def test_every_option_at_once(device, block):
    n = long_on(device, 85)
    check_attention(
        *make_qkv(device, (2, 1), n),
        layout=fitting(1, n, n, block),
        bias=(randn(device, n, n), randn(device, 2, 1, n, n), randn(device, 2, 1, 1, n)),
        mask=(randn(device, n, n) < 1, padding_mask(device, [n - 20, n], n)),
        window=(n - 10, n - 20),
        softcap=3.0,
        sinks=randn(device, 1),
        dropout=0.2,
        with_lse=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("block", [16, 64])
def test_shared_bias_in_order(device, deterministic, block):
    q, k, v = make_qkv(device, (1, 2), 70, 90)
    biases = randn(device, 70, 90), randn(device, 70, 1)
    check_attention(q, k, v, layout=fitting(2, 70, 90, block), bias=biases, sinks=randn(device, 2))


@pytest.mark.parametrize("causal", [True, "top-left"])
def test_packed_sequences(device, causal):
    queries, keys = [long_on(device, 90), 0, 20, 7], [long_on(device, 80), 30, 50, 0]
    q, k, v = (randn(device, sum(lengths) + 3, 1, 16) for lengths in (queries, keys, keys))
    bias = randn(device, 4, 1, 1, keys[0]), randn(device, 1, 1, queries[0], keys[0])
    check_varlen(q, k, v, queries, keys, layout=fitting(1, queries[0], keys[0], 16), causal=causal, bias=bias)


def test_empty_head_and_one_query(device):
    layout = BlockLayout([[[0, 0, 0]], [[1, 0, 1]]], 32)
    results = check_attention(*make_qkv(device, (2, 2), 1, 90), layout=layout, with_lse=True)
    assert results["out"][:, 0].eq(0).all()


def test_large_key_bias_does_not_overflow_in_padding(device):
    q, k, v = make_qkv(device, (1, 1), 40, dtype=torch.float32)
    bias = torch.full((40,), 200.0, device=device)
    check_attention(q, k, v, layout=BlockLayout(torch.eye(3), 16), bias=bias)


def test_one_layout_at_many_lengths_rebuilds_no_table(kernel_device, monkeypatch):
    from pullback.ops.attention.triton import block_sparse

    monkeypatch.setattr(block_sparse, "build_schedule", build := mock.Mock(wraps=block_sparse.build_schedule))
    monkeypatch.setattr(block_sparse, "launch", lambda *_, **__: None)
    for module in ("fwd", "bwd"):
        monkeypatch.setattr(f"pullback.ops.attention.triton.{module}.launch", lambda *_, **__: None)
    layout, counts = BlockLayout.bigbird(256, 128), []
    for _ in range(2):
        for length in range(135, 256, 10):
            q = torch.zeros(1, 1, length, 16, device=kernel_device, requires_grad=True)
            pullback.attention(q, q, q, layout=layout).sum().backward()
        counts.append(build.call_count)
    assert counts[0] == counts[1] >= 16

"""The sm90 kernel: each of its configs, its edges, and its pipelines wrapping around."""

import math
import random

import pytest
import torch
from oracle import check_attention, make_qkv, padding_mask

import pullback
from pullback.ops.attention.dispatch import DISPATCHER

pytestmark = pytest.mark.gpu
ALL = ["fwd", "bwd_dq", "bwd_dkdv"]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


@pytest.fixture(params=[0, -1])
def each_config(request, on_sm90):
    from pullback.ops.attention.sm90.backend import nth_config

    with DISPATCHER.override("sm90", nth_config(request.param)):
        yield
    assert set(on_sm90) == set(ALL)


def step(q, k, v, *biases, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v, *biases)]
    out = pullback.attention(*leaves[:3], bias=leaves[3:], **options)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out).cumsum(-1).sin())


@pytest.mark.parametrize(("size", "length"), [(32, 384), (24, 201), (48, 383), (64, 512)])
def test_shared_bias(each_config, size, length):
    """There are more work tiles than SMs, and the last batch group is not whole."""
    mask = padding_mask("cuda", [length - n * length // 36 for n in range(37)], length)
    qkv = make_qkv("cuda", (37, 5), length, size=size, dtype=torch.bfloat16)
    check_attention(*qkv, bias=randn(5, length, length), mask=mask, with_lse=True)


@pytest.mark.parametrize("size", [32, 64])
def test_shared_bias_with_every_option(each_config, size):
    q, k, v = (
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in make_qkv("cuda", (7, 4), 300, 450, size, kv_heads=2)
    )
    biases = randn(300, 450, 2, dtype=torch.float16).permute(2, 0, 1), randn(7, 1, 1, 450, dtype=torch.float32)
    check_attention(
        q, k, v, bias=biases, mask=torch.rand(7, 2, 1, 450, device="cuda") < 0.8, window=(170, 40), scale=-0.1
    )


@pytest.mark.parametrize(("size", "dtype"), [(128, torch.float16), (128, torch.bfloat16)], ids=str)
def test_causal(each_config, size, dtype):
    check_attention(*make_qkv("cuda", (5, 8), 1024, size=size, dtype=dtype), causal=True)


@pytest.mark.parametrize(("size", "queries", "keys"), [(72, 700, 330), (96, 130, 1000), (128, 700, 330)])
def test_grouped_heads_with_key_terms(each_config, size, queries, keys):
    qkv = make_qkv("cuda", (3, 6), queries, keys, size=size, kv_heads=2, dtype=torch.bfloat16)
    mask = padding_mask("cuda", [keys, 0, 100], keys)
    check_attention(*qkv, bias=randn(3, 2, 1, keys), mask=mask, causal=True, with_lse=True)


def test_two_leading_axes(on_sm90):
    q, k, v = make_qkv("cuda", (2, 9, 3), 64, size=32, dtype=torch.bfloat16)
    check_attention(q, k, v, bias=randn(2, 1, 3, 64, 64))
    assert on_sm90 == ALL


def test_nan_behind_a_key_mask_and_rows_far_down(on_sm90):
    tensors, mask = [*make_qkv("cuda", (5, 2), 200, size=32, dtype=torch.bfloat16), randn(2, 200, 200)], randn(200) < 1
    tensors[3][:, 0], tensors[3][:, 1], tensors[3][:, 2] = -math.inf, torch.finfo(torch.bfloat16).min, -1e9
    expected = step(*tensors, mask=mask)
    assert expected[0][:, :, 0].eq(0).all()
    torch.testing.assert_close(expected[0][:, :, 1], tensors[2][:, :, mask].float().mean(2).bfloat16())
    tensors[1][:, :, ~mask], tensors[2][:, :, ~mask], tensors[3][..., ~mask] = math.nan, math.inf, math.nan
    torch.testing.assert_close(step(*tensors, mask=mask), expected)
    assert on_sm90[:3] == ALL


def test_equal_bits_and_graph_replay(on_sm90):
    tensors = [*make_qkv("cuda", (9, 8), 1000, size=128, kv_heads=2, dtype=torch.bfloat16), randn(9, 2, 1, 1000)]
    step(*tensors, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*tensors, causal=True)
    expected = step(*(x.normal_() for x in tensors), causal=True)
    for _ in range(20):
        graph.replay()
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert on_sm90[:3] == ALL


def test_what_it_cannot_serve_goes_to_triton(prefer_sm90, deterministic):
    q, k, v = make_qkv("cuda", (4, 2), 128, size=64, dtype=torch.bfloat16)
    check_attention(q, k, v, bias=(bias := randn(2, 128, 128)))  # its gradient would not repeat
    check_attention(torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q), k, v, bias=bias)
    check_attention(q, k[:1].expand_as(k), v, bias=bias)
    assert prefer_sm90 == ["fwd"]


def test_only_a_call_that_fills_the_gpu_gets_it_unasked(sm90_launches):
    for batch, launches in ((1, []), (16, ALL)):
        step(*make_qkv("cuda", (batch, 8), 1024, size=128, dtype=torch.bfloat16), causal=True)
        assert sm90_launches == launches


@pytest.mark.parametrize("seed", range(24))
def test_random_cases(on_sm90, seed):
    pick = random.Random(seed).choice
    batch, kv_heads, group = pick([2, 3, 5, 16]), pick([1, 3]), pick([1, 2])
    queries, keys, size = pick([1, 63, 200, 448]), pick([2, 64, 129, 500]), pick([8, 32, 40, 64, 104, 128])
    queries += queries == 1 and size <= 64  # or the bias would be by key
    qkv = make_qkv("cuda", (batch, kv_heads * group), queries, keys, size, kv_heads=kv_heads)
    biases = [randn(pick([1, kv_heads * group]), queries, keys)] * (size <= 64) + pick([[], [randn(kv_heads, 1, keys)]])
    window = {"causal": pick([False, True, "top-left"]), "window": pick([None, (70, None), (0, 1)])}
    mask = pick([None, randn(batch, 1, 1, keys) < 1])
    check_attention(*qkv, bias=tuple(biases), mask=mask, with_lse=True, allow_rounded_out=True, **window)
    assert on_sm90[:3] == ALL

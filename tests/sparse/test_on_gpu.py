"""What only a GPU can show: real sizes, every shipped config, repeatability, graphs and memory."""

import pytest
import torch
from oracle import check_attention, make_qkv, padding_mask
from sparse_oracle import check_matmul, check_softmax, compressed, operands

import pullback
from pullback import BlockLayout

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


def pattern(block, length=2048, heads=2):
    if block == 16:
        return BlockLayout(BlockLayout.fixed(length, 16, num_patterns=2, heads=heads, causal=True).blocks, 16)
    return BlockLayout.bigbird(length, block, num_global=1, num_random=1, heads=heads)


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("size", [32, 64, 128])
def test_every_attention_config(block, size):
    qkv = make_qkv("cuda", (2, 2), 2048, size=size, dtype=torch.bfloat16)
    check_attention(*qkv, layout=pattern(block), causal=block == 16)


@pytest.mark.parametrize(("size", "dtype"), [(256, torch.float16), (48, torch.float32)], ids=str)
def test_wide_heads_with_padding(size, dtype):
    qkv = make_qkv("cuda", (2, 2), 2048, size=size, dtype=dtype)
    check_attention(*qkv, layout=pattern(32), mask=padding_mask("cuda", [2048, 700], 2048))


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("width", [64, 128])
def test_every_matmul_config(block, width):
    layout = pattern(block)
    check_matmul(
        *operands(layout, "sdd", False, True, width, "cuda", dtype=torch.bfloat16), layout, "sdd", trans_b=True
    )


@pytest.mark.parametrize("block", [16, 32, 64, 128])
def test_real_softmax(block):
    layout = pattern(block)
    check_softmax(compressed(layout, "cuda", dtype=torch.bfloat16), layout, scale=3.0)


def step(q, k, v, bias, layout):
    """Through the three operators, and fused."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, bias)]
    q, k, v, bias = leaves
    weights = pullback.sparse_softmax(pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True), layout, bias=bias)
    outs = pullback.sparse_matmul(weights, v, layout, "dsd"), pullback.attention(q, k, v, bias=bias, layout=layout)
    return [own for out in outs for own in (out.detach(), *torch.autograd.grad(out, leaves, out.detach()))]


def inputs():
    return *make_qkv("cuda", (2, 2), 2048, size=32), torch.randn(2048, 2048, device="cuda").half()


def test_equal_bits_in_deterministic_mode(deterministic):
    arguments = *inputs(), pattern(64)
    runs = [step(*arguments) for _ in range(4)]
    torch.testing.assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


def test_graph_replay_outlives_its_layout(deterministic):
    tensors, layout, graph = inputs(), pattern(64), torch.cuda.CUDAGraph()
    step(*tensors, layout)
    with torch.cuda.graph(graph):
        results = step(*tensors, layout)
    expected = step(*(x.normal_() for x in tensors), layout)
    del layout
    filler = [torch.full((size,), -1, device="cuda") for size in (16, 256, 4096) for _ in range(64)]
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert all(x.eq(-1).all() for x in filler)


def test_first_call_on_a_side_stream_does_not_wait():
    tensors, layout = inputs(), pattern(64)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            results = step(*tensors, layout)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(results, step(*tensors, layout), rtol=1e-2, atol=1e-2)


def test_more_than_2_to_the_31_stored_elements():
    length = 131072
    layout = BlockLayout.bigbird(length, 64, heads=16)
    q, k, v = make_qkv("cuda", (2, 16), length, size=64, dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused = pullback.attention(q.requires_grad_(), k, v.requires_grad_(), layout=layout)
    results = fused, *torch.autograd.grad(fused, (q, v), k)
    assert torch.cuda.max_memory_allocated() - before < 4.5 * q.nbytes

    scores = pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True)
    assert scores.numel() > 2**31
    out = pullback.sparse_matmul(pullback.sparse_softmax(scores, layout, scale=1 / 8), v, layout, "dsd")
    for own, other in zip(results, (out, *torch.autograd.grad(out, (q, v), k)), strict=True):
        assert (own - other).abs().max() <= 0.03 * other.abs().max()

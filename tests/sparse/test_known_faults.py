"""Cases from other libraries' bug reports. Blocks are 16."""

import pytest
import torch
from oracle import formula

import pullback
from pullback import BlockLayout

LOWER = BlockLayout([[1, 0], [1, 1]], 16)


def fused(q, k, v, layout, **options):
    return pullback.attention(q, k, v, layout=layout, **options)


def unfused(q, k, v, layout, **options):
    scores = pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True)
    return pullback.sparse_matmul(pullback.sparse_softmax(scores, layout, **options), v, layout, "dsd")


@pytest.fixture(params=[fused, unfused])
def probe(request, device):
    """With q = k = 0 and v[j] = j, an output is the mean index of the keys seen. Returns it, and its sum's dv."""

    def run(layout, **options):
        heads, queries, keys = layout.shape
        q, k = (torch.zeros(1, heads, length, 16, device=device) for length in (queries, keys))
        v = torch.arange(keys, device=device).float()[:, None].repeat(1, heads, 1, 16).requires_grad_()
        out = request.param(q, k, v, layout, **options)
        return out[0, :, :, 0].tolist(), lambda: torch.autograd.grad(out.sum(), v)[0][0, :, :, 0].tolist()

    return run


def test_blocks_and_the_diagonal(probe):
    assert probe(LOWER)[0][0][::16] == pytest.approx([7.5, 15.5])
    assert probe(LOWER, causal=True)[0][0][::16] == pytest.approx([0, 8])


def test_masked_keys(probe, device):
    assert probe(LOWER, mask=torch.arange(32, device=device) < 20)[0][0][::16] == pytest.approx([7.5, 9.5])


def test_empty_row(probe):
    out, dv = probe(BlockLayout([[1, 0], [0, 0]], 16))
    assert out[0] == pytest.approx([7.5] * 16 + [0] * 16)
    assert dv()[0] == pytest.approx([1] * 16 + [0] * 16)


def test_heads_differ(probe):
    out, _ = probe(BlockLayout([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], 16))
    assert [head[0] for head in out] == pytest.approx([7.5, 23.5])


def test_default_fixed_pattern(probe, device):
    blocks = BlockLayout.fixed(4096, 16, window=4, heads=4).blocks
    out, _ = probe(BlockLayout(blocks if device.type == "cuda" else blocks[:1, :1], 16))
    assert out[0][0] == pytest.approx(1979.7985, abs=1e-3)


@pytest.mark.parametrize("inner", [16, 48])
def test_inner_sizes(device, inner):
    ones = torch.ones(1, 1, 32, inner, device=device)
    assert pullback.sparse_matmul(ones, ones.mT, LOWER, "sdd").eq(inner).all()


def test_gradients_of_a_sum(device):
    a, b = (torch.ones(1, 1, 32, 16, device=device, requires_grad=True) for _ in range(2))
    pullback.sparse_matmul(a, b, LOWER, "sdd", trans_b=True).sum().backward()
    assert a.grad[0, 0].tolist() == [[16] * 16] * 16 + [[32] * 16] * 16
    assert b.grad[0, 0].tolist() == [[32] * 16] * 16 + [[16] * 16] * 16


def test_layouts_of_one_shape_share_no_tables(probe):
    for _ in range(2):  # each is freed, and the next may take its address
        assert probe(BlockLayout([[1, 0]], 16))[0][0][0] == pytest.approx(7.5)
        assert probe(BlockLayout([[0, 1]], 16))[0][0][0] == pytest.approx(23.5)


@pytest.mark.parametrize("pattern", ["fixed", "bigbird", "sliding_window"])
def test_a_layout_made_causal_is_causal(device, pattern):
    layout = getattr(pullback.BlockLayout, pattern)(48, 16, causal=True)
    q, k, v = torch.randn(3, 1, 1, 48, 16, device=device)
    expected = formula(q.double(), k.double(), v.double(), layout=layout, causal=True)[0].float()
    weights = pullback.sparse_softmax(pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True), layout, scale=0.25)
    torch.testing.assert_close(pullback.sparse_matmul(weights, v, layout, "dsd"), expected)
    torch.testing.assert_close(pullback.attention(q, k, v, layout=layout), expected)

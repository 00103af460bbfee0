"""Windows, capped scores, sinks, skipped tiles, compacted keys and decoding, alone and together."""

import math

import pytest
import torch
from oracle import check_attention, make_qkv

import pullback
from pullback.ops.attention import bitmask, ops, reference


def length_for(device, small, large):
    """The interpreter's tiles and thresholds are smaller than a GPU's."""
    return large if device.type == "cuda" else small


def documents(device, length, *cuts):
    positions = torch.arange(length, device=device)
    number = torch.stack([sum(positions >= int(share * length) for share in own) for own in cuts])[:, None, None]
    return (number == number.mT) & (positions <= positions[:, None])


def scattered(device, shape, share=0.3):
    return torch.rand(shape, device=device) < share


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "window"),
    [
        (70, 70, True, (20, None)),
        (70, 45, False, (3, 21)),
        (37, 70, False, (None, 5)),
        (70, 32, "top-left", (2, 9)),
        (45, 70, False, (0, 0)),
        (45, 45, False, (7, 2**40)),
    ],
)
def test_window(device, queries, keys, causal, window):
    bias = torch.randn(queries, keys, device=device)
    qkv = make_qkv(device, (2, 1), queries, keys)
    check_attention(*qkv, bias=bias, causal=causal, window=window, allow_rounded_out=window == (0, 0))


def test_window_keeps_both_ends(device):
    q = torch.zeros(1, 5, 1, device=device)
    out = pullback.attention(q, q, torch.arange(5.0, device=device).view(1, 5, 1), window=(1, 2))
    assert out.flatten().tolist() == pytest.approx([1, 1.5, 2.5, 3, 3.5])


@pytest.mark.parametrize("softcap", [0.5, 1e4])
def test_softcap_comes_before_the_bias(device, softcap):
    qkv = make_qkv(device, (1, 2), 35, dtype=torch.float32)
    check_attention(*qkv, bias=torch.randn(2, 35, 35, device=device), softcap=softcap, with_lse=True)


def test_sinks_with_empty_rows_and_a_row_bias(device):
    sinks = torch.tensor([0.5, -math.inf, 30, -200], device=device)
    qkv, bias = make_qkv(device, (2, 4), 40, 20, kv_heads=2), torch.randn(2, 1, 40, 1, device=device)
    results = check_attention(*qkv, bias=bias, sinks=sinks, causal=True, with_lse=True, dropout=0.2)
    assert results["lse"][0, :, 0].tolist() == sinks.tolist()


@pytest.mark.parametrize("bias_batch", [1, 2])
def test_documents_with_a_pair_bias(device, bias_batch):
    length = length_for(device, 100, 700)
    mask, bias = documents(device, length, (0.32, 0.7), (0.64,)), torch.randn(bias_batch, 1, length, length)
    check_attention(*make_qkv(device, (2, 1), length), mask=mask, bias=bias.to(device))


def test_masks_meet_each_other_the_window_and_padding(device):
    length = length_for(device, 100, 700)
    blocks = scattered(device, (2, 22, 22), 0.7).repeat_interleave(32, 1).repeat_interleave(32, 2)[:, :length, :length]
    mask = blocks, ~documents(device, length, (0.9,))[0].mT, torch.arange(length, device=device) < 0.8 * length
    check_attention(*make_qkv(device, (1, 2), length, kv_heads=1), mask=mask, window=(length // 2, 10))


def test_empty_tiles_are_never_read(kernel_device):
    """NaN in v would reach the output through a weight of 0."""
    half = length_for(kernel_device, 32, 256)
    q, k, v = (x.requires_grad_() for x in make_qkv(kernel_device, (1, 1), 2 * half))
    poison = torch.ones_like(v).index_fill(-2, torch.arange(half, device=kernel_device), math.nan)
    out = pullback.attention(q * poison, k, v * poison, mask=documents(kernel_device, 2 * half, (0.5,)))
    for result in (out, *torch.autograd.grad(out, (q, k, v), poison)):
        assert result[..., half:, :].isfinite().all()


@pytest.mark.parametrize("shape", [(2, 1, 70, 300), (33, 1), (2, 1, 40), (65, 31)], ids=str)
def test_packed_masks_are_the_same_on_every_path(kernel_device, shape):
    mask = scattered(kernel_device, shape[::-1], 0.5).permute(*reversed(range(len(shape))))
    mask[..., :32, :32], mask[..., 32:, 32:] = False, True
    bits, cells = ops.pack(mask)
    expected = torch.empty_like(bits), torch.empty_like(cells)
    reference.pack_mask(mask, *expected)
    torch.testing.assert_close((bits, cells), expected)
    assert torch.equal(bitmask.unpack(bits, torch.arange(shape[-1], device=kernel_device)), mask)


@pytest.mark.parametrize("shape", [(2, 1, 40, 40), (2, 1, 1, 40), (2, 1, 40), ()], ids=str)
def test_prepared_mask_is_a_snapshot(device, shape):
    qkv, mask = make_qkv(device, (2, 2), 40, kv_heads=1), scattered(device, shape, 0.7)
    expected, prepared = pullback.attention(*qkv, mask=mask), pullback.prepare_mask(mask)
    mask.logical_not_()
    assert prepared.shape == shape
    assert torch.equal(pullback.attention(*qkv, mask=(None, prepared)), expected)


@pytest.mark.parametrize("shape", [(8, 8), (8,)], ids=str)
def test_mask_prepared_for_inference_serves_training(shape):
    q = torch.randn(1, 8, 4, requires_grad=True)
    with torch.inference_mode():
        mask = pullback.prepare_mask(torch.ones(shape, dtype=torch.bool))
    gradients = [torch.autograd.grad(pullback.attention(q, q, q, mask=own).sum(), q) for own in (mask, None)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "dropout": 0.2, "softcap": 3.0}, {"window": (30, 9), "with_lse": True}],
    ids=["plain", "causal", "window"],
)
def test_scattered_keys(device, options):
    length = length_for(device, 75, 2100)
    qkv = make_qkv(device, (2, 2), length - 20, length, kv_heads=1)
    mask = scattered(device, (2, 1, 1, length), 0.6), torch.arange(length, device=device) > 4
    bias = torch.randn(2, 1, length, device=device), torch.randn(length - 20, 1, device=device)
    check_attention(*qkv, mask=mask, bias=bias, sinks=torch.randn(2, device=device), **options)


def test_scattered_keys_hide_garbage_and_may_be_none(device):
    length = length_for(device, 75, 2100)
    clean = [*make_qkv(device, (1, 2), length), torch.randn(2, 1, length, device=device)]
    mask, results = scattered(device, (2, 1, length)), []
    mask[1] = False
    dirty = [clean[0], *(x.where(mask.mT, math.nan) for x in clean[1:3]), clean[3].where(mask, math.nan)]
    for leaves in (clean, dirty):
        q, k, v, bias = (x.requires_grad_() for x in leaves)
        out = pullback.attention(q, k, v, bias=bias, mask=mask, causal=True)
        results.append((out, *torch.autograd.grad(out, leaves, out.detach())))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not results[0][0][0, 1].any()


def test_lists_longer_than_one_step(kernel_device, monkeypatch):
    from pullback.ops.attention.common import block_mask

    monkeypatch.setattr(block_mask, "TILES_AT_ONCE", 2)
    monkeypatch.setattr(block_mask, "KEYS_AT_ONCE", 32)
    length = length_for(kernel_device, 83, 2111)
    for mask in (documents(kernel_device, length, (0.5,)), scattered(kernel_device, (length,))):
        check_attention(*make_qkv(kernel_device, (1, 1), length), mask=mask)


DECODING = {
    "bias and padding": (1, (4, 1), (1, 1), {}),
    "several queries": (5, (4, 5), (1, 5), {"causal": True, "dropout": 0.2}),
    "a mask for each head": (1, (1, 1), (4, 1), {"window": (70, 0), "softcap": 2.0}),
}


@pytest.mark.parametrize("case", DECODING)
def test_decoding(device, case):
    (queries, bias_shape, mask_shape, options), keys = DECODING[case], length_for(device, 140, 5000)
    qkv = make_qkv(device, (1, 4), queries, keys, kv_heads=2, size=length_for(device, 16, 128))
    mask = scattered(device, (*mask_shape, keys), 0.8) & (torch.arange(keys, device=device) > 0.55 * keys)
    terms = {"bias": torch.randn(*bias_shape, keys, device=device), "sinks": torch.randn(4, device=device)}
    check_attention(*qkv, mask=mask, with_lse=True, **terms, **options)


def test_decoding_more_rows_than_a_tile(device):
    check_attention(*make_qkv(device, (1, 7), 11, length_for(device, 66, 900), kv_heads=1), causal=True)


@pytest.mark.parametrize("lowest", [-1e9, -math.inf])
def test_splits_merge_a_row_that_is_pushed_down(device, lowest):
    keys = length_for(device, 140, 5000)
    q, k, v = make_qkv(device, (1, 1), 1, keys, dtype=torch.float32)
    out = pullback.attention(0 * q, k, v, bias=torch.full((keys,), lowest, device=device))
    torch.testing.assert_close(out, v.mean(-2, keepdim=True) * math.isfinite(lowest))


@pytest.mark.slow
def test_compiled_with_every_new_option(device, fresh_compiler):
    def attend(q, k, v, sinks, mask, prepared):
        both = pullback.prepare_mask(mask.mT), prepared
        return pullback.attention(q, k, v, mask=(mask, *both), window=(9, 4), softcap=2.0, sinks=sinks)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (20, 35):
        leaves = [x.requires_grad_() for x in (*make_qkv(device, (1, 2), length), torch.randn(2, device=device))]
        mask = scattered(device, (length, length), 0.9)
        outs = [function(*leaves, mask, pullback.prepare_mask(mask)) for function in (attend, compiled)]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), leaves)) for out in outs))


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    peaks = []
    for length in (8192, 81920):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        leaves = [*make_qkv("cuda", (1, 4), length, size=128, kv_heads=1), torch.randn(length, device="cuda")]
        q, k, v, bias = (x.requires_grad_() for x in leaves)
        out = pullback.attention(q, k, v, bias=bias, mask=bias > 0, causal=True)
        assert all(x.isfinite().all() for x in torch.autograd.grad(out, leaves, out.detach()))
        peaks.append(torch.cuda.max_memory_allocated() - before)
        del leaves, q, k, v, bias, out
    assert peaks[1] <= 10.5 * peaks[0]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2100, 2100), (1, 2100)], ids=["tiles", "keys"])
def test_graph_replay_follows_a_new_mask(shape):
    leaves, mask = [x.requires_grad_() for x in make_qkv("cuda", (1, 1), 2100)], scattered("cuda", shape, 0)

    def step():
        out = pullback.attention(*leaves, mask=mask)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    mask[:, 500:1500:3] = True
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
    assert replayed[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_gradients_of_long_decoding(dtype):
    check_attention(*make_qkv("cuda", (2, 4), 1, 200_000, size=64, kv_heads=2, dtype=dtype))

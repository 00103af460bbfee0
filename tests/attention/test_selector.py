"""`select_blocks` and `select_blocks_varlen`."""

import dataclasses
import itertools
import math

import pytest
import torch
from oracle import make_qkv, mask_of, padding_mask
from torch._dynamo.testing import CompileCounterWithBackend

import pullback
from pullback.ops.block_layout import top_blocks

EVERY_KIND = pytest.mark.parametrize(("causal", "by_token"), list(itertools.product((False, True), repeat=2)))


@pytest.mark.parametrize("by_token", [False, True])
def test_the_best_blocks_join_those_that_are_always_kept(by_token, monkeypatch):
    monkeypatch.setattr(top_blocks, "SCORES_PER_CHUNK", 100)
    q, k, _ = make_qkv("cpu", (2, 4), 150, kv_heads=2, dtype=torch.float32)
    layout = pullback.select_blocks(q, k, 16, 6, by_token=by_token, local=2)
    queries, keys = (torch.stack([own.mean(2) for own in x.split(16, 2)], 2) for x in (q, k))
    scores = (q if by_token else queries).unflatten(1, (2, 2)).mean(2) @ keys.mT
    for row in range(scores.shape[2]):
        own = row // 16 if by_token else row
        scores[:, :, row, [0, *range(max(own - 1, 0), min(own + 2, 10))]] = math.inf
    assert torch.equal(layout.indices.sort().values.long(), scores.topk(6).indices.sort().values)


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("queries", [100, 37, 130])
def test_a_causal_selection_depends_on_no_later_token(by_token, queries):
    qkv = make_qkv("cpu", (1, 2), queries, 100, dtype=torch.float32)

    def attend(q, k, v):
        return pullback.attention(q, k, v, layout=pullback.select_blocks(q, k, 16, 3, causal=True, by_token=by_token))

    for later in (1, 13, 30):
        changed = [torch.cat((x[:, :, :-later], 50 * torch.randn_like(x[:, :, -later:])), 2) for x in qkv]
        assert torch.equal(attend(*qkv)[:, :, :-later], attend(*changed)[:, :, :-later])
    layout = pullback.select_blocks(*qkv[:2], 16, 3, causal=True, by_token=by_token)
    assert mask_of(layout, "cpu")[..., :queries, :100].diagonal(100 - queries, -2, -1).all()


def test_among_equal_scores_the_earlier_block_wins_at_any_length(device):
    q, k = torch.zeros(1, 1, 1, 16, device=device), torch.randn(1, 1, 640, 16, device=device)
    for keys in range(80, 641, 80):
        layout = pullback.select_blocks(q, k[..., :keys, :], 16, 4, causal=True, by_token=True)
        assert sorted(layout.indices.flatten().tolist()) == [0, 1, 2, keys // 16 - 1]


def test_more_blocks_than_there_are_is_dense_attention():
    qkv = make_qkv("cpu", (1, 2), 40, dtype=torch.float32)
    layout = pullback.select_blocks(*qkv[:2], 16, 5, causal=True)
    assert layout.indices.shape == (1, 2, 3, 5)
    torch.testing.assert_close(pullback.attention(*qkv, layout=layout), pullback.attention(*qkv, causal=True))
    with pytest.raises(ValueError, match="top_k must be at least the 4 blocks that local and first keep, but"):
        pullback.select_blocks(*qkv[:2], 16, 3, local=2)
    with pytest.raises(ValueError, match=r"at least the 3 blocks .* 16 queries at the end of 40 keys lie across two"):
        pullback.select_blocks(qkv[0][:, :, :16], qkv[1], 16, 2, causal=True)
    assert pullback.select_blocks(*(x.to("meta") for x in qkv[:2]), 16, 2).indices.shape == (1, 2, 3, 2)
    with pytest.raises(ValueError, match="local must be at least 1"):
        pullback.select_blocks(*qkv[:2], 16, 3, causal=True, local=0)
    with pytest.raises(ValueError, match="block_size must be"):
        pullback.attention(*qkv, layout=dataclasses.replace(layout, block_size=8))


def chosen(indices):
    return indices.sort().values


# With padding, and packed.


@EVERY_KIND
def test_a_padded_sample_chooses_as_it_would_alone(device, causal, by_token):
    q, k, _ = make_qkv(device, (3, 4), 200, kv_heads=2, dtype=torch.float32)
    mask, options = padding_mask(device, lengths := [200, 100, 5], 200), {"causal": causal, "by_token": by_token}
    spoilt = (own.where(mask.mT, math.nan) for own in (q, k))
    layout = pullback.select_blocks(*spoilt, 16, 5, mask=mask, local=2, **options)
    for sample, length in enumerate(lengths):
        alone = pullback.select_blocks(q[sample, :, :length], k[sample, :, :length], 16, 5, local=2, **options).indices
        assert torch.equal(chosen(layout.indices[sample, :, : alone.shape[1]]), chosen(alone))


@EVERY_KIND
def test_whole_blocks_of_padding_on_the_left_shift_the_choice(causal, by_token):
    q, k, _ = make_qkv("cpu", (1, 2), 200, dtype=torch.float32)
    options = {"causal": causal, "by_token": by_token}
    padded = pullback.select_blocks(q, k, 16, 4, mask=torch.arange(200) >= 32, **options).indices
    alone = pullback.select_blocks(q[:, :, 32:], k[:, :, 32:], 16, 4, **options).indices
    assert torch.equal(padded[:, :, -alone.shape[2] :], alone.where(alone < 0, alone + 2))


def test_a_token_chooses_from_a_fixed_cache_as_from_its_filled_part(device):
    q, k, _ = make_qkv(device, (1, 4), 1, 256, kv_heads=2, dtype=torch.float32)
    for length in (1, 16, 17, 100, 256):
        mask, options = torch.arange(256, device=device) < length, {"causal": True, "by_token": True}
        expected = pullback.select_blocks(q, k[:, :, :length], 16, 4, **options)
        assert torch.equal(pullback.select_blocks(q, k, 16, 4, mask=mask, **options).indices, expected.indices)


@EVERY_KIND
@pytest.mark.parametrize("lengths", [([100, 0, 1, 67], [100, 0, 1, 67]), ([37, 3, 0, 90], [130, 0, 9, 70])])
def test_each_packed_sequence_chooses_as_it_would_alone(device, monkeypatch, causal, by_token, lengths):
    monkeypatch.setattr(top_blocks, "PADDED_PER_CHUNK", 10_000)
    ends = [[0, *itertools.accumulate(own)] for own in lengths]
    q, k, _ = make_qkv(device, (4,), ends[0][-1], ends[1][-1], kv_heads=2, dtype=torch.float32)
    sequences = *torch.tensor(ends, device=device), *map(max, lengths)
    options = {"causal": causal, "by_token": by_token}
    layout = pullback.select_blocks_varlen(q.transpose(0, 1), k.transpose(0, 1), *sequences, 16, 4, **options)
    out = pullback.attention_varlen(*(own.transpose(0, 1) for own in (q, k, k)), *sequences, layout=layout)
    for number, (rows, keys) in enumerate(zip(*(map(slice, own, own[1:]) for own in ends), strict=True)):
        if not lengths[1][number]:
            assert (layout.indices[number] == -1).all()
            continue
        alone = pullback.select_blocks(q[:, rows], k[:, keys], 16, 4, **options)
        assert torch.equal(chosen(layout.indices[number, :, : alone.indices.shape[1]]), chosen(alone.indices))
        expected = pullback.attention(q[:, rows], k[:, keys], k[:, keys], layout=alone)
        torch.testing.assert_close(out[rows].transpose(0, 1), expected, rtol=1e-4, atol=1e-5)


def test_malformed_bounds_are_left_to_attention():
    x, bounds = torch.randn(40, 1, 8), torch.tensor([-9, 2**40, 5])
    layout = pullback.select_blocks_varlen(x, x, bounds, bounds, 40, 40, 16, 2)
    with pytest.raises(ValueError, match="cu_seqlens_q must"):
        pullback.attention_varlen(x, x, x, bounds, bounds, 40, 40, layout=layout)


def test_masks_and_sequences_that_do_not_fit_are_refused():
    x, bounds = torch.zeros(2, 40, 8), torch.tensor([0, 2])
    with pytest.raises(ValueError, match=r"mask must hide keys alone, and broadcast to \[2, 1, 40\]"):
        pullback.select_blocks(x, x, 16, 2, mask=torch.ones(40, 40, dtype=torch.bool))
    with pytest.raises(TypeError, match="mask must be"):
        pullback.select_blocks(x, x, 16, 2, mask=torch.ones(40))
    with pytest.raises(ValueError, match=r"must be \[total, H, D\]"):
        pullback.select_blocks_varlen(x[None], x[None], bounds, bounds, 2, 2, 16, 2)
    with pytest.raises(ValueError, match="max_seqlen_q and max_seqlen_k must be at most"):
        pullback.select_blocks_varlen(x, x, bounds, bounds, 2, 2**40, 16, 2)
    with pytest.raises(ValueError, match=r"at least the 3 blocks .* unless both cu_seqlens are one tensor"):
        pullback.select_blocks_varlen(x, x, bounds, bounds.clone(), 2, 2, 16, 2)


# With torch's tools.


@pytest.mark.slow
def test_compiled_decoding_does_not_compile_for_each_length(fresh_compiler):
    def attend(q, k):
        return pullback.attention(q, k, k, layout=pullback.select_blocks(q, k, 16, 3, causal=True, by_token=True))

    compiled = torch.compile(attend, backend=(counter := CompileCounterWithBackend("aot_eager")), fullgraph=True)
    for length in range(10, 100):
        q, k, _ = make_qkv("cpu", (2, 4), 1, length, kv_heads=2, dtype=torch.float32)
        torch.testing.assert_close(compiled(q, k), attend(q, k))
    assert counter.frame_count <= 3


class Padded(torch.nn.Module):
    def __init__(self, by_token):
        super().__init__()
        self.by_token = by_token

    def forward(self, x):
        mask = x[:, :1, None, :, 0] < 1
        layout = pullback.select_blocks(x, x, 16, 4, mask=mask, by_token=self.by_token)
        return pullback.attention(x, x, x, mask=mask, layout=layout)


class Unmasked(Padded):
    def forward(self, x):
        return pullback.attention(x, x, x, layout=pullback.select_blocks(x, x, 16, 3, by_token=self.by_token))


class Packed(Padded):
    def forward(self, x):
        rows, bounds = x[0].transpose(0, 1), torch.arange(3, device=x.device) * (x.shape[2] // 2)
        sequences = bounds, bounds, x.shape[2], x.shape[2]
        layout = pullback.select_blocks_varlen(rows, rows, *sequences, 16, 3, by_token=self.by_token)
        return pullback.attention_varlen(rows, rows, rows, *sequences, layout=layout)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["export", "compile"])
@pytest.mark.parametrize(
    "model",
    [Unmasked(False), Unmasked(True), Padded(False), Padded(True), Packed(False)],
    ids=["blocks", "tokens", "padded blocks", "padded tokens", "packed"],
)
def test_a_traced_selector_takes_other_lengths(model, tool, fresh_compiler):
    if tool == "export":
        example, dynamic = (torch.randn(1, 2, 70, 8),), [{2: torch.export.Dim.AUTO}]
        traced = torch.export.export(model, example, dynamic_shapes=dynamic).module()
    else:
        traced = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    for x in (torch.randn(1, 2, length, 8) for length in (17, 40, 64, 100, 128)):
        torch.testing.assert_close(traced(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("model", [Padded(True), Packed(False)], ids=["padded", "packed"])
def test_a_graph_chooses_anew(model):
    model(x := torch.randn(1, 2, 300, 16, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, model(x))

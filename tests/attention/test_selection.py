"""Attention under key blocks that are chosen on the device."""

import math

import pytest
import torch
from oracle import check_attention, check_varlen, formula, make_qkv, padding_mask
from tiers import sweep

import pullback
from pullback.ops.block_layout import selection_schedule
from pullback.ops.block_layout.selection import as_blocks, as_lists
from pullback.runtime.device import Gpu

from_indices = pullback.BlockLayout.from_indices


def drawn(device, batch, queries, keys, block=16, length=3, by_token=False, **options):
    """With repeats and unused places, and with block 0 in most lists."""
    key_blocks = math.ceil(keys / block)
    indices = torch.randint(-1, key_blocks, (*batch, queries if by_token else math.ceil(queries / block), length))
    indices[..., 1:, 0] = 0
    return from_indices(indices.to(device), block, key_blocks=key_blocks, by_token=by_token, **options)


def mean_key(device, lists, keys=64, query=16, **options):
    """Every score is 0, so a query's output is the mean position of the keys that it sees."""
    q, k = (torch.zeros(1, 1, length, 16, device=device, requires_grad=True) for length in (keys, keys))
    v = torch.arange(keys, device=device).float().view(1, 1, -1, 1).requires_grad_()
    layout = from_indices(torch.tensor([lists] * 4, device=device), 16, key_blocks=4, **options)
    out = pullback.attention(q, k, v, layout=layout)[0, 0, query, 0]
    return out.item(), torch.autograd.grad(out, v)[0].flatten()


@pytest.mark.parametrize(
    ("lists", "options", "mean", "seen"),
    [
        ([0, 2], {}, 23.5, 32),
        ([2, 0], {}, 23.5, 32),
        ([2, 2], {}, 39.5, 16),
        ([3, -1], {}, 55.5, 16),
        ([-1, -1], {}, 0, 0),
        ([1, 3], {"causal": True}, 16, 1),
        ([3], {"keys": 60}, 53.5, 12),
    ],
)
def test_which_keys_a_list_gives(device, lists, options, mean, seen):
    found, dv = mean_key(device, lists, **options)
    assert found == pytest.approx(mean) and dv.count_nonzero() == seen


def test_entries_past_a_count_are_not_looked_at(device):
    assert mean_key(device, [2, 99, -7], counts=torch.ones(4, dtype=torch.int32, device=device))[0] == 39.5


@pytest.mark.parametrize("batch", [(1, 4), *sweep((2, 2), (2, 1), (4,), ())], ids=str)
def test_lists_broadcast(device, batch):
    qkv = make_qkv(device, (2, 4), 40, 20, kv_heads=2)
    check_attention(*qkv, layout=drawn(device, batch, 40, 20), with_lse=True)


@pytest.mark.parametrize("block", [32, *sweep(64)])
@pytest.mark.parametrize("by_token", [False, True])
def test_larger_blocks(device, block, by_token):
    queries, keys = 20 if by_token else 3 * block - 5, 3 * block + 7
    layout = drawn(device, (1, 1), queries, keys, block, by_token=by_token, causal=True)
    check_attention(*make_qkv(device, (1, 2), queries, keys, kv_heads=1), layout=layout, causal=True)


@pytest.mark.parametrize("group", [1, 3, 40, *sweep(16)])
def test_each_token_chooses_for_a_group(device, group):
    queries = 37 if group < 4 else 3
    qkv = make_qkv(device, (1, group), queries, 50, size=24, v_size=16, kv_heads=1)
    check_attention(*qkv, layout=drawn(device, (1, 1), queries, 50, length=2, by_token=True), with_lse=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_deterministic", [False, *sweep(True)])
@pytest.mark.parametrize("by_token", [False, True])
def test_every_option_at_once(device, request, by_token, is_deterministic):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    queries, keys = 9 if by_token else 70, 50
    shapes = [(1, 2, queries, keys), (2, 2, 1, keys), (2, 2, queries, keys)]
    bias = [torch.randn(shape, device=device) for shape in shapes]
    if not by_token:
        bias[2] = pullback.RelativeBias(torch.randn(2, queries + keys - 1, device=device))
    mask = torch.rand(2, 2, queries, keys, device=device) < 0.8, padding_mask(device, [50, 41], keys)
    options = {"window": (45, 12), "softcap": 2.0, "sinks": torch.randn(2, device=device), "dropout": 0.2}
    layout = drawn(device, (2, 1 if by_token else 2), queries, keys, by_token=by_token)
    qkv = make_qkv(device, (2, 2), queries, keys, kv_heads=1)
    check_attention(*qkv, bias=tuple(bias), mask=mask, layout=layout, with_lse=True, **options)


@pytest.mark.parametrize("by_token", [False, True])
def test_a_large_key_bias_does_not_reach_the_rows_past_the_end(device, by_token):
    qkv, bias = make_qkv(device, (1, 2), 5, 32, kv_heads=1), torch.full((1, 1, 1, 32), 200.0, device=device)
    indices = torch.zeros(5 if by_token else 1, 1, dtype=torch.int32, device=device)
    check_attention(*qkv, bias=bias, layout=from_indices(indices, 128, key_blocks=1, by_token=by_token))


def test_alibi_by_token(device):
    (q, k, v), slopes = make_qkv(device, (1, 2), 9, 40, kv_heads=1, dtype=torch.float32), torch.rand(2, device=device)
    options = {"bias": pullback.ALiBi(slopes), "layout": drawn(device, (1, 1), 9, 40, by_token=True)}
    torch.testing.assert_close(pullback.attention(q, k, v, **options), formula(q, k, v, **options)[0])


@pytest.mark.parametrize("by_token", [False, True])
def test_packed_sequences(device, by_token):
    queries, keys = ([11, 0, 4] if by_token else [70, 0, 21]), [40, 5, 18]
    q, k, v = (x[0].transpose(0, 1) for x in make_qkv(device, (1, 2), sum(queries), sum(keys), kv_heads=1))
    layout = drawn(device, (3, 1), max(queries), max(keys), by_token=by_token)
    check_varlen(q, k, v, queries, keys, layout=layout, causal=True, with_lse=True)


def test_blocks_that_nobody_chose_may_hold_anything(kernel_device):
    q, k, v = (x.requires_grad_() for x in make_qkv(kernel_device, (1, 1), 32, 48))
    k.data[..., 16:32, :] = v.data[..., 16:32, :] = math.nan
    layout = from_indices(torch.tensor([[0, 2], [2, -1]], device=kernel_device), 16, key_blocks=3)
    out = pullback.attention(q, k, v, layout=layout)
    dq, dk, dv = torch.autograd.grad(out.sum(), (q, k, v))
    assert out.isfinite().all() and dq.isfinite().all()
    assert not dk[..., :16, :].isnan().any() and not dv[..., 32:, :].isnan().any()


# On the sm90 backend.


@pytest.mark.parametrize(("size", "block"), [(128, 64), (64, 128), *sweep([64, 64], [128, 128])])
def test_sm90_walks_the_lists(kernel_device, on_sm90, size, block):
    """Both last blocks are short: at 128, by more than a step."""
    queries, keys = 2 * block + 5, 3 * block + 7
    layout = drawn(kernel_device, (2, 1), queries, keys, block)
    check_attention(*make_qkv(kernel_device, (2, 2), queries, keys, size, kv_heads=1), layout=layout, with_lse=True)
    assert on_sm90[-3:] == ["fwd", "bwd_dq", "bwd_dkdv"]


@pytest.mark.slow
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("batch", [(2, 3, 2), *sweep((3, 1), ())], ids=str)
def test_sm90_with_every_option(kernel_device, on_sm90, batch, block):
    queries, keys = block + 9, 2 * block + 64
    q, k, v = make_qkv(kernel_device, (2, 3, 2), queries, keys, 32)
    mask, bias = torch.rand(3, 1, 1, keys, device=kernel_device) < 0.8, torch.randn(2, 1, keys, device=kernel_device)
    mask[0, ..., block:] = False
    options = {"layout": drawn(kernel_device, batch, queries, keys, block), "window": (block + 70, 3), "dropout": 0.2}
    check_attention(q, k, v, bias=bias + 200, mask=mask, **options)


@pytest.mark.parametrize("block", [64, *sweep(128)])
def test_sm90_with_empty_lists_and_blocks_that_nobody_chose(kernel_device, on_sm90, block):
    q, k, v = make_qkv(kernel_device, (1, 1), 2 * block, 3 * block)
    layout = from_indices(torch.tensor([[2, 0], [-1, -1]], device=kernel_device), block, key_blocks=3)
    check_attention(q, k, v, layout=layout)
    clean = step((q, k, v), layout)
    k[..., block : 2 * block, :] = v[..., block : 2 * block, :] = math.nan
    torch.testing.assert_close(step((q, k, v), layout), clean, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [64, 128])
def test_sm90_serves_a_call_that_fills_the_gpu_and_repeats_its_bits(sm90_launches, block):
    qkv = make_qkv("cuda", (4, 8), 2000, size=128, dtype=torch.bfloat16)
    layout = drawn("cuda", (4, 8), 2000, 2000, block, length=12)
    check_attention(*qkv, layout=layout)
    assert sm90_launches[-3:] == ["fwd", "bwd_dq", "bwd_dkdv"]
    torch.testing.assert_close(step(qkv, layout), step(qkv, layout), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batch", "kv_heads", "lists", "backends"),
    [
        (1, 12, (12, 512, 64), ["sm90", "sm90"]),
        (1, 12, (12, 512, 4), ["triton", "triton"]),
        (1, 12, (12, 512, 16), ["sm90", "triton"]),
        (4, 4, (12, 512, 64), ["sm90", "triton"]),
        (4, 4, (4, 512, 64), ["sm90", "sm90"]),
    ],
    ids=["video", "short lists", "a list could outlast the rest", "a group's heads differ", "grouped heads"],
)
def test_which_selections_sm90_gets(pretend_gpu, batch, kv_heads, lists, backends):
    pretend_gpu("sm_90")
    q, k = (torch.empty(batch, own, 2**15, 128, device="meta").half().requires_grad_() for own in (12, kv_heads))
    layout = from_indices(torch.empty(lists, dtype=torch.int32, device="meta"), 64, key_blocks=512)
    assert [own.backend for own in pullback.explain(pullback.attention, q, k, k, layout=layout)] == backends


def test_long_inverted_lists_start_first():
    pytest.importorskip("triton")
    from pullback.ops.attention.sm90.selection import long_first

    records = torch.zeros(2, 4, selection_schedule.COUNT + 1, dtype=torch.int32)
    records[..., -1] = torch.tensor([[1, 1, 2, 1], [1, 9, 0, 1]])
    order = long_first(records, (1, 2, 2), (0, records.stride(0), 0))
    assert order.tolist() == [5, 13, *(number for number in range(16) if number % 8 != 5)]


# The inverted lists.


@pytest.mark.parametrize("seed", range(12))
def test_inverted_lists_hold_each_choice_once_in_parts_of_bounded_length(seed):
    torch.manual_seed(seed)
    group, tiles, rows, key_blocks = 1 + seed % 2, 1 + seed // 2 % 2, 300, 9
    indices = torch.randint(-1, key_blocks, (2 * group, rows, 3))
    indices[..., : seed % 3] = 0
    lists, tiling = as_lists(indices, None, key_blocks), selection_schedule.Tiling(key_blocks, 64, 64 // tiles, 64, 32)
    split = selection_schedule.split_for(lists.shape, group, 2, tiling, Gpu("cuda", 90, 0, 132))._replace(
        most_entries=(most := 40 + 20 * seed), room=2 * tiles * group * rows * 3 // most
    )
    records, entries = selection_schedule.schedule_by_key(lists, tiling, split)
    found = torch.zeros(len(lists), rows, key_blocks * tiles, dtype=torch.int64)
    for head, own in enumerate(records.tolist()):
        for work, (first, steps, part, parts, start, count) in enumerate(own):
            if parts:
                assert count <= most and steps == max(2 * count, 1) and part < parts
                assert (parts > 1) == (work < split.room) and own[work - part][2:5] == [0, parts, start]
                found[head, entries.flatten()[first : first + count], start // tiling.tile] += 1
    assert torch.equal(found, as_blocks(lists, key_blocks).repeat_interleave(tiles, -1).long())


@pytest.mark.parametrize("length", [2**15, 10 * 2**15])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_block_that_all_choose_is_shared_among_the_sms_in_linear_memory(length, rows):
    tiling, heads, sms = selection_schedule.Tiling(length // 64, 64, 64, rows, 32), 4, 132
    split = selection_schedule.split_for((length // rows, 16), 1, heads, tiling, Gpu("cuda", 90, 0, sms))
    assert split.most_entries <= heads * 16 * (length // rows) / (4 * sms)
    assert split.room <= length // 64 and split.most_parts <= 17


# Errors.


@pytest.mark.parametrize(
    ("lists", "counts"), [([0, 9], None), ([0, 4], None), ([-2, 1], None), ([0, 2**40], 2), ([0], 2)]
)
def test_an_index_out_of_range(device, lists, counts):
    counts = counts and torch.full((4,), counts, device=device)
    with pytest.raises(ValueError, match=f"indices must be -1 to 3, and any counts 0 to {len(lists)}"):
        mean_key(device, lists, counts=counts)  # on a GPU its backward raises


@pytest.mark.real_plans
def test_on_a_gpu_a_bad_index_gives_nan_and_then_an_error(kernel_device, monkeypatch):
    monkeypatch.setattr("pullback.ops.attention.common.late_checks.is_on_host", lambda lists: False)
    qkv, indices = (
        make_qkv(kernel_device, (1, 2), 32, 64),
        torch.zeros(2, 2, 2, dtype=torch.int32, device=kernel_device),
    )
    layout = from_indices(indices, 16, key_blocks=4)
    good = pullback.attention(*qkv, layout=layout)
    indices[1, 0, 1] = 9
    assert pullback.attention(*qkv, layout=layout).isnan().all()
    indices.zero_()
    with pytest.raises(ValueError, match=r"reshape\(-1, 2, 2\)\[1, 0\] is not\. That was in an earlier call"):
        pullback.attention(*qkv, layout=layout)
    assert torch.equal(pullback.attention(*qkv, layout=layout), good)


GOOD = {"indices": torch.zeros(2, 4, 2, 3, dtype=torch.int64), "block_size": 16, "key_blocks": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [[0]]}, "indices must be a tensor"),
        ({"indices": torch.zeros(2, 3)}, "indices must be int32 or int64"),
        ({"indices": torch.zeros(2, 0).long()}, "with k above 0"),
        ({"indices": torch.zeros(1, 3).long()}, "have all 2 lists"),
        ({"indices": torch.zeros(3, 2, 3).long()}, r"must broadcast to \[2, 4, 2, k\] \(or with 2 heads\)"),
        ({"indices": torch.zeros(2, 3, device="meta").long()}, "indices must be on the queries' device"),
        ({"block_size": 48}, "block_size must be 16, 32, 64 or 128"),
        ({"key_blocks": 4}, "key_blocks must be 3, for 40 keys"),
        ({"key_blocks": 2**23}, "must span at most"),
        ({"counts": torch.zeros(2, 4).long()}, r"counts must be \[2, 4, 2\]"),
        ({"indices": torch.zeros(4, 20, 3).long(), "by_token": True}, "must have 1 head or k's 2"),
        ({"indices": torch.zeros(2, 3).long(), "by_token": True}, r"must broadcast to \[2, 2, 20, k\], and"),
        ({"indices": torch.zeros(20, 3).long()}, "A list for each query needs by_token=True"),
        ({"by_token": 1}, "by_token must be a bool"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pullback.attention(*make_qkv("cpu", (2, 4), 20, 40, kv_heads=2), layout=from_indices(**GOOD | change))


def test_what_takes_no_selection_says_so():
    q = torch.zeros(1, 1, 16, 16)
    with pytest.raises(TypeError, match="only attention takes blocks chosen on the device"):
        pullback.sparse_matmul(q, q, drawn("cpu", (1,), 16, 16), "sdd")
    with pytest.raises(NotImplementedError, match="by_token takes no RelativeBias"):
        layout = drawn("cpu", (1,), 16, 16, by_token=True)
        pullback.attention(q, q, q, bias=pullback.RelativeBias(torch.zeros(31)), layout=layout)


# With torch's tools.


def step(qkv, layout, attend=pullback.attention):
    qkv = [x.detach().requires_grad_() for x in qkv]
    out = attend(*qkv, layout=layout)
    return out, *torch.autograd.grad(out, qkv, torch.ones_like(out))


@pytest.mark.real_plans
def test_a_warm_call_reads_its_own_indices_and_so_does_its_backward(kernel_device):
    qkv = make_qkv(kernel_device, (1, 1), 48, dtype=torch.float32)
    for _ in range(3):
        layout = drawn(kernel_device, (1,), 48, 48, length=2)
        expected = step(qkv, layout, lambda *qkv, layout: formula(*qkv, layout=layout)[0])

        def attend_and_overwrite(*qkv, layout):
            out = pullback.attention(*qkv, layout=layout)
            layout.indices.fill_(-1)
            return out

        torch.testing.assert_close(step(qkv, layout, attend_and_overwrite), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("by_token", [False, True])
def test_choosing_and_attending_compile_whole(device, by_token, fresh_compiler):
    def attend(q, k, v, layout):
        return pullback.attention(q, k, v, layout=pullback.select_blocks(q, k, 16, 2, causal=True, by_token=by_token))

    qkv = make_qkv(device, (1, 2), 7, 60, kv_heads=1, dtype=torch.float32)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(qkv, None, compiled), step(qkv, None, attend))


def test_transforms_and_export():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, indices):
            return pullback.attention(q, k, v, layout=from_indices(indices, 16, key_blocks=2))

    qkv, indices = make_qkv("cpu", (3, 1), 20, size=2, dtype=torch.float64), drawn("cpu", (3, 1), 20, 20).indices
    torch.testing.assert_close(torch.vmap(Attend())(*qkv, indices), expected := Attend()(*qkv, indices))
    exported = torch.export.export(Attend(), (*qkv, indices.flip(0))).module()
    torch.testing.assert_close(exported(*qkv, indices), expected)
    assert torch.autograd.gradgradcheck(Attend(), (*(x[:1].requires_grad_() for x in qkv), indices[:1]), fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("by_token", [False, True])
def test_a_graph_replays_the_new_selection(by_token):
    qkv = make_qkv("cuda", (2, 8), 1024, size=64, kv_heads=2)
    layout, other = (drawn("cuda", (2, 2), 1024, 1024, 64, by_token=by_token) for _ in range(2))
    step(qkv, layout)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(qkv, layout)
    layout.indices.copy_(other.indices)
    graph.replay()
    torch.testing.assert_close(results, step(qkv, other), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [16, 64, 128])
@pytest.mark.parametrize("by_token", [False, True])
def test_real_sizes(block, by_token):
    qkv = make_qkv("cuda", (1, 16), 4000, size=128, kv_heads=1 if by_token else 4, dtype=torch.bfloat16)
    layout = drawn("cuda", (1, 1 if by_token else 16), 4000, 4000, block, 4, by_token)
    check_attention(*qkv, layout=layout, causal=by_token, allow_rounded_out=True)

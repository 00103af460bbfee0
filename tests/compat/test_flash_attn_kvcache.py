import math

import pytest
import torch
from oracle import assert_accurate, formula
from torch.utils._python_dispatch import TorchDispatchMode

import pullback
from pullback.compat.flash_attn import _cache_layout, flash_attn_with_kvcache

B, H, HKV, D = 3, 4, 2, 16
PAGES = [[7, 2, 9, 0], [4, -1, 99, -1], [1, 8, 5, -1]]  # of 12 slots


def places_of(arguments, sequence, positions):
    slots, table = arguments["k_cache"].shape[1], arguments.get("block_table")
    if table is not None:
        return table[sequence][positions // slots].long(), positions % slots
    return int(arguments.get("cache_batch_idx", range(B))[sequence]), positions


def span_of(arguments, sequence):
    filled = arguments.get("cache_seqlens", arguments["k_cache"].shape[1])
    start = arguments.get("cache_leftpad", [0] * B)[sequence]
    return int(start), filled if isinstance(filled, int) else int(filled[sequence])


def make_arguments(device, queries=1, new=1, cache=(B, 48), slopes=None, pairs=0, dtype=torch.float16, **options):
    """The caches hold NaN wherever no sequence has a key."""
    shapes = {"q": (B, queries, H, D)} | (dict.fromkeys("kv", (B, new, HKV, D)) if new else {})
    arguments = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    for name, value in options.items():
        arguments[name] = torch.tensor(value, device=device, dtype=torch.int32) if isinstance(value, list) else value
    if slopes:
        arguments["alibi_slopes"] = torch.rand(slopes, device=device) / 4
    if pairs:
        angles = 7 * torch.rand(48, pairs, device=device)
        arguments |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
    both = torch.full((*cache, 2, HKV, D), math.nan, device=device, dtype=dtype)
    arguments["k_cache"], arguments["v_cache"] = both.unbind(2)
    for sequence in range(B):
        places = places_of(arguments, sequence, torch.arange(*span_of(arguments, sequence), device=device))
        both[places] = torch.randn_like(both[places])
    return arguments


def rotated(x, positions, arguments):
    if "rotary_cos" not in arguments:
        return x
    turns = torch.complex(*(arguments[name].double()[positions, None] for name in ("rotary_cos", "rotary_sin")))
    pairs, result = torch.arange(turns.shape[-1], device=x.device), x.double().clone()
    real, imaginary = (
        (2 * pairs, 2 * pairs + 1) if arguments.get("rotary_interleaved", True) else (pairs, pairs + len(pairs))
    )
    turned = torch.complex(result[..., real], result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)


def one_at_a_time(arguments, dtype):
    """The output, the log-sum-exp and both caches."""
    q, caches, results = arguments["q"], [arguments[name].to(dtype, copy=True) for name in ("k_cache", "v_cache")], []
    causal, window = (
        arguments.get("causal", False),
        [own if own >= 0 else None for own in arguments.get("window_size", (-1, -1))],
    )
    slopes = arguments.get("alibi_slopes", torch.zeros(H, device=q.device)).expand(B, H)
    for sequence in range(B):
        (start, filled), new = span_of(arguments, sequence), arguments["k"].shape[1] if "k" in arguments else 0
        positions, steps = torch.arange(start, filled + new, device=q.device), torch.arange(q.shape[1], device=q.device)
        if new:
            places = places_of(arguments, sequence, positions[-new:])
            caches[0][places] = rotated(arguments["k"][sequence].to(dtype), positions[-new:], arguments)
            caches[1][places] = arguments["v"][sequence].to(dtype)
        own = rotated(q[sequence].to(dtype), filled + steps * (causal or window != [None, None]), arguments)
        qkv = [
            x.transpose(0, 1) for x in (own, *(cache[places_of(arguments, sequence, positions)] for cache in caches))
        ]
        bias = -slopes[sequence, :, None, None] * (steps[:, None] + filled + new - len(steps) - positions).abs()
        scale, softcap = arguments.get("softmax_scale"), arguments.get("softcap")
        results.append(formula(*qkv, bias=bias, causal=causal, window=window, scale=scale, softcap=softcap))
    out, lse = (torch.stack(own) for own in zip(*results, strict=True))
    return out.transpose(1, 2), lse, *caches


def check(arguments, function=flash_attn_with_kvcache):
    expected = [one_at_a_time(arguments, dtype) for dtype in (arguments["q"].dtype, torch.float64)]
    ours = *function(**arguments, return_softmax_lse=True), arguments["k_cache"], arguments["v_cache"]
    for name, *compared in zip(("out", "lse", "k_cache", "v_cache"), ours, *expected, strict=True):
        assert torch.equal(compared[0].isnan(), compared[2].isnan()), name
        assert_accurate(name, *(x.nan_to_num(0, math.inf, -math.inf) for x in compared))


UNEVEN = {"cache_seqlens": [40, 0, 25]}
PAGED = {"cache": (10, 12), "block_table": PAGES}
CASES = {
    "whole cache": {"new": 0, "queries": 3, "causal": True},
    "one length": {"cache_seqlens": 33, "queries": 5, "new": 5, "causal": True, "slopes": (B, H), "cache": (5, 48)},
    "nothing cached": {"cache_seqlens": 0, "new": 0},
    "decoding": UNEVEN | {"softmax_scale": 0.4, "softcap": 2.0, "slopes": (H,)},
    "to the last slot": UNEVEN | {"queries": 8, "new": 8, "causal": True, "slopes": (B, H), "dtype": torch.bfloat16},
    "fewer keys than queries": {"cache_seqlens": [40, 0, 7], "queries": 20, "new": 0, "causal": True},
    "window": UNEVEN | {"queries": 6, "new": 2, "window_size": (9, 2)},
    "batch index": UNEVEN | {"cache_batch_idx": [4, 0, 2], "cache": (5, 48), "queries": 3, "new": 3, "causal": True},
    "shared row": {"cache_seqlens": 20, "cache_batch_idx": [1, 1, 0], "cache": (2, 48), "new": 0},
    "left padding": UNEVEN | {"cache_leftpad": [7, 0, 25], "queries": 3, "new": 3, "causal": True, "slopes": (H,)},
    "left padding, one length": {"cache_seqlens": 30, "cache_leftpad": [0, 29, 11], "cache_batch_idx": [2, 0, 1]},
    "paged": PAGED | {"cache_seqlens": [33, 0, 22], "queries": 6, "new": 6, "causal": True, "window_size": (15, 0)},
    "paged, one length": PAGED | {"cache_seqlens": 11},
    "paged, left padding": PAGED | {"cache_seqlens": [47, 11, 24], "cache_leftpad": [13, 0, 5]},
    "rotary": UNEVEN | {"pairs": 8, "queries": 4, "new": 4, "causal": True, "cache_leftpad": [3, 0, 9]},
    "rotary halves": PAGED
    | UNEVEN
    | {"pairs": 4, "queries": 4, "new": 2, "window_size": (9, -1), "rotary_interleaved": False},
    "rotary at one position": {"cache_seqlens": 9, "pairs": 4, "queries": 4, "new": 4},
}


@pytest.fixture
def unreadable(monkeypatch):
    """Indices on the CPU are treated as those on a GPU are."""
    monkeypatch.setattr(_cache_layout, "can_read", lambda tensor: False)


@pytest.mark.parametrize("case", CASES)
def test_matches_each_sequence_alone(device, case):
    check(make_arguments(device, **CASES[case]))


@pytest.mark.parametrize("queries", [1, 3])
def test_split_kv(kernel_device, monkeypatch, queries):
    asked = []
    monkeypatch.setattr("pullback.ops.attention.triton.fwd.splits_for", lambda *own: asked.append(own) or 3)
    sequences = {"cache_seqlens": [200, 3, 299], "cache_leftpad": [70, 0, 1], "cache": (B, 300)}
    check(make_arguments(kernel_device, queries, dtype=torch.float32, causal=True, slopes=(B, H), **sequences))
    assert asked


def test_a_cache_with_its_heads_first(device):
    arguments = make_arguments(device, **CASES["window"])
    check(
        arguments
        | {name: arguments[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ("k_cache", "v_cache")}
    )


@pytest.mark.real_plans
@pytest.mark.parametrize("filled", [14, [14, 0, 30]], ids=["int", "tensor"])
def test_decoding_loop(kernel_device, filled):
    arguments = make_arguments(kernel_device, cache_seqlens=filled, causal=True, pairs=8)
    for _ in range(8):
        check(arguments)
        arguments |= {name: torch.randn_like(arguments[name]) for name in "qkv"}
        arguments["cache_seqlens"] += 1


@pytest.mark.parametrize("case", ["one length", "rotary halves"])
def test_compiles_to_one_graph(fresh_compiler, case):
    check(
        make_arguments("cpu", **CASES[case]),
        torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"),
    )


@pytest.mark.parametrize("case", ["batch index", "paged, left padding", "rotary"])
def test_reads_no_value_on_the_host(unreadable, case):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in operator.tags and "nonzero" not in str(operator)
            return operator(*args, **kwargs or {})

    def watched(**arguments):
        with Watching():
            return flash_attn_with_kvcache(**arguments)

    check(make_arguments("cpu", **CASES[case]), watched)


def test_attends_to_the_cache_in_place(monkeypatch):
    arguments, seen = make_arguments("cpu", cache_seqlens=30, cache_leftpad=[0, 29, 11]), []
    run = pullback.compat.flash_attn._arguments.run
    monkeypatch.setattr("pullback.compat.flash_attn._arguments.run", lambda *own: seen.append(own[0]) or run(*own))
    flash_attn_with_kvcache(**arguments)
    assert seen[0].k.data_ptr() == arguments["k_cache"].data_ptr()


def bits_of(arguments):
    return [arguments[name].view(torch.int16).tolist() for name in ("k_cache", "v_cache")]


def test_explain_writes_nothing():
    before = bits_of(arguments := make_arguments("cpu", **CASES["decoding"]))
    assert len(pullback.explain(flash_attn_with_kvcache, **arguments)) == 1
    assert bits_of(arguments) == before


OUT_OF_BOUNDS = [
    ("decoding", "cache_seqlens", [40, 48, 25]),
    ("decoding", "cache_seqlens", [40, -1, 25]),
    ("batch index", "cache_batch_idx", [4, 5, 2]),
    ("batch index", "cache_batch_idx", [4, -1, 2]),
    ("left padding", "cache_leftpad", [7, 1, 25]),
    ("left padding", "cache_leftpad", [-1, 0, 25]),
    ("paged", "block_table", [[7, 2, 9, 10], *PAGES[1:]]),
    ("paged", "block_table", [[-1, 2, 9, 0], *PAGES[1:]]),
    ("paged", "cache_seqlens", [2**62, 0, 22]),
    ("rotary", "cache_seqlens", [45, 0, 25]),
]


@pytest.mark.parametrize(("case", "name", "values"), OUT_OF_BOUNDS)
def test_an_index_out_of_bounds_raises(case, name, values):
    before = bits_of(arguments := make_arguments("cpu", **CASES[case]))
    with pytest.raises(ValueError, match=f"{name} must be 0 to"):
        flash_attn_with_kvcache(**arguments | {name: torch.tensor(values)})
    assert bits_of(arguments) == before


@pytest.mark.parametrize(("case", "name", "values"), OUT_OF_BOUNDS)
def test_an_unread_index_out_of_bounds_gives_nan(device, unreadable, case, name, values):
    before = bits_of(arguments := make_arguments(device, **CASES[case]))
    assert flash_attn_with_kvcache(**arguments | {name: torch.tensor(values, device=device)}).isnan().all()
    assert bits_of(arguments) == before


def ones(*shape):
    return torch.ones(shape, dtype=torch.float16)


ERRORS = {
    "k and v must be given together": {"v": None},
    "cache_seqlens must be given with k": {"cache_seqlens": None},
    "cache_seqlens must be 0 to 47": {"cache_seqlens": 48},
    "cache_seqlens must be an int": {"cache_seqlens": 2.0},
    r"cache_seqlens must be \[3\]": {"cache_seqlens": torch.tensor([1, 2])},
    "cache_leftpad must be int32": {"cache_leftpad": ones(B)},
    "cache_leftpad must be on q's device": {"cache_leftpad": torch.ones(B, dtype=torch.int32, device="meta")},
    r"v must be \[3, 1, 2, 16\]": {"v": ones(B, 2, HKV, D)},
    "k must have at most the 48": {"k": ones(B, 49, HKV, D), "v": ones(B, 49, HKV, D)},
    "v must have q's dtype": {"v": ones(B, 1, HKV, D).float()},
    "v_cache must be a tensor": {"v_cache": None},
    "v_cache must not be an expanded": {"v_cache": ones(1, 48, HKV, D).expand(B, -1, -1, -1)},
    "3 heads a multiple of Hkv": {"q": ones(B, 1, 3, D)},
    "k_cache must have a row for each": {"k_cache": ones(2, 48, HKV, D), "v_cache": ones(2, 48, HKV, D)},
    r"block_table must be \[3, pages\]": {"block_table": torch.tensor([0, 1, 2])},
    "cache_batch_idx must be None": {"block_table": torch.tensor(PAGES), "cache_batch_idx": torch.arange(B)},
    "rotary_cos and rotary_sin must be given together": {"rotary_cos": ones(48, 8)},
    "rotary_cos and rotary_sin must both be": {"rotary_cos": ones(48, 9), "rotary_sin": ones(48, 9)},
    "rows of rotary_cos": {"rotary_cos": ones(40, 8), "rotary_sin": ones(40, 8)},
    "alibi_slopes must be": {"alibi_slopes": ones(3)},
    "window_size must be": {"window_size": 3},
    "softcap must be": {"softcap": math.inf},
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_comes_before_any_write(message):
    before = bits_of(arguments := make_arguments("cpu", **UNEVEN))
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(**arguments | ERRORS[message])
    assert bits_of(arguments) == before

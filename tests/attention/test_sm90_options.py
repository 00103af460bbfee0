"""The sm90 kernel's options and configs, at sizes that the interpreter can run too."""

import itertools
import math
import random

import meta_launches
import pytest
import torch
from oracle import check_attention, make_qkv, padding_mask
from tiers import sweep

import pullback
from pullback.ops.attention.dispatch import DISPATCHER

pytest.importorskip("triton")

from pullback.ops.attention.sm90 import backend, heuristics
from pullback.ops.attention.sm90.tuned import TUNED

ALL = ["fwd", "bwd_dq", "bwd_dkdv"]


@pytest.fixture
def randn(kernel_device):
    return lambda *shape, dtype=torch.float16: torch.randn(shape, device=kernel_device).to(dtype)


def test_a_float32_bias_with_dropout(kernel_device, randn, on_sm90):
    qkv, mask = make_qkv(kernel_device, (3, 1), 70, 75, size=32), padding_mask(kernel_device, [75, 66, 3], 75)
    check_attention(*qkv, bias=randn(70, 75, dtype=torch.float32), mask=mask, dropout=0.3)
    assert on_sm90[-3:] == ALL


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float16, {}), *sweep([torch.float32, {"window": (70, 3)}], [torch.float16, {"dropout": 0.2}])],
    ids=str,
)
def test_a_full_bias(kernel_device, randn, on_sm90, dtype, options):
    """Its gradient is written where whole steps are padding, or lie outside the window."""
    qkv, mask = make_qkv(kernel_device, (2, 2), 70, 200, 40, kv_heads=1), padding_mask(kernel_device, [200, 9], 200)
    check_attention(*qkv, bias=randn(2, 2, 70, 200, dtype=dtype), mask=mask, **options)
    assert on_sm90[-3:] == ALL


@pytest.mark.parametrize("size", [200, *sweep(256)])
def test_the_widest_heads_take_dv_and_dk_apart(kernel_device, randn, on_sm90, size):
    qkv, mask = make_qkv(kernel_device, (2, 2), 70, 75, size, kv_heads=1), padding_mask(kernel_device, [75, 9], 75)
    check_attention(*qkv, bias=randn(2, 1, 1, 75), mask=mask, causal=True)
    assert on_sm90[-4:] == [*ALL, "bwd_dkdv"]


@pytest.mark.parametrize("offset", [255, *sweep(-257), -1e9])
def test_rows_with_a_small_and_a_large_max(kernel_device, randn, on_sm90, offset):
    bias = randn(70, 75, dtype=torch.float32) * (offset > -1e9)
    bias[3::7] += offset
    q, k, v = make_qkv(kernel_device, (2, 1), 70, 75)
    q[..., 3::7, :] *= offset > -1e9  # float32 would round those scores away
    check_attention(q, k, v, bias=bias)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "kind", [own for own in TUNED if not (own.is_varlen or own.block)], ids=lambda own: f"{own.width}, {own}"
)
def test_every_tuned_config(kernel_device, randn, on_sm90, kind):
    shape = {"key-only": (3, 1, 1, 136), "shared": (70, 136), "full": (3, 1, 70, 136)}.get(kind.bias)
    bias = shape and randn(*shape, dtype=torch.float32 if kind.bias_bytes == 4 else torch.float16)
    qkv, mask = make_qkv(kernel_device, (3, 1), 70, 136, kind.width), padding_mask(kernel_device, [136, 66, 9], 136)
    for choice in {0, -any(len(own) > 1 for own in TUNED[kind].values())}:
        with DISPATCHER.override("sm90", backend.nth_config(choice)):
            check_attention(*qkv, bias=bias, mask=mask, dropout=0.1 * kind.has_dropout)


@pytest.mark.slow
def test_grouped_heads_with_dropout(kernel_device, randn, on_sm90):
    qkv = make_qkv(kernel_device, (2, 4), 70, 130, size=64, kv_heads=2)
    check_attention(*qkv, bias=randn(2, 2, 1, 130), causal=True, dropout=0.2, with_lse=True)
    assert on_sm90[-3:] == ALL


@pytest.mark.slow
def test_either_backend_may_run_either_pass_under_dropout(kernel_device, randn, on_sm90):
    leaves = [x.requires_grad_() for x in (*make_qkv(kernel_device, (2, 2), 40, size=32), randn(2, 40, 40))]
    dout, results = randn(2, 2, 40, 32), []
    for forward, backward in itertools.product(("triton", "sm90"), repeat=2):
        torch.manual_seed(1)
        with DISPATCHER.override(forward):
            out = pullback.attention(*leaves[:3], bias=leaves[3], dropout=0.5)
        with DISPATCHER.override(backward):
            results.append([out, *torch.autograd.grad(out, leaves, dout)])
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=4e-3, atol=4e-3)


@pytest.mark.slow
def test_nan_in_a_float32_bias_behind_a_key_mask(kernel_device, randn, on_sm90):
    qkv, bias, mask = make_qkv(kernel_device, (3, 1), 70, size=32), randn(70, 70, dtype=torch.float32), randn(70) < 1
    bias[0], bias[1] = -math.inf, torch.finfo(torch.float32).min

    def step():
        leaves = [x.detach().requires_grad_() for x in (*qkv, bias)]
        out = pullback.attention(*leaves[:3], bias=leaves[3], mask=mask)
        return out, *torch.autograd.grad(out, leaves, qkv[0])

    expected = step()
    assert expected[0][:, :, 0].eq(0).all()
    torch.testing.assert_close(expected[0][:, :, 1], qkv[2][:, :, mask].float().mean(2).half())
    bias[:, ~mask] = math.nan
    torch.testing.assert_close(step(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, *sweep(0.1)])
@pytest.mark.parametrize("bias", [torch.float32, *sweep(torch.float16, None)], ids=str)
@pytest.mark.parametrize("size", [32, *sweep(64, 128)])
def test_every_candidate(kernel_device, randn, on_sm90, size, bias, dropout):
    """The pipelines wrap around, and the last batch group is not whole."""
    shape = {"size": size, "biases": ["shared"] * bool(bias), "bias_dtype": bias, "dropout": dropout}
    call = meta_launches.attention_call(**shape)
    candidates = {kernel: heuristics.candidates(call, kernel) for kernel in ALL}
    assert all(candidates.values())
    qkv, mask = make_qkv(kernel_device, (3, 1), 200, 270, size), padding_mask(kernel_device, [270, 131, 257], 270)
    for number in range(max(map(len, candidates.values()))):
        configs = {kernel: own[number % len(own)] for kernel, own in candidates.items()}
        with DISPATCHER.override("sm90", lambda *_, configs=configs: configs):
            check_attention(*qkv, bias=bias and randn(200, 270, dtype=bias), mask=mask, dropout=dropout)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *sweep(*range(1, 16))])
def test_random_cases(kernel_device, randn, on_sm90, seed):
    pick = random.Random(seed).choice
    batch, kv_heads, group = pick([2, 3]), pick([1, 2]), pick([1, 2])
    queries, keys, size = pick([2, 63, 200]), pick([2, 64, 129]), pick([8, 32, 40, 64, 104, 128])
    qkv = make_qkv(kernel_device, (batch, kv_heads * group), queries, keys, size, kv_heads=kv_heads)
    pair = randn(pick([1, kv_heads * group]), queries, keys, dtype=pick([torch.float16, torch.float32]))
    options = {"causal": pick([False, True, "top-left"]), "window": pick([None, (70, None), (0, 1)])}
    options |= {"mask": pick([None, randn(batch, 1, 1, keys) < 1]), "dropout": pick([0.0, 0.2])}
    biases = pick([(), (pair,), (pair,)]) + pick([(), (randn(kv_heads, 1, keys),)])
    with DISPATCHER.override("sm90", backend.nth_config(pick([0, -1]))):
        check_attention(*qkv, bias=biases, with_lse=True, allow_rounded_out=True, **options)
    assert on_sm90[-3:] == ALL


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would hang a GPU")
def test_the_interpreter_finds_a_slot_that_is_never_released(kernel_device, on_sm90, monkeypatch):
    monkeypatch.setattr("pullback.ops.attention.sm90.consumers.consumer_release", lambda *_: None)
    with pytest.raises(Exception, match="every warp group waits for another"):
        pullback.attention(*make_qkv(kernel_device, (1,), 8, 400, size=128))

"""Which backend a call gets, and why not a faster one. None of this needs a GPU."""

import pytest
import torch

import pullback
from pullback.ops.attention import reference
from pullback.ops.attention.call import Call
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.runtime import selftest

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def h100(pretend_gpu):
    pretend_gpu("sm_90")


def meta(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad and dtype.is_floating_point)


def explain(batch=(16, 8), length=1024, size=128, dtype=torch.bfloat16, **options):
    q, k, v = (options.pop(name, meta(*batch, length, size, dtype=dtype)) for name in "qkv")
    return [own for own in pullback.explain(pullback.attention, q, k, v, **options) if "pack_mask" not in own.operation]


def backends(**arguments):
    return [route.backend for route in explain(**arguments)]


PADDING = meta(16, 1, 1, 1024, dtype=torch.bool)
SHARED = meta(8, 1024, 1024)
ON_SM90 = {
    "causal": {"causal": True},
    "window and padding": {"window": (200, 0), "mask": PADDING, "scale": 0.3},
    "key bias": {"bias": meta(16, 8, 1, 1024, dtype=torch.float32), "causal": True},
    "t5": {"size": 64, "bias": SHARED, "mask": PADDING},
    "t5 in training": {"size": 64, "bias": SHARED.float(), "mask": PADDING, "dropout": 0.1},
    "full bias": {"size": 64, "bias": meta(16, 8, 1024, 1024)},
    "dit": {"size": 72},
    "triangle": {"batch": (1, 384, 4), "length": 384, "size": 32, "bias": meta(1, 1, 4, 384, 384)},
}
REFUSED = {
    "support softcap": {"softcap": 30.0},
    "no tuned config for heads of 128 with a key-only bias, and dropout": {"dropout": 0.1, "bias": meta(1024)},
    "support sinks": {"sinks": meta(8)},
    "support relative biases": {"bias": pullback.RelativeBias(meta(8, 2047))},
    "support ALiBi": {"bias": pullback.ALiBi(meta(8, grad=False))},
    "support per-query": {"mask": meta(1024, 1024, dtype=torch.bool)},
    "support block layouts": {"layout": pullback.BlockLayout.bigbird(1024, 64)},
    "float16 or bfloat16": {"dtype": torch.float32},
    "a multiple of 8": {"size": 100},
    "one head size": {"v": meta(16, 8, 1024, 64)},
    "no tuned config for heads of 32 with no bias": {"size": 32},
    "at most one bias": {"size": 64, "bias": (SHARED, SHARED)},
    "rows of a bias that is not shared contiguous": {"size": 64, "bias": meta(16, 8, 1024, 1024).mT},
    "must be 16- or 32-bit": {"size": 64, "bias": meta(8, 1024, 1024, dtype=torch.float64)},
    "no tuned config for heads of 128 with a shared 32-bit bias": {"bias": SHARED.float()},
    "no room for dropout": {"size": 256, "dropout": 0.1},
    r"must be [..., Hkv or 1, 1, Lk]": {"bias": meta(1024, 1)},
    "key compaction": {"length": 4096, "mask": meta(16, 1, 1, 4096, dtype=torch.bool)},
    "three batch and head axes": {"batch": (2, 4, 2, 8)},
    "rows of k contiguous": {"k": meta(1, 8, 1024, 128).expand(16, -1, -1, -1)},
    "rows of q contiguous": {"q": meta(16, 8, 1024, 136)[..., 1:129]},
    "more than 128 queries": {"batch": (512, 8), "length": 128},
    "pad heads of 192 to 256": {"size": 192},
    "GPU idle": {"batch": (1, 8), "causal": True},
}


@pytest.mark.parametrize("case", ON_SM90)
def test_large_calls_get_sm90(case):
    forward, backward = explain(**ON_SM90[case])
    assert (forward.backend, forward.kernels, forward.refusals) == ("sm90", ("pullback_attn_fwd_sm90",), {})
    assert backward.kernels == ("pullback_attn_bwd_dq_sm90", "pullback_attn_bwd_dkdv_sm90")


@pytest.mark.parametrize("reason", REFUSED)
def test_sm90_says_why_it_refuses(reason):
    routes = explain(**REFUSED[reason])
    assert [route.backend for route in routes] == ["triton"] * 2
    assert all(reason in route.refusals["sm90"] for route in routes), routes


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_other_gpus_get_triton(pretend_gpu, target):
    pretend_gpu(target)
    assert [(own.backend, own.refusals) for own in explain()] == [("triton", {"sm90": "it needs a Hopper GPU"})] * 2


@pytest.mark.parametrize(
    ("longest", "options", "reason"),
    [(4096, {}, ""), (4096, {"dropout": 0.1}, "no bias, mask or dropout"), (16384, {}, "over 4 times the mean length")],
)
def test_packed_sequences(longest, options, reason):
    q, cu_seqlens = meta(16384, 16, 128), torch.arange(0, 16385, 2048)
    routes = pullback.explain(pullback.attention_varlen, q, q, q, cu_seqlens, cu_seqlens, longest, longest, **options)
    assert [own.backend for own in routes] == ["triton" if reason else "sm90"] * 2
    assert all(reason in own.refusals.get("sm90", "") for own in routes)


def test_the_widest_heads_take_three_backward_kernels():
    names = [name.removeprefix("pullback_attn_") for own in explain(size=256) for name in own.kernels]
    assert names == ["fwd_sm90", "bwd_dq_sm90", "bwd_dkdv_sm90", "bwd_dkdv_sm90"]


def test_each_pass_chooses_alone(deterministic):
    forward, backward = explain(**ON_SM90["t5"])
    assert forward.backend == "sm90" and "not deterministic" in backward.refusals["sm90"]
    assert backward.kernels == ("pullback_attn_bwd_dq", "pullback_attn_bwd_dbias", "pullback_attn_bwd_dkdv")


def test_what_gets_pytorch(pretend_gpu):
    assert explain(dtype=torch.float64)[0].refusals["triton"] == "the tensors are float64"
    assert backends(length=0) == backends(dtype=torch.float64) == ["pytorch"] * 2
    pretend_gpu("sm_80")
    assert backends(size=512, dtype=torch.float32, bias=[meta(16, 8, 1024, 1024)] * 3) == ["triton"] * 2
    pretend_gpu("sm_89")
    assert backends(size=512) == ["triton"] * 2 and backends(size=512, dtype=torch.float32) == ["triton", "pytorch"]
    pretend_gpu("sm_75")
    assert backends(size=256, dtype=torch.float32) == ["triton", "pytorch"]


@pytest.mark.parametrize("backend", ["sm90", "triton"])
def test_a_feature_that_a_backend_does_not_list_is_refused(backend, monkeypatch):
    module = pytest.importorskip(f"pullback.ops.attention.{backend}.backend")
    assert set(Call._field_defaults) >= module.SUPPORTED
    monkeypatch.setattr(module, "SUPPORTED", module.SUPPORTED - {"left"})
    with DISPATCHER.override(backend, strict=False):
        assert backends() == [backend] * 2
        assert explain(window=(9, None))[0].refusals[backend] == "it does not support left"


def test_an_override_ignores_speed_but_not_support():
    with DISPATCHER.override("sm90"):
        assert backends(batch=(1, 1), length=16) == ["sm90"] * 2
        with pytest.raises(NotImplementedError, match="sent to the sm90 backend, but it does not support softcap"):
            explain(softcap=5.0)
    for backend in ("triton", "pytorch"):
        with DISPATCHER.override(backend):
            assert backends() == [backend] * 2
    with DISPATCHER.override("triton", config=lambda operation, *_: f"for the {operation}"):
        assert [route.config for route in explain()] == ["for the forward", "for the backward"]
    assert backends() == ["sm90"] * 2


def test_a_failed_self_test_turns_sm90_off(monkeypatch):
    monkeypatch.setattr(selftest, "is_trusted", lambda: False)
    monkeypatch.setattr(selftest, "_run", None)
    assert backends() == ["sm90"] * 2
    monkeypatch.setattr(selftest, "_stored", lambda file: selftest.Verdict("failed"))
    assert "self-test" in explain()[0].refusals["sm90"]


def test_triton_and_pytorch_have_every_feature():
    from pullback.ops.attention.triton import backend

    assert backend.SUPPORTED == reference.SUPPORTED == set(Call._field_defaults)
    assert len(torch.ops.pullback.attention_forward.default._schema.arguments) == len(Call._fields)


def test_a_feature_that_no_backend_lists_raises(monkeypatch):
    monkeypatch.setattr(reference, "SUPPORTED", reference.SUPPORTED - {"softcap"})
    with pytest.raises(NotImplementedError, match="no backend for this call supports softcap"):
        pullback.attention(*torch.randn(3, 1, 4, 8), softcap=2.0)


def test_split_kv_and_compaction_are_reported():
    decoding = explain(batch=(1, 8), length=65536, q=meta(1, 8, 1, 128))
    assert decoding[0].kernels == ("pullback_attn_fwd", "pullback_attn_fwd_combine")
    assert all(own.kernels[0] == "pullback_attn_compact_keys" for own in explain(**REFUSED["key compaction"]))


def test_keys_are_not_split_where_combining_would_cost_more():
    cross = explain(batch=(16, 12), length=512, size=64, q=meta(16, 12, 128, 64), bias=meta(12, 128, 512), dropout=0.1)
    assert cross[0].kernels == ("pullback_attn_fwd",)


def test_a_deterministic_table_takes_one_more_kernel(deterministic):
    kernels = explain(bias=pullback.RelativeBias(meta(8, 2047)))[1].kernels
    assert kernels == ("pullback_attn_bwd_dq", "pullback_attn_bwd_dtable", "pullback_attn_bwd_dkdv")


def test_meta_tensors_follow_the_gpus_autocast():
    torch.set_autocast_enabled("cuda", True)  # the context manager turns itself off where there is no GPU
    try:
        assert backends(dtype=torch.float32) == ["sm90"] * 2
    finally:
        torch.set_autocast_enabled("cuda", False)

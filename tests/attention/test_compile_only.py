"""The kernels compile for GPUs that are not here, within their shared memory."""

from types import SimpleNamespace

import meta_launches
import pytest
import roundings
import torch
from compile_only import compile_for
from tiers import OTHER_GPUS, sweep

from pullback.ops.attention.sm90.hazards import OWN_MARK, clashing_barriers, refuse_hazards, unguarded_handovers
from pullback.ops.attention.sm90.tuned import TUNED

pytest.importorskip("triton")

SM90 = ["pullback_attn_fwd_sm90", "pullback_attn_bwd_dq_sm90", "pullback_attn_bwd_dkdv_sm90"]
USUAL = {
    "nothing": {"causal": True},
    "shared": {"biases": ["shared"], "masks": ["key"]},
    "short": {"biases": ["shared"], "length": 49},
    "own": {"biases": ["own"]},
    "relative": {"per_head": ["table"], "masks": ["key"]},
}
EVERYTHING = {
    "biases": ["shared", "own", "own"],
    "bias_dtype": torch.float32,
    "masks": ["shared", "own", "key"],
    "causal": "top-left",
    "window": (9, 9),
    "softcap": 5.0,
    "per_head": ["sinks", "slopes"],
    "dropout": 0.1,
    "kv_heads": 2,
    "deterministic": True,
}


@pytest.mark.slow
@pytest.mark.parametrize("terms", USUAL)
@pytest.mark.parametrize("size", [64, *sweep(32, 128, 48, 256)])
def test_hopper_configs_keep_their_pace(size, terms):
    """And round their scores alike."""
    for kernel in compile_for("sm_90", roundings.attention, size=size, kernels=3 + (size == 256), **USUAL[terms]):
        assert not kernel.is_serialised, kernel
        # A register cap is worth a few spills outside the loop.
        assert kernel.spilled_bytes <= 128, kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_100", *sweep("sm_80", "sm_89", "gfx942")])
@pytest.mark.parametrize("size", [128, *sweep(64)])
def test_safe_configs_barely_spill(target, size):
    for kernel in compile_for(target, meta_launches.attention, size=size, **USUAL["shared"]):
        assert kernel.spilled_bytes <= 128, kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS])
@pytest.mark.parametrize("dtype", [torch.float16, *sweep(torch.float32)], ids=str)
def test_heaviest_calls_fit(target, dtype):
    size = 192 if (target, dtype) == ("sm_75", torch.float32) else 256  # the widest that has backward kernels
    names = {
        kernel.name for kernel in compile_for(target, meta_launches.attention, size=size, dtype=dtype, **EVERYTHING)
    }
    assert names == {
        f"pullback_attn_{name}"
        for name in ("pack_mask", "list_tiles", "stage_bias", "fwd", "bwd_dq", "bwd_dbias", "bwd_dkdv")
    }


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, *sweep(32, 128)])
def test_a_thread_sums_16_dscores_for_two_atomic_additions(size):
    """A layout that suits the rotation less would take several shuffles for each score."""
    kernels = compile_for("sm_90", meta_launches.attention, size=size, **USUAL["relative"])
    (dq,) = (own for own in kernels if own.name == "pullback_attn_bwd_dq")
    assert dq.atomics == 2 and 0 < dq.shuffles < 32, dq


SELECTIONS = {
    "video": {"size": 128, "length": 8192, "chosen_by": "block"},
    "language": {"size": 128, "length": 8192, "chosen_by": "token", "heads": 64, "causal": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SELECTIONS)
def test_selections_keep_their_pace(kind):
    kernels = compile_for("sm_90", meta_launches.attention, block=64, **SELECTIONS[kind])
    assert {"pullback_attn_check_selection", "pullback_attn_bwd_add_parts"} < {own.name for own in kernels}
    assert not [own for own in kernels if own.is_serialised or own.spilled_bytes > 128]


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_90", "sm_75", "gfx942"])
@pytest.mark.parametrize("chosen_by", ["block", "token"])
def test_selections_fit(target, chosen_by):
    assert compile_for(target, meta_launches.attention, size=128, block=32, chosen_by=chosen_by, **EVERYTHING)


RELATIVE = {
    "everything": EVERYTHING | {"size": 256, "biases": ["shared", "own"]},
    "float32": {"size": 128, "dtype": torch.float32, "causal": True},
    "packed layout": {"size": 64, "packed": True, "block": 16},
    "decoding": {"size": 128, "length": 4096, "queries": 3, "kv_heads": 1, "masks": ["key"]},
}


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS])
@pytest.mark.parametrize("kind", RELATIVE)
def test_relative_biases_fit(target, kind):
    assert compile_for(target, meta_launches.attention, **RELATIVE[kind] | {"per_head": ["table"]})


@pytest.mark.slow
@pytest.mark.parametrize("choice", [0, *sweep(-1)])
@pytest.mark.parametrize(
    ("size", "biases"), [(32, ["shared"]), (128, []), *sweep([64, ["shared"]], [128, ["key"]])], ids=str
)
def test_sm90_kernel_fits_and_keeps_its_pace(size, biases, choice):
    """Its launcher also refuses PTX with a hazard."""
    options = {"size": size, "biases": biases, "masks": ["key"], "causal": size == 128, "sm90": choice}
    kernels = [own for own in compile_for("sm_90", roundings.attention, **options) if own.name.endswith("sm90")]
    assert [own.name for own in kernels] == SM90
    for kernel in kernels:
        assert not (kernel.is_serialised or kernel.spilled_bytes > 128), kernel


HEAVY = {
    "deepseek": {"size": 192, "v_size": 128, "causal": True},
    "gemma": {"size": 256, "causal": True, "kv_heads": 2, "kernels": 4},  # dk and dv are apart
    "float32 triangle": {"size": 32, "dtype": torch.float32, **USUAL["shared"]},
    "float32 diffusion": {"size": 48, "dtype": torch.float32, **USUAL["shared"]},
}
ON_SM90 = {
    "full bias": {"size": 64, "biases": ["own"]},
    "packed": {"size": 128, "packed": True, "causal": True},
    "gemma on sm90": {"size": 256, "causal": True, "kv_heads": 2, "kernels": 4},
    "t5": {"size": 64, "bias_dtype": torch.float32, "dropout": 0.1, **USUAL["shared"]},
    "triangle": {"size": 32, "bias_dtype": torch.float32, **USUAL["shared"]},
    "gpt-2": {"size": 64, "causal": True},
    "wide": {"size": 128, "biases": ["shared", "key"], "bias_dtype": torch.float32, "dropout": 0.1, "kv_heads": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *(pytest.param(own, id=name) for name, own in HEAVY.items()),
        *(pytest.param(own | {"sm90": 0}, id=name) for name, own in ON_SM90.items()),
    ],
)
def test_real_calls_fit_and_barely_spill(options):
    for kernel in compile_for("sm_90", roundings.attention, **options):
        assert not (kernel.is_serialised or kernel.spilled_bytes > 128), kernel


@pytest.mark.sweep
@pytest.mark.parametrize("choice", [0, -1])
@pytest.mark.parametrize("kind", TUNED, ids=lambda own: f"{own.width}, {own}")
def test_every_tuned_sm90_config_fits_and_keeps_its_pace(kind, choice):
    biases = {"none": [], "key-only": ["key"], "shared": ["shared"], "full": ["own"]}[kind.bias]
    terms = {"biases": biases, "bias_dtype": torch.float32 if kind.bias_bytes == 4 else None}
    options = (
        {"packed": True, "causal": True} if kind.is_varlen else {"masks": ["key"], "dropout": 0.1 * kind.has_dropout}
    )
    options |= {"chosen_by": "block", "block": kind.block} if kind.block else {}
    kernels = compile_for("sm_90", meta_launches.attention, size=kind.width, sm90=choice, **terms, **options)
    assert not [own for own in kernels if own.is_serialised]
    assert not {own.name: own.spilled_bytes for own in kernels if own.spilled_bytes > 128}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"biases": ["key"]},
        {"softcap": 5.0},
        {"per_head": ["slopes"]},
        {"sm90": 0},
        {"sm90": 0, "biases": ["key"]},
    ],
    ids=str,
)
def test_other_scores_are_rounded_alike(options):
    assert compile_for("sm_90", roundings.attention, size=128, **options)


@pytest.mark.parametrize(
    ("score", "fused"),
    [
        ("fma.rn.f32 %r1, %r7, %r8, 0f00000000;\nsub.f32 %r2, %r1, %r9;", 0),
        ("mul.f32 %r1, %r7, %r8;\nsub.f32 %r2, %r1, %r9;", 1),
        ("fma.rn.f32 %r2, %r7, %r8, %r9;", 1),
        ("fma.rn.f32 %r2, %r7, %r8, 0f00000000;\n@%p1 sub.f32 %r2, %r2, %r9;", 0),
        ("mul.f32 %r2, %r7, %r8;\n@%p1 sub.f32 %r2, %r2, %r9;", 1),
    ],
)
def test_an_unrounded_score_is_found(score, fused):
    ptx = f"{score}\nmul.f32 %r3, %r2, {roundings.LOG2_E};\nex2.approx.ftz.f32 %r4, %r3;"
    assert roundings.unrounded_scores(ptx) == (fused, 1)


@pytest.mark.parametrize("target", ["sm_90", *sweep("gfx942")])
def test_the_check_of_cu_seqlens_compiles(target):
    kernels = compile_for(target, meta_launches.attention, size=16, length=32, packed=True)
    assert "pullback_attn_check_cu_seqlens" in [own.name for own in kernels]


@pytest.mark.parametrize(
    ("line", "clashes"),
    [
        ("bar.sync 4, 128;", False),
        ("barrier.sync 1;", False),
        ("bar.warp.sync -1;", False),
        ("mbarrier.arrive.shared::cta.b64 _, [%r7];", False),
        (f"bar.sync %r7, 256; {OWN_MARK}", False),
        ("bar.sync 5, 128;", True),
        ("@%p1 barrier.cta.arrive.aligned 12, 256;", True),
        ("bar.red.or.pred %p1, 6, 128, %p2;", True),
        ("bar.sync %r7, 128;", True),
    ],
)
def test_named_barriers_that_meet_ours(line, clashes):
    assert clashing_barriers(f"mov.b32 %r7, 5;\n\t{line}\nret;") == [line] * clashes


def test_a_hazard_is_refused():
    with pytest.raises(RuntimeError, match=r"takes a named barrier that the kernel uses, at `bar\.sync 5, 128;`"):
        refuse_hazards(SimpleNamespace(asm={"ptx": "bar.sync 5, 128;"}))


def test_a_barrier_on_only_one_path_guards_no_handover():
    arrive = "@%p2 mbarrier.arrive.shared::cta.b64 _, [%r1];"
    before, after = "ld.shared.b32 %r2, [%r1];", f"bar.sync 2, 128;\n$L__BB0_1: // joined\n{arrive}\nret;"
    assert unguarded_handovers(f"{before}\n{after}") == []
    assert unguarded_handovers(f"{before}\n@%p1 bra $L__BB0_1;\n{after}") == [arrive]


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "biases"), [(32, ["shared", "key"]), (128, ["key"])], ids=str)
def test_heaviest_sm90_calls_fit(size, biases):
    """Their arguments pass through the last bytes of shared memory."""
    options = {"size": size, "biases": biases, "masks": ["key"], "window": (9, 9), "kv_heads": 2, "sm90": 0}
    assert set(SM90) <= {own.name for own in compile_for("sm_90", meta_launches.attention, **options)}


LONG = {
    "tile lists": {"masks": ["shared"]},
    "key bias": {"biases": ["key"], "causal": True, "kv_heads": 1},
    "compacted": {"biases": ["key"], "masks": ["key"], "causal": True, "window": (1000, 0)},
    "packed": {"packed": True, "causal": True, "biases": ["row"], "per_head": ["sinks"]},
    "decoding": {"queries": 3, "kv_heads": 1, "biases": ["own"], "masks": ["key"], "causal": True},
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", LONG)
def test_long_contexts_keep_their_pace(kind):
    for kernel in compile_for("sm_90", meta_launches.attention, size=128, length=4096, **LONG[kind]):
        assert not kernel.is_serialised, kernel


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["gfx942", *sweep("sm_89")])
@pytest.mark.parametrize("kind", ["compacted", "packed", "decoding"])
def test_long_contexts_fit_small_gpus(target, kind):
    assert compile_for(target, meta_launches.attention, size=128, length=4096, **LONG[kind])


@pytest.mark.parametrize("target", ["sm_90", *sweep("sm_80", "sm_89", "sm_100", "gfx942")])
@pytest.mark.parametrize("terms", ["nothing", *sweep("shared")])
def test_heads_of_512_fit_and_barely_spill(target, terms):
    kernels = compile_for(target, meta_launches.attention, size=512, **USUAL[terms])
    assert "pullback_attn_fwd" in [own.name for own in kernels]
    assert all(own.spilled_bytes <= 128 for own in kernels), kernels

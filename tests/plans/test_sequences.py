"""A plan never serves a call that it does not fit: warm calls do what cold ones do, errors included."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import call_sequences
import logged_launches
import plan_workloads
import pytest
import torch

from pullback.runtime import plan

pytest.importorskip("triton")
pytestmark = pytest.mark.real_plans

SHORT, LONG = [*range(1, 70, 3), 16, 32, 64], [*range(250, 530, 7), 256, 320, 384, 512]
# The family, its lengths, what else is narrowed, and kernels that must have been launched.
CASES = {
    "attention": (
        "attention",
        SHORT + LONG,
        {},
        {"pullback_attn_fwd", "pullback_attn_pack_mask", "pullback_attn_bwd_dkdv"},
    ),
    "sm90": (
        "attention",
        LONG,
        {"kind": ["self"], "way": ["native"], "size": [32, 64], "dtype": [torch.bfloat16], "batch": [8, 12, 16]}
        | {"bias": ["shared"], "mask": ["key", None], "dropout": [0.0], "offset": [0] * 5 + [1]},
        {"pullback_attn_sm90", "pullback_attn_preprocess_keys"},
    ),
    "decoding": ("attention", [*range(1, 3000, 13)], {"kind": ["decoding"]}, {"pullback_attn_fwd_combine"}),
    "amd": ("attention", SHORT, {"backend": "hip"}, {"pullback_attn_fwd"}),
    "varlen": (
        "varlen",
        SHORT + LONG[::4],
        {"bounds_on_gpu": True},
        {"pullback_attn_bwd_dq", "pullback_attn_check_cu_seqlens"},
    ),
    "convolution": ("convolution", [8, 9, 16, 17, 30, 5], {}, {"pullback_conv_depthwise", "pullback_coords_copy"}),
    "sparse": ("sparse", SHORT, {}, {"pullback_sparse_softmax_fwd", "pullback_sparse_matmul_dsd"}),
}


@pytest.fixture(scope="module")
def elsewhere():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *arguments, **options: process.submit(*arguments, **options).result()


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.sweep)], ids=["few", "many"])
@pytest.mark.parametrize("case", CASES)
def test_warm_calls_launch_what_cold_ones_do(elsewhere, case, seeds):
    family, lengths, narrowed, kernels = CASES[case]
    launched, recorded, names = elsewhere(logged_launches.compare, family, seeds, 80, lengths, **narrowed)
    assert kernels <= names
    assert launched - recorded >= 10 * len(seeds)  # so many were served by plans


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "way"), [("attention", "native"), ("convolution", "transposed"), ("sparse", "matmul")]
)
def test_a_plan_follows_tf32(elsewhere, family, way):
    """The other facts are held, so that the setting changes between calls that are otherwise equal."""
    held = {name: own[:1] for name, own in call_sequences.choices_of(family).items() if name != "tf32"}
    held |= {"dtype": [torch.float32], "way": [way], "groups": [1]}
    launched, recorded, _ = elsewhere(logged_launches.compare, family, range(3), 400, [16], **held)
    assert (launched, recorded) == (1200, 3)


@pytest.mark.slow
@pytest.mark.parametrize("family", call_sequences.FAMILIES)
def test_warm_calls_give_the_bits_that_cold_ones_do(kernel_device, family, monkeypatch):
    monkeypatch.setattr(plan, "SHAPES_BEFORE_SYMBOLS", 1)
    narrowed = {"batch": [1, 2], "size": [16], "is_deterministic": [True], "dtype": [torch.float16, torch.float32]}
    narrowed |= {"convolution": {"way": ["plain"], "groups": [8]}, "attention": {"kind": ["self"]}}.get(family, {})
    for facts in call_sequences.sequence(
        family, 1, 20 if kernel_device.type == "cuda" else 8, [3, 5, 6, 7, 9], **narrowed
    ):
        _, step = call_sequences.prepared(family, facts, kernel_device)
        with torch.cuda.stream(torch.cuda.Stream() if kernel_device.type == "cuda" and facts.length % 2 else None):
            torch.cuda.synchronize() if kernel_device.type == "cuda" else None
            warm = step()
            with mock.patch.object(plan, "_plans", {}):
                cold = step()
            if isinstance(cold, str):
                assert warm == cold
            else:
                torch.testing.assert_close(warm, cold, rtol=0, atol=0, check_stride=True, msg=str(facts))


@pytest.mark.parametrize(("make", "most"), [(plan_workloads.decoding, 2), (plan_workloads.packed_batches, 8)])
def test_new_lengths_seldom_need_a_new_plan(elsewhere, make, most):
    _, (recorded, through_operators) = elsewhere(logged_launches.count_recordings, make, [150, 200])
    assert recorded <= most
    assert through_operators == 0


@pytest.mark.parametrize("make", [plan_workloads.t5, plan_workloads.llama, plan_workloads.convnext])
def test_a_models_later_steps_run_on_plans_alone(elsewhere, make):
    pytest.importorskip("transformers")
    first, later = elsewhere(logged_launches.count_recordings, make, [1, 2])
    assert first[0] > 0
    assert later == (0, 0)

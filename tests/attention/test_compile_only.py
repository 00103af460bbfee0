"""The kernels compile for GPUs that are not here, within their shared memory."""

import meta_launches
import pytest
import torch
from compile_only import TARGETS, compile_for

pytest.importorskip("triton")

USUAL = {
    "nothing": {"causal": 2},
    "shared": {"biases": ["shared"], "masks": ["key"]},
    "short": {"biases": ["shared"], "length": 49},
    "own": {"biases": ["own"]},
}
EVERYTHING = {
    "biases": ["shared", "own", "own"],
    "masks": ["shared", "own", "key"],
    "causal": 1,
    "dropout": 0.1,
    "kv_heads": 2,
    "deterministic": True,
}


@pytest.mark.parametrize("terms", USUAL)
@pytest.mark.parametrize("size", [32, 64, *(pytest.param(n, marks=pytest.mark.sweep) for n in (48, 128, 256))])
def test_hopper_plans_keep_their_pace(size, terms):
    for kernel in compile_for("sm_90", meta_launches.attention, size=size, **USUAL[terms]):
        assert not kernel.is_serialised, kernel
        # A register cap is worth a few spills outside the loop.
        assert kernel.spilled_bytes <= 128, kernel


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "sm_90"])
@pytest.mark.parametrize("size", [64, 128])
def test_safe_plans_barely_spill(target, size):
    for kernel in compile_for(target, meta_launches.attention, size=size, **USUAL["shared"]):
        assert kernel.spilled_bytes <= 128, kernel


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("size", "dtype"), [(256, torch.float16), pytest.param(256, torch.float32, marks=pytest.mark.sweep)], ids=str
)
def test_heaviest_calls_fit(target, size, dtype):
    names = {
        kernel.name for kernel in compile_for(target, meta_launches.attention, size=size, dtype=dtype, **EVERYTHING)
    }
    assert names == {"stage_kernel", "forward_kernel", "queries_kernel", "bias_kernel", "keys_kernel"}

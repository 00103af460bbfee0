"""The kernels compile for GPUs that are not here, within their shared memory."""

import meta_launches
import pytest
import torch
from compile_only import compile_for
from tiers import sweep

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("block", [16, *sweep(64)])
def test_hopper_configs_neither_serialise_nor_spill(block):
    kernels = compile_for("sm_90", meta_launches.sparse, block=block)
    for kernel in kernels + compile_for("sm_90", meta_launches.attention, size=64, length=4096, block=block):
        assert not kernel.is_serialised, kernel
        assert kernel.spilled_bytes <= 128, kernel


@pytest.mark.slow
def test_gathered_runs_are_loaded_in_vectors():
    kernels = compile_for("sm_90", meta_launches.sparse, block=16, transposed=True)
    assert {own.lone_halves for own in kernels if own.name == "pullback_sparse_matmul_dsd"} == {0}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("sm_89", torch.float32),
        *((target, torch.float16) for target in ("sm_75", "sm_80", "sm_100", "gfx942")),
    ],
    ids=str,
)
def test_other_gpus(target, dtype):
    assert compile_for(target, meta_launches.sparse, block=16, width=256, length=1024, dtype=dtype, with_terms=True)
    assert compile_for(target, meta_launches.attention, size=64, length=4096, block=16, dtype=dtype, causal=True)

"""The kernels compile for GPUs that are not here."""

import meta_launches
import pytest
import torch
from compile_only import compile_for
from tiers import OTHER_GPUS, sweep

pytest.importorskip("triton")

MAMBA = (8, 4096, 4096)


@pytest.mark.slow
@pytest.mark.parametrize("last", [False, True])
def test_mamba_on_hopper_spills_nothing_and_keeps_its_tokens_in_registers(last):
    for kernel in compile_for("sm_90", meta_launches.causal_convolution, shape=MAMBA, last=last):
        assert kernel.spilled_bytes == kernel.atomics == 0 and kernel.shared_memory <= 1024, kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS])
def test_every_option_at_once(target):
    options = {"shape": (3, 300, 1004), "width": 3, "dtype": torch.float16, "packed": True, "resumes": True}
    for variant, count in (({}, 3), ({"last": True}, 3), ({"decodes": True}, 1)):
        assert len(compile_for(target, meta_launches.causal_convolution, **options | variant)) == count


@pytest.mark.parametrize("width", sweep(1, 8))
@pytest.mark.parametrize(("shape", "last"), [((1, 1, 1), False), ((2, 7, 33), True), ((2, 64, 200), False)], ids=str)
def test_other_shapes(shape, last, width):
    for decodes in (False, True):
        options = {"shape": shape, "width": width, "last": last, "dtype": torch.float32, "decodes": decodes}
        assert all(own.spilled_bytes <= 64 for own in compile_for("sm_90", meta_launches.causal_convolution, **options))

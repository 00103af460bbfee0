"""The kernels compile for GPUs that are not here, within their shared memory."""

import meta_launches
import pytest
import torch
from compile_only import compile_for
from tiers import OTHER_GPUS, sweep

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS, *sweep("gfx90a", "gfx950", "gfx1100")])
def test_every_kernel(target):
    dense = {"shape": (4, 128, 16, 16), "weight": (256, 128, 4, 4), "stride": 2, "padding": 1, "bias": True}
    kernels = compile_for(target, meta_launches.convolution, **dense, channels_last=False)
    kernels += compile_for(target, meta_launches.convolution, **dense, dtype=torch.float32)
    depthwise = {"shape": (4, 32, 8), "weight": (32, 1, 2), "stride": 2, "groups": 32, "bias": True}
    kernels += compile_for(target, meta_launches.convolution, **depthwise)
    kernels += compile_for(target, meta_launches.columns, shape=(2**12, 2**10, 32, 32), kernel_size=(3, 3), stride=2)
    assert len({kernel.name for kernel in kernels}) == 5


def test_hopper_overlaps_its_mmas_and_does_not_spill():
    (kernel,) = compile_for(
        "sm_90", meta_launches.convolution, shape=(8, 128, 28, 28), weight=(128, 128, 3, 3), stride=2, padding=1
    )
    assert not kernel.is_serialised
    assert kernel.spilled_bytes == 0


@pytest.mark.parametrize("target", ["gfx90a", "gfx950", "gfx1100"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gpus_without_tf32_at_torchs_default_settings(target, dtype):
    assert compile_for(target, meta_launches.convolution, shape=(4, 16, 8, 8), weight=(16, 16, 1, 1), dtype=dtype)


@pytest.mark.slow
def test_accesses_coalesce_where_there_is_no_vector():
    """Releases of Triton differ in their default axis. On the wrong one, fold passes through shared memory."""
    kernels = compile_for("sm_90", meta_launches.columns, shape=(64, 64, 56, 56), kernel_size=(3, 3), padding=1)
    assert [kernel.shared_memory for kernel in kernels] == [0, 0]
    # And this copy to channels-last, which must, would not.
    layer = {"shape": (16, 64, 33, 33), "weight": (64, 64, 3, 3), "padding": 1, "channels_last": False}
    assert compile_for("sm_90", meta_launches.convolution, **layer)[-2].shared_memory > 0


def test_a_tile_shorter_than_a_vector():
    """This weight is copied in tiles of 2 by 256, though 8 of its rows are contiguous."""
    layer = {"shape": (2, 136, 303), "weight": (40, 136, 8), "stride": 3, "padding": [(5, 0)], "dilation": 3}
    assert (
        compile_for("sm_90", meta_launches.convolution, **layer, channels_last=False)[0].name == "pullback_coords_copy"
    )

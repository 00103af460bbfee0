"""The kernels compile for GPUs that are not here."""

import meta_launches
import pytest
import torch
from compile_only import compile_for
from tiers import OTHER_GPUS

pytest.importorskip("triton")

EVERYTHING = {
    "widths": [3, 600],
    "dtypes": [torch.float16, torch.bfloat16],
    "optimizer": "PartialRowWiseLAMB",
    "pooling": "mean",
    "weighted": True,
    "weights_gradient": True,
    "uneven": True,
    "bad_ids": "skip",
    "clips": True,
    "max_gradient": 1,
    "max_norm": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS])
def test_every_option_at_once(target):
    names = {kernel.name for kernel in compile_for(target, meta_launches.embedding, **EVERYTHING)}
    assert len(names) == 5


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS])
def test_host_tables_padding_and_groups(target):
    options = {"on_host": True, "padding_idx": 0, "groups": [{"params": "t0"}], "clips": False}
    names = {kernel.name for kernel in compile_for(target, meta_launches.embedding, **EVERYTHING | options)}
    assert len(names) == 11


@pytest.mark.slow
@pytest.mark.parametrize("widths", [[1], [16], [128]], ids=str)
@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_a_host_table_on_hopper_spills_little(pooling, widths):
    options = {"widths": widths, "pooling": pooling, "on_host": True, "padding_idx": 0}
    for kernel in compile_for("sm_90", meta_launches.embedding, **options, optimizer="SGD", momentum=0.9):
        assert kernel.spilled_bytes <= 64, kernel


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_one_table_on_hopper_spills_little(pooling):
    for kernel in compile_for("sm_90", meta_launches.embedding, widths=[128], pooling=pooling):
        assert kernel.spilled_bytes <= 64, kernel


@pytest.mark.slow
def test_narrow_rows_as_fbgemms_drop_in_reads_them():
    assert compile_for("sm_90", meta_launches.embedding, widths=[16], bad_ids="WARNING")[0].name == "pullback_emb_fwd"

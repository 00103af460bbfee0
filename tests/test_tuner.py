"""The tuner's trials and its ranking, on shapes that the interpreter can run."""

import contextlib

import pytest
import torch

pytest.importorskip("triton")

from pullback.bench.attention import Attention
from pullback.bench.conv import Layer
from pullback.bench.layers import Depthwise
from pullback.bench.tune import attention, conv, search
from pullback.bench.tune.trial import Trial


@pytest.fixture
def tried(kernel_device, monkeypatch):
    """A workload's trials, once each has passed its check."""
    if kernel_device.type == "cpu":
        monkeypatch.setattr(search, "replayed_ms", lambda launch: 2.0)

    def run(family, workload):
        monkeypatch.setitem(family.SHAPES, workload.name, workload)
        trials = search.trials_of(workload.name, searches=False, device=kernel_device.type)
        outcomes = [search.measure(trial, contextlib.nullcontext(), kernel_device.type) for trial in trials]
        assert outcomes and all(isinstance(own, float) and own > 0 for own in outcomes), outcomes
        assert len(search.trials_of(workload.name, searches=True, device=kernel_device.type)) > len(trials)
        return {(trial.kernel, type(trial.config).__name__) for trial in trials}

    return run


@pytest.mark.slow
def test_attention_on_both_backends(tried, sm90_launches):
    options = {"dtype": torch.float16, "bias": "shared", "key_mask": True, "additive": True, "dropout": 0.1}
    tried(attention, Attention("tiny", (2, 1, 24, 32), **options))
    assert set(sm90_launches) == {"fwd", "bwd_dq", "bwd_dkdv"}


@pytest.mark.slow
def test_convolutions(tried):
    kinds = tried(conv, Depthwise("tiny-depthwise", (1, 4, 4, 4), 3, channels_last=True, stride=2))
    assert kinds == {(name, kind) for name in ("fprop", "backward") for kind in ("DepthwiseConfig", "SlidingConfig")}
    assert tried(conv, Layer("tiny-dense", (1, 4, 4, 4), 8, 3)) == {("dgrad", "GemmConfig")}


def test_a_ranking_gives_the_gain_that_sm90s_table_holds():
    outcomes = {"a": 3.0, "b": 2.5, "c": 1.0, "d": "wrong"}
    finished = [(Trial("s", "fwd", "triton", name), outcome) for name, outcome in outcomes.items()]
    (ranking,) = search.rankings([*finished, (Trial("s", "fwd", "sm90", "e", fill=0.75), 2.0)], top=1)
    lines = ["3.0  triton a (shipped)", "1.0  triton c", "2.0  sm90 e, a gain of 2.00 when full", "wrong  triton d"]
    assert ranking.split("\n  ")[1:] == lines

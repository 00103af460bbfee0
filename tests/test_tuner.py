"""The tuner's trials and its ranking, on a shape that the interpreter can run."""

import contextlib

import pytest
import torch

pytest.importorskip("triton")

from pullback.bench import tune
from pullback.bench.attention import Attention


@pytest.mark.slow
def test_both_backends_are_checked_and_ranked(kernel_device, sm90_launches, monkeypatch):
    options = {"dtype": torch.float16, "bias": "shared", "key_mask": True, "additive": True, "dropout": 0.1}
    monkeypatch.setitem(tune.SHAPES, "tiny", Attention("tiny", (2, 1, 24, 32), **options))
    monkeypatch.setattr(tune, "device_ms", lambda launch, repeats: 2.0)
    trials = list(tune.trials_of("tiny", searches=False, device=kernel_device.type))
    outcomes = [tune.measure(trial, contextlib.nullcontext(), kernel_device.type) for trial in trials]
    assert outcomes == [2.0] * len(trials) and set(sm90_launches) == {"fwd", "bwd_dq", "bwd_dkdv"}
    assert len(list(tune.trials_of("tiny", searches=True, device=kernel_device.type))) > len(trials)


def test_a_ranking_gives_the_gain_that_sm90s_table_holds():
    def trial(backend, name, fill=1.0):
        return tune.Trial("s", "fwd", backend, {"fwd": name} if backend == "sm90" else tune.Configs(name, 0, 0), fill)

    tried = {"a": ("triton", 3.0), "b": ("triton", 2.5), "c": ("triton", 1.0), "d": ("triton", "wrong")}
    finished = [(trial(backend, name), outcome) for name, (backend, outcome) in tried.items()]
    (ranking,) = tune.rankings([*finished, (trial("sm90", "e", 0.75), 2.0)], top=1)
    lines = ["3.0  triton a (shipped)", "1.0  triton c", "2.0  sm90 e, a gain of 2.00 when full", "wrong  triton d"]
    assert ranking.split("\n  ")[1:] == lines

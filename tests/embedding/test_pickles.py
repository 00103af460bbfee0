"""Whole modules and optimizers that earlier releases pickled still load."""

import pickle
import runpy
from pathlib import Path

import pytest
import torch

from pullback.distributed._routes import Routes
from pullback.optim._kept import Reach
from pullback.optim._replicas import Replicas
from pullback.optim._settings import Settings
from pullback.optim._updater import Updater

PICKLES = Path(__file__).parent / "pickles"


@pytest.mark.parametrize("name", ["tables", "in_backward=True", "in_backward=False", "fbgemm"])
def test_it_takes_the_steps_that_it_took_next(name):
    step, random_state = runpy.run_path(str(PICKLES / "write.py"))["step"], torch.get_rng_state()
    model, expected = torch.load(PICKLES / "4087d2a.pt", weights_only=False)[name]
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close([step(*model) for _ in expected], expected)


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("updater", Updater),
        ("updater", Settings),
        ("settings", Settings),
        ("replicas", Replicas),
        ("kept", Reach),
        ("routes", Routes),
    ],
)
def test_a_class_that_moved_is_found_under_its_pickled_name(module, kind):
    assert pickle.loads(f"cpullback.ops.embedding.{module}\n{kind.__name__}\n.".encode()) is kind
    assert pickle.loads(pickle.dumps(kind)) is kind

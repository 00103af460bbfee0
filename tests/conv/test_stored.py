"""Whole layers and views that release 4087d2a pickled still load."""

from pathlib import Path

import torch

import pullback
from pullback.coords import Pad, gather

STORED = Path(__file__).parents[1] / "stored" / "4087d2a" / "modules"


def test_layers():
    model, inputs, expected = torch.load(STORED / "convolutions.pt", weights_only=False)
    assert [type(layer) for layer in model] == [pullback.nn.Conv2d, pullback.nn.ConvTranspose2d]
    torch.testing.assert_close(model(*inputs), expected)


def test_view():
    pad, view = torch.load(STORED / "view.pt", weights_only=False)
    assert pad == Pad(1, 0)
    assert gather(torch.tensor([1, 2]), view).tolist() == [0, 1, 2]

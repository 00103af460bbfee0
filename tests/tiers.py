"""Marks for parameters, which keep CI within its time; see pyproject.toml."""

import pytest


def sweep(*cases):
    return [pytest.param(*(own if isinstance(own, list) else [own]), marks=pytest.mark.sweep) for own in cases]


def exhaustive(*cases):
    return [pytest.param(*(own if isinstance(own, list) else [own]), marks=pytest.mark.exhaustive) for own in cases]


# The GPUs with the least shared memory stand for the others.
OTHER_GPUS = [*sweep("sm_89", "gfx942"), *exhaustive("sm_80", "sm_100")]

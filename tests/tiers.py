"""Marks for parameters, which keep CI within its time; see pyproject.toml."""

import functools

import pytest


def _marked(mark, *cases):
    return [pytest.param(*(own if isinstance(own, list) else [own]), marks=mark) for own in cases]


sweep = functools.partial(_marked, pytest.mark.sweep)
exhaustive = functools.partial(_marked, pytest.mark.exhaustive)

# The GPUs with the least shared memory stand for the others.
OTHER_GPUS = [*sweep("sm_75", "gfx942"), *exhaustive("sm_80", "sm_89", "sm_100")]

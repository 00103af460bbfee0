"""Marks for parameters, which keep `make test` short; see pyproject.toml."""

import pytest


def sweep(*cases):
    return [pytest.param(*(own if isinstance(own, list) else [own]), marks=pytest.mark.sweep) for own in cases]


OTHER_GPUS = sweep("sm_75", "sm_80", "sm_89", "sm_100", "gfx942")

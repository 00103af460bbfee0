"""The Triton backend, as `runtime/dispatch.py` describes one. Importing this needs Triton."""

import torch

from pullback.coords._triton.copy import copy, pullback_coords_copy

__all__ = ["copy", "kernels", "unsupported"]


def unsupported(operation: str, accumulates: bool) -> str | None:
    if accumulates and torch.are_deterministic_algorithms_enabled():
        return "it adds atomically, and deterministic algorithms are on"
    return None


def kernels(operation: str, accumulates: bool) -> list[str]:
    return [pullback_coords_copy.__name__]

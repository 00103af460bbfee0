"""Checks on a state dict, made before any of it is loaded. They raise RuntimeError, as torch's loading does."""

from collections.abc import Sequence

import torch
from torch import Tensor


def misfit(problem: str) -> RuntimeError:
    return RuntimeError(f"state_dict does not fit, and was not loaded: {problem}")


def check_format_version(found: object, newest: int) -> None:
    version = found.item() if isinstance(found, Tensor) and found.numel() == 1 else found
    if not isinstance(version, (int, float)) or version not in range(1, newest + 1):
        raise misfit(f"its format_version is {version!r}, but this pullback reads versions up to {newest}")


def check_saved_tensor(name: str, found: object, shape: Sequence[int], is_float: bool = True) -> None:
    if not isinstance(found, Tensor) or found.layout != torch.strided or found.is_meta:
        raise misfit(f"{name} must be a dense tensor with values, but got {type(found).__name__}")
    if found.is_floating_point() != is_float or found.is_complex():
        raise misfit(f"{name} must hold {'floats' if is_float else 'integers'}, but is {found.dtype}")
    if list(found.shape) != list(shape):
        raise misfit(f"{name} must have shape {list(shape)}, but has {list(found.shape)}")


def check_keys(name: str, found: object, expected: Sequence[str]) -> None:
    if not isinstance(found, dict):
        raise misfit(f"{name} must be a dict, but got {type(found).__name__}")
    missing, unexpected = [key for key in expected if key not in found], [key for key in found if key not in expected]
    if missing or unexpected:
        faults = [f"lacks {missing}"] * bool(missing) + [f"has the unexpected {unexpected}"] * bool(unexpected)
        raise misfit(f"{name} {' and '.join(faults)}")

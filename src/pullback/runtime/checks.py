"""Checks that every family makes of its arguments."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pullback.runtime._torch_compat import is_any_autocast_enabled, is_exporting
from pullback.runtime.explain import is_explaining
from pullback.runtime.onnx import is_traced_size
from pullback.runtime.symbols import Symbol

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def as_number(name: str, value: object) -> float:
    """What torch takes for a number: Python's, NumPy's, or a constant CPU tensor with no axes."""
    if isinstance(value, Symbol):
        return value * 1.0  # type: ignore[operator]
    if isinstance(value, float) and torch.compiler.is_dynamo_compiling():
        # An operator takes it as a constant anyway. As a symbol it fails torch 2.14's second checkpointed region.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return float(guard_scalar(value))
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat, np.floating, np.integer)):
        return float(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:  # how torch.compile sees NumPy's numbers
        return float(value)
    if isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu and not value.requires_grad:
        return float(value)
    raise TypeError(f"{name} must be a constant number on the host, but got {type(value).__name__}")


def as_integer(name: str, value: object) -> int:
    if type(value) is int or (isinstance(value, Symbol) and type(value.value) is int):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not (isinstance(value, (int, torch.SymInt, np.integer)) or is_traced_size(value)):
        raise TypeError(f"{name} must be an int, but got {type(value).__name__}")
    return int(value) if isinstance(value, np.integer) else value  # type: ignore[return-value]


def surely(fault: bool) -> bool:
    """Whether sizes have a fault. Where `torch.export` would need a guard to tell, it is left to the operator."""
    if not is_exporting():
        return fault
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports SymPy

    return statically_known_true(fault)


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be a bool, but got {type(value).__name__}")
    return bool(value)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, but got a {'nested' if value.is_nested else 'sparse'} one")


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, but got {dtype}")


def check_index_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, but got {dtype}")


def check_device(name: str, device: torch.device, whose: str, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{name} must be on {whose} device, {expected}, but is on {device}")


def checked_alike(names: Sequence[str], *given: Tensor) -> Sequence[Tensor]:
    """Float tensors with the first one's dtype and device, after autocast."""
    for name, tensor in zip(names, given, strict=False):
        check_tensor(name, tensor)
    tensors = [_autocast(tensor) for tensor in given] if is_any_autocast_enabled() else given
    dtype, device = tensors[0].dtype, tensors[0].device
    check_float_dtype(names[0], dtype)
    for name, tensor in zip(names[1:], tensors[1:], strict=False):
        if tensor.dtype != dtype:
            raise TypeError(f"{name} must have {names[0]}'s dtype, {dtype}, but got {tensor.dtype}")
        check_device(name, tensor.device, f"{names[0]}'s", device)
    return tensors


def _autocast(tensor: Tensor) -> Tensor:
    device = "cuda" if tensor.is_meta and is_explaining() else tensor.device.type
    if device in ("cpu", "cuda") and tensor.dtype in FLOAT_DTYPES[:3] and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor

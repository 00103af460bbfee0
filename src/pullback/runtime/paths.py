"""Choose a family's path: `reference.py` or `kernels.py`, which have the same functions."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pullback.runtime.device import has_triton, interpreting
from pullback.runtime.plan import unrecorded, without_plan
from pullback.runtime.selftest import require


def runs_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Triton kernels serve such a tensor. If not, PyTorch operators do."""
    kind = device.type
    if dtype == torch.float64 or (kind == "cpu" and not interpreting()):
        return False
    if kind not in ("cpu", "cuda"):
        raise NotImplementedError(f"pullback runs on CPUs and on CUDA or ROCm GPUs, but got a tensor on {device}")
    if not has_triton():
        raise RuntimeError(
            "pullback's kernels need Triton, which is not installed. The GPU builds of torch for Linux bring it."
        )
    return True


class Paths:
    """The family's `kernels` module needs Triton, and so is imported at its first use."""

    def __init__(self, reference: ModuleType, family: str) -> None:
        self._reference, self._family = reference, family
        self._kernels: ModuleType | None = None

    def of(self, tensor: Tensor) -> Any:
        if not runs_kernels(tensor.device, tensor.dtype):
            without_plan("runs in PyTorch")
            return self._reference
        if self._kernels is None:
            with unrecorded():
                require(self._family, tensor.device)
                self._kernels = importlib.import_module(f"pullback.ops.{self._family}.kernels")
        return self._kernels

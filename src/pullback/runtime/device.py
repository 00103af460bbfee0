"""The facts about this machine and its GPU that launch choices need."""

import contextlib
import functools
import importlib.util
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    backend: str  # "cuda", "hip" or "interpreter"
    architecture: int | str  # 90 for sm_90; "gfx942"
    shared_memory: int  # bytes that one program may use
    sms: int

    @property
    def is_hopper(self) -> bool:
        return (self.backend, self.architecture) == ("cuda", 90)

    @property
    def is_before_ampere(self) -> bool:
        return self.backend == "cuda" and int(self.architecture) < 80

    def threads(self, warps: int) -> int:
        return warps * (64 if self.backend == "hip" else 32)

    def operand_size(self, itemsize: int) -> int:
        """In an MMA. Before Ampere, Triton uses no tensor cores, and widens operands to float32."""
        return 4 if self.is_before_ampere else itemsize


_STAY = contextlib.nullcontext()
INTERPRETER = Gpu("interpreter", 0, shared_memory=2**30, sms=2)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, which need not be the tensors' own."""
    return torch.cuda.device(device.index) if device.type == "cuda" else _STAY


def current_gpu() -> Gpu:
    if interpreting():
        return INTERPRETER
    from triton.runtime import driver

    return _describe(driver.active.get_current_device())


def has_gpu() -> bool:
    """Or something that Triton takes for one."""
    try:
        return has_triton() and current_gpu() is not None
    except RuntimeError:
        return False


@functools.cache
def _describe(index: int) -> Gpu:
    from triton.runtime import driver

    target = driver.active.get_current_target()
    properties = driver.active.utils.get_device_properties(index)
    return Gpu(target.backend, target.arch, properties["max_shared_mem"], properties["multiprocessor_count"])


def allows_tf32(dtype: torch.dtype) -> bool:
    # Reading the older allow_tf32 flag raises once a program has set fp32_precision; this reflects both.
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolutions_allow_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]

"""Pinned host memory that a GPU addresses as its own (zero-copy), and how much of it can be had."""

import math
import mmap
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from pullback.runtime.sizes import spelled

ROOT = Path("/")
PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags

# For each version of cgroups: its line in /proc/self/cgroup, its mount, and the files of the limit and of the usage.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "memory.current"),
    (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def free_host_memory() -> float:
    """In bytes, within any container's limit. It is infinite where there is no /proc to ask."""
    available = re.findall(r"^MemAvailable: *(\d+) kB", _text(ROOT / "proc/meminfo"), re.MULTILINE)
    return min([math.inf, *(int(own) * 1024 for own in available), *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    for line, mount, limit_file, usage_file in _CGROUPS:
        for own in map(Path, re.findall(line, _text(ROOT / "proc/self/cgroup"), re.MULTILINE)):
            for folder in (ROOT / mount / level for level in (own, *own.parents)):
                limit, usage = _text(folder / limit_file), _text(folder / usage_file)
                if limit.isdigit() and usage.isdigit():
                    # The usage counts cached files, which give way. Version 1 lists its totals last.
                    stat = _text(folder / "memory.stat")
                    cached = dict(re.findall(r"^(?:total_)?((?:in)?active_file) (\d+)", stat, re.MULTILINE))
                    yield int(limit) - int(usage) + sum(map(int, cached.values()))


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8").strip() if file.is_file() else ""


def check_host_memory(nbytes: int, purpose: str, free: float | None = None) -> None:
    """Pinned pages cannot be swapped, so Linux would kill a process that asks for too many."""
    free = free_host_memory() if free is None else free
    if nbytes > max(free, 0):
        raise MemoryError(f"{purpose} would take {spelled(nbytes)} of host memory, but {spelled(max(free, 0))} is free")


class _Pinned:
    """The GPU's tensors keep this alive, and so the pages pinned."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        address, runtime = values.data_ptr(), torch.cuda.cudart()
        if int(status := runtime.cudaHostRegister(address, len(values), PORTABLE_AND_MAPPED)):
            reason = runtime.cudaGetErrorString(status)
            raise MemoryError(f"the GPU's driver could not pin {spelled(len(values))} of host memory: {reason}")
        weakref.finalize(self, _unpin, values, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (len(values),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unpin(values: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a kernel may still use it
    torch.cuda.cudart().cudaHostUnregister(values.data_ptr())


def mapped_bytes(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The same bytes as a CPU tensor and as one on `device`. torch's `pin_memory` would round up to a power of two."""
    if device.type != "cuda" or count == 0:
        values = torch.empty(count, dtype=torch.uint8, device="cpu")
        return values, values.to(device)
    pages = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # or each of a DataLoader's workers would get a copy
    if _text(ROOT / "sys/kernel/mm/transparent_hugepage/enabled"):
        pages.madvise(mmap.MADV_HUGEPAGE)  # random rows miss the TLBs less often
    values = torch.frombuffer(pages, dtype=torch.uint8)
    with torch.cuda.device(device):
        return values, torch.as_tensor(_Pinned(values, device), device=device)

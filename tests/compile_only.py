"""Compile launches for a GPU that is not there, and report what the kernels use.

A stand-in driver answers for the GPU, and the launchers run unchanged on meta tensors. That needs a process in which
Triton is not bound to the interpreter, so `compile_for` runs the launches in a fresh one.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from pullback.runtime.plan import forget_plans

# backend, architecture, threads in a warp, shared memory for one program
TARGETS = {
    "sm_75": ("cuda", 75, 32, 65536),
    "sm_80": ("cuda", 80, 32, 166912),
    "sm_89": ("cuda", 89, 32, 101376),
    "sm_90": ("cuda", 90, 32, 232448),
    "sm_100": ("cuda", 100, 32, 232448),
    "gfx90a": ("hip", "gfx90a", 64, 65536),
    "gfx942": ("hip", "gfx942", 64, 65536),
    "gfx950": ("hip", "gfx950", 64, 163840),
    "gfx1100": ("hip", "gfx1100", 32, 65536),
}
SMS = 100


class Compiled(NamedTuple):
    name: str
    shared_memory: int
    spilled_bytes: int
    is_serialised: bool  # ptxas gave up on overlapping WGMMAs, and waits after each
    fences: int
    atomics: int
    shuffles: int  # from any lane, unlike those of a reduction
    lone_halves: int  # loads of one 16-bit element


def _inspect(kernel):
    from triton import knobs

    spilled, serialised = 0, False
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(kernel.asm["cubin"])
            binary.flush()
            command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", binary.name]
            listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        # A stack that nothing is loaded from holds no spills.
        spilled = int(re.search(r"STACK:(\d+)", listing)[1]) if "LDL" in listing else 0
        serialised = 0 < listing.count("HGMMA") <= listing.count("WARPGROUP.DEPBAR")
    patterns = (r"fence\.proxy\.async", r"\b(?:atom|red)\.global", r"shfl\.sync\.idx", r"ld\.global\.b16")
    counts = (len(re.findall(own, kernel.asm.get("ptx", ""))) for own in patterns)
    return Compiled(kernel.name, kernel.metadata.shared, spilled, serialised, *counts)


def stand_in_driver(target, sms=SMS):
    from triton.backends.compiler import GPUTarget

    *gpu, shared_memory = TARGETS[target]
    properties = {"max_shared_mem": shared_memory, "multiprocessor_count": sms}
    return SimpleNamespace(
        get_current_device=lambda: 100 * sms + list(TARGETS).index(target),  # no real GPU's
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*gpu),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def _compile(target, launch, tf32, arguments):
    import triton

    triton.runtime.driver.set_active(stand_in_driver(target))
    forget_plans()
    # By default torch allows TF32 in convolutions alone.
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    torch.backends.cudnn.conv.fp32_precision = "ieee" if tf32 is False else "tf32"
    kernels, run = [], triton.JITFunction.run

    def compile_without_launching(function, *args, warmup, **kwargs):
        compiled = run(function, *args, warmup=True, **kwargs)
        assert kwargs["enable_fp_fusion"]  # asked for, whatever this Triton's default is
        if warmup:
            return compiled
        kernels.append(_inspect(compiled))

    with mock.patch.object(triton.JITFunction, "run", compile_without_launching):
        launch(**arguments)
    return kernels


_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compile_for(target, launch, tf32=None, **arguments):
    """The kernels of `launch(**arguments)`, after checking that each fits the target's shared memory."""
    assert "TRITON_INTERPRET" not in os.environ
    kernels = _process.submit(_compile, target, launch, tf32, arguments).result()
    assert kernels
    for kernel in kernels:
        assert kernel.shared_memory <= TARGETS[target][-1], kernel
    return kernels

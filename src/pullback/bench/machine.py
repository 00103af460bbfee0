"""What this machine is, for `pullback info` and for the head of every report."""

import importlib.metadata
import platform

import torch

import pullback
from pullback.bench.selftest import CASES
from pullback.runtime import selftest
from pullback.runtime._triton_compat import triton_release
from pullback.runtime.device import current_gpu, has_triton, interpreting


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_machine() -> dict[str, str]:
    return {
        "pullback": pullback.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _triton_version(),
        "gpu": _gpu(),
        "path": _path(),
        "hopper": _hopper_path(),
    }


def _triton_version() -> str:
    if not has_triton():
        return "not installed"
    if selftest.is_trusted():
        return triton_release()
    if interpreting() or not torch.cuda.is_available():
        return f"{triton_release()}, untested: its self-test needs a GPU"
    verdicts = {name: selftest.verdict_on(name) for name in CASES if name != "sm90"}
    faults = [f"{name} {own.outcome} ({own.reason})" for name, own in verdicts.items() if own.outcome != "passed"]
    return f"{triton_release()}, self-test: {', '.join(faults) or 'passed'}"


def _gpu() -> str:
    if not torch.cuda.is_available():
        return "none"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return f"{gpu.name} ({architecture}, {gpu.total_memory / 2**30:.0f} GiB)"


def _hopper_path() -> str:
    if not (has_triton() and torch.cuda.is_available() and current_gpu().is_hopper):
        return "off, as there is no Hopper GPU"
    if not selftest.is_trusted() and (verdict := selftest.verdict_on("sm90")).outcome != "passed":
        return f"off, as its self-test {verdict.outcome} ({verdict.reason}); attention's triton backend runs"
    return "on, for large attention calls"


def _path() -> str:
    if not (interpreting() or torch.cuda.is_available()):
        return "PyTorch operators, as there is no GPU"
    if not has_triton():
        return "none: the kernels need Triton"
    if interpreting():
        return f"Triton kernels in the interpreter, with NumPy {importlib.metadata.version('numpy')}"
    return "Triton kernels on the GPU; PyTorch operators for CPU tensors and float64"

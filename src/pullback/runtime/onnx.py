"""`torch.onnx.export`, with either exporter.

While `is_exporting_onnx()`, a public function checks its arguments as always, and then hands the call to its family's
`onnx.py` in place of an operator. That states it in those of PyTorch's operators that both exporters translate. It may
branch on options, ranks and fixed sizes, but never on a batch size or a length, or the graph would serve only that one.

The TorchScript exporter gives every size as a tensor with no axes, so `int` marks those that are fixed.
"""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from pullback.runtime._torch_compat import is_exporting_onnx


def is_traced_size(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.int64 and is_exporting_onnx()


@contextlib.contextmanager
def without_tracer_warnings() -> Iterator[None]:
    """The TorchScript exporter warns of each size that a check reads, though the graph does not depend on it."""
    if torch.compiler.is_compiling() or not is_exporting_onnx():
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        yield

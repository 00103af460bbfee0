"""The process that `runtime/selftest.py` starts: small, ragged workloads, each checked against PyTorch."""

import contextlib
import dataclasses
import os
import sys

import torch

from pullback.bench.attention import Attention
from pullback.bench.case import Workload, first_line
from pullback.bench.conv import Columns, Layer
from pullback.bench.embedding import Embedding
from pullback.bench.host_tables import HostTables
from pullback.bench.layers import Causal, Depthwise
from pullback.bench.sparse import Sparse
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.runtime.selftest import INTERRUPTED, STARTED

_DEPTHWISE = Layer("depthwise", (3, 24, 18, 22), 24, 3, groups=24)

CASES: dict[str, list[Workload]] = {
    "attention": [
        Attention("shared bias", (5, 2, 200, 32), bias="shared", key_mask=True, peers=()),
        Attention("window", (2, 4, 200, 128), kv_heads=2, bias="key", causal=True, window=70, peers=()),
        Attention("documents", (1, 2, 200, 64), bias="full", documents=[(37, 150)], peers=()),
        Attention("layout", (1, 2, 512, 64), pattern="fixed-16", causal=True, peers=()),
        Attention("decoding", (2, 4, 3000, 64), kv_heads=2, bias="key", decodes=True, peers=()),
    ],
    # One for each entry of its table, with more work tiles than a GPU has SMs, so that every pipeline wraps around.
    "sm90": [
        Attention("head size 32", (75, 4, 330, 32), bias="shared", key_mask=True, peers=()),
        Attention("head size 64", (37, 4, 330, 64), bias="shared", key_mask=True, peers=()),
        Attention("causal", (9, 8, 700, 128), causal=True, peers=()),
        Attention("key bias", (9, 8, 700, 128), kv_heads=4, bias="key", causal=True, peers=()),
    ],
    "sparse": [
        Sparse(operation, operation, "fixed-16", (2, 2, 512, 64))
        for operation in ("softmax", "softmax-backward", "sdd", "dsd", "dds")
    ],
    "embedding": [
        Embedding("skewed", [1000, 7, 300], [16, 40, 128], [20, 3, 1], 300, 1.05, weighted=True),
        Embedding("half", [1000, 50], [64, 64], [5, 2], 300, 1.05, torch.float16, weight_decay=0.01),
    ],
    "row-cache": [
        HostTables("evicting", Embedding("", [1000, 50], [40, 128], [5, 2], 30, 1.05), "small", True, False, batches=2)
    ],
    "conv": [
        Layer("strided", (3, 24, 18, 22), 40, 3, 2),
        Depthwise("banded", (16, 24, 18, 22), 13),
        Layer("odd channels", (3, 5, 17, 21), 7, 3, channels_last=True),
        Layer("channels last", (3, 64, 16, 16), 64, 3, channels_last=True),
        *(
            dataclasses.replace(_DEPTHWISE, name=f"depthwise {makes}", makes=makes, channels_last=channels_last)
            for makes in ("input gradient", "output", "weight gradient")
            for channels_last in (False, True)
        ),
    ],
    "causal-conv": [
        Causal("channels first", (3, 37, 1040)),
        Causal("unaligned", (3, 37, 77), 3),
        Causal("channels last", (3, 300, 77), channels_last=True),
    ],
    "coords": [
        Columns(f"{name}, stride {stride}", (3, 5, 17, 22), 3, stride, 1, folds=name == "fold", with_compiled=False)
        for name in ("fold", "unfold")
        for stride in (1, 2)
    ],
}


def _choices(name: str) -> list[contextlib.AbstractContextManager[None]]:
    if name != "sm90":
        return [contextlib.nullcontext()]
    from pullback.ops.attention.sm90.backend import nth_config

    return [DISPATCHER.override("sm90", nth_config(number)) for number in (0, -1)]


def first_fault(name: str, device: torch.device) -> tuple[str, Exception] | None:
    """The case that fails, and how."""
    for workload in CASES[name]:
        try:
            ours = workload.prepare(device).contenders[0]
            for choice in _choices(name):
                with choice:
                    ours.check()
                    ours.check()  # a second call takes another way to the driver
        except Exception as error:
            return workload.name, error
    return None


def main(name: str, index: str) -> int:
    device = torch.zeros(1, device=f"cuda:{index}").device
    torch.cuda.set_device(device)
    print(STARTED, flush=True)
    if (fault := first_fault(name, device)) is None:
        return 0
    case, error = fault
    print(f"in the case '{case}', {first_line(error)}", flush=True)
    return INTERRUPTED if _is_shortage(error) else 1


def _is_shortage(error: Exception) -> bool:
    """Of disk or memory. The driver and torch's libraries have no exception of their own for that."""
    return isinstance(error, OSError | MemoryError) or any(own in str(error) for own in ("out of memory", "_ALLOC_"))


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # a crash while Python shuts down would pass for the kernels' fault

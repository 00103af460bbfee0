"""GPU training kernels for PyTorch, written in Triton."""

import importlib
from types import ModuleType

from pullback import compat, coords, functional, nn, optim
from pullback.compat._accelerate import accelerate
from pullback.ops.attention.api import attention, attention_varlen, prepare_mask
from pullback.ops.attention.terms import ALiBi, RelativeBias
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.block_layout.selection import BlockSelection
from pullback.ops.block_layout.selector import select_blocks, select_blocks_varlen
from pullback.ops.conv.api import conv_backward_data
from pullback.ops.sparse.api import sparse_matmul, sparse_softmax
from pullback.runtime.explain import explain

__version__ = "0.1.0"
__all__ = [
    "ALiBi",
    "BlockLayout",
    "BlockSelection",
    "RelativeBias",
    "accelerate",
    "attention",
    "attention_varlen",
    "compat",
    "conv_backward_data",
    "coords",
    "explain",
    "functional",
    "nn",
    "optim",
    "prepare_mask",
    "select_blocks",
    "select_blocks_varlen",
    "sparse_matmul",
    "sparse_softmax",
]


def __getattr__(name: str) -> ModuleType:
    if name == "distributed":  # what it needs of torch takes seconds to import
        return importlib.import_module("pullback.distributed")
    raise AttributeError(f"module 'pullback' has no attribute {name!r}")

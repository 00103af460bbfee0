"""The Triton backend, as `runtime/dispatch.py` describes one. Importing this needs Triton."""

from typing import Any

from pullback.ops.sparse.call import SPARSE
from pullback.ops.sparse.triton.heuristics import MatmulConfig, SoftmaxConfig, matmul_config, softmax_config
from pullback.ops.sparse.triton.matmul import matmul, pullback_sparse_matmul_dsd, pullback_sparse_matmul_sdd
from pullback.ops.sparse.triton.softmax import (
    pullback_sparse_softmax_bwd,
    pullback_sparse_softmax_fwd,
    softmax,
    softmax_backward,
)
from pullback.runtime.device import current_gpu

__all__ = ["config", "kernels", "matmul", "softmax", "softmax_backward", "unsupported"]


def unsupported(operation: str, call: Any) -> str | None:
    """The kernels take every call that passes the checks."""
    return None


def kernels(operation: str, call: Any) -> list[str]:
    if operation == "matmul":
        return [(pullback_sparse_matmul_sdd if call.result_index == SPARSE else pullback_sparse_matmul_dsd).__name__]
    return [(pullback_sparse_softmax_fwd if operation == "softmax" else pullback_sparse_softmax_bwd).__name__]


def config(operation: str, call: Any) -> MatmulConfig | SoftmaxConfig:
    if operation == "matmul":
        return matmul_config(call.result_index == SPARSE, call.left.shape[-1], call.left.element_size(), current_gpu())
    return softmax_config(current_gpu())

"""The launchers, under the names that `reference.py` has. Importing this needs Triton."""

from pullback.ops.sparse.triton.matmul import multiply
from pullback.ops.sparse.triton.softmax import softmax, softmax_backward

__all__ = ["multiply", "softmax", "softmax_backward"]

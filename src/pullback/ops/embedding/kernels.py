"""The launchers, under the names that `reference.py` has. Importing this needs Triton."""

from pullback.ops.embedding.backward import row_gradients, update_tables
from pullback.ops.embedding.backward_weights import weights_gradient
from pullback.ops.embedding.forward import forward

__all__ = ["forward", "row_gradients", "update_tables", "weights_gradient"]

"""The launchers, under the names that `reference.py` has. Importing this needs Triton."""

from pullback.ops.embedding.backward import add_terms, row_gradients, squared_norms, terms_of, update_tables
from pullback.ops.embedding.backward_weights import weights_gradient
from pullback.ops.embedding.forward import forward

__all__ = ["add_terms", "forward", "row_gradients", "squared_norms", "terms_of", "update_tables", "weights_gradient"]

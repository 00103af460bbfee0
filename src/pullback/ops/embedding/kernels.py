"""The launchers, under the names that `reference.py` has. Importing this needs Triton.

They write no scripts, because the number of ids changes with nearly every batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pullback.ops.embedding import backward, backward_weights
from pullback.ops.embedding import forward as lookup
from pullback.ops.embedding.snapshot import Snapshot
from pullback.runtime.device import launching_on

__all__ = ["add_terms", "forward", "row_gradients", "squared_norms", "terms_of", "update_tables", "weights_gradient"]


def _on_their_device(launcher: Callable[..., Any]) -> Callable[..., Any]:
    def launch(snapshot: Snapshot, tables: Sequence[Tensor | None], *rest: Any) -> Any:
        with launching_on(snapshot.device):
            return launcher(snapshot, tables, *rest)

    return launch


forward = _on_their_device(lookup.forward)
weights_gradient = _on_their_device(backward_weights.weights_gradient)
terms_of = _on_their_device(backward.terms_of)
squared_norms = _on_their_device(backward.squared_norms)
add_terms = _on_their_device(backward.add_terms)
row_gradients = _on_their_device(backward.row_gradients)
update_tables = _on_their_device(backward.update_tables)

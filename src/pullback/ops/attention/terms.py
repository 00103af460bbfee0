"""Biases that depend only on how far a key lies from a query, and so are never stored as matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """A term of attention's `bias` that adds `table[h, j - i + Lq - 1]` to the score of query `i` and key `j`.

    Args:
        table: `[..., H, Lq + Lk - 1]` floats. The axes before the last broadcast as a bias's do. It gets its gradient
            in its own shape and dtype. In `attention_varlen`, Lq and Lk are the maxima, and the key that `causal`
            aligns with a query takes the same entry in every sequence.
    """

    table: Tensor

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return None, (self.table,)


@dataclass(frozen=True, eq=False)
class ALiBi:
    """A term of attention's `bias` that adds `-slopes[h] * abs(j - p)`, where `causal` aligns the query with key `p`.

    Args:
        slopes: `[H]` or `[B, H]` floats, which broadcast as a bias's leading axes do. They may require a gradient.
    """

    slopes: Tensor

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return None, (self.slopes,)


# So that they can be inputs of an exported program, and of torch.func's transforms.
for _kind in (RelativeBias, ALiBi):
    torch.export.register_dataclass(_kind, serialized_type_name=f"pullback.{_kind.__name__}")

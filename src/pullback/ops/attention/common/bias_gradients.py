"""How a bias gets its gradient, which depends on its shape.

stored    [..., Lq, Lk], one for each matrix   bwd_dq stores it
atomic    [..., Lq, Lk], shared                bwd_dq adds to it atomically
ordered   the same, if it must repeat          bwd_dbias sums it in order
by_key    [..., 1, Lk]                         bwd_dkdv sums it over the queries
by_row    [..., Lq or 1, 1]                    bwd_dq finds it from the LSE and delta alone
"""

import math
from typing import NamedTuple

from torch import Tensor

from pullback.ops.attention.call import Call, matrix_shape, split_heads
from pullback.ops.attention.common.params import Setup


class BiasGradients(NamedTuple):
    """The wanted gradients, sorted as above."""

    stored: list[Tensor]
    atomic: list[Tensor]
    ordered: list[Tensor]
    by_key: list[Tensor]
    by_row: list[Tensor]


def sort_bias_gradients(dbiases: list[Tensor | None], setup: Setup) -> BiasGradients:
    kinds = BiasGradients([], [], [], [], [])
    for dbias in dbiases:
        if dbias is None:
            continue
        queries, keys = matrix_shape(dbias)
        matrices = math.prod(dbias.shape[:-2])
        if keys == 1:
            kinds.by_row.append(dbias)
        elif queries == 1:
            kinds.by_key.append(dbias)
        elif matrices == math.prod(setup.axes.sizes):
            kinds.stored.append(dbias)
        elif setup.can_pad(matrices) and not setup.is_deterministic:
            kinds.atomic.append(dbias)
        else:
            kinds.ordered.append(dbias)
    return kinds


def reduce_into(gradient: Tensor, terms: Tensor, call: Call, by_row: bool = False) -> None:
    target = split_heads(gradient, call)
    target.copy_(split_heads(terms.mT if by_row else terms, call).sum_to_size(target.shape))

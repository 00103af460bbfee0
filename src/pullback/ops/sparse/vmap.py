"""Under `torch.func.vmap`, the mapped axis joins the batch of a single call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.runtime.ops import folded, in_front


def matmul_rule(operator: Any, size: int, axes: Sequence[Any], first: Tensor, second: Tensor, *rest: Any) -> Any:
    first, second = in_front(first, axes[0], size), in_front(second, axes[1], size)
    return operator(first.flatten(0, 1), second.flatten(0, 1), *rest).unflatten(0, first.shape[:2])


def softmax_rule(operator: Any, size: int, axes: Sequence[Any], layout: Tensor, x: Tensor, *rest: Any) -> Any:
    x = in_front(x, axes[1], size)

    def term(own: Tensor, axis: int | None) -> Tensor:
        if axis is None and len(own) == 1:
            return own
        own = in_front(own, axis, size)
        # An expanded axis stays so, or a padding mask might be copied at the size of the dense scores.
        least = own[(slice(None), slice(None), *[slice(None if step else 1) for step in own.stride()[2:]])]
        return least.expand(*x.shape[:2], -1, -1, -1).flatten(0, 1).expand(-1, *own.shape[2:])

    terms = [list(map(term, own, own_axes)) for own, own_axes in zip(rest[:3], axes[2:], strict=False)]
    return operator(layout, x.flatten(0, 1), *terms, *rest[3:]).unflatten(0, x.shape[:2])


def softmax_backward_rule(operator: Any, size: int, axes: Sequence[Any], layout: Tensor, *arguments: Any) -> Any:
    """Each sample gets its own gradient of a bias. The operator reads only the biases' shapes and dtypes."""
    y, dy, *given, scale = arguments
    y = in_front(y, axes[1], size)
    lists = [
        [in_front(bias, axis, size) for bias, axis in zip(own, own_axes, strict=True)]
        for own, own_axes in zip(given, axes[3:], strict=False)
    ]

    def stand_in(bias: Tensor) -> Tensor:
        dtype = torch.promote_types(bias.dtype, torch.float32)
        return bias.new_empty((), dtype=dtype).expand(size * y.shape[1], *bias.shape[2:])

    stand_ins = [list(map(stand_in, own)) for own in lists]
    gradients = operator(layout, y.flatten(0, 1), folded(dy, axes[2], size), *stand_ins, scale)
    pairs = zip(gradients, (y, *lists[0], *lists[1]), strict=True)
    return [own.unflatten(0, y.shape[:2]).sum_to_size(like.shape).to(like.dtype) for own, like in pairs]

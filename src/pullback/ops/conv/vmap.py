"""Under `torch.func.vmap`, the mapped axis joins the batch or the groups of a single call."""

from collections.abc import Sequence
from typing import Any

from pullback.ops.conv.call import WGRAD
from pullback.runtime.ops import folded


def pass_rule(kind: int, operator: Any, size: int, axes: Sequence[Any], *arguments: Any) -> Any:
    first, second, bias, shape, *settings, groups = arguments
    roles = [role for role in range(3) if role != kind]
    operands = list(zip((first, second), axes, roles, strict=False))
    if kind != WGRAD and axes[roles.index(WGRAD)] is None and axes[2] is None:  # the samples share weight and bias
        first, second = (own if role == WGRAD else folded(own, axis, size) for own, axis, role in operands)
        result = operator(first, second, bias, [size * shape[0], *shape[1:]], *settings, groups)
        return result.unflatten(0, (size, shape[0]))
    first, second = (folded(own, axis, size, _grouped_axis(role)) for own, axis, role in operands)
    bias, into = None if bias is None else folded(bias, axes[2], size), _grouped_axis(kind)
    wider = [own * size if axis == into else own for axis, own in enumerate(shape)]
    result = operator(first, second, bias, wider, *settings, groups * size)
    return result.unflatten(into, (size, shape[into])).movedim(into, 0)


def _grouped_axis(role: int) -> int:
    """Of one of a `Convolution`'s three tensors."""
    return 0 if role == WGRAD else 1

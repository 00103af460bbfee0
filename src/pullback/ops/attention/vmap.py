"""Under `torch.func.vmap`, the mapped axis becomes one more leading axis of a single call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pullback.ops.attention.call import Call
from pullback.runtime.ops import by_sample


def pack_rule(operator: Any, size: int, axes: Sequence[Any], mask: Tensor) -> Any:
    return operator(mask.movedim(axes[0], 0))


def forward_rule(operator: Any, size: int, axes: Sequence[Any], *arguments: Any) -> Any:
    call = Call(*arguments)
    if _goes_by_sample(call):
        return by_sample(operator, size, axes, *arguments)
    return operator(*_batched(call, Call(*axes), size, [False] * len(call.learned_terms)))


def backward_rule(operator: Any, size: int, axes: Sequence[Any], *arguments: Any) -> Any:
    *saved, wanted = arguments[:5]
    call, call_axes = Call(*arguments[5:]), Call(*axes[5:])
    if _goes_by_sample(call):
        return by_sample(operator, size, axes, *arguments)
    saved = [None if own is None else _in_front(own, axis, size) for own, axis in zip(saved, axes, strict=False)]
    dq, dk, dv, *others = operator(*saved, wanted, *_batched(call, call_axes, size, wanted))
    terms = zip(call.learned_terms, (call_axes.sinks, *call_axes.biases, call_axes.table), wanted, strict=False)
    shapes = [_in_front(term, axis, size).shape for term, axis, is_wanted in terms if is_wanted]
    return [dq, dk, dv, *(own.view(shape) for own, shape in zip(others, shapes, strict=True))]


def _goes_by_sample(call: Call) -> bool:
    """Dropout numbers the matrices of a call, and a backward may be mapped where its forward was not."""
    return call.seed is not None or call.is_varlen


def _in_front(tensor: Any, axis: Any, size: int) -> Any:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _batched(call: Call, axes: Any, size: int, wanted: Sequence[bool]) -> Call:
    """A term that is not mapped stays shared, unless each sample wants its gradient."""
    q, k, v = (_in_front(own, axis, size) for own, axis in zip(call[:3], axes, strict=False))

    def term(own: Any, axis: Any, is_wanted: bool = False) -> Any:
        if own is None or (axis is None and not is_wanted):
            return own
        own = _in_front(own, axis, size)
        return own[(slice(None), *[None] * (q.ndim - own.ndim))]

    return call._replace(
        q=q,
        k=k,
        v=v,
        sinks=term(call.sinks, axes.sinks, wanted[0]),
        slopes=term(call.slopes, axes.slopes),
        biases=list(map(term, call.biases, axes.biases, wanted[1:])),
        table=term(call.table, axes.table, wanted[-1]),
        selection=term(call.selection, axes.selection),
        key_masks=list(map(term, call.key_masks, axes.key_masks)),
        mask_bits=list(map(term, call.mask_bits, axes.mask_bits)),
        block_masks=list(map(term, call.block_masks, axes.block_masks)),
    )

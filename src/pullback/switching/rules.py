"""What each of torch's functions does to `Scores`. A rule gives None for a call that it cannot defer."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.runtime import _torch_compat as compat
from pullback.runtime.trees import leaves
from pullback.switching import gains
from pullback.switching.deferred import Deferred, computed
from pullback.switching.scores import Placed, Scores

HIDES = -1e4  # a fill value under which a weight is 0 in float32
OUTLINES_KEPT = 1024

Rule = Callable[..., Scores | None]

_outlines: dict[Any, Scores] = {}


class Follower(Protocol):
    def may_defer(self, q: Tensor, shape: tuple[int, ...]) -> bool: ...
    def attend(self, weights: Any, v: Any) -> Tensor | None: ...


def terms_of(mask: Any) -> list[Any]:
    """The biases that a model has added up, or else `mask` alone."""
    scores = scores_of(mask)
    return (None if scores is None else scores.terms()) or [computed(mask)]


def operand(value: Any) -> Any:
    """A sum that was deferred as biases, but is none. Grad mode decides that deferral, so it must not stop a call."""
    return computed(value) if isinstance(value, Deferred) and not value.step.is_attention else value


def scores_of(value: Any) -> Scores | None:
    """Not across a change of grad mode, as within an autograd function."""
    is_open = isinstance(value, Deferred) and not value.step.is_spent and value.step.has_grad == torch.is_grad_enabled()
    return value.step.scores if is_open else None


def _open(value: Any) -> Scores | None:
    """Scores that still await their softmax."""
    scores = scores_of(value)
    return None if scores is None or scores.q is None or scores.is_softmaxed else scores


def _number(value: Any) -> float | None:
    """One on a GPU cannot be read without waiting."""
    if isinstance(value, Tensor):
        is_free = gains.are_plain(value) and value.ndim == 0 and value.is_cpu and not value.requires_grad
        return float(value) if is_free else None
    return float(value) if isinstance(value, (int, float)) else None


def expanded(tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape[:-2] == leading else tensor.expand(*leading, -1, -1)


def _broadcast(*shapes: Any) -> tuple[int, ...] | None:
    """torch's own imports a computer algebra system."""
    rank = max(map(len, shapes))
    columns = [
        set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(own)) + tuple(own) for own in shapes), strict=True)
    ]
    return None if any(len(sizes) > 1 for sizes in columns) else tuple(max(sizes, default=1) for sizes in columns)


def _einsum_roles(equation: str) -> tuple[str, str, str, str, str, str, str] | None:
    """For a batched matmul: its three subscripts; then the letters of the batch, row, column and sum."""
    if not (match := re.fullmatch(r"([^,>]+),([^,>]+)->(.+)", equation.replace(" ", "").replace("...", "."))):
        return None
    first, second, result = match.groups()
    if any(len(set(own)) != len(own) for own in match.groups()):
        return None
    batch = "".join(letter for letter in result if letter in first and letter in second)
    singles = set(first) - set(second), set(second) - set(first), set(first) & set(second) - set(result)
    if any(len(own) != 1 or "." in own for own in singles) or set(result) != {*batch, *singles[0], *singles[1]}:
        return None
    row, column, summed = (own.pop() for own in singles)
    return first, second, result, batch, row, column, summed


def _permuted(tensor: Tensor, old: str, new: str) -> Tensor:
    return tensor if old == new else torch.einsum(f"{old}->{new}".replace(".", "..."), tensor)


# The first step.


def _product(mode: Follower, q: Any, keys: Any) -> Scores | None:
    q, keys = operand(q), operand(keys)
    if not gains.are_plain(q, keys) or min(q.ndim, keys.ndim) < 3 or not q.is_floating_point():
        return None
    leading, dtype = _broadcast(q.shape[:-2], keys.shape[:-2]), gains.computed_dtype(q)
    if leading is None or (q.shape[-1], dtype, q.device) != (keys.shape[-2], gains.computed_dtype(keys), keys.device):
        return None
    shape = (*leading, q.shape[-2], keys.shape[-1])
    if 0 in shape or not mode.may_defer(q, shape):
        return None
    queries, keys = (Placed(expanded(own.to(dtype), leading), leading) for own in (q, keys.mT))
    return Scores(shape, dtype, queries, keys)


def _biased_product(mode: Follower, input: Any, batch1: Any, batch2: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    if (scores := _product(mode, batch1, batch2)) is None or _number(alpha) is None or _number(beta) is None:
        return None
    scores = scores._replace(scale=float(alpha))
    return scores if beta == 0 else _with_bias(scores, input if beta == 1 else input * beta, scores.dtype)


def _einsum_product(mode: Follower, equation: Any, *operands: Any) -> Scores | None:
    operands = tuple(map(operand, leaves(operands)))
    if len(operands) != 2 or not gains.are_plain(*operands) or not (roles := _einsum_roles(equation)):
        return None
    first, second, result, batch, row, column, summed = roles
    if result == batch + column + row:
        first, second, row, column, operands = second, first, column, row, operands[::-1]
    if result != batch + row + column:
        return None
    q, keys = (
        _permuted(operands[0], first, batch + row + summed),
        _permuted(operands[1], second, batch + summed + column),
    )
    return _product(mode, q, keys)


def _sum_of_biases(mode: Follower, first: Any, second: Any) -> Scores | None:
    """Added up, a shared bias and a mask for each sample would be as large as the scores, and so would its gradient."""
    if not (isinstance(second, Tensor) and gains.are_plain(first, second) and min(first.ndim, second.ndim) >= 3):
        return None
    if first.shape == second.shape or not (first.is_floating_point() and second.is_floating_point()):
        return None
    shape = _broadcast(first.shape, second.shape)
    smaller, larger = sorted((first, second), key=Tensor.numel)
    if shape is None or first.device != second.device or first.shape[-1] != second.shape[-1]:
        return None
    if math.prod(shape) == larger.numel() and (larger.requires_grad or not smaller.requires_grad):
        return None
    biases = Placed(first, shape[:-2]), Placed(second, shape[:-2])
    return Scores(shape, torch.promote_types(first.dtype, second.dtype), biases=biases)


# The steps between.


def _with_bias(scores: Scores, bias: Any, dtype: torch.dtype | None = None) -> Scores | None:
    if not isinstance(bias, Tensor) or not bias.is_floating_point() or not scores.fits(bias):
        return None
    if not gains.are_plain(*(terms := terms_of(bias))) or (scores.q and bias.device != scores.q.tensor.device):
        return None
    dtype = dtype or (torch.promote_types(scores.dtype, bias.dtype) if bias.ndim else scores.dtype)
    return scores._replace(dtype=dtype, biases=scores.biases + tuple(Placed(own, scores.leading) for own in terms))


def _add(first: Any, second: Any) -> Scores | None:
    if (scores := _open(first)) is not None:
        return _with_bias(scores, second) if isinstance(second, Tensor) or second != 0 else scores._replace()
    return None if _open(second) is None else _add(second, first)


def _subtract(first: Any, second: Any) -> Scores | None:
    return _add(first, -second) if _open(first) is not None and gains.are_plain(second := operand(second)) else None


def _multiply(first: Any, second: Any) -> Scores | None:
    if (scores := _open(first)) is None:
        return None if _open(second) is None else _multiply(second, first)
    if (number := _number(second := operand(second))) is not None:
        if scores.masks and not (fill := scores.fill * number) <= HIDES:
            return None
        biases = tuple(own._replace(tensor=own.tensor * number) for own in scores.biases)
        return scores._replace(scale=scores.scale * number, biases=biases, fill=fill if scores.masks else scores.fill)
    # A factor for each head or query, as SwinV2 has, goes into q.
    if (
        scores.biases
        or scores.masks
        or not gains.are_plain(second)
        or not scores.fits(second)
        or second.shape[-1:] not in ((), (1,))
    ):
        return None
    if (q := scores.q) is None or q.leading != scores.leading:
        return None
    dtype = torch.promote_types(scores.dtype, second.dtype) if second.ndim else scores.dtype
    return scores._replace(dtype=dtype, q=q._replace(tensor=(q.tensor * second).to(q.tensor.dtype)))


def _divide(first: Any, second: Any) -> Scores | None:
    if _open(first) is None or (number := _number(second := operand(second))) == 0:
        return None
    return _multiply(first, 1 / (second if number is None else number)) if number or gains.are_plain(second) else None


def _keep(scores: Scores | None, kept: Callable[[], Tensor], mask: Any, fill: Any) -> Scores | None:
    if scores is None or (fill := _number(fill)) is None or not fill <= HIDES:
        return None
    if not gains.are_plain(mask) or mask.dtype != torch.bool or not scores.fits(mask) or mask.ndim == 0:
        return None
    masks = (*scores.masks, Placed(kept(), scores.leading))
    return scores._replace(masks=masks, fill=max(scores.fill, fill))


def _masked_fill(input: Any, mask: Any, value: Any) -> Scores | None:
    return _keep(_open(input), lambda: ~mask, mask, value)


def _where(condition: Any, input: Any, other: Any) -> Scores | None:
    if _open(input) is None:
        return _masked_fill(other, condition, input)
    return _keep(_open(input), lambda: condition, condition, other)


def _softmax(input: Any, dim: Any, dtype: Any = None, _stacklevel: Any = None) -> Scores | None:
    if (scores := _open(input)) is None or dim not in (-1, input.ndim - 1):
        return None
    widens = input.is_cuda and compat.autocast_dtype(input.device) is not None and input.dtype != torch.float64
    return scores._replace(is_softmaxed=True, dtype=dtype or (torch.float32 if widens else scores.dtype))


def _dropout(input: Any, p: float = 0.5, training: bool = True) -> Scores | None:
    if (scores := scores_of(input)) is None or not training or p == 0:
        return scores
    return scores._replace(dropout=p) if scores.is_softmaxed and not scores.dropout and 0 < p < 1 else None


def _cast(input: Any, *targets: Any, **named: Any) -> Scores | None:
    if (scores := scores_of(input)) is None or not (targets or named):
        return None
    dtype = scores.dtype
    for own in (*targets, *named.values()):
        if isinstance(own, (Tensor, torch.device)) and getattr(own, "device", own) != input.device:
            return None
        if not isinstance(own, (Tensor, torch.dtype, torch.device)):
            return None
        dtype = own if isinstance(own, torch.dtype) else getattr(own, "dtype", dtype)
    if dtype == scores.dtype:
        return scores
    return scores._replace(dtype=dtype) if dtype.is_floating_point and scores.q is not None else None


def outline_of(func: Any, scores: Scores, args: Any, kwargs: Any) -> Scores:
    """The shape and dtype of a call's result. Some operators take a millisecond on meta tensors, so they are kept."""
    key = func, scores.shape, scores.dtype, repr((args, kwargs))  # a slice has no hash before Python 3.12
    if (outline := _outlines.get(key)) is None:
        like = func(torch.empty(scores.shape, dtype=scores.dtype, device="meta"), *args, **kwargs)
        if len(_outlines) >= OUTLINES_KEPT:
            _outlines.clear()
        outline = _outlines[key] = Scores(tuple(like.shape), like.dtype)
    return outline


def _viewed(func: Any, input: Any, *args: Any, **kwargs: Any) -> Scores | None:
    if (scores := scores_of(input)) is None or any(isinstance(own, (Tensor, torch.dtype)) for own in args):
        return None
    shape = outline_of(func, scores, args, kwargs).shape
    return scores._replace(shape=shape) if len(shape) > 2 and shape[-2:] == scores.shape[-2:] else None


# The last step.


def _end(mode: Follower, weights: Any, v: Any) -> Tensor | None:
    return mode.attend(weights, operand(v))


def _einsum_end(mode: Follower, equation: Any, *operands: Any) -> Tensor | None:
    operands = tuple(map(operand, leaves(operands)))
    if len(operands) != 2 or not (roles := _einsum_roles(equation)):
        return None
    first, second, result, _, row, column, summed = roles
    if not isinstance(operands[0], Deferred):
        first, second, row, column, operands = second, first, column, row, operands[::-1]
    if first[-2:] != row + summed or not gains.are_plain(operands[1]):
        return None
    out = mode.attend(operands[0], _permuted(operands[1], second, first[:-2] + summed + column))
    return None if out is None else _permuted(out, first[:-1] + column, result)


def _named(*names: str) -> list[Any]:
    return [getattr(home, name) for name in names for home in (torch, Tensor) if hasattr(home, name)]


_MATMULS = _named("matmul", "__matmul__", "bmm")
VIEWS = set(_named("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"))
OF_WEIGHTS = set(_named("mean", "__getitem__", "broadcast_to", "expand", "transpose", "permute"))
STARTS: dict[Any, Rule] = {
    **dict.fromkeys(_MATMULS, _product),
    **dict.fromkeys(_named("baddbmm"), _biased_product),
    **dict.fromkeys(_named("add", "__add__"), _sum_of_biases),
    torch.einsum: _einsum_product,
}
STEPS: dict[Any, Rule] = {
    **dict.fromkeys(_named("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(_named("sub", "__sub__"), _subtract),
    **dict.fromkeys(_named("mul", "__mul__", "__rmul__"), _multiply),
    **dict.fromkeys(_named("div", "true_divide", "__truediv__"), _divide),
    **dict.fromkeys(_named("masked_fill"), _masked_fill),
    **dict.fromkeys((*_named("softmax"), F.softmax), _softmax),
    **dict.fromkeys((Tensor.to, Tensor.type, Tensor.type_as), _cast),
    **{func: functools.partial(_viewed, func) for func in VIEWS},
    Tensor.float: functools.partial(_cast, dtype=torch.float32),
    Tensor.contiguous: scores_of,
    torch.where: _where,
    F.dropout: _dropout,
}
ENDS: dict[Any, Callable[..., Tensor | None]] = {**dict.fromkeys(_MATMULS, _end), torch.einsum: _einsum_end}
# What stands in for a call in place.
PURE = {
    getattr(Tensor, own): getattr(Tensor, name)
    for name in ("add", "sub", "mul", "div", "masked_fill")
    for own in (f"{name}_", f"__i{name}__", f"__itrue{name}__")
    if hasattr(Tensor, own)
}

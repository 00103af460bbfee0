"""A table's `grad` between a backward and `step()`: a placeholder tensor with no memory, backed by `_kept.py`.

So clipping, GradScaler and `zero_grad` work unchanged. Norms, scaling and zeroing act on the linearised gradient. Any
other operator gets the dense gradient that `nn.Embedding` would have.
"""

import collections
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from pullback.optim._kept import Kept
from pullback.optim._state import TrainedTables
from pullback.runtime._torch_compat import allow_in_foreach, arguments_of, tree_map_only, wrapper_of
from pullback.runtime.dtensors import is_dtensor

aten = torch.ops.aten

_ONLY_SCALED = (
    "through an enclosing model, the gradient of sharded tables can only be read, zeroed, and scaled in place. "
    "Use the tables' own parameters(); or for clip_grad_value_, the optimizer's max_gradient"
)


class KeptRef:
    """Shared by one step's placeholders, so that one assignment points them all at the next step's gradient."""

    def __init__(self, kept: Kept) -> None:
        self.kept = kept


class KeptGradient(Tensor):
    ref: KeptRef
    table: int | None  # None stands for all tables of a sharded module, and reads as their norm
    mark: object  # identifies it without keeping it alive

    @staticmethod
    def of(kept: Kept, table: int | None, like: Tensor, dtype: torch.dtype | None = None) -> "KeptGradient":
        return KeptGradient.sharing(KeptRef(kept), table, like, dtype)

    @staticmethod
    def sharing(ref: KeptRef, table: int | None, like: Tensor, dtype: torch.dtype | None = None) -> "KeptGradient":
        gradient = wrapper_of(KeptGradient, like.shape, dtype or like.dtype, like.device)
        gradient.ref, gradient.table, gradient.mark = ref, table, object()
        return gradient

    @property
    def kept(self) -> Kept:
        return self.ref.kept

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """Sums are float32. GradScaler would refuse a float16 table's gradient."""
        declared: torch.dtype = super().dtype
        return torch.float32 if declared == torch.float16 else declared

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, KeptGradient) and (values.kept, values.table) == (self.kept, self.table):
            return
        if self.table is None:
            raise NotImplementedError(_ONLY_SCALED)
        values = values.values_of() if isinstance(values, KeptGradient) else values.detach()
        self.kept.drop([self.table])
        self.kept.set_dense(self.table, values)

    def values_of(self, lasting: bool = False) -> Tensor:
        if self.table is not None:
            return self.kept.dense(self.table, lasting)
        if lasting:
            raise NotImplementedError(_ONLY_SCALED)
        return self.total_norm()

    def total_norm(self) -> Tensor:
        squares = self.kept.squared_norms()
        return (squares.sum() if self.table is None else squares[self.table]).sqrt()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of embedding tables, kept for step(), of shape {list(self.shape)}>"

    # torch serves these from a tensor's memory, and not by an operator.

    def tolist(self) -> Any:
        return self.values_of().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.values_of(lasting=self.table is not None).numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_of().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.values_of().clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        serve, kwargs = _SERVED.get(func), kwargs or {}
        result = NotImplemented if serve is None else serve(func, *args, **kwargs)
        return _on_dense(func, args, kwargs) if result is NotImplemented else result


allow_in_foreach(KeptGradient)


def _on_dense(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Collectives write to their tensors without saying so."""
    lasts = {own.name: own.alias_info is not None or func.namespace != "aten" for own in arguments_of(func)}

    def dense(name: str, value: Any) -> Any:
        return tree_map_only(KeptGradient, lambda own: own.values_of(lasts[name]), value)

    return func(*map(dense, lasts, args), **{name: dense(name, value) for name, value in kwargs.items()})


def _split(tensors: Tensor | Sequence[Tensor]) -> tuple[list[KeptGradient], list[Tensor]]:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    ours = [own for own in tensors if isinstance(own, KeptGradient)]
    return ours, [own for own in tensors if not isinstance(own, KeptGradient)]


def _alias(func: Any, gradient: KeptGradient) -> Tensor:
    return KeptGradient.of(gradient.kept, gradient.table, gradient, super(KeptGradient, gradient).dtype)


def _norms(func: Any, tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    ours, others = _split(tensors)
    if ord != 2:
        if any(own.table is None for own in ours):
            raise NotImplementedError(f"norm_type must be 2 for the gradient of sharded tables, but got {ord}")
        return NotImplemented
    roots = {kept: kept.squared_norms().sqrt().to(dtype) for kept in dict.fromkeys(own.kept for own in ours)}
    theirs = iter(aten._foreach_norm.Scalar(others, 2, dtype) if others else ())

    def norm(own: KeptGradient) -> Tensor:
        return roots[own.kept].square().sum().sqrt() if own.table is None else roots[own.kept][own.table]

    return [norm(own) if isinstance(own, KeptGradient) else next(theirs) for own in tensors]


def _norm(func: Any, gradient: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    norms = NotImplemented if dim or keepdim else _norms(func, [gradient], ord, **options)
    return norms if norms is NotImplemented else norms[0]


def _scaler(each: Any) -> Callable[..., Any]:
    def scale(func: Any, tensors: Tensor | Sequence[Tensor], factor: Any) -> Any:
        ours, others = _split(tensors)
        if not ours or (isinstance(factor, Tensor) and (factor.numel() != 1 or isinstance(factor, KeptGradient))):
            return NotImplemented
        # By name: torch would try each overload, and print the tensors for those that fail, which waits for the GPU.
        overload = each.Tensor if isinstance(factor, Tensor) else each.Scalar
        if isinstance(factor, Tensor):
            factor = (factor.full_tensor() if is_dtensor(factor) else factor).reshape(())  # type: ignore[attr-defined]
        for group in (others, [target for own in ours for target in own.kept.to_scale(own.table)]):
            if group:
                overload(group, factor)
        return tensors if isinstance(tensors, Tensor) else None

    return scale


def _zero(func: Any, tensors: Tensor | Sequence[Tensor]) -> Any:
    ours, others = _split(tensors)
    for kept in {own.kept for own in ours}:
        tables = [own.table for own in ours if own.kept is kept]
        kept.drop(n for n in range(len(kept.owner.table_set.schema.names)) if n in tables or None in tables)
    if others:
        aten._foreach_zero_.default(others)
    return tensors if isinstance(tensors, Tensor) else None


def _unscale(func: Any, tensors: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    ours, others = _split(tensors)
    for kept in dict.fromkeys(own.kept for own in ours):
        func([kept.zero_if_finite()], found_inf, inverse)
        kept.unscale(inverse)
    if others:
        func(others, found_inf, inverse)


_SERVED: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _norms,
    aten.zero_.default: _zero,
    aten._foreach_zero_.default: _zero,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    **{
        overload: _scaler(each)
        for one, each in ((aten.mul_, aten._foreach_mul_), (aten.div_, aten._foreach_div_))
        for overload in (one.Tensor, one.Scalar, each.Tensor, each.Scalar)
    },
}

_exhaust = collections.deque[None](maxlen=0).extend


def set_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    _exhaust(map(setattr, parameters, repeat("grad"), gradients))


class Placeholders:
    """The `grad`s of all trained tables, set and recognised at once.

    Making a tensor for each table would dominate a step's host time. So those of one step are recycled for the next,
    unless a user still holds one. While installed, only the tables hold them, so dropping them frees what was kept.
    """

    def __init__(self, trained: TrainedTables) -> None:
        self.trained = trained
        self._marks: list[object] = [object()]  # of what each `grad` was set to
        self._spare: list[KeptGradient] = []
        self._attributes = 0

    def install(self, kept: Kept) -> None:
        parameters, flags = self.trained.parameters, self.trained.flags
        gradients, self._spare = self._spare, []
        if gradients:
            gradients[0].ref.kept = kept
            try:
                set_gradients(compress(parameters, flags), gradients)
                return
            except RuntimeError:  # a table has another dtype by now
                pass
        ref = KeptRef(kept)
        made = [
            KeptGradient.sharing(ref, number, own) if flags[number] else None for number, own in enumerate(parameters)
        ]
        gradients = [own for own in made if own is not None]
        self._marks = [None if own is None else own.mark for own in made]
        self._attributes = sum(map(len, map(vars, gradients)))
        set_gradients(compress(parameters, flags), gradients)

    def are_intact(self, gradients: Sequence[Tensor | None]) -> bool:
        """Whether every table's `grad` is as `install` left it."""
        return all(map(operator.is_, map(getattr, gradients, repeat("mark"), gradients), self._marks))

    def recycle(self, gradients: list[Tensor | None]) -> None:
        """`gradients` must be the caller's only reference to the `grad`s that it has dropped. It is emptied."""
        if not self.are_intact(gradients):
            return
        spare: list[KeptGradient] = [*compress(gradients, self.trained.flags)]  # type: ignore[list-item]
        gradients.clear()
        # The list and the call have a reference each. A holder in C++ adds one, as one in Python does.
        if (
            sum(map(sys.getrefcount, spare)) == 2 * len(spare)
            and not any(map(weakref.getweakrefcount, spare))
            and sum(map(len, map(vars, spare))) == self._attributes
        ):
            del spare[0].ref.kept
            self._spare = spare

"""A tensor that stands for scores, weights or a causal filter's sums, and is computed only if something reads it.

It keeps the model's own call, so reading it gives just what torch would have. It also has a node in the autograd graph,
for the code that goes around `__torch_function__`: TorchScript, and custom autograd functions.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pullback.runtime import _torch_compat as compat
from pullback.runtime.trees import leaves, mapped
from pullback.switching.scores import Scores

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")),
    *(getattr(Tensor, name).__get__ for name in ("layout", "is_nested")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
}
# They take only a shape, dtype or device from their second tensor.
_LIKE_ANOTHER = {Tensor.view_as, Tensor.reshape_as, Tensor.expand_as, Tensor.type_as, Tensor.to}
_MAKE_ALIKE = {
    *(getattr(torch, f"{name}_like") for name in ("ones", "zeros", "empty", "full")),
    *(getattr(Tensor, f"new_{name}") for name in ("ones", "zeros", "empty", "full", "tensor")),
}


class Step:
    """One call that has been put off. `scores` says what it stands for, until it is computed."""

    def __init__(self, owner: Any, scores: Scores, func: Callable[..., Tensor], args: Any, kwargs: Any) -> None:
        self.owner, self.func, self.dtype = owner, func, scores.dtype
        self.scores: Scores | None = scores
        self.number = 0  # of a first step, among its layer's calls that could have been one
        self.is_spent = False  # a kernel has done its work, so computing it is a loss
        self.arguments = mapped(lambda own: own.step if isinstance(own, Deferred) else own, (args, kwargs))
        operands = [own for own in leaves(self.arguments) if isinstance(own, (Step, Tensor))]
        # A sum of biases is no parent: a model may want it again, and it is cheap to compute.
        self.parents = [own for own in operands if isinstance(own, Step) and own.is_attention]
        self.is_attention: bool = scores.q is not None or bool(self.parents)
        self.sources = [own for own in operands if isinstance(own, Tensor)]
        self.device: torch.device = operands[0].device
        self._versions = _versions_of(self.sources)
        self.has_grad, self._autocast = torch.is_grad_enabled(), compat.autocast_dtype(self.device)
        self._value: Tensor | None = None
        self._inputs: list[Tensor] = []
        self.tensor: Callable[[], Tensor | None]  # a weak reference
        owner.steps.append(weakref.ref(self))

    @property
    def is_held(self) -> bool:
        """Whether the model still has its tensor, and not merely a later step."""
        return self.tensor() is not None

    def chain(self) -> set["Step"]:
        return {self}.union(*(parent.chain() for parent in self.parents))

    def value(self) -> Tensor:
        if self._value is None:
            is_freed = any(own.numel() and not own.untyped_storage().nbytes() for own in self.sources)  # as by FSDP
            if is_freed or _versions_of(self.sources) != self._versions:
                raise RuntimeError(
                    "these attention weights were not asked for, so pullback.accelerate put off computing them, and a "
                    "tensor that they depend on has since been changed in place. Pass output_attentions=True"
                )
            self.owner.note_read(self)
            self.scores = None
            with (
                compat.with_autograd(),
                torch.set_grad_enabled(self.has_grad),
                torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None),
            ):
                args, kwargs = mapped(self._input, self.arguments)
                self._value = self.func(*args, **kwargs).to(self.dtype)
            self._node = self._value.grad_fn
        return self._value

    def _input(self, operand: Any) -> Any:
        """Each gets a view of its own, or one that depends on another would be counted twice in `gradients`."""
        if not isinstance(operand, (Step, Tensor)):
            return operand
        tensor = operand.value() if isinstance(operand, Step) else operand
        self._inputs.append(tensor.view_as(tensor) if tensor.requires_grad else tensor)
        return self._inputs[-1]

    def gradients(self, cotangent: Tensor) -> list[Tensor | None]:
        value = self.value()
        if value.grad_fn is not self._node:
            raise RuntimeError("attention scores that pullback.accelerate had deferred were changed in place")
        wanted = [own for own in self._inputs if own.requires_grad]
        found = torch.autograd.grad(value, wanted, cotangent, True, torch.is_grad_enabled(), allow_unused=True)
        remaining = iter(found)
        return [next(remaining) if own.requires_grad else None for own in self._inputs]


class Deferred(Tensor):
    step: Step
    has_alias, version = False, 0

    @classmethod
    @compat.compiled_only_inline
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA or (func in _LIKE_ANOTHER and not isinstance(args[0], Deferred)):
            with compat.without_subclass_hooks():
                return func(*args, **kwargs)
        if func in _MAKE_ALIKE and isinstance(given := args[0], Deferred):
            with compat.without_subclass_hooks():
                like = torch.empty((), dtype=given.dtype, device=given.device).expand(given.shape)
            return func(like, *mapped(computed, args[1:]), **kwargs)
        deferred = [own for own in leaves((args, kwargs)) if isinstance(own, Deferred)]
        with compat.without_subclass_hooks():
            if func is Tensor.register_hook and deferred[0].step.is_spent:  # FSDP hooks all of a layer's results
                return func(*args, **kwargs)
            if any(_versions_of([own]) not in ([], [own.version]) for own in deferred):
                return func(*args, **kwargs)  # an autograd function has written to one, and must get its gradient
        if (result := deferred[0].step.owner.continued(func, args, kwargs)) is not None:
            return result
        values, kwargs = mapped(computed, (args, kwargs))
        result = func(*values, **kwargs)
        is_written = args and result is values[0] and getattr(func, "__name__", "").endswith("_")
        return args[0] if is_written else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        values, kwargs = mapped(lambda own: own.step.value().detach() if isinstance(own, cls) else own, (args, kwargs))
        return func(*values, **kwargs or {})


def computed(value: Any) -> Any:
    return value.step.value() if isinstance(value, Deferred) else value


def defer(owner: Any, scores: Scores, func: Any, args: Any, kwargs: Any, in_place: bool = False) -> Deferred:
    """`func(*args, **kwargs)`. If `in_place`, the first argument comes to stand for that."""
    tensors = [own for own in leaves((args, kwargs)) if isinstance(own, Tensor)]
    step = Step(owner, scores, func, args, kwargs)
    with compat.without_subclass_hooks():
        result = args[0] if in_place else compat.wrapper_of(Deferred, scores.shape, scores.dtype, step.device)
        if torch.is_grad_enabled() and any(own.requires_grad for own in tensors):
            result = _attach((step, result, in_place), *tensors)
        result.version = sum(_versions_of([result]))
    result.step, step.tensor = step, weakref.ref(result)
    return result


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: tuple[Step, Tensor, bool], *tensors: Tensor) -> Tensor:
        ctx.step, result, in_place = made
        if in_place:
            ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, *ctx.step.gradients(cotangent)


_attach = compat.bare_apply(_Deferred)


def _versions_of(tensors: list[Tensor]) -> list[int]:
    return [compat.version_of(own) for own in tensors if not own.is_inference()]

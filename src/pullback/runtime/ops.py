"""Defining operators; and derivatives for those that are linear in each of their tensors."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.runtime._torch_compat import (
    arguments_of,
    below_autograd,
    has_derivative_transform,
    is_compiler_active,
    is_exporting,
)
from pullback.runtime.autograd_nodes import apply
from pullback.runtime.device import interpreting, launching_on
from pullback.runtime.dispatch import Route
from pullback.runtime.higher_order import Settings, added
from pullback.runtime.plan import device_of, is_recording, opaque, run_planned
from pullback.runtime.trees import leaves, mapped

Function = Callable[..., Any]

# For an operator that does host work at every call, which the graphs of torch.compile's "reduce-overhead" would skip.
UNCAPTURED = (torch.Tag.cudagraph_unsafe,)

_library = torch.library.Library("pullback", "FRAGMENT")
_computes: dict[Any, Function] = {}
_definitions: dict[Any, tuple[str, str, Function, Function, Sequence[torch.Tag]]] = {}
_uncaptured: dict[Any, Any] = {}
_explainers: dict[Any, Callable[..., Iterable[Route]]] = {}


def define_operator(
    name: str,
    schema: str,
    compute: Function,
    fake: Function,
    tags: Sequence[torch.Tag] = (),
    explain: Callable[..., Iterable[Route]] = lambda *arguments: (),
) -> Any:
    """Operators serve compilers, modes and tensor subclasses. A plan holds what `compute` does, and skips them.

    `explain` takes the same arguments, and gives the route of the call and those of its backward.
    """

    def kernel(*arguments: Any) -> Any:
        return (torch.compiler.disable(compute) if is_compiler_active() else compute)(*arguments)

    _library.define(name + schema, tags=tuple(tags))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pullback::{name}", fake, lib=_library)
    operator = getattr(torch.ops.pullback, name).default
    _computes[operator], _explainers[operator] = compute, explain
    _definitions[operator] = name, schema, compute, fake, tags
    return operator


def uncaptured_with_cpu_tensors(operator: Any) -> None:
    """Compiled calls of `untracked` that mix CPU and GPU tensors go to a twin, which is `UNCAPTURED`.

    Such a call reads values on the host, and may upload tables that must outlive a graph's memory pool. Inductor in
    torch 2.11 would capture it, and a tag serves all calls of an operator.
    """
    name, schema, compute, fake, tags = _definitions[operator]
    _uncaptured[operator] = define_operator(f"{name}_uncaptured", schema, compute, fake, (*tags, *UNCAPTURED))


def _as_compiled(operator: Any, arguments: Sequence[Any]) -> Any:
    places = {own.is_cpu for own in arguments if isinstance(own, Tensor)}
    return _uncaptured.get(operator, operator) if len(places) > 1 and not is_exporting() else operator


def routes_of(operator: Any, *arguments: Any) -> Iterable[Route]:
    return _explainers[operator](*arguments)


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def with_plans(compute: Function, contents: Callable[..., Hashable] = lambda *arguments: None) -> Function:
    """For an operator. `contents` gives whatever its choices depend on in the values of its tensors."""

    def run(*arguments: Any) -> Any:
        return compute(*arguments) if is_recording() else run_planned(operator, arguments, {}, contents(*arguments))

    def operator(*arguments: Any) -> Any:
        if is_recording():
            return compute(*arguments)
        if any(map(_is_subclass, leaves(arguments))):  # one that gets this far has had its say
            return run(*mapped(lambda own: own.as_subclass(Tensor) if _is_subclass(own) else own, arguments))
        with launching_on(device_of(leaves(arguments))):
            return compute(*arguments)

    operator.__module__ = compute.__module__
    return run


def _is_subclass(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)


def refuse_derivative(operator: Any, message: str) -> None:
    """Tie the operator's results to a node that raises. Without it they would pass for constants."""

    def refuse(ctx: Any, *cotangents: Any) -> None:
        raise NotImplementedError(message)

    torch.library.register_autograd(operator, refuse, lib=_library)


def by_sample(operator: Any, size: int, axes: Sequence[Any], *arguments: Any) -> Any:
    """A rule for `map_through` that makes a call for each sample."""

    def sample(number: int, value: Any, axis: Any) -> Any:
        if isinstance(value, list):
            return [sample(number, *own) for own in zip(value, axis or [None] * len(value), strict=True)]
        return value if axis is None else value.select(axis, number)

    results = [operator(*sample(number, list(arguments), axes)) for number in range(size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return type(results[0])(map(torch.stack, zip(*results, strict=True)))


def in_front(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """With the mapped axis first. A tensor that has none is expanded."""
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def folded(tensor: Tensor, axis: int | None, size: int, into: int = 0) -> Tensor:
    """With the mapped axis as the slower part of another."""
    return in_front(tensor, axis, size).movedim(0, into).flatten(into, into + 1)


def by_batch(operator: Any, size: int, axes: Sequence[Any], data: Tensor, *settings: Any) -> Any:
    """A rule for `map_through`, for an operator whose one tensor and whose result start with a batch."""
    data = in_front(data, axes[0], size)
    return operator(data.flatten(0, 1), *settings).unflatten(0, data.shape[:2])


def map_through(operator: Any, rule: Function) -> None:
    """For `torch.func.vmap`. `rule(operator, size, axes, *arguments)` gives results with the mapped axis first."""

    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        results = rule(operator, info.batch_size, axes, *arguments)
        # An autograd function's result could not be changed in place if it were a view.
        return mapped(lambda own: own if own.requires_grad else own.detach(), results), mapped(lambda _: 0, results)

    torch.library.register_vmap(operator, vmap, lib=_library)


def track_through(operator: Any, tracked: Function) -> None:
    """An exported program cannot hold an autograd function, and calls its operator. `tracked` applies the function."""

    def dispatch(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return tracked(*arguments)
        with below_autograd():
            return operator(*arguments)

    _library.impl(operator, dispatch, "Autograd")


def widened(tensor: Any) -> Any:
    """The interpreter's bf16 arithmetic is wrong in silence, so it gets the same values in fp32."""
    widens = tensor is not None and tensor.is_cpu and tensor.dtype == torch.bfloat16 and interpreting()
    return tensor.float() if widens else tensor


def narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `widened`. Even a `to` that does nothing takes microseconds."""
    return result if result.dtype == dtype else result.to(dtype)


def untracked(operator: Any, *arguments: Any) -> Any:
    """Call an operator. With gradients off, as inside an autograd function, this skips its costly autograd kernel."""
    if not torch.compiler.is_compiling() and is_recording():
        is_tracked = any(isinstance(own, Tensor) and own.requires_grad for own in leaves(arguments))
        return (
            opaque(operator, *arguments) if is_tracked and torch.is_grad_enabled() else _computes[operator](*arguments)
        )
    if torch.compiler.is_compiling():
        return _as_compiled(operator, arguments)(*arguments)
    if torch.is_grad_enabled():
        return operator(*arguments)
    with below_autograd():
        return operator(*arguments)


def separate(tensors: list[Any]) -> list[Any]:
    """Given one tensor twice, Dynamo drops one of its gradients in silence (torch 2.11) or refuses the function."""
    return [None if x is None else x.view_as(x) for x in tensors] if torch.compiler.is_compiling() else tensors


def differentiable(
    operator: Any, remember: Function, backward: Function, push_forward: Function | None = None
) -> Callable[..., Tensor]:
    """Give `operator` its derivatives, and return the function to call it through. Its tensors come first.

    `push_forward(tensors, tangents, settings)` gives terms that add up to the result's tangent. Without it
    the operator has one tensor.
    """
    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    count = sum("Tensor" in str(argument.type) for argument in arguments_of(operator))

    # The same gradient for a fraction of the host's time. Compilers use the registered one.
    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            remember(ctx, arguments, result := untracked(operator, *arguments))
            return result

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            return backward(ctx, gradient)

    # A registered gradient does not serve torch.func, and drops forward-mode tangents in silence.
    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return operator(*inputs[:count], *inputs[count].values)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.operator_settings = inputs[count].values
            remember(ctx, (*inputs[:count], *ctx.operator_settings), output)
            ctx.save_for_backward(*inputs[:count])
            ctx.save_for_forward(*inputs[:count])

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            return *backward(ctx, gradient)[:count], None

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            if push_forward is None:
                return call(tangents[0], *ctx.operator_settings)
            return added(push_forward(ctx.saved_tensors, tangents[:count], ctx.operator_settings))

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if has_derivative_transform():
            return Transformable.apply(*arguments[:count], Settings(arguments[count:]))
        return apply(Eager, *arguments) if torch.is_grad_enabled() else untracked(operator, *arguments)

    return call

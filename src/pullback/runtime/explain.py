"""`pullback.explain`: run a call's checks on tensors without memory, and ask its family's dispatcher."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from pullback.runtime import _torch_compat as compat
from pullback.runtime.device import has_gpu, launching_on
from pullback.runtime.dispatch import Route
from pullback.runtime.ops import routes_of
from pullback.runtime.plan import device_of
from pullback.runtime.trees import leaves, mapped

# Where the functions that only compute live.
_OPERATIONS = (
    *("pullback.ops.", "pullback.functional", "pullback.coords.", "pullback.compat.flash_attn"),
    *("pullback.compat.deepspeed._operators", "pullback.compat.deepspeed._evoformer"),
    "pullback.compat.cuequivariance._attention",
)

_explaining = contextvars.ContextVar("explaining", default=False)


class Explanation(list[Route]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No kernel of pullback's is chosen: PyTorch serves this call."


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernels `function(*args, **kwargs)` and its backward would get, and why not faster ones.

    It launches nothing and changes nothing. It raises for a bad type, shape or option, as the call would.

    Args:
        function: One of pullback's operations, such as `pullback.attention`, or one of its modules.
        args: Its arguments. Tensors on the meta device stand for tensors on the current GPU.

    Returns:
        A list that prints as a report. Each pass has an `operation`, its `backend`, its main `kernels`, their
        launch `config`, and `refusals`: for each faster backend, the reason why it does not run.
    """
    call = _checked(function)
    module = call.args[0] if isinstance(call, functools.partial) else None
    with _Withholding(leaves((args, kwargs, [] if module is None else [*module.parameters()]))) as withheld:
        (context := contextvars.copy_context()).run(_explaining.set, True)
        context.run(call, *args, **kwargs)
        routes = Explanation()
        for operator, arguments in list(withheld.calls):
            if (device := device_of(leaves(arguments))).type == "meta" and not has_gpu():
                raise RuntimeError("meta tensors stand for tensors on the current GPU, but there is no GPU")
            with launching_on(device):
                routes += routes_of(operator, *arguments)
    return routes


def is_explaining() -> bool:
    """For a module whose forward keeps state."""
    return _explaining.get()


def _checked(function: Any) -> Callable[..., Any]:
    """Other code might really change something, or keep a tensor without memory, as a model keeps its KV cache."""
    owner = function.__self__ if inspect.ismethod(function) and function.__name__ == "forward" else function
    owner = getattr(owner, compat.COMPILED_CHILD, owner)
    if isinstance(owner, torch.nn.Module) and type(owner).forward.__module__.startswith("pullback."):
        if any(map(parametrize.is_parametrized, owner.modules())):
            raise TypeError("function must have no parametrizations, which might keep state as a spectral norm does")
        if reason := getattr(owner, "_why_not_explained", None):
            raise NotImplementedError(f"explain communicates with no other rank, but {reason}")
        return functools.partial(type(owner).forward, owner)  # without its hooks, which are its user's code
    is_plain = callable(function) and not (inspect.ismethod(function) or inspect.isclass(function))
    if is_plain and str(getattr(function, "__module__", "")).startswith(_OPERATIONS):
        return cast(Callable[..., Any], function)
    named = owner if hasattr(owner, "__qualname__") else type(owner)
    raise TypeError(
        "function must be one of pullback's operations or modules, but got "
        f"{getattr(named, '__module__', None)}.{named.__qualname__}. "
        "For a whole model, run a step with the logger 'pullback.dispatch' at level DEBUG"
    )


class _Withholding(compat.DispatchMode):
    """Lists the calls of pullback's operators. Whatever would launch a kernel gives a fake tensor instead.

    Writes to the `given` tensors are dropped, on any device.
    """

    def __init__(self, given: list[Any]) -> None:
        super().__init__()
        self._given = [own for own in given if isinstance(own, Tensor) and own.layout == torch.strided]
        self.calls: list[tuple[Any, Any]] = []
        self._fakes = compat.fake_tensor_mode()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "pullback":
            self.calls.append((operator, args))
        elif self._writes_to_given(operator, args):
            return args[0]
        elif _may_run(operator, [own for own in leaves((args, kwargs)) if isinstance(own, Tensor)], kwargs):
            return operator(*args, **kwargs)
        args, kwargs = mapped(self._faked, (args, kwargs))
        with self._fakes:
            return operator(*args, **kwargs)

    def _writes_to_given(self, operator: Any, args: Any) -> bool:
        alias = compat.arguments_of(operator)[0].alias_info if args and isinstance(args[0], Tensor) else None
        return alias is not None and alias.is_write and any(compat.are_aliases(args[0], own) for own in self._given)

    def _faked(self, value: Any) -> Any:
        return self._fakes.from_tensor(value) if isinstance(value, Tensor) and not compat.is_fake(value) else value


def _may_run(operator: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Checks need the values of layouts and of `cu_seqlens`. A view, a copy to the host and CPU work launch nothing."""
    if any(map(compat.is_fake, tensors)) or torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    if compat.is_view_operator(operator) or torch.Tag.data_dependent_output in operator.tags:
        return True
    if (target := kwargs.get("device")) is not None:
        return bool(target.type == "cpu")
    return all(own.is_cpu for own in tensors)

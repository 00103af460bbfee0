"""How a family chooses among its backends. Each family's `dispatch.py` lists them, the fastest first.

A backend is a module with a function for each pass that it offers, and with these, which take a pass's name and then
what the family gives to `choose`:

    unsupported    why it cannot run the call, or None
    kernels        the names of the main kernels that it would launch
    config         optional: its launch configuration
    unprofitable   optional: why the next backend would be faster, or None

The last resort is always `pytorch`, the family's `reference.py`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from pullback.runtime import selftest
from pullback.runtime.device import has_triton, interpreting
from pullback.runtime.plan import choices_log, forget_plans, logs_choices, unrecorded, without_plan

PORTABLE, PYTORCH = "triton", "pytorch"


class Placed(Protocol):
    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...


class Choice(NamedTuple):
    backend: str
    run: Callable[..., Any]  # the backend's function for the pass
    config: Any
    refusals: dict[str, str]


class Route(NamedTuple):
    """A choice as users see it."""

    operation: str  # "attention forward"
    backend: str
    kernels: tuple[str, ...]
    config: Any
    refusals: dict[str, str]  # why each faster backend does not run
    role: str = ""  # where the operation's name does not say what it computes for the caller

    def __str__(self) -> str:
        role, kernels = (f" ({own})" if own else "" for own in (self.role, ", ".join(self.kernels)))
        refusals = (f"not {backend}: {reason}" for backend, reason in self.refusals.items())
        return "\n  ".join([f"{self.operation}{role}: {self.backend}{kernels}", *refusals])


class _Override(NamedTuple):
    backend: str | None = None
    config: Callable[..., Any] | None = None
    strict: bool = False


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Meta tensors come only from `explain` and from tests, and stand for tensors on the current GPU."""
    kind = device.type
    if dtype == torch.float64:
        return "the tensors are float64"
    if kind == "cpu" and not interpreting():
        return "the tensors are on the CPU"
    if kind not in ("cpu", "cuda", "meta"):
        raise NotImplementedError(f"pullback runs on CPUs and on CUDA or ROCm GPUs, but got a tensor on {device}")
    if not has_triton():
        raise RuntimeError(
            "pullback's kernels need Triton, which is not installed. The GPU builds of torch for Linux bring it."
        )
    return None


class Dispatcher:
    """`backends` maps names to modules. They need Triton, so each is imported at its first use."""

    def __init__(self, family: str, backends: dict[str, str], reference: Any) -> None:
        self.family, self._paths, self._names = family, backends, (*backends, PYTORCH)
        self._modules: dict[str, Any] = {PYTORCH: reference}
        self._override = _Override()
        self._is_tested = False

    def choose(self, operation: str, like: Placed, *arguments: Any) -> Choice:
        """`like` has the call's device and dtype."""
        choice = self._choose(operation, like, arguments, selftest.may_run)
        if choice.backend != PYTORCH and not self._is_tested:
            with unrecorded():
                selftest.require(self.family, like.device)
            self._is_tested = True
        if logs_choices():
            with unrecorded():
                shape = f" {list(like.shape)}" if isinstance(like, torch.Tensor) else ""
            _log_once(f"{self._route(operation, choice, arguments)}\n  for {like.dtype}{shape} on {like.device}")
        return choice

    def explain(self, operation: str, like: Placed, *arguments: Any) -> Route:
        """What `choose` would answer. It starts no self-test."""
        return self._route(operation, self._choose(operation, like, arguments, selftest.has_not_failed), arguments)

    def has_kernels_for(self, like: Placed) -> bool:
        """Whether a call that a backend supports would get one."""
        return self._override.backend != PYTORCH and why_no_kernels(like.device, like.dtype) is None

    @contextlib.contextmanager
    def override(self, backend: str, config: Callable[..., Any] | None = None, strict: bool = True) -> Iterator[None]:
        """For tests and the tuner: send every pass that `backend` offers there, in all threads, even if it is slower.

        `config` stands in for the backend's own. A call that it does not support raises, unless `strict` is off.
        """
        if backend not in self._names:
            raise ValueError(f"backend must be one of {self._names}, but got {backend!r}")
        earlier, self._override = self._override, _Override(backend, config, strict)
        forget_plans()
        try:
            yield
        finally:
            self._override = earlier
            forget_plans()

    def _choose(
        self, operation: str, like: Placed, arguments: tuple[Any, ...], may_run: Callable[[str], bool]
    ) -> Choice:
        refusals: dict[str, str] = {}
        forced = self._override
        if no_kernels := why_no_kernels(like.device, like.dtype):
            without_plan("runs in PyTorch")
        for name in self._paths:
            backend = None if no_kernels else self._modules.get(name) or self._import(name)
            if backend is not None and not hasattr(backend, operation):
                continue
            reason = no_kernels or self._refusal(name, forced.backend, operation, arguments, may_run)
            if reason is None:
                config = forced.config if name == forced.backend and forced.config else getattr(backend, "config", None)
                return Choice(name, getattr(backend, operation), config and config(operation, *arguments), refusals)
            if name == forced.backend and forced.strict:
                raise NotImplementedError(f"{self.family} {operation} was sent to the {name} backend, but {reason}")
            refusals[name] = reason
        return Choice(PYTORCH, getattr(self._modules[PYTORCH], operation), None, refusals)

    def _refusal(
        self, name: str, forced: str | None, operation: str, arguments: tuple[Any, ...], may_run: Callable[[str], bool]
    ) -> Any:
        backend = self._modules[name]
        if forced is not None and self._names.index(name) < self._names.index(forced):
            return f"an override asks for {forced}"
        if (reason := backend.unsupported(operation, *arguments)) or name == forced:
            return reason
        if hasattr(backend, "unprofitable") and (reason := backend.unprofitable(operation, *arguments)):
            return reason
        return None if name == PORTABLE or may_run(name) else "its self-test did not pass under this Triton"

    def _import(self, name: str) -> Any:
        with unrecorded():
            self._modules[name] = importlib.import_module(self._paths[name])
        return self._modules[name]

    def _route(self, operation: str, choice: Choice, arguments: tuple[Any, ...]) -> Route:
        kernels = () if choice.backend == PYTORCH else self._modules[choice.backend].kernels(operation, *arguments)
        return Route(f"{self.family} {operation}", choice.backend, tuple(kernels), choice.config, choice.refusals)


@functools.lru_cache(maxsize=1024)
def _log_once(text: str) -> None:
    choices_log.debug("%s", text)

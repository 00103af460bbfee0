"""A switched layer. Its module keeps its class, parameters and hooks, and gets a `forward` of its own."""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pullback.runtime import _torch_compat as compat
from pullback.switching import frames

_LAYER = "_pullback_layer"
VERDICTS_KEPT = 1024

# Takes the mode, the function and its arguments. Returns the function's result, or None to leave the call to torch.
Handler = Callable[..., Any]


class Verdict(NamedTuple):
    """What came of the first call with some inputs."""

    has_moved: bool
    dead_ends: frozenset[int] = frozenset()  # the calls, by number, that were deferred as scores and led to no kernel


class Layer:
    """Runs a module's forward while a mode catches the functions in `handlers`, and notes what became of them."""

    handlers: ClassVar[Mapping[Any, Handler]] = {}
    is_listed: ClassVar[bool] = True  # in the report

    def __init__(self, module: nn.Module, always: bool) -> None:
        self._module: Any = weakref.ref(module)  # or deleting a model would not free its memory
        self._forward = type(module).forward
        self._earlier: Any = None  # another library's forward
        self.always, self.is_on, self.has_run = always, True, False
        self.moved: str | None = None  # what has run on our kernels
        self.stayed: str | None = None  # why the last call that did not
        self._verdicts: dict[Hashable, Verdict] = {}
        self._dropouts: dict[Hashable, set[int]] = {}  # how many were ours, in the training calls without grad mode

    @property
    def module(self) -> Any:
        return self._module()

    def attach(self) -> None:
        self._earlier = vars(self.module).get("forward")
        self._take_over()

    def _take_over(self) -> None:
        own = {_LAYER: self, "forward": self.forward, compat.REPLICATE: functools.partial(Layer._replicate, self)}
        vars(self.module).update(own)

    def detach(self) -> None:
        """If another library has wrapped it since, it stays there and does nothing."""
        self.is_on = False
        if self.module is None or layer_of(self.module) is not self:
            return
        attributes = vars(self.module)
        del attributes[_LAYER], attributes[compat.REPLICATE]
        if getattr(attributes.get("forward"), "__self__", None) is self:
            del attributes["forward"]
            attributes.update({} if self._earlier is None else {"forward": self._earlier})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.has_run = True
        if self.is_on and self.takes(why_torch_must_see_its_calls()):
            return self.run(args, kwargs)
        return self.original(*args, **kwargs)

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._earlier is not None:
            return self._earlier(*args, **kwargs)
        module = self._module()
        # Dynamo cannot look into a class that is marked `allow_in_graph`, as diffusers' are.
        return (self._forward if torch.compiler.is_compiling() else type(module).forward)(module, *args, **kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if compat.is_compiler_active():
            if not self.takes(self.refusal(args, kwargs)):
                return self.original(*args, **kwargs)
            return compat.despite_side_effects(Layer._run_compiled, self, args, kwargs)
        # A mode slows every operator, so inputs for which nothing moved go without one. But a checkpoint must repeat
        # a call as it was: the first verdict stands, and a dead end reorders saved tensors and random numbers.
        key = _key_of(args, kwargs)
        verdict = self._verdicts.get(key)
        if verdict is None or (verdict.dead_ends and self.may_be_checkpointed()):
            verdict = Verdict(has_moved=True)
        if not verdict.has_moved or not self.takes(self.refusal(args, kwargs)):
            self._check_repeat(key, 0)
            return self.original(*args, **kwargs)
        with outside_modes(), self.mode(verdict) as mode:
            result = self.original(*args, **kwargs)
        result = mode.finish(result)
        self._check_repeat(key, mode.dropouts)
        if key not in self._verdicts and len(self._verdicts) < VERDICTS_KEPT:
            self._verdicts[key] = mode.verdict()
        return result

    def _check_repeat(self, key: Hashable, dropouts: int) -> None:
        """A reentrant checkpoint runs a call without grad mode and then with it. Our dropout is not torch's."""
        if not torch.is_grad_enabled():
            if self.module.training and (key in self._dropouts or len(self._dropouts) < VERDICTS_KEPT):
                self._dropouts.setdefault(key, set()).add(dropouts)
            return
        differs = dropouts not in self._dropouts.get(key, (dropouts,))
        if differs and compat.backward_number() >= 0 and not compat.has_saved_tensor_hooks():
            raise RuntimeError(
                f"{type(self.module).__name__} acts differently under grad mode, so after pullback.accelerate a "
                "reentrant checkpoint cannot repeat its dropout. Checkpoint it with use_reentrant=False"
            )

    def _run_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with Catching(self):
            return self.original(*args, **kwargs)

    def may_be_checkpointed(self) -> bool:
        """Whether this call may be repeated in the backward, or is such a repeat."""
        is_reentrant = self.module.training and (not torch.is_grad_enabled() or compat.backward_number() >= 0)
        return is_reentrant or compat.has_saved_tensor_hooks()

    def refusal(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why this call of the module must stay as it is."""
        return None

    def mode(self, verdict: Verdict) -> "Catching":
        return Catching(self)

    def takes(self, refusal: str | None) -> bool:
        """Notes are side effects, which compiled code cannot have everywhere."""
        if refusal is not None and not torch.compiler.is_compiling():
            self.stayed = refusal
        return refusal is None

    def attempt(self, what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """None if our checks refuse the call. torch then serves it, or raises its own error."""
        try:
            result = function(*args, **kwargs)
        except (TypeError, ValueError, NotImplementedError) as error:
            self.takes(f"pullback refuses it: {error}")
            return None
        if not torch.compiler.is_compiling():
            self.moved = what
        return result

    def _replicate(self) -> Any:
        """`DataParallel` copies a module's attributes, which would leave each replica calling the original."""
        replica = getattr(type(self.module), compat.REPLICATE)(self.module)
        twin = copy.copy(self)
        twin._module = weakref.ref(replica)
        twin._take_over()
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self.module, "_forward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["_module"]
        vars(self).update(state, _module=weakref.ref(module), _forward=type(module).forward, _verdicts={}, _dropouts={})

    @property
    def forward(self) -> Any:
        """A method, since torch.compile would otherwise compile each layer anew. Pickles find it by this name.

        With the original's globals and `__wrapped__`, `inspect` and `torch.jit.script` see the original.
        """
        original = inspect.unwrap(type(self.module).forward)
        function = functools.wraps(original)(types.FunctionType(_call.__code__, original.__globals__))
        function.__name__ = "forward"
        return types.MethodType(function, self)


ENTRY = Layer.original.__code__


def _call(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


class Catching(TorchFunctionMode):
    """Lasts for one call of a layer."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer, self.has_moved, self.dropouts = layer, False, 0

    @compat.compiled_only_inline
    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = self.layer.handlers.get(func)
        result = None if handler is None else handler(self, func, *args, **kwargs)
        if result is not None:
            return result
        if torch.compiler.is_compiling() and getattr(Tensor, name := getattr(func, "__name__", ""), None) is func:
            return getattr(args[0], name)(*args[1:], **kwargs)  # Dynamo cannot trace into some methods
        return func(*args, **kwargs)

    def attempt(self, what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_compiler_active() and frames.is_checkpointed_within(ENTRY):
            self.layer.takes("it checkpoints within its own forward")
            return None
        result = self.layer.attempt(what, function, *args, **kwargs)
        if result is not None and not torch.compiler.is_compiling():
            self.has_moved = True
        return result

    def note_dropout(self, is_ours: bool) -> None:
        if is_ours and not torch.compiler.is_compiling():
            self.dropouts += 1

    def finish(self, result: Any) -> Any:
        return result

    def verdict(self) -> Verdict:
        return Verdict(self.has_moved)


def layer_of(module: nn.Module) -> Layer | None:
    return getattr(module, _LAYER, None)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def outside_modes() -> Any:
    """Under an outer layer's mode, our calls would get no launch plans."""
    return compat.without_mode_of(Catching)


def why_torch_must_see_its_calls() -> str | None:
    if compat.is_exporting():
        return "it is being exported"
    if torch.compiler.is_compiling():
        return None
    if compat.is_watched():
        return "it is being traced or counted"
    return "it is under torch.func or forward-mode AD" if compat.has_derivative_transform() else None


def _key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Of the first tensor alone, since masks grow with each step of decoding."""
    key: list[Any] = [compat.is_any_autocast_enabled(), *kwargs]
    is_first = True
    for value in (*args, *kwargs.values()):
        if is_first and isinstance(value, Tensor):
            key += None if value.is_nested else value.shape, value.dtype, value.is_cuda
            is_first = False
        key.append(value if isinstance(value, bool) else type(value))
    return tuple(key)

"""Run a call for real, and write down what it asks of torch and Triton.

Reading a tensor's shape or dtype leaves no line, for the plan's key covers those. Whatever the key cannot cover, such
as a tensor's contents, or a tensor that came from elsewhere, leaves the call without a plan.
"""

import contextlib
import itertools
import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pullback.runtime._torch_compat import allocator_for
from pullback.runtime.listing import Listing, Statement
from pullback.runtime.shapes import READS, RESULTS, Shape
from pullback.runtime.symbols import Symbol, roots_of, source_of, value_of
from pullback.runtime.trees import leaves, mapped

_FACTS = {
    *("dtype", "itemsize", "element_size", "is_floating_point", "is_complex", "ndim", "dim", "requires_grad"),
    *("device", "is_cpu", "is_cuda", "is_meta", "layout", "is_nested"),
}


class _Thread(threading.local):
    recorder: "Recorder | None" = None


this_thread = _Thread()


class _Known(NamedTuple):
    reference: "weakref.ref[Any]"
    name: str
    shape: Shape | None  # with symbols; or None, and the tensor's own holds as long as the roots do
    roots: frozenset[str]


def is_held(value: object) -> bool:
    """Whether each call brings its own. Anything else is a constant of the plan."""
    return isinstance(value, Tensor) or hasattr(type(value), "_plan_key")


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.listing, self.has_plan = Listing(), True
        self._known: dict[int, _Known] = {}
        self._names = (f"t{number}" for number in itertools.count())
        self._tracks_gradients = torch.is_grad_enabled()

    def __enter__(self) -> "Recorder":
        this_thread.recorder = self
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        this_thread.recorder = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def give_up(self, reason: str) -> None:
        """The call goes on, and later ones will take the long way too."""
        if self.has_plan:
            logging.getLogger("pullback.plans").info("no plan for a call that %s", reason)
        self.has_plan = self.listing.algebra.is_open = False

    # What the plan knows of each tensor.

    def name(self, value: Any, shape: Shape | None = None, roots: frozenset[str] = frozenset()) -> str:
        roots = roots if shape is None else roots_of(leaves(shape))
        known = self._known[id(value)] = _Known(weakref.ref(value), next(self._names), shape if roots else None, roots)
        return known.name

    def find(self, value: Any) -> _Known | None:
        known = self._known.get(id(value))
        return known if known is not None and known.reference() is value else None

    def _require(self, value: Any) -> _Known:
        if (known := self.find(value)) is None:
            self.give_up(f"uses a {type(value).__name__} that it was not given")
        return known or _Known(weakref.ref(value), "None", None, frozenset())

    def shape_of(self, tensor: Tensor) -> Shape | None:
        """None if the tensor's own is that of every call. This pins what it must to make that so."""
        known = self._require(tensor)
        if known.shape is None:
            self.listing.algebra.pinned |= known.roots
        return known.shape if self.has_plan and not known.roots <= self.listing.algebra.pinned else None

    def roots_of(self, values: Any) -> frozenset[str]:
        held = [self._require(own).roots for own in leaves(values) if is_held(own)]
        return roots_of(leaves(values)).union(*held)

    # Writing.

    def source(self, value: Any) -> str:
        if is_held(value):
            return self._require(value).name
        if type(value) in (int, float, Symbol):
            return source_of(value)
        if value is None or type(value) is bool:
            return repr(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.source(key)}: {self.source(item)}' for key, item in value.items())}}}"
        if not isinstance(value, tuple) or not any(is_held(own) or type(own) is Symbol for own in leaves(value)):
            return self.listing.constant(value, getattr(value, "__name__", type(value).__name__))
        items = f"({''.join(f'{self.source(item)}, ' for item in value)})"
        return f"tuple.__new__({self.source(type(value))}, {items})" if hasattr(value, "_make") else items

    def write_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, **facts: Any) -> None:
        """`facts` may hold the `shape` of the result, and that the call `is_pure`."""
        words = [*map(self.source, args), *(f"{name}={self.source(value)}" for name, value in kwargs.items())]
        call, roots = f"{self.source(function)}({', '.join(words)})", self.roots_of((args, kwargs))
        if any(own is not None and not is_held(own) for own in leaves(result)):
            self.listing.algebra.pinned |= roots  # these become constants
        target = self._target(result, facts.get("shape"), roots)
        text = call if target == "_" else f"{target} = {call}"
        is_tracked = any(isinstance(own, Tensor) and own.requires_grad for own in leaves((args, kwargs)))
        if is_tracked and self._tracks_gradients and not torch.is_grad_enabled():
            text = f"with {self.source(torch.no_grad)}(): {text}"
        self.listing.body.append(Statement(text, target if facts.get("is_pure") else None))

    def _target(self, result: Any, shape: Shape | None, roots: frozenset[str]) -> str:
        if not any(map(is_held, leaves(result))):
            return "_"
        if not is_held(result):
            return f"({''.join(f'{self._target(item, None, roots)}, ' for item in result)})"
        if (known := self.find(result)) is not None:  # an argument, changed in place or passed through
            shape, roots = known.shape, known.roots
        return self.name(result, shape, roots)

    def allocate(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self.paused():
            allocate = allocator_for(device)
            tensor = allocate(*mapped(value_of, shape), dtype)
            self.write_call(allocate, (*shape, dtype), {}, tensor, shape=shape, is_pure=True)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        if name in _FACTS and args and isinstance(args[0], Tensor):
            self._require(args[0])
            return func(*args, **kwargs)
        if name in READS:
            shape = self.shape_of(args[0])
            return func(*args, **kwargs) if shape is None else READS[name](shape, *args, **kwargs)

        tensors = [own for own in leaves((args, kwargs)) if isinstance(own, Tensor)]
        result = func(*mapped(value_of, args), **mapped(value_of, kwargs))
        if not any(isinstance(own, Tensor) for own in leaves(result)) and (not tensors or result is not None):
            if tensors:
                self.give_up(f"reads a tensor's {name}")
            return result
        if name not in RESULTS or "out" in kwargs:
            if not (name.endswith("_") or "out" in kwargs) and any(own is result for own in tensors):
                self.listing.algebra.pinned |= self.roots_of((args, kwargs))  # other sizes might have needed a copy
            self.write_call(func, args, kwargs, result)
            return result
        given = self._require(tensors[0]).shape
        shape = None if given is None else RESULTS[name](given, result, *args[1:], **kwargs)
        if result is not tensors[0]:
            self.write_call(func, args, kwargs, result, shape=shape, is_pure=True)
        elif name == "contiguous":
            self.shape_of(result)
        return result

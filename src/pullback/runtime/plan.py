"""Launch plans: a warm call pays for one key, and then only allocates and launches.

Checking arguments, choosing tiles and Triton's own dispatch take longer than many kernels do, and none of it depends on
the data. So the first call with each key runs all that under a recorder (`recorder.py`), which leaves a plan:
straight-line Python. Finding a plan proves that the checks passed.

Where calls keep differing in some numbers, as when decoding, those become symbols (`symbols.py`), and one plan serves
every value that leads to the same choices.

Planned code may read its arguments, `current_gpu()` and the settings in the key. Anything else goes through `opaque`.
"""

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from pullback.runtime import _torch_compat as compat
from pullback.runtime.device import interpreting
from pullback.runtime.flops import inform_flop_counters
from pullback.runtime.listing import UNFIT, Plan
from pullback.runtime.onnx import without_tracer_warnings
from pullback.runtime.recorder import Recorder, this_thread
from pullback.runtime.shapes import Shape
from pullback.runtime.symbols import Symbol, source_of, value_of
from pullback.runtime.trees import leaves, mapped

KEYS_KEPT = 4096
PLANS_FOR_A_KEY = 64
CALLS_KNOWN = 4
SHAPES_BEFORE_SYMBOLS = 4  # so that the stages of a model each get a plan with no arithmetic

_VALUES = {type(None), bool, np.bool_, str, torch.dtype, torch.device}
_NUMPY_NUMBERS = {np.int32, np.int64, np.float32, np.float64}

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")


class _KnownCall(NamedTuple):
    """See `run_again`."""

    facts: tuple[Any, ...]
    fits: Callable[..., bool]
    plan: Plan
    numbers: list[Any]


class _Plans(list[Plan]):
    """The last used first."""

    def __init__(self) -> None:
        super().__init__()
        self.is_hopeless = False
        self.seen: collections.deque[list[Any]] = collections.deque(maxlen=SHAPES_BEFORE_SYMBOLS)
        self.varying: set[int] = set()
        self.known_calls: list[_KnownCall | None] = []  # None for a call that has no plan of its own

    def put_first(self, plan: Plan) -> None:
        self[:] = [plan, *[other for other in self if other is not plan][: PLANS_FOR_A_KEY - 1]]


# Under `(facts, numbers)`, the plans recorded for exactly that call. Under `facts` alone, those that have symbols.
# Under a function alone, its `known_calls`.
_plans: dict[Hashable, _Plans] = {}
_lock = threading.Lock()
forget_plans = _plans.clear

choices_log = logging.getLogger("pullback.dispatch")
# Part of every key: a choice is logged when it is made, so turning the log on must make it again.
logs_choices = functools.partial(choices_log.isEnabledFor, logging.DEBUG)


def planned(function: Function) -> Function:
    """For a function that users call. Where something watches or transforms torch's calls, it runs as written."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or compat.is_transformed()):
            return run_planned(function, args, kwargs)
        if compat.is_compiler_active():
            return function(*args, **kwargs)
        inform_flop_counters()
        with without_tracer_warnings():
            return function(*args, **kwargs)

    # torch.compile counts recompilations for each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def run_planned(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], also: Hashable = None
) -> Any:
    """`also` is what else the function's choices depend on."""
    if compat.has_modes():
        if not compat.has_only_default_device_mode():
            inform_flop_counters()
            return function(*args, **kwargs)
        with compat.without_top_mode():  # planned code names its devices
            return run_planned(function, args, kwargs, also)
    key, held, numbers = _key_of(function, args, kwargs, also)
    if key is None:
        return function(*args, **kwargs)
    if plans := _plans.get(key) or _plans.get(key[0]):
        for plan in plans:
            if (result := plan(held, numbers)) is not UNFIT:
                if plan is not plans[0]:
                    plans.put_first(plan)
                return result

    device = device_of(held)
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return run_planned(function, args, kwargs, also)
    if not _can_record(device, held) or _entry(key).is_hopeless:
        return function(*args, **kwargs)
    return _record(function, args, kwargs, key, held)


def run_again(function: Callable[..., Any], numbers: tuple[Any, ...], tensors: tuple[Tensor | None, ...]) -> Any:
    """`run_planned`, for a function whose calls are nearly all like its first few, as a backward's are.

    For those, one check of all the tensors takes the place of a key.
    """
    if compat.has_modes():
        return run_planned(function, (numbers, tensors), {})
    held = [own for own in tensors if own is not None]
    try:
        alignments = [pointer % 16 if pointer else None for pointer in map(Tensor.data_ptr, held)]
    except RuntimeError:  # a sparse tensor, on which the check would abort
        return function(numbers, tensors)
    facts = numbers, compat.settings(), logs_choices(), alignments, [*map(type, tensors)]
    known_calls = (_entry(function) if (entry := _plans.get(function)) is None else entry).known_calls
    for known in filter(None, known_calls):
        if known.facts == facts and known.fits(*held) and (result := known.plan(held, known.numbers)) is not UNFIT:
            return result
    result = run_planned(function, (numbers, tensors), {})
    if len(known_calls) < CALLS_KNOWN:
        key, _, described = _key_of(function, (numbers, tensors), {}, None)
        plans = _plans.get(key)
        known_calls.append(_KnownCall(facts, compat.guard_on(held), plans[0], described) if plans else None)
    return result


class _NoKey(Exception):
    pass


def _key_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], also: Hashable
) -> tuple[tuple[Any, Any] | None, list[Any], list[Any]]:
    """With a plan's two arguments."""
    held: list[Any] = []
    numbers: list[Any] = []
    facts = [function, also, compat.settings(), logs_choices(), *kwargs]
    try:
        _describe((*args, *kwargs.values()), facts, held, numbers)
    except (_NoKey, RuntimeError):  # a sparse or nested tensor has no strides
        return None, held, numbers
    return (tuple(facts), tuple(numbers)), held, numbers


def _describe(items: Sequence[Any], facts: list[Any], held: list[Any], numbers: list[Any]) -> None:
    """An object takes part through `_plan_key()`, which gives its own facts and its tensors."""
    for item in items:
        kind = type(item)
        if kind is Tensor or kind is Parameter:
            held.append(item)
            numbers += (shape := item.shape), item.stride()
            # Triton compiles for the alignment of pointers.
            alignment = pointer % 16 if (pointer := item.data_ptr()) else None
            facts += len(shape), item.dtype, item.device, item.requires_grad, item.is_neg(), item.is_conj(), alignment
        elif kind in _VALUES:
            facts += kind, item
        elif kind is int or kind is float:
            facts.append(kind)
            numbers.append(item)
        elif isinstance(item, (tuple, list)):
            facts += kind, len(item)
            _describe(item, facts, held, numbers)
        elif hasattr(kind, "_plan_key"):
            held.append(item)
            own, tensors = item._plan_key()
            facts += kind, own, len(tensors)
            _describe(tensors, facts, held, numbers)
        elif kind in _NUMPY_NUMBERS:
            facts.append(kind)
            numbers.append(item.item())
        else:
            raise _NoKey


def device_of(values: Sequence[Any]) -> torch.device:
    """A few small tensors stay on the CPU, wherever the others are."""
    return next((own.device for own in values if isinstance(own, Tensor) and not own.is_cpu), torch.device("cpu"))


def launches_on(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


def _can_record(device: torch.device, held: Sequence[Any]) -> bool:
    """Only the dispatcher knows what to do with a lazily negated or conjugated tensor, or one with no memory."""
    tensors = (own for own in held if isinstance(own, Tensor))
    return launches_on(device) and not any(
        compat.is_lazy(own) or (own.numel() and not own.data_ptr()) for own in tensors
    )


def _entry(key: Hashable) -> _Plans:
    with _lock:
        while key not in _plans and len(_plans) >= KEYS_KEPT:
            del _plans[next(iter(_plans))]
        return _plans.setdefault(key, _Plans())


def _varying_places(similar: _Plans, values: list[Any]) -> set[int]:
    if len(similar.seen) == SHAPES_BEFORE_SYMBOLS:
        similar.varying |= {n for earlier in list(similar.seen) for n, own in enumerate(earlier) if own != values[n]}
    return set(similar.varying)


def _record(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], key: tuple[Any, Any], held: list[Any]
) -> Any:
    (facts, numbers), recorder = key, Recorder()
    listing, similar, values = recorder.listing, _entry(facts), leaves(numbers)
    varying, counted = _varying_places(similar, values), iter(range(len(values)))
    symbols = mapped(
        lambda own: listing.algebra.root(f"n{n}", own) if (n := next(counted)) in varying else own, numbers
    )
    names: list[str] = []
    args, kwargs = mapped(functools.partial(_introduce, recorder, iter(symbols), names), (args, kwargs))
    if (device := device_of(held)).type == "cuda":
        listing.guards.append(f"{recorder.source(compat.current_device)}() == {device.index}")
    try:
        with compat.enabling_modes(), recorder:
            result = function(*args, **kwargs)
        returned = recorder.source(result)
        if not recorder.has_plan:
            _entry(key).is_hopeless = True
            return mapped(value_of, result)
        has_symbols = any(isinstance(own, Symbol) and own.varies for own in leaves(symbols))
        pinned = (f"{own.name} = {source_of(own)}" for own in leaves(symbols) if isinstance(own, Symbol))
        prologue = [f"[{', '.join(names)}] = held", *(_matching(symbols, recorder) if has_symbols else pinned)]
        plan = listing.compile(getattr(function, "__name__", "a pass"), prologue, returned)
    finally:
        listing.algebra.is_open = False
    similar.seen.append(values)
    for plans in (_entry(key), similar)[: 1 + has_symbols]:
        plans.put_first(plan)
    return mapped(value_of, result)


def _introduce(recorder: Recorder, symbols: Iterator[Any], names: list[str], item: Any) -> Any:
    """An argument as the recorded call gets it. This goes in the order of `_describe`."""
    if type(item) in (int, float) or type(item) in _NUMPY_NUMBERS:
        return next(symbols)
    if type(item) in _VALUES:
        return item
    earlier = recorder.find(item)
    shape = Shape(tuple(next(symbols)), next(symbols)) if isinstance(item, Tensor) else None
    names.append(recorder.name(item, shape))
    if earlier is not None:  # the recorder cannot tell their uses apart
        recorder.listing.guards.append(f"{names[-1]} is {earlier.name}")
    for tensor in leaves(item._plan_key()[1]) if shape is None else ():
        _introduce(recorder, symbols, names, tensor)
    return item


def _matching(symbols: Sequence[Any], recorder: Recorder) -> list[str]:
    """Lines that name the numbers which vary, and compare the others."""
    constants: dict[str, Any] = {}

    def pattern(value: Any) -> str:
        if isinstance(value, Symbol):
            constants.update({} if value.varies else {value.name: value.value})
            return value.name
        if any(isinstance(own, Symbol) for own in leaves(value)):
            return f"[{', '.join(map(pattern, value))}]"
        constants[name := f"c{len(constants)}"] = value
        return name

    unpacking = f"{pattern(symbols)} = numbers"
    expected = [source_of(own) if type(own) in (int, float) else recorder.source(own) for own in constants.values()]
    failures = [f"{name} != {own}" for name, own in zip(constants, expected, strict=True)]
    return [unpacking, f"if {' or '.join(failures) or False}: return UNFIT"]


# For planned code.


def is_recording() -> bool:
    return this_thread.recorder is not None


def opaque(function: Callable[..., Result], *args: Any) -> Result:
    """Run on every call, warm ones too. All of its result but the contents of tensors must follow from the key."""
    if (recorder := this_thread.recorder) is None:
        return function(*args)
    with recorder.paused():
        result = function(*mapped(value_of, args))
        recorder.write_call(function, args, {}, result)
    return result


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """For work that only the first call needs."""
    return contextlib.nullcontext() if this_thread.recorder is None else this_thread.recorder.paused()


def without_plan(reason: str) -> None:
    if this_thread.recorder is not None:
        this_thread.recorder.give_up(reason)


def empty(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, order: Sequence[int] | None = None
) -> Tensor:
    """On `like`'s device. `order` lists the axes from the slowest in memory to the fastest."""
    if (recorder := this_thread.recorder) is not None:
        return recorder.allocate(Shape.dense(shape, order), dtype or like.dtype, like.device)
    order = range(len(shape)) if order is None else order
    return torch.empty_permuted(tuple(shape), tuple(order), dtype=dtype or like.dtype, device=like.device)


def fixed(values: Result) -> Result:
    """For code that takes no symbols: the plan will serve only these numbers, and these tensors' present shapes."""
    if (recorder := this_thread.recorder) is not None:
        recorder.listing.algebra.pinned |= recorder.roots_of(values)
    return cast(Result, mapped(value_of, values))


def is_aligned(tensor: Tensor) -> bool:
    """To 16 bytes."""
    if this_thread.recorder is not None:
        this_thread.recorder.shape_of(tensor)
    with unrecorded():
        address = tensor.storage_offset() * tensor.itemsize if compat.is_fake(tensor) else tensor.data_ptr()
    return bool(address % 16 == 0)

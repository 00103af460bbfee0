"""Launchers that decide once for each layout of their tensors, and replay from then on.

Describing strides, choosing tiles and Triton's own dispatch take hundreds of microseconds a pass, which is more than
many kernels do. None of that depends on the data. So a launcher sees only meta tensors, and writes a *script*: the
buffers to allocate and the steps to take. Running the script puts the real tensors in their places.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from pullback.runtime.device import allows_tf32, interpreting, launching_on
from pullback.runtime.launch import launch

SCRIPTS_KEPT = 2048
MAX_PROGRAMS = 2**31 - 1
_NO_ITEMS = (tuple,)
_PLAIN = {int, float, bool, type(None)}

Arguments = ParamSpec("Arguments")
Tables = TypeVar("Tables", bound=tuple[Any, ...])
Fill = Callable[[Sequence[Tensor]], Any]


class Deferred(NamedTuple):
    """An argument that each run makes from a real tensor."""

    make: Callable[[Tensor], object]
    tensor: Tensor


class Script:
    def __init__(self) -> None:
        self._stand_ins: list[Tensor] = []
        self._sources: list[Callable[[torch.device], Sequence[Tensor]]] = []
        self._steps: list[tuple[Callable[..., object], Fill]] = []

    def buffer(
        self, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False, order: Sequence[int] | None = None
    ) -> Tensor:
        """Scratch memory for one run. `order` lists its axes from the slowest in memory to the fastest."""
        order = range(len(shape)) if order is None else order
        stand_in = torch.empty_permuted(tuple(shape), tuple(order), dtype=dtype, device="meta")
        allocate = functools.partial(torch.empty_strided, tuple(shape), stand_in.stride(), dtype=dtype)
        self._sources.append(lambda device: (allocate(device=device).zero_() if zeroed else allocate(device=device),))
        self._stand_ins.append(stand_in)
        return stand_in

    def tables(self, sample: Tables, fetch: Callable[[torch.device], Tables]) -> Tables:
        """Constants that each run fetches for its device: a named tuple like `sample`."""
        places = [place for place, field in enumerate(sample) if isinstance(field, Tensor)]
        self._sources.append(lambda device: [*map(fetch(device).__getitem__, places)])
        stand_ins: Tables = self._stand_in(_layout_of(sample, []))
        return stand_ins

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """A step in PyTorch. Its tensors, in tuples or not, are the launcher's arguments or buffers, never views."""
        self._steps.append((function, self._filler(arguments)))

    def launch(
        self, kernel: Any, programs: int, *arguments: object, check: Callable[[Any], None] | None = None, **options: Any
    ) -> None:
        """A step in Triton, with every argument of the kernel given by position.

        `check` is shown the compiled kernel before it first runs, and may raise.
        """
        if programs > MAX_PROGRAMS:
            raise ValueError(
                f"the tensors' shapes need {programs} tiles in one launch, but a GPU takes at most {MAX_PROGRAMS}. "
                "Split the batch over several calls"
            )
        launch_compiled = None

        def step(*filled: object) -> None:
            nonlocal launch_compiled
            if launch_compiled is not None:
                launch_compiled(*filled)
                return
            if check is not None:
                check(launch(kernel, programs, *filled, warmup=True, **options))
            if (compiled := launch(kernel, programs, *filled, **options)) is not None:
                launch_compiled = compiled[programs, 1, 1]

        self.call(step, *arguments)

    def _filler(self, value: Any) -> Fill:
        """A function from the real tensors to `value` with them in place of their stand-ins."""
        if isinstance(value, Tensor):
            if id(value) not in (known := [id(tensor) for tensor in self._stand_ins]):
                raise ValueError(
                    "a step's tensors must be the launcher's own arguments or buffers, and no views of them"
                )
            return operator.itemgetter(known.index(id(value)))
        if isinstance(value, Deferred):
            tensor = self._filler(value.tensor)
            return lambda tensors: value.make(tensor(tensors))
        if isinstance(value, list):
            raise TypeError("a step's tensors must be in tuples, but some are in a list")
        kind, template = type(value), list(value)
        holes = [(place, self._filler(item)) for place, item in enumerate(value) if _holds_tensor(item)]

        def fill(tensors: Sequence[Tensor]) -> Any:
            items = template.copy()
            for place, filler in holes:
                items[place] = filler(tensors)
            return tuple.__new__(kind, items)

        return fill

    def _stand_in(self, layout: Any) -> Any:
        """Undo `_layout_of`, with meta tensors."""
        if not isinstance(layout, tuple):
            return layout
        kind, *items = layout
        if kind is not Tensor:
            return tuple.__new__(kind, map(self._stand_in, items))
        shape, strides, dtype, is_aligned = items
        stand_in = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if not is_aligned:  # its offset says so
            stand_in = stand_in.new_empty(stand_in.untyped_storage().nbytes() + 1).as_strided(shape, strides, 1)
        self._stand_ins.append(stand_in)
        return self._stand_ins[-1]

    def _run(self, tensors: list[Tensor], device: torch.device) -> None:
        for source in self._sources:
            tensors += source(device)
        for step, fill in self._steps:
            step(*fill(tensors))


def scripted(launcher: Callable[Concatenate[Script, Arguments], None]) -> Callable[Arguments, None]:
    """Call `launcher` once for each layout of its positional arguments: tensors, plain values, and tuples of those."""

    def run(*arguments: Any) -> None:
        tensors: list[Tensor] = []
        layout = _layout_of(arguments, tensors)
        device, dtype = tensors[0].device, tensors[0].dtype
        # All that a launcher may read besides its arguments.
        settings = device, interpreting(), allows_tf32(dtype), torch.are_deterministic_algorithms_enabled()
        with launching_on(device):
            _write(launcher, layout, settings)._run(tensors, device)

    return cast("Callable[Arguments, None]", run)


@functools.lru_cache(maxsize=SCRIPTS_KEPT)
def _write(launcher: Callable[..., None], layout: Hashable, settings: Hashable) -> Script:
    script = Script()
    launcher(script, *script._stand_in(layout))
    return script


forget_scripts = _write.cache_clear


def _layout_of(items: Sequence[Any], tensors: list[Tensor]) -> Hashable:
    """Everything about `items` but their tensors' contents. Those tensors are appended to `tensors`."""
    layout: list[Any] = [tuple if type(items) is list else type(items)]
    for item in items:
        if type(item) in _PLAIN:
            layout.append(item)
        elif isinstance(item, (tuple, list)):
            layout.append(_layout_of(item, tensors) if item else _NO_ITEMS)
        elif isinstance(item, Tensor):
            tensors.append(item)
            # Triton compiles for whether a pointer is aligned to 16 bytes.
            layout.append((Tensor, item.shape, item.stride(), item.dtype, item.data_ptr() % 16 == 0))
        else:
            layout.append(item)
    return tuple(layout)


def _holds_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, (tuple, list)) and any(map(_holds_tensor, value)))

"""An optimizer's settings, on the host and on the device."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from pullback.runtime.checks import as_number
from pullback.runtime.pickles import pickled_as

LIMITS = ("max_gradient", "max_norm")
_OPTIONAL = ("momentum", "weight_decay")  # torch's optimizers obey these if set later, but not every rule has them


@pickled_as("pullback.ops.embedding.updater.Settings")
@pickled_as("pullback.ops.embedding.settings.Settings")
class Settings(dict[str, Any]):
    """A parameter group that copies its numbers to the device as they are set, so that a replayed graph sees them.

    The limits hold for all tables, and only the first group has them.
    """

    def __init__(self, names: Sequence[str], values: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(values)
        self._names = (*LIMITS, *names)
        self.absent_from_graphs: set[str] = set()  # limits that a captured update was compiled without
        super().update({name: _as_setting(name, self[name]) for name in self._names if name in self})
        self.numbers = self._flattened()
        self.on_device = torch.tensor(self.numbers, dtype=torch.float32, device=device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self._names[len(LIMITS) :], dict(self), self.on_device.device)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._names:
            self._refuse_if_ignored(name, value)
            super().__setitem__(name, value)
            return
        value, before = self.validated(name, value), self.numbers
        super().__setitem__(name, value)
        self.numbers = self._flattened()
        for place, (old, new) in enumerate(zip(before, self.numbers, strict=True)):
            if old != new:
                self.on_device[place].fill_(new)

    def update(self, *others: Any, **values: Any) -> None:
        validated = {name: self.validated(name, value) for name, value in dict(*others, **values).items()}
        for name, value in validated.items():
            self._refuse_if_ignored(name, value)
        for name, value in validated.items():
            self[name] = value

    def load(self, saved: Mapping[str, Any]) -> None:
        """Take a saved group whole, with any key that the rule does not read."""
        super().update({name: value for name, value in saved.items() if name not in self._names})
        self.update({name: value for name, value in saved.items() if name in self._names})

    def _refuse_if_ignored(self, name: str, value: Any) -> None:
        if name in _OPTIONAL and name not in self._names and value:
            raise ValueError(f"{name} must be 0, because this optimizer was made without it, but got {value}")

    def __ior__(self, other: Any) -> "Settings":  # type: ignore[override, misc]
        self.update(other)
        return self

    def validated(self, name: str, value: Any) -> Any:
        if name not in self._names:
            return value
        if name not in self:
            raise ValueError(
                f"{name} holds for all tables, so only the optimizer and its first parameter group take it"
            )
        value = _as_setting(name, value)
        if name in self.absent_from_graphs and value is not None:
            raise ValueError(f"{name} was None when a graph captured the update, so set it before capturing")
        if len(_flatten([value])) != (count := len(_flatten([self[name]]))):
            raise ValueError(f"{name} must be {count} number{'s' * (count > 1)}, but got {value}")
        return value

    def _flattened(self) -> list[float]:
        return _flatten(map(self.get, self._names))


def _as_setting(name: str, value: Any) -> Any:
    if name in LIMITS and value is None:
        return None
    if name not in LIMITS and isinstance(value, (tuple, list)):
        return tuple(_as_setting(name, item) for item in value)
    number = as_number(name, value)
    if not math.isfinite(number) or (name in LIMITS and number <= 0):
        raise ValueError(f"{name} must be {'above 0, or None' if name in LIMITS else 'finite'}, but got {number}")
    return number


def _flatten(values: Iterable[Any]) -> list[float]:
    numbers = (number for value in values for number in (value if isinstance(value, tuple) else (value,)))
    return [math.inf if number is None else number for number in numbers]

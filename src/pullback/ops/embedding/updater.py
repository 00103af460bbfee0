"""What an optimizer holds on the tables' device, and how gradients become updates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Batch, Pullback, Update
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.rules import Rule
from pullback.runtime.arguments import as_number
from pullback.runtime.random import draw_seed
from pullback.runtime.uploads import is_capturing, refuse_first_use_in_capture

LIMITS = ("max_gradient", "max_norm")
# A power of two, so that it scales exactly; and too small to count in a gradient norm.
PROBE_GRADIENT = 2.0**-40


class Settings(dict[str, Any]):
    """A parameter group that copies its numbers to the device as they are set, so that a replayed graph sees them."""

    def __init__(self, names: Sequence[str], values: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(values)
        self._names = (*LIMITS, *names)
        super().update({name: _as_setting(name, self[name]) for name in self._names})
        self.on_device = torch.tensor(self.numbers(), dtype=torch.float32, device=device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self._names[len(LIMITS) :], dict(self), self.on_device.device)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._names:
            super().__setitem__(name, value)
            return
        value, before = self.vetted(name, value), self.numbers()
        super().__setitem__(name, value)
        for place, (old, new) in enumerate(zip(before, self.numbers(), strict=True)):
            if old != new:
                self.on_device[place].fill_(new)

    def update(self, *others: Any, **values: Any) -> None:
        vetted = {name: self.vetted(name, value) for name, value in dict(*others, **values).items()}
        for name, value in vetted.items():
            self[name] = value

    def __ior__(self, other: Any) -> "Settings":  # type: ignore[override, misc]
        self.update(other)
        return self

    def vetted(self, name: str, value: Any) -> Any:
        if name not in self._names:
            return value
        value = _as_setting(name, value)
        if len(_flatten([value])) != (count := len(_flatten([self[name]]))):
            raise ValueError(f"{name} must be {count} number{'s' * (count > 1)}, but got {value}")
        return value

    def numbers(self) -> list[float]:
        return _flatten(self[name] for name in self._names)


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
    return [number or 0.0 for value in values for number in (value if isinstance(value, tuple) else (value,))]


class Updater:
    def __init__(
        self, rule: Rule, tables: Sequence[Tensor], settings: Settings, in_backward: bool, stochastic_rounding: bool
    ) -> None:
        device = tables[0].device
        self.rule, self.settings = rule, settings
        self.in_backward, self.stochastic_rounding = in_backward, stochastic_rounding
        self.states: list[dict[str, Tensor]] = [{} for _ in tables]
        self.clock = torch.zeros(2, dtype=torch.int64, device=device)
        self.seed = draw_seed(device)
        # GradScaler and gradient clipping know only parameters, and the tables have no gradient to show them. They get
        # this one's, which is not finite if a kept gradient is not. Whatever scales it then scales those.
        self.probe = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        self.kept: list[Pullback] = []
        self._kept_in_capture = False
        self._settled: object = None
        self._trained: list[tuple[Tensor, ...] | None] = []
        self.trained_states(tables)

    def state_shapes(self, table: Tensor) -> dict[str, torch.Size]:
        return {name: table.shape[:1] if extent == "row" else table.shape for name, extent in self.rule.states.items()}

    def allocate(self, number: int, table: Tensor) -> None:
        dtype = torch.promote_types(table.dtype, torch.float32)
        shapes = self.state_shapes(table)
        self.states[number].update({name: table.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()})

    def trained_states(self, tables: Sequence[Tensor]) -> list[tuple[Tensor, ...] | None]:
        """Each table's states, or None if it is frozen."""
        if self._situation(tables) != self._settled:
            self._settle(tables)
            self._settled, names = self._situation(tables), self.rule.states
            self._trained = [
                tuple(states[name] for name in names) if table.requires_grad else None
                for table, states in zip(tables, self.states, strict=True)
            ]
        return self._trained

    def _situation(self, tables: Sequence[Tensor]) -> object:
        addresses = [(id(state), state.data_ptr()) for states in self.states for state in states.values()]
        return tables[0].device, tables[0].dtype, [table.requires_grad for table in tables], addresses

    def _settle(self, tables: Sequence[Tensor]) -> None:
        """States are made when first needed, and follow the tables. A user may also have replaced one."""
        device, dtype = tables[0].device, torch.promote_types(tables[0].dtype, torch.float32)
        refuse_first_use_in_capture(device)
        self.clock, self.seed = self.clock.to(device), self.seed.to(device)
        self.settings.on_device = self.settings.on_device.to(device)
        for number, (table, states) in enumerate(zip(tables, self.states, strict=True)):
            if table.requires_grad and not states:
                self.allocate(number, table)
            for name, shape in self.state_shapes(table).items() if states else ():
                if states[name].shape != shape:
                    raise ValueError(
                        f"state {name!r} must have shape {list(shape)}, but has {list(states[name].shape)}"
                    )
                states[name] = states[name].to(device, dtype).contiguous()

    def receive(self, bank: Bank, pullback: Pullback) -> None:
        if self.in_backward:
            self._apply(bank, [pullback])
            return
        # Copies, because callers reuse their buffers, and so does a compiled graph.
        (ids, offsets, weights, sizes), gradient = pullback
        batch = Batch(ids.clone(), offsets.clone(), None if weights is None else weights.clone(), sizes)
        mark = gradient.sum(dtype=torch.float32) * 0
        if self.probe.device != gradient.device:
            torch.utils.swap_tensors(self.probe, mark.new_zeros((), requires_grad=True))
        self.probe.grad = mark + (self.probe.grad if self.kept and self.probe.grad is not None else PROBE_GRADIENT)
        self.kept.append(Pullback(batch, gradient.clone(memory_format=torch.contiguous_format)))
        self._kept_in_capture = is_capturing(gradient.device)

    def apply_kept(self, bank: Bank, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        if self.kept and self.probe.grad is not None:
            if self._kept_in_capture and not is_capturing(self.probe.device):
                raise RuntimeError("with in_backward=False, step() must be captured in the same graph as the backward")
            factor = (self.probe.grad / PROBE_GRADIENT).nan_to_num(1.0)
            self._apply(bank, self.kept, factor if loss_scale is None else factor / loss_scale, found_inf)
        self.discard_kept()

    def discard_kept(self) -> None:
        self.kept, self.probe.grad = [], None

    def _apply(
        self, bank: Bank, pullbacks: Sequence[Pullback], factor: Tensor | None = None, veto: Tensor | None = None
    ) -> None:
        tables, settings = bank.tables(), self.settings
        pullbacks = [pullback for pullback in pullbacks if not pullback.is_empty]
        path = path_for(bank, tables)
        states = self.trained_states(tables)
        changed = [table for table, own in zip(tables, states, strict=True) if own is not None]
        if not pullbacks or not changed:
            return
        if pullbacks[0].gradient.device != tables[0].device:
            raise RuntimeError(f"the tables moved to {tables[0].device} between a lookup and its update")
        values, (max_gradient, max_norm) = settings.numbers()[len(LIMITS) :], (settings[name] for name in LIMITS)
        on_device = settings.on_device, self.clock, self.seed
        update = Update(
            self.rule, states, values, max_gradient, max_norm, *on_device, self.stochastic_rounding, factor, veto
        )
        path.update_tables(bank, tables, pullbacks, update)
        torch.autograd.graph.increment_version(changed)  # so that autograd notices if it had saved one

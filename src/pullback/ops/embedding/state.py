"""What an optimizer holds on the tables' device, and one update of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor

from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Update
from pullback.ops.embedding.kept import Reach
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.settings import LIMITS, Settings
from pullback.ops.embedding.snapshot import Snapshot, Trained
from pullback.ops.embedding.terms import VETO, Terms
from pullback.runtime.random import draw_seed
from pullback.runtime.uploads import is_capturing, refuse_first_use_in_capture


class OptimizerState(ABC):
    counts_by_table = True

    def __init__(self, rule: Rule, tables: int, settings: Settings, stochastic_rounding: bool) -> None:
        device = settings.on_device.device
        self.rule, self.settings, self.stochastic_rounding = rule, settings, stochastic_rounding
        self.states: list[dict[str, Tensor]] = [{} for _ in range(tables)]
        self.clock = torch.zeros(2, dtype=torch.int64, device=device)
        self.seed = draw_seed(device)
        self._missed = (0,) * tables
        self._frozen_since: dict[int, int] = {}
        self._trained: Trained | None = None

    @property
    @abstractmethod
    def bank(self) -> Bank: ...

    def parameters(self) -> list[Tensor]:
        return self.bank.tables()

    def state_shapes(self, table: Tensor) -> dict[str, torch.Size]:
        return {name: table.shape[:1] if extent == "row" else table.shape for name, extent in self.rule.states.items()}

    def allocate(self, number: int, table: Tensor) -> None:
        dtype = torch.promote_types(table.dtype, torch.float32)
        shapes = self.state_shapes(table)
        self.states[number].update({name: table.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()})

    def trained(self, parameters: Sequence[Tensor], reads_states: bool = True) -> Trained:
        """As things are now. The states are left unseen for a caller that does not read them."""
        trained = self._trained
        if (
            trained is None
            or not trained.has_parameters(parameters)
            or (reads_states and not trained.has_states(self.states))
        ):
            self._settle(parameters)
            trained = self._trained = Trained(parameters, self.states, self.rule.states)
        return trained

    def _settle(self, parameters: Sequence[Tensor]) -> None:
        """States are made when first needed, and follow the tables. A user may also have replaced one."""
        device, dtype = parameters[0].device, torch.promote_types(parameters[0].dtype, torch.float32)
        refuse_first_use_in_capture(device)
        self.clock, self.seed = self.clock.to(device), self.seed.to(device)
        self.settings.on_device = self.settings.on_device.to(device)
        for number, (table, states) in enumerate(zip(self.bank.tables(), self.states, strict=True)):
            if parameters[number].requires_grad and not states:
                self.allocate(number, table)
            for name, shape in self.state_shapes(table).items() if states else ():
                if states[name].shape != shape:
                    raise ValueError(
                        f"state {name!r} must have shape {list(shape)}, but has {list(states[name].shape)}"
                    )
                states[name] = states[name].to(device, dtype).contiguous()
        self.settings["params"] = list(parameters)  # where GradScaler looks
        frozen = {number for number, parameter in enumerate(parameters) if not parameter.requires_grad}
        if self.counts_by_table and frozen != self._frozen_since.keys():
            self._count_from(self.missed_steps(), frozen)

    def missed_steps(self) -> list[int]:
        """Those for which each table was frozen. A rule does not count them, or Adam would take it for warmed up."""
        now = int(self.clock[0]) if self._frozen_since and not self.clock.is_meta else 0
        return [missed + now - self._frozen_since.get(number, now) for number, missed in enumerate(self._missed)]

    def load_steps(self, step: Tensor, missed: Sequence[int]) -> None:
        self.clock[0].copy_(step)
        self._count_from(missed, self._frozen_since.keys())

    def _count_from(self, missed: Sequence[int], frozen: Iterable[int]) -> None:
        now = 0 if self.clock.is_meta else int(self.clock[0])
        self._missed, self._frozen_since = tuple(missed), dict.fromkeys(frozen, now)

    def _apply(
        self, snapshot: Snapshot, tables: Sequence[Tensor], trained: Trained, terms: Terms, veto: Tensor | None = None
    ) -> None:
        if not terms.keys.numel():
            return
        settings = self.settings
        if veto is not None:
            terms = terms._replace(keys=terms.keys.masked_fill(veto.reshape(()) != 0, VETO))
        if is_capturing(snapshot.device):
            settings.absent_from_graphs |= {name for name in LIMITS if settings[name] is None}
        update = Update(
            self.rule,
            trained.states,
            settings.numbers[len(LIMITS) :],
            settings["max_gradient"],
            settings["max_norm"],
            settings.on_device,
            self.clock,
            self.seed,
            self.stochastic_rounding,
            self._missed,
            trained.key,
        )
        path_for(snapshot).update_tables(snapshot, tables, terms, update)
        # So that autograd notices if it had saved one.
        torch.autograd.graph.increment_version([*compress(tables, trained.flags)])

    def _count_step_elsewhere(self, reach: Reach, veto: Tensor | None = None) -> None:
        if reach.anywhere and not reach.here:  # all rows share one step count
            self.clock[:1] += 1 if veto is None else veto.reshape(1) == 0

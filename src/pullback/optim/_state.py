"""What an optimizer holds on the tables' device, and one update of it."""

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor

from pullback.nn._weight_holder import Location, empty_table
from pullback.ops.embedding.cache import row_bytes_of, slots_within
from pullback.ops.embedding.call import Update
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.host_tensor import HostTensor, placed_like
from pullback.ops.embedding.linearised import SKIP_UPDATE, LinearisedGradient
from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.tables import CheckedTables, TableSet, requires_grad
from pullback.optim._groups import Groups
from pullback.optim._kept import Reach
from pullback.optim._settings import LIMITS
from pullback.runtime.host_memory import check_host_memory
from pullback.runtime.random import draw_seed
from pullback.runtime.uploads import is_capturing, refuse_first_use_in_capture

INITIAL_STATE = "initial_accumulator_value"  # a setting that no rule is given

_bytes_of, _numbers_of = operator.attrgetter("nbytes"), operator.attrgetter("numbers")
_rule_settings = operator.itemgetter(slice(len(LIMITS), None))


def check_leaves(tables: Sequence[Tensor]) -> None:
    if not all(table.is_leaf for table in tables):
        raise ValueError(
            "tables must be parameters for pullback's optimizers to update, but one is computed from others, as under "
            "pruning or a parametrization. Remove that, or train the tables with one of torch's optimizers"
        )


class TrainedTables:
    """The tables that train and their states, as last checked. A user may replace either at any time."""

    def __init__(
        self, parameters: Sequence[Tensor], states: Sequence[dict[str, Tensor]], names: Iterable[str], groups: Groups
    ) -> None:
        self.parameters, self.flags = parameters, tuple(map(requires_grad, parameters))
        self.numbers = frozenset(compress(itertools.count(), self.flags))
        self.frozen = frozenset(range(len(parameters))) - self.numbers
        self.states = [
            tuple(own[name] for name in names) if flag else None for own, flag in zip(states, self.flags, strict=True)
        ]
        self._first, self._types = (parameters[0].device, parameters[0].dtype), [*map(type, parameters)]
        self._all_states = [state for own in states for state in own.values()]
        self._spans = _spans_of(self._all_states)
        addresses = [own and [*map(Tensor.data_ptr, own)] for own in self.states]
        self.key = repr((addresses, groups.of_tables))  # a string caches its hash

    def has_parameters(self, parameters: Sequence[Tensor]) -> bool:
        first = parameters[0]
        return (
            all(map(operator.is_, parameters, self.parameters))
            and tuple(map(requires_grad, parameters)) == self.flags
            and (first.device, first.dtype) == self._first
            and [*map(type, parameters)] == self._types
        )

    def has_states(self, states: Sequence[dict[str, Tensor]]) -> bool:
        found = [*itertools.chain.from_iterable(map(dict.values, states))]
        return all(map(operator.is_, found, self._all_states)) and _spans_of(found) == self._spans


def _spans_of(states: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return [*map(Tensor.data_ptr, states)], [*map(_bytes_of, states)]


class OptimizerState(ABC):
    counts_by_table = True

    def __init__(self, rule: Rule, tables: int, groups: Groups, stochastic_rounding: bool) -> None:
        self.rule, self.groups, self.stochastic_rounding = rule, groups, stochastic_rounding
        self.settings = groups.settings[0]  # which has the limits
        device = self.settings.on_device.device
        self.states: list[dict[str, Tensor]] = [{} for _ in range(tables)]
        self.clock = torch.zeros(2, dtype=torch.int64, device=device)
        self.seed = draw_seed(device)
        self._missed = (0,) * tables
        self._frozen_since: dict[int, int] = {}
        self._trained: TrainedTables | None = None

    @property
    @abstractmethod
    def table_set(self) -> TableSet: ...

    def parameters(self) -> list[Tensor]:
        return self.table_set.tables()

    def state_shapes(self, table: Tensor) -> dict[str, torch.Size]:
        return {name: table.shape[:1] if extent == "row" else table.shape for name, extent in self.rule.states.items()}

    def allocate(self, number: int, table: Tensor) -> None:
        dtype = torch.promote_types(table.dtype, torch.float32)
        shapes = self.state_shapes(table)
        location: Location = "host" if isinstance(table, HostTensor) else "device"
        states = {name: empty_table(shape, dtype, table.device, location) for name, shape in shapes.items()}
        self.states[number].update({name: own.fill_(self.initial_state(number)) for name, own in states.items()})

    def initial_state(self, number: int) -> float:
        return float(self.groups.settings[self.groups.of_tables[number]].get(INITIAL_STATE, 0))

    def _check_room(self, table_set: TableSet, check: Callable[[int, str], None] = check_host_memory) -> None:
        """For the states of host tables, before any is allocated."""
        row_bytes, wanted = [], 0
        for table, states in zip(table_set.tables(), self.states, strict=True):
            if isinstance(table, HostTensor):
                shapes = self.state_shapes(table).values() if table.requires_grad else ()
                sizes = [shape[1:].numel() * max(table.itemsize, 4) for shape in shapes]
                row_bytes.append([*row_bytes_of([table]), *sizes])
                wanted += 0 if states else len(table) * sum(sizes)
        if row_bytes:
            slots_within(table_set.cache.cache_bytes, row_bytes)
            check(wanted, "the optimizer's state for the host tables")

    def trained(self, parameters: Sequence[Tensor], reads_states: bool = True) -> TrainedTables:
        """Up to date. The states are checked only for a caller that `reads_states`."""
        trained = self._trained
        if (
            trained is None
            or not trained.has_parameters(parameters)
            or (reads_states and not trained.has_states(self.states))
        ):
            self._refresh(parameters)
            trained = self._trained = TrainedTables(parameters, self.states, self.rule.states, self.groups)
        return trained

    def _refresh(self, parameters: Sequence[Tensor]) -> None:
        """States are made when first needed, and follow the tables. A user may also have replaced one."""
        check_leaves(parameters)
        device, dtype = parameters[0].device, torch.promote_types(parameters[0].dtype, torch.float32)
        refuse_first_use_in_capture(device)
        self.clock, self.seed = self.clock.to(device), self.seed.to(device)
        self._check_room(self.table_set)
        self.groups.place(parameters)
        for number, (table, states) in enumerate(zip(self.table_set.tables(), self.states, strict=True)):
            if parameters[number].requires_grad and not states:
                self.allocate(number, table)
            for name, shape in self.state_shapes(table).items() if states else ():
                if states[name].shape != shape:
                    raise ValueError(
                        f"state {name!r} must have shape {list(shape)}, but has {list(states[name].shape)}"
                    )
                states[name] = placed_like(table, states[name], dtype)
        frozen = {number for number, parameter in enumerate(parameters) if not parameter.requires_grad}
        if self.counts_by_table and frozen != self._frozen_since.keys():
            self._count_from(self.missed_steps(), frozen)

    def missed_steps(self) -> list[int]:
        """For how many steps each table was frozen. Counting those would end Adam's bias correction early."""
        now = int(self.clock[0]) if self._frozen_since and not self.clock.is_meta else 0
        return [missed + now - self._frozen_since.get(number, now) for number, missed in enumerate(self._missed)]

    def load_steps(self, step: Tensor, missed: Sequence[int]) -> None:
        self.clock[0].copy_(step)
        self._count_from(missed, self._frozen_since.keys())

    def _count_from(self, missed: Sequence[int], frozen: Iterable[int]) -> None:
        now = 0 if self.clock.is_meta else int(self.clock[0])
        self._missed, self._frozen_since = tuple(missed), dict.fromkeys(frozen, now)

    def _apply(
        self,
        checked: CheckedTables,
        tables: Sequence[Tensor],
        trained: TrainedTables,
        linearised: LinearisedGradient,
        skip_update: Tensor | None = None,
    ) -> None:
        if not linearised.keys.numel():
            return
        settings = self.settings
        if skip_update is not None:
            linearised = linearised._replace(
                keys=linearised.keys.masked_fill(skip_update.reshape(()) != 0, SKIP_UPDATE)
            )
        if is_capturing(checked.device):
            settings.absent_from_graphs |= {name for name in LIMITS if settings[name] is None}
        update = Update(
            self.rule,
            trained.states,
            [*map(_rule_settings, map(_numbers_of, self.groups.settings))],
            settings["max_gradient"],
            settings["max_norm"],
            self.groups.on_device,
            self.clock,
            self.seed,
            self.stochastic_rounding,
            self._missed,
            self.groups.of_tables,
            trained.key,
        )
        DISPATCHER.run("update", checked, tables, linearised, update)
        # So that autograd notices if it had saved one.
        torch.autograd.graph.increment_version([*compress(tables, trained.flags)])

    def _count_step_elsewhere(self, reach: Reach, skip_update: Tensor | None = None) -> None:
        if reach.anywhere and not reach.here:  # all rows share one step count
            self.clock[:1] += 1 if skip_update is None else skip_update.reshape(1) == 0

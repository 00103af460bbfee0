"""Which rank holds which rows."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from pullback.nn._embedding import Table, checked_schema
from pullback.nn._weight_holder import Location
from pullback.ops.embedding.cache import SLOT_NUMBER_BYTES
from pullback.ops.embedding.call import BadIds
from pullback.runtime.checks import as_integer, as_number, check_float_dtype
from pullback.runtime.sizes import ceil_div, spelled

Place = int | Literal["rows"]
BY_ROWS: Place = "rows"
STATE_BYTES = 4
MAX_RANKS = 2**16
SMALL_TABLE = 2**28  # bytes; cutting one multiplies its results, and saves too little to pay for that


class _Cost(NamedTuple):
    rows: int
    row_bytes: int  # with the optimizer's state
    read: float  # bytes of rows, for one sample
    returned: float  # bytes of results, for one sample and from each shard
    location: Location = "device"

    @property
    def memory(self) -> int:
        return self.rows * self.row_bytes

    def held(self, rows: int) -> tuple[int, int]:
        """The bytes of so many rows, on the GPU and on the host."""
        return (
            (rows * SLOT_NUMBER_BYTES, rows * self.row_bytes) if self.location == "host" else (rows * self.row_bytes, 0)
        )


class _Loads(NamedTuple):
    """Of each rank."""

    memory: list[int]
    host_memory: list[int]
    work: list[float]  # bytes of traffic for one sample


class Plan(Mapping[str, Place]):
    """A place for each table: a rank, or `"rows"` for equal ranges of rows on all ranks. Print it to see the loads.

    Making one needs no process group, and gives the same result on every rank.

    Args:
        tables: As for `EmbeddingTables`, and so are `features` and `dtype`.
        places: Those that you choose. The other tables are placed around them.
        lookups: The mean number of ids in a sample, for each table that has not one for each of its features.
        memory: The bytes that a rank may spend on tables and their optimizer's state.
        element_states: How many numbers the optimizer keeps for each element: 1 for Adagrad, 2 for Adam. One for each
            row is always counted.
        host_memory: The same as `memory`, for the tables in host memory. If it is given, the least used tables move
            there until the others fit.
        cache_bytes: The part of `memory` that caches those tables' rows.
    """

    cache_bytes, _host_memory = 0, math.inf

    def __init__(
        self,
        tables: Mapping[str, Table],
        world_size: int,
        *,
        features: Sequence[str] | None = None,
        dtype: torch.dtype = torch.float32,
        places: Mapping[str, Place] | None = None,
        lookups: Mapping[str, float] | None = None,
        memory: float | None = None,
        element_states: int = 0,
        host_memory: float | None = None,
        cache_bytes: int = 0,
    ) -> None:
        schema = checked_schema(tables, features, BadIds(reported=True))
        check_float_dtype("dtype", dtype)
        self.world_size = int(_at_least("world_size", as_integer("world_size", world_size), 1))
        if self.world_size > MAX_RANKS:
            raise ValueError(f"world_size must be at most {MAX_RANKS}, but got {world_size}")
        self._memory = math.inf if memory is None else _at_least("memory", memory, 0)
        self._host_memory = math.inf if host_memory is None else _at_least("host_memory", host_memory, 0)
        self.cache_bytes = int(_at_least("cache_bytes", as_integer("cache_bytes", cache_bytes), 0))
        states = int(_at_least("element_states", as_integer("element_states", element_states), 0))
        places, lookups = _by_table("places", places, tables), _by_table("lookups", lookups, tables)
        self._costs = {}
        for number, (name, table) in enumerate(tables.items()):
            uses, row = schema.features.count(number), table.row_bytes(dtype)
            ids = _at_least(f"lookups[{name!r}]", lookups.get(name, uses), 0)
            state = 0 if table.frozen else STATE_BYTES * (1 + states * table.dim)
            self._costs[name] = _Cost(table.rows, row + state, ids * row, uses * row * schema.is_pooled, table.location)
        given = {name: self._checked_place(name, place) for name, place in places.items()}
        self._places = self._choose(given) if host_memory is None else self._choose_and_spill(given)

    def __getitem__(self, name: str) -> Place:
        return self._places[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)

    def rows_on(self, name: str, rank: int) -> range:
        """The rows of a table that a rank holds."""
        if not 0 <= as_integer("rank", rank) < self.world_size:
            raise ValueError(f"rank must be 0 to {self.world_size - 1}, but got {rank}")
        return _rows_on(self._costs[name].rows, self[name], rank, self.world_size)

    def location(self, name: str) -> Location:
        """Whether a table's shards lie in the memory of their ranks' devices, or of their hosts."""
        return self._costs[name].location

    def __repr__(self) -> str:
        memory, host_memory, work = self._loads(self._places)
        split = [name for name in self if self[name] == "rows"]
        lines = [f"By rows, on all ranks: {', '.join(split) or 'no table'}", "Rank      Memory  Lookups  Whole tables"]
        for rank in range(self.world_size):
            whole = ", ".join(name for name in self if self[name] == rank)
            lines.append(
                f"{rank:4}  {spelled(memory[rank]):>10}  {work[rank] / (sum(work) or 1):7.1%}  {whole}".rstrip()
            )
        if on_host := [name for name in self if self.location(name) == "host"]:
            lines.append(f"In host memory, up to {spelled(max(host_memory))} for a rank: {', '.join(on_host)}")
        return "\n".join(lines)

    def _checked_place(self, name: str, place: Place) -> Place:
        if isinstance(place, str) and place == "rows":
            return place
        if isinstance(place, str) or not 0 <= as_integer(f"the place of table {name!r}", place) < self.world_size:
            raise ValueError(
                f'the place of table {name!r} must be a rank, 0 to {self.world_size - 1}, or "rows", but got {place!r}'
            )
        return int(place)

    def _loads(self, places: Mapping[str, Place]) -> _Loads:
        cache = self.cache_bytes * any(cost.location == "host" for cost in self._costs.values())
        loads = _Loads([cache] * self.world_size, [0] * self.world_size, [0.0] * self.world_size)
        for name, place in places.items():
            self._add(self._costs[name], place, loads)
        return loads

    def _add(self, cost: _Cost, place: Place, loads: _Loads) -> None:
        for rank in range(self.world_size) if place == "rows" else [place]:
            if rows := len(_rows_on(cost.rows, place, rank, self.world_size)):
                on_device, on_host = cost.held(rows)
                loads.memory[rank] += on_device
                loads.host_memory[rank] += on_host
                loads.work[rank] += cost.read * rows / cost.rows + cost.returned

    def _choose_and_spill(self, given: dict[str, Place]) -> dict[str, Place]:
        """Move to the host the tables that are read least for their size, and that it has room for."""
        on_device = [name for name in self if self.location(name) == "device"]
        for name in sorted(on_device, key=lambda name: self._costs[name].read / self._costs[name].memory):
            with contextlib.suppress(ValueError):
                return self._choose(given)
            taken = sum(cost.held(cost.rows)[1] for cost in self._costs.values())
            if taken + self._costs[name].memory <= self._host_memory * self.world_size:
                self._costs[name] = self._costs[name]._replace(location="host")
        return self._choose(given)

    def _choose(self, given: dict[str, Place]) -> dict[str, Place]:
        """Split tables that exceed a rank's share; then, while the rest do not fit whole, the largest of those."""
        all_memory = sum(cost.memory for cost in self._costs.values())
        all_work = sum(cost.read + cost.returned for cost in self._costs.values()) or 1
        free = sorted((name for name in self if name not in given), key=lambda name: -self._costs[name].memory)

        def share(name: str) -> float:
            # Splitting spreads the reads, but every shard returns a result.
            cost = self._costs[name]
            return max(
                cost.memory * (cost.memory > SMALL_TABLE) / all_memory,
                (cost.read - (self.world_size - 1) * cost.returned) / all_work,
            )

        split = [name for name in free if self.world_size > 1 and share(name) > 1 / self.world_size]
        whole = [name for name in free if name not in split]
        while True:
            places: dict[str, Place] = {**given, **dict.fromkeys(split, BY_ROWS)}
            memory, host_memory, work = loads = self._loads(places)
            sizes = {
                name: (self._costs[name].memory, self._costs[name].read + self._costs[name].returned) for name in whole
            }
            for name in sorted(whole, key=lambda name: -max(sizes[name][0] / all_memory, sizes[name][1] / all_work)):
                (size, traffic), (on_device, on_host) = sizes[name], self._costs[name].held(self._costs[name].rows)
                alike = host_memory if on_host else memory
                # Each of the two loads counts by how much of it this table brings.
                ranks = [
                    (
                        memory[r] + on_device > self._memory or host_memory[r] + on_host > self._host_memory,
                        alike[r] * size / all_memory**2 + work[r] * traffic / all_work**2,
                        r,
                    )
                    for r in range(self.world_size)
                ]
                places[name] = min(ranks)[-1]
                self._add(self._costs[name], places[name], loads)
            budgets = ("memory", memory, self._memory), ("host_memory", host_memory, self._host_memory)
            if all(max(taken) <= budget for _, taken, budget in budgets):
                return places
            for label, taken, budget in budgets:
                if max(taken) > budget and (not whole or sum(taken) > budget * self.world_size):
                    raise ValueError(
                        f"the tables do not fit: with their optimizer's state they take {spelled(sum(taken))}, and a "
                        f"rank would need {spelled(max(taken))}, but {label} is {spelled(budget)} on each of "
                        f"{self.world_size}. Use more ranks, more host_memory, a 16-bit dtype"
                        + " or other places"
                        * bool(given)
                    )
            split.append(whole.pop(0))


def _rows_on(rows: int, place: Place, rank: int, world_size: int) -> range:
    """As DTensor cuts them, so the last ranks may hold fewer, or none."""
    if place != "rows":
        return range(rows if place == rank else 0)
    each = ceil_div(rows, world_size)
    return range(rows)[rank * each : (rank + 1) * each]


def _at_least(name: str, value: float, least: int) -> float:
    if not least <= as_number(name, value) < math.inf:
        raise ValueError(f"{name} must be at least {least}, and finite, but got {value}")
    return float(value)


def _by_table(name: str, given: Mapping[str, Any] | None, tables: Mapping[str, Table]) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict by table name, but got {type(given).__name__}")
    if unknown := [key for key in given or () if key not in tables]:
        raise ValueError(f"{name} must name tables among {list(tables)}, but got {unknown}")
    return given or {}

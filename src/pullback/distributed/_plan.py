"""Which rank holds which rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from pullback.nn._embedding import Table, checked_schema
from pullback.ops.embedding.call import BadIds
from pullback.runtime.checks import as_integer, as_number, check_float_dtype
from pullback.runtime.sizes import ceil_div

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

    @property
    def memory(self) -> int:
        return self.rows * self.row_bytes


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
    """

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
    ) -> None:
        schema = checked_schema(tables, features, BadIds(reported=True))
        check_float_dtype("dtype", dtype)
        self.world_size = int(_at_least("world_size", as_integer("world_size", world_size), 1))
        if self.world_size > MAX_RANKS:
            raise ValueError(f"world_size must be at most {MAX_RANKS}, but got {world_size}")
        self._memory = math.inf if memory is None else _at_least("memory", memory, 0)
        states = int(_at_least("element_states", as_integer("element_states", element_states), 0))
        places, lookups = _by_table("places", places, tables), _by_table("lookups", lookups, tables)
        self._costs = {}
        for number, (name, table) in enumerate(tables.items()):
            uses, row = schema.features.count(number), table.dim * (table.dtype or dtype).itemsize
            ids = _at_least(f"lookups[{name!r}]", lookups.get(name, uses), 0)
            state = 0 if table.frozen else STATE_BYTES * (1 + states * table.dim)
            self._costs[name] = _Cost(table.rows, row + state, ids * row, uses * row * schema.is_pooled)
        self._places = self._choose({name: self._checked_place(name, place) for name, place in places.items()})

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

    def __repr__(self) -> str:
        memory, work = self._loads(self._places)
        split = [name for name in self if self[name] == "rows"]
        lines = [f"By rows, on all ranks: {', '.join(split) or 'no table'}", "Rank      Memory  Lookups  Whole tables"]
        for rank in range(self.world_size):
            whole = ", ".join(name for name in self if self[name] == rank)
            lines.append(
                f"{rank:4}  {_spell(memory[rank]):>10}  {work[rank] / (sum(work) or 1):7.1%}  {whole}".rstrip()
            )
        return "\n".join(lines)

    def _checked_place(self, name: str, place: Place) -> Place:
        if isinstance(place, str) and place == "rows":
            return place
        if isinstance(place, str) or not 0 <= as_integer(f"the place of table {name!r}", place) < self.world_size:
            raise ValueError(
                f'the place of table {name!r} must be a rank, 0 to {self.world_size - 1}, or "rows", but got {place!r}'
            )
        return int(place)

    def _loads(self, places: Mapping[str, Place]) -> tuple[list[int], list[float]]:
        """Each rank's bytes of memory, and its bytes of traffic for one sample."""
        memory, work = [0] * self.world_size, [0.0] * self.world_size
        for name, place in places.items():
            self._add(self._costs[name], place, memory, work)
        return memory, work

    def _add(self, cost: _Cost, place: Place, memory: list[int], work: list[float]) -> None:
        for rank in range(self.world_size) if place == "rows" else [place]:
            if rows := len(_rows_on(cost.rows, place, rank, self.world_size)):
                memory[rank] += rows * cost.row_bytes
                work[rank] += cost.read * rows / cost.rows + cost.returned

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
            memory, work = self._loads(places)
            sizes = {
                name: (self._costs[name].memory, self._costs[name].read + self._costs[name].returned) for name in whole
            }
            for name in sorted(whole, key=lambda name: -max(sizes[name][0] / all_memory, sizes[name][1] / all_work)):
                size, traffic = sizes[name]
                # Each of the two loads counts by how much of it this table brings.
                ranks = [
                    (
                        memory[r] + size > self._memory,
                        memory[r] * size / all_memory**2 + work[r] * traffic / all_work**2,
                        r,
                    )
                    for r in range(self.world_size)
                ]
                places[name] = min(ranks)[-1]
                self._add(self._costs[name], places[name], memory, work)
            if max(memory) <= self._memory:
                return places
            if not whole or all_memory > self._memory * self.world_size:
                raise ValueError(
                    f"the tables do not fit: with their optimizer's state they take {_spell(all_memory)}, and a rank "
                    f"would need {_spell(max(memory))}, but memory is {_spell(self._memory)} on each of "
                    f"{self.world_size}. Use more ranks, a 16-bit dtype{' or other places' if given else ''}"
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


def _spell(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{2 * bool(power)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

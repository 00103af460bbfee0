"""The arguments of the passes: the tables' schema, a batch, its gradient, and an optimizer's update."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pullback.ops.embedding.rules import Rule

MAX_WIDTH = 4096
MAX_ROWS = 2**32
MAX_IDS = 2**30  # kernels count ids and bags in 32 bits, and a tile may reach past the end
NO_PADDING = -1

# The fields that `bucketize` is given for each feature.
ROWS, SHARD_ROWS, FIRST_SLOT, IS_MEAN = range(4)


class BadIds(NamedTuple):
    """What becomes of an id outside its table. One that is not reported is counted."""

    reported: bool
    reads_first_row: bool = False  # as FBGEMM does; otherwise the id is left out


class Schema(NamedTuple):
    """All that stays fixed for the life of the tables."""

    names: tuple[str, ...]
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    poolings: tuple[str, ...]
    features: tuple[int, ...]  # each feature's table
    bad_ids: BadIds
    paddings: tuple[int, ...] = ()  # each table's padding row, or NO_PADDING; empty if none has one

    @property
    def is_pooled(self) -> bool:
        return self.poolings[0] != "none"

    def padding_of(self, table: int) -> int:
        return self.paddings[table] if self.paddings else NO_PADDING

    @property
    def feature_widths(self) -> list[int]:
        return [self.widths[table] for table in self.features]

    @property
    def first_keys(self) -> list[int]:
        """Each table's first key, then the total (FBGEMM's `hash_size_cumsum`). See `linearised.py`."""
        return list(itertools.accumulate(self.rows, initial=0))


class Batch(NamedTuple):
    """The checked arguments of a lookup."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    sizes: Sequence[int]  # [feature][rank], flattened. Empty if the features share one batch size.


class LookupGradient(NamedTuple):
    """A lookup's batch, and the gradient of its output."""

    batch: Batch
    gradient: Tensor

    @property
    def is_empty(self) -> bool:
        return self.batch.ids.numel() == 0 or self.gradient.numel() == 0


@dataclasses.dataclass
class Update:
    """One step of an optimizer. Whatever may change between replays of a graph is a tensor on the tables' device."""

    rule: Rule
    states: Sequence[Sequence[Tensor] | None]  # for each table; None if it is frozen
    values: Sequence[Sequence[float]]  # the rule's settings, for each parameter group
    max_gradient: float | None
    max_norm: float | None
    settings: Tensor  # for each group: max_gradient, max_norm, then the rule's settings
    clock: Tensor  # the number of updates so far, and a word of scratch
    seed: Tensor
    rounds_stochastically: bool
    missed_steps: tuple[int, ...] = ()  # for each table; its rule counts without them
    groups: tuple[int, ...] = ()  # each table's
    states_key: str = ""  # equal for states at equal addresses, and equal groups

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        """The states, the missed steps and the groups reach kernels through the table metadata."""
        rule, flags = self.rule, (self.max_gradient is None, self.max_norm is None, self.rounds_stochastically)
        facts = rule.name, rule.kernel, *rule.states.values(), len(self.values), len(self.values[0]), flags
        return facts, (self.settings, self.clock, self.seed)


class OutputSlice(NamedTuple):
    """The bags of one feature and one rank, with variable batch sizes (FBGEMM's VBE)."""

    size: int
    width: int
    offset: int  # where they start in the flat output


def first_bags(schema: Schema, batch: Batch) -> list[int]:
    """Where each feature's bags start, and where the last one's end."""
    count = len(schema.features)
    if not batch.sizes:
        size = (batch.offsets.numel() - 1) // count
        return [feature * size for feature in range(count + 1)]
    return list(itertools.accumulate(batch.sizes, initial=0))[:: len(batch.sizes) // count]


def output_slices(schema: Schema, sizes: Sequence[int]) -> list[list[OutputSlice]]:
    """`[feature][rank]`. The output is ordered the other way: by rank, feature, sample."""
    widths, ranks = schema.feature_widths, len(sizes) // len(schema.features)
    found: list[list[OutputSlice]] = [[] for _ in widths]
    offset = 0
    for rank, (feature, width) in itertools.product(range(ranks), enumerate(widths)):
        found[feature].append(OutputSlice(sizes[feature * ranks + rank], width, offset))
        offset += sizes[feature * ranks + rank] * width
    return found


class Assignment(NamedTuple):
    """What `bucketize` gives for each id. An id that is dropped gets the slot after the last."""

    slots: Tensor
    rows: Tensor  # within the shard
    mean_scales: Tensor | None  # 1, or 1 / the bag's length

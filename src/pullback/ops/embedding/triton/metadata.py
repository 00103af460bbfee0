"""Table metadata on the device. Kernels find tables by address, so one launch serves any number of them."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.call import NO_PADDING, Schema
from pullback.ops.embedding.linearised import index_dtype
from pullback.ops.embedding.tables import Memory
from pullback.ops.embedding.triton.heuristics import Kind
from pullback.ops.embedding.triton.slots import SlotMap, redirected, slots_of
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import next_power_of_two
from pullback.runtime.uploads import upload

# A table's fields. The addresses of its optimizer states follow them.
ADDRESS, ROWS, WIDTH, KIND, DTYPE, FIRST_KEY, END_KEY, MISSED_STEPS, PADDING, GROUP, STATES = map(
    tl.constexpr, range(11)
)
# A feature's fields.
TABLE, COLUMN, IS_MEAN = map(tl.constexpr, range(3))

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Traits(NamedTuple):
    """What kernels are compiled for."""

    table_slots: int  # the tables, rounded up to a power of two
    features: int
    alignment: int  # in elements: every row of a table, an output or a gradient starts at a multiple
    is_pooled: bool
    has_means: bool
    has_padding: bool
    reports_bad_ids: bool
    reads_first_row: bool


class Metadata(NamedTuple):
    tables: Tensor  # [field, table]
    features: Tensor  # [field, feature]
    slot_map: SlotMap | None  # if some tables are in host memory


_metadata_of = operator.attrgetter("_metadata")


class TableInfo:
    """The uploaded metadata, with what launchers need to know of it."""

    def __init__(
        self, metadata: Metadata, traits: Traits, kinds: tuple[Kind, ...], dtypes: tuple[tl.dtype, ...], keys: int
    ) -> None:
        self._metadata, self.traits, self.kinds, self.dtypes = metadata, traits, kinds, dtypes
        self.key_dtype = index_dtype(keys)
        self._key = repr((traits, kinds, self.key_dtype, metadata.slot_map is None))

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return self._key, ()

    def metadata(self) -> Metadata:
        """A plan fetches it on each call, which is quicker than having it in its key."""
        metadata: Metadata = opaque(_metadata_of, self)
        return metadata


def kinds_of(schema: Schema, memory: Memory) -> list[Kind]:
    """Of each table."""
    pairs = zip(schema.widths, memory.dtypes, strict=True)
    return [Kind(next_power_of_two(width), DTYPES[dtype]) for width, dtype in pairs]


def table_info(
    schema: Schema,
    memory: Memory,
    states: Sequence[Sequence[Tensor] | None],
    widest_vector: int,
    slot_map: SlotMap | None = None,
    missed_steps: Sequence[int] = (),
    groups: Sequence[int] = (),
) -> TableInfo:
    """A table whose states are None gets no gradient, which a FIRST_KEY of -1 marks."""
    rows, device = [shape[0] for shape in memory.shapes], memory.device
    own_kinds = kinds_of(schema, memory)
    kinds = tuple(sorted(set(own_kinds), key=lambda kind: (kind.columns, kind.dtype.name)))
    table_kinds = [kinds.index(kind) for kind in own_kinds]
    dtypes = tuple(dict.fromkeys(kind.dtype for kind in kinds))
    first_keys = list(itertools.accumulate(rows, initial=0))

    fields = [
        memory.addresses,
        rows,
        list(schema.widths),
        table_kinds,
        [dtypes.index(kind.dtype) for kind in own_kinds],
        [-1 if own is None else key for key, own in zip(first_keys, states, strict=False)],
        first_keys[1:],
        list(missed_steps or [0] * len(rows)),
        list(schema.paddings or [NO_PADDING] * len(rows)),
        list(groups or [0] * len(rows)),
        *map(list, itertools.zip_longest(*(map(Tensor.data_ptr, own or ()) for own in states), fillvalue=0)),
    ]
    slots = next_power_of_two(len(rows))
    padding = [first_keys[-1]] * (slots - len(rows))  # only END_KEY is read there
    features = [
        schema.features,
        list(itertools.accumulate(schema.feature_widths[:-1], initial=0)),
        [schema.poolings[table] == "mean" for table in schema.features],
    ]
    metadata = Metadata(upload([field + padding for field in fields], device), upload(features, device), slot_map)

    starts = (Tensor.data_ptr(state) // state.itemsize for own in states for state in own or ())
    alignment = math.gcd(memory.alignment(widest_vector), *schema.widths, *starts)
    flags = schema.is_pooled, "mean" in schema.poolings, bool(schema.paddings), *schema.bad_ids
    traits = Traits(slots, len(schema.features), alignment, *flags)
    return TableInfo(metadata, traits, kinds, dtypes, first_keys[-1])


@triton.jit
def of_table(metadata: Metadata, FIELD: tl.constexpr, table: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    return tl.load(metadata.tables + FIELD * TRAITS.table_slots + table)


@triton.jit
def of_feature(metadata: Metadata, FIELD: tl.constexpr, feature: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    return tl.load(metadata.features + FIELD * TRAITS.features + feature).to(tl.int32)


@triton.jit
def aligned(count: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Tell the compiler that a count of elements is a multiple of the alignment, so that it loads vectors."""
    ALIGNMENT: tl.constexpr = TRAITS.alignment
    return tl.multiple_of(count & -ALIGNMENT, ALIGNMENT)  # a hint on the argument itself would be lost


@triton.jit
def width_of(metadata: Metadata, table: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    return aligned(of_table(metadata, WIDTH, table, TRAITS).to(tl.int32), TRAITS)


@triton.jit
def row_start(row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Both factors fit in 32 bits, which makes this one instruction."""
    return row.to(tl.uint32).to(tl.int64) * width.to(tl.uint32).to(tl.int64)


@triton.jit
def start_of_weights(
    metadata: Metadata, table: tl.tensor, rows: tl.tensor, wanted: tl.tensor, starts: tl.tensor, TRAITS: tl.constexpr
) -> tl.tensor:
    """`starts`, but for the rows of a host table that are in the cache."""
    if metadata.slot_map is not None:
        slots = slots_of(metadata.slot_map, table, rows, wanted, TRAITS)
        starts = aligned(redirected(metadata.slot_map, table, slots, starts, 0, TRAITS), TRAITS)
    return starts


@triton.jit
def pointer_of(
    metadata: Metadata, FIELD: tl.constexpr, table: tl.tensor, TYPE: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = TRAITS.alignment * TYPE.primitive_bitwidth // 8
    return tl.multiple_of(of_table(metadata, FIELD, table, TRAITS).to(tl.pointer_type(TYPE)), BYTES)


@triton.jit
def key_of_no_row(metadata: Metadata, TRAITS: tl.constexpr) -> tl.tensor:
    return of_table(metadata, END_KEY, TRAITS.table_slots - 1, TRAITS)


@triton.jit
def table_of_key(metadata: Metadata, key: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    SLOTS: tl.constexpr = TRAITS.table_slots
    return tl.sum((of_table(metadata, END_KEY, tl.arange(0, SLOTS), TRAITS) <= key).to(tl.int32))

"""The optimizer's epilogue: load some rows of a table and their states, apply the rule, round, and store them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.random import open_stream, random_words
from pullback.ops.embedding import reference
from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.metadata import Metadata, aligned, of_table, pointer_of, row_start, width_of
from pullback.ops.embedding.triton.rules import norm
from pullback.ops.embedding.triton.slots import redirected, slots_of

STREAMS_PER_STEP = tl.constexpr(reference.STREAMS_PER_STEP)
SMALLEST_NORMAL_HALF = tl.constexpr(reference.SMALLEST_NORMAL_HALF)
MAX_GRADIENT, MAX_NORM, RULE_SETTINGS = map(tl.constexpr, range(3))


class Optimizer(NamedTuple):
    """The tensors of `call.Update`."""

    settings: Tensor
    clock: Tensor
    seed: Tensor


class UpdateTraits(NamedTuple):
    """The part of `call.Update` that kernels are compiled for."""

    settings: int
    states: int
    row_states: int  # bit n is set if state n has one number a row
    has_groups: bool
    clips: bool
    limits_norm: bool
    rounds_stochastically: bool


class Rows(NamedTuple):
    numbers: tl.tensor
    wanted: tl.tensor
    slots: tl.tensor  # in the cache of host tables, or negative


class Table(NamedTuple):
    number: tl.tensor
    first_key: tl.tensor
    width: tl.tensor
    arrays: tl.tuple  # pointers to the weights, and then to each state
    settings: tl.tuple
    max_norm: tl.tensor
    step: tl.tensor
    stream: tl.tuple


@triton.jit
def open_table(
    metadata: Metadata,
    table: tl.tensor,
    optimizer: Optimizer,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    UPDATE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> Table:
    STATES: tl.constexpr = UPDATE.states
    SETTINGS: tl.constexpr = UPDATE.settings
    arrays = (pointer_of(metadata, field.ADDRESS, table, DTYPE, TRAITS),)
    for number in tl.static_range(STATES):
        arrays += (pointer_of(metadata, field.STATES + number, table, tl.float32, TRAITS),)
    group, settings = optimizer.settings, ()
    if UPDATE.has_groups:
        group += of_table(metadata, field.GROUP, table, TRAITS) * (RULE_SETTINGS + SETTINGS)
    for number in tl.static_range(SETTINGS):
        settings += (tl.load(group + RULE_SETTINGS + number),)
    stream = open_stream(optimizer.seed, step * STREAMS_PER_STEP + table)
    first_key, width = of_table(metadata, field.FIRST_KEY, table, TRAITS), width_of(metadata, table, TRAITS)
    own_step = step - of_table(metadata, field.MISSED_STEPS, table, TRAITS)
    return Table(table, first_key, width, arrays, settings, tl.load(optimizer.settings + MAX_NORM), own_step, stream)


@triton.jit
def _elements(
    metadata: Metadata,
    table: Table,
    rows: Rows,
    COLUMNS: tl.constexpr,
    ARRAY: tl.constexpr,
    UPDATE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tl.tuple:
    """Pointers into the weights or a state, and their mask."""
    ONE_A_ROW: tl.constexpr = (UPDATE.row_states << 1 >> ARRAY) & 1
    starts = rows.numbers.to(tl.int64) if ONE_A_ROW else row_start(rows.numbers, table.width)
    if metadata.slot_map is not None:
        starts = redirected(metadata.slot_map, table.number, rows.slots, starts, ARRAY, TRAITS)
        if not ONE_A_ROW:
            starts = aligned(starts, TRAITS)
    if ONE_A_ROW:
        return table.arrays[ARRAY] + starts[:, None], rows.wanted[:, None]
    else:
        columns = tl.arange(0, COLUMNS)[None, :]
        return table.arrays[ARRAY] + (starts[:, None] + columns), rows.wanted[:, None] & (columns < table.width)


@triton.jit
def find_rows(metadata: Metadata, table: Table, numbers: tl.tensor, wanted: tl.tensor, TRAITS: tl.constexpr) -> Rows:
    slots = tl.full(numbers.shape, -1, tl.int32)
    if metadata.slot_map is not None:
        slots = slots_of(metadata.slot_map, table.number, numbers, wanted, TRAITS)
    return Rows(numbers, wanted, slots)


@triton.jit
def load_rows(
    metadata: Metadata, table: Table, rows: Rows, COLUMNS: tl.constexpr, UPDATE: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tuple:
    """The weights, and the states."""
    elements, present = _elements(metadata, table, rows, COLUMNS, 0, UPDATE, TRAITS)
    w = tl.load(elements, present, 0.0).to(tl.float32)
    state = ()
    for array in tl.static_range(1, len(table.arrays)):
        own_elements, own_present = _elements(metadata, table, rows, COLUMNS, array, UPDATE, TRAITS)
        state += (tl.load(own_elements, own_present, 0.0),)
    return w, state


@triton.jit
def _round_stochastically(x: tl.tensor, words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As in `reference.py`."""
    if tl.bfloat16 == DTYPE:
        rounded = ((x.to(tl.uint32, bitcast=True) + (words >> 16)) >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        sign = x.to(tl.uint32, bitcast=True) >> 31 << 31
        lift = tl.where(tl.abs(x) < SMALLEST_NORMAL_HALF, SMALLEST_NORMAL_HALF, 0.0)
        lift = (lift.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
        bits = ((x + lift).to(tl.uint32, bitcast=True) + (words >> 19)) >> 13 << 13
        rounded = bits.to(tl.float32, bitcast=True) - lift
    return tl.where(x == x, rounded, x)


@triton.jit
def update_rows(
    metadata: Metadata,
    table: Table,
    rows: Rows,
    old: tl.tuple,
    g: tl.tensor,
    RULE: tl.constexpr,
    UPDATE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = g.shape[1]
    DTYPE: tl.constexpr = table.arrays[0].dtype.element_ty
    w, state = RULE(old[0], g, old[1], table.settings, table.step.to(tl.float32), table.width)
    if UPDATE.limits_norm:
        size = norm(w, table.width)
        w *= tl.where(size > table.max_norm, table.max_norm / size, 1.0)
    if UPDATE.rounds_stochastically and tl.float32 != DTYPE:
        words = random_words(table.stream, rows.numbers[:, None], tl.arange(0, COLUMNS)[None, :])
        w = _round_stochastically(w, words, DTYPE)

    tl.debug_barrier()  # many threads read a row's state, and one writes it
    elements, present = _elements(metadata, table, rows, COLUMNS, 0, UPDATE, TRAITS)
    tl.store(elements, w, present)
    for array in tl.static_range(1, len(table.arrays)):
        own_elements, own_present = _elements(metadata, table, rows, COLUMNS, array, UPDATE, TRAITS)
        tl.store(own_elements, state[array - 1], own_present)
    if metadata.slot_map is not None:
        tl.store(metadata.slot_map.dirty + rows.slots, 1, rows.slots >= 0)

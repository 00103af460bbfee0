"""The optimizer's epilogue: load some rows of a table and their states, apply the rule, round, and store them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.random import open_stream, random_words
from pullback.ops.embedding import reference
from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.metadata import Metadata, of_table, pointer_of, row_start, width_of
from pullback.ops.embedding.triton.rules import norm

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
    clips: bool
    limits_norm: bool
    rounds_stochastically: bool


class Table(NamedTuple):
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
    settings = ()
    for number in tl.static_range(SETTINGS):
        settings += (tl.load(optimizer.settings + RULE_SETTINGS + number),)
    stream = open_stream(optimizer.seed, step * STREAMS_PER_STEP + table)
    first_key, width = of_table(metadata, field.FIRST_KEY, table, TRAITS), width_of(metadata, table, TRAITS)
    own_step = step - of_table(metadata, field.MISSED_STEPS, table, TRAITS)
    return Table(first_key, width, arrays, settings, tl.load(optimizer.settings + MAX_NORM), own_step, stream)


@triton.jit
def _elements(
    table: Table, rows: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr, ONE_A_ROW: tl.constexpr
) -> tl.tuple:
    if ONE_A_ROW:
        return rows.to(tl.int64)[:, None], wanted[:, None]
    else:
        columns = tl.arange(0, COLUMNS)[None, :]
        return row_start(rows, table.width)[:, None] + columns, wanted[:, None] & (columns < table.width)


@triton.jit
def load_rows(
    table: Table, rows: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr, UPDATE: tl.constexpr
) -> tl.tuple:
    """The weights, and the states."""
    elements, present = _elements(table, rows, wanted, COLUMNS, False)
    w = tl.load(table.arrays[0] + elements, present, 0.0).to(tl.float32)
    state = ()
    for number in tl.static_range(len(table.arrays) - 1):
        own_elements, own_present = _elements(table, rows, wanted, COLUMNS, (UPDATE.row_states >> number) & 1)
        state += (tl.load(table.arrays[1 + number] + own_elements, own_present, 0.0),)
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
    table: Table,
    rows: tl.tensor,
    wanted: tl.tensor,
    old: tl.tuple,
    g: tl.tensor,
    RULE: tl.constexpr,
    UPDATE: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = g.shape[1]
    DTYPE: tl.constexpr = table.arrays[0].dtype.element_ty
    w, state = RULE(old[0], g, old[1], table.settings, table.step.to(tl.float32), table.width)
    if UPDATE.limits_norm:
        size = norm(w, table.width)
        w *= tl.where(size > table.max_norm, table.max_norm / size, 1.0)
    if UPDATE.rounds_stochastically and tl.float32 != DTYPE:
        w = _round_stochastically(w, random_words(table.stream, rows[:, None], tl.arange(0, COLUMNS)[None, :]), DTYPE)

    tl.debug_barrier()  # many threads read a row's state, and one writes it
    elements, present = _elements(table, rows, wanted, COLUMNS, False)
    tl.store(table.arrays[0] + elements, w, present)
    for number in tl.static_range(len(table.arrays) - 1):
        own_elements, own_present = _elements(table, rows, wanted, COLUMNS, (UPDATE.row_states >> number) & 1)
        tl.store(table.arrays[1 + number] + own_elements, state[number], own_present)

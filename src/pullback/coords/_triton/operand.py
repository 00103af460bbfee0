"""A kernel argument that holds a tensor and its compiled index map; and loads and stores of tiles through it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.coords import _program
from pullback.coords._program import IndexProgram
from pullback.runtime._triton_compat import default_coalescing_axis

ADD, MULTIPLY, DIVIDE, CHECK = map(tl.constexpr, (_program.ADD, _program.MULTIPLY, _program.DIVIDE, _program.CHECK))
ARGUMENT_OFFSET = tl.constexpr(2**61)


class Operand(NamedTuple):
    pointer: Any
    numbers: tuple[int, ...]
    code: tl.constexpr
    length: tl.constexpr  # of the code
    is_int64: tl.constexpr
    axis: tl.constexpr  # of a tile, along which accesses should coalesce
    vector: tl.constexpr
    is_transposed: tl.constexpr  # with no vector, only a transposed access coalesces along `axis`


def fastest_axis(program: IndexProgram) -> int:
    """Of the first two upper axes, which are a tile's."""
    return min((1, 0), key=lambda axis: (-program.vectors[axis], program.steps[axis] or float("inf")))


def as_operand(tensor: Tensor, program: IndexProgram, longest_vector: int = 8, axis: int | None = None) -> Operand:
    axis = fastest_axis(program) if axis is None else axis
    vector = min(program.vectors[axis], longest_vector)
    is_transposed = vector == 1 and axis != default_coalescing_axis()
    constants = program.code, len(program.code), program.is_int64, axis, vector, is_transposed
    # Triton specialises on integers that are 1 or a multiple of 16, and on their width. These are all odd int64s.
    numbers = tuple(2 * (number + ARGUMENT_OFFSET.value) + 1 for number in program.numbers)
    return Operand(tensor, numbers, *map(tl.constexpr, constants))


@triton.jit
def locate(operand: Operand, uppers: tl.tuple) -> tl.tuple:
    """Pointers and their mask, transposed if the operand is. `uppers` starts with `[rows, 1]`, `[1, columns]`."""
    CODE: tl.constexpr = operand.code
    SIGNED: tl.constexpr = tl.int64 if operand.is_int64 else tl.int32
    UNSIGNED: tl.constexpr = tl.uint64 if operand.is_int64 else tl.uint32
    values = ()
    for n in tl.static_range(len(uppers)):
        values += (tl.cast(uppers[n], SIGNED),)
    for n in tl.static_range(len(operand.numbers)):
        values += (((operand.numbers[n] >> 1) - ARGUMENT_OFFSET).to(SIGNED),)

    valid = None  # starting from True, the last `and` might be folded away, and the hint below with it
    for at in tl.static_range(0, operand.length, 3):
        a, b = values[CODE[at + 1]], values[CODE[at + 2]]
        if CODE[at] == ADD:
            values += (a + b,)
        elif CODE[at] == MULTIPLY:
            values += (a * b,)
        elif CODE[at] == CHECK:
            passes = a.to(UNSIGNED) < b.to(UNSIGNED)
            valid = passes if valid is None else valid & passes
            values += (a,)
        elif operand.is_int64:
            values += (a // b,)
        else:
            multiplier, shift = values[CODE[at + 2] + 1].to(UNSIGNED), values[CODE[at + 2] + 2].to(UNSIGNED)
            values += ((tl.umulhi((a + a).to(UNSIGNED), multiplier) >> shift).to(SIGNED),)

    offset = values[len(values) - 1]
    if len(offset.shape) == 0:
        offset += tl.zeros([1, 1], SIGNED)
    if valid is None:
        valid = tl.full([1, 1], True, tl.int1)
    elif len(valid.shape) == 0:
        valid &= tl.full([1, 1], True, tl.int1)
    # Triton believes a hint, even of a vector that is longer than the tile.
    VECTOR: tl.constexpr = min(operand.vector, max(offset.shape[operand.axis], valid.shape[operand.axis]))
    if offset.shape[operand.axis] > 1:
        offset = tl.max_contiguous(offset, [VECTOR, 1] if operand.axis == 0 else [1, VECTOR])
        offset = tl.multiple_of(offset, [VECTOR, 1] if operand.axis == 0 else [1, VECTOR])
    if valid.shape[operand.axis] > 1:
        valid = tl.max_constancy(valid, [VECTOR, 1] if operand.axis == 0 else [1, VECTOR])
    return operand.pointer + _transposed(offset, operand.is_transposed), _transposed(valid, operand.is_transposed)


@triton.jit
def _transposed(tile: tl.tensor, IS_TRANSPOSED: tl.constexpr) -> tl.tensor:
    if IS_TRANSPOSED:
        tile = tl.trans(tile)
    return tile


@triton.jit
def load_at(pointers: tl.tensor, valid: tl.tensor, IS_TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Zero where an element is not valid. An axis on which nothing depends has size 1."""
    pointers, valid = tl.broadcast(pointers, valid)
    return _transposed(tl.load(pointers, valid, 0), IS_TRANSPOSED)


@triton.jit
def store_at(
    pointers: tl.tensor,
    valid: tl.tensor,
    tile: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    ACCUMULATES: tl.constexpr = False,
) -> None:
    tile = _transposed(tile, IS_TRANSPOSED)
    pointers += tl.zeros(tile.shape, tl.int32)  # the interpreter cannot write through a mere broadcast
    if ACCUMULATES:
        tl.atomic_add(pointers, tile.to(pointers.dtype.element_ty), valid, sem="relaxed")
    else:
        tl.store(pointers, tile, valid)


@triton.jit
def load(operand: Operand, uppers: tl.tuple) -> tl.tensor:
    pointers, valid = locate(operand, uppers)
    return load_at(pointers, valid, operand.is_transposed)


@triton.jit
def store(operand: Operand, uppers: tl.tuple, tile: tl.tensor, ACCUMULATES: tl.constexpr = False) -> None:
    pointers, valid = locate(operand, uppers)
    store_at(pointers, valid, tile, operand.is_transposed, ACCUMULATES)


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr, IS_INT64: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, tl.int64 if IS_INT64 else tl.int32) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def tile_columns(tile: tl.tensor, COLUMNS: tl.constexpr, IS_INT64: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, tl.int64 if IS_INT64 else tl.int32) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

"""A tensor and the program of an index map, as one argument of a kernel; and that program run on a tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.coords import _program
from pullback.coords._program import Program
from pullback.runtime._triton_compat import default_coalescing_axis

ADD, MULTIPLY, DIVIDE, CHECK = map(tl.constexpr, (_program.ADD, _program.MULTIPLY, _program.DIVIDE, _program.CHECK))
LIFT = tl.constexpr(2**61)


class Operand(NamedTuple):
    pointer: Any
    numbers: tuple[int, ...]
    code: tl.constexpr
    length: tl.constexpr  # of the code
    is_wide: tl.constexpr
    axis: tl.constexpr  # of a tile, along which neighbouring threads should lie
    vector: tl.constexpr
    is_turned: tl.constexpr  # accessed as its transpose: with no vector, only that lays the threads along `axis`


def fastest_axis(program: Program) -> int:
    """Of the first two upper axes, which are a tile's."""
    return min((1, 0), key=lambda axis: (-program.vectors[axis], program.steps[axis] or float("inf")))


def as_operand(tensor: Tensor, program: Program, longest_vector: int = 8, axis: int | None = None) -> Operand:
    axis = fastest_axis(program) if axis is None else axis
    vector = min(program.vectors[axis], longest_vector)
    is_turned = vector == 1 and axis != default_coalescing_axis()
    constants = program.code, len(program.code), program.is_wide, axis, vector, is_turned
    # Triton compiles anew for a number that is 1, a multiple of 16, or of another width. These are all odd and long.
    numbers = tuple(2 * (number + LIFT.value) + 1 for number in program.numbers)
    return Operand(tensor, numbers, *map(tl.constexpr, constants))


@triton.jit
def locate(operand: Operand, uppers: tl.tuple) -> tl.tuple:
    """Pointers and their mask, both turned if the operand is. `uppers` starts with `[rows, 1]` and `[1, columns]`."""
    CODE: tl.constexpr = operand.code
    SIGNED: tl.constexpr = tl.int64 if operand.is_wide else tl.int32
    UNSIGNED: tl.constexpr = tl.uint64 if operand.is_wide else tl.uint32
    values = ()
    for n in tl.static_range(len(uppers)):
        values += (tl.cast(uppers[n], SIGNED),)
    for n in tl.static_range(len(operand.numbers)):
        values += (((operand.numbers[n] >> 1) - LIFT).to(SIGNED),)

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
        elif operand.is_wide:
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
    return operand.pointer + _turned(offset, operand.is_turned), _turned(valid, operand.is_turned)


@triton.jit
def _turned(tile: tl.tensor, IS_TURNED: tl.constexpr) -> tl.tensor:
    if IS_TURNED:
        tile = tl.trans(tile)
    return tile


@triton.jit
def load_at(pointers: tl.tensor, valid: tl.tensor, IS_TURNED: tl.constexpr) -> tl.tensor:
    """Zero where an element is not valid. An axis on which nothing depends has size 1."""
    pointers, valid = tl.broadcast(pointers, valid)
    return _turned(tl.load(pointers, valid, 0), IS_TURNED)


@triton.jit
def store_at(
    pointers: tl.tensor, valid: tl.tensor, tile: tl.tensor, IS_TURNED: tl.constexpr, ADDS: tl.constexpr = False
) -> None:
    tile = _turned(tile, IS_TURNED)
    pointers += tl.zeros(tile.shape, tl.int32)  # the interpreter cannot write through a mere broadcast
    if ADDS:
        tl.atomic_add(pointers, tile.to(pointers.dtype.element_ty), valid, sem="relaxed")
    else:
        tl.store(pointers, tile, valid)


@triton.jit
def load(operand: Operand, uppers: tl.tuple) -> tl.tensor:
    pointers, valid = locate(operand, uppers)
    return load_at(pointers, valid, operand.is_turned)


@triton.jit
def store(operand: Operand, uppers: tl.tuple, tile: tl.tensor, ADDS: tl.constexpr = False) -> None:
    pointers, valid = locate(operand, uppers)
    store_at(pointers, valid, tile, operand.is_turned, ADDS)


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr, IS_WIDE: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, tl.int64 if IS_WIDE else tl.int32) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def tile_columns(tile: tl.tensor, COLUMNS: tl.constexpr, IS_WIDE: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, tl.int64 if IS_WIDE else tl.int32) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

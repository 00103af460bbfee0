"""Rows of q, k, v and their gradients, held as a tuple of one or two tiles side by side.

A tile's width is a power of two. Two tiles hold a head of 48 as 32 + 16, or 144 as 128 + 16, where one would spend
a quarter or more of its registers and MMAs on padding.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import Matrices, dot, tile_pointers
from pullback.device_lib.split_dot import planes_of, split_dot


def tile_widths(size: int) -> tuple[int, ...]:
    """The one or two powers of two, from 16 up, that cover a head with the least padding."""
    whole = 16
    while whole < size:
        whole *= 2
    rest = 16
    while whole // 2 + rest < size:
        rest *= 2
    return (whole // 2, rest) if whole // 2 + rest < whole else (whole,)


_widths = triton.constexpr_function(tile_widths)


@triton.jit
def _part(
    matrices: Matrices, index: tl.tuple, start: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    first: tl.constexpr = PART * _widths(SIZE)[0]
    width: tl.constexpr = _widths(SIZE)[PART]
    inside = present[:, None]
    if first + width > SIZE:
        inside &= (tl.arange(0, width) < SIZE - first)[None, :]
    return tile_pointers(matrices, index, start, first, present.shape[0], width), inside


@triton.jit
def load_rows(
    matrices: Matrices, index: tl.tuple, start: tl.tensor, present: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """The rows from `start` on, or those in it if it is a vector; zero where not `present`."""
    parts = ()
    for part in tl.static_range(len(_widths(SIZE))):
        pointers, inside = _part(matrices, index, start, present, SIZE, part)
        parts += (tl.load(pointers, inside, other=0),)
    return parts


@triton.jit
def store_rows(
    matrices: Matrices, index: tl.tuple, start: tl.tensor, present: tl.tensor, rows: tl.tuple, SIZE: tl.constexpr
) -> None:
    for part in tl.static_range(len(rows)):
        pointers, inside = _part(matrices, index, start, present, SIZE, part)
        tl.store(pointers, rows[part], inside)


@triton.jit
def zero_rows(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    parts = ()
    for part in tl.static_range(len(_widths(SIZE))):
        parts += (tl.full([ROWS, _widths(SIZE)[part]], 0, tl.float32),)
    return parts


@triton.jit
def scale_rows(rows: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [part * factor for part in rows]


@triton.jit
def dot_transposed(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr, BY_KEY: tl.constexpr = False) -> tl.tensor:
    """a @ b.T, where `a` has a row for each query, or under `BY_KEY` for each key. Both round alike."""
    if PRECISION == "bf16x6":
        transposed = [[tl.trans(plane) for plane in planes_of(part)] for part in b]
        return split_dot([planes_of(part) for part in a], transposed, 1 * BY_KEY)
    else:
        total = tl.full([a[0].shape[0], b[0].shape[0]], 0, tl.float32)
        for part in tl.static_range(len(a)):
            total = dot(a[part], tl.trans(b[part]), total, PRECISION == "tf32")
        return total


@triton.jit
def rowwise_dot(out: tl.tuple, dout: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """The diagonal of out @ dout.T. In float32 it is rounded just as v @ dout.T is, so that the two can cancel."""
    if dout[0].dtype == tl.float32:
        rows = tl.arange(0, out[0].shape[0])
        return tl.sum(tl.where(rows[:, None] == rows[None, :], dot_transposed(out, dout, PRECISION, True), 0.0), 1)
    else:
        total = tl.full([out[0].shape[0]], 0, tl.float32)
        for part in tl.static_range(len(out)):
            total += tl.sum(out[part].to(tl.float32) * dout[part].to(tl.float32), 1)
        return total


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, rows: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """total + weights @ rows"""
    weights = weights.to(rows[0].dtype)
    parts = ()
    for part in tl.static_range(len(rows)):
        if weights.dtype == tl.float32 and PRECISION != "tf32":
            # One chain of roundings along a whole mainloop errs more than PyTorch does, so each step is summed apart.
            if PRECISION == "bf16x6":
                step = split_dot((planes_of(weights),), (planes_of(rows[part]),), 0)
            else:
                step = dot(weights, rows[part], tl.zeros_like(total[part]), False)
            parts += (tl.fma(step, 1.0, total[part]),)  # Triton would fold a plain addition back into the dot
        else:
            parts += (dot(weights, rows[part], total[part], PRECISION == "tf32"),)
    return parts

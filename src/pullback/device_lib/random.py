"""The words of `runtime/random.py`, in Triton."""

import triton
import triton.language as tl

from pullback.runtime import random

ROW_STEP = tl.constexpr(random.ROW_STEP)
COLUMN_STEP = tl.constexpr(random.COLUMN_STEP)
FOLD = tl.constexpr(random.FOLD)
SPREAD = tl.constexpr(random.SPREAD)


@triton.jit
def _scramble(word: tl.tensor, key: tl.tensor) -> tl.tensor:
    product = word.to(tl.uint64) * FOLD
    return ((product >> 32).to(tl.uint32) ^ product.to(tl.uint32) ^ key) * SPREAD


@triton.jit
def open_stream(seed: tl.tensor, stream: tl.tensor) -> tl.tuple:
    first = tl.load(seed).to(tl.uint32)
    second = tl.load(seed + 1).to(tl.uint32)
    start = _scramble(_scramble(stream.to(tl.uint32) + first, second), first)
    return start, _scramble(start, second)


@triton.jit
def random_words(stream: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start, key = stream
    return _scramble((start + row.to(tl.uint32) * ROW_STEP) + column.to(tl.uint32) * COLUMN_STEP, key)

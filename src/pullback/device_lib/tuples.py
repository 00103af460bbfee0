"""Tuples of tiles, which is how a kernel keeps an array in registers."""

import triton
import triton.language as tl


@triton.jit
def repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    tiles = ()
    for _ in tl.static_range(COUNT):
        tiles += (tile,)
    return tiles

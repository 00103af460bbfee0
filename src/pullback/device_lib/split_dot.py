"""float32 GEMMs on bfloat16 tensor cores, at float32's accuracy (BF16x6).

    a @ b = sum(a[i] @ b[j] for i + j <= 2)      where x = x[0] + x[1] + x[2], exactly

Each *plane* holds 8 of a number's 24 bits. The three products that are left out come to about one rounding. Triton's
own "bf16x6" would round `a @ b.T` and `b @ a.T` differently, and split an operand again for each use.
"""

import triton
import triton.language as tl

from pullback.runtime.device import interpreting

_PLANE = tl.constexpr(tl.float32 if interpreting() else tl.bfloat16)  # the interpreter's bfloat16 is wrong
# The smallest first, because tensor cores truncate each sum.
_PAIRS = ((1, 1), (0, 2), (2, 0), (0, 1), (1, 0), (0, 0))


@triton.constexpr_function
def _plane_of(product: int, side: int) -> int:
    return _PAIRS[product][side]


@triton.jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    """Rounding to the nearest could overflow."""
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def planes_of(x: tl.tensor) -> tl.tuple:
    high = _leading_bits(x)
    middle = _leading_bits(x - high)
    return high.to(_PLANE), middle.to(_PLANE), (x - high - middle).to(_PLANE)


@triton.jit
def split_dot(a: tl.tuple, b: tl.tuple, SWAPPED: tl.constexpr) -> tl.tensor:
    """The sum of `a[n] @ b[n]`, which are planes. Under `SWAPPED` it rounds as the transposed product does without."""
    total = tl.full([a[0][0].shape[0], b[0][0].shape[1]], 0, tl.float32)
    for product in tl.static_range(6):
        for n in tl.static_range(len(a)):
            total = tl.dot(a[n][_plane_of(product, SWAPPED)], b[n][_plane_of(product, 1 - SWAPPED)], total)
    return total

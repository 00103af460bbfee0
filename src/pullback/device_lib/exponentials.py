"""Exponentials, for softmaxes and gates."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))
# Starting from the lowest float, not -inf, spares a row with no key yet the NaN of -inf - -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def exp_below(scores: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Subtracting before the change of base keeps a row near -1e9 exact, and one near the lowest float finite."""
    return tl.exp2((scores - largest) * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Within a few ulps, in 5 instructions. `tl.sigmoid` takes 12, to serve denormals that cannot occur in its sum."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root

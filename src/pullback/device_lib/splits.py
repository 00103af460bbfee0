"""The last step of a split-K reduction."""

import triton
import triton.language as tl


@triton.jit
def sum_splits(
    firsts: tl.tensor, present: tl.tensor, splits: tl.tensor, stride: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """`firsts` points to some of the first split's fp32 partial sums. The order is fixed, so the bits repeat."""
    totals = tl.zeros([AT_ONCE, firsts.shape[0]], tl.float32)
    for first in range(0, splits, AT_ONCE):
        own = (first + tl.arange(0, AT_ONCE))[:, None]
        totals += tl.load(firsts[None, :] + own.to(tl.int64) * stride, (own < splits) & present[None, :], 0.0)
    return tl.sum(totals, 0)

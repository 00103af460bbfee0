"""Stochastic rounding to 16 bits, in PyTorch. `rows.py` draws the same bits in Triton.

Random bits are added below the last bit that is kept, and then cut off. A value that fits already stays as it is.
"""

import torch
from torch import Tensor

from pullback.runtime.random import random_words

STREAMS_PER_STEP = 65599  # each table has its own stream in each step
SMALLEST_NORMAL_HALF = 2.0**-14


def round_stochastically(x: Tensor, dtype: torch.dtype, seed: Tensor, step: int, table: int, rows: Tensor) -> Tensor:
    """`x` holds the given `rows` of a table in fp32."""
    stream = seed.new_tensor(step * STREAMS_PER_STEP + table)
    words = random_words(seed, stream, rows[:, None], torch.arange(x.shape[1], device=x.device))
    cut = 13 if dtype == torch.float16 else 16
    # Subnormal halves are spaced like the smallest normal ones, so they are rounded up there.
    is_subnormal = (x.abs() < SMALLEST_NORMAL_HALF) & (dtype == torch.float16)
    lift = torch.where(is_subnormal, torch.full_like(x, SMALLEST_NORMAL_HALF).copysign(x), 0)
    bits = ((x + lift).view(torch.int32) + (words >> (32 - cut)).int()) >> cut << cut
    return torch.where(x.isnan(), x, bits.view(torch.float32) - lift).to(dtype)

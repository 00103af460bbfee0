"""Counter-based random words: one 32-bit word for each (seed, stream, row, column), in PyTorch.

`device_lib/random.py` computes the same words in Triton. Each word stands alone, so a kernel may ask for them in any
tile shape or orientation at a few instructions each. Philox yields four at a time, tied to one register layout.
"""

import torch

from pullback.runtime.symbols import calculated

WORD = 0xFFFFFFFF
ROW_STEP = 0x2C1B3C6D
COLUMN_STEP = 0x4F1BBCDD
# Both are below 2**31, so that a product with a word fits in torch's int64.
FOLD = 0x7FEB352D
SPREAD = 0x297A2D39


def draw_seed(device: torch.device) -> torch.Tensor:
    """Two words from torch's generator. They stay on the device, so a replayed CUDA graph draws new ones."""
    return torch.randint(2**31, (2,), dtype=torch.int64, device=device)


def threshold_of(probability: float) -> int:
    """The top 31 bits of a word fall below this with `probability`."""
    # Odd, because Triton would compile anew for a multiple of 16.
    return calculated(int, probability * 2**31) | 1


def _scramble(word: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    product = (word & WORD) * FOLD
    return (((product >> 32) ^ product ^ key) & WORD) * SPREAD & WORD


def random_words(seed: torch.Tensor, stream: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    """The words, as int64, for int64 coordinates that broadcast together."""
    start = _scramble(_scramble(stream + seed[0], seed[1]), seed[0])
    key = _scramble(start, seed[1])
    return _scramble(start + row * ROW_STEP + column * COLUMN_STEP, key)

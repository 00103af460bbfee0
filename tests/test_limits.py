"""Sizes past the limits in docs/limits.md are refused at once. Expanded tensors stand for huge ones."""

import pytest
import torch

import pullback
from pullback import BlockLayout, functional
from pullback.compat.deepspeed import FixedSparsityConfig, SparseSelfAttention
from pullback.nn import EmbeddingTables, Table


def huge(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def look_up(ids):
    return EmbeddingTables({"t": Table(2, 2)})(ids, torch.tensor([0, 1]))


TOO_LARGE = {
    "q's length must be at most": lambda: pullback.attention(huge(1, 2**30 + 1, 8), huge(1, 1, 8), huge(1, 1, 8)),
    "v's head size must be 1 to 512": lambda: pullback.attention(huge(1, 1, 8), huge(1, 1, 8), huge(1, 1, 513)),
    "length and heads must span at most": lambda: BlockLayout.bigbird(2**27, 128),
    "length and heads must give at most": lambda: BlockLayout.fixed(2**20, 16, heads=16),
    "blocks must give at most": lambda: BlockLayout(huge(3, 2**15, 2**15, dtype=torch.bool), 16),
    "blocks must span at most": lambda: BlockLayout(huge(2**23, 2**8, dtype=torch.bfloat16), 16),
    "rows must be 1 to": lambda: Table(2**32 + 1, 8),
    "dim must be 1 to 4096": lambda: Table(8, 4097),
    "ids must have at most": lambda: look_up(huge(2**30 + 1, dtype=torch.int64)),
    "each spatial size of input must be": lambda: functional.conv1d(huge(1, 1, 2**30 + 1), huge(1, 1, 3)),
    "each spatial size of the output": lambda: functional.conv_transpose1d(huge(1, 1, 8), huge(1, 1, 3), stride=2**29),
    "number of windows along an axis of input": lambda: functional.conv1d(huge(1, 1, 8), huge(1, 1, 3), padding=2**30),
    "max_seq_length must give at most": lambda: SparseSelfAttention(FixedSparsityConfig(4), max_seq_length=2**22),
    "stride must be": lambda: functional.unfold(huge(1, 1, 8), (2,), stride=2**30 + 1),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_too_large(message):
    with pytest.raises(ValueError, match=message):
        TOO_LARGE[message]()


def test_more_tiles_than_a_grid_holds(kernel_device):
    dy, w = (torch.ones(1, 2, 1, 1, device=kernel_device).expand(size, -1, -1, -1) for size in (1, 2))
    with pytest.raises(ValueError, match="tiles in one launch"):
        pullback.conv_backward_data(dy, w, (1, 1), stride=2**20)

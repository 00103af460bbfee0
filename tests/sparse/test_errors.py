"""Bad input is named, with what was expected, before any launch."""

import re

import pytest
import torch

from pullback import BlockLayout, attention, sparse_matmul, sparse_softmax

LAYOUT = BlockLayout([[[1, 0, 1], [1, 1, 0]]] * 4, 16)
X, Q, K = torch.zeros(2, 16, 16, 16), torch.zeros(2, 4, 32, 8), torch.zeros(2, 4, 48, 8)

CASES = {
    "block_size must be 16, 32, 64 or 128, but got 8": lambda: BlockLayout([[1]], 8),
    "blocks must hold only 0 and 1, but got 2": lambda: BlockLayout([[1, 2]], 16),
    "blocks must be [H, rows, columns], none of them 0, but got shape [3]": lambda: BlockLayout(torch.ones(3), 16),
    "blocks must be a tensor, array or list": lambda: BlockLayout(None, 16),
    "width must be odd": lambda: BlockLayout.bigbird(64, 16, width=2),
    "each of global_blocks must be -4 to 3": lambda: BlockLayout.sliding_window(64, 16, global_blocks=[4]),
    "at most window, 8, but got 2 * 8": lambda: BlockLayout.fixed(64, 16, num_global=2, num_patterns=8),
    "dense must be [B, 4, 32, 48]": lambda: LAYOUT.compress(Q),
    "fill must fit x's torch.float16": lambda: LAYOUT.to_dense(X.half(), -1e9),
    "bsr must be a torch.sparse_bsr tensor": lambda: BlockLayout.from_bsr(Q),
    "layout must be a pullback.BlockLayout, but got Tensor": lambda: attention(Q, K, K, layout=LAYOUT.blocks),
    "1 head or q's 2, but got the layout of shape [4, 32, 48]": lambda: attention(
        Q[:, :2], K[:, :2], K[:, :2], layout=LAYOUT
    ),
    "[2, 4, 32, 32] with no block to spare, but got the layout of shape [4, 32, 48]": lambda: attention(
        Q, Q, Q, layout=LAYOUT
    ),
    "x must be compressed, [B, 16, 16, 16], to fit the layout of shape [4, 32, 48] ([4, 2, 3] blocks of 16), but got "
    "[2, 4, 32, 8]": lambda: sparse_softmax(Q, LAYOUT),
    "x must be float16": lambda: sparse_softmax(X.int(), LAYOUT),
    "bias[1] must broadcast to [2, 4, 32, 48]": lambda: sparse_softmax(X, LAYOUT, bias=(None, Q)),
    "mask must be a bool tensor": lambda: sparse_softmax(X, LAYOUT, mask=X),
    "mask must be on x's device": lambda: sparse_softmax(X, LAYOUT, mask=X.bool().to("meta")),
    "scale must be finite": lambda: sparse_softmax(X, LAYOUT, scale=float("nan")),
    'mode must be "sdd", "dsd" or "dds"': lambda: sparse_matmul(Q, K, LAYOUT, "ddd"),
    "b must be [B, 4, 8, 48]": lambda: sparse_matmul(Q, K, LAYOUT, "sdd"),
    "a must be [B, 4, 32, K]": lambda: sparse_matmul(Q[:, :2], K[:, :2], LAYOUT, "sdd", trans_b=True),
    "a must be compressed": lambda: sparse_matmul(Q, K, LAYOUT, "dsd"),
    "b must be [B, 4, 32, K]": lambda: sparse_matmul(X, K, LAYOUT, "dsd", trans_a=True),
    "a must be [B, 4, K, 32]": lambda: sparse_matmul(Q, X, LAYOUT, "dds"),
    "b must have a's dtype": lambda: sparse_matmul(X, K.half(), LAYOUT, "dsd"),
    "b must have a's batch size or 1": lambda: sparse_matmul(X, K.repeat(2, 1, 1, 1), LAYOUT, "dsd"),
}


@pytest.mark.parametrize("message", CASES)
def test_error(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        CASES[message]()

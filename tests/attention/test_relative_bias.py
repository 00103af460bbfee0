"""`RelativeBias` and `ALiBi`: biases that are never stored."""

import pytest
import torch
from oracle import check_attention, check_varlen, make_qkv
from tiers import sweep

from pullback import ALiBi, RelativeBias


def relative(device, *shape, dtype=torch.float16):
    return RelativeBias(torch.randn(shape, device=device).to(dtype))


@pytest.mark.parametrize("batch", [(4,), (2, 2), *sweep((), (1,), (2, 1), (2, 4))], ids=str)
def test_table_shapes(device, batch):
    check_attention(*make_qkv(device, (2, 4), 35, 41, kv_heads=2), bias=relative(device, *batch, 75), with_lse=True)


def test_alibi(device):
    check_attention(*make_qkv(device, (2, 4), 35, 41, kv_heads=2), bias=ALiBi(torch.rand(4, device=device)))


@pytest.mark.parametrize("causal", [True, "top-left"])
def test_varlen(device, causal):
    q, k, v = (torch.randn(total, 2, 16, device=device).half() for total in (61, 78, 78))
    check_varlen(q, k, v, [35, 0, 7, 19], [21, 3, 54, 0], bias=relative(device, 1, 2, 88), causal=causal)

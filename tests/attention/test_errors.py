"""Bad arguments get an error that names the argument and what was expected."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_upper_left

import pullback
from pullback import ALiBi, RelativeBias

Q, KV = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 7, 8)

BAD_CALLS = [
    ({"q": [1.0]}, TypeError, "q must be a tensor, but got list"),
    ({"q": Q.to_sparse()}, TypeError, "q must be a dense tensor"),
    ({"q": Q.long()}, TypeError, "q must be float16, bfloat16, float32 or float64, but got torch.int64"),
    ({"q": Q[0, 0]}, ValueError, r"q must be \[..., H, Lq, D\], but got shape \[5, 8\]"),
    ({"k": KV.half()}, TypeError, "k must have q's dtype, torch.float32, but got torch.float16"),
    ({"v": KV.to("meta")}, ValueError, "v must be on q's device, cpu, but is on meta"),
    ({"k": KV[..., :4]}, ValueError, r"k must be \[2, Hkv, Lk, 8\].* but got \[2, 2, 7, 4\]"),
    ({"k": KV[:1]}, ValueError, r"k must be \[2, Hkv, Lk, 8\]"),
    ({"k": KV[0]}, ValueError, r"k must be \[2, Hkv, Lk, 8\]"),
    ({"v": KV[:, :, :6]}, ValueError, r"v must be \[2, 2, 7, Dv\].* but got \[2, 2, 6, 8\]"),
    ({"q": Q[:, :3]}, ValueError, "q has 3 and k has 2"),
    ({"q": Q[:, :0]}, ValueError, "q has 0 and k has 2"),
    ({"k": KV[:, :0], "v": KV[:, :0]}, ValueError, "q has 4 and k has 0"),
    ({"v": torch.zeros(2, 2, 7, 513)}, ValueError, "v's head size must be 1 to 512, but got 513"),
    ({"q": Q[..., :0], "k": KV[..., :0]}, ValueError, "q's head size must be 1 to 512, but got 0"),
    ({"q": Q[:, :, :1].expand(-1, -1, 2**31, -1)}, ValueError, "q's length must be at most"),
    ({"bias": 1.0}, TypeError, "bias must be a tensor, but got float"),
    ({"bias": RelativeBias([1.0])}, TypeError, "bias.table must be a tensor, but got list"),
    ({"bias": RelativeBias(torch.zeros(4, 11).long())}, TypeError, "bias.table must be float16"),
    (
        {"bias": RelativeBias(torch.zeros(4, 11, device="meta"))},
        ValueError,
        "bias.table must be on the queries' device",
    ),
    ({"bias": RelativeBias(torch.zeros(4, 13))}, ValueError, r"Lq \+ Lk - 1 = 11 entries.* but got \[4, 13\]"),
    ({"bias": RelativeBias(torch.zeros(4, 1))}, ValueError, "11 entries"),
    ({"bias": RelativeBias(torch.zeros(()))}, ValueError, "11 entries"),
    (
        {"bias": (None, RelativeBias(torch.zeros(3, 11)))},
        ValueError,
        r"bias\[1\].table .* \[2, 4\] \(or with 2 heads\)",
    ),
    ({"bias": ALiBi(0.5)}, TypeError, "bias.slopes must be a tensor, but got float"),
    ({"bias": ALiBi(torch.zeros(4, 1, 1))}, ValueError, r"bias.slopes must broadcast .* \[2, 4\].* got \[4, 1, 1\]"),
    ({"bias": (ALiBi(torch.zeros(4)),) * 4}, ValueError, "bias takes at most 3"),
    ({"mask": ALiBi(torch.zeros(4))}, TypeError, "mask must be a tensor, but got ALiBi"),
    ({"bias": torch.zeros(5, 7).bool()}, TypeError, "bias must be float16.* as mask"),
    ({"bias": torch.zeros(3, 5, 7)}, ValueError, r"bias must broadcast to .*\[2, 4, 5, 7\] \(or with 2 heads\)"),
    ({"bias": torch.zeros(1, 2, 4, 5, 7)}, ValueError, "bias must broadcast"),
    ({"bias": (torch.zeros(7), torch.zeros(7, 5))}, ValueError, r"bias\[1\] must broadcast.* but got \[7, 5\]"),
    ({"bias": [torch.zeros(7)] * 4}, ValueError, "bias takes at most 3 tensors, but got 4"),
    ({"bias": torch.zeros(7, device="meta")}, ValueError, "bias must be on the queries' device"),
    ({"mask": torch.zeros(5, 7)}, TypeError, "mask must be a bool tensor.* as bias"),
    ({"mask": torch.zeros(2, 7).bool()}, ValueError, "mask must broadcast"),
    ({"causal": "bottom"}, ValueError, 'causal must be False, True or "top-left"'),
    ({"scale": math.nan}, ValueError, "scale must be finite in float32, but got nan"),
    ({"scale": 1e40}, ValueError, "scale must be finite in float32"),
    ({"scale": torch.tensor(1.0, requires_grad=True)}, TypeError, "scale must be a constant number"),
    ({"dropout": None}, TypeError, "dropout must be a constant number"),
    ({"return_lse": "no"}, TypeError, "return_lse must be a bool"),
    ({"bias": causal_upper_left(5, 7)}, TypeError, "bias must hold values"),
    ({"dropout": 1.0}, ValueError, r"dropout must be in \[0, 1\)"),
    ({"dropout": -0.1}, ValueError, "dropout must be"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[call[2] for call in BAD_CALLS])
def test_bad_call(changes, error, message):
    with pytest.raises(error, match=message):
        pullback.attention(**{"q": Q, "k": KV, "v": KV} | changes)

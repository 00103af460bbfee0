import pytest
import torch
import torch.nn.functional as F
from oracle import make_qkv
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from pullback.functional import scaled_dot_product_attention

SAME = [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (SAME, {}),
        (SAME, {"is_causal": True, "scale": 0.5}),
        (SAME, {"dropout_p": 1.0}),
        ([*SAME, (3, 5, 7)], {}),
        ([(5, 8), (7, 8), (7, 4), (5, 7)], {}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7)], {}),
        ([(2, 3, 5, 8), (1, 1, 7, 8), (7, 8)], {}),
        ([(1, 1, 5, 8), (2, 3, 7, 8), (2, 1, 7, 8)], {}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
        ([(1, 6, 5, 8), (1, 2, 7, 8), (1, 3, 7, 8)], {"enable_gqa": True}),
    ],
    ids=str,
)
def test_matches_torch(device, shapes, options):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def run(function):
        out = function(*leaves, **options)
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = run(F.scaled_dot_product_attention)
    torch.testing.assert_close(run(scaled_dot_product_attention), expected)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias(make, diagonal):
    q, k, v = make_qkv("cpu", (2, 2), 3, 5, dtype=torch.float32)
    expected = F.scaled_dot_product_attention(q, k, v, torch.ones(3, 5, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, make(3, 5)), expected)
    with pytest.raises(ValueError, match=r"attn_mask must be for lengths \(3, 5\)"):
        scaled_dot_product_attention(q, k, v, make(3, 6))


def test_bool_mask_with_causal(device):
    q, k, v = make_qkv(device, (2, 2), 5, 7, dtype=torch.float32)
    mask = torch.rand(5, 7, device=device) < 0.7
    mask[:, 0] = True
    expected = F.scaled_dot_product_attention(q, k, v, mask.tril())
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, mask, 0.0, True), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": torch.zeros(2, 2, 7, 8), "value": torch.zeros(2, 2, 7, 8)}, "enable_gqa=True"),
        ({"key": torch.zeros(3, 4, 7, 8)}, "leading axes must broadcast"),
        ({"value": torch.zeros(8)}, r"value must be \[..., L, D\]"),
        ({"attn_mask": torch.zeros(5, 6)}, "attn_mask must broadcast"),
        ({"attn_mask": torch.zeros(5, 7).long()}, "attn_mask must be a bool or float"),
        ({"dropout_p": 2}, "dropout_p must be in"),
    ],
)
def test_errors(changes, message):
    arguments = {"query": torch.zeros(2, 4, 5, 8), "key": torch.zeros(2, 4, 7, 8), "value": torch.zeros(2, 4, 7, 8)}
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(**arguments | changes)

import ast
import importlib.util
import typing
from pathlib import Path

import pytest
import torch
from oracle import assert_accurate, check_attention, make_qkv

from pullback.compat.cuequivariance import triangle_attention


def make_inputs(device, dtype=torch.float32):
    """The mask has holes, and one row with no key."""
    mask = torch.rand(2, 3, 1, 1, 37, device=device) < 0.7
    mask[1, 1] = False
    return *make_qkv(device, (2, 3, 2), 20, 37, dtype=dtype), torch.randn(2, 1, 2, 20, 37, device=device), mask


def plain_formula(q, k, v, bias, mask, scale):
    """In a row with no key, -1e9 rounds the scores away and leaves their gradients. This does that in any dtype."""
    scores = q @ k.mT * scale + bias.to(q.dtype)
    is_empty = ~mask.any(-1, keepdim=True)
    return torch.where(is_empty, scores - scores.detach(), scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v


def results_of(function, inputs, dout, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))


@pytest.fixture(scope="module")
def their_reference():
    """From its source, because importing that package needs a GPU's libraries."""
    if (spec := importlib.util.find_spec("cuequivariance_ops_torch")) is None:
        pytest.skip("needs cuequivariance-ops-torch")
    tree = ast.parse(Path(spec.origin).with_name("triangle_attention.py").read_text(encoding="utf-8"))
    (function,) = (own for own in tree.body if getattr(own, "name", "") == "_triangle_attention_torch")
    exec(ast.unparse(function), names := vars(typing) | {"torch": torch})
    return names[function.name]


def check_against(reference, device, dtype):
    *inputs, mask = make_inputs(device, dtype)
    dout = torch.randn_like(inputs[0])
    ours, theirs, exact = (
        results_of(lambda *own, function=function: function(*own, mask, 0.3), inputs, dout, wide)
        for function, wide in ((triangle_attention, None), (reference, None), (plain_formula, torch.float64))
    )
    for name, *compared in zip(("out", "dq", "dk", "dv", "dbias"), ours, theirs, exact, strict=True):
        assert_accurate(name, *compared)
        assert (compared[0] - compared[1]).norm() < 16 * torch.finfo(dtype).eps * compared[1].norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_matches_the_formula(device, dtype):
    check_against(plain_formula, device, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_matches_their_reference(device, their_reference, dtype):
    check_against(their_reference, device, dtype)


def test_kv_lengths(device):
    lengths = torch.tensor([37, 0, 5, 99, 16, 1], device=device, dtype=torch.int32).view(2, 3, 1, 1, 1)
    *qkv, bias, _ = make_inputs(device)

    def ours(*qkv, bias, **_):
        return triangle_attention(*qkv, *bias, kv_lengths=lengths)

    check_attention(
        *qkv, bias=bias, mask=torch.arange(37, device=device) < lengths, attention=ours, allow_rounded_out=True
    )


@pytest.mark.parametrize("missing", [1, 2])
def test_leading_axes_are_added_and_kept(device, missing):
    whole = [x[(slice(1),) * missing] for x in make_inputs(device)]
    out = triangle_attention(*(x[(0,) * missing] for x in whole))
    assert out.shape == whole[0].shape and torch.equal(out, triangle_attention(*whole))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_mask_is_cast_to_bool_and_kept(device, dtype):
    *inputs, mask = make_inputs(device)
    numbers = 3 * mask.to(dtype)
    assert torch.equal(triangle_attention(*inputs, numbers), triangle_attention(*inputs, mask))
    assert torch.equal(numbers, 3 * mask.to(dtype))


def test_autocast_leaves_the_bias(device):
    q, k, v, bias, mask = make_inputs(device)
    with torch.autocast(device.type, torch.float16):
        out = triangle_attention(q, k, v.half(), bias, mask)
    assert out.dtype == torch.float16 and torch.equal(out, triangle_attention(q.half(), k.half(), v.half(), bias, mask))


@pytest.mark.real_plans
def test_warm_calls_see_new_masks(kernel_device):
    for keys in (9, 9, 10, 11, 12, 13, 14, 15):
        qkv, mask = make_qkv(kernel_device, (1, 2, 1), keys, dtype=torch.float32), torch.rand(1, 2, 1, 1, keys) < 0.5
        inputs = *qkv, torch.randn(1, 1, 1, keys, keys, device=kernel_device), mask.to(kernel_device), 0.3
        torch.testing.assert_close(triangle_attention(*inputs), plain_formula(*inputs))
        lengths = torch.full((1, 2, 1, 1, 1), 4, device=kernel_device)
        prefix = plain_formula(*inputs[:4], torch.arange(keys, device=kernel_device) < lengths, 0.3)
        torch.testing.assert_close(triangle_attention(*inputs[:4], scale=0.3, kv_lengths=lengths), prefix)


def test_compiles_to_one_graph(fresh_compiler):
    inputs = [x[0] for x in make_inputs("cpu")]
    compiled = torch.compile(triangle_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), triangle_attention(*inputs))
    lengths = {"kv_lengths": torch.tensor([37, 0, 5]).view(3, 1, 1, 1)}
    torch.testing.assert_close(compiled(*inputs[:4], **lengths), triangle_attention(*inputs[:4], **lengths))


Q, LENGTHS = torch.ones(2, 2, 4, 5, 8), torch.ones(2, 2, 1, 1, 1, dtype=torch.int32)
ERRORS = {
    "q must have at most 5 axes": {"q": Q[None]},
    r"v must be \[B, N, H, K, D\]": {"v": Q[..., :4]},
    r"bias must be \[B, 1, H, Q, K\], here \[2, 1, 4, 5, 5\]": {"bias": torch.ones(2, 4, 5, 5)},
    "bias must be a tensor": {"bias": None},
    "bias must be float": {"bias": torch.ones(2, 1, 4, 5, 5, dtype=torch.bool)},
    r"mask must be \[B, N, 1, 1, K\]": {"mask": torch.ones(2, 2, 5)},
    "mask must be on q's device": {"mask": torch.ones(2, 2, 1, 1, 5, device="meta")},
    "mask and kv_lengths": {"mask": torch.ones(2, 2, 1, 1, 5), "kv_lengths": LENGTHS},
    "kv_lengths must be int32": {"kv_lengths": LENGTHS.float()},
    "return_aux must be False": {"return_aux": True},
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        triangle_attention(**{"q": Q, "k": Q, "v": Q, "bias": torch.ones(2, 1, 4, 5, 5)} | ERRORS[message])

"""Attention under the rest of PyTorch."""

import numpy as np
import pytest
import torch
from oracle import check_attention, make_qkv, padding_mask
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import pullback
from pullback.ops.attention.call import Call

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_gradcheck(device):
    leaves = make_qkv(device, (2, 2), 3, 4, size=2, kv_heads=1, dtype=torch.float64)
    leaves += [torch.randn(shape, device=device, dtype=torch.float64) for shape in ((2, 3, 4), (2, 1, 1, 4), (3, 1))]
    mask = padding_mask(device, [4, 3], 4)

    def attend(q, k, v, *biases):
        torch.manual_seed(1)
        return pullback.attention(q, k, v, bias=biases, mask=mask, causal=True, dropout=0.3, return_lse=True)

    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in leaves])


@pytest.mark.slow
def test_compiled_with_swapped_axes(device):
    q, k, v = (x.transpose(1, 2) for x in make_qkv(device, (2, 19), 3))
    biases = (torch.randn(3, 19, 19, device=device), torch.randn(2, 1, 1, 19, device=device))
    compiled = torch.compile(pullback.attention, fullgraph=True)
    mask = padding_mask(device, [19, 9], 19)
    check_attention(q, k, v, bias=biases, mask=mask, causal="top-left", with_lse=True, attention=compiled)


def test_compiled_with_one_tensor_in_several_places(device):
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((1, 2, 5, 8), (5, 5)))

    def loss(x, bias):
        return pullback.attention(x, x, x, bias=(bias, bias), scale=1 / np.sqrt(8)).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, bias), (x, bias)) for f in (compiled, loss)))


def test_numpy_and_tensor_scalars():
    q, k, v = make_qkv("cpu", (1, 1), 5)
    expected = pullback.attention(q, k, v, scale=0.5, causal=True)
    for scale in (np.float32(0.5), torch.tensor(0.5)):
        assert torch.equal(pullback.attention(q, k, v, scale=scale, causal=np.True_, dropout=np.int64(0)), expected)


def test_a_layout_seen_before_takes_its_new_tensors(kernel_device):
    """Launches are planned once for each layout. The first call here has q = k = v, and the last is misaligned."""
    q, k, v = make_qkv(kernel_device, (2, 1), 20)
    shifted = torch.randn(q.numel() + 1, device=kernel_device).half()[1:].view_as(q)
    for inputs in ((q, q, q), (q, k, v), (v, shifted, k)):
        check_attention(*inputs, bias=torch.randn(20, 20, device=kernel_device), dropout=0.1)


@pytest.mark.slow
def test_compiled_once_for_all_lengths(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(pullback.attention, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for length in (19, 24, 33):
        bias = torch.randn(length, length, device=device)
        check_attention(*make_qkv(device, (2, 3), length), bias=bias, attention=compiled)
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1] > 0


@pytest.mark.slow
def test_compiled_dropout_is_fresh_and_matches_its_backward(device):
    q, k, _ = make_qkv(device, (1, 1), 16, dtype=torch.float32)
    v = torch.eye(16, device=device)[None, None].requires_grad_()
    compiled = torch.compile(lambda v: pullback.attention(q, k, v, dropout=0.5), fullgraph=True)
    weights = compiled(v)
    weights.backward(v.detach())
    torch.testing.assert_close(v.grad, weights.mT)
    assert not torch.equal(compiled(v) == 0, weights == 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(device, reentrant):
    inputs = [*make_qkv(device, (2, 2), 20), torch.randn(2, 2, 20, 20, device=device)]

    def attend(q, k, v, bias):
        return pullback.attention(q, k, v, bias=bias, dropout=0.1)

    def gradients(function):
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in inputs]
        function(*leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    checkpointed = gradients(lambda *leaves: checkpoint(attend, *leaves, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, gradients(attend), rtol=0, atol=0)


def test_operators_pass_opcheck(device):
    q, k, v = (x.transpose(1, 2) for x in make_qkv(device, (2, 9), 2))
    terms = {"biases": [torch.randn(9, 9, device=device)], "key_masks": [padding_mask(device, [9, 4], 9)]}
    terms["table"] = torch.randn(1, 17, device=device)
    call = tuple(Call(q, k, v, **terms, mask_bits=[], block_masks=[], varlen_shape=[], right=0))
    forward, backward = torch.ops.pullback.attention_forward.default, torch.ops.pullback.attention_backward.default
    out, statistics = forward(*call)
    for operator, arguments in (
        (forward, call),
        (backward, (out, statistics, out.clone(), None, [False, True, True], *call)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_changing_an_input_before_the_backward_raises():
    q, k, v = make_qkv("cpu", (1, 1), 4)
    mask = torch.ones(4, dtype=torch.bool)
    out = pullback.attention(q.requires_grad_(), k, v, mask=mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_inference_mode_and_meta_tensors(device):
    q, k, v = make_qkv(device, (1, 2), 5, v_size=3)
    with torch.inference_mode():
        out = pullback.attention(q, k, v)
    assert torch.equal(out, pullback.attention(q, k, v))
    assert pullback.attention(*(x.to("meta") for x in (q, k, v))).shape == out.shape

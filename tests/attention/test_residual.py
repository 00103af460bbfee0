"""Gradients that nearly cancel keep their accuracy, because delta comes from the output with its residual."""

import pytest
import torch
from oracle import formula, make_qkv
from tiers import sweep

import pullback
from pullback.ops.attention.call import Call, empty_outputs
from pullback.ops.attention.dispatch import DISPATCHER, run_pass


def sharp_inputs(device, dtype, *shape, **sizes):
    q, k, v = make_qkv(device, *shape, dtype=torch.float32, **sizes)
    return [own.to(dtype) for own in (8 * q, 8 * k, 1 + 0.1 * v)]


def errors_of(attention, qkv, dout, **options):
    """Of dq and dk, in norm: that function's, and what rounding the output alone would cause."""
    leaves, exact = ([own.detach().to(dtype).requires_grad_() for own in qkv] for dtype in (dout.dtype, torch.float64))
    out, lse = formula(*exact, **options)
    truths = torch.autograd.grad(out, exact[:2], dout.double(), retain_graph=True)
    rounding = torch.autograd.grad(lse, exact[:2], ((out.to(dout.dtype) - out) * dout).sum(-1))
    found = torch.autograd.grad(attention(*leaves, **options), leaves[:2], dout)
    errors = [own - truth for own, truth in zip(found, truths, strict=True)]
    return [torch.stack([own.norm() for own in pair]) for pair in (errors, rounding)]


def check_halved(qkv, attention=pullback.attention, **options):
    dout = torch.randn(*qkv[0].shape[:-1], qkv[2].shape[-1], device=qkv[0].device).to(qkv[0].dtype)
    ours, rounding = errors_of(attention, qkv, dout, **options)
    assert (ours <= rounding / 2).all(), ours / rounding


@pytest.mark.parametrize("v_size", [48, *sweep(5, 8, 16, 32, 72, 128, 200)])
def test_sharp_rows_err_half_as_much_as_from_a_rounded_output(device, v_size):
    check_halved(sharp_inputs(device, torch.float16, (1, 2), 70, v_size=v_size))


@pytest.mark.parametrize("size", [40, *sweep(8, 32, 72, 128)])
def test_on_sm90(kernel_device, on_sm90, size):
    check_halved(sharp_inputs(kernel_device, torch.float16, (1, 2), 70, size=size))


def test_with_split_keys(device):
    check_halved(sharp_inputs(device, torch.float16, (1, 2), 40, 600, kv_heads=1))


def test_under_a_layout_whose_long_rows_are_split(device):
    blocks = torch.eye(16, dtype=torch.bool)
    blocks[:3] = True
    check_halved(sharp_inputs(device, torch.float16, (1, 1), 256), layout=pullback.BlockLayout(blocks[None], 16))


@pytest.mark.real_plans
def test_under_torch_func(device):
    qkv = sharp_inputs(device, torch.float16, (2, 2), 40)
    gradient = torch.func.grad(lambda *own: torch.func.vmap(pullback.attention)(*own).sum())(*qkv)
    assert torch.equal(
        gradient, torch.autograd.grad(pullback.attention(qkv[0].requires_grad_(), *qkv[1:]).sum(), qkv[0])[0]
    )


def test_a_program_that_was_exported_for_inference(device):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return pullback.attention(q, k, v)

    qkv = sharp_inputs(device, torch.float16, (1, 2), 40)
    check_halved(qkv, torch.export.export(Attend(), tuple(qkv)).module())


def test_all_that_is_saved_is_finite(device):
    saved, leaves = [], [own.requires_grad_() for own in make_qkv(device, (1, 4), 64, size=64)]
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own), lambda _: None):
        pullback.attention(*leaves)
    assert len(saved) > 3 and all(own.isfinite().all() for own in saved)


def test_every_backend_saves_the_same_residual(kernel_device):
    """The mean of four values is exact in float32, and often a tie in float16."""
    q, k, v = make_qkv(kernel_device, (1, 2), 20, 4, v_size=40)
    call, saved = Call(q * 0, k, v, has_backward=True), []
    for backend in ("triton", "pytorch"):
        with DISPATCHER.override(backend):
            run_pass("forward", call, outputs := empty_outputs(call))
        saved.append(outputs.statistics[..., 2:, :].view(torch.int32))
    assert saved[0].any() and torch.equal(*saved)


def test_an_output_that_underflows_has_finite_gradients(device):
    q, k, v = make_qkv(device, (1, 1), 20)
    leaves = [own.requires_grad_() for own in (q, k, v.sign() * 2**-24)]
    out = pullback.attention(*leaves)
    assert (out == 0).any() and all(own.isfinite().all() for own in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 4, 384, 32), (8, 12, 1024, 64), (4, 16, 2048, 128)], ids=str)
def test_bfloat16_errs_half_as_much_as_sdpa(shape):
    qkv = sharp_inputs("cuda", torch.bfloat16, shape[:2], shape[2], size=shape[3])
    dout, sdpa = torch.randn_like(qkv[0]), torch.nn.functional.scaled_dot_product_attention
    ours, theirs = (errors_of(own, qkv, dout)[0] for own in (pullback.attention, sdpa))
    print("of SDPA's errors:", ours / theirs)
    assert (ours <= theirs / 2).all()

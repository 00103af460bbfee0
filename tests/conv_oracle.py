"""Convolutions against torch's own in float64, padded by hand."""

import torch
import torch.nn.functional as F
from oracle import assert_accurate

import pullback


def laid_out(tensor, channels_last):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()


def sides_of(padding, rank):
    """For F.pad."""
    entries = padding if isinstance(padding, (tuple, list)) else [padding] * rank
    return [side for entry in entries[::-1] for side in (entry if isinstance(entry, tuple) else (entry, entry))]


def padded_conv(x, w, bias, stride, padding, dilation, groups):
    rank = w.ndim - 2
    return getattr(F, f"conv{rank}d")(F.pad(x, sides_of(padding, rank)), w, bias, stride, 0, dilation, groups)


def check_function(ours, torchs, tensors, gradient_is_last=False):
    """The result and every gradient. Plain PyTorch's error is taken on the CPU, with fp32 sums."""
    results, gradient, dtype = [], None, tensors[0].dtype
    for function, precision in ((ours, None), (torchs, torch.float32), (torchs, torch.float64)):
        leaves = [(x if precision is None else x.to("cpu", precision)).detach().requires_grad_() for x in tensors]
        out = function(*leaves)
        if gradient is None:
            gradient, first = torch.randn(out.shape).to(out), out
            gradient = laid_out(gradient, gradient_is_last) if out.ndim > 2 else gradient
        results.append([out.detach(), *torch.autograd.grad(out, leaves, gradient.to(out))])
    for place, (own, plain, exact) in enumerate(zip(*results, strict=True)):
        assert_accurate(f"gradient {place}" if place else "result", own.cpu(), plain.to(dtype), exact)
    return first


def check_convolution(
    device,
    shape,
    filters,
    kernel_size,
    stride=1,
    padding=0,
    dilation=1,
    groups=1,
    last=(False,) * 3,
    dtype=torch.float32,
):
    """`last` says which of the input, the weight and the output's gradient are channels-last."""
    shapes = shape, (filters, shape[1] // groups, *kernel_size)
    tensors = [
        laid_out(torch.randn(own, device=device, dtype=dtype), flag) for own, flag in zip(shapes, last, strict=False)
    ]
    ours, settings = getattr(pullback.functional, f"conv{len(kernel_size)}d"), (stride, padding, dilation, groups)
    tensors.append(torch.randn(filters, device=device, dtype=dtype))
    check_function(lambda *x: ours(*x, *settings), lambda *x: padded_conv(*x, *settings), tensors, last[2])


def check_dgrad(
    device, shape, filters, kernel_size, stride=1, padding=0, dilation=1, groups=1, last=False, dtype=torch.float32
):
    settings, x = (stride, padding, dilation, groups), torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    w = laid_out(torch.randn(filters, shape[1] // groups, *kernel_size, dtype=dtype), last)
    y = padded_conv(x, w.double(), None, *settings)
    dy = laid_out(torch.randn(y.shape, dtype=dtype), last)
    (exact,) = torch.autograd.grad(y, x, dy.double())
    (plain,) = torch.autograd.grad(padded_conv(x.float(), w.float(), None, *settings), x, dy.float())
    ours = pullback.conv_backward_data(dy.to(device), w.to(device), shape, *settings)
    assert_accurate("the input's gradient", ours.cpu(), plain.to(dtype), exact)
    return ours

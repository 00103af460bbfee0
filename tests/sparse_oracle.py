"""Block-sparse softmax and matmul through dense tensors."""

import math

import torch
from oracle import as_tuple, assert_accurate, mask_of

import pullback


def blocks_of(dense, layout):
    size = layout.block_size
    tiled = dense.unflatten(3, (-1, size)).unflatten(2, (-1, size)).transpose(3, 4)
    return tiled[:, layout.blocks.to(dense.device)]


def dense_of(x, layout):
    blocks, size = layout.blocks.to(x.device), layout.block_size
    tiled = x.new_zeros(len(x), *blocks.shape, size, size)
    tiled[:, blocks] = x
    return tiled.transpose(3, 4).reshape(len(x), *layout.shape)


def compressed(layout, device, batch=2, dtype=torch.float16):
    return torch.randn(batch, layout.count, layout.block_size, layout.block_size, device=device).to(dtype)


def compare(names, ours, plain, inputs):
    """Hold a function and all its gradients to float64."""
    cotangent = None

    def run(function, dtype=None):
        nonlocal cotangent
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        cotangent = torch.randn(result.shape, device=result.device).to(result) if cotangent is None else cotangent
        return result.detach(), *torch.autograd.grad(result, leaves, cotangent.to(result))

    for compared in zip(names, run(ours), run(plain), run(plain, torch.float64), strict=True):
        assert_accurate(*compared)


def check_softmax(x, layout, bias=None, mask=None, scale=1.0, causal=False):
    def plain(x, *biases):
        scores, kept = dense_of(x, layout) * scale, mask_of(layout, x.device)
        for own in biases:
            is_compressed = own.shape[-3:] == x.shape[1:]
            scores = scores + (dense_of(own.reshape(-1, *x.shape[1:]), layout) if is_compressed else own).to(x.dtype)
        for own in (*as_tuple(mask), scores != -math.inf):
            kept = kept & own
        kept = kept.tril(layout.shape[2] - layout.shape[1]) if causal else kept
        empty = ~kept.any(-1, keepdim=True)
        return blocks_of(scores.masked_fill(~kept, -math.inf).masked_fill(empty, 0).softmax(-1) * ~empty, layout)

    def ours(x, *biases):
        return pullback.sparse_softmax(x, layout, scale=scale, bias=biases, mask=mask, causal=causal)

    compare(["y", "dx", *["dbias"] * len(as_tuple(bias))], ours, plain, (x, *as_tuple(bias)))


def operands(layout, mode, trans_a, trans_b, width, device, batch=2, dtype=torch.float16):
    heads, rows, columns = layout.shape

    def dense(height, length, transposed):
        return torch.randn(batch, heads, *((length, height) if transposed else (height, length)), device=device).to(
            dtype
        )

    if mode == "sdd":
        return dense(rows, width, trans_a), dense(width, columns, trans_b)
    if mode == "dsd":
        return compressed(layout, device, batch, dtype), dense(rows if trans_a else columns, width, trans_b)
    return dense(width, columns if trans_b else rows, trans_a), compressed(layout, device, batch, dtype)


def check_matmul(a, b, layout, mode, trans_a=False, trans_b=False):
    def plain(a, b):
        a, b = (dense_of(x, layout) if kind == "s" else x for x, kind in zip((a, b), mode[1:], strict=True))
        product = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        return blocks_of(product, layout) if mode == "sdd" else product

    def ours(a, b):
        return pullback.sparse_matmul(a, b, layout, mode, trans_a=trans_a, trans_b=trans_b)

    compare(["result", "da", "db"], ours, plain, (a, b))

"""Launches on meta tensors, for `compile_only.compile_for`."""

import functools
from unittest import mock

import torch

import pullback
from pullback.compat.fbgemm._module import _Tables as FbgemmsTables
from pullback.nn import EmbeddingTables, Table
from pullback.ops.attention.arguments import Options, checked_qkv, checked_sequences, with_options
from pullback.ops.attention.call import Cotangents, empty_gradients, empty_outputs
from pullback.ops.conv.arguments import checked_windows
from pullback.ops.conv.call import Convolution
from pullback.ops.conv.geometry import as_axes
from pullback.ops.conv.layout import empty_image
from pullback.ops.embedding.api import output_shape
from pullback.ops.embedding.call import Batch, Pullback
from pullback.ops.sparse.call import Product, Softmax
from pullback.ops.sparse.structure import structure_of


@functools.cache
def _layout(length, block):
    return pullback.BlockLayout.bigbird(length, block, num_global=1, num_random=1, heads=4)


def attention_call(
    size,
    length=512,
    queries=None,
    dtype=torch.bfloat16,
    biases=(),
    bias_dtype=None,
    masks=(),
    kv_heads=4,
    packed=False,
    per_head=(),
    block=None,
    **options,
):
    """`biases` and `masks` name shapes, and `per_head` may name sinks and slopes."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    queries = queries or length
    shapes = {"shared": (1, 4, queries, length), "own": (8, 4, queries, length), "key": (8, 1, 1, length)}
    shapes["row"] = (8, 1, queries, 1)
    qkv = empty(8, 4, queries, size), empty(8, kv_heads, length, size), empty(8, kv_heads, length, size)
    if packed:
        bounds = empty(9, dtype=torch.int32)
        call = checked_sequences(*(x.transpose(1, 2).flatten(0, 1) for x in qkv), bounds, bounds, queries, length)
    else:
        call = checked_qkv(*qkv)
    options["bias"] = [empty(*shapes[name], dtype=bias_dtype or dtype) for name in biases]
    options["mask"] = [empty(*shapes[name], dtype=torch.bool) for name in masks]
    options |= {name: empty(4) if name == "sinks" else empty(4, 1, 1) for name in per_head}
    return with_options(call, Options(**options, layout=block and _layout(length, block)))


def attention(hopper=None, **arguments):
    """`hopper` is a choice of the Hopper kernel's tiles, or None for the portable ones."""
    from pullback.ops.attention import kernels
    from pullback.ops.attention.hopper import tiles

    call = attention_call(**arguments)
    for bits, cells in zip(call.bits, call.cells, strict=True):
        kernels.pack_mask(bits.new_empty((*bits.shape[:-2], *call.shape[-2:]), dtype=torch.bool), bits, cells)
    outputs, gradients = empty_outputs(call), empty_gradients(call, [True] * (1 + len(call.biases)))
    with mock.patch.object(tiles, "pays", return_value=False) if hopper is None else tiles.forcing(hopper):
        kernels.forward(call, outputs)
        kernels.backward(call, outputs, Cotangents(outputs.out, None), gradients)


def sparse(block, width=64, length=8192, dtype=torch.bfloat16, with_terms=False):
    """Softmax and its backward, and the three products."""
    from pullback.ops.sparse import kernels

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    layout = _layout(length, block)
    x, dense, held = empty(2, layout.count, block, block), empty(2, 4, length, width), structure_of(layout._handle)
    terms = [empty(1, 4, length, length)], [x], [empty(2, 1, 1, length, dtype=torch.bool)]
    kernels.softmax(Softmax(x, *(terms if with_terms else [()] * 3), 1.0, with_terms), x, held)
    kernels.softmax_backward(x, x, x, 1.0, with_terms, held)
    for made in range(3):
        kernels.multiply(Product(x, dense, dense.mT.contiguous().mT if with_terms else dense, made), held)


def embedding(
    widths,
    dtypes=(torch.float32,),
    optimizer="RowWiseAdagrad",
    pooling="sum",
    weighted=False,
    weights_gradient=False,
    uneven=False,
    rows=1000,
    ids_dtype=torch.int64,
    bad_ids="error",
    clips=False,
    **options,
):
    from pullback.ops.embedding import kernels

    specs = {f"t{n}": Table(rows, width, pooling, dtype=dtypes[n % len(dtypes)]) for n, width in enumerate(widths)}
    module = FbgemmsTables if bad_ids in FbgemmsTables._BAD_IDS else EmbeddingTables
    tables = module(specs, bad_ids=bad_ids, output_dtype=torch.float32, device="cpu")
    updater = getattr(pullback.optim, optimizer)(tables, in_backward=False, **options)._updater
    bank, weights = tables._bank, tables.to("meta")._bank.tables()
    ids, offsets = (torch.empty(size, dtype=ids_dtype, device="meta") for size in (5000, 100 * len(widths) + 1))
    batch = Batch(ids, offsets, torch.empty(5000, device="meta") if weighted else None, [100] * len(widths) * uneven)
    out = torch.empty(output_shape(bank.schema, batch), device="meta")
    with mock.patch("pullback.runtime.paths.runs_kernels", return_value=True):
        snapshot = bank.checked(weights)
        kernels.forward(snapshot, weights, batch, out)
        if weights_gradient:
            kernels.weights_gradient(snapshot, weights, Pullback(batch, out), batch.weights)
        updater.receive(snapshot, weights, Pullback(batch, out), is_borrowed=False)
        if clips:
            updater.kept().squared_norms()
        updater.apply_kept(None, None)


def convolution(
    shape, weight, stride=1, padding=0, dilation=1, groups=1, channels_last=True, dtype=torch.bfloat16, bias=False
):
    """Backward-data; and for a depthwise layer, the other two passes."""
    from pullback.ops.conv import kernels

    like, windows = torch.empty(0, dtype=dtype, device="meta"), checked_windows(weight[2:], stride, padding, dilation)
    positions = windows.positions("input", shape[2:])
    tensors = [empty_image(like, own, channels_last) for own in (shape, weight, (shape[0], weight[0], *positions))]
    axes = as_axes(shape[2:], positions, windows.taps, windows.stride, windows.dilation, windows.left)
    call = Convolution(*tensors, like.new_empty(shape[1]) if bias else None, axes, groups)
    kernels.backward_data(call)
    if call.is_depthwise:
        kernels.forward(call), kernels.backward_weight(call)


def columns(shape, taps, stride=1, padding=0, dilation=1, dtype=torch.bfloat16):
    from pullback.coords import _move
    from pullback.ops.conv.columns import fold, unfold

    image, windows = torch.empty(shape, dtype=dtype, device="meta"), checked_windows(taps, stride, padding, dilation)
    axes = as_axes(
        shape[2:], windows.positions("input", shape[2:]), taps, windows.stride, windows.dilation, windows.left
    )
    with mock.patch.object(_move, "runs_kernels", return_value=True):
        fold(unfold(image, axes), image, axes)

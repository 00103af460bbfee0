"""`pullback.sparse_softmax` and `sparse_matmul`."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from pullback.ops.block_layout.checks import check_compressed
from pullback.ops.block_layout.layout import BlockLayout, check_layout
from pullback.ops.sparse import onnx, ops
from pullback.ops.sparse.call import LEFT, RIGHT, SPARSE, Softmax
from pullback.ops.sparse.checks import broadcasts, dense_operand, dense_term, with_four_axes
from pullback.runtime._torch_compat import is_exporting_onnx
from pullback.runtime.checks import as_flag, check_device, check_float_dtype, checked_alike, surely
from pullback.runtime.ops import narrowed, widened
from pullback.runtime.plan import planned
from pullback.runtime.softmax_checks import check_bias, check_bool, checked_scale, named_terms

Terms = Tensor | Sequence[Tensor | None] | None


@planned
def sparse_softmax(
    x: Tensor,
    layout: BlockLayout,
    *,
    scale: float = 1.0,
    bias: Terms = None,
    mask: Terms = None,
    causal: bool = False,
) -> Tensor:
    """The softmax of `scale * x + bias` over the stored entries of each row that are kept, computed in fp32.

    Args:
        x: Compressed, `[B, layout.count, block, block]`.
        layout: Of shape `[H, M, N]`.
        bias: A float tensor, or up to three that are added. Each broadcasts to `[B, H, M, N]`, or is compressed like
            `x`, with a batch of B or 1. Each gets its gradient in its own shape and dtype.
        mask: A bool tensor, or up to three, that broadcasts to `[B, H, M, N]`. An entry is kept where all are True.
        causal: Hide what lies after the diagonal, which joins the last row to the last column. A causal
            layout implies it.

    Returns:
        A compressed tensor like `x`. A row with nothing left gives zeros.
    """
    check_layout(layout)
    check_compressed("x", x, layout)
    check_float_dtype("x", x.dtype)
    biases, compressed_biases, masks = [], [], []
    for name, term in named_terms("bias", bias):
        check_bias(name, term)
        check_device(name, term.device, "x's", x.device)
        if term.ndim in (3, 4) and term.shape[-3:] == x.shape[1:] and broadcasts(term, x.shape):
            compressed_biases.append(with_four_axes(term))
        else:
            biases.append(dense_term(name, term, x, layout, f", or be compressed like x, {list(x.shape)}"))
    for name, term in named_terms("mask", mask):
        check_bool(name, term)
        check_device(name, term.device, "x's", x.device)
        masks.append(dense_term(name, term, x, layout))
    causal = as_flag("causal", causal) or layout.causal
    call = Softmax(x, biases, compressed_biases, masks, checked_scale(scale), causal)
    return onnx.softmax(call, layout) if is_exporting_onnx() else ops.softmax(call, layout._handle)


@planned
def sparse_matmul(
    a: Tensor,
    b: Tensor,
    layout: BlockLayout,
    mode: Literal["sdd", "dsd", "dds"],
    *,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """`a @ b`, where one of the three is block-sparse.

    Args:
        a: Dense, `[B, H, rows, columns]` with any strides; or compressed. A batch of 1 serves every sample.
        b: The same.
        layout: Of the sparse tensor as it is stored, before any transposition.
        mode: Its letters say whether the result, `a` and `b` are sparse or dense.
        trans_a: Multiply by the transpose of `a`.
        trans_b: The same for `b`.
    """
    check_layout(layout)
    if not isinstance(mode, str) or mode not in ("sdd", "dsd", "dds"):
        raise ValueError(f'mode must be "sdd", "dsd" or "dds", but got {mode!r}')
    trans_a, trans_b = as_flag("trans_a", trans_a), as_flag("trans_b", trans_b)
    a, b = checked_alike("ab", a, b)

    heads, rows, columns = layout.shape
    if mode == "sdd":
        first = dense_operand("a", a, layout, rows, "K", trans_a, mode)
        second = dense_operand(
            "b", b, layout, columns, first.shape[-1], not trans_b, f"{mode} and a of {list(a.shape)}"
        )
        result_index, shape = SPARSE, [layout.count, layout.block_size, layout.block_size]
    else:
        # dds is dsd with everything transposed.
        first, result_index = (a, RIGHT if trans_a else LEFT) if mode == "dsd" else (b, LEFT if trans_b else RIGHT)
        check_compressed("a" if mode == "dsd" else "b", first, layout)
        kept, summed = (rows, columns) if result_index == LEFT else (columns, rows)
        name, dense, transposed = ("b", b, trans_b) if mode == "dsd" else ("a", a, not trans_a)
        second, shape = dense_operand(name, dense, layout, summed, "K", transposed, mode), [heads, kept]
    if not surely(a.shape[0] == b.shape[0]):
        batch = b.shape[0] if surely(a.shape[0] == 1) else a.shape[0]
        if not surely(b.shape[0] == 1) and b.shape[0] != batch:
            raise ValueError(f"b must have a's batch size or 1, but a is {list(a.shape)} and b is {list(b.shape)}")
        first, second = first.expand(batch, -1, -1, -1), second.expand(batch, -1, -1, -1)
    if is_exporting_onnx():
        result = onnx.matmul(first, second, layout, result_index)
        return result.transpose(2, 3) if mode == "dds" else result
    result = ops.matmul(widened(first), widened(second), layout._handle, result_index, shape, mode == "dds")
    result = narrowed(result, a.dtype)
    return result.mT if mode == "dds" else result

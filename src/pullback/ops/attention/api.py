"""`pullback.attention`, `attention_varlen` and `prepare_mask`."""

import contextlib
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from pullback.ops.attention import tools  # noqa: F401 (it registers the operators with them)
from pullback.ops.attention.autograd import attend
from pullback.ops.attention.bitmask import PreparedMask, unexpanded
from pullback.ops.attention.call import Call, varies
from pullback.ops.attention.checks import (
    Biases,
    Causal,
    Layout,
    Masks,
    Options,
    Window,
    checked_qkv,
    checked_varlen,
    with_options,
)
from pullback.ops.attention.dtensor import attend_in_parts, has_dtensor
from pullback.ops.attention.onnx import attend_for_onnx
from pullback.ops.attention.ops import pack
from pullback.runtime._torch_compat import is_exporting_onnx
from pullback.runtime.checks import as_flag
from pullback.runtime.onnx import without_tracer_warnings
from pullback.runtime.plan import planned
from pullback.runtime.softmax_checks import check_bool


class _Keywords(TypedDict, total=False):
    bias: Biases
    mask: Masks
    causal: Causal
    window: Window
    layout: Layout
    scale: float | None
    softcap: float | None
    dropout: float
    sinks: Tensor | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Keywords]
) -> Tensor: ...


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...


@planned
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Biases = None,
    mask: Masks = None,
    causal: Causal = False,
    window: Window = None,
    layout: Layout = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`dropout(softmax(cap(scale * q @ k.mT) + bias, over the keys that are kept)) @ v`, without storing the scores.

    Args:
        q: `[..., H, Lq, D]`, with any leading axes and any strides. D is 1 to 512.
        k: `[..., Hkv, Lk, D]`. H is a multiple of Hkv, and neighbouring query heads share a key head.
        v: `[..., Hkv, Lk, Dv]`. Dv is 1 to 512.
        bias: A float tensor, or up to three that are added. Each broadcasts to `[..., H, Lq, Lk]`, and its head axis
            may also be Hkv. Each gets its gradient in its own shape and dtype. A `RelativeBias` or an `ALiBi` may
            stand for any of them.
        mask: A bool tensor or what `prepare_mask` returns, or up to three, shaped like a bias. A key is kept where all
            are True.
        causal: `True` aligns the last query with the last key; `"top-left"` the first with the first, as torch does.
        window: `(left, right)`: keep that many keys on each side of the one that a query is aligned with. `None` is no
            bound.
        layout: Only its blocks are attended. It has H heads or 1, and its last blocks may reach past Lq and Lk.
            A causal one implies `causal`. It may also come from `BlockLayout.from_indices` or `select_blocks`.
        scale: By default `1 / sqrt(D)`.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`, before the bias.
        dropout: The chance of dropping each weight, in [0, 1). It is seeded from torch's generator.
        sinks: `[H]` logits that join each row's softmax and carry no value. They get a gradient.
        return_lse: Also return each row's log-sum-exp, `[..., H, Lq]` in fp32. It is differentiable.

    Returns:
        `[..., H, Lq, Dv]`, or that and the log-sum-exp. A row with no key gives zeros.
    """
    options = Options(bias, mask, causal, window, layout, scale, softcap, dropout, sinks)
    out, lse = run(checked_qkv(q, k, v), options, return_lse)
    return out if lse is None else (out, lse)


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...


@planned
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    bias: Biases = None,
    mask: Masks = None,
    causal: Causal = False,
    window: Window = None,
    layout: Layout = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of B sequences, which lie end to end. The keywords mean the same.

    Args:
        q: `[total queries, H, D]`
        k: `[total keys, Hkv, D]`
        v: `[total keys, Hkv, Dv]`
        cu_seqlens_q: `[B + 1]` ints, where each sequence's queries start and the last one's end. Malformed ones raise:
            on the CPU at once, and on a GPU in a later call, so that the host need not wait. This one then gives NaN.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: At least the most queries in a sequence.
        max_seqlen_k: The same for the keys.
        bias: As `mask`, it broadcasts to `[B, H, max_seqlen_q, max_seqlen_k]`, by position within a sequence. A
            `RelativeBias` has `max_seqlen_q + max_seqlen_k - 1` entries.

    Returns:
        `[total queries, H, Dv]`, or that and the log-sum-exp, `[total queries, H]`. Tokens past the last sequence give
        zeros, and get zero gradients.
    """
    call = checked_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = run(call, Options(bias, mask, causal, window, layout, scale, softcap, dropout, sinks), return_lse)
    return out.transpose(0, 1) if lse is None else (out.transpose(0, 1), lse.T)


def prepare_mask(mask: Tensor) -> PreparedMask:
    """Do once what `attention` would do with a bool `mask` in every call: pack it into bits, and map its tiles.

    The result serves as `mask` for any heads and head size that the tensor would. It is a copy, an eighth of the size.
    """
    if isinstance(mask, PreparedMask):
        return mask
    check_bool("mask", mask)
    # A mask that was first needed in validation must serve training too.
    with (
        without_tracer_warnings(),
        contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False),
    ):
        tensors = pack(mask) if varies(mask, -2) and not is_exporting_onnx() else (unexpanded(mask).clone(),)
    return PreparedMask(tuple(mask.shape), tensors)


def run(call: Call, options: Options, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """`call` has only its checked q, k, v and sequences so far."""
    return_lse = as_flag("return_lse", return_lse)
    if is_exporting_onnx():
        return attend_for_onnx(call, options, return_lse)
    if has_dtensor(call, options):
        return attend_in_parts(call, options, return_lse)
    return attend(with_options(call, options), return_lse)

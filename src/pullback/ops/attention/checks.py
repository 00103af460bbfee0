"""Checks of attention's arguments, which turn them into a `Call`."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.ops.attention.bitmask import PreparedMask, unexpanded
from pullback.ops.attention.call import MAX_LENGTH, Call, split_heads, varies
from pullback.ops.attention.ops import pack
from pullback.ops.attention.terms import ALiBi, RelativeBias
from pullback.ops.block_layout.checks import describe
from pullback.ops.block_layout.layout import BlockLayout, check_layout
from pullback.ops.block_layout.selection import BlockSelection, as_lists, checked_selection
from pullback.runtime._torch_compat import has_derivative_transform, is_exporting
from pullback.runtime.checks import (
    as_integer,
    as_number,
    check_device,
    check_float_dtype,
    check_tensor,
    checked_alike,
    surely,
)
from pullback.runtime.ops import needs_gradient
from pullback.runtime.plan import fixed, opaque
from pullback.runtime.random import draw_seed
from pullback.runtime.sizes import ceil_div, round_up
from pullback.runtime.softmax_checks import (
    MAX_SCALE,
    check_bias,
    check_bool,
    check_cu_seqlens,
    checked_scale,
    named_terms,
)

MAX_HEAD_SIZE = 512

Bias = Tensor | RelativeBias | ALiBi
Biases = Bias | Sequence[Bias | None] | None
Masks = Tensor | PreparedMask | Sequence[Tensor | PreparedMask | None] | None
Causal = bool | Literal["top-left"]
Window = Sequence[int | None] | None
Layout = BlockLayout | BlockSelection | None


class Options(NamedTuple):
    """The keyword arguments of `attention` in their order, unchecked; and one that only the drop-ins pass."""

    bias: Biases = None
    mask: Masks = None
    causal: Causal = False
    window: Window = None
    layout: Layout = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    deterministic: bool = False


def checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> Call:
    q, k, v = checked_alike("qkv", q, k, v)
    if q.ndim < 3:
        raise ValueError(f"q must be [..., H, Lq, D], but got shape {list(q.shape)}")
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        expected = _spell(*q.shape[:-3], "Hkv", "Lk", q.shape[-1])
        raise ValueError(f"k must be {expected} to fit q of shape {list(q.shape)}, but got {list(k.shape)}")
    _check_values(k, v)
    _check_sizes(q, k, v, "[..., H, L, D]")
    return Call(q, k, v)


def checked_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int
) -> Call:
    """The values of `cu_seqlens` are left to the operator, which a compiler does not trace."""
    q, k, v = checked_alike("qkv", q, k, v)
    if q.ndim != 3:
        raise ValueError(f"q must be [total, H, D], but got shape {list(q.shape)}")
    if k.ndim != 3 or k.shape[-1] != q.shape[-1]:
        expected = _spell("total", "Hkv", q.shape[-1])
        raise ValueError(f"k must be {expected} to fit q of shape {list(q.shape)}, but got {list(k.shape)}")
    _check_values(k, v)
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    _check_sizes(q, k, v, "[total, H, D]")
    check_cu_seqlens(cu_seqlens_q, cu_seqlens_k, q.device)
    longest = [_length("max_seqlen_q", max_seqlen_q), _length("max_seqlen_k", max_seqlen_k)]
    shape = [cu_seqlens_q.shape[0] - 1, q.shape[0], *longest]
    if cu_seqlens_q.is_cpu:  # the backward must not see what a loader writes there next
        cu_seqlens_q, cu_seqlens_k = cu_seqlens_q.clone(), cu_seqlens_k.clone()
    return Call(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, varlen_shape=shape)


def with_options(call: Call, options: Options) -> Call:
    call = call._replace(top_left=isinstance(options.causal, str), biases=[])
    for name, bias in named_terms("bias", options.bias):
        call = _with_bias(call, name, bias)
    given_masks = [_checked_mask(name, mask, call) for name, mask in named_terms("mask", options.mask)]
    scale = 1 / math.sqrt(call.q.shape[-1]) if options.scale is None else checked_scale(options.scale)
    softcap = None if options.softcap is None else as_number("softcap", options.softcap)
    if softcap is not None and not 1 / MAX_SCALE < softcap < MAX_SCALE:
        raise ValueError(f"softcap must be positive and finite in float32, or None, but got {softcap}")
    dropout = checked_rate("dropout", options.dropout)
    left, right = _window(options.causal, options.window)
    if isinstance(options.layout, BlockSelection):
        call = _with_selection(call, checked_selection(options.layout))
    elif options.layout is not None:
        call = call._replace(layout=checked_layout(options.layout, call))
    if options.layout is not None and options.layout.causal:
        right = 0
    sinks = None if options.sinks is None else checked_sinks(options.sinks, call.q)

    key_masks, packed, unpacked = [], [], []
    for tensors in given_masks:
        if len(tensors) > 1:
            packed.append(tensors)
        elif _is_key_only(tensors[0], call):
            key_masks.append(unexpanded(tensors[0]))
        elif is_exporting():  # torch would guard on whether each of the packed sizes is 1
            unpacked.append(tensors[0])
        else:
            packed.append(pack(tensors[0]))
    return call._replace(
        sinks=sinks,
        seed=draw_seed(call.q.device) if dropout > 0 else None,
        key_masks=key_masks,
        mask_bits=[own[0] for own in packed] + unpacked,
        block_masks=[own[1] for own in packed],
        left=left,
        right=right,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        deterministic=options.deterministic,
    )


def checked_rate(name: str, rate: float) -> float:
    if not 0 <= (rate := as_number(name, rate)) < 1:
        raise ValueError(f"{name} must be in [0, 1), but got {rate}")
    return rate


def check_term(name: str, term: Tensor | PreparedMask, call: Call) -> None:
    """Check the device and the shape of a bias or mask."""
    _check_device(name, term.device, call.q)
    if not _broadcasts(term.shape, call):
        expected = f"the scores' shape {list(call.shape)}{_or_grouped(call)}"
        raise ValueError(f"{name} must broadcast to {expected}, but got {list(term.shape)}")


def _broadcasts(shape: Sequence[int], call: Call) -> bool:
    scores, kv_heads = call.shape, call.k.shape[-3]
    return len(shape) <= len(scores) and all(
        surely(shape[axis] == 1) or shape[axis] == scores[axis] or (axis == -3 and shape[-3] == kv_heads)
        for axis in range(-len(shape), 0)
    )


def _or_grouped(call: Call) -> str:
    return f" (or with {call.k.shape[-3]} heads)" if call.k.shape[-3] != call.shape[-3] else ""


def _check_values(k: Tensor, v: Tensor) -> None:
    if v.shape[:-1] != k.shape[:-1]:
        expected = _spell(*k.shape[:-1], "Dv")
        raise ValueError(f"v must be {expected} to fit k of shape {list(k.shape)}, but got {list(v.shape)}")


def _check_sizes(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if heads != kv_heads and (kv_heads == 0 or heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"q's heads must be a multiple of k's, but q has {heads} and k has {kv_heads}. The layout is {layout}"
        )
    for name, tensor in (("q", q), ("v", v)):
        if not 1 <= tensor.shape[-1] <= MAX_HEAD_SIZE:
            raise ValueError(f"{name}'s head size must be 1 to {MAX_HEAD_SIZE}, but got {tensor.shape[-1]}")
        if surely(tensor.shape[-2] > MAX_LENGTH):
            raise ValueError(f"{name}'s length must be at most {MAX_LENGTH}, but got {tensor.shape[-2]}")


def _length(name: str, value: object) -> int:
    if isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be an int, but got a tensor. Reading one may wait for the GPU, so call int() once"
        )
    if surely((length := as_integer(name, value)) < 0) or surely(length > MAX_LENGTH):
        raise ValueError(f"{name} must be 0 to {MAX_LENGTH}, but got {length}")
    return length


def _with_bias(call: Call, name: str, bias: Bias) -> Call:
    if isinstance(bias, RelativeBias):
        return _with_table(call, checked_table(name, bias, call))
    if isinstance(bias, ALiBi):
        slopes = checked_slopes(name, bias, call)
        # Under a transform, a tensor need not show that it has a derivative.
        is_learned = needs_gradient(slopes) or (not torch.compiler.is_compiling() and has_derivative_transform())
        if is_learned or call.slopes is not None:
            return _with_table(call, _table_of(slopes, call))
        return call._replace(slopes=slopes)
    check_bias(name, bias)
    check_term(name, bias, call)
    return call._replace(biases=[*call.biases, bias])


def _with_table(call: Call, table: Tensor) -> Call:
    """Tables are small, so several are added beforehand."""
    if call.table is None:
        return call._replace(table=table)
    first, second = (split_heads(own, call).to(call.accumulator_dtype) for own in (call.table, table))
    return call._replace(table=(first + second).flatten(-4, -3))


def _table_of(slopes: Tensor, call: Call) -> Tensor:
    """The same bias, through which autograd reaches the slopes."""
    ends = -call.table_centre, _table_length(call) - call.table_centre
    offsets = torch.arange(*(ends if torch.compiler.is_compiling() else fixed(ends)), device=slopes.device)
    return slopes.to(call.accumulator_dtype) * -offsets.abs()


def _table_length(call: Call) -> int:
    *_, queries, keys = call.shape
    return queries + keys - 1 if queries + keys > 0 else 0


def checked_table(name: str, bias: RelativeBias, call: Call) -> Tensor:
    _check_floats(name := f"{name}.table", table := bias.table, call.q)
    batch, entries = list(call.shape[:-2]), _table_length(call)
    if table.ndim == 0 or table.shape[-1] != entries or not _broadcasts((*table.shape[:-1], 1, 1), call):
        lengths = "max_seqlen_q + max_seqlen_k" if call.is_varlen else "Lq + Lk"
        raise ValueError(
            f"{name} must have {lengths} - 1 = {entries} entries along its last axis, and the others must broadcast to "
            f"{batch}{_or_grouped(call)}, but got {list(table.shape)}"
        )
    return table.unsqueeze(-2)


def checked_slopes(name: str, bias: ALiBi, call: Call) -> Tensor:
    _check_floats(name := f"{name}.slopes", slopes := bias.slopes, call.q)
    if not _broadcasts((*slopes.shape, 1, 1), call):
        expected = f"the leading axes and heads {list(call.shape[:-2])}{_or_grouped(call)}"
        raise ValueError(f"{name} must broadcast to {expected}, but got {list(slopes.shape)}")
    return slopes[..., None, None]


def _checked_mask(name: str, mask: Tensor | PreparedMask, call: Call) -> tuple[Tensor, ...]:
    """A bool tensor alone, or its bits and its block mask."""
    if not isinstance(mask, PreparedMask):
        check_bool(name, mask)
    check_term(name, mask, call)
    return mask._tensors if isinstance(mask, PreparedMask) else (mask,)


def _is_key_only(mask: Tensor, call: Call) -> bool:
    """Whether a key that it hides is hidden from all its readers."""
    return not varies(mask, -2) and (not varies(mask, -3) or mask.shape[-3] == call.k.shape[-3])


def checked_layout(layout: BlockLayout, call: Call) -> Tensor:
    if isinstance(layout, Tensor):
        raise TypeError("layout must be a pullback.BlockLayout, but got Tensor. See BlockLayout.from_indices")
    check_layout(layout)
    (heads, rows, columns), block, shape = layout.shape, layout.block_size, call.shape
    if heads != 1 and heads != shape[-3]:
        raise ValueError(f"layout must have 1 head or q's {shape[-3]}, but got {describe(layout)}, with {heads}")
    if round_up(shape[-2], block) != rows or round_up(shape[-1], block) != columns:
        raise ValueError(
            f"layout must cover the scores' shape {list(shape)} with no block to spare, but got {describe(layout)}"
        )
    return layout._handle


def _with_selection(call: Call, selection: BlockSelection) -> Call:
    indices, block, (*batch, queries, keys) = selection.indices, selection.block_size, call.shape
    _check_device("indices", indices.device, call.q)
    call = call._replace(block_size=block, by_token=selection.by_token)
    rows, kv_heads = ceil_div(queries, call.list_rows), call.k.shape[-3]
    if call.by_token and indices.ndim > 2 and indices.shape[-3] not in (1, kv_heads):
        raise ValueError(f"with by_token, indices must have 1 head or k's {kv_heads}, but got {list(indices.shape)}")
    if indices.shape[-2] != rows or not _broadcasts((*indices.shape[:-2], 1, 1), call):
        of_tokens = _spell(*batch[:-1], kv_heads, rows, "k")
        shape = of_tokens if call.by_token else _spell(*batch, rows, "k") + _or_grouped(call)
        hint = ". A list for each query needs by_token=True" * (indices.shape[-2] == queries != rows)
        raise ValueError(
            f"indices must broadcast to {shape}, and have all {rows} lists of a head, "
            f"but got {list(indices.shape)}{hint}"
        )
    if selection.key_blocks != call.key_blocks:
        raise ValueError(
            f"key_blocks must be {call.key_blocks}, for {keys} keys in blocks of {block}, but is {selection.key_blocks}"
        )
    if call.by_token and call.table is not None:
        raise NotImplementedError("by_token takes no RelativeBias, and only one ALiBi, whose slopes need no gradient")
    given = indices, selection.counts, selection.key_blocks
    lists = as_lists(*given) if torch.compiler.is_compiling() else opaque(as_lists, *given)
    return call._replace(selection=lists if lists.ndim > 2 else lists.unsqueeze(0))


def checked_sinks(sinks: Tensor, q: Tensor) -> Tensor:
    _check_floats("sinks", sinks, q)
    if sinks.ndim != 1 or sinks.shape[0] != q.shape[-3]:
        raise ValueError(f"sinks must be [{q.shape[-3]}], a logit for each query head, but got {list(sinks.shape)}")
    return sinks[:, None, None]


def _check_floats(name: str, tensor: Tensor, q: Tensor) -> None:
    check_tensor(name, tensor)
    check_float_dtype(name, tensor.dtype)
    _check_device(name, tensor.device, q)


def _check_device(name: str, device: torch.device, q: Tensor) -> None:
    check_device(name, device, "the queries'", q.device)


def _window(causal: Causal, window: Window) -> tuple[int | None, int | None]:
    if not isinstance(causal, (bool, np.bool_)) and not (isinstance(causal, str) and causal == "top-left"):
        raise ValueError(f'causal must be False, True or "top-left", but got {causal!r}')
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"window must be (left, right), each an int or None, but got {window!r}")
    left, right = [None if side is None else _window_side(side) for side in window or (None, None)]
    return left, 0 if causal else right


def _window_side(side: int) -> int | None:
    if (side := as_integer("each side of window", side)) < 0:
        raise ValueError(f"each side of window must be at least 0, or None for no bound, but got {side}")
    return side if side < MAX_LENGTH else None


def _spell(*sizes: object) -> str:
    return f"[{', '.join(str(size) for size in sizes)}]"

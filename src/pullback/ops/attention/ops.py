"""The operators, their fakes, and the autograd function that joins the two passes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention.bitmask import empty_packed, unexpanded
from pullback.ops.attention.call import Call, Cotangents, Gradients, Outputs, empty_gradients, empty_outputs
from pullback.ops.attention.dispatch import MASK_DISPATCHER, explain_passes, run_pass
from pullback.ops.block_layout.structure import structure_of
from pullback.runtime._torch_compat import is_exporting
from pullback.runtime.autograd_nodes import apply
from pullback.runtime.ops import (
    define_operator,
    narrowed,
    refuse_derivative,
    separate,
    track_through,
    untracked,
    widened,
    with_plans,
)

# The fields of a `Call`, by position. Some names differ, because saved programs of torch.export hold these.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? seed, Tensor? query_bounds, "
    "Tensor? key_bounds, Tensor? layout, Tensor[] biases, Tensor[] key_masks, Tensor[] bits, Tensor[] cells, "
    "SymInt[] packed_shape, bool top_left, SymInt? left, SymInt? right, float scale, float? softcap, float p, "
    "bool deterministic"
)
_SINGLES, _LISTS = 9, 4  # a call starts with this many tensors, and then lists of them
_LAYOUT = Call._fields.index("layout") - len(Call._fields)
_SAVED = "Tensor out, Tensor statistics, Tensor dout, Tensor? dlse, bool[] wanted"
# The results take their strides from the inputs', so a compiler may not re-lay those.
_TAGS = (torch.Tag.needs_exact_strides,)


def _layout_of(*arguments: Any) -> bytes | None:
    """Of the arguments that end with a call's."""
    return None if (handle := arguments[_LAYOUT]) is None else structure_of(handle).digest


def _with_masks_packed(call: Call) -> Call:
    ready = len(call.block_masks)
    if not (late := [_pack(unexpanded(mask)) for mask in call.mask_bits[ready:]]):
        return call
    bits, block_masks = zip(*late, strict=True)
    return call._replace(mask_bits=[*call.mask_bits[:ready], *bits], block_masks=[*call.block_masks, *block_masks])


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _with_masks_packed(Call(*arguments))
    outputs = empty_outputs(call)
    if call.is_varlen:  # some tokens may belong to no sequence
        outputs.out.zero_()
        outputs.statistics[..., 0, :] = 0
        outputs.statistics[..., 1, :] = -math.inf
    run_pass("forward", call, outputs)
    return outputs


def _backward(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    call = _with_masks_packed(Call(*arguments))
    gradients = empty_gradients(call, wanted)
    if call.is_varlen:
        for gradient in gradients.q, gradients.k, gradients.v:
            gradient.zero_()
    # The cotangent of a sum is one expanded number, which the kernels would load element by element.
    dout = dout if dout.stride(-1) == 1 else dout.contiguous()
    run_pass("backward", call, Outputs(out, statistics), Cotangents(dout, dlse), gradients)
    return _flatten(gradients)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, statistics = empty_outputs(Call(*arguments))
    return out, statistics


def _fake_backward(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    return _flatten(empty_gradients(Call(*arguments), wanted))


def _flatten(gradients: Gradients) -> list[Tensor]:
    return [gradient for gradient in (*gradients[:4], *gradients.biases) if gradient is not None]


def _pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    bits, block_mask = empty_packed(mask)
    if mask.numel() > 0:
        MASK_DISPATCHER.choose("pack_mask", mask).run(mask, bits, block_mask)
    return bits, block_mask


def pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    bits, block_mask = untracked(_pack_operator, unexpanded(mask))
    return bits, block_mask


_pack_operator = define_operator(
    "pack_mask",
    "(Tensor mask) -> (Tensor, Tensor)",
    with_plans(_pack),
    empty_packed,
    explain=lambda mask: [MASK_DISPATCHER.explain("pack_mask", mask)],
)
_forward_operator = define_operator(
    "attention_forward",
    f"({_CALL}) -> (Tensor, Tensor)",
    with_plans(_forward, _layout_of),
    _fake_forward,
    _TAGS,
    explain=lambda *arguments: explain_passes(Call(*arguments)),
)
_backward_operator = define_operator(
    "attention_backward", f"({_SAVED}, {_CALL}) -> Tensor[]", with_plans(_backward, _layout_of), _fake_backward, _TAGS
)
refuse_derivative(_backward_operator, "pullback.attention has no second derivative")


class _Attention(torch.autograd.Function):
    """It takes a call's tensors in a row, and `counts`, the lengths of their lists."""

    @staticmethod
    def forward(
        ctx: Any, options: tuple[Any, ...], counts: tuple[int, ...], return_lse: bool, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        ctx.options, ctx.counts = options, counts
        out, statistics = untracked(_forward_operator, *_regroup(tensors, counts), *options)
        ctx.save_for_backward(out, statistics, *tensors)
        return out, statistics if return_lse else None

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstatistics: Tensor | None) -> tuple[Tensor | None, ...]:
        out, statistics, *tensors = ctx.saved_tensors
        dlse = None if dstatistics is None else dstatistics.select(-2, 0)  # only their sum is ever used
        places = [Call._fields.index("sinks"), *range(_SINGLES, _SINGLES + ctx.counts[0])]
        wanted = [ctx.needs_input_grad[3 + place] for place in places]
        computed = untracked(
            _backward_operator, out, statistics, dout, dlse, wanted, *_regroup(tensors, ctx.counts), *ctx.options
        )
        filled = [0, 1, 2, *[place for place, want in zip(places, wanted, strict=True) if want]]
        gradients = dict(zip(filled, computed, strict=True))
        return None, None, None, *[gradients.get(place) for place in range(len(tensors))]


def _regroup(tensors: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    fields, start = list(tensors[:_SINGLES]), _SINGLES
    for count in counts:
        fields.append(list(tensors[start : start + count]))
        start += count
    return fields


def _in_a_row(call: Call) -> tuple[tuple[Any, ...], tuple[int, ...], list[Any]]:
    """Its options, the lengths of its lists, and its tensors."""
    fields: list[Any] = list(call)
    lists, options = fields[_SINGLES : _SINGLES + _LISTS], tuple(fields[_SINGLES + _LISTS :])
    tensors = fields[:_SINGLES] + [tensor for own in lists for tensor in own]
    return options, tuple([len(own) for own in lists]), [widened(x) for x in tensors] if call.q.is_cpu else tensors


def _tracked(*arguments: Any) -> Any:
    options, counts, tensors = _in_a_row(Call(*arguments))
    return _Attention.apply(options, counts, True, *tensors)


track_through(_forward_operator, _tracked)


def attend(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Differentiable attention for a checked call."""
    options, counts, tensors = _in_a_row(call)
    if is_exporting():
        out, statistics = _forward_operator(*_regroup(tensors, counts), *options)
    else:
        out, statistics = apply(_Attention, options, counts, return_lse, *separate(tensors))
    return narrowed(out, call.q.dtype), statistics.sum(-2) if return_lse else None

"""The operators and their fakes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention import vmap
from pullback.ops.attention.bitmask import empty_packed, unexpanded
from pullback.ops.attention.call import MAX_LENGTH, Call, Cotangents, Gradients, Outputs, empty_gradients, empty_outputs
from pullback.ops.attention.dispatch import MASK_DISPATCHER, explain_passes, run_pass
from pullback.ops.block_layout.structure import structure_of
from pullback.runtime.ops import (
    define_operator,
    map_through,
    refuse_derivative,
    untracked,
    with_plans,
)

# The fields of a `Call`, by position. Some names differ, because saved programs of torch.export hold these.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? seed, Tensor? query_bounds, "
    "Tensor? key_bounds, Tensor? layout, Tensor[] biases, Tensor[] key_masks, Tensor[] bits, Tensor[] cells, "
    "SymInt[] packed_shape, bool top_left, SymInt? left, SymInt? right, float scale, float? softcap, float p, "
    "bool deterministic, Tensor? table=None, Tensor? selection=None, int block_size=0, bool by_token=False, "
    "bool has_backward=False"
)
_LAYOUT = Call._fields.index("layout")
_SAVED = "Tensor out, Tensor statistics, Tensor dout, Tensor? dlse, bool[] wanted"
# The results take their strides from the inputs', so a compiler may not re-lay those.
_TAGS = (torch.Tag.needs_exact_strides,)


def _layout_of(*arguments: Any) -> bytes | None:
    return None if (handle := arguments[_LAYOUT]) is None else structure_of(handle).digest


def with_masks_packed(call: Call) -> Call:
    ready = len(call.block_masks)
    if not (late := [_pack(unexpanded(mask)) for mask in call.mask_bits[ready:]]):
        return call
    bits, block_masks = zip(*late, strict=True)
    return call._replace(mask_bits=[*call.mask_bits[:ready], *bits], block_masks=[*call.block_masks, *block_masks])


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = with_masks_packed(Call(*arguments))
    if max(call.q.shape[-2], call.k.shape[-2]) > MAX_LENGTH:  # an exported program has not checked
        raise ValueError(f"lengths must be at most {MAX_LENGTH}, but got {call.q.shape[-2]} and {call.k.shape[-2]}")
    outputs = empty_outputs(call)
    if call.is_varlen:  # some tokens may belong to no sequence
        outputs.out.zero_()
        outputs.statistics.zero_()
        outputs.statistics[..., 1, :] = -math.inf
    run_pass("forward", call, outputs)
    return outputs


def _backward(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    call = with_masks_packed(Call(*arguments))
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
    return [gradient for gradient in (*gradients[:4], *gradients.biases, gradients.table) if gradient is not None]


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
forward_operator = define_operator(
    "attention_forward",
    f"({_CALL}) -> (Tensor, Tensor)",
    with_plans(_forward, _layout_of),
    _fake_forward,
    _TAGS,
    explain=lambda *arguments: explain_passes(Call(*arguments)),
)
backward_operator = define_operator(
    "attention_backward",
    f"({_SAVED}, {_CALL}) -> Tensor[]",
    with_plans(_backward, lambda *arguments: _layout_of(*arguments[5:])),
    _fake_backward,
    _TAGS,
)
refuse_derivative(backward_operator, "pullback.attention has no second derivative under torch.compile")
map_through(_pack_operator, vmap.pack_rule)
map_through(forward_operator, vmap.forward_rule)
map_through(backward_operator, vmap.backward_rule)

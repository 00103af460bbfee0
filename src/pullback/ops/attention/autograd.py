"""The autograd functions that join the two passes. They take a call's tensors in a row, and its `_Form`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.attention import reference
from pullback.ops.attention.call import LSE_PARTS, Call
from pullback.ops.attention.ops import backward_operator, forward_operator, with_masks_packed
from pullback.runtime._torch_compat import has_derivative_transform, is_exporting
from pullback.runtime.autograd_nodes import apply
from pullback.runtime.higher_order import Piece, Settings, pull_back, push_forward
from pullback.runtime.ops import narrowed, needs_gradient, separate, track_through, untracked, widened

_SINGLES, _LISTS = 9, 4  # a call starts with this many tensors, and then lists of them
_SINKS, _SLOPES, _TABLE = map(Call._fields.index, ("sinks", "slopes", "table"))

_Form = tuple[tuple[Any, ...], tuple[int, ...]]  # a call's options, and the lengths of its lists


def attend(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Differentiable attention for a checked call."""
    # Under torch.func, tensors do not always say that they need a gradient.
    is_transformed = not torch.compiler.is_compiling() and has_derivative_transform()
    has_backward = is_transformed or any(needs_gradient(own) for own in (*call[:3], *call.learned_terms))
    form, tensors = _in_a_row(call._replace(has_backward=has_backward))
    if is_exporting():
        out, statistics = forward_operator(*_arguments(form, tensors))
    elif is_transformed:
        out, statistics = _Transformable.apply(Settings(form), *tensors)
    else:
        out, statistics = apply(_Attention, form, return_lse, *separate(tensors))
    return narrowed(out, call.q.dtype), statistics[..., :LSE_PARTS, :].sum(-2) if return_lse else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, return_lse: bool, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        ctx.form = form
        out, statistics = untracked(forward_operator, *_arguments(form, tensors))
        ctx.save_for_backward(out, statistics, *tensors)
        return out, statistics if return_lse else None

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstatistics: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx.form, ctx.saved_tensors, ctx.needs_input_grad[2:], dout, dstatistics)


class _Transformable(torch.autograd.Function):
    """For `torch.func` and forward mode, which compilers and launch plans do not take."""

    generate_vmap_rule = True

    @staticmethod
    def forward(form: Settings, *tensors: Any) -> Any:
        return forward_operator(*_arguments(form.values, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.form = inputs[0].values
        ctx.save_for_backward(*output, *inputs[1:])
        ctx.save_for_forward(*output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstatistics: Tensor) -> Any:
        return None, *_gradients(ctx.form, ctx.saved_tensors, ctx.needs_input_grad[1:], dout, dstatistics)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        dout, dlse = push_forward(functools.partial(_pieces, ctx.form, 2), ctx.saved_tensors[2:], tangents)
        return dout, F.pad(dlse.unsqueeze(-2), (0, 0, 0, ctx.saved_tensors[1].shape[-2] - 1))


def _gradients(
    form: _Form, saved: Sequence[Any], needs: Sequence[bool], dout: Tensor, dstatistics: Tensor | None
) -> list[Tensor | None]:
    results, tensors = saved[:2], saved[2:]
    cotangents = [dout] if dstatistics is None else [dout, dstatistics.select(-2, 0)]  # only their sum is ever used
    if needs[_SLOPES]:  # any that needed a gradient when they were checked have become a table
        raise NotImplementedError("ALiBi's slopes get a gradient only if they required one when the call was exported")
    terms = [_SINKS, *range(_SINGLES, _SINGLES + form[1][0])] + [len(tensors) - 1] * form[1][-1]
    wanted, places = [needs[place] for place in terms], [0, 1, 2, *[place for place in terms if needs[place]]]

    def kernel(tensors: Sequence[Any], cotangents: Sequence[Any], results: Sequence[Tensor]) -> Any:
        dout, dlse = (*cotangents, None)[:2]
        return untracked(backward_operator, *results, dout, dlse, wanted, *_arguments(form, tensors))

    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or has_derivative_transform()):
        formula = functools.partial(_pieces, form, len(cotangents))
        return pull_back(formula, tensors, places, cotangents, kernel, results)
    gradients = dict(zip(places, kernel(tensors, cotangents, results), strict=True))
    return [gradients.get(place) for place in range(len(tensors))]


def _pieces(form: _Form, results: int, *tensors: Any) -> Iterator[Piece]:
    """Of the output, and of the LSE if there are two `results`."""
    call = with_masks_packed(Call(*_arguments(form, tensors))).with_structure()

    def of_row(piece: Any, *own: Any) -> Any:
        return piece(Call(*_arguments(form, own))._replace(mask_bits=call.mask_bits))[:results]

    return (functools.partial(of_row, piece) for piece in reference.pieces(call))


def _in_a_row(call: Call) -> tuple[_Form, list[Any]]:
    fields: list[Any] = list(call)
    late = [[] if own is None else [own] for own in (call.selection, call.table)]
    lists = [*fields[_SINGLES : _SINGLES + _LISTS], *late]
    options = (*fields[_SINGLES + _LISTS : _TABLE], *fields[_TABLE + len(late) :])
    tensors = fields[:_SINGLES] + [tensor for own in lists for tensor in own]
    return (options, tuple([len(own) for own in lists])), [widened(x) for x in tensors] if call.q.is_cpu else tensors


def _arguments(form: Any, tensors: Sequence[Any]) -> list[Any]:
    (options, counts), fields, start = form, list(tensors[:_SINGLES]), _SINGLES
    for count in counts:
        fields.append(list(tensors[start : start + count]))
        start += count
    selection, table = [own[0] if own else None for own in fields[-2:]]
    early = _TABLE - _SINGLES - _LISTS
    return [*fields[:-2], *options[:early], table, selection, *options[early:]]


def _tracked(*arguments: Any) -> Any:
    """A program may be trained though it was exported with no gradient in view."""
    form, tensors = _in_a_row((call := Call(*arguments))._replace(has_backward=True))
    out, statistics = _Attention.apply(form, True, *tensors)
    return out, statistics if call.has_backward else statistics[..., :LSE_PARTS, :].mT.contiguous().mT


track_through(forward_operator, _tracked)

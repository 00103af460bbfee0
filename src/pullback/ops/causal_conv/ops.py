"""The operators, their fakes and their gradients."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pullback.ops.causal_conv import reference
from pullback.ops.causal_conv.call import CausalConvolution, Decoding, empty_gradients, empty_like_sequence
from pullback.ops.causal_conv.dispatch import DISPATCHER, run
from pullback.runtime._torch_compat import has_derivative_transform
from pullback.runtime.dispatch import Route
from pullback.runtime.flops import count_flops
from pullback.runtime.higher_order import pull_back
from pullback.runtime.ops import (
    define_operator,
    differentiable,
    needs_gradient,
    refuse_derivative,
    untracked,
    with_plans,
)
from pullback.runtime.plan import opaque

_CALL = "Tensor x, Tensor weight, Tensor? bias, Tensor? documents, Tensor? history, bool silu"
_DECODING = "Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? lengths, Tensor? entries, bool silu"


def _forward(*arguments: Any) -> Tensor:
    out = empty_like_sequence(*arguments)
    if out.numel() > 0:
        run("forward", CausalConvolution(*arguments), out)
    return out


def _backward(dout: Tensor, *arguments: Any) -> list[Tensor]:
    results = empty_gradients(dout, *arguments)
    if dout.numel() == 0:
        return [own.zero_() for own in results]
    run("backward", CausalConvolution(*arguments), dout, results)
    return results


def _decode(*arguments: Any) -> Tensor:
    out = empty_like_sequence(*arguments)
    if out.numel() > 0:
        run("decode", call := Decoding(*arguments), out)
        opaque(torch.autograd.graph.increment_version, call.state)  # so that autograd notices if it had saved it
    return out


def _explain(*arguments: Any) -> Iterator[Route]:
    if (call := CausalConvolution(*arguments)).x.numel() > 0:
        yield DISPATCHER.explain("forward", call.x, call)
        if any(map(needs_gradient, call[:-1])):
            yield DISPATCHER.explain("backward", call.x, call)


def _explain_decoding(*arguments: Any) -> Iterator[Route]:
    if (call := Decoding(*arguments)).x.numel() > 0:
        yield DISPATCHER.explain("decode", call.x, call)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """The backward computes the sums again, which is quicker than reading them."""
    ctx.silu = inputs[-1]
    ctx.save_for_backward(*inputs[:-1])


def _whole(silu: bool, *tensors: Any) -> tuple[Tensor]:
    return (reference.formula(CausalConvolution._make((*tensors, silu))),)


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    call, needs = CausalConvolution._make((*ctx.saved_tensors, ctx.silu)), ctx.needs_input_grad
    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or has_derivative_transform()):
        places = [place for place, is_needed in enumerate(needs) if is_needed]
        return *pull_back(lambda *_: [functools.partial(_whole, call.silu)], call[:-1], places, [dout]), None
    dx, dweight, *dbias = untracked(_backward_operator, dout, *call)
    return dx, dweight, dbias[0] if dbias else None, None, _history_gradient(call, dout) if needs[4] else None, None


def _history_gradient(call: CausalConvolution, dout: Tensor) -> Tensor:
    """Only the first few tokens read it."""
    assert call.history is not None
    reach, documents = call.history.shape[2], call.documents
    start = call._replace(x=call.x[..., :reach], documents=None if documents is None else documents[:, :reach])
    return reference.gradients(start, dout[..., :reach])[0][..., :reach].to(call.history.dtype)


_operator = define_operator(
    "causal_conv", f"({_CALL}) -> Tensor", with_plans(_forward), empty_like_sequence, explain=_explain
)
_backward_operator = define_operator(
    "causal_conv_backward", f"(Tensor dout, {_CALL}) -> Tensor[]", with_plans(_backward), empty_gradients
)
decode_operator = define_operator(
    "causal_conv_decode",
    f"({_DECODING}) -> Tensor",
    with_plans(_decode),
    empty_like_sequence,
    explain=_explain_decoding,
)
refuse_derivative(_backward_operator, "a causal convolution has no second derivative under torch.compile")
count_flops(_operator, lambda x, weight, *_: 2 * x.numel() * weight.shape[1])
count_flops(_backward_operator, lambda dout, x, weight, *_: 4 * x.numel() * weight.shape[1])
convolve = differentiable(_operator, _remember, _gradients)  # `api.py` keeps torch.func away from it

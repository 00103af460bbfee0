"""The two operators, their fakes, and the autograd function that joins them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention import reference
from pullback.ops.attention.call import Call, Cotangents, Gradients, Outputs, empty_gradients, empty_outputs
from pullback.runtime.device import interpreting, launching_on, runs_kernels

_CALL = "Tensor q, Tensor k, Tensor v, Tensor[] biases, Tensor[] masks, Tensor? seed, int causal, float scale, float p"
_library = torch.library.Library("pullback", "FRAGMENT")
# The results take their strides from the inputs', so a compiler may not re-lay those.
_library.define(f"attention_forward({_CALL}) -> (Tensor, Tensor)", tags=(torch.Tag.needs_exact_strides,))
_library.define(
    f"attention_backward(Tensor out, Tensor statistics, Tensor dout, Tensor? dlse, bool[] wanted, {_CALL}) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    outputs = empty_outputs(call)
    if call.is_empty:
        outputs.out.zero_()
        outputs.statistics[..., 0, :] = 0
        outputs.statistics[..., 1, :] = -math.inf
    elif runs_kernels(call.q.device, call.q.dtype):
        from pullback.ops.attention.forward import forward

        with launching_on(call.q.device):
            forward(call, outputs)
    else:
        reference.forward(call, outputs)
    return outputs


def _backward(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    call = Call(*arguments)
    gradients = empty_gradients(call, wanted)
    if call.is_empty:
        for gradient in _flatten(gradients):
            gradient.zero_()
    elif runs_kernels(call.q.device, call.q.dtype):
        from pullback.ops.attention.backward import backward

        with launching_on(call.q.device):
            backward(call, Outputs(out, statistics), Cotangents(dout, dlse), gradients)
    else:
        reference.backward(call, Outputs(out, statistics), Cotangents(dout, dlse), gradients)
    return _flatten(gradients)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, statistics = empty_outputs(Call(*arguments))
    return out, statistics


def _fake_backward(
    out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, wanted: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    return _flatten(empty_gradients(Call(*arguments), wanted))


def _flatten(gradients: Gradients) -> list[Tensor]:
    return [gradients.q, gradients.k, gradients.v, *(dbias for dbias in gradients.biases if dbias is not None)]


_library.impl("attention_forward", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("pullback::attention_forward", _fake_forward, lib=_library)
torch.library.register_fake("pullback::attention_backward", _fake_backward, lib=_library)


def _refuse_second_derivative(ctx: Any, *cotangents: Any) -> None:
    raise NotImplementedError("pullback.attention has no second derivative")


# Under create_graph=True this ties the gradients to a node that raises; without it they would pass for constants.
torch.library.register_autograd("pullback::attention_backward", _refuse_second_derivative, lib=_library)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[int, float, float], bias_count: int, return_lse: bool, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        ctx.options, ctx.bias_count = options, bias_count
        out, statistics = torch.ops.pullback.attention_forward.default(*_unpack(tensors, bias_count), *options)
        ctx.save_for_backward(out, statistics, *tensors)
        return out, statistics.sum(-2) if return_lse else None

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, statistics, *tensors = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[7 : 7 + ctx.bias_count])
        dq, dk, dv, *computed = torch.ops.pullback.attention_backward.default(
            out, statistics, dout, dlse, wanted, *_unpack(tensors, ctx.bias_count), *ctx.options
        )
        dbiases = [computed[sum(wanted[:place])] if want else None for place, want in enumerate(wanted)]
        dmasks = [None] * (len(tensors) - 4 - ctx.bias_count)
        return None, None, None, dq, dk, dv, None, *dbiases, *dmasks


def _unpack(tensors: Sequence[Any], bias_count: int) -> tuple[Any, ...]:
    q, k, v, seed, *terms = tensors
    return q, k, v, terms[:bias_count], terms[bias_count:], seed


def attend(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Differentiable attention for a checked call."""
    tensors = [call.q, call.k, call.v, call.seed, *call.biases, *call.masks]
    # The interpreter's bf16 arithmetic is wrong in silence, so it gets the same values in fp32.
    widen = interpreting() and call.q.is_cpu
    if widen:
        tensors = [x.float() if x is not None and x.dtype == torch.bfloat16 else x for x in tensors]
    if torch.compiler.is_compiling():
        # Given one tensor twice, Dynamo drops one of its gradients in silence (torch 2.11) or refuses the call.
        tensors = [None if x is None else x.view_as(x) for x in tensors]
    out, lse = _Attention.apply((call.causal, call.scale, call.dropout), len(call.biases), return_lse, *tensors)
    return out.to(call.q.dtype) if widen else out, lse

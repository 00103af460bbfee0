"""A model beside its accelerated copy."""

import contextlib
import copy
from unittest import mock

import torch

import pullback
from pullback.ops.attention import ops as attention_ops
from pullback.ops.causal_conv import ops as causal_ops
from pullback.ops.conv import dispatch as conv_dispatch
from pullback.runtime.plan import forget_plans


@contextlib.contextmanager
def passes():
    """The passes that reach our operators, as (name, call). A call that an earlier one's plan serves is not listed."""
    seen, run_pass, run, run_causal = [], attention_ops.run_pass, conv_dispatch.run, causal_ops.run

    def attend(name, call, *rest):
        seen.append((name, call))
        return run_pass(name, call, *rest)

    def convolve(kind, call):
        seen.append(("convolution", call))
        return run(kind, call)

    def convolve_causally(name, call, *rest):
        seen.append(("causal convolution", call))
        return run_causal(name, call, *rest)

    forget_plans()
    with (
        mock.patch.object(attention_ops, "run_pass", attend),
        mock.patch.object(conv_dispatch, "run", convolve),
        mock.patch.object(causal_ops, "run", convolve_causally),
    ):
        yield seen
    forget_plans()


def livened(model):
    """The usual small weights, zero tables and closed gates would hide what attention does."""
    with torch.no_grad():
        for x in model.parameters():
            x.normal_(0, (2 * x[0].numel()) ** -0.5) if x.ndim > 1 else x.add_(0.1)
    return model


def twins(model):
    ours = copy.deepcopy(model)
    return ours, model, pullback.accelerate(ours, always=True)


def results(model, forward):
    """The output, and each parameter's gradient."""
    torch.manual_seed(1)
    out = forward(model)
    named = {name: x for name, x in model.named_parameters() if x.requires_grad}
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    model.zero_grad()
    out.backward(cotangent)
    return {"the output": out.detach(), **{name: x.grad for name, x in named.items()}}


def assert_same(ours, expected, share=2e-4):
    """Some gradients are rounding alone, as a key bias's is, so each is also measured against the median one."""
    assert [name for name in ours if ours[name] is None] == [name for name in expected if expected[name] is None]
    norms = {name: x.float().norm() for name, x in expected.items() if x is not None}
    median = torch.stack(list(norms.values())).median()
    for name, norm in norms.items():
        assert ours[name].dtype == expected[name].dtype
        error = (ours[name].float() - expected[name].float()).norm()
        assert error <= share * (norm + median / 10), f"{name} is off by {error:.1e}, of {norm:.1e}"


def check(model, forward, share=2e-4):
    """Returns the report and our passes."""
    ours, model, report = twins(model)
    with passes() as seen:
        found = results(ours, forward)
    assert_same(found, results(model, forward), share)
    return report, seen

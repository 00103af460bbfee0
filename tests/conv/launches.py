"""Holds `pullback.explain` to what a call then launches. The block-sparse tests use it too."""

from unittest import mock

import torch

import pullback


def launches_of(function, *args, **kwargs):
    """The result, and each launch's kernel name and arguments. Only a call without a plan shows its launches."""
    from pullback.runtime import launch

    with mock.patch.object(launch, "_run", wraps=launch._run) as run:
        result = function(*args, **kwargs)
    return result, [(own.args[0].__name__, own.args[2]) for own in run.call_args_list]


def check_explained(function, *args, helpers=(), **kwargs):
    """The routes. The call and its backward launch their kernels with their configs, in order, and else `helpers`."""

    def step():
        out = function(*args, **kwargs)
        assert type(out) is torch.Tensor and out.isfinite().all()
        if out.requires_grad:
            out.backward(torch.ones_like(out))

    routes, launched = launches_of(pullback.explain, function, *args, **kwargs)
    assert not launched
    launched = [own for own in launches_of(step)[1] if own[0] not in helpers]
    expected = [(name, route.config) for route in routes for name in route.kernels]
    assert [name for name, _ in launched] == [name for name, _ in expected]
    for (_, arguments), (_, config) in zip(launched, expected, strict=True):
        if config is not None and type(arguments[-1]) is type(config):
            assert arguments[-1][:5] == config[:5]  # a matmul's sixth field is for the host
    return routes

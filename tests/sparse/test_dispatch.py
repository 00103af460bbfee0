"""Which backend each operator gets, and what `pullback.explain` says of it."""

import pytest
import torch
from conv.launches import check_explained, launches_of
from sparse_oracle import check_matmul, check_softmax, compressed, operands

import pullback
from pullback import BlockLayout
from pullback.compat.deepspeed import MatMul, Softmax
from pullback.ops.sparse.dispatch import DISPATCHER
from pullback.runtime.device import Gpu

pytest.importorskip("triton")
pytestmark = pytest.mark.real_plans

LAYOUT = BlockLayout([[1, 0], [1, 1]], 16)
SDD, DSD = "pullback_sparse_matmul_sdd", "pullback_sparse_matmul_dsd"


def kernels(routes):
    return [name for route in routes for name in route.kernels]


@pytest.mark.parametrize("is_deepspeeds", [False, True])
@pytest.mark.parametrize(
    ("mode", "expected"), [("sdd", [SDD, DSD, DSD]), ("dsd", [DSD, SDD, DSD]), ("dds", [DSD, SDD, DSD])]
)
def test_matmul(kernel_device, mode, expected, is_deepspeeds):
    function, *rest = [MatMul(LAYOUT.blocks, 16, mode)] if is_deepspeeds else [pullback.sparse_matmul, LAYOUT, mode]
    a, b = (x.requires_grad_() for x in operands(LAYOUT, mode, False, False, 16, kernel_device))
    routes = check_explained(function, a, b, *rest)
    assert [route.operation for route in routes] == ["sparse matmul", *["sparse matmul_backward"] * 2]
    assert kernels(routes) == expected
    assert len(check_explained(function, a.detach(), b, *rest)) == 2
    assert check_explained(function, a[:0], b[:0], *rest) == []


@pytest.mark.parametrize("is_deepspeeds", [False, True])
def test_softmax(kernel_device, is_deepspeeds):
    function, *rest = [Softmax(LAYOUT.blocks, 16)] if is_deepspeeds else [pullback.sparse_softmax, LAYOUT]
    x, bias = compressed(LAYOUT, kernel_device), torch.zeros(32, 32, device=kernel_device, requires_grad=True)
    assert kernels(check_explained(function, x, *rest)) == ["pullback_sparse_softmax_fwd"]
    routes = check_explained(function, x, *rest, **{"rpe" if is_deepspeeds else "bias": bias})
    assert kernels(routes) == ["pullback_sparse_softmax_fwd", "pullback_sparse_softmax_bwd"]


@pytest.mark.parametrize(("architecture", "stages"), [(80, 2), (90, 5)])
def test_the_config_of_a_gpu_that_is_not_here(monkeypatch, architecture, stages):
    for module in ("runtime.device", "ops.sparse.triton.backend"):
        monkeypatch.setattr(f"pullback.{module}.current_gpu", lambda: Gpu("cuda", architecture, 166912, 108))
    a, b = operands(LAYOUT, "dsd", False, False, 64, "meta")
    (route,) = pullback.explain(pullback.sparse_matmul, a, b, LAYOUT, "dsd")
    assert (route.backend, route.config.width, route.config.stages) == ("triton", 64, stages)


def test_cpus_are_torchs():
    (route,) = pullback.explain(pullback.sparse_softmax, compressed(LAYOUT, "cpu"), LAYOUT)
    assert (route.backend, route.refusals) == ("pytorch", {"triton": "the tensors are on the CPU"})


def test_an_override_forces_the_backend(kernel_device):
    with DISPATCHER.override("pytorch"):
        for _ in range(2):  # the second time through plans
            x, both = compressed(LAYOUT, kernel_device), operands(LAYOUT, "sdd", False, False, 16, kernel_device)
            assert not launches_of(check_softmax, x, LAYOUT, bias=compressed(LAYOUT, kernel_device))[1]
            assert not launches_of(check_matmul, *both, LAYOUT, "sdd")[1]


def test_an_override_forces_the_config(kernel_device):
    from pullback.ops.sparse.triton.heuristics import MatmulConfig, SoftmaxConfig

    config, both = MatmulConfig(16, 16, 16, 2, 1), operands(LAYOUT, "sdd", False, False, 24, kernel_device)
    with DISPATCHER.override("triton", lambda *_: config):
        assert [own[-1] for _, own in launches_of(check_matmul, *both, LAYOUT, "sdd")[1]] == [config] * 3
    with DISPATCHER.override("triton", lambda *_: SoftmaxConfig(128, 1)):
        _, launched = launches_of(check_softmax, compressed(LAYOUT, kernel_device), LAYOUT)
    assert {blocks * rows * 16 for _, own in launched for blocks, rows, _ in own[-1]} == {128}

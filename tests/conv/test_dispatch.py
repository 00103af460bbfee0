"""Which backend each pass gets, and what `pullback.explain` says of it."""

from unittest import mock

import pytest
import torch
from conv.launches import check_explained, launches_of
from conv_oracle import check_convolution, check_dgrad, laid_out

import pullback
from pullback import coords, functional
from pullback.coords._dispatch import DISPATCHER as COORDS
from pullback.ops.conv.dispatch import DISPATCHER

pytest.importorskip("triton")
pytestmark = pytest.mark.real_plans

COPY = "pullback_coords_copy"
HELPERS = [COPY, "pullback_conv_depthwise_wgrad_sum"]
VIEW = coords.View((5,)).transform(coords.Embed((3, 2), (1, 1)))


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def backends(routes):
    return [f"{route.operation}: {route.backend}" for route in routes]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "groups", "expected"),
    [
        ("conv", 1, ["conv fprop: pytorch", "conv dgrad: triton", "conv wgrad: pytorch"]),
        ("conv", 2, ["conv fprop: triton", "conv dgrad: triton", "conv wgrad: triton"]),
        ("conv_transpose", 1, ["conv dgrad: triton", "conv wgrad: pytorch", "conv fprop: pytorch"]),
        ("conv_transpose", 2, ["conv dgrad: triton", "conv wgrad: triton", "conv fprop: triton"]),
    ],
    ids=["dense", "depthwise", "transposed", "transposed depthwise"],
)
def test_convolutions(kernel_device, name, groups, expected, rank, last):
    x, w = laid_out(leaf(kernel_device, 1, 2, *[3] * rank), last), leaf(kernel_device, 2, 2 // groups, *[2] * rank)
    routes = check_explained(getattr(functional, f"{name}{rank}d"), x, w, groups=groups, helpers=HELPERS)
    assert backends(routes) == expected


def test_only_the_gradients_that_are_needed(kernel_device):
    x, layer = leaf(kernel_device, 1, 2, 4, 4), pullback.nn.Conv2d(2, 2, 3, groups=2, device=kernel_device)

    def passes(function, *args):
        return [route.operation.split()[1] for route in check_explained(function, *args, helpers=HELPERS)]

    assert passes(layer, x.detach()) == ["fprop", "wgrad"]
    with torch.no_grad():
        assert passes(layer, x) == ["fprop"]
    assert passes(layer.requires_grad_(False), x) == ["fprop", "dgrad"]
    assert passes(layer, x[:0]) == []
    assert passes(pullback.conv_backward_data, x.detach(), leaf(kernel_device, 2, 3, 1, 1).detach(), (4, 4)) == [
        "dgrad"
    ]


@pytest.mark.parametrize(
    ("last", "stride", "needs", "expected"),
    [
        (True, 1, (True, True), ["sliding", "sliding"]),
        (False, 1, (True, True), ["depthwise", "sliding"]),
        (True, 1, (False, True), ["sliding", "depthwise_wgrad"]),
        (True, 1, (True, False), ["sliding", "sliding"]),
        (True, 2, (True, False), ["sliding", "depthwise"]),
    ],
    ids=str,
)
def test_which_passes_slide(kernel_device, last, stride, needs, expected):
    x, w = laid_out(leaf(kernel_device, 1, 2, 5, 5), last), leaf(kernel_device, 2, 1, 3, 3)
    x, w = (own.detach().requires_grad_(need) for own, need in zip((x, w), needs, strict=True))
    routes = check_explained(functional.conv2d, x, w, stride=stride, groups=2, helpers=HELPERS)
    assert [name.removeprefix("pullback_conv_") for route in routes for name in route.kernels] == expected


def test_modules_that_pad_or_transpose(kernel_device):
    x = leaf(kernel_device, 1, 2, 4)
    padded = pullback.nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular", groups=2, device=kernel_device)
    assert len(check_explained(padded, x, helpers=HELPERS)) == 3
    up = pullback.nn.ConvTranspose1d(2, 3, 3, stride=2, device=kernel_device)
    assert check_explained(up, x[0], output_size=[10], helpers=HELPERS)[0].kernels == ("pullback_conv_dgrad",)


def test_a_spectral_norm_is_not_advanced():
    layer = torch.nn.utils.parametrizations.spectral_norm(pullback.nn.Conv1d(2, 2, 3))
    with pytest.raises(TypeError, match="no parametrizations"):
        pullback.explain(layer, torch.zeros(1, 2, 4))


@pytest.mark.parametrize(
    ("function", "shape", "arguments", "expected"),
    [
        (functional.unfold, (1, 2, 4, 4), (2,), ["conv unfold", "conv fold"]),
        (functional.fold, (1, 4, 4), (3, 2), ["conv fold", "conv unfold"]),
        (coords.gather, (5,), (VIEW,), ["coords gather", "coords scatter_add"]),
        (coords.scatter_add, (3, 2), (VIEW,), ["coords scatter_add", "coords gather"]),
    ],
    ids=["unfold", "fold", "gather", "scatter_add"],
)
def test_copies(kernel_device, function, shape, arguments, expected):
    x = leaf(kernel_device, *shape)
    assert backends(check_explained(function, x, *arguments)) == [f"{name}: triton" for name in expected]
    assert backends(check_explained(function, x.detach().int(), *arguments)) == [f"{expected[0]}: triton"]
    with COORDS.override("pytorch"):
        assert backends(check_explained(function, x, *arguments)) == [f"{name}: pytorch" for name in expected]


def test_a_deterministic_scatter_add_is_torchs(kernel_device, deterministic):
    forward, backward = check_explained(coords.gather, leaf(kernel_device, 5), VIEW)
    assert (forward.backend, backward.backend) == ("triton", "pytorch")
    assert "atomically" in backward.refusals["triton"]


def test_the_report_for_a_gpu_that_is_not_here(pretend_gpu):
    pretend_gpu("sm_90")
    x, w = (leaf("meta", *shape, dtype=torch.bfloat16) for shape in ((128, 256, 14, 14), (256, 256, 3, 3)))
    routes = pullback.explain(functional.conv2d, x, w, padding=1)
    assert repr(routes[1].config) == "GemmConfig(block_m=128, block_n=128, block_k=64, warps=8, stages=3)"
    assert repr(routes).splitlines() == [
        "conv fprop (forward): pytorch",
        "  not triton: torch's fprop is slow only for depthwise layers and long 16-bit filters in groups",
        "conv dgrad (input gradient): triton (pullback_conv_dgrad)",
        "conv wgrad (weight gradient): pytorch",
        "  not triton: its wgrad is for depthwise layers only",
    ]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch with cuDNN")
@pytest.mark.parametrize(
    ("weight", "last", "options", "backend"),
    [
        ((64, 64, 3, 3), True, {"stride": 2}, "pytorch"),
        ((128, 64, 1, 1), False, {}, "pytorch"),
        ((64, 64, 3, 3), False, {}, "triton"),
        ((64, 64, 3, 3), True, {"dilation": 2}, "triton"),
        ((64, 64, 3, 3), True, {"padding": ((0, 2), 1)}, "triton"),
        ((64, 32, 3, 3), True, {}, "triton"),
        ((128, 64, 3, 3), True, {"groups": 2}, "triton"),
    ],
    ids=str,
)
def test_ordinary_dense_layers_go_to_cudnn(pretend_gpu, weight, last, options, backend):
    pretend_gpu("sm_90")
    shape = 32, weight[1] * options.get("groups", 1), 28, 28
    x, w = (leaf("meta", *own, dtype=torch.bfloat16) for own in (shape, weight))
    assert pullback.explain(functional.conv2d, laid_out(x, last), w, **options)[1].backend == backend


@pytest.mark.parametrize(
    ("groups", "taps", "stride", "dtype", "backend"),
    [
        (16, 128, 1, torch.bfloat16, "triton"),
        (16, 128, 1, torch.float32, "pytorch"),
        (16, 128, 2, torch.bfloat16, "pytorch"),
        (16, 3, 1, torch.bfloat16, "pytorch"),
        (1, 128, 1, torch.bfloat16, "pytorch"),
    ],
)
def test_long_filters_in_groups_get_our_forward(pretend_gpu, groups, taps, stride, dtype, backend):
    pretend_gpu("sm_90")
    x, w = (leaf("meta", *own, dtype=dtype) for own in ((8, 768, 500), (768, 768 // groups, taps)))
    assert pullback.explain(functional.conv1d, x, w, stride=stride, groups=groups)[0].backend == backend


def test_float64_and_cpus_are_torchs():
    for dtype, reason in ((torch.float32, "the tensors are on the CPU"), (torch.float64, "the tensors are float64")):
        x, w = leaf("cpu", 1, 2, 4, dtype=dtype), leaf("cpu", 2, 1, 3, dtype=dtype)
        routes = pullback.explain(functional.conv1d, x, w, groups=2) + pullback.explain(functional.unfold, x, (2,))
        assert [(route.backend, route.refusals) for route in routes] == [("pytorch", {"triton": reason})] * 5


def test_a_dense_forward_needs_no_triton(kernel_device):
    x, w = torch.randn(1, 2, 4, device=kernel_device), torch.randn(3, 2, 3, device=kernel_device)
    with mock.patch("pullback.runtime.dispatch.has_triton", lambda: False):
        with mock.patch("pullback.ops.conv.dispatch.has_triton", lambda: False):
            y = functional.conv1d(x, w)
        torch.testing.assert_close(y, torch.nn.functional.conv1d(x, w))
        with pytest.raises(RuntimeError, match="need Triton"):
            pullback.conv_backward_data(y, w, (4,))


def test_an_override_forces_the_backend(kernel_device, without_cudnn):
    with DISPATCHER.override("pytorch"):
        assert not launches_of(check_convolution, kernel_device, (1, 2, 5), 2, (3,), groups=2)[1]
    with DISPATCHER.override("triton"), pytest.raises(NotImplementedError, match="depthwise layers only"):
        check_convolution(kernel_device, (1, 2, 5), 2, (3,))


def test_an_override_forces_the_config(kernel_device):
    from pullback.ops.conv.triton.heuristics import DepthwiseConfig, GemmConfig

    for config, check, groups, count in (
        (GemmConfig(32, 32, 16, 2, 1), check_dgrad, 1, 1),
        (DepthwiseConfig(64, 1, 1, 2, 2), check_convolution, 2, 3),
    ):
        with DISPATCHER.override("triton", lambda *_, config=config: config):
            _, launched = launches_of(check, kernel_device, (1, 2, 5, 4), 2, (3, 2), groups=groups)
        assert [arguments[-1] for name, arguments in launched if name not in HELPERS] == [config] * count

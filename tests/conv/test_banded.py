"""Wide depthwise filters on tensor cores."""

import math

import meta_launches
import pytest
import torch
from compile_only import compile_for
from conv_oracle import check_convolution, check_function
from tiers import OTHER_GPUS, sweep

import pullback
from pullback import functional
from pullback.ops.conv.call import PASSES, Convolution
from pullback.ops.conv.dispatch import DISPATCHER
from pullback.runtime.device import current_gpu

pytest.importorskip("triton")

BANDED = ["pullback_conv_banded", "pullback_conv_banded", "pullback_conv_banded_wgrad"]


def kernels_of(x, weight, **settings):
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    routes = pullback.explain(convolve, x.requires_grad_(), weight.requires_grad_(), groups=x.shape[1], **settings)
    return [name for route in routes for name in route.kernels]


# On a GPU the first two sizes grow, for small calls stay with the FMA kernels there.
@pytest.mark.parametrize(
    ("shape", "kernel_size", "padding"),
    [
        ((2, 2, 9, 14), (3, 13), (1, 6)),
        ((3, 2, 40), (11,), ((10, 0),)),
        ((1, 2, 3, 2, 21), (2, 3, 12), (1, (2, 0), (3, 15))),
        *sweep([(2, 2, 5, 24), (5, 31), (2, 15)], [(2, 2, 70), (15,), 0], [(2, 2, 4, 3), (1, 13), (0, 6)]),
    ],
    ids=str,
)
def test_the_result_and_every_gradient(kernel_device, shape, kernel_size, padding):
    shape = (600, 140, *shape[2:]) if kernel_device.type == "cuda" else shape
    x, weight = (
        torch.empty(own, dtype=torch.float16, device=kernel_device) for own in (shape, (shape[1], 1, *kernel_size))
    )
    assert kernels_of(x, weight, padding=padding) == BANDED
    last = (False, False, len(shape) == 4)
    check_convolution(kernel_device, shape, shape[1], kernel_size, 1, padding, 1, shape[1], last, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("last", [(True, True, True), *sweep([(True, False, False)])], ids=str)
@pytest.mark.parametrize(("sizes", "kernel_size"), [((3, 14), (2, 13)), *sweep([(2, 2, 21), (2, 1, 12)])], ids=str)
def test_channels_last_a_few_samples_at_a_time(kernel_device, sizes, kernel_size, last):
    from pullback.ops.conv.triton.heuristics import banded_config

    shape = (601, 140, *sizes) if kernel_device.type == "cuda" else (11, 2, *sizes)
    padding = [size // 2 for size in kernel_size]

    def config(operation, call):
        return banded_config(call, PASSES.index(operation), current_gpu())

    with DISPATCHER.override("triton", config):
        check_convolution(kernel_device, shape, shape[1], kernel_size, 1, padding, 1, shape[1], last, torch.float16)


def test_a_transposed_layer_on_a_misaligned_view(kernel_device):
    x, weight, bias = (torch.randn(own, device=kernel_device).half() for own in ((2, 2, 3, 18), (2, 1, 2, 11), (2,)))
    functions = (
        lambda *own, library=library: library.conv_transpose2d(*own, groups=2)
        for library in (functional, torch.nn.functional)
    )
    check_function(*functions, [x[..., 1:17], weight, bias])


def test_an_infinity_stays_in_its_sample_and_channel_and_does_not_vanish(kernel_device):
    shape = (64, 140, 4, 14) if kernel_device.type == "cuda" else (3, 2, 4, 14)
    x, weight = (torch.ones(own, dtype=torch.float16, device=kernel_device) for own in (shape, (shape[1], 1, 3, 13)))
    x[1, 0, 3, 0] = math.inf
    out = functional.conv2d(x, weight.requires_grad_(), padding=(1, 6), groups=shape[1])
    (dweight,) = torch.autograd.grad(out, weight, torch.ones_like(out))
    assert (~out.isfinite()).any((2, 3)).nonzero().tolist() == [[1, 0]] and not out[1, 0, 2:, :7].isfinite().any()
    assert (~dweight.isfinite()).any((1, 2, 3)).nonzero().tolist() == [[0]]


@pytest.mark.parametrize(
    ("shape", "taps", "changes", "count"),
    [
        ((64, 128, 56, 56), 31, {}, 3),
        ((64, 384, 14, 14), 13, {}, 3),
        ((64, 512, 400), 31, {}, 3),
        ((64, 16, 4000), 31, {}, 2),  # too few programs for wgrad
        ((2, 128, 56, 56), 31, {}, 1),  # the bands would outweigh the input
        ((128, 96, 56, 56), 7, {}, 0),
        ((64, 128, 56, 56), 31, {"dtype": torch.float32}, 0),
        ((64, 128, 56, 56), 31, {"memory_format": torch.channels_last}, 3),
        ((64, 384, 14, 14), 13, {"memory_format": torch.channels_last}, 0),  # its transposes would cost more
    ],
    ids=str,
)
def test_which_calls_take_them(pretend_gpu, shape, taps, changes, count):
    pretend_gpu("sm_90")
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta").to(**changes)
    names = kernels_of(x, x.new_empty(shape[1], 1, *[taps] * (x.ndim - 2)), padding=taps // 2)
    assert sum("banded" in name for name in names) == count


@pytest.mark.parametrize(
    ("shape", "taps", "chunk"), [((64, 128, 56, 56), 31, 22), ((32, 512, 14, 14), 27, 0), ((32, 1024, 7, 7), 13, 0)]
)
def test_wgrads_copies_and_sums_stay_within_the_inputs_size(shape, taps, chunk):
    from pullback.ops.conv.triton.heuristics import transposed_samples

    x, weight = (torch.empty(own, device="meta") for own in (shape, (shape[1], 1, taps, taps)))
    assert transposed_samples(Convolution(x, weight, x, None, (), shape[1]), None) == chunk


@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS[1:]])
@pytest.mark.parametrize(
    ("shape", "taps"), [((64, 128, 56, 56), 31), *sweep([(64, 384, 14, 14), 13], [(64, 512, 400), 31])], ids=str
)
def test_they_compile(target, shape, taps):
    options = {
        "weight": (shape[1], 1, *[taps] * (len(shape) - 2)),
        "padding": taps // 2,
        "groups": shape[1],
        "bias": True,
    }
    kernels = compile_for(target, meta_launches.convolution, shape=shape, channels_last=False, **options)
    assert ["banded" in kernel.name for kernel in kernels] == [True] * 5
    assert target != "sm_90" or not any(kernel.spilled_bytes for kernel in kernels)

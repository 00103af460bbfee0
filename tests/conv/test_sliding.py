"""Depthwise layers with a sliding window, and their backward in one pass."""

import math
import random

import meta_launches
import pytest
import torch
from compile_only import compile_for
from conv.launches import launches_of
from conv_oracle import check_convolution, check_function, laid_out
from tiers import OTHER_GPUS, sweep

from pullback import functional
from pullback.ops.conv.dispatch import DISPATCHER

pytest.importorskip("triton")

LAST, FIRST = (True, False, True), (False, False, False)


@pytest.fixture
def device(kernel_device):
    with DISPATCHER.override("triton", meta_launches.sliding()):
        yield kernel_device


def leaves(device, shape, *kernel_size):
    x = laid_out(torch.randn(shape, device=device), True)
    return [
        own.requires_grad_()
        for own in (x, x.new_empty(shape[1], 1, *kernel_size).normal_(), x.new_empty(shape[1]).normal_())
    ]


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride", "padding"),
    [
        ((2, 6, 5, 6), (3, 3), 1, 1),
        ((2, 4, 7, 6), (3, 2), 2, ((0, 1), 1)),
        ((3, 5, 20), (4,), 1, ((3, 0),)),
        *sweep(
            [(2, 10, 9, 9), (7, 7), 1, 3],
            [(2, 8, 9, 11), (5, 5), 2, 2],
            [(2, 4, 3, 4, 5), (3, 3, 3), (1, 2, 2), 1],
            [(1, 2, 3, 2), (2, 1), 1, (5, 9)],  # some outputs read only padding
            [(1, 2, 12, 11), (1, 2), (3, 4), 0],  # some inputs are in no window
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("last", [LAST, *sweep([FIRST])], ids=["last", "first"])
def test_the_result_and_every_gradient(device, shape, kernel_size, stride, padding, last):
    check_convolution(device, shape, shape[1], kernel_size, stride, padding, 1, shape[1], last, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(4), *sweep(*range(4, 32))])
def test_random_geometries_and_configs(kernel_device, seed):
    pick = random.Random(seed).choice
    rank, last = pick([1, 2, 2, 3]), [pick([False, True]) for _ in range(3)]
    channels = pick([2, 3, 8, 20] if last[0] else [2, 3])
    kernel_size, stride, dilation = ([pick(own) for _ in range(rank)] for own in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2]))
    padding = [(pick([0, 1, 4]), pick([0, 2])) for _ in range(rank)]
    shape = pick([1, 3]), channels, pick([5, 6, 31 if rank < 3 else 7]), *(pick([5, 9]) for _ in range(rank - 1))
    dtype = pick([torch.float16, torch.float32])

    def config(*arguments):
        """With few patches and programs, each program takes several work tiles."""
        own = meta_launches.sliding(seed)(*arguments)
        return own._replace(patches=8, occupancy=1) if seed % 2 and hasattr(own, "patches") else own

    with DISPATCHER.override("triton", config):
        check_convolution(kernel_device, shape, channels, kernel_size, stride, padding, dilation, channels, last, dtype)


@pytest.mark.real_plans
def test_a_step_is_three_launches(device):
    tensors = leaves(device, (1, 4, 3, 3), 2, 2)

    def step():
        out = functional.conv2d(*tensors, groups=4)
        return torch.autograd.grad(out, tensors, out.detach())

    names = [name for name, _ in launches_of(step)[1]]
    assert names == ["pullback_conv_sliding", "pullback_conv_sliding", "pullback_conv_depthwise_wgrad_sum"]
    torch.testing.assert_close(step(), step(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", range(3))
def test_each_gradient_is_the_same_without_another(device, frozen):
    tensors = leaves(device, (1, 4, 6, 3), 3, 2)
    out = functional.conv2d(*tensors, padding=1, groups=4)
    expected = list(torch.autograd.grad(out, tensors, dout := out.detach()))
    del expected[frozen]
    tensors[frozen].requires_grad_(False)
    out = functional.conv2d(*tensors, padding=1, groups=4)
    torch.testing.assert_close(list(torch.autograd.grad(out, [x for x in tensors if x.requires_grad], dout)), expected)


@pytest.mark.slow
def test_a_transposed_layer_on_a_misaligned_view(device):
    x, weight, bias = (own.detach() for own in leaves(device, (2, 9, 4, 5), 3, 3))
    functions = (
        lambda *own, library=library: library.conv_transpose2d(*own, stride=2, groups=8)
        for library in (functional, torch.nn.functional)
    )
    check_function(*functions, [x[:, 1:], weight[1:].mT, bias[1:]], gradient_is_last=True)


@pytest.mark.slow
def test_an_infinity_reaches_only_its_windows(device):
    x, weight, bias = leaves(device, (2, 4, 12, 5), 3, 3)
    dout = torch.ones_like(x)
    dout[1, 2, 6, 0] = math.inf
    dx, *others = torch.autograd.grad(functional.conv2d(x, weight, bias, padding=1, groups=4), (x, weight, bias), dout)
    assert (~dx.isfinite()).nonzero().tolist() == [[1, 2, row, column] for row in (5, 6, 7) for column in (0, 1)]
    assert all((~own.isfinite()).reshape(4, -1).any(1).tolist() == [False, False, True, False] for own in others)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "taps", "stride"),
    [((16, 96, 56, 56), 7, 1), ((16, 96, 112, 112), 3, 2), ((64, 672, 14, 14), 5, 1), ((2, 108, 16, 28, 28), 3, 1)],
    ids=str,
)
@pytest.mark.parametrize("last", [LAST, FIRST], ids=["last", "first"])
def test_real_sizes(device, shape, taps, stride, last):
    kernel_size = [taps] * (len(shape) - 2)
    check_convolution(device, shape, shape[1], kernel_size, stride, taps // 2, 1, shape[1], last, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "shape", "taps", "stride"),
    [
        ("sm_90", (128, 96, 112, 112), 3, 2),
        *sweep(["sm_90", (128, 384, 14, 14), 7, 1], ["sm_90", (16, 108, 16, 28, 28), 3, 1]),
        *sweep(*([own.values[0], (128, 144, 56, 56), 3, 1] for own in OTHER_GPUS)),
    ],
    ids=str,
)
@pytest.mark.parametrize("last", [True, *sweep(False)])
def test_it_compiles_and_barely_spills(target, shape, taps, stride, last):
    layer = {"shape": shape, "kernel_size": taps, "stride": stride, "channels_last": last}
    kernels = compile_for(target, meta_launches.sliding_layer, **layer)
    assert len(kernels) == 3 and kernels[0].shared_memory == 0
    assert target != "sm_90" or all(own.spilled_bytes <= 128 for own in kernels), kernels

"""Every form of every kernel, seeded sweeps, and torch's own samples, against float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from conv_oracle import check_convolution, check_dgrad, check_function, laid_out, padded_conv

from pullback import functional
from pullback.coords._index import Index, Trace
from pullback.ops.conv.dispatch import DISPATCHER
from pullback.ops.conv.geometry import Axis, Polyphase, SubPixel
from pullback.ops.conv.memory_format import is_channels_last

FORMS = {
    "phases": ((2, 24, 5, 6), 40, (3, 3), 2, 1),
    "phases without taps": ((1, 32, 7, 4), 16, (2, 1), (4, 2), 0, (2, 1)),
    "few channels, so sub-pixel": ((2, 3, 9, 10), 16, (5, 5), 2, 2),
    "patches": ((2, 3, 8, 8), 24, (4, 4), 4),
    "odd stride": ((1, 8, 20), 8, (7,), 3, ((2, 3),)),
    "pointwise": ((2, 24, 4, 4), 16, (1, 1)),
    "merged groups": ((1, 16, 4, 5), 32, (3, 2), 1, 1, 1, 8),
    "channel multiplier": ((1, 3, 6), 6, (3,), 2, 1, 2, 3),
    "transposed in chunks": ((5, 2, 9), 8, (3,), 1, 1),
    "volume": ((1, 4, 4, 3, 5), 8, (2, 3, 2), (2, 1, 2), (1, (0, 2), 0)),
    "weight copied in thin tiles": ((1, 136, 30), 8, (8,), 3, ((5, 0),), 3),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_dgrad(device, form, last):
    assert is_channels_last(check_dgrad(device, *FORMS[form], last=last, dtype=torch.float16)) == last


MIRRORED = {
    "long, in groups": ((2, 6, 37), 10, (34,), 1, 17, 1, 2),
    "padded past the filter": ((1, 8, 5, 4), 4, (2, 3), 1, ((4, 0), (1, 5)), (2, 1)),
    "merged groups": ((1, 16, 3, 2, 4), 8, (2, 1, 3), 1, 0, 1, 4),
}


@pytest.mark.parametrize("last", [(False, True, False), (True, False, True)])
@pytest.mark.parametrize("form", MIRRORED)
def test_fprop_as_a_dgrad(kernel_device, form, last):
    with DISPATCHER.override("triton", strict=False):
        check_convolution(kernel_device, *MIRRORED[form], last=last, dtype=torch.float16)


DEPTHWISE = {
    "usual": ((2, 6, 9, 7), (3, 3), 1, 1, 1),
    "strided": ((1, 8, 9, 8), (3, 4), (2, 3), ((0, 2), 1), (1, 2)),
    "line": ((2, 4, 19), (5,), 2, 2, 2),
    "volume": ((1, 2, 4, 5, 3), (2, 3, 2), (2, 1, 1), 1, (1, 2, 1)),
    "too tall to unroll": ((1, 2, 36, 2), (33, 1), (9, 1), (4, 0), 1),
}


@pytest.mark.parametrize("last", [(False, False, True), (True, True, False)])
@pytest.mark.parametrize("form", DEPTHWISE)
def test_depthwise(device, form, last):
    shape, *rest = DEPTHWISE[form]
    check_convolution(device, shape, shape[1], *rest, groups=shape[1], last=last)


def draw_geometry(draw):
    rank = draw.randint(1, 3)
    most = 4 if rank < 3 else 2
    kernel_size, stride, dilation = ([draw.randint(1, limit) for _ in range(rank)] for limit in (most, most, most - 1))
    padding = [(draw.randint(0, most - 1), draw.randint(0, most - 1)) for _ in range(rank)]
    least = [max((n - 1) * d + 1 - sum(sides), 1) for n, d, sides in zip(kernel_size, dilation, padding, strict=True)]
    return [size + draw.randint(0, most + 1) for size in least], kernel_size, stride, padding, dilation


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(device, seed):
    draw = random.Random(seed)
    sizes, *geometry = draw_geometry(draw)
    groups, channels, filters = draw.choice(
        [(1, 3, 4), (1, 20, 18), (2, 2, 3), (4, 2, 8), (5, 1, 1), (8, 1, 1), (2, 1, 2)]
    )
    last, dtype = [draw.random() < 0.5 for _ in range(3)], draw.choice([torch.float32, torch.float16, torch.bfloat16])
    shape = (draw.randint(1, 3), groups * channels, *sizes)
    if channels == filters == 1:
        check_convolution(device, shape, groups, *geometry, groups, last, dtype)
    else:
        check_dgrad(device, shape, groups * filters, *geometry, groups, last[0], dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_unfold_and_its_fold(device, seed):
    draw = random.Random(seed)
    sizes, kernel_size, stride, padding, dilation = draw_geometry(draw)
    if seed % 4 == 0:
        stride, dilation = kernel_size, [1] * len(kernel_size)
        sizes, padding = [3 * n - 1 for n in kernel_size], [(draw.randint(0, 1), 0) for _ in kernel_size]
    x = laid_out(torch.randn(2, 3, *sizes, device=device, dtype=draw.choice([torch.float32, torch.float16])), seed % 2)

    def torchs(x):
        picks = (
            torch.eye(math.prod(kernel_size), dtype=x.dtype)
            .view(-1, 1, *kernel_size)
            .repeat(3, *[1] * (len(kernel_size) + 1))
        )
        return padded_conv(x, picks, None, stride, padding, dilation, 3).flatten(2)

    check_function(lambda x: functional.unfold(x, kernel_size, dilation, padding, stride), torchs, [x])


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("dilation", [1, 2, 3, 4])
def test_sub_pixel_and_polyphase_invert_the_geometry(stride, dilation):
    def valid(find, *numbers):
        trace = Trace(())
        found = find(trace, *(Index({}, number) for number in numbers))
        return None if trace.checks else found.constant

    for kernel_size in range(1, 5):
        for left in range(6):
            axis, everywhere = Axis(7, 5, kernel_size, stride, dilation, left), range(-20, 20)
            expected = sorted((axis.input_index(at, tap), at, tap) for at in everywhere for tap in range(kernel_size))
            phases = Polyphase(axis)
            solutions = [
                [
                    (
                        valid(phases.input_index, cell, phase),
                        valid(phases.output_index, cell, phase, step),
                        phases.tap(phase, step),
                    )
                    for cell in range(phases.cells)
                    for phase in range(phases.period)
                    for step in range(len(range(phase, kernel_size, phases.period)))
                ]
            ]
            for split in (SubPixel.of(axis), SubPixel.of(axis, 2)):
                places = [
                    (c, s, r) for c in range(split.cells) for s in range(split.cell_size) for r in range(split.steps)
                ]
                solutions.append(
                    [(split.input_index(c, s), split.output_index(c, r), valid(split.tap, s, r)) for c, s, r in places]
                )
            for found in solutions:
                inside = sorted(x for x in found if 0 <= x[0] < 7 and x[2] is not None)
                assert inside == [x for x in expected if 0 <= x[0] < 7]


def bind(function, others, options):
    return lambda *tensors: function(*tensors, *others, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize(
    "name", [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)] + ["unfold"]
)
def test_torchs_own_samples(device, name, share, request):
    if "interpreter" in request.node.name:
        pytest.skip("a sample can take the interpreter minutes")
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    operator = next(op for op in op_db if op.name == f"nn.functional.{name}")
    samples = list(operator.sample_inputs("cpu", torch.float32))[share::4]
    assert samples
    for sample in samples:
        tensors = [x.to(device) for x in (sample.input, *sample.args) if torch.is_tensor(x)]
        others = sample.args[len(tensors) - 1 :]
        check_function(*(bind(getattr(library, name), others, sample.kwargs) for library in (functional, F)), tensors)

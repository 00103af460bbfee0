"""Random convolutions, transposed convolutions, folds and unfolds."""

import math

import torch
import torch.nn.functional as F
from conv_oracle import check_dgrad, check_function, padded_conv, sides_of
from oracle import assert_accurate
from stress.draws import MEMORY

from pullback import functional

FORMS = ["backward-data", "depthwise", "transposed", "unfold", "backward-data"]
FORMS += ["transposed depthwise", "transposed", "fold", "dense", "depthwise"]
MEMORY_FORMATS = [*MEMORY, *["channels last"] * 5]
# Groups, and the channels and filters of each.
LAYERS = [(1, 3, 16), (1, 20, 18), (1, 32, 32), (2, 2, 3), (4, 2, 8), (8, 4, 4), (3, 1, 2)]
WIDE_LAYERS = [(1, 64, 64), (1, 136, 40), (2, 48, 72)]


def check(draws):
    form, rank = draws.in_turn("form", FORMS), draws.fixed("rank", [1, 2, 2, 3])
    most = draws.sized([5, 3, 2], [9, 5, 3])[rank - 1]

    def per_axis(name, choices):
        return [draws.fixed(f"{name} {axis}", choices) for axis in range(rank)]

    kernel_size, stride = per_axis("taps", range(1, most + 1)), per_axis("stride", [1, *range(1, min(most, 4) + 1)])
    dilation = per_axis("dilation", [1, 1, 2, 3][: most + 1])
    padding = list(zip(per_axis("left", range(most)), per_axis("right", range(most)), strict=True))
    if draws.flag("patches", 8):
        stride, dilation, padding = kernel_size, [1] * rank, [(0, 0)] * rank
    spans = [(n - 1) * d + 1 - sum(sides) for n, d, sides in zip(kernel_size, dilation, padding, strict=True)]
    if "transposed" in form:  # long enough to leave an output
        spans = [-((span - 1) // step) + 1 for span, step in zip(spans, stride, strict=True)]
    sizes = [draw_size(draws, axis, rank, max(span, 1), stride[axis]) for axis, span in enumerate(spans)]

    batch, dtype = draws.batch(), torch.float32 if form == "dense" else draws.dtype()
    if "fold" in form:
        shape = (batch, draws.fixed("channels", draws.sized([1, 3], [1, 3, 8])), *sizes)
        return check_columns(draws, form, shape, dtype, kernel_size, stride, padding, dilation)
    if "depthwise" in form:
        groups, channels, filters = draws.fixed("channels", draws.sized([2, 5, 8], [2, 5, 8, 32, 40, 64])), 1, 1
    else:
        groups, channels, filters = draws.fixed("layer", draws.sized(LAYERS, LAYERS + WIDE_LAYERS))
    shape, last = (batch, groups * channels, *sizes), draws.flag("gradient is channels-last")
    if form == "backward-data":
        check_dgrad(draws.device, shape, groups * filters, kernel_size, stride, padding, dilation, groups, last, dtype)
        return

    if "transposed" in form:
        weight = (groups * channels, filters, *kernel_size)
        extra = [draws.fixed(f"output padding {n}", range(max(stride[n], dilation[n]))) for n in range(rank)]
        settings = stride, padding, extra, groups, dilation
        function, reference = getattr(functional, f"conv_transpose{rank}d"), padded_conv_transpose
    else:
        weight, settings = (groups * filters, channels, *kernel_size), (stride, padding, dilation, groups)
        function, reference = getattr(functional, f"conv{rank}d"), padded_conv
    tensors = [
        draws.normal("input", shape, dtype, MEMORY_FORMATS),
        draws.normal("weight", weight, dtype, MEMORY_FORMATS),
    ]
    if draws.flag("has a bias"):
        tensors.append(draws.normal("bias", [groups * filters], dtype))

    def ours(x, w, bias=None):
        return function(x, w, bias, *settings)

    def torchs(x, w, bias=None):
        # On a CPU, torch's weight gradient is wrong for some strides of axes of size 1.
        return reference(*(own.clone(memory_format=torch.contiguous_format) for own in (x, w)), bias, *settings)

    if form == "transposed" and dtype != torch.float32:  # its gradients are torch's, which may sum in 16 bits
        plain, exact = (torchs(*(x.to("cpu", own) for x in tensors)) for own in (torch.float32, torch.float64))
        assert_accurate("result", ours(*tensors).cpu(), plain.to(dtype), exact)
    else:
        check_function(ours, torchs, tensors, last)


def draw_size(draws, axis, rank, least, stride):
    """Whether the last window ends with the input decides which bounds are checked, so a kind keeps that."""
    steps = draws.sized([12, 3, 2], [200, 12, 4])[rank - 1]
    first = least + draws.fixed(f"spare pixels {axis}", range(stride))
    return draws.free(f"size {axis}", range(first, first + steps * stride, stride))


def padded_conv_transpose(x, w, bias, stride, padding, extra, groups, dilation):
    rank = len(stride)
    whole = getattr(F, f"conv_transpose{rank}d")(x, w, None, stride, 0, 0, groups, dilation)
    whole = F.pad(whole, sides_of([(0, n) for n in extra], rank))
    y = F.pad(whole, [-side for side in sides_of(padding, rank)])
    return y if bias is None else y + bias.view(-1, *[1] * rank)


def check_columns(draws, form, shape, dtype, kernel_size, stride, padding, dilation):
    windows, channels = (kernel_size, dilation, padding, stride), shape[1]

    def unfold(x):
        picks = torch.eye(math.prod(kernel_size), dtype=x.dtype).repeat(channels, 1).view(-1, 1, *kernel_size)
        return padded_conv(x, picks, None, stride, padding, dilation, channels).flatten(2)

    def fold(columns):
        return torch.autograd.functional.vjp(unfold, columns.new_zeros(shape), columns, create_graph=True)[1]

    if form == "unfold":
        check_function(
            lambda x: functional.unfold(x, *windows), unfold, [draws.normal("input", shape, dtype, MEMORY_FORMATS)]
        )
    else:
        columns = draws.normal("columns", unfold(torch.zeros(shape)).shape, dtype)
        check_function(lambda x: functional.fold(x, shape[2:], *windows), fold, [columns])

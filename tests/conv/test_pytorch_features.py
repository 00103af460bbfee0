"""Convolutions under the rest of PyTorch; and the modules."""

import copy
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerated import passes
from conv_oracle import laid_out
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import pullback
from pullback import functional
from pullback.runtime.listing import Listing

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("groups", [1, 2])
def test_first_and_second_derivatives(device, groups):
    shapes = (1, 2, 3, 4), (2, 2 // groups, 2, 3), (2,)
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]

    def chain(x, w, bias):
        y = functional.conv2d(x, w, bias, (1, 2), ((1, 0), 2), (2, 1), groups)
        y = functional.fold(functional.unfold(y, 2, padding=((0, 1), 0)).sin(), y.shape[2:], 2, padding=((0, 1), 0))
        return functional.conv_transpose2d(y, w, bias, 2, (0, (1, 2)), 1, groups)

    assert torch.autograd.gradcheck(chain, leaves, fast_mode=True, nondet_tol=1e-9)
    assert torch.autograd.gradgradcheck(chain, leaves, fast_mode=True, nondet_tol=1e-9)


def test_gradient_penalty(device):
    shapes = (2, 2, 6, 6), (3, 2, 3, 3), (3, 1, 2, 2)
    x, dense, depthwise = leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def penalty_gradients(conv):
        score = conv(conv(x, dense, None, 2, 1).tanh(), depthwise, groups=3).sum()
        return torch.autograd.grad(torch.autograd.grad(score, x, create_graph=True)[0].square().sum(), leaves)

    torch.testing.assert_close(penalty_gradients(functional.conv2d), penalty_gradients(F.conv2d), rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_compiled_once_for_any_size(device):
    shapes = (4, 1, 3, 3), (4, 6, 2, 2)
    depthwise, up = weights = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def network(library, x):
        y = library.conv_transpose2d(library.conv2d(x, depthwise, padding=1, groups=4), up, stride=2)
        return library.fold(library.unfold(y, 2), y.shape[2:], 2)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x: network(functional, x), fullgraph=True, backend=counter)
    for shape in ((2, 4, 3, 5), (3, 4, 6, 2)):
        x = laid_out(torch.randn(shape, device=device), True).requires_grad_()
        for axis in (0, 2, 3):
            torch._dynamo.mark_dynamic(x, axis)
        results = [(y, *torch.autograd.grad(y.square().sum(), (x, *weights))) for y in (compiled(x), network(F, x))]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)
    assert counter.frame_count == 1


def test_autocast(device):
    x, w = torch.randn(1, 2, 4, 4, device=device), torch.randn(2, 1, 3, 3, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = (library.conv2d(x, w, groups=2) for library in (functional, F))
    torch.testing.assert_close(ours, theirs)
    assert torch.autograd.grad(ours.sum(), w)[0].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "taps", "last"), [((2, 5, 6, 7), (3, 2), True), ((3, 40, 9), (3,), False), ((40, 2, 24), (11,), False)]
)
@pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])
def test_a_depthwise_layer_rounds_its_float32_weights_as_autocast_does(kernel_device, shape, taps, last, twice):
    channels, convolve = shape[1], getattr(functional, f"conv{len(taps)}d")
    x = laid_out(torch.randn(shape, device=kernel_device), last).requires_grad_()
    w, b = (torch.randn(own, device=kernel_device, requires_grad=True) for own in ((channels, 1, *taps), channels))
    with torch.autocast(kernel_device.type, torch.float16):
        ours = convolve(x, w, b, groups=channels)
    cast = convolve(x.half(), w.half(), b.half(), groups=channels)
    assert torch.equal(ours, cast)

    dy = torch.randn_like(cast)
    found, expected = (torch.autograd.grad(y, (x, w, b), dy, create_graph=twice) for y in (ours, cast))
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1].half(), expected[1].half())
    torch.testing.assert_close(found[2].half(), dy.double().sum((0, *range(2, dy.ndim))).half())
    if twice:
        assert torch.equal(*(torch.autograd.grad(own[0].sum(), w)[0] for own in (found, expected)))


@pytest.mark.real_plans
def test_a_warm_depthwise_step_needs_no_operator_of_torchs(kernel_device):
    layer = pullback.nn.Conv2d(4, 4, 3, groups=4, device=kernel_device)
    x = torch.randn(2, 4, 5, 5, device=kernel_device, dtype=torch.float16, requires_grad=True)
    dy = torch.randn(2, 4, 3, 3, device=kernel_device, dtype=torch.float16)
    with mock.patch.object(Listing, "compile", autospec=True, side_effect=Listing.compile) as compiled:
        with torch.autocast(kernel_device.type, torch.float16):
            y = layer(x)
        with torch.no_grad():
            gradients = y.grad_fn.apply(dy)[1:]  # autograd would cast them to their tensors' dtypes
    names = {name for own in compiled.call_args_list for name in Listing.compile(*own.args).__code__.co_names}
    assert compiled.call_count == 2 and not [name for name in names if re.fullmatch(r"(to|sum|copy_)_\d+", name)]
    assert [own.dtype for own in gradients] == [x.dtype, layer.weight.dtype, layer.bias.dtype]


@pytest.mark.parametrize(("data", "weight"), [(False, False), (True, False), (False, True)])
def test_memory_format_is_torchs(data, weight):
    x, w = laid_out(torch.randn(2, 3, 5, 5), data), laid_out(torch.randn(3, 3, 2, 2), weight)
    for name in ("conv2d", "conv_transpose2d"):
        assert getattr(functional, name)(x, w).stride() == getattr(F, name)(x, w).stride()
    assert functional.conv1d(x[:, :, 0], w[:, :, 0]).is_contiguous()


@pytest.mark.parametrize(
    ("name", "options", "call"),
    [
        ("Conv1d", {"padding": "same", "padding_mode": "circular"}, {}),
        ("Conv2d", {"padding": (1, 2), "padding_mode": "reflect", "groups": 2}, {}),
        ("Conv3d", {"padding": "same", "bias": False}, {}),
        ("ConvTranspose1d", {"stride": 3, "padding": 1}, {"output_size": [10]}),
        ("ConvTranspose2d", {"stride": 2, "output_padding": 1}, {}),
        ("ConvTranspose3d", {"groups": 2}, {}),
    ],
)
def test_modules_load_torchs(name, options, call):
    theirs, ours = (getattr(library, name)(2, 4, 2, **options) for library in (nn, pullback.nn))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(1, 2, *[4] * int(name[-2]))
    for given in (x, x[0]):
        torch.testing.assert_close(ours(given, **call), theirs(given, **call))


def test_modules_take_uneven_padding():
    x, padding = torch.randn(1, 2, 5), ((2, 1),)
    for mode in ("zeros", "replicate"):
        layer = pullback.nn.Conv1d(2, 2, 3, padding=padding, padding_mode=mode)
        padded = F.pad(x, (2, 1), mode.replace("zeros", "constant"))
        torch.testing.assert_close(layer(x), F.conv1d(padded, layer.weight, layer.bias))
    up = pullback.nn.ConvTranspose1d(2, 2, 3, stride=2, padding=padding)
    torch.testing.assert_close(up(x, output_size=[9]), F.conv_transpose1d(x, up.weight, up.bias, 2)[..., 2:])


def test_swap_reports_what_it_swapped():
    class Custom(nn.Conv2d):
        pass

    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 64, 3, groups=8),
        Custom(64, 64, 3, groups=64),
        nn.ConvTranspose2d(64, 64, 2, 2),
        nn.ConvTranspose2d(64, 3, 4, 2),
    )
    plain, parameters, x = copy.deepcopy(model), list(model.parameters()), torch.randn(1, 3, 10, 10)
    report = pullback.nn.swap_convolutions(model)
    assert report == {
        "1": "depthwise",
        "2": "narrow groups",
        "3": "depthwise",
        "5": "transposed, with few output channels",
    }
    with passes() as seen:
        model(x)
    assert len(seen) == 4
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(copy.deepcopy(model)(x), plain(x))
    assert pullback.nn.swap_convolutions(model) == {}


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_forward_mode_and_per_sample_gradients(name):
    primals = tuple(torch.randn(shape, dtype=torch.float64) for shape in ((3, 4, 5, 5), (4, 2, 2, 2), (4,)))
    tangents, results = tuple(map(torch.randn_like, primals)), []
    for library in (functional, torch.nn.functional):

        def layer(x, w, bias, library=library):
            y = getattr(library, name)(x, w, bias, groups=2).sin()
            return library.fold(library.unfold(y, 2).sin(), y.shape[-2:], 2)

        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            dual = layer(torch.autograd.forward_ad.make_dual(primals[0], tangents[0]), *primals[1:])
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        gradient = torch.func.grad(lambda x, *rest: layer(x[None], *rest).square().sum(), argnums=(0, 1, 2))
        per_sample = torch.func.vmap(gradient, in_dims=(0, None, None))(*primals)
        results.append((torch.func.jvp(layer, primals, tangents), tangent, per_sample))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_swap_keeps_parametrizations(norm):
    plain = getattr(torch.nn.utils.parametrizations, norm)(torch.nn.ConvTranspose1d(4, 2, 4, stride=2))
    swapped, x = copy.deepcopy(plain), torch.randn(2, 4, 5)
    assert list(pullback.nn.swap_convolutions(swapped)) == [""]
    torch.testing.assert_close(swapped.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(swapped(x), plain(x))
    with passes() as seen:
        torch.nn.utils.parametrize.remove_parametrizations(swapped, "weight")(x)
    assert len(seen) == 1

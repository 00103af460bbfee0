"""`torch.func`, forward mode and higher derivatives of the block-sparse operators, convolutions and lookups.

Each is compared with torch's operators in float64, under the same transform. Attention's are in its own folder.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import mask_of
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, jvp, vmap

import pullback
from pullback import BlockLayout, coords, functional
from pullback.nn import EmbeddingTables, Table
from pullback.ops.conv import dispatch as conv_dispatch
from pullback.ops.sparse import ops as sparse_ops
from pullback.runtime.plan import launches_on

# The other modes of plans install hooks that `torch.func` refuses.
pytestmark = [pytest.mark.real_plans, pytest.mark.filterwarnings("error:There is a performance drop")]

LAYOUT = BlockLayout([[1, 0], [1, 1]], 16)
BLOCKS, ROWS = (2, 3, 16, 16), (2, 1, 32, 3)


class Pair(NamedTuple):
    ours: Callable
    plain: Callable
    shapes: list[tuple[int, ...]]

    def draw(self, device, *batch):
        return tuple(torch.randn(*batch, *shape, device=device, dtype=dtype_on(device)) / 2 for shape in self.shapes)

    def check(self, transformed, *inputs):
        exact = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, inputs)
        found, expected = transformed(self.ours)(*inputs), transformed(self.plain)(*exact)
        for own, other in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
            size = other.detach().abs().max().clamp(min=1)  # float32's tolerance is for numbers near 1
            torch.testing.assert_close(own / size, (other / size).to(own.dtype))


def dtype_on(device):
    return torch.float32 if launches_on(device) else torch.float64


def dense(x):
    first, second, third = x.unbind(1)
    return torch.cat((torch.cat((first, first * 0), -1), torch.cat((second, third), -1)), -2)[:, None]


def blocks(x):
    return torch.stack((x[:, 0, :16, :16], x[:, 0, 16:, :16], x[:, 0, 16:, 16:]), 1)


def kept(key):
    return (key < 0.5) | (torch.arange(32, device=key.device) == 0)


def softmax(x, key, pair, stored):
    layout = BlockLayout([[1, 0], [1, 1]], 16)  # a transform wraps the tensors that are made within it
    return pullback.sparse_softmax(x, layout, scale=0.7, bias=(stored, key, pair), mask=kept(key), causal=True)


def plain_softmax(x, key, pair, stored):
    scores = dense(0.7 * x + stored) + key + pair
    return blocks(scores.where(mask_of(LAYOUT, x.device).tril() & kept(key), -math.inf).softmax(-1))


def of_library(function, *shapes):
    return Pair(lambda *own: function(functional, *own), lambda *own: function(F, *own), shapes)


IDS, OFFSETS = [0, 2, 2, 1, 3, 3, 0], [0, 3, 3, 4, 7]
TABLES = EmbeddingTables({"a": Table(3, 4), "b": Table(4, 2, "mean")}, device="meta")


def look_up(a, b, weights):
    batch = (torch.tensor(own, device=a.device) for own in (IDS, OFFSETS))
    return functional_call(TABLES, {"a.weight": a, "b.weight": b}, (*batch, weights))


def plain_look_up(a, b, weights):
    def bag(table, start, end):
        return (table[torch.tensor(IDS, device=a.device)[start:end]] * weights[start:end, None]).sum(0)

    spans = list(itertools.pairwise(OFFSETS))
    sums, means = [bag(a, *own) for own in spans[:2]], [bag(b, start, end) / (end - start) for start, end in spans[2:]]
    return torch.cat((torch.stack(sums), torch.stack(means)), 1)


VIEW = coords.View((2, 3)).transform(coords.PassThrough(), coords.Pad(1, 0)).permute(1, 0).transform(coords.Merge(2))
PAIRS = {
    "softmax": Pair(softmax, plain_softmax, [BLOCKS, (2, 1, 1, 32), (32, 32), BLOCKS[1:]]),
    "sdd": Pair(
        lambda a, b: pullback.sparse_matmul(a, b, LAYOUT, "sdd", trans_b=True),
        lambda a, b: blocks(a @ b.mT),
        [ROWS, (1, *ROWS[1:])],
    ),
    "dds": Pair(
        lambda a, b: pullback.sparse_matmul(a, b, LAYOUT, "dds", trans_a=True),
        lambda a, b: a.mT @ dense(b),
        [ROWS, BLOCKS],
    ),
    "grouped": of_library(lambda f, *own: f.conv2d(*own, 2, 1, 1, 2), (2, 4, 4, 3), (6, 2, 2, 2), (6,)),
    "depthwise": of_library(lambda f, *own: f.conv1d(*own, groups=2), (2, 2, 5), (2, 1, 3), (2,)),
    "transposed": of_library(lambda f, *own: f.conv_transpose1d(*own, 2, 1), (2, 3, 4), (3, 2, 3), (2,)),
    "fold": of_library(lambda f, x: f.fold(f.unfold(x, 2).sin(), (3, 4), 2), (2, 2, 3, 4)),
    "gather": Pair(lambda x: coords.gather(x, VIEW), lambda x: F.pad(x, (1, 0)).T.flatten(), [(2, 3)]),
    "lookup": Pair(look_up, plain_look_up, [(3, 4), (4, 2), (7,)]),
}


@pytest.fixture(params=PAIRS)
def pair(request):
    return PAIRS[request.param]


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def gradient_of(function, count):
    return grad(loss_of(function), tuple(range(count)))


def test_per_example_gradients(device, pair):
    """With each tensor mapped alone, and all. Interpreted kernels are slow, and get only the first alone."""
    count = len(pair.shapes)
    for mapped in {*[(place,) for place in range(count if dtype_on(device) == torch.float64 else 1)], (*range(count),)}:
        inputs = [x.movedim(0, -1) if place in mapped else x[0] for place, x in enumerate(pair.draw(device, 2))]
        axes = tuple(-1 if place in mapped else None for place in range(count))
        pair.check(lambda function, axes=axes: vmap(gradient_of(function, count), axes), *inputs)


@pytest.mark.parametrize(
    ("name", "module", "passes"), [("softmax", sparse_ops, 2), ("sdd", sparse_ops, 3), ("grouped", conv_dispatch, 3)]
)
def test_a_map_makes_one_call_of_each_pass(name, module, passes):
    pair = PAIRS[name]
    with mock.patch.object(module, "run", wraps=module.run) as run:
        vmap(vmap(gradient_of(pair.ours, len(pair.shapes))))(*pair.draw(torch.device("cpu"), 2, 3))
    assert run.call_count == passes


def test_a_plain_backward_through_a_map(pair):
    def transformed(function):
        def step(*inputs):
            leaves = [x.detach().requires_grad_() for x in inputs]
            mapped = function if pair is PAIRS["softmax"] else lambda *own: function(*own).relu_()
            return torch.autograd.grad(vmap(mapped, (0, *[None] * (len(leaves) - 1)))(*leaves).sin().sum(), leaves)

        return step

    cpu = torch.device("cpu")
    pair.check(transformed, pair.draw(cpu, 3)[0], *pair.draw(cpu)[1:])


def test_jvp(device, pair):
    pair.check(lambda function: lambda *own: jvp(function, *own), pair.draw(device), pair.draw(device))


def test_forward_mode_with_one_dual(pair):
    def transformed(function):
        def tangent(direction, *inputs):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(function(*inputs[:-1], forward_ad.make_dual(inputs[-1], direction)))[1]

        return tangent

    inputs = pair.draw(torch.device("cpu"))
    pair.check(transformed, torch.randn_like(inputs[-1]), *inputs)


def along(function, directions):
    return lambda *inputs: jvp(function, inputs, directions)[1]


@pytest.mark.parametrize("order", ["forward-forward", "forward-reverse", "reverse-forward", "jacobian"])
def test_nested_transforms(pair, order):
    count, cpu = len(pair.shapes), torch.device("cpu")
    first, second = pair.draw(cpu), pair.draw(cpu)
    transformed = {
        "forward-forward": lambda function: along(along(function, first), second),
        "forward-reverse": lambda function: along(gradient_of(function, count), first),
        "reverse-forward": lambda function: gradient_of(along(function, first), count),
        "jacobian": lambda function: jacrev(lambda *own: gradient_of(function, count)(*own)[-1].flatten()[:3]),
    }
    pair.check(transformed[order], *pair.draw(cpu))


@pytest.mark.parametrize("pair", ["softmax", "lookup"], indirect=True)
def test_third_derivative(device, pair):
    def transformed(function):
        def step(*inputs):
            leaves = [x.detach().requires_grad_() for x in inputs]
            loss = loss_of(function)(*leaves)
            for _ in range(2):
                loss = sum(own.square().mean() for own in torch.autograd.grad(loss, leaves, create_graph=True))
            return torch.autograd.grad(loss, leaves)

        return step

    pair.check(transformed, *pair.draw(device))


def test_the_softmaxs_derivatives_follow_the_stored_blocks():
    """The dense scores would take 64 GiB."""
    layout = BlockLayout.sliding_window(2**17, 16, width=1)
    x, bias = torch.randn(1, layout.count, 16, 16), torch.randn(2**17)

    def ours(bias):
        return pullback.sparse_softmax(x, layout, bias=bias)

    def plain(bias):
        return (x + bias.view(-1, 1, 16)).softmax(-1)

    Pair(ours, plain, []).check(lambda function: lambda own: along(grad(loss_of(function)), (own,))(own), bias)

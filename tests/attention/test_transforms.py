"""`torch.func`, forward mode and higher derivatives, against the plain formula under the same transform."""

import math
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import pullback
from pullback.ops.attention import ops, reference

pytestmark = pytest.mark.real_plans  # the other modes install hooks that `torch.func` refuses

H, L, D = 2, 6, 4
SHAPES = (2, H, L, D), (2, 1, L + 1, D), (2, 1, L + 1, D), (H, L, L + 1), (2, 1, 1, L + 1), (H,)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", 100)


def masks(device):
    dense = torch.arange(L * (L + 1), device=device).view(L, -1) % 5 > 0
    return dense, torch.arange(L + 1, device=device) != 2


def ours(q, k, v, pair, key, sinks, mask=None):
    options = {"mask": mask or masks(q.device), "causal": True, "softcap": 3.0, "sinks": sinks}
    out, lse = pullback.attention(q, k, v, bias=(pair, key), return_lse=True, **options)
    return out + lse[..., None].sin()


def plain(q, k, v, pair, key, sinks, mask=None):
    dense, padding = mask or masks(q.device)
    scores = 3 * (q @ k.mT / math.sqrt(D) / 3).tanh() + pair + key
    scores = scores.where(dense.tril(1) & padding, -math.inf)
    scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)), -1)
    return scores.softmax(-1)[..., :-1] @ v + scores.logsumexp(-1, keepdim=True).sin()


def draw(device, *batch, dtype=torch.float32):
    return tuple(torch.randn(*batch, *shape, device=device, dtype=dtype) for shape in SHAPES)


def loss_of(attend):
    return lambda *inputs: attend(*inputs).square().sum()


def check(transformed, *inputs):
    """`transformed(attend)` is a function of the inputs."""
    exact = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs
    )
    torch.testing.assert_close(
        transformed(ours)(*inputs), transformed(plain)(*exact), rtol=2e-4, atol=2e-4, check_dtype=False
    )


ALL = tuple(range(len(SHAPES)))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [ALL, (0, 1, 2), (3,), (5,), (1, 4)], ids=str)
def test_per_example_gradients_take_one_call_of_each_pass(device, mapped):
    inputs = [x.movedim(0, -1) if place in mapped else x[0] for place, x in enumerate(draw(device, 3))]
    axes = tuple(-1 if place in mapped else None for place in ALL)
    with mock.patch.object(ops, "run_pass", wraps=ops.run_pass) as run_pass:
        check(lambda attend: vmap(grad(loss_of(attend), ALL), axes), *inputs)
    assert [own.args[0] for own in run_pass.call_args_list] == ["forward", "backward"]


def test_mapped_masks_and_nested_maps(device):
    dense, padding = torch.rand(2, 3, L, L + 1, device=device) < 0.7, torch.rand(3, L + 1, device=device) < 0.7
    inputs = draw(device)

    def transformed(attend):
        def gradient(dense, padding, *inputs):
            return grad(lambda *x: attend(*x, mask=(dense, padding)).sum(), ALL)(*inputs)

        return vmap(vmap(gradient, (0, 0, *[None] * 6)), (0, *[None] * 7))

    check(transformed, dense, padding, *inputs)


def test_a_plain_backward_through_a_map(device):
    def transformed(attend):
        def step(*inputs):
            leaves = [x.detach().requires_grad_() for x in inputs]
            return torch.autograd.grad(vmap(attend, (0, *[None] * 5))(*leaves).square().sum(), leaves)

        return step

    check(transformed, draw(device, 3)[0], *draw(device)[1:])


def test_jvp(device):
    check(lambda attend: lambda primals, tangents: jvp(attend, primals, tangents), draw(device), draw(device))


def test_forward_mode_with_one_dual(device):
    def transformed(attend):
        def tangent(direction, q, *rest):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(attend(forward_ad.make_dual(q, direction), *rest)).tangent

        return tangent

    check(transformed, draw(device)[0], *draw(device))


def test_jacobian_and_hessian(device):
    check(lambda attend: jacrev(lambda *x: attend(*x)[0, :, -1], (1, 5)), *draw(device))
    check(lambda attend: hessian(loss_of(attend), 5), *draw(device))


@pytest.mark.parametrize("order", [2, 3])
def test_a_gradient_penalty(device, order):
    def transformed(attend):
        def step(*inputs):
            loss = loss_of(attend)(*(leaves := [x.detach().requires_grad_() for x in inputs]))
            for _ in range(order - 1):
                loss = sum(own.square().sum() for own in torch.autograd.grad(loss, leaves, create_graph=True)).log()
            return torch.autograd.grad(loss, leaves)

        return step

    for _ in range(2):  # the second has a launch plan
        check(transformed, *draw(device))


def dropped(q, k, v):
    torch.manual_seed(1)
    return pullback.attention(q, k, v, dropout=0.4, window=(1, 0), mask=torch.arange(L + 1) != 1, causal="top-left")


def in_sequences(q, k, v):
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return pullback.attention_varlen(q, k, v, torch.tensor([0, 2, 2, 5]), torch.tensor([0, 0, 3, 7]), 3, 4, causal=True)


OTHER_CALLS = {
    "dropout": dropped,
    "varlen": in_sequences,
    "layout": lambda *qkv: pullback.attention(*qkv, layout=pullback.BlockLayout([[[1]], [[0]]], 16)),
    "no keys": lambda q, k, v: pullback.attention(q, k[..., :0, :], v[..., :0, :]),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_against_finite_differences(name):
    leaves, attend = [x.requires_grad_() for x in draw("cpu", dtype=torch.float64)[:3]], OTHER_CALLS[name]
    assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, check_fwd_over_rev=True, fast_mode=True)
    torch.testing.assert_close(jacrev(attend, 1)(*leaves), torch.autograd.functional.jacobian(attend, tuple(leaves))[1])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_a_map(device, randomness):
    q, v = torch.zeros(3, 1, 16, 16, device=device), torch.eye(16, device=device)[None]

    def weights_and_dv(q):
        out, pull_back = torch.func.vjp(lambda v: pullback.attention(q, q, v, dropout=0.5), v)
        return out, pull_back(v)[0]

    weights, dv = vmap(weights_and_dv, randomness=randomness)(q)
    torch.testing.assert_close(dv, weights.mT)
    assert torch.equal(weights[0], weights[1]) == (randomness == "same")


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_second_derivative_stores_no_scores(monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", 4096)
    q, saved = torch.randn(1, 256, 4, requires_grad=True), []
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (saved.append(x.numel()), x)[1], lambda x: x):
            (dq,) = torch.autograd.grad(pullback.attention(q, q, q).square().sum(), q, create_graph=True)
        dq.square().sum().backward()
    assert largest.elements <= 4096 and sum(saved) < 256**2 / 2

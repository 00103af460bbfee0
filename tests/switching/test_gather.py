"""A bias that is gathered by an index which all matrices share."""

import pytest
import torch
from accelerated import check, results, twins
from oracle import assert_accurate
from torch import nn
from torch.utils.checkpoint import checkpoint

from pullback.switching.gather import shared_gather

B, H, L, D, R = 2, 4, 20, 16, 7


def relative(device, *leading):
    positions = torch.arange(L, device=device)
    return ((positions[:, None] - positions).clamp(-3, 3) + 3).expand(*leading, L, L)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("leading", [(B * H,), (B, H), (1, H)], ids=str)
def test_the_gradient_is_rounded_once(device, leading, is_transposed):
    x, index = torch.randn(*leading, L, R, device=device).half().requires_grad_(), relative(device, *leading)
    cotangent = torch.randn(index.shape, device=device).half()
    cotangent = cotangent.mT if is_transposed else cotangent
    out = shared_gather(x, -1, index)
    assert torch.equal(out, x.gather(-1, index))
    exact = torch.zeros_like(x, dtype=torch.float64).scatter_add(-1, index, cotangent.double())
    (gradient,) = torch.autograd.grad(out, x, cotangent)
    assert_accurate("the gradient", gradient, exact.half(), exact)
    assert gradient.is_contiguous()


def test_the_second_derivative(device):
    x, index = torch.randn(H, L, R, device=device).half().requires_grad_(), relative(device, H)
    cotangent = torch.randn(index.shape, device=device).half().requires_grad_()
    (gradient,) = torch.autograd.grad(shared_gather(x, 2, index), x, cotangent.mT, create_graph=True)
    assert torch.equal(torch.autograd.grad(gradient, cotangent, x)[0].mT, x.gather(2, index))


def test_other_gathers_are_left_to_torch():
    x, index = torch.randn(H, L, R).half().requires_grad_(), relative("cpu", H)
    assert shared_gather(x, -1, index) is not None
    assert shared_gather(x, -1, index.contiguous()) is None
    assert shared_gather(x, -1, index[:, 1:]) is None
    assert shared_gather(x, 1, index) is None
    assert shared_gather(x, -1, index, sparse_grad=True) is None
    assert shared_gather(x.float(), -1, index) is None
    assert shared_gather(x[:1], -1, index[:1]) is None  # the one-hot matrices would be the larger


class Disentangled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.qkv = inner, nn.Parameter(torch.randn(3, B * H, L, D) / 2)
        self.positions = nn.Parameter(torch.randn(D, R) / 2)

    def forward(self):
        q, k, v = self.qkv
        scores, index = q @ k.mT, relative(q.device, B * H)
        by_query = torch.gather(q @ self.positions.expand(B * H, D, R), dim=-1, index=index)
        return (scores + (by_query + self.inner(k @ self.positions, index).mT)).softmax(-1) @ v


class Gather(nn.Module):
    def forward(self, x, index):
        return x.gather(-1, index)


class CheckpointedGather(Gather):
    def forward(self, x, index):
        return checkpoint(lambda x: x.gather(-1, index).tanh(), x, use_reentrant=False)


def nodes_of(node):
    return [node.name(), *(name for own, _ in node.next_functions if own for name in nodes_of(own))]


@pytest.mark.parametrize(("inner", "torchs"), [(Gather, 0), (CheckpointedGather, 1)])
def test_in_a_layer(device, inner, torchs):
    model = Disentangled(inner()).to(device).half()
    assert check(model, Disentangled.__call__, share=5e-3)[0].moved
    assert nodes_of(twins(model)[0]().grad_fn).count("GatherBackward0") == torchs


def test_a_checkpoint_repeats_it(device):
    ours = twins(Disentangled(Gather()).to(device).half())[0]
    checkpointed = results(ours, lambda own: checkpoint(own, use_reentrant=False))
    torch.testing.assert_close(checkpointed, results(ours, Disentangled.__call__), rtol=0, atol=0)

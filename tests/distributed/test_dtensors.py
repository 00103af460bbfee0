"""Attention and convolution on DTensors match the same calls on whole tensors."""

import pytest
import torch
from oracle import as_tuple, make_qkv, random_layout
from ranks import CPU_RANKS, GPU_RANKS, on_ranks, run_on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import pullback
from pullback import functional


def check(mesh, function, tensors, placements, result):
    """A placement of None leaves a plain tensor."""
    whole = [x.to(mesh.device_type).detach().requires_grad_() for x in tensors]
    parts = [
        x.detach().requires_grad_() if own is None else distribute_tensor(x.detach(), mesh, own).requires_grad_()
        for x, own in zip(whole, placements, strict=True)
    ]
    results, expected = as_tuple(function(*parts)), as_tuple(function(*whole))
    assert all(list(own.placements) == result for own in results)
    torch.testing.assert_close([own.full_tensor() for own in results], expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.randn(own.shape).to(own.device) for own in expected]
    torch.autograd.backward(expected, gradients)
    torch.autograd.backward(results, [distribute_tensor(own, mesh, result) for own in gradients])
    for part, x, own in zip(parts, whole, placements, strict=True):
        assert own is None or not any(placement.is_partial() for placement in part.grad.placements)
        torch.testing.assert_close(part.grad if own is None else part.grad.full_tensor(), x.grad, rtol=1e-4, atol=1e-4)


def check_attention(mesh, q_placements, result, heads=6, kv_heads=6, bias_placements=None):
    layout, mask = random_layout(heads, 2, 2, 16), (torch.rand(2, 1, 1, 20) < 0.8).to(mesh.device_type)

    def attend(q, k, v, pair, by_key, sinks):
        return pullback.attention(q, k, v, bias=(pair, by_key), mask=mask, sinks=sinks, layout=layout, return_lse=True)

    tensors = make_qkv("cpu", (2, heads), 20, size=4, kv_heads=kv_heads, dtype=torch.float32)
    tensors += [torch.randn(heads, 20, 20), torch.randn(2, kv_heads, 1, 20), torch.randn(heads)]
    whole = [Replicate()] * mesh.ndim
    check(mesh, attend, tensors, [q_placements, q_placements, whole, bias_placements or whole, None, whole], result)


@on_ranks(*CPU_RANKS, GPU_RANKS[0])
def test_attention(mesh):
    check_attention(mesh, [Shard(0)], [Shard(0)])  # of three ranks, one has no sample
    check_attention(mesh, [Shard(1)], [Shard(1)], bias_placements=[Shard(0)])
    check_attention(mesh, [Shard(1)], [Shard(1)], heads=2, kv_heads=2)
    check_attention(mesh, [Shard(1)], [Shard(1)], kv_heads=1)
    check_attention(mesh, [Shard(1)], [Replicate() if mesh.size() == 2 else Shard(1)], kv_heads=3)
    check_attention(mesh, [Shard(2)], [Replicate()])


@on_ranks(CPU_RANKS[0])
def test_attention_with_biases_that_are_never_stored(mesh):
    def attend(q, k, v, table, slopes):
        return pullback.attention(q, k, v, bias=(pullback.RelativeBias(table), pullback.ALiBi(slopes)))

    tensors = [
        *make_qkv("cpu", (2, 4), 9, size=4, kv_heads=2, dtype=torch.float32),
        torch.randn(4, 17),
        torch.rand(2, 4),
    ]
    for own in ([Shard(0)], [Shard(1)]):
        check(mesh, attend, tensors, [own, own, own, [Shard(0)], None], own)


def batch_and_heads(mesh):
    check_attention(init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(1)], [Shard(0), Shard(1)], 4, 2)


def test_attention_on_a_mesh_of_two_dimensions():
    assert run_on_ranks(batch_and_heads, ("gloo", "cpu", 4)) == [None] * 4


@on_ranks(CPU_RANKS[0])
def test_dropout_differs_by_part_and_errors_name_their_argument(mesh):
    x = distribute_tensor(torch.randn(1, 1, 16, 4).expand(2, -1, -1, -1), mesh, [Shard(0)])
    first, second = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5).full_tensor()
    assert not torch.equal(first, second)
    with pytest.raises(ValueError, match=r"bias must broadcast to the scores' shape \[2, 1, 16, 16\]"):
        pullback.attention(x, x, x, bias=torch.zeros(3, 1, 1, 16))
    with pytest.raises(TypeError, match="q must be a DTensor"):
        pullback.attention(x.full_tensor(), x, x)


@on_ranks(*CPU_RANKS, GPU_RANKS[0])
def test_convolution(mesh):
    torch.backends.cudnn.allow_tf32 = False
    by_sample, whole = [Shard(0)], [Replicate()]
    image, weight, bias = torch.randn(2, 4, 6, 5), torch.randn(4, 1, 3, 2), torch.randn(4)
    for function in (functional.conv2d, functional.conv_transpose2d):
        convolve = lambda *own, function=function: function(*own, stride=2, groups=4)  # noqa: E731
        check(mesh, convolve, [image, weight, bias], [by_sample, whole, None], by_sample)
    check(
        mesh, lambda x, w: pullback.conv_backward_data(x, w, (2, 1, 8, 6)), [image, weight], [by_sample] * 2, by_sample
    )
    check(mesh, lambda x: functional.fold(functional.unfold(x, 2), (6, 5), 2), [image], [by_sample], by_sample)
    check(mesh, lambda x: functional.unfold(x, 2), [image], [[Shard(2)]], whole)

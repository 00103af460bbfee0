"""Jagged nested tensors in `scaled_dot_product_attention`, against torch's on each sequence in float64."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged

from pullback.functional import scaled_dot_product_attention

QUERIES, KEYS = [0, 3, 3, 9], [0, 5, 7, 11]


def jagged(values, offsets, lengths=None, **cached):
    offsets, lengths = (own and torch.tensor(own, device=values.device) for own in (offsets, lengths))
    nested = nested_tensor_from_jagged(values, offsets, lengths, **cached)
    return nested.transpose(1, 2) if values.ndim == 3 else nested


def spans(offsets, lengths):
    ends = offsets[1:] if lengths is None else map(sum, zip(offsets, lengths, strict=False))
    return itertools.starmap(slice, zip(offsets, ends, strict=False))


def check(device, heads, kv_heads, holes=(None, None), function=scaled_dot_product_attention, **options):
    shapes = (9, *heads, 8), (11, *kv_heads, 8), (11, *kv_heads, 4)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    q, k, v = jagged(leaves[0], QUERIES, holes[0]), *(jagged(own, KEYS, holes[1]) for own in leaves[1:])
    out = function(q, k, v, **options)
    assert out.shape == (*q.shape[:-1], 4) and out.offsets() is q.offsets()
    values = (out.transpose(1, 2) if heads else out).values()

    exact = torch.zeros_like(values, dtype=torch.float64)
    for rows, keys in zip(spans(QUERIES, holes[0]), spans(KEYS, holes[1]), strict=True):
        parts = (own[at].double().movedim(0, -2) for own, at in zip(leaves, (rows, keys, keys), strict=True))
        exact[rows] = F.scaled_dot_product_attention(*parts, **options).movedim(-2, 0)
    torch.testing.assert_close(
        *((own, *torch.autograd.grad(own.sin().sum(), leaves)) for own in (values, exact.float()))
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "options"),
    [
        ((2,), (2,), {}),
        ((4,), (2,), {"enable_gqa": True, "is_causal": True, "scale": 0.5}),
        ((), (), {}),
        ((2,), (1,), {"holes": ([2, 0, 5], [4, 2, 1])}),
    ],
    ids=str,
)
def test_matches_torch(device, heads, kv_heads, options):
    check(device, heads, kv_heads, **options)


def test_compiled(fresh_compiler):
    check("cpu", (2,), (2,), function=torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager"))


def test_a_layer_with_a_residual():
    parts, layer = [torch.randn(length, 16) for length in (3, 5)], torch.nn.Linear(16, 48)

    def block(attend, x):
        q, k, v = (own.unflatten(-1, (2, 8)).transpose(1, 2) for own in layer(x).chunk(3, -1))
        return x + attend(q, k, v).transpose(1, 2).flatten(-2)

    ours = block(scaled_dot_product_attention, torch.nested.nested_tensor(parts, layout=torch.jagged)).values()
    theirs = torch.cat([block(F.scaled_dot_product_attention, own[None])[0] for own in parts])
    torch.testing.assert_close(*((own, *torch.autograd.grad(own.sum(), layer.weight)) for own in (ours, theirs)))


def test_a_jagged_batch_axis():
    x = jagged(torch.randn(9, 2, 5, 8), QUERIES)
    ours, theirs = scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x, x, x)
    assert ours.shape == x.shape
    torch.testing.assert_close(ours.values(), theirs.values())


def test_cached_lengths_are_not_read_again():
    x = jagged(torch.randn(9, 2, 8), QUERIES, min_seqlen=0, max_seqlen=6)
    with mock.patch.object(torch.Tensor, "item", side_effect=AssertionError):
        out = scaled_dot_product_attention(x, x, x)
        scaled_dot_product_attention(out, out, out)


@pytest.mark.gpu
def test_cached_lengths_need_no_wait():
    values = torch.randn(9, 2, 16, device="cuda", requires_grad=True)
    x = jagged(values, QUERIES, min_seqlen=0, max_seqlen=6)
    scaled_dot_product_attention(x, x, x).values().sum().backward(retain_graph=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaled_dot_product_attention(x, x, x).values().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda x: {"key": torch.zeros(3, 2, 4, 8)}, "key must be a nested tensor with layout=torch.jagged"),
        (lambda x: {"value": jagged(torch.zeros(9, 2, 8), [0, 9])}, "value must have query's rank, batch size"),
        (lambda x: {"attn_mask": torch.zeros(6, 6)}, "attn_mask must be None"),
        (lambda x: dict.fromkeys(("key", "value"), jagged(torch.zeros(9, 4, 8), QUERIES)), "enable_gqa=True"),
        (lambda x: dict.fromkeys(("query", "key", "value"), x.transpose(2, 3)), "with L jagged"),
    ],
)
def test_errors(changes, message):
    x = jagged(torch.zeros(9, 2, 8), QUERIES)
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(**{"query": x, "key": x, "value": x} | changes(x))

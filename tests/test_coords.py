"""Views against the same chain of torch operations on a tensor of indices."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from pullback.coords import Embed, Freeze, Merge, Pad, PassThrough, Slice, UnMerge, View, gather, scatter_add


def random_step(draw, view, places):
    """`places` holds each element's flat index in the base, or -1."""
    axis = draw.randrange(places.ndim)
    size, taken = places.shape[axis], 1
    kind = draw.choice(["pad", "slice", "embed", "merge", "unmerge", "freeze", "permute"])
    if kind == "pad":
        transform = Pad(draw.randint(0, 2), draw.randint(0, 2))
        places = F.pad(places.movedim(axis, -1), (transform.left, transform.right), value=-1).movedim(-1, axis)
    elif kind == "slice":
        transform = Slice(begin := draw.randrange(size), draw.randint(begin + 1, size))
        places = places.narrow(axis, begin, transform.end - begin)
    elif kind == "embed":
        transform = Embed((2, 3), (draw.randint(-1, 3), draw.randint(0, 2)), draw.randint(-1, 1))
        lower = (
            transform.offset + torch.arange(2)[:, None] * transform.weights[0] + torch.arange(3) * transform.weights[1]
        ).flatten()
        padded = F.pad(places.movedim(axis, -1), (0, 1), value=-1)
        places = padded[..., lower.where((lower >= 0) & (lower < size), size)].movedim(-1, axis).unflatten(axis, (2, 3))
    elif kind == "merge":
        transform = Merge(taken := draw.randint(1, places.ndim - axis))
        places = places.flatten(axis, axis + taken - 1)
    elif kind == "unmerge":
        factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
        transform, places = UnMerge((factor, size // factor)), places.unflatten(axis, (factor, -1))
    elif kind == "freeze" and places.ndim > 1:
        transform = Freeze(draw.randrange(size))
        places = places.select(axis, transform.index)
    else:
        order = draw.sample(range(places.ndim), places.ndim)
        return view.permute(*order), places.permute(order)
    return view.transform(
        *[PassThrough()] * axis, transform, *[PassThrough()] * (len(view.shape) - axis - taken)
    ), places


def random_view(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 4, 8]) for _ in range(draw.randint(1, 3))]
    view, places = View(shape), torch.arange(math.prod(shape)).view(shape)
    for _ in range(draw.randint(1, 6)):
        view, places = random_step(draw, view, places)
    return view, places


def check_view(device, view, places):
    base = torch.randn(view.base_shape[::-1], device=device).permute(*reversed(range(len(view.base_shape))))
    values = torch.randn(view.shape, device=device)
    seen = gather(base.requires_grad_(), view)
    assert torch.equal(seen.cpu(), F.pad(base.flatten(), (0, 1)).cpu()[places])
    sums = torch.zeros(base.numel() + 1).index_put_((places,), values.cpu(), accumulate=True)[:-1].view(base.shape)
    for found in (scatter_add(values, view), *torch.autograd.grad(seen, base, values)):
        torch.testing.assert_close(found.cpu(), sums)


@pytest.mark.parametrize("seed", range(16))
def test_random_views(device, seed):
    check_view(device, *random_view(seed))


def test_many_random_views_on_the_cpu():
    for seed in range(16, 400):
        view, places = random_view(seed)
        check_view("cpu", view, places)
        for index in itertools.islice(itertools.product(*map(range, view.shape)), 0, None, 7):
            expected = (
                tuple(map(int, torch.unravel_index(places[index], view.base_shape))) if places[index] >= 0 else None
            )
            assert view.lower(*index) == expected


def test_scalars_and_empty_views(device):
    x = torch.arange(3.0, device=device)
    assert gather(x, View((3,)).transform(Freeze(2))).item() == 2
    assert scatter_add(x[2], View((3,)).transform(Freeze(1))).tolist() == [0, 2, 0]
    assert gather(x[:0], View((0,)).transform(Pad(1, 1))).tolist() == [0, 0]
    assert scatter_add(x[:0], View((3,)).transform(Slice(1, 1))).tolist() == [0, 0, 0]


def test_sums_are_fp32(device):
    ones = torch.ones(3000, device=device, dtype=torch.float16)
    assert scatter_add(ones, View((1,)).transform(Embed((3000,), (0,)))).item() == 3000


def test_deterministic_scatter_add_repeats(device, deterministic):
    values, view = torch.randn(2000, 3, device=device), View((3,)).transform(Embed((2000, 3), (0, 1)))
    assert torch.equal(scatter_add(values, view), scatter_add(values, view))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_with_the_view_made_inside():
    def windows(x):
        return gather(x, View(x.shape).transform(Pad(1, 0)).transform(Embed((3, 2), (1, 1))))

    x = torch.arange(1.0, 4, requires_grad=True)
    out = torch.compile(windows, fullgraph=True, backend="aot_eager")(x)
    assert out.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 2, 1]


ERRORS = {
    "must take all 2 axes of shape": lambda: View((2, 3)).transform(Pad(1, 1)),
    "Slice needs": lambda: View((2,)).transform(Slice(1, 3)),
    "must multiply to 4": lambda: View((4,)).transform(UnMerge((3, 2))),
    "Freeze's index must be 0 to 1": lambda: View((2,)).transform(Freeze(2)),
    "a weight for each size": lambda: View((2,)).transform(Embed((2, 2), (1,))),
    "must not be negative": lambda: View((2,)).transform(Pad(-1, 0)),
    r"under 2\*\*60": lambda: View((2,)).transform(Pad(2**63 - 2, 0)),
    "each of the axes 0 to 1 once": lambda: View((2, 3)).permute(0, 0),
    "tensor must have the view's base_shape": lambda: gather(torch.ones(3), View((2,))),
    "values must have the view's shape": lambda: scatter_add(torch.ones(2), View((2,)).transform(Pad(1, 0))),
    "must lie within the view's shape": lambda: View((2,)).lower(2),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        ERRORS[message]()

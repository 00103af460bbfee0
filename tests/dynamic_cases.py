"""A call of each operation, with sizes that vary, for the exporters."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import pullback
from pullback import BlockLayout, functional
from pullback.nn import EmbeddingTables, Table

LAYOUT = BlockLayout([[[1, 0, 1], [0, 0, 0]], [[0, 1, 1], [1, 1, 0]]], 16)
BLOCKS = ("b", LAYOUT.count, 16, 16)
EXAMPLE, OTHERS = {"b": 2, "m": 6, "n": 7}, [{"b": 3, "m": 21, "n": 40}, {"b": 4, "m": 12, "n": 8}]


class Case(NamedTuple):
    """`function` takes the result of `state()` first, if there is one. A name in a shape is a size that varies."""

    function: Callable
    shapes: list[tuple]
    state: Callable | None = None

    def module(self):
        return _Calling(self.function, self.state and self.state()).eval()

    def inputs(self, sizes, device="cpu"):
        return tuple(torch.randn([sizes.get(own, own) for own in shape], device=device) for shape in self.shapes)

    def axes(self, make):
        made = {name: make(name) for name in EXAMPLE}
        return tuple({axis: made[own] for axis, own in enumerate(shape) if own in made} for shape in self.shapes)


class _Calling(torch.nn.Module):
    def __init__(self, function, state):
        super().__init__()
        self.function, self.state = function, state

    def forward(self, *inputs):
        return self.function(*inputs) if self.state is None else self.function(self.state, *inputs)


def three_steps(q, k, bias, padding):
    scores = pullback.sparse_matmul(q, k, LAYOUT, "sdd", trans_b=True)
    weights = pullback.sparse_softmax(scores, LAYOUT, scale=0.5, bias=(bias, scores[0]), mask=padding < 1, causal=True)
    return pullback.sparse_matmul(weights, k, LAYOUT, "dsd")


def transposed_products(x, rows, columns):
    first = pullback.sparse_matmul(rows, x, LAYOUT, "dds", trans_a=True)
    return first + pullback.sparse_matmul(x, columns, LAYOUT, "dsd", trans_a=True).transpose(2, 3)


SPARSE = {
    "three-steps": Case(three_steps, [("b", 2, 32, "m"), ("b", 2, 48, "m"), (2, 32, 48), ("b", 1, 1, 48)]),
    "transposed-products": Case(transposed_products, [BLOCKS, ("b", 2, 32, "m"), (1, 2, 32, "m")]),
    "compression": Case(lambda x: LAYOUT.compress(LAYOUT.to_dense(x, 2.0).cumsum(3)), [BLOCKS]),
}


def layers():
    return torch.nn.Sequential(
        pullback.nn.Conv2d(4, 4, 3, padding=1, groups=4),
        pullback.nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        pullback.nn.Conv2d(2, 3, 2, padding="same", padding_mode="reflect"),
    )


def refolded(x):
    windows = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": ((1, 2), 1), "stride": (1, 2)}
    return functional.fold(functional.unfold(x, **windows).sin(), x.shape[2:], **windows)


def there_and_back(x, w):
    return pullback.conv_backward_data(functional.conv1d(x, w, None, 2, 1), w, x.shape, 2, 1)


IMAGE = ("b", 4, "m", "n")
CONV = {
    "layers": Case(lambda own, x: own(x), [IMAGE], layers),
    "uneven": Case(lambda *own: functional.conv2d(*own, 2, ((2, 1), 1), (1, 2), 2), [IMAGE, (6, 2, 3, 2), (6,)]),
    "same": Case(lambda x, w: functional.conv3d(x, w, padding="same"), [(4, "b", "m", "n"), (2, 4, 2, 3, 2)]),
    "transposed": Case(
        lambda *own: functional.conv_transpose1d(*own, 1, ((0, 2),), 1, 2, 2), [("b", 4, "m"), (4, 3, 3), (6,)]
    ),
    "backward-data": Case(there_and_back, [("b", 4, "m"), (2, 4, 3)]),
    "fold": Case(refolded, [IMAGE]),
}


def tables_of(pooling, other, padding_idx=None, **options):
    specs = {"a": Table(5, 4, pooling, padding_idx=padding_idx), "b": Table(9, 4, other)}
    return lambda: EmbeddingTables(specs, ["a", "b", "a"], **options)


def as_ids(values, count):
    return (values * 100).long().abs() % count


def look_up(tables, ids, lengths, count=5, **options):
    """It leaves some ids after the last bag."""
    lengths = as_ids(lengths, 3).flatten()
    lengths = lengths * (lengths.cumsum(0) < ids.shape[0])
    return tables(as_ids(ids, count), weights=ids, lengths=lengths, **options)


BATCH = [("n",), (3, "b")]
EMBEDDING = {
    "pooled": Case(look_up, BATCH, tables_of("sum", "mean")),
    "padded": Case(look_up, BATCH, tables_of("mean", "mean", padding_idx=1)),
    "unpooled": Case(lambda *own: look_up(*own, 7), BATCH, tables_of("none", "none", bad_ids="skip")),
    "batch-sizes": Case(
        lambda *own: look_up(*own, batch_sizes=[[1, 2], [0, 1], [2, 2]]), [("n",), (8,)], tables_of("mean", "sum")
    ),
}

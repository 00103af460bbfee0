"""Random calls of the block-sparse softmax, the three matmuls, and attention under a layout."""

from oracle import random_layout
from sparse_oracle import check_matmul, check_softmax, operands
from stress.attention_cases import check_call, draw_mask

from pullback import BlockLayout

FORMS = ["softmax", "sdd", "dsd", "dds", "attention", "softmax", "sdd", "dsd", "dds", "packed", "softmax", "attention"]


def check(draws):
    form, block = draws.in_turn("form", FORMS), draws.fixed("block", [16, 16, 32, 64, 128])
    least, most = draws.sized((17, 80), (130, 900))
    if form in ("attention", "packed"):
        queries, keys = (draws.length(name, least, most) for name in ("queries", "keys"))
        return check_call(draws, form, queries, keys, lambda heads: draw_layout(draws, heads, queries, keys, block))
    rows, columns = (draws.free(name, range(least, most)) for name in ("rows", "columns"))
    layout = draw_layout(draws, draws.fixed("heads", draws.sized([1, 2], [1, 2, 3])), rows, columns, block)
    if form == "softmax":
        return check_random_softmax(draws, layout)

    transposed = draws.flag("trans_a"), draws.flag("trans_b")
    width = draws.fixed("width", [1, 7, 16, 24, 32, 64, 64, 100, 128, 200])
    both = operands(layout, form, *transposed, width, "cpu", draws.batch(), draws.dtype())
    shared = draws.fixed("shared operand", [None, None, "a", "b"])
    a, b = (draws.stored(name, x[:1] if name == shared else x) for name, x in zip("ab", both, strict=True))
    check_matmul(a, b, layout, form, *transposed)


def draw_layout(draws, heads, rows, columns, block):
    rows, columns = -(-rows // block), -(-columns // block)
    pattern = draws.fixed("pattern", ["random", "random", "sliding_window", "bigbird", "fixed"])
    if pattern == "random":
        return random_layout(heads, rows, columns, block, draws.free("density", [0.05, 0.3, 0.6, 1.0]))
    length, causal = max(rows, columns, 2) * block, draws.flag("causal layout", 3)
    square = getattr(BlockLayout, pattern)(length, block, heads=heads, causal=causal)
    return BlockLayout(square.blocks[:, :rows, :columns], block)


def check_random_softmax(draws, layout):
    batch, blocks = draws.batch(), (layout.count, layout.block_size, layout.block_size)
    (heads, rows, columns), dtype = layout.shape, draws.dtype()
    dense = [[batch, 1], [heads, 1], [rows, 1], [columns, columns, 1]]

    def bias(name):
        choices = [[batch, 1], *([n] for n in blocks)] if draws.flag(f"{name} is compressed", 3) else dense
        shape = draws.broadcast(name, choices)
        return draws.normal(name, shape, draws.dtype(f"{name}'s dtype") if shape[-1] > 1 else dtype)

    masks = [f"mask {n}" for n in range(draws.fixed("masks", [0, 0, 1, 2, 3]))]
    check_softmax(
        draws.normal("x", (batch, *blocks), dtype),
        layout,
        bias=tuple(bias(f"bias {n}") for n in range(draws.fixed("biases", [0, 0, 1, 2, 3]))),
        mask=tuple(draw_mask(draws, name, draws.broadcast(name, dense)) for name in masks),
        scale=draws.free("scale", [1.0, 0.125, -2.0]),
        causal=draws.flag("causal"),
    )

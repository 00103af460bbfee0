"""Random calls of `attention` and `attention_varlen`."""

import torch
from oracle import check_attention, check_varlen

import pullback

FORMS = ["any", "packed", "sm90", "decoding", "short", "any", "packed", "sm90", "long", "any"]


def check(draws):
    form = draws.in_turn("form", FORMS)
    if form == "sm90":
        return check_sm90_features(draws)
    # The ranges stay on one side of the lengths at which other kernels take over.
    ranges = {
        "short": [(1, 64), (2, 64)],
        "decoding": [(1, 1) if draws.kind % 20 < 10 else (2, 16), draws.sized((65, 150), (1024, 4000))],
        "long": [draws.sized((72, 90), (2048, 2200))] * 2,
    }.get(form, [draws.sized((17, 60), (65, 400))] * 2)
    queries, keys = (
        draws.fixed(name, range(least, most + 1)) if most - least < 16 else draws.length(name, least, most)
        for name, (least, most) in zip(("queries", "keys"), ranges, strict=True)
    )
    check_call(draws, form, queries, keys)


def draw_heads(draws, most_grouped=3):
    kv_heads = draws.fixed("key heads", draws.sized([1, 1, 2], [1, 2, 3]))
    return kv_heads * draws.fixed("group", [1, *range(1, draws.sized(2, most_grouped) + 1)]), kv_heads


def draw_band(draws, longest):
    band = {"causal": draws.fixed("causal", [False, False, True, "top-left"])}
    if draws.flag("window", 3):
        sides = draws.fixed("sides", [["left"], ["right"], ["left", "right"]])
        band["window"] = tuple(draws.length(s, 0, max(longest, 15)) if s in sides else None for s in ("left", "right"))
    return band


def draw_mask(draws, name, shape):
    pattern, places = draws.free(name, ["scattered", "sparse", "padded", "blocks"]), torch.arange(shape[-1])
    if pattern == "padded":
        kept = (places < torch.randint(shape[-1] + 1, (*shape[:-2], 1, 1))).expand(shape)
    elif pattern == "blocks":  # some tiles are whole, some empty and some cut
        side = draws.sized(24, 100)
        blocks = torch.rand(*shape[:-2], shape[-2] // side + 1, shape[-1] // side + 1) < 0.6
        kept = blocks[..., torch.arange(shape[-2]) // side, :][..., places // side]
    else:
        kept = torch.rand(shape) < (0.8 if pattern == "scattered" else 0.1)
    return draws.stored(name, kept)


def with_prepared_masks(*qkv, mask, **options):
    return pullback.attention(*qkv, mask=tuple(map(pullback.prepare_mask, mask)), **options)


def check_call(draws, form, queries, keys, make_layout=None):
    """Any options. In the packed form, the lengths are those of the longest sequence."""
    is_long = form == "long" or make_layout  # float64 scores take much memory
    heads, kv_heads = draw_heads(draws, 1 if form == "long" else 8 if form == "decoding" else 3)
    leading = [draws.fixed("batch", [1, 2]) if is_long else draws.batch()]
    if form in ("any", "short") and not is_long:
        leading = draws.fixed("leading axes", [[0], [0], [], [0, 2]])
        leading = [own or draws.batch() for own in leading]
    dtype = draws.dtype(choices=[torch.float16, torch.bfloat16] * 2 + [torch.float32])
    sizes = [1, 8, 16, 24, 32, 32, 48, 64, 64, 80, 100, 128, 128, 192, 256]
    size = draws.fixed("head size", sizes)
    v_size = draws.fixed("v's head size", sizes) if draws.flag("another size for v", 4) else size

    def term_shape(name):
        by_key = form == "long" or draws.flag(f"{name} is by key", 3)
        own_heads, rows = ([kv_heads, 1], [1]) if by_key else ([heads, kv_heads, 1], [queries] * 3 + [1])
        columns = [keys] if by_key else [keys] * 5 + [1]
        return draws.broadcast(name, [*([n, 1] for n in leading), own_heads, rows, columns])

    def bias(name):
        # Plain PyTorch's error in a few sums may be near 0 by chance. So these, like sinks, are no finer than q.
        shape = term_shape(name)
        return draws.normal(name, shape, draws.dtype(f"{name}'s dtype") if shape[-1] > 1 else dtype)

    biases = [f"bias {n}" for n in range(draws.fixed("biases", [0, 0, 1, 1, 1, 2, 3]))]
    masks = [f"mask {n}" for n in range(draws.fixed("masks", [1, 2] if form == "long" else [0, 0, 1, 1, 2, 3]))]
    options = draw_band(draws, keys) | {
        "bias": tuple(map(bias, biases)),
        "mask": tuple(draw_mask(draws, name, term_shape(name)) for name in masks),
        "scale": draws.free("scale", [None, None, 0.05, -0.1]),
        "softcap": draws.free("softcap", [2.0, 30.0]) if draws.flag("capped", 4) else None,
        "dropout": draws.free("dropout", [0.1, 0.5]) if draws.flag("drops", 4) else 0.0,
        "sinks": draws.normal("sinks", [heads], dtype) if draws.flag("has sinks", 4) else None,
        "layout": make_layout and make_layout(draws.fixed("layout's heads", [1, heads])),
        "with_lse": draws.flag("lse"),
        "allow_rounded_out": True,
    }
    if form != "packed":
        shapes = (heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, v_size)
        qkv = [draws.normal(name, (*leading, *shape), dtype) for name, shape in zip("qkv", shapes, strict=True)]
        attention = with_prepared_masks if masks and draws.flag("prepared") else pullback.attention
        return check_attention(*qkv, attention=attention, **options)

    lengths, totals = [], []
    for name, longest in (("queries", queries), ("keys", keys)):
        choices = [0, 1] * (longest // 8) + list(range(longest + 1))
        own = [draws.free(f"{name} of sequence {n}", choices) for n in range(leading[0])]
        own[draws.free(f"sequence with most {name}", range(len(own)))] = longest
        lengths.append(own)
        totals.append(draws.length(f"all {name}", sum(own), sum(own) + 15))  # the last tokens are in no sequence
    shapes = (totals[0], heads, size), (totals[1], kv_heads, size), (totals[1], kv_heads, v_size)
    qkv = [draws.normal(name, shape, dtype) for name, shape in zip("qkv", shapes, strict=True)]
    check_varlen(*qkv, *lengths, bounds_device=draws.free("bounds' device", [None, "cpu"]), **options)


def check_sm90_features(draws):
    """Few calls with any options would have only these."""
    (heads, kv_heads), batch = draw_heads(draws), draws.free("batch", draws.sized([2], [3, 5, 9]))
    queries, keys = (draws.length(name, *draws.sized((17, 50), (65, 500))) for name in ("queries", "keys"))
    size = draws.fixed("head size", [24, 32, 48, 64, 96, 128])
    dtype = draws.dtype(choices=[torch.float16, torch.bfloat16])
    shapes = {"q": (heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    qkv = [draws.normal(name, (batch, *shape, size), dtype, ["plain", "swapped"]) for name, shape in shapes.items()]
    bias_dtype = draws.fixed("pair bias's dtype", [dtype, torch.float32, None])
    biases = [] if bias_dtype is None else [draws.normal("pair bias", (heads, queries, keys), bias_dtype)]
    if draws.flag("has a key bias"):
        biases.append(draws.normal("key bias", (batch, kv_heads, 1, keys), dtype))
    mask = draw_mask(draws, "mask", (batch, 1, 1, keys)) if draws.flag("masked") else None
    options = draw_band(draws, keys) | {"with_lse": draws.flag("lse"), "allow_rounded_out": True}
    options["dropout"] = 0.2 * draws.flag("dropout")
    check_attention(*qkv, bias=tuple(biases), mask=mask, **options)

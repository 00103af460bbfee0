"""Seeded sequences of calls, each of which differs from the last in one fact."""

import contextlib
import functools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from precision import fp32_precision

import pullback
from pullback import functional
from pullback.compat import flash_attn

SETTINGS = {
    "dtype": [torch.bfloat16, torch.float16, torch.float32],
    "offset": [0, 0, 1, 8],  # of the first tensor, in elements
    "is_padded": [False, True],  # its rows
    "is_negated": [False] * 4 + [True],
    "trained": ["all", "first", "none"],
    "is_enabled": [True, True, False],
    "autocast": [None, None, torch.bfloat16, torch.float16],
    "is_deterministic": [False, True],
    "tf32": [None, "matmul", "conv"],
    "cotangent": ["dense", "expanded", "transposed"],
    "thread": [False, True],
    "fault": [None] * 6 + ["shape", "dtype"],
}


class Tensors:
    def __init__(self, facts, device, is_filled):
        self.facts, self.device, self.is_filled, self.made = facts, device, is_filled, []
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, order=None, dtype=None):
        facts, is_first = self.facts, not self.made
        if len(self.made) == 1 and facts.fault == "shape":
            shape = (*shape[:-1], 7) if len(shape) > 2 and order is None else (7, *shape[1:])
        dtype = dtype or (torch.int32 if is_first and facts.fault == "dtype" else facts.dtype)
        wide = (*shape[:-1], shape[-1] + 8 * (is_first and facts.is_padded))
        strides = torch.empty_permuted(wide, order or [*range(len(shape))], device="meta").stride()
        size, offset = torch.Size(wide).numel(), facts.offset * is_first
        if self.is_filled:
            values = torch.randn(size + offset, generator=self.generator)
            memory = (values > -1 if dtype == torch.bool else values.to(dtype)).to(self.device)
        else:
            memory = torch.empty(size + offset, dtype=dtype, device=self.device)
        tensor = memory.as_strided(shape, strides, offset)
        if dtype.is_floating_point:
            tensor = torch._neg_view(tensor) if is_first and facts.is_negated else tensor
            tensor = tensor.detach().requires_grad_(facts.trained == "all" or (facts.trained == "first" and is_first))
        self.made.append(tensor)
        return tensor


@functools.cache
def _layout(length, seed):
    """Those of one length store as many blocks, in other places."""
    blocks = -(-length // 16)
    return pullback.BlockLayout(torch.eye(blocks).roll(seed, 0) + torch.eye(blocks).roll(seed + 1, 0) > 0, 16)


def _attention(facts, new):
    batch, heads, size, keys = facts.batch, 4, facts.size, facts.length
    queries = {"decoding": 1, "cross": 40}.get(facts.kind, keys)
    order = (0, 2, 1, 3) if facts.is_transposed else None
    q = new(batch, heads, queries, size, order=order)
    k = new(batch, facts.kv_heads, keys, size, order=order)
    v = k if facts.is_aliased else new(batch, facts.kv_heads, keys, size, order=order)
    shapes = {"shared": (1, heads, queries, keys), "own": (batch, heads, queries, keys), "key": (batch, 1, 1, keys)}
    bias = facts.bias and new(*shapes[facts.bias], order=(0, 2, 3, 1) if facts.is_scattered else None)
    mask = facts.mask and new(*shapes["own" if facts.mask == "own" else "key"], dtype=torch.bool)
    mask = mask.expand(-1, -1, queries, -1) if facts.mask == "expanded" else mask
    options = {"scale": facts.scale, "causal": facts.causal}
    if facts.way == "sdpa":
        return lambda: functional.scaled_dot_product_attention(q, k, v, bias, facts.dropout, enable_gqa=True)
    if facts.way == "flash":
        return lambda: flash_attn.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), facts.dropout, facts.scale)
    layout = _layout(keys, facts.pattern) if facts.way == "layout" and queries == keys else None
    return lambda: pullback.attention(q, k, v, bias=bias, mask=mask, dropout=facts.dropout, layout=layout, **options)


def _varlen(facts, new):
    lengths = [facts.length // (1 + number) for number in range(facts.batch)]
    q, k, v = (new(sum(lengths) + facts.spare, heads, facts.size) for heads in (4, facts.kv_heads, facts.kv_heads))
    bounds = torch.tensor([0, *lengths], dtype=facts.index).cumsum(0, dtype=facts.index)
    bounds = bounds if facts.is_on_host else bounds.to(new.device)
    longest = facts.length - facts.is_understated * bounds.is_cpu
    return lambda: pullback.attention_varlen(q, k, v, bounds, bounds, longest, longest, causal=facts.causal)


def _convolution(facts, new):
    x = new(facts.batch, 8, 6, facts.length, order=(0, 2, 3, 1) if facts.is_transposed else None)
    weight, bias = new(8, 8 // facts.groups, 3, 3), new(8) if facts.has_bias else None
    if facts.way == "unfold":
        return lambda: functional.unfold(x, 3, padding=facts.padding, stride=facts.stride)
    function = functional.conv2d if facts.way == "plain" else functional.conv_transpose2d
    return lambda: function(x, weight, bias, facts.stride, facts.padding, groups=facts.groups)


def _sparse(facts, new):
    layout = _layout(length := -(-facts.length // 16) * 16, facts.pattern)
    x = new(facts.batch, layout.count, 16, 16)
    if facts.way == "softmax":
        bias = new(1, 1, length, length)
        return lambda: pullback.sparse_softmax(x, layout, scale=facts.scale, bias=bias, causal=facts.causal)
    dense = new(facts.batch, 1, length, 16, order=(0, 1, 3, 2) if facts.is_transposed else None)
    return lambda: pullback.sparse_matmul(x, dense, layout, "dsd", trans_a=facts.causal)


_BOTH = [False, True]
_SHARED = {"batch": [2, 1, 3, 16], "is_transposed": _BOTH, "causal": _BOTH, "scale": [0.125, 0.25, 1, 0.5, 0.75, 2.0]}
_HEADS = {"size": [32, 64, 128, 24], "kv_heads": [4, 4, 1, 2]}
FAMILIES = {
    "attention": (
        _attention,
        _HEADS
        | {"kind": ["self", "decoding", "cross"], "way": ["native"] * 4 + ["sdpa", "flash", "layout"]}
        | {"bias": ["shared", "shared", None, "own", "key"], "mask": ["key", None, "expanded", "own"]}
        | {"is_aliased": _BOTH, "is_scattered": _BOTH, "dropout": [0.0, 0.0, 0.0, 0.1], "pattern": [0, 1]},
    ),
    "varlen": (
        _varlen,
        _HEADS
        | {"spare": [0, 1, 5], "index": [torch.int32, torch.int64], "is_on_host": _BOTH}
        | {"is_understated": [False] * 5 + [True]},
    ),
    "convolution": (
        _convolution,
        {"way": ["plain", "plain", "transposed", "unfold"], "groups": [8, 8, 1], "has_bias": _BOTH}
        | {"stride": [1, 2, (2, 1)], "padding": [1, 0, ((0, 1), 1)]},
    ),
    "sparse": (_sparse, {"way": ["softmax", "matmul"], "pattern": [0, 1]}),
}


def choices_of(family):
    return SETTINGS | _SHARED | FAMILIES[family][1]


def sequence(family, seed, count, lengths, **narrowed):
    """Most changes are to a size, so that plans come to have symbols; and most others are soon undone."""
    draw, choices = random.Random(seed), choices_of(family) | {"length": lengths} | narrowed
    facts = {name: own[0] if draw.random() < 0.7 else draw.choice(own) for name, own in choices.items()}
    facts |= {"fault": None, "is_negated": False}
    for _ in range(count):
        name = draw.choice(["length"] * 8 + ["batch", *draw.choices(list(choices), k=5)])
        changed = facts | {name: draw.choice(choices[name])}
        yield SimpleNamespace(**changed)
        facts = changed if name in ("length", "batch") or (name != "fault" and draw.random() < 0.1) else facts


@contextlib.contextmanager
def _settings(facts, device):
    torch.use_deterministic_algorithms(facts.is_deterministic, warn_only=True)
    try:
        with (
            fp32_precision(torch.backends.cuda.matmul, "tf32" if facts.tf32 == "matmul" else "ieee"),
            fp32_precision(torch.backends.cudnn.conv, "tf32" if facts.tf32 == "conv" else "ieee"),
            torch.set_grad_enabled(facts.is_enabled),
            torch.autocast(device.type, facts.autocast, bool(facts.autocast)),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def prepared(family, facts, device, is_filled=True):
    """The inputs; and a step that returns its results, or its error."""
    new = Tensors(facts, device, is_filled)
    call, trained = FAMILIES[family][0](facts, new), [own for own in new.made if own.requires_grad]

    def step():
        torch.manual_seed(0)
        try:
            with _settings(facts, device):
                if not (out := call()).requires_grad:
                    return [out]
                dout = {
                    "dense": lambda: torch.ones_like(out, memory_format=torch.contiguous_format),
                    "expanded": lambda: out.new_ones(()).expand(out.shape),
                    "transposed": lambda: out.new_ones(out.mT.shape).mT,
                }[facts.cotangent]()
                return [out, *filter(torch.is_tensor, torch.autograd.grad(out, trained, dout, allow_unused=True))]
        except (TypeError, ValueError) as error:
            return repr(error)

    def in_thread():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(step).result()

    return new.made, in_thread if facts.thread else step

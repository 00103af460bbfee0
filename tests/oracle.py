"""Attention straight from its formula, and the tolerance that results are held to."""

import itertools
import math

import torch
import torch.nn.functional as F

import pullback
from pullback.runtime.random import draw_seed, random_words


def assert_accurate(name, ours, plain, exact, expected_error=None):
    """The error is within twice plain PyTorch's in the same dtype, plus a rounding: in its worst element, and in norm.

    The norm's bound has no absolute floor, so a result that is small throughout must still be right.
    """
    assert ours.shape == exact.shape, name
    assert ours.dtype == plain.dtype, name
    finite = exact.isfinite()
    assert torch.equal(ours[~finite].double(), exact[~finite]), f"{name} differs where it should be infinite"
    if finite.any():
        ours, plain, exact, epsilon = ours[finite], plain[finite], exact[finite], torch.finfo(ours.dtype).eps
        summing = 16 * torch.finfo(torch.float32).eps
        floors = {math.inf: (epsilon + summing) * max(exact.abs().max().item(), 1)}
        if exact.abs().max() > 1e-12:  # or else it is 0, by terms that cancel, and no error is small beside it
            floors[2] = (epsilon / 2 + summing) * exact.norm().item()
        for order, floor in floors.items():
            allowed = 2 * (plain - exact).norm(order).item() + floor
            allowed += 0 if expected_error is None else expected_error.flatten().norm(order).item()
            error = (ours - exact).norm(order).item()
            assert error <= allowed, f"{name} is wrong by {error:.3g} in norm {order}, where {allowed:.3g} is allowed"


def as_tuple(terms):
    return () if terms is None else terms if isinstance(terms, tuple) else (terms,)


def tensor_of(term):
    return term if isinstance(term, torch.Tensor) else next(iter(vars(term).values()))


def like(term, tensor):
    """A bias of the same kind."""
    return tensor if isinstance(term, torch.Tensor) else type(term)(tensor)


def as_matrix(term, queries, keys, diagonal):
    if isinstance(term, torch.Tensor):
        return term
    query, key = (torch.arange(size, device=tensor_of(term).device) for size in (queries, keys))
    if isinstance(term, pullback.ALiBi):
        return -term.slopes[..., None, None] * (key - query[:, None] - diagonal).abs()
    return term.table[..., key - query[:, None] + queries - 1]


def mask_of(layout, device):
    if isinstance(layout, pullback.BlockSelection):
        indices = layout.indices.to(device)
        if layout.counts is not None:
            indices = indices.where(torch.arange(indices.shape[-1], device=device) < layout.counts[..., None], -1)
        blocks = torch.arange(layout.key_blocks * layout.block_size, device=device) // layout.block_size
        return (indices[..., None] == blocks).any(-2).repeat_interleave(1 if layout.by_token else layout.block_size, -2)
    return layout.blocks.to(device).repeat_interleave(layout.block_size, 1).repeat_interleave(layout.block_size, 2)


def random_layout(heads, rows, columns, block, density=0.3):
    """With a global row and column, and an empty one of each where there is room."""
    blocks = torch.rand(heads, rows, columns) < density
    blocks[:, 1 % rows] = blocks[:, :, 1 % columns] = True
    blocks[:, 3:4] = blocks[:, :, 2:3] = False
    return pullback.BlockLayout(blocks, block)


def formula(
    q,
    k,
    v,
    bias=None,
    mask=None,
    causal=False,
    window=None,
    scale=None,
    softcap=None,
    sinks=None,
    factors=None,
    layout=None,
):
    """The output and the log-sum-exp, computed in q's dtype."""
    heads, queries, keys = q.shape[-3], q.shape[-2], k.shape[-2]

    def per_head(x):
        return x.repeat_interleave(heads // x.shape[-3], -3) if x.ndim > 2 and x.shape[-3] not in (1, heads) else x

    scores = q @ per_head(k).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    diagonal, (left, right) = 0 if causal == "top-left" else keys - queries, window or (None, None)
    for term in as_tuple(bias):
        scores = scores + per_head(as_matrix(term, queries, keys, diagonal)).to(q.dtype)
    kept = scores != -math.inf
    for term in as_tuple(mask):
        kept = kept & per_head(term)
    if layout is not None:
        kept = kept & per_head(mask_of(layout, q.device))[..., :queries, :keys]
    if causal:
        kept = kept.tril(diagonal)
    if right is not None:
        kept = kept.tril(diagonal + right)
    if left is not None:
        kept = kept.triu(diagonal - left)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)), -1)
        kept = torch.cat((kept, scores[..., -1:] != -math.inf), -1)
    empty = ~kept.any(-1, keepdim=True)
    scores = scores.masked_fill(~kept, -math.inf).masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :keys]
    if factors is not None:
        weights = weights * factors.to(q.dtype)
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return weights @ per_head(v), lse.masked_fill(empty.squeeze(-1), -math.inf)


def packed_formula(q, k, v, query_bounds, key_bounds, bias=None, mask=None, factors=None, **options):
    """`formula` on each sequence of `[H, total, D]`. Terms have an axis for the sequences, and one for the heads."""
    outs, lses = [], []
    layout = options.pop("layout") if isinstance(options.get("layout"), pullback.BlockSelection) else None
    side = 0 if options.get("causal") == "top-left" else 1
    longest = max((end - start for start, end in itertools.pairwise((query_bounds, key_bounds)[side])), default=0)

    def of_sequence(term, number, lengths):
        own = tensor_of(term)[number % len(tensor_of(term))]
        if isinstance(term, pullback.RelativeBias):
            return like(term, own[:, longest - lengths[side] :])
        return like(term, own) if isinstance(term, pullback.ALiBi) else own[:, : lengths[0], : lengths[1]]

    spans = [itertools.starmap(slice, itertools.pairwise(bounds)) for bounds in (query_bounds, key_bounds)]
    for number, (queries, keys) in enumerate(zip(*spans, strict=True)):
        at = number, (queries.stop - queries.start, keys.stop - keys.start)
        biases, masks, own = (tuple(of_sequence(x, *at) for x in as_tuple(terms)) for terms in (bias, mask, factors))
        if isinstance(layout, pullback.BlockSelection):
            masks += (of_sequence(mask_of(layout, q.device), *at),)
        out, lse = formula(q[:, queries], k[:, keys], v[:, keys], biases, masks, factors=(*own, None)[0], **options)
        outs.append(out), lses.append(lse)
    rest = q.shape[1] - query_bounds[-1]
    return F.pad(torch.cat(outs, 1), (0, 0, 0, rest)), F.pad(torch.cat(lses, 1), (0, rest), value=-math.inf)


def dropout_factors(shape, device, rate):
    """What the next call with dropout will multiply its weights by. The generator is left as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = draw_seed(device)
    streams = torch.arange(math.prod(shape[:-2]), device=device).view(*shape[:-2], 1, 1)
    rows, columns = (torch.arange(size, device=device) for size in shape[-2:])
    return (random_words(seed, streams, rows[:, None], columns).double() / 2**32 >= rate).double() / (1 - rate)


def check_attention(
    q,
    k,
    v,
    *,
    bias=None,
    sinks=None,
    dropout=0.0,
    with_lse=False,
    allow_rounded_out=False,
    attention=pullback.attention,
    formula=formula,
    shape=None,
    **options,
):
    """Hold the output, the log-sum-exp and every gradient to float64. Returns them by name."""
    inputs, biases = (q, k, v, *map(tensor_of, as_tuple(bias)), *as_tuple(sinks)), len(as_tuple(bias))
    dout = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    dlse = torch.randn(q.shape[:-1], device=q.device)
    factors = dropout_factors(shape or (*q.shape[:-1], k.shape[-2]), q.device, dropout) if dropout else None

    def run(function, dtype=None):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        outputs = function(*leaves)[: 1 + with_lse]
        cotangents = [cotangent.to(x.dtype) for x, cotangent in zip(outputs, (dout, dlse), strict=False)]
        return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, leaves, cotangents))]

    def named(terms):
        return {"bias": tuple(map(like, as_tuple(bias), terms))} | ({} if sinks is None else {"sinks": terms[-1]})

    def ours(q, k, v, *terms):
        return as_tuple(attention(q, k, v, **named(terms), dropout=dropout, return_lse=with_lse, **options))

    def plain(q, k, v, *terms):
        return formula(q, k, v, **named(terms), factors=factors, **options)

    names = ["out", *["lse"] * with_lse, "dq", "dk", "dv", *(f"dbias{n}" for n in range(biases))]
    names += ["dsinks"] * (sinks is not None)
    results = run(ours)
    floors = [None] * len(names)
    if allow_rounded_out:
        floors[-len(inputs) :] = effect_of_rounded_out(plain, inputs, results[0], dout)
    for compared in zip(names, results, run(plain), run(plain, torch.float64), floors, strict=True):
        assert_accurate(*compared)
    return dict(zip(names, results, strict=True))


def check_varlen(q, k, v, query_lengths, key_lengths, bounds_device=None, **options):
    """`check_attention` for sequences of these lengths in `[total, H, D]`. Results have their heads first."""
    bounds = [[0, *itertools.accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
    tensors = [torch.tensor(own, dtype=torch.int32, device=bounds_device or q.device) for own in bounds]
    longest = max(query_lengths), max(key_lengths)

    def ours(*qkv, **options):
        results = pullback.attention_varlen(*(x.transpose(0, 1) for x in qkv), *tensors, *longest, **options)
        return tuple(x.transpose(0, 1) for x in as_tuple(results))

    def plain(*qkv, **options):
        return packed_formula(*qkv, *bounds, **options)

    options |= {"attention": ours, "formula": plain, "shape": (len(query_lengths), q.shape[1], *longest)}
    return check_attention(*(x.transpose(0, 1) for x in (q, k, v)), **options)


def effect_of_rounded_out(plain, inputs, rounded_out, dout):
    """How far each gradient moves when sum(out * dout) is summed in float32 from `rounded_out`.

    That bounds the kernels' error, which the residual only lessens. It acts as a cotangent of the log-sum-exp, and
    stands out only where the true gradient cancels, as when a row has one key.
    """
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    out, lse = plain(*leaves)
    summing = torch.finfo(torch.float32).eps * (out.detach() * dout).norm(dim=-1)
    error = ((rounded_out - out.detach()) * dout).sum(-1) + summing * torch.randn_like(summing).sign()
    return torch.autograd.grad(lse, leaves, error, materialize_grads=True)


def make_qkv(device, batch, queries, keys=None, size=16, v_size=None, kv_heads=None, dtype=torch.float16):
    """`batch` is the leading axes and the heads."""
    kv_batch = (*batch[:-1], kv_heads or batch[-1])
    keys = queries if keys is None else keys
    shapes = ((*batch, queries, size), (*kv_batch, keys, size), (*kv_batch, keys, v_size or size))
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def padding_mask(device, lengths, keys):
    return torch.arange(keys, device=device) < torch.tensor(lengths, device=device).view(-1, 1, 1, 1)

"""Attention straight from its formula, and the tolerance that results are held to."""

import math

import torch

import pullback
from pullback.runtime.random import draw_seed, random_words


def assert_accurate(name, ours, plain, exact, extra_floor=0.0):
    """Every element is within twice plain PyTorch's worst error in the same dtype, plus a rounding floor."""
    assert ours.shape == exact.shape, name
    assert ours.dtype == plain.dtype, name
    finite = exact.isfinite()
    assert torch.equal(ours[~finite].double(), exact[~finite]), f"{name} differs where it should be infinite"
    if finite.any():
        ours, plain, exact, epsilon = ours[finite], plain[finite], exact[finite], torch.finfo(ours.dtype).eps
        floor = (epsilon + 16 * torch.finfo(torch.float32).eps) * max(exact.abs().max().item(), 1)
        allowed = 2 * (plain - exact).abs().max().item() + floor + extra_floor
        error = (ours - exact).abs().max().item()
        assert error <= allowed, f"{name} is wrong by {error:.3g}, where {allowed:.3g} is allowed"


def as_tuple(terms):
    return () if terms is None else terms if isinstance(terms, tuple) else (terms,)


def formula(q, k, v, bias=None, mask=None, causal=False, scale=None, factors=None):
    """The output and the log-sum-exp, computed in q's dtype."""
    heads, queries, keys = q.shape[-3], q.shape[-2], k.shape[-2]

    def per_head(x):
        return x.repeat_interleave(heads // x.shape[-3], -3) if x.ndim > 2 and x.shape[-3] not in (1, heads) else x

    scores = q @ per_head(k).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    for term in as_tuple(bias):
        scores = scores + per_head(term).to(q.dtype)
    kept = scores != -math.inf
    for term in as_tuple(mask):
        kept = kept & per_head(term)
    if causal:
        kept = kept.tril(0 if causal == "top-left" else keys - queries)
    empty = ~kept.any(-1, keepdim=True)
    scores = scores.masked_fill(~kept, -math.inf).masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)
    if factors is not None:
        weights = weights * factors.to(q.dtype)
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return weights @ per_head(v), lse.masked_fill(empty.squeeze(-1), -math.inf)


def dropout_factors(q, k, rate):
    """What the next call with dropout will multiply its weights by. The generator is left as it was."""
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        seed = draw_seed(q.device)
    streams = torch.arange(math.prod(q.shape[:-2]), device=q.device).view(*q.shape[:-2], 1, 1)
    rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    return (random_words(seed, streams, rows[:, None], columns).double() / 2**32 >= rate).double() / (1 - rate)


def check_attention(
    q, k, v, *, bias=None, dropout=0.0, with_lse=False, allow_rounded_out=False, attention=pullback.attention, **options
):
    """Hold the output, the log-sum-exp and every gradient to float64. Returns them by name."""
    inputs = (q, k, v, *as_tuple(bias))
    dout = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    dlse = torch.randn(q.shape[:-1], device=q.device)
    factors = dropout_factors(q, k, dropout) if dropout else None

    def run(function, dtype=None):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        outputs = function(*leaves[:3], bias=tuple(leaves[3:]))[: 1 + with_lse]
        cotangents = [cotangent.to(x.dtype) for x, cotangent in zip(outputs, (dout, dlse), strict=False)]
        return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, leaves, cotangents))]

    def ours(*tensors, bias):
        return as_tuple(attention(*tensors, bias=bias, dropout=dropout, return_lse=with_lse, **options))

    def plain(*tensors, bias):
        return formula(*tensors, bias=bias, factors=factors, **options)

    names = ["out", *["lse"] * with_lse, "dq", "dk", "dv", *(f"dbias{n}" for n in range(len(inputs) - 3))]
    results = run(ours)
    floors = [0.0] * len(names)
    if allow_rounded_out:
        floors[-len(inputs) :] = effect_of_rounded_out(plain, inputs, dout)
    for compared in zip(names, results, run(plain), run(plain, torch.float64), floors, strict=True):
        assert_accurate(*compared)
    return dict(zip(names, results, strict=True))


def effect_of_rounded_out(plain, inputs, dout):
    """How far each gradient moves when sum(out * dout) is off by one rounding of out, as it is in the kernels.

    That is the choice described under Accuracy in docs/attention.md. An error there acts as a cotangent of the
    log-sum-exp. It stands out only where the true gradient cancels, as when a row has one key.
    """
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    out, lse = plain(*leaves[:3], bias=tuple(leaves[3:]))
    error = torch.finfo(dout.dtype).eps * (out.detach() * dout).norm(dim=-1)
    moves = torch.autograd.grad(lse, leaves, error * torch.randn_like(error).sign(), materialize_grads=True)
    return [move.abs().max().item() for move in moves]


def make_qkv(device, batch, queries, keys=None, size=16, v_size=None, kv_heads=None, dtype=torch.float16):
    """`batch` is the leading axes and the heads."""
    kv_batch = (*batch[:-1], kv_heads or batch[-1])
    keys = queries if keys is None else keys
    shapes = ((*batch, queries, size), (*kv_batch, keys, size), (*kv_batch, keys, v_size or size))
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def padding_mask(device, lengths, keys):
    return torch.arange(keys, device=device) < torch.tensor(lengths, device=device).view(-1, 1, 1, 1)

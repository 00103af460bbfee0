"""Attention workloads: their tensors, their peers, and their right answers."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import pullback
from pullback.bench.bias_peers import Peer, installed_peers
from pullback.bench.case import OURS, TOLERANCE, Case, Contender, check_close, float_dtype
from pullback.bench.sparse import Pattern, layout_of, rule_of
from pullback.ops.attention.checks import Masks

REFERENCE_SCORES = 2**26


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    mask: Tensor | None
    causal: bool
    window: int | None
    dout: Tensor | None  # None if there is no backward
    layout: pullback.BlockLayout | None
    mask_as_bias: Tensor | None = None  # what contenders get in place of `mask`
    dropout: float = 0.0
    is_relative: bool = False  # `bias` is a table
    cu_seqlens: Tensor | None = None  # of the one sample's causal documents, which ours gets in place of `mask`
    longest: int = 0

    @property
    def packed(self) -> tuple[Any, ...]:
        """The arguments of `attention_varlen`."""
        qkv = (own.squeeze(0).transpose(0, 1) for own in self[:3])
        return *qkv, self.cu_seqlens, self.cu_seqlens, self.longest, self.longest

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in self[:4] if isinstance(x, Tensor) and self.dout is not None]

    @property
    def sides(self) -> tuple[int, int] | None:
        return None if self.window is None else (self.window - 1, 0)

    def pattern_mask(self) -> Tensor | None:
        """What causality, the window and the layout keep."""
        if not self.causal and self.layout is None:
            return None
        kept = torch.ones(self.q.shape[-2], self.k.shape[-2], dtype=torch.bool, device=self.q.device)
        if self.layout is not None:
            kept = self.layout.to_dense(self.layout.compress(kept[None, None]))[0, 0]
        kept = kept.tril_() if self.causal else kept
        return kept if self.window is None else kept.triu_(1 - self.window)

    def terms(self, mask: Masks) -> tuple[Any, Masks]:
        """`bias` and `mask` as `pullback.attention` takes them."""
        bias = pullback.RelativeBias(self.bias) if self.is_relative and self.bias is not None else self.bias
        return (bias, mask) if self.mask_as_bias is None else ((bias, self.mask_as_bias), None)

    def as_matrix(self, bias: Tensor) -> Tensor:
        return bias.unfold(-1, self.k.shape[-2], 1).flip(-2) if self.is_relative else bias

    def per_query_head(self, term: Tensor) -> Tensor:
        heads = self.q.shape[1]
        return term if term.shape[1] in (1, heads) else term.repeat_interleave(heads // term.shape[1], 1)


@dataclass(frozen=True)
class Attention:
    name: str
    shape: tuple[int, int, int, int]  # B, H, L, D
    kv_heads: int | None = None
    keys: int | None = None  # if not L
    v_size: int | None = None  # if not D
    dtype: torch.dtype | None = None  # if not the device's usual one
    transposed: bool = False  # q, k and v lie in memory as [B, L, H, D]
    # [1, H, L, L], [B, H, L, L], [B, Hkv, 1, L] or a table [1, H, 2L - 1], with its gradient
    bias: Literal["shared", "full", "key", "relative"] | None = None
    bias_dtype: torch.dtype | None = None
    key_mask: bool = False  # each sample keeps a prefix,
    kept: tuple[float, float] = (0.9, 1.0)  # of a random share between these
    additive: bool = False  # the key mask comes as a second bias, of 0 and -1e9
    dropout: float = 0.0
    top_keys: int | None = None  # a mask keeps those with the largest bias
    documents: Sequence[Sequence[int]] = ()  # where each sample is cut; a [B, 1, L, L] mask makes the parts causal
    packed: bool = False  # ours gets those of the one sample as cu_seqlens
    causal: bool = False
    window: int | None = None  # the keys that a causal query keeps, its own included
    decodes: bool = False  # one query and no backward; the bias is [B, H, 1, L]
    pattern: Pattern | None = None
    peers: Sequence[Literal["FlexAttention", "cuDNN"]] = ("FlexAttention", "cuDNN")  # besides SDPA

    def inputs(self, device: torch.device) -> Inputs:
        batch, heads, queries, size = self.shape
        kv_heads, length, queries = self.kv_heads or heads, self.keys or queries, 1 if self.decodes else queries
        dtype, v_size = self.dtype or float_dtype(device), self.v_size or size
        generator = torch.Generator(device).manual_seed(0)
        draw = functools.partial(torch.randn, dtype=dtype, device=device, generator=generator)
        bias = mask = None
        positions = torch.arange(length, device=device)
        if self.bias == "key":
            bias = draw((batch, heads if self.decodes else kv_heads, 1, length))
        elif self.bias == "relative":
            bias = draw((1, heads, queries + length - 1), dtype=self.bias_dtype or dtype)
        elif self.bias is not None:
            bias = draw((batch if self.bias == "full" else 1, heads, queries, length), dtype=self.bias_dtype or dtype)
        if self.key_mask:
            least, most = (math.ceil(share * length) for share in self.kept)
            kept = torch.randint(least, most + 1, (batch,), device=device, generator=generator)
            mask = positions < kept.view(batch, 1, 1, 1)
        if self.top_keys is not None and bias is not None:
            mask = torch.zeros_like(bias, dtype=torch.bool).scatter_(-1, bias.topk(self.top_keys).indices, True)
        if self.documents:
            document = _document_numbers(self.documents, positions)[:, None, None]
            mask = (document == document.mT) & (positions <= positions[:, None])
        shapes = (heads, queries, size), (kv_heads, length, size), (kv_heads, length, v_size), (heads, queries, v_size)
        q, k, v, dout = (
            draw((batch, rows, count, width)).transpose(1, 2) if self.transposed else draw((batch, count, rows, width))
            for count, rows, width in shapes
        )
        added = torch.where(mask, 0.0, -1e9).to(dtype) if self.additive and mask is not None else None
        layout = None if self.pattern is None else layout_of(self.pattern, length)
        x = Inputs(
            q, k, v, bias, mask, self.causal, self.window, None if self.decodes else dout, layout, added, self.dropout
        )
        for leaf in x.leaves:
            leaf.requires_grad_()
        if self.packed:
            bounds = [0, *self.documents[0], length]
            longest = max(end - start for start, end in itertools.pairwise(bounds))
            x = x._replace(cu_seqlens=torch.tensor(bounds, dtype=torch.int32, device=device), longest=longest)
        return x._replace(is_relative=self.bias == "relative")

    def prepare(self, device: torch.device) -> Case:
        x = self.inputs(device)
        expected = _expected(x)
        prepared = pullback.prepare_mask(x.mask) if self.documents and x.mask is not None else x.mask
        contenders = [_contender(OURS, _ours(x, prepared), x, expected, is_peer=False)]
        if self.documents and not self.packed:
            contenders.append(_contender(f"{OURS}, bool mask", _ours(x, x.mask), x, expected, is_peer=False))
        if self.top_keys is not None:
            whole = x._replace(mask=None)
            contenders.append(_contender(f"{OURS}, all keys", _ours(x, None), x, _expected(whole), False))
        if x.is_relative and x.bias is not None:
            dense = x._replace(bias=x.as_matrix(x.bias.detach()).contiguous().requires_grad_(), is_relative=False)
            contenders.append(_contender(f"{OURS}, dense bias", _ours(dense, x.mask), dense, _expected(dense), False))
        contenders.append(_contender("SDPA", _sdpa(x), x, expected))
        if "FlexAttention" in self.peers:
            flex = functools.cache(lambda: _flex(x, self.documents, self.pattern))  # spares --no-peers its block mask
            contenders.append(_contender("FlexAttention", lambda dropout: flex()(), x, expected))
        has_other_options = self.causal or self.dropout or self.kv_heads or self.keys or self.pattern
        if self.bias == "shared" and x.dout is not None and x.q.is_cuda and not has_other_options:
            contenders += [_bias_peer(*own, x, expected) for own in installed_peers(x.leaves, x.dout, x.mask)]
        is_bare = x.bias is None and x.mask is None and not x.dropout
        if "cuDNN" in self.peers and (x.bias is not None or self.key_mask):
            bare = x._replace(bias=None, mask=None, mask_as_bias=None, dropout=0.0)
            contenders.append(_on_cudnn(_contender("cuDNN, no bias", _sdpa(bare), bare, _expected(bare), False)))
        if "cuDNN" in self.peers and is_bare and x.layout is None:
            contenders.append(_on_cudnn(_contender("cuDNN", _sdpa(x), x, expected)))

        # A step has four GEMMs over D and three over Dv.
        # Each input is read by both passes, and each result and gradient crosses once or twice.
        share = math.prod(
            float(own.count_nonzero()) / own.numel() for own in (x.pattern_mask(), x.mask) if own is not None
        )
        size, v_size, rows = x.q.shape[-1], x.v.shape[-1], math.prod(x.q.shape[:-1])
        depth, crossings = (size + v_size, 1) if self.decodes else (4 * size + 3 * v_size, 3)
        traffic = rows * v_size * x.q.itemsize + sum(own.nbytes for own in (x.q, x.k, x.v, x.bias) if own is not None)
        return Case(contenders, 2 * depth * rows * x.k.shape[-2] * (1 if self.key_mask else share), crossings * traffic)


def _document_numbers(cuts: Sequence[Sequence[int]], positions: Tensor) -> Tensor:
    return (positions >= torch.tensor(cuts, device=positions.device)[..., None]).sum(1)


def _contender(
    name: str, attend: Callable[[float], Tensor], x: Inputs, expected: Sequence[Tensor], is_peer: bool = True
) -> Contender:
    """`attend` takes the dropout rate. Contenders drop different weights, so they are checked with none."""

    def step(dropout: float = x.dropout) -> list[Tensor]:
        out = attend(dropout)
        return [out] if x.dout is None else [out, *torch.autograd.grad(out, x.leaves, x.dout)]

    def check() -> None:
        names = ("out", "dq", "dk", "dv", "dbias")[: len(expected)]
        check_close(names, step(0.0), expected, TOLERANCE[x.q.dtype])

    return Contender(name, None if x.dout is None else functools.partial(attend, x.dropout), step, check, is_peer)


def _expected(x: Inputs) -> list[Tensor]:
    """The formula in fp32, a few samples and heads at a time."""
    (batch, heads, queries, size), keys, pattern_mask = x.q.shape, x.k.shape[-2], x.pattern_mask()
    out = x.q.new_zeros((batch, heads, queries, x.v.shape[-1]), dtype=torch.float32)
    results = [out, *(torch.zeros_like(leaf, dtype=torch.float32) for leaf in x.leaves)]
    count = max(1, REFERENCE_SCORES // (max(queries, size) * keys))

    def part(tensor: Tensor, samples: slice, head: int) -> Tensor:
        return tensor[samples if len(tensor) > 1 else slice(1), head * tensor.shape[1] // heads]

    for start, head in itertools.product(range(0, batch, count), range(heads)):
        own = functools.partial(part, samples=slice(start, start + count), head=head)
        parts = [own(tensor).detach().float().requires_grad_() for tensor in x[:4] if isinstance(tensor, Tensor)]
        q, k, v, *bias = parts
        scores = sum(map(x.as_matrix, bias), q @ k.mT / math.sqrt(size))
        for kept in (pattern_mask, None if x.mask is None else own(x.mask)):
            scores = scores if kept is None else scores.where(kept, -math.inf)
        out = scores.softmax(-1) @ v
        gradients = () if x.dout is None else torch.autograd.grad(out, parts, own(x.dout).float())
        for total, result in zip(results, (out, *gradients), strict=True):
            own(total).add_(result.detach())
    return results


def _ours(x: Inputs, mask: Masks) -> Callable[[float], Tensor]:
    if x.cu_seqlens is not None:
        return lambda dropout: pullback.attention_varlen(*x.packed, causal=True, dropout=dropout).transpose(0, 1)[None]
    bias, mask = x.terms(mask)
    return lambda dropout: pullback.attention(
        x.q, x.k, x.v, bias=bias, mask=mask, causal=x.causal, window=x.sides, layout=x.layout, dropout=dropout
    )


def _sdpa(x: Inputs) -> Callable[[float], Tensor]:
    """It takes one term, or `is_causal`. A pattern that it needs as a mask is built beforehand."""
    is_causal = x.causal and x.bias is None and x.mask is None and x.window is None and x.layout is None
    pattern_mask, grouped = None if is_causal else x.pattern_mask(), x.k.shape[1] != x.q.shape[1]

    def attend(dropout: float) -> Tensor:
        merged = None if x.bias is None else x.per_query_head(x.as_matrix(x.bias)).to(x.q.dtype)
        if x.mask_as_bias is not None:
            merged = x.mask_as_bias if merged is None else merged + x.mask_as_bias
        for kept in (pattern_mask, None if x.mask is None or x.mask_as_bias is not None else x.per_query_head(x.mask)):
            if kept is not None:
                merged = kept if merged is None else merged.where(kept, -math.inf if x.bias is not None else False)
        # The only fused kernel that gives a bias its gradient takes no grouped heads.
        k, v = (x.per_query_head(own) if x.bias is not None and x.dout is not None else own for own in (x.k, x.v))
        return F.scaled_dot_product_attention(x.q, k, v, merged, dropout, is_causal, enable_gqa=grouped)

    return attend


def _bias_peer(name: str, make: Callable[[], Peer], x: Inputs, expected: Sequence[Tensor]) -> Contender:
    @functools.cache
    def made() -> Any:
        (q, k, v, bias), dout, attend = make()
        return _contender(name, attend, x._replace(q=q, k=k, v=v, bias=bias, dout=dout), expected)

    return Contender(name, lambda: made().forward(), lambda: made().step(), lambda: made().check())


def _on_cudnn(contender: Contender) -> Contender:
    return replace(contender, settings=lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION))


def _flex(x: Inputs, documents: Sequence[Sequence[int]], pattern: Pattern | None) -> Callable[[], Tensor]:
    """Max-autotuned, with its block mask built beforehand."""
    from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention

    (batch, heads, queries, _), keys, window = x.q.shape, x.k.shape[-2], x.window
    rules: list[Callable[..., Tensor]] = []
    by_head = x.mask is not None and x.mask.shape[1] > 1
    if documents:
        document = _document_numbers(documents, torch.arange(keys, device=x.q.device))
        rules.append(lambda b, h, query, key: document[b, query] == document[b, key])
    elif x.mask is not None:
        kept = x.per_query_head(x.mask)[:, :, 0]
        rules.append(lambda b, h, query, key: kept[b, h if by_head else 0, key])
    if x.causal or documents:
        rules.append(lambda b, h, query, key: key <= query)
    if window is not None:
        rules.append(lambda b, h, query, key: query - key < window)
    if pattern is not None:
        rules.append(rule_of(pattern, keys, x.q.device))
    blocks = None
    if by_head and len(rules) == 1:
        # All rows are alike. Building them all would hold every head's mask at once.
        row = create_block_mask(rules[0], batch, heads, 128, keys, x.q.device)
        lists: list[Any] = [row.kv_num_blocks, row.kv_indices, row.full_kv_num_blocks, row.full_kv_indices]
        counts, places, full_counts, full_places = (own.repeat_interleave(-(-queries // 128), 2) for own in lists)
        blocks = BlockMask.from_kv_blocks(counts, places, full_counts, full_places, 128, rules[0], (queries, keys))
    elif rules:
        sizes = batch, heads if by_head else None, queries, keys
        blocks = create_block_mask(and_masks(*rules), *sizes, x.q.device, BLOCK_SIZE=64 if pattern else 128)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        is_by_key = bias is not None and bias.shape[2] == 1
        table = None if bias is None else bias.squeeze(2 if is_by_key else 0)

        def add_bias(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if table is None:
                return score
            if x.is_relative:
                return score + table[h, key - query + queries - 1]
            if is_by_key:
                return score + table[b, h // (heads // table.shape[1]), key]
            return score + (table[h, query, key] if table.ndim == 3 else table[b, h, query, key])

        out: Any = flex_attention(q, k, v, add_bias, blocks, enable_gqa=k.shape[1] != heads)
        return cast(Tensor, out)

    compiled = torch.compile(attend, mode="max-autotune-no-cudagraphs", dynamic=False)
    return lambda: compiled(x.q, x.k, x.v, x.bias)

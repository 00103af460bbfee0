"""One checked call of attention, and the shapes and strides of all that it returns."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pullback.ops.block_layout.structure import structure_of
from pullback.runtime.plan import empty, opaque
from pullback.runtime.sizes import ceil_div

# Kernels count positions in 32 bits, and a tile may reach past the end.
MAX_LENGTH = 2**30
LSE_PARTS = 2
FINITE_BITS = 0xFEFFFFFF  # a residual's words lack the lowest bit of one nibble, which lies in a float's exponent


class Call(NamedTuple):
    """The arguments of the forward operator, in its order.

    A field that differs from its default is a *feature*. Each backend lists those that it supports, so it refuses a
    new one until someone adds it there.

    In a varlen call q, k and v are `[H, total, D]`, with sequences end to end. The sequences then stand in for the
    leading axes, and biases and masks are indexed by position within a sequence.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None  # [H, 1, 1]
    slopes: Tensor | None = None  # [..., H, 1, 1]; ALiBi: a score loses this much for each key away from the diagonal
    seed: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    layout: Any = None  # a handle; for a backend, its structure. See block_layout/structure.py
    biases: Sequence[Tensor] = ()
    key_masks: Sequence[Tensor] = ()  # the same for all queries that read a key head
    mask_bits: Sequence[Tensor] = ()  # the other masks; see bitmask.py. An exported program leaves them as bools
    block_masks: Sequence[Tensor] = ()
    varlen_shape: Sequence[int] = ()  # (*leading, H, most queries, most keys) in a varlen call
    top_left: bool = False  # where the diagonal is anchored, if not at the bottom right
    left: int | None = None  # the local window: how many keys a query keeps on each side of the diagonal
    right: int | None = None
    scale: float = 1.0
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False  # whatever torch's setting is
    # New fields go last, so that older programs load.
    table: Tensor | None = None  # a relative bias, [..., H, 1, Lq + Lk - 1]
    selection: Tensor | None = None  # each block of queries' key blocks; see block_layout/selection.py
    block_size: int = 0  # the selection's
    by_token: bool = False  # whether it has a list for each query
    has_backward: bool = False  # whether one may follow

    @property
    def is_varlen(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the scores."""
        return tuple(self.varlen_shape) if self.is_varlen else (*self.q.shape[:-1], self.k.shape[-2])

    @property
    def is_empty(self) -> bool:
        """Whether there is no score at all."""
        return self.q.numel() == 0 or self.k.numel() == 0 or 0 in self.varlen_shape

    @property
    def has_window(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def keeps_residual(self) -> bool:
        """See common/residual.py."""
        return self.has_backward and self.q.dtype in (torch.float16, torch.bfloat16)

    @property
    def key_blocks(self) -> int:
        """Under a selection."""
        return ceil_div(self.shape[-1], self.block_size)

    @property
    def list_rows(self) -> int:
        """How many queries share one of the selection's lists."""
        return 1 if self.by_token else self.block_size

    @property
    def table_centre(self) -> int:
        """The entry of a table for the key that a query is aligned with."""
        return self.shape[-2 if self.top_left else -1] - 1

    @property
    def learned_terms(self) -> tuple[Tensor | None, ...]:
        """What can get a gradient, besides q, k and v."""
        return self.sinks, *self.biases, *([] if self.table is None else [self.table])

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    def with_structure(self) -> "Call":
        """As backends take it."""
        return self if self.layout is None else self._replace(layout=opaque(structure_of, self.layout))

    def missing_feature(self, supported: Collection[str]) -> str | None:
        """The first that is not among those, in users' words."""
        for name, default in self._field_defaults.items():
            if name not in supported and _differs(getattr(self, name), default):
                return _USERS_WORDS.get(name, name)
        return None

    def refusal(self, supported: Collection[str]) -> str | None:
        """Why kernels that have those features cannot run this call."""
        if feature := self.missing_feature(supported):
            return f"it does not support {feature}"
        return "the call has no scores" if self.is_empty else None


_USERS_WORDS = {
    "slopes": "ALiBi slopes",
    "table": "relative biases",
    "seed": "dropout",
    "cu_seqlens_q": "varlen batches",
    "layout": "block layouts",
    "selection": "blocks chosen on the device",
    "mask_bits": "per-query or per-query-head masks",
}


def _differs(value: Any, default: Any) -> bool:
    return value is not None if default is None else len(value) > 0 if default == () else bool(value != default)


class Outputs(NamedTuple):
    """`statistics` is `[..., H, n, Lq]`: each row's max, log(sum(exp(score - max))), and any words of the residual.

    The LSE's two parts stay apart because a max of -1e9 would swallow the logarithm.
    A sink counts as a score. A row with neither key nor sink holds a finite number and -inf.
    """

    out: Tensor
    statistics: Tensor


class Cotangents(NamedTuple):
    out: Tensor
    lse: Tensor | None


class Gradients(NamedTuple):
    """None where no gradient is wanted."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    biases: list[Tensor | None]
    table: Tensor | None


def residual_words(columns: int) -> int:
    return (columns + 31) // 32 * 4


def empty_outputs(call: Call) -> Outputs:
    q, numbers = call.q, LSE_PARTS + (residual_words(call.v.shape[-1]) if call.keeps_residual else 0)
    # Interleaved, so that fewer strides depend on the length, whose alignment Triton compiles for.
    order = (*range(q.ndim - 2), q.ndim - 1, q.ndim - 2)
    statistics = empty(q, (*q.shape[:-2], numbers, q.shape[-2]), call.accumulator_dtype, order)
    return Outputs(_empty_rows_like(q, call.v.shape[-1]), statistics)


def empty_gradients(call: Call, wanted: Sequence[bool]) -> Gradients:
    """`wanted` has an entry for each of the call's `learned_terms`."""
    dq, dk, dv = (_empty_rows_like(x, x.shape[-1]) for x in (call.q, call.k, call.v))
    terms = zip(call.learned_terms, wanted, strict=True)
    dsinks, *dbiases = (empty(term, term.shape) if want and term is not None else None for term, want in terms)
    dtable = None if call.table is None else dbiases.pop()
    return Gradients(dq, dk, dv, dsinks, dbiases, dtable)


def _empty_rows_like(like: Tensor, width: int) -> Tensor:
    """Contiguous rows, with the other axes in `like`'s order, so that undoing the caller's transpose is free."""
    return empty(like, (*like.shape[:-1], width), order=_order_of(like.stride()))


def _order_of(strides: Sequence[int]) -> tuple[int, ...]:
    order: list[int] = []
    for axis in range(len(strides) - 1):
        # An expanded axis has no place in memory, so it keeps its logical one.
        ahead = [place for place, other in enumerate(order) if 0 < strides[other] < strides[axis]]
        order.insert(ahead[0] if ahead else len(order), axis)
    return *order, len(order)


def matrix_shape(term: Tensor) -> tuple[int, int]:
    """The sizes of a bias or mask along the queries and the keys."""
    queries, keys = (1, 1, *term.shape)[-2:]
    return queries, keys


def varies(term: Tensor, axis: int) -> bool:
    """Whether a bias or mask may differ along a negative `axis`. An expanded one does not."""
    return term.ndim >= -axis and term.shape[axis] > 1 and term.stride(axis) != 0


def is_pair_term(term: Tensor) -> bool:
    """Whether a bias or mask has a value for each pair of a query and a key."""
    return varies(term, -2) and varies(term, -1)


def joint_batch(tensors: Sequence[Tensor]) -> list[int]:
    """The least batch shape over which all of these vary."""
    axes = range(-max(tensor.ndim for tensor in tensors), -2)
    return [max(tensor.shape[axis] if varies(tensor, axis) else 1 for tensor in tensors) for axis in axes]


def split_heads(tensor: Tensor, call: Call) -> Tensor:
    """View `[..., H or Hkv or 1, rows, columns]` as `[..., Hkv or 1, group or 1, rows, columns]`, at full rank."""
    tensor = tensor[(None,) * (len(call.shape) - tensor.ndim)]
    if tensor.shape[-3] == call.q.shape[-3]:
        return torch.unflatten(tensor, -3, (call.k.shape[-3], -1))
    return tensor.unsqueeze(-3)

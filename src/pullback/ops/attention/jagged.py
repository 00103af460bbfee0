"""Jagged nested tensors as varlen batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.runtime._torch_compat import cached_lengths, jagged_axis, longest_length


class Sequences(NamedTuple):
    """A jagged `[B, H, L, D]` or `[B, L, D]`, as `attention_varlen` takes it."""

    tokens: Tensor  # [total, H, D]
    cu_seqlens: Tensor
    max_seqlen: int
    places: Tensor | None  # each token's place in the values, if there are holes between the sequences

    @staticmethod
    def of(nested: Any) -> "Sequences":
        values, offsets, lengths = nested.values(), nested.offsets(), nested.lengths()
        tokens = values.transpose(0, 1) if nested.ndim == 4 else values.unsqueeze(1)
        if (longest := cached_lengths(nested)[1]) is None:  # compiled code cannot wait, and any bound will do
            longest = tokens.shape[0] if torch.compiler.is_compiling() else longest_length(nested)
        if lengths is None:
            return Sequences(tokens, offsets, longest, None)
        # The total stays, for only the GPU knows how many tokens are left. Those past the last sequence give zeros.
        cu_seqlens, packed = F.pad(lengths.cumsum(0), (1, 0)), torch.arange(tokens.shape[0], device=tokens.device)
        sequence = torch.searchsorted(cu_seqlens[1:], packed, right=True)
        places = (packed + (offsets - cu_seqlens)[sequence]).clamp(0, tokens.shape[0] - 1)
        return Sequences(tokens.index_select(0, places), cu_seqlens, longest, places)

    def unpacked(self, tokens: Tensor, like: Tensor) -> Tensor:
        """The inverse of `of`, for a result with these sequences."""
        if self.places is not None:
            tokens = torch.zeros_like(tokens).index_add(0, self.places, tokens)
        return nested_like(tokens, like).transpose(1, 2) if like.ndim == 4 else nested_like(tokens.squeeze(1), like)


def nested_like(values: Tensor, like: Any) -> Tensor:
    """With the same offsets, so that the two can be added. The first axis of `values` becomes the jagged one."""
    shortest, longest = cached_lengths(like)
    return torch.nested.nested_tensor_from_jagged(values, like.offsets(), like.lengths(), 1, shortest, longest)


def has_jagged_lengths(names: Sequence[str], *given: Tensor) -> bool:
    """Check nested tensors. If their lengths are not jagged, their second batch axis is."""
    first = given[0]
    for name, tensor in zip(names, given, strict=True):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
            kind = getattr(tensor, "layout", type(tensor).__name__)
            raise TypeError(f"{name} must be a nested tensor with layout=torch.jagged if any is nested, but got {kind}")
        if tensor.ndim != first.ndim or jagged_axis(tensor) != jagged_axis(first) or tensor.size(0) != first.size(0):
            raise ValueError(
                f"{name} must have {names[0]}'s rank, batch size and jagged axis, but {names[0]} is "
                f"{list(first.shape)} and {name} is {list(tensor.shape)}"
            )
    if first.ndim in (3, 4) and jagged_axis(first) == first.ndim - 2:
        return True
    if first.ndim < 4 or jagged_axis(first) != 1:
        raise ValueError(
            f"{names[0]} must be [B, H, L, D] or [B, L, D] with L jagged, or [B, N, ..., L, D] with N jagged, "
            f"but is {list(first.shape)}"
        )
    return False

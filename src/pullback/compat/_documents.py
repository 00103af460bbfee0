"""The documents of a padding-free batch in transformers."""

import functools
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pullback.compat._causal_mask import CausalMask
from pullback.runtime._torch_compat import assert_on_device
from pullback.runtime.uploads import is_capturing
from pullback.switching.frames import frames_within

_UNREAD = "position_ids restart, so a compiled or captured padding-free batch needs cu_seq_lens_q, or use_cache=False"


def with_documents(
    mask: Tensor | CausalMask | None, has_padding: bool, chunk: int | None
) -> Tensor | CausalMask | None:
    """For a new mask. With a cache transformers does not look for them, and some models' layers get no sign of them.

    The function that asks for a mask has the positions, but does not hand them on. Llama 4's mask keeps to a `chunk`.
    """
    if has_padding and isinstance(mask, CausalMask):  # then positions that restart are no sign of documents
        mask.documents = []
    if mask is None or has_padding or torch.compiler.is_compiling():
        return mask
    positions = next(frames_within(None)).f_locals.get("position_ids")
    if isinstance(mask, CausalMask):
        mask.positions = positions
    elif _describe_rows(positions, mask.shape[0], *mask.shape[2:]):
        starts = _starts(positions.to(mask.device))
        if chunk is not None:  # each document has chunks of its own
            tokens = torch.arange(starts.shape[1], device=mask.device)
            mask, starts = tokens <= tokens[:, None], (tokens - (tokens * starts).cummax(1).values) % chunk == 0
        documents = starts.cumsum(1)
        return mask & (documents[:, None, :, None] == documents[:, None, None, :])
    return mask


def _describe_rows(positions: object, batch: int, queries: int, keys: int) -> TypeGuard[Tensor]:
    return isinstance(positions, Tensor) and positions.shape == (batch, queries) and queries == keys


def _starts(positions: Tensor) -> Tensor:
    return positions == positions[:, :1]


def bounds_for(module: Any, query: Tensor, key: Tensor, mask: object, options: dict[str, Any]) -> Tensor | None:
    """Where each starts and the last ends. Models hand them to every layer, though they describe only text."""
    is_unpadded = isinstance(mask, CausalMask) and mask.padding is None
    if not is_unpadded and options.get("cu_seq_lens_q") is None and options.get("cu_seq_lens_k") is None:
        return None
    config = getattr(module, "config", None)
    may_read = not (torch.compiler.is_compiling() or is_capturing(query.device))
    if config is not None and not hasattr(config, "vocab_size"):
        return None
    sides = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    given = [torch.as_tensor(own).flatten() for own in sides if own is not None]
    if not given:
        assert isinstance(mask, CausalMask)
        positions = mask.positions if options.get("position_ids") is None else options["position_ids"]
        if _describe_rows(positions, query.shape[0], query.shape[-2], key.shape[-2]):
            return _bounds_at_restarts(mask, positions, may_read)
        return None
    bounds = given[0]
    if getattr(config, "is_encoder_decoder", False) or query.shape[-2] != key.shape[-2]:
        if len(bounds) == 2:  # one document has no other to be kept from
            return None
        raise NotImplementedError(
            f'{type(module).__name__} got cu_seq_lens_q, but attn_implementation="pullback" takes padding-free batches '
            "only for self-attention with no cached or preallocated keys, and not in an encoder-decoder"
        )
    if may_read:
        _check(bounds, given[-1], query.shape[0] * query.shape[-2])
    return bounds


def _bounds_at_restarts(mask: CausalMask, positions: Tensor, may_read: bool) -> Tensor | None:
    """Reading waits for the GPU, so the batch's mask keeps the answer for the later layers."""
    if mask.documents is None and not may_read:
        assert_on_device(~_starts(positions)[:, 1:].any(), _UNREAD)
        return None
    if mask.documents is None:
        mask.documents = [*_starts(positions.cpu()).flatten().nonzero()[:, 0].tolist(), positions.numel()]
    return torch.tensor(mask.documents, device="cpu") if len(mask.documents) > len(positions) + 1 else None


@functools.lru_cache(maxsize=1)
def _check(bounds: Tensor, key_bounds: Tensor, tokens: int) -> None:
    """A model may add tokens of its own. Reading waits for the GPU, so only the first layer does."""
    if (listed := bounds.tolist()) != key_bounds.tolist():
        raise ValueError("cu_seq_lens_k must equal cu_seq_lens_q in self-attention, but differs")
    if (end := listed[-1]) != tokens:
        raise ValueError(
            f"cu_seq_lens_q must end at the {tokens} tokens that attention gets, but ends at {end}. "
            "Count padding as a last document"
        )


def longest(given: int | Tensor | None, bounds: Tensor, tokens: int) -> int:
    if given is None:
        return int(bounds.diff().max()) if bounds.is_cpu and not torch.compiler.is_compiling() else tokens
    return int(given) if isinstance(given, Tensor) else given


def same_document(bounds: Tensor, rows: Tensor) -> Tensor:
    """`[B, 1, L, L]`, for the tokens of `[B, H, L, D]`."""
    batch, _, length, _ = rows.shape
    tokens = torch.arange(batch * length, device=rows.device).view(batch, length)
    documents = torch.bucketize(tokens, bounds.to(rows.device), right=True)
    return documents[:, None, :, None] == documents[:, None, None, :]

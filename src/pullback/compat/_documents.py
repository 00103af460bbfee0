"""The documents of a padding-free batch in transformers."""

import functools
from typing import Any

import torch
from torch import Tensor

from pullback.compat._causal_mask import CausalMask
from pullback.runtime.uploads import is_capturing


def bounds_for(module: Any, query: Tensor, key: Tensor, mask: object, options: dict[str, Any]) -> Tensor | None:
    """Where each starts and the last ends. Models hand them to every layer, though they describe only text."""
    is_one_row = isinstance(mask, CausalMask) and mask.padding is None and query.shape[0] == 1
    if not is_one_row and options.get("cu_seq_lens_q") is None and options.get("cu_seq_lens_k") is None:
        return None
    config = getattr(module, "config", None)
    may_read = not (torch.compiler.is_compiling() or is_capturing(query.device))
    if config is not None and not hasattr(config, "vocab_size"):
        return None
    given = [torch.as_tensor(own).flatten() for side in "qk" if (own := options.get(f"cu_seq_lens_{side}")) is not None]
    if not given:
        positions = options.get("position_ids")
        has_positions = isinstance(positions, Tensor) and positions.shape == (1, key.shape[-2])
        if may_read and has_positions and isinstance(mask, CausalMask) and query.shape[-2] == key.shape[-2]:
            return _bounds_at_restarts(mask, positions)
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


def _bounds_at_restarts(mask: CausalMask, positions: Any) -> Tensor | None:
    """With a cache transformers does not look for them, and some models do not hand their bounds on.

    Reading waits for the GPU, so the batch's mask keeps the answer for the later layers.
    """
    if mask.documents is None:
        row = positions[0].cpu()
        restarts = ((row[1:] == row[0]) & (row[1:] < row[:-1])).nonzero()[:, 0] + 1
        mask.documents = [0, *restarts.tolist(), len(row)]
    return torch.tensor(mask.documents, device="cpu") if len(mask.documents) > 2 else None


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

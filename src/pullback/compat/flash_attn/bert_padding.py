"""Between padded batches and varlen ones. Unpadding waits for the GPU, because the mask sets the result's size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.runtime.checks import check_device, check_index_dtype, check_tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    _check_indices(indices, "input", input)
    return input.index_select(0, indices.to(input.device))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """That many rows of zeros, with `values` at `indices`."""
    return _scattered("values", values, indices, first_axis_dim)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: `[total, ...]` becomes `[batch, seqlen, ...]`, padded with zeros."""
    return torch.unflatten(_scattered("hidden_states", hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the tokens of `[B, L, ...]` where either mask, `[B, L]`, is not 0.

    Returns:
        Those tokens, their indices among the B * L, `cu_seqlens`, the longest length, and how many tokens
        `attention_mask` alone keeps in each row.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        check_device("unused_mask", unused_mask.device, "attention_mask's", attention_mask.device)
        kept = used | (unused_mask != 0)
    return *_unpadded(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences, whose lengths the mask lists. It returns `unpad_input`'s first four."""
    _check_mask("attention_mask_in_length", lengths := attention_mask_in_length, hidden_states)
    room, totals = lengths.shape[1], lengths.sum(1, keepdim=True)
    if (lengths < 0).any() | (totals > room).any():
        raise ValueError(f"attention_mask_in_length must hold lengths that add up to at most {room} in each row")
    return _unpadded(hidden_states, torch.arange(room, device=lengths.device) < totals, lengths[lengths != 0])


def _unpadded(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, lengths = kept.flatten().nonzero()[:, 0], F.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def _scattered(name: str, values: Tensor, indices: Tensor, rows: int) -> Tensor:
    _check_indices(indices, name, values)
    if indices.shape[0] != values.shape[0]:
        raise ValueError(f"indices must be [{values.shape[0]}], one for each row of {name}, but got {len(indices)}")
    return values.new_zeros(rows, *values.shape[1:]).index_copy_(0, indices.to(values.device, torch.int64), values)


def _check_indices(indices: Tensor, name: str, rows: Tensor) -> None:
    check_tensor(name, rows)
    check_tensor("indices", indices)
    check_index_dtype("indices", indices.dtype)
    if indices.ndim != 1 or rows.ndim == 0:
        shapes = f"{list(indices.shape)} and {list(rows.shape)}"
        raise ValueError(f"indices must be [total] and {name} [rows, ...], but got {shapes}")


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    check_tensor("hidden_states", hidden_states)
    check_tensor(name, mask)
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        shapes = f"{list(mask.shape)} and {list(hidden_states.shape)}"
        raise ValueError(f"{name} must be [B, L] and hidden_states [B, L, ...], but got {shapes}")

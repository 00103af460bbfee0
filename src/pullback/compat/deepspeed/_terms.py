"""DeepSpeed's `rpe` and masks, checked under their own names and turned into biases and bool masks."""

from typing import NamedTuple

from torch import Tensor

from pullback.runtime.checks import check_device, check_float_dtype, check_tensor


class Scores(NamedTuple):
    """What the terms must fit."""

    shape: tuple[int, int, int, int]
    source: Tensor  # the argument whose device they share
    source_name: str


def biases_and_masks(
    scores: Scores,
    rpe: Tensor | None,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    key_padding_mask_mode: str,
    attn_mask_mode: str,
) -> tuple[list[Tensor], list[Tensor]]:
    check_modes(key_padding_mask_mode, attn_mask_mode)
    biases, masks, given = [], [], []
    if rpe is not None:
        check_broadcasts("rpe", rpe, scores)
        check_float_dtype("rpe", rpe.dtype)
        biases.append(rpe)
    if key_padding_mask is not None:
        given.append(
            ("key_padding_mask", over_keys("key_padding_mask", key_padding_mask, scores), key_padding_mask_mode)
        )
    if attn_mask is not None:
        given.append(("attn_mask", _over_pairs("attn_mask", attn_mask, scores), attn_mask_mode))
    for name, mask, mode in given:
        if mode == "mul":
            masks.append(mask.bool())
        elif mask.is_floating_point():
            biases.append(mask)
        else:
            raise TypeError(
                f"{name} must be a float tensor under {name}_mode='add', but got {mask.dtype}, whose 0 and 1 would "
                f"hide nothing. Pass {name}_mode='mul' to hide its zeros, or {name}.float() to add it"
            )
    return biases, masks


def check_modes(key_padding_mask_mode: str, attn_mask_mode: str) -> None:
    for name, mode in (("key_padding_mask_mode", key_padding_mask_mode), ("attn_mask_mode", attn_mask_mode)):
        if mode not in ("add", "mul"):
            raise ValueError(f"{name} must be 'add' or 'mul', but got {mode!r}")


def check_broadcasts(name: str, term: Tensor, scores: Scores) -> None:
    _check_placed(name, term, scores)
    if not _broadcasts(term, scores):
        raise ValueError(f"{name} must broadcast to [B, H, M, N], {list(scores.shape)}, but got {list(term.shape)}")


def over_keys(name: str, mask: Tensor, scores: Scores) -> Tensor:
    """`[B, N]`, with any further axes of size 1 after the first, as `[B, 1, 1, N]`."""
    _check_placed(name, mask, scores)
    batch, _, _, keys = scores.shape
    rows = mask if mask.ndim > 1 else mask[None]
    if (rows.shape[0] != 1 and rows.shape[0] != batch) or [size for size in rows.shape[1:] if size != 1] != [keys]:
        raise ValueError(f"{name} must be [B, N], {[batch, keys]}, but got {list(mask.shape)}")
    return rows.reshape(rows.shape[0], 1, 1, keys)


def _over_pairs(name: str, mask: Tensor, scores: Scores) -> Tensor:
    _check_placed(name, mask, scores)
    pairs = list(scores.shape[2:])
    if [size for size in mask.shape if size != 1] == pairs:
        return mask.reshape(pairs)
    if mask.ndim == 4 and list(mask.shape[2:]) == pairs and _broadcasts(mask, scores):
        return mask
    raise ValueError(f"{name} must be [M, N], {pairs}, or [B or 1, H or 1, M, N], but got {list(mask.shape)}")


def _check_placed(name: str, term: Tensor, scores: Scores) -> None:
    check_tensor(name, term)
    check_device(name, term.device, f"{scores.source_name}'s", scores.source.device)


def _broadcasts(term: Tensor, scores: Scores) -> bool:
    axes = range(-term.ndim, 0)
    return term.ndim <= 4 and all(term.shape[axis] == 1 or term.shape[axis] == scores.shape[axis] for axis in axes)

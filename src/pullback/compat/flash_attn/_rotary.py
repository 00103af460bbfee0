"""Rotary position embeddings, for `flash_attn_with_kvcache`."""

from typing import NamedTuple

import torch
from torch import Tensor

from pullback.runtime.checks import check_device, check_float_dtype, check_tensor


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool  # whether a pair is two neighbours, or one from each half of the rotated channels

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is `[B, L, H, D]`, and `positions` `[B, L or 1]`. Channels after the pairs stay as they are."""
        # Positions on a GPU are not checked before this runs.
        positions = positions.clamp(0, self.cos.shape[0] - 1)
        dtype, width = torch.promote_types(x.dtype, torch.float32), 2 * self.cos.shape[1]
        cos, sin = (table[positions].unsqueeze(2).to(dtype) for table in (self.cos, self.sin))
        axis, shape = (-1, (width // 2, 2)) if self.interleaved else (-2, (2, width // 2))
        first, second = x[..., :width].unflatten(-1, shape).unbind(axis)
        turned = torch.stack((first * cos - second * sin, first * sin + second * cos), axis)
        return torch.cat((turned.flatten(-2).to(x.dtype), x[..., width:]), -1)


def checked_rotary(cos: Tensor | None, sin: Tensor | None, interleaved: bool, k: Tensor | None) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None or k is None:
        raise ValueError("rotary_cos and rotary_sin must be given together, and with new k and v")
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table)
        check_float_dtype(name, table.dtype)
        check_device(name, table.device, "q's", k.device)
    if cos.ndim != 2 or sin.shape != cos.shape or cos.shape[0] == 0 or 2 * cos.shape[1] > k.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin must both be [positions, at most {k.shape[-1] // 2}], but got "
            f"{list(cos.shape)} and {list(sin.shape)}"
        )
    return Rotary(cos, sin, bool(interleaved))

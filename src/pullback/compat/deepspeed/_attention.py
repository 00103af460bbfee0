"""`SparseSelfAttention`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pullback.compat.deepspeed._configs import SparsityConfig, whole_blocks
from pullback.compat.deepspeed._counted import counting_writes
from pullback.compat.deepspeed._layout_cache import LayoutCache, build_layout
from pullback.compat.deepspeed._operators import MatMul, Softmax
from pullback.compat.deepspeed._terms import Scores, biases_and_masks, check_modes
from pullback.ops.attention.api import attention
from pullback.ops.block_layout.checks import check_extent, checked_block_size, checked_blocks
from pullback.ops.block_layout.layout import BlockLayout
from pullback.runtime._torch_compat import graph_break
from pullback.runtime.checks import check_tensor, checked_alike
from pullback.runtime.explain import is_explaining

# DeepSpeed's default, though it cannot make a layout.
NO_PATTERN = SparsityConfig(num_heads=4)


class SparseSelfAttention(nn.Module):
    """Attention within the blocks of `sparsity_config`'s pattern, as one fused operator.

    The buffer `master_layout` holds the pattern for `max_seq_length`, and shorter sequences use its top-left corner.
    A mask's mode is "add", which adds it to the scores, or "mul", which hides those where it is zero.
    """

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig = NO_PATTERN,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = 2048,
    ) -> None:
        super().__init__()
        if not hasattr(sparsity_config, "make_layout"):
            raise TypeError(f"sparsity_config must be a SparsityConfig, but got {type(sparsity_config).__name__}")
        check_modes(key_padding_mask_mode, attn_mask_mode)
        block = checked_block_size(sparsity_config.block, "block")
        side = whole_blocks("max_seq_length", max_seq_length, block)
        check_extent("max_seq_length", (getattr(sparsity_config, "num_heads", 1), side, side), block)
        self.sparsity_config = sparsity_config
        self.key_padding_mask_mode, self.attn_mask_mode = key_padding_mask_mode, attn_mask_mode
        self._corners = LayoutCache()  # pickled modules hold it under this name
        self._need_layout_synchronization = True
        self.register_buffer("master_layout", sparsity_config.make_layout(max_seq_length))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """`query`, `key`, `value` and the result are `[B, H, L, D]`.

        Args:
            rpe: Added to the scores, `[B, H, L, L]`. It gets its gradient.
            key_padding_mask: `[B, L]`
            attn_mask: `[L, L]`. A unidirectional pattern is causal only by block, so pass the causal mask here.
        """
        query, key, value = self._checked_inputs(query, key, value)
        batch, heads, length, _ = query.shape
        scores = Scores((batch, heads, length, length), query, "query")
        modes = self.key_padding_mask_mode, self.attn_mask_mode
        biases, masks = biases_and_masks(scores, rpe, key_padding_mask, attn_mask, *modes)
        if not torch.compiler.is_compiling():
            layout = self._block_layout(length, query.device)
        elif length in self._corners.layouts and not self._awaits_first_rank():
            layout = self._corners.layouts[length]
        else:
            graph_break("SparseSelfAttention needs one uncompiled call for each length")
            layout = torch.compiler.disable(self._block_layout)(length, query.device)
        return attention(query, key, value, layout=layout, bias=biases, mask=masks)

    def get_layout(self, L: int) -> Tensor:
        """The blocks for length `L`, as a new tensor on the CPU."""
        self._check_length("L", L)
        return self._current_cache(L, self.master_layout.device).blocks(L)

    def get_ops(self, H: int, L: int) -> tuple[MatMul, MatMul, Softmax]:
        """`query @ key.mT`, `weights @ value` and the softmax, for a subclass that needs the weights."""
        self._check_length("L", L)
        return self._current_cache(L, self.master_layout.device).operators(L)

    def transpose_key_for_scores(self, x: Tensor, L: int) -> Tensor:
        """Keys may also come as `[B, H, D, L]`."""
        return x if x.shape[2] == L else x.mT

    def transpose_mask_for_sparse(self, qtype: torch.dtype, x: Tensor, is_key_padding_mask: bool = False) -> Tensor:
        """A mask in that dtype and without its axes of size 1. A key padding mask keeps its first."""
        return x.to(qtype).squeeze(tuple(range(1 if is_key_padding_mask else 0, x.ndim)))

    def _checked_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = checked_alike(("query", "key", "value"), query, key, value)
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            if tensor.ndim != 4:
                raise ValueError(f"{name} must be [B, H, L, D], but got shape {list(tensor.shape)}")
        keys = self.transpose_key_for_scores(key, query.shape[2])
        if keys.shape != query.shape or value.shape != query.shape:
            raise NotImplementedError(
                f"key and value must have query's shape, {list(query.shape)}, for self-attention, "
                f"but got {list(key.shape)} and {list(value.shape)}"
            )
        heads = self.master_layout.shape[0] if self.master_layout.ndim == 3 else 1
        if heads != 1 and heads != query.shape[1]:
            raise ValueError(f"query must have sparsity_config's {heads} heads, but has {query.shape[1]}")
        self._check_length("query's length", query.shape[2])
        return query, keys, value

    def _check_length(self, name: str, length: int) -> None:
        block = self.sparsity_config.block
        whole_blocks(name, length, block)
        if length > (longest := min(self.master_layout.shape[-2:]) * block):
            raise ValueError(f"{name} must be at most max_seq_length, {longest}, but got {length}")

    def _block_layout(self, length: int, device: torch.device) -> BlockLayout:
        if is_explaining():  # it must not broadcast, or change the buffer or the cache
            block = self.sparsity_config.block
            return build_layout(checked_blocks(self.master_layout, block, "master_layout"), block, length)
        return self._current_cache(length, device).layout(length)

    def _current_cache(self, length: int, device: torch.device) -> LayoutCache:
        if self._awaits_first_rank():
            # On the inputs' device: the buffer may have stayed on the CPU, which NCCL does not serve.
            received = self.master_layout.to(device, copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(received, src=0)
            # In place, since DDP keeps hold of a module's buffers.
            self._corners.read(self._versioned_master().copy_(received), self.sparsity_config.block)
            self._need_layout_synchronization = False
        self._corners.refresh(self._versioned_master(), self.sparsity_config.block, length)
        return self._corners

    def _awaits_first_rank(self) -> bool:
        return self._need_layout_synchronization and dist.is_available() and dist.is_initialized()

    def _versioned_master(self) -> Tensor:
        master = self._buffers["master_layout"] = counting_writes(self.master_layout)
        return master

    # A compiled forward does not look at the buffer, so assigning and loading take effect at once.
    def _reload_cache(self) -> None:
        if self._corners.layouts and not self.master_layout.is_meta:
            self._corners.read(self._versioned_master(), self.sparsity_config.block)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "master_layout":
            check_tensor(name, value)
        super().__setattr__(name, value)
        if name == "master_layout":
            self._reload_cache()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseSelfAttention":
        """`to_empty` keeps the pattern, for no initialiser would put it back."""
        before = self.master_layout
        super()._apply(fn, recurse)
        if (after := self.master_layout) is not before and not after.is_meta:
            length = before.shape[-1] * self.sparsity_config.block
            self._versioned_master().copy_(self.sparsity_config.make_layout(length) if before.is_meta else before)
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._reload_cache()

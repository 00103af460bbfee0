"""`BertSparseSelfAttention`, and its form for the layers of transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from pullback.compat.deepspeed._attention import SparseSelfAttention
from pullback.compat.deepspeed._configs import FixedSparsityConfig, SparsityConfig
from pullback.compat.deepspeed._terms import Scores, check_broadcasts, over_keys
from pullback.runtime.checks import check_tensor

DEFAULT_PATTERN = FixedSparsityConfig(num_heads=4)
# The length of every master_layout in a checkpoint of DeepSpeed's.
SAVED_LENGTH = 2048


class BertSparseSelfAttention(nn.Module):
    """BERT's three projections and `SparseSelfAttention`. `config` has `hidden_size` and `num_attention_heads`."""

    def __init__(self, config: Any, sparsity_config: SparsityConfig = DEFAULT_PATTERN) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        if width % heads != 0:
            raise ValueError(f"config.hidden_size must be a multiple of num_attention_heads, {heads}, but got {width}")
        self.num_attention_heads, self.attention_head_size, self.all_head_size = heads, width // heads, width
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        # RoBERTa counts two positions that no token has.
        positions = getattr(config, "max_position_embeddings", 0)
        longest = SAVED_LENGTH if positions <= SAVED_LENGTH + 2 else positions + -positions % sparsity_config.block
        self.sparse_self_attention = SparseSelfAttention(sparsity_config, max_seq_length=longest)

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """`[B, L, hidden_size]` as `[B, H, L, D]`."""
        return x.view(*x.shape[:-1], self.num_attention_heads, self.attention_head_size).transpose(1, 2)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
        """`hidden_states` and the result are `[B, L, hidden_size]`. The mask is additive, `[B, 1, 1, L]`."""
        scores = self._scores_of(hidden_states)
        padding = None if attention_mask is None else over_keys("attention_mask", attention_mask, scores)
        is_added = self.sparse_self_attention.key_padding_mask_mode == "add"
        if padding is not None and is_added and not padding.is_floating_point():
            raise TypeError(
                f"attention_mask must be a float tensor to add, with -10000 for padding, but got {padding.dtype}"
            )
        return self._attend(hidden_states, key_padding_mask=padding)

    def _scores_of(self, hidden_states: Tensor) -> Scores:
        check_tensor("hidden_states", hidden_states)
        if hidden_states.ndim != 3 or hidden_states.shape[2] != self.all_head_size:
            raise ValueError(f"hidden_states must be [B, L, {self.all_head_size}], but got {list(hidden_states.shape)}")
        batch, length, _ = hidden_states.shape
        if length % (block := self.sparse_self_attention.sparsity_config.block) != 0:
            raise ValueError(
                f"hidden_states' length must be a multiple of block, {block}, but got {length}. "
                "SparseAttentionUtils.pad_to_block_size pads a model's inputs"
            )
        return Scores((batch, self.num_attention_heads, length, length), hidden_states, "hidden_states")

    def _attend(self, hidden_states: Tensor, **terms: Tensor | None) -> Tensor:
        qkv = [self.transpose_for_scores(project(hidden_states)) for project in (self.query, self.key, self.value)]
        out: Tensor = self.sparse_self_attention(*qkv, **terms)
        return out.transpose(1, 2).flatten(2)


class TransformersSparseSelfAttention(BertSparseSelfAttention):
    """The same weights, called as transformers calls them: with its masks and keywords, and for a pair."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        for name in ("past_key_values", "cache"):  # by the version of transformers
            if options.get(name) is not None:
                raise NotImplementedError(f"{name} must be None: sparse self-attention takes no cache")
        if options.get("output_attentions"):
            raise NotImplementedError("output_attentions must be False: sparse self-attention stores no weights")
        scores = self._scores_of(hidden_states)
        if attention_mask is None:
            return self._attend(hidden_states), None
        if not isinstance(attention_mask, Tensor):
            raise TypeError(
                f"attention_mask must be a tensor, but got {type(attention_mask).__name__}. "
                'Build the model with attn_implementation "sdpa", "eager" or "pullback"'
            )
        if attention_mask.ndim == 2:  # FlashAttention's, where 0 is padding
            attention_mask = over_keys("attention_mask", attention_mask, scores).to(torch.bool)
        check_broadcasts("attention_mask", attention_mask, scores)
        if attention_mask.is_floating_point():
            return self._attend(hidden_states, rpe=attention_mask), None
        return self._attend(hidden_states, attn_mask=attention_mask.bool().expand(scores.shape)), None

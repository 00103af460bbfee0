"""`SparseAttentionUtils`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.compat.deepspeed._attention import NO_PATTERN
from pullback.compat.deepspeed._bert import BertSparseSelfAttention, TransformersSparseSelfAttention
from pullback.compat.deepspeed._configs import SparsityConfig
from pullback.ops.block_layout.checks import counted

# The rows at the start of each family's position table that no token's position uses.
RESERVED_POSITIONS = {"bert": 0, "roberta": 2}

Layers = TypeVar("Layers", bound=Iterable[Any])


class SparseAttentionUtils:
    """Gives a pretrained BERT or RoBERTa sparse attention and a longer context. Models are changed in place."""

    @staticmethod
    def extend_position_embedding(model: Any, max_position: int) -> Any:
        """Repeat the learned positions until there are `max_position`."""
        backbone, reserved = _backbone_of(model)
        embeddings = backbone.embeddings
        table = embeddings.position_embeddings
        learned = table.weight.shape[0] - reserved
        if counted("max_position", max_position) <= learned:
            raise ValueError(f"max_position must be more than the model's {learned} positions, but got {max_position}")
        positions = torch.arange(reserved + max_position, device=table.weight.device)
        sources = torch.where(positions < reserved, positions, (positions - reserved) % learned + reserved)
        table.weight.data, table.weight.grad = table.weight.data[sources], None
        table.num_embeddings = model.config.max_position_embeddings = len(positions)
        # transformers takes a call's default positions and token types from these buffers.
        if hasattr(embeddings, "position_ids"):
            embeddings.position_ids = positions[None]
        if hasattr(embeddings, "token_type_ids"):
            embeddings.token_type_ids = torch.zeros_like(positions[None])
        return model

    @staticmethod
    def update_tokenizer_model_max_length(tokenizer: Any, max_position: int) -> Any:
        tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = counted("max_position", max_position)
        return tokenizer

    @staticmethod
    def replace_model_self_attention_with_sparse_self_attention(
        model: Any, max_position: int, sparsity_config: SparsityConfig = NO_PATTERN
    ) -> Any:
        """Replace it in every layer, for up to `max_position` tokens. The position table is left as it is."""
        backbone, reserved = _backbone_of(model)
        model.config.max_position_embeddings = reserved + counted("max_position", max_position)
        SparseAttentionUtils.replace_self_attention_layer_with_sparse_self_attention_layer(
            model.config, backbone.encoder.layer, sparsity_config
        )
        return model

    @staticmethod
    def replace_self_attention_layer_with_sparse_self_attention_layer(
        config: Any, layers: Layers, sparsity_config: SparsityConfig = NO_PATTERN
    ) -> Layers:
        """Each layer's `attention.self` becomes a `BertSparseSelfAttention` with the same projections."""
        if getattr(config, "is_decoder", False):
            raise NotImplementedError("config.is_decoder must be False: BertSparseSelfAttention is not causal")
        for layer in layers:
            dense = layer.attention.self
            # Copies of the original BERT, as in DeepSpeed's examples, pass no keywords and expect one result.
            in_transformers = inspect.getfullargspec(inspect.unwrap(dense.forward)).varkw is not None
            kind = TransformersSparseSelfAttention if in_transformers else BertSparseSelfAttention
            sparse = kind(config, sparsity_config).train(dense.training)
            sparse.query, sparse.key, sparse.value = dense.query, dense.key, dense.value
            if not (weight := next(dense.parameters())).is_meta:
                sparse.sparse_self_attention.to(weight.device)
            layer.attention.self = sparse
        return layers

    @staticmethod
    def pad_to_block_size(
        block_size: int,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        pad_token_id: int,
        model_embeddings: Callable[[Tensor], Tensor] | None,
    ) -> tuple[int, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """The padding's length, and the five inputs with that much at their end.

        `attention_mask` is 0 for padding, and is made if it is needed. `model_embeddings` pads `inputs_embeds`.
        """
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None:
            raise ValueError("input_ids or inputs_embeds must be given, but both are None")
        if tokens.ndim != (3 if input_ids is None else 2):
            expected = "inputs_embeds must be [B, L, hidden_size]" if input_ids is None else "input_ids must be [B, L]"
            raise ValueError(f"{expected}, but got shape {list(tokens.shape)}")
        batch, length = tokens.shape[:2]
        pad_len = -length % counted("block_size", block_size)
        if pad_len == 0:
            return 0, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds

        def padded(x: Tensor | None, value: int) -> Tensor | None:
            return None if x is None else F.pad(x, (0, pad_len), value=value)

        if attention_mask is None:
            attention_mask = tokens.new_ones((batch, length), dtype=torch.int64)
        if inputs_embeds is not None:
            if model_embeddings is None:
                raise ValueError("model_embeddings must be given to pad inputs_embeds, but is None")
            padding = model_embeddings(inputs_embeds.new_full((batch, pad_len), pad_token_id, dtype=torch.int64))
            inputs_embeds = torch.cat((inputs_embeds, padding), 1)
        return (
            pad_len,
            padded(input_ids, pad_token_id),
            padded(attention_mask, 0),
            padded(token_type_ids, 0),
            padded(position_ids, pad_token_id),  # which is RoBERTa's position for padding
            inputs_embeds,
        )

    @staticmethod
    def unpad_sequence_output(pad_len: int, sequence_output: Tensor) -> Tensor:
        return sequence_output[:, :-pad_len] if pad_len > 0 else sequence_output


def _backbone_of(model: Any) -> tuple[Any, int]:
    """The model without its task's head, and its reserved positions."""
    for family, reserved in RESERVED_POSITIONS.items():
        if hasattr(model, family):
            return getattr(model, family), reserved
        if getattr(model, "base_model_prefix", None) == family:
            return model, reserved
    raise ValueError(f"model must be a BERT or a RoBERTa, or hold one as .bert or .roberta: got {type(model).__name__}")

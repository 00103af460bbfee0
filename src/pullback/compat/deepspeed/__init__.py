"""DeepSpeed's sparse attention and its Evoformer attention, under DeepSpeed's names. It needs no DeepSpeed."""

from pullback.compat.deepspeed._attention import SparseSelfAttention
from pullback.compat.deepspeed._bert import BertSparseSelfAttention
from pullback.compat.deepspeed._configs import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)
from pullback.compat.deepspeed._evoformer import DS4Sci_EvoformerAttention
from pullback.compat.deepspeed._json import sparsity_config_from_json
from pullback.compat.deepspeed._operators import MatMul, Softmax
from pullback.compat.deepspeed._utils import SparseAttentionUtils

__all__ = [
    "BSLongformerSparsityConfig",
    "BertSparseSelfAttention",
    "BigBirdSparsityConfig",
    "DS4Sci_EvoformerAttention",
    "DenseSparsityConfig",
    "FixedSparsityConfig",
    "LocalSlidingWindowSparsityConfig",
    "MatMul",
    "Softmax",
    "SparseAttentionUtils",
    "SparseSelfAttention",
    "SparsityConfig",
    "VariableSparsityConfig",
    "sparsity_config_from_json",
]

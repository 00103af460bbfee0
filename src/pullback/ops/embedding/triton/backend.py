"""What the Triton kernels support, and their launchers under the names that `reference.py` has."""

from collections.abc import Sequence

import torch

from pullback.ops.embedding.call import MAX_WIDTH, Schema
from pullback.ops.embedding.triton.bucketize import bucketize, pullback_emb_bucketize
from pullback.ops.embedding.triton.bwd import backward, dense_gradient, sparse_gradient, squared_norms, update
from pullback.ops.embedding.triton.bwd_fixup import pullback_emb_bwd_fixup
from pullback.ops.embedding.triton.bwd_sort import pullback_emb_bwd_linearise
from pullback.ops.embedding.triton.bwd_update import pullback_emb_bwd_update
from pullback.ops.embedding.triton.bwd_weights import pullback_emb_bwd_weights, weights_gradient
from pullback.ops.embedding.triton.cache import prefetch, pullback_emb_cache_probe, pullback_emb_cache_swap
from pullback.ops.embedding.triton.fwd import forward, pullback_emb_fwd, pullback_emb_fwd_nobag
from pullback.ops.embedding.triton.metadata import DTYPES

__all__ = [
    "backward",
    "bucketize",
    "dense_gradient",
    "forward",
    "kernels",
    "prefetch",
    "sparse_gradient",
    "squared_norms",
    "unsupported",
    "update",
    "weights_gradient",
]

POOLINGS = ("sum", "mean", "none")


def unsupported(operation: str, schema: Schema, dtypes: Sequence[torch.dtype]) -> str | None:
    if others := [dtype for dtype in dtypes if dtype not in DTYPES]:
        return f"a table is {others[0]}"
    if poolings := [pooling for pooling in schema.poolings if pooling not in POOLINGS]:
        return f"a table has pooling={poolings[0]!r}"
    if max(schema.widths) > MAX_WIDTH:
        return f"a table's dim is above {MAX_WIDTH}"
    return None


def kernels(operation: str, schema: Schema, dtypes: Sequence[torch.dtype]) -> list[str]:
    segment_sums = [pullback_emb_bwd_update, pullback_emb_bwd_fixup]
    launched = {
        "forward": [pullback_emb_fwd if schema.is_pooled else pullback_emb_fwd_nobag],
        "weights_gradient": [pullback_emb_bwd_weights],
        "backward": [pullback_emb_bwd_linearise],
        "prefetch": [pullback_emb_cache_probe, pullback_emb_cache_swap],
        "bucketize": [pullback_emb_bucketize],
        **dict.fromkeys(("update", "dense_gradient", "sparse_gradient", "squared_norms"), segment_sums),
    }
    return [kernel.fn.__name__ for kernel in launched[operation]]

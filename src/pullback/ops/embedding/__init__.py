"""Table-batched embeddings (FBGEMM's TBE), with the optimizer fused into the backward."""

"""Table-batched embeddings, with the optimizer fused into the backward."""

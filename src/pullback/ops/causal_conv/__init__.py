"""Short causal depthwise filters along a sequence, as in Mamba, with SiLU fused."""

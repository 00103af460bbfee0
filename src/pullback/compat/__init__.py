"""Drop-ins for other libraries: change one import, keep your code. None imports its library until it is used."""

from pullback.compat import causal_conv1d, cuequivariance, deepspeed, fbgemm, flash_attn, torchrec, transformers

__all__ = ["causal_conv1d", "cuequivariance", "deepspeed", "fbgemm", "flash_attn", "torchrec", "transformers"]

"""Drop-ins for other libraries: change one import, keep your code. None imports its library until it is used."""

from pullback.compat import cuequivariance, deepspeed, fbgemm, flash_attn, torchrec, transformers

__all__ = ["cuequivariance", "deepspeed", "fbgemm", "flash_attn", "torchrec", "transformers"]

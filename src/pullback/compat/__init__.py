"""Drop-ins for other libraries: change one import, keep your code. None imports its library until it is used."""

from pullback.compat import deepspeed, transformers

__all__ = ["deepspeed", "transformers"]

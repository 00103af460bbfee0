"""GPU training kernels for PyTorch, written in Triton."""

from pullback import compat, functional, nn, optim
from pullback.ops.attention.api import attention

__version__ = "0.1.0"
__all__ = ["attention", "compat", "functional", "nn", "optim"]

"""What a family gives the tuner. Its module has `SHAPES`, `trials_of`, `launch` and `override`."""

from typing import Any, NamedTuple


class Trial(NamedTuple):
    """Those of one shape and kernel come together, with the shipped config first."""

    shape: str
    kernel: str
    backend: str
    config: Any  # that kernel's
    configs: Any = None  # of the whole pass, if it has other kernels
    fill: float | None = None  # the share of the GPU that the tiles fill, for a backend that chooses by it

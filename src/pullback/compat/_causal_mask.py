"""A causal mask that attention recognises, and that takes no memory unless a model computes with it.

It is no subclass of Tensor. Activation checkpointing and offloading would replace one of those by a copy, and code
that went around its hooks would read values that are not there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.runtime import _torch_compat as compat


class CausalMask:
    """Stands for a bool tensor in which query i keeps keys 0 to i. Any other use builds that, and goes to it.

    Under a sliding window it keeps only the `left` keys before key i, and may have a `[B, 1, 1, L]` mask of `padding`.
    """

    dtype, ndim = torch.bool, 4

    def __init__(
        self, shape: Sequence[int], device: torch.device | str, left: int | None = None, padding: Tensor | None = None
    ) -> None:
        self._sizes, self.device, self.left, self.padding = tuple(shape), torch.device(device), left, padding
        self._built: Tensor | None = None
        self.positions: Tensor | None = None  # for layers that are not given them
        self.documents: list[int] | None = None  # their bounds, once a layer has looked for them

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._sizes)

    def is_intact(self) -> bool:
        """Whether nothing has written to it. Compiled code cannot count writes."""
        return self._built is None or (not torch.compiler.is_compiling() and self._built._version == 0)

    def describes(self, q: Tensor, k: Tensor) -> bool:
        """Whether its settings can stand in for its values."""
        return self.is_intact() and self.shape[-2:] == (q.shape[-2], k.shape[-2])

    def built(self) -> Tensor:
        if self._built is None and torch.compiler.is_compiling():
            self._built = self._build()
        elif self._built is None:
            with torch.inference_mode(False):  # or it would not count writes
                self._built = self._build()
        return self._built

    def _build(self) -> Tensor:
        queries, keys = (torch.arange(size, device=self.device) for size in self._sizes[-2:])
        kept = keys <= queries[:, None]
        if self.left is not None:
            kept = kept & (keys >= queries[:, None] - self.left)
        return (kept if self.padding is None else kept & self.padding).expand(self._sizes)

    def to(self, *args: Any, **kwargs: Any) -> "CausalMask | Tensor":
        """A model that is spread over devices moves each layer's arguments."""
        moved = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if moved.dtype != self.dtype or not self.is_intact():
            return self.built().to(moved)
        if moved.device == self.device:
            return self
        padding = None if self.padding is None else self.padding.to(moved.device)
        twin = CausalMask(self._sizes, moved.device, self.left, padding)
        twin.positions, twin.documents = self.positions, self.documents
        return twin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a mask has no attribute {name!r}")
        return getattr(self.built(), name)

    @classmethod
    @compat.compiled_only_inline
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_built(args), **{name: _built(value) for name, value in (kwargs or {}).items()})


def _built(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_built(item) for item in value])
    return value.built() if isinstance(value, CausalMask) else value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.built(), name)(*_built(others))


# Python looks operators up on the class.
_ARITHMETIC = [side + name for name in ("and", "or", "xor", "add", "sub", "mul") for side in ("", "r", "i")]
for _name in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "invert", "getitem", "setitem"):
    setattr(CausalMask, f"__{_name}__", _forwarded(f"__{_name}__"))

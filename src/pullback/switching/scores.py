"""Written-out attention, as far as a model has got with it. Nothing here computes a score."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pullback.ops.attention.api import attention
from pullback.runtime.softmax_checks import MAX_TERMS

Shape = tuple[int, ...]


class Placed(NamedTuple):
    """A tensor, and the scores' leading axes when it met them. A model may split or merge those between steps."""

    tensor: Tensor
    leading: Shape

    def over(self, axes: Shape) -> Tensor:
        """With `axes` as its leading axes, which split its own."""
        if axes == self.leading:
            return self.tensor
        *sizes, rows, columns = (1,) * (len(self.leading) + 2 - self.tensor.ndim) + tuple(self.tensor.shape)
        ends = _ends(self.leading)
        owners = [next((place for place, own in enumerate(ends) if own >= end), 0) for end in _ends(axes)]
        split = [size if sizes[owner] > 1 else 1 for size, owner in zip(axes, owners, strict=True)]
        return self.tensor.reshape(*split, rows, columns)


class Scores(NamedTuple):
    """`dropout(softmax(scale * q @ k.mT + biases, where nothing is hidden))`, or only a sum of biases."""

    shape: Shape
    dtype: torch.dtype
    q: Placed | None = None
    k: Placed | None = None
    scale: float = 1.0
    biases: tuple[Placed, ...] = ()
    masks: tuple[Placed, ...] = ()  # True keeps
    fill: float = -math.inf  # the most that a hidden score is
    is_softmaxed: bool = False
    dropout: float = 0.0

    @property
    def leading(self) -> Shape:
        return self.shape[:-2]

    @property
    def averages(self) -> bool:
        """Whether a row with no key averages the values."""
        return math.isfinite(self.fill)

    def fits(self, term: Tensor) -> bool:
        """Whether it broadcasts to the scores."""
        pairs = zip(reversed(term.shape), reversed(self.shape), strict=False)
        return term.ndim <= len(self.shape) and all(own in (1, size) for own, size in pairs)

    def axes(self) -> Shape | None:
        """The fewest leading axes that split those of all its tensors, if there are any."""
        placed = (self.q, self.k, *self.biases, *self.masks)
        return _finest({self.leading, *(own.leading for own in placed if own is not None)})

    def terms(self) -> list[Tensor] | None:
        """Of a sum of biases. Each broadcasts to its shape."""
        if self.q is not None or self.axes() not in (self.leading, tuple(own for own in self.leading if own > 1)):
            return None
        return _at_most_three([own.over(self.leading) for own in self.biases], torch.add)

    def times(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        """The weights times `v`, which has their leading axes. It is contiguous, as a matmul's result is."""
        axes = self.axes()
        assert axes is not None and self.q is not None and self.k is not None
        wide = torch.promote_types(self.q.tensor.dtype, dtype)
        q, k, v = (own.over(axes).to(wide) for own in (self.q, self.k, Placed(v, self.leading)))
        biases = _at_most_three([own.over(axes) for own in self.biases], torch.add)
        masks = _at_most_three([own.over(axes) for own in self.masks], torch.logical_and, 1 if self.averages else None)
        options: dict[str, Any] = {"bias": biases, "mask": masks, "scale": self.scale, "dropout": self.dropout}
        out: Tensor
        if torch.is_autocast_enabled(v.device.type) and wide == torch.float32:  # the model has asked for exact scores
            with torch.autocast(v.device.type, enabled=False):
                out = attention(q, k, v, **options)
        else:
            out = attention(q, k, v, **options)
        if self.averages:
            out = torch.where(masks[0].any(-1, keepdim=True), out, v.mean(-2, keepdim=True))
        return out.to(dtype).reshape(*self.leading, *out.shape[-2:]).contiguous()


def _ends(axes: Shape) -> list[int]:
    return list(itertools.accumulate(axes, lambda end, size: end * size))


def _finest(shapes: Iterable[Shape]) -> Shape | None:
    if len(shapes := list(shapes)) == 1:
        return shapes[0]
    ends = sorted({1, *(end for shape in shapes for end in _ends(shape))})
    axes = tuple(end // start for start, end in itertools.pairwise(ends)) or (1,)
    return axes if math.prod(axes) == ends[-1] else None


def _at_most_three(terms: Sequence[Tensor], join: Any, most: int | None = None) -> list[Tensor]:
    """The smallest are joined first."""
    terms = list(terms)
    while len(terms) > (most or MAX_TERMS):
        first, second, *rest = sorted(terms, key=Tensor.numel)
        terms = [join(first, second), *rest]
    return terms

"""`pullback.BlockLayout`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pullback.ops.block_layout import exchange, patterns
from pullback.ops.block_layout.checks import (
    check_compressed,
    check_dense,
    check_extent,
    checked_block_size,
    checked_blocks,
    counted,
)
from pullback.ops.block_layout.compression import compress, to_dense
from pullback.ops.block_layout.selection import BlockSelection, checked_selection
from pullback.ops.block_layout.structure import HEADER, Array, make_handle, structure_of
from pullback.runtime.checks import as_flag, as_integer, as_number
from pullback.runtime.onnx import without_tracer_warnings
from pullback.runtime.pickles import pickled_as
from pullback.runtime.sizes import ceil_div

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.nn.attention.flex_attention import BlockMask

SHADES = np.array(list("·░▒▓█"))


@pickled_as("pullback.ops.sparse.layout.BlockLayout")
class BlockLayout:
    """Which square blocks of `[H, M, N]` matrices are stored. It never changes, and serves every device.

    A *compressed* tensor is `[B, count, block_size, block_size]`, in the order of `blocks.nonzero()`.

    Args:
        blocks: 0 and 1, or bools: `[H, M / block_size, N / block_size]`. With two axes, H is 1.
        block_size: 16, 32, 64 or 128.
        causal: Attention and the softmax then hide what lies after the diagonal, within blocks too.
    """

    _causal = False  # for a pickle that does not say

    def __init__(self, blocks: "Tensor | Array | Sequence[Any]", block_size: int, *, causal: bool = False) -> None:
        causal, block = as_flag("causal", causal), checked_block_size(block_size)
        array = checked_blocks(blocks, block)
        self._store(array.shape, block, np.flatnonzero(array), causal)

    def _store(self, shape: tuple[int, ...], block: int, places: Array, causal: bool) -> None:
        heads, rows, columns = shape
        self._causal, self._shape, self._block = causal, (heads, rows * block, columns * block), block
        self._handle = make_handle(shape, block, places)

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return (structure_of(self._handle).digest, self._causal), (self._handle,)

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(H, M, N)`, in elements."""
        return self._shape

    @property
    def block_size(self) -> int:
        return self._block

    @property
    def causal(self) -> bool:
        return self._causal

    @property
    def count(self) -> int:
        """How many blocks are stored, over all heads."""
        return self._handle.shape[0] - HEADER

    @property
    def density(self) -> float:
        return self.count * self._block**2 / math.prod(self._shape)

    @property
    def blocks(self) -> Tensor:
        """A new bool tensor on the CPU, `[H, M / block_size, N / block_size]`."""
        heads, rows, columns = self._shape
        blocks = self._handle.new_zeros((heads, rows // self._block, columns // self._block), dtype=torch.bool)
        blocks.view(-1)[self._handle[HEADER:]] = True
        return blocks

    @classmethod
    def sliding_window(
        cls,
        length: int,
        block_size: int,
        *,
        width: int = 3,
        global_blocks: "Sequence[int]" = (),
        heads: int = 1,
        causal: bool = False,
    ) -> "BlockLayout":
        """A band of `width` blocks around the diagonal; with the rows and columns in `global_blocks`, Longformer's."""
        n = _blocks_in(length, block_size, heads)
        if not isinstance(global_blocks, (list, tuple, range)):
            raise TypeError(f"global_blocks must be a list of block numbers, but got {global_blocks!r}")
        places = [as_integer("each of global_blocks", place) for place in global_blocks]
        if not all(-n <= place < n for place in places):
            raise ValueError(f"each of global_blocks must be {-n} to {n - 1}, but got {places}")
        crosses = patterns.global_blocks(n, [(place % n, place % n + 1) for place in places], with_rows=True)
        return cls._of_heads([patterns.union([_band(n, width), crosses])] * heads, n, block_size, causal)

    @classmethod
    def bigbird(
        cls,
        length: int,
        block_size: int,
        *,
        width: int = 3,
        num_global: int = 2,
        num_random: int = 3,
        heads: int = 1,
        causal: bool = False,
        seed: int = 0,
    ) -> "BlockLayout":
        """A band, the first `num_global` rows and columns, and `num_random` blocks a row that each head draws anew."""
        n, generator = _blocks_in(length, block_size, heads), np.random.default_rng(counted("seed", seed, least=0))
        band, num_random = _band(n, width), counted("num_random", num_random, least=0)
        crosses = patterns.global_blocks(n, [(0, counted("num_global", num_global, least=0))], with_rows=True)
        drawn = [patterns.random_blocks(n, num_random, causal, generator) for _ in range(heads)]
        return cls._of_heads([patterns.union([band, crosses, own]) for own in drawn], n, block_size, causal)

    @classmethod
    def fixed(
        cls,
        length: int,
        block_size: int,
        *,
        window: int = 8,
        num_global: int = 1,
        num_patterns: int = 1,
        heads: int = 1,
        causal: bool = False,
    ) -> "BlockLayout":
        """The Sparse Transformer's: windows of `window` blocks, whose last `num_global` columns every row sees.

        With `num_patterns` above 1, head h moves those columns back by `h % num_patterns` times their number.
        """
        n, window = _blocks_in(length, block_size, heads), counted("window", window)
        num_global, num_patterns = counted("num_global", num_global), counted("num_patterns", num_patterns)
        if num_global * num_patterns > window:
            raise ValueError(
                f"num_global * num_patterns must be at most window, {window}, but got {num_global} * {num_patterns}"
            )
        kinds = [patterns.fixed(n, window, num_global, pattern, causal) for pattern in range(min(num_patterns, heads))]
        return cls._of_heads([kinds[h % num_patterns] for h in range(heads)], n, block_size, causal)

    @classmethod
    def _of_heads(cls, heads: list[Array], n: int, block_size: int, causal: bool) -> "BlockLayout":
        layout, causal = cls.__new__(cls), as_flag("causal", causal)
        kept = [patterns.lower_triangle(own, n) for own in heads] if causal else heads
        places = np.concatenate([head * n * n + own for head, own in enumerate(kept)])
        layout._store((len(heads), n, n), checked_block_size(block_size), places, causal)
        return layout

    @staticmethod
    def from_indices(
        indices: Tensor,
        block_size: int,
        *,
        key_blocks: int,
        counts: Tensor | None = None,
        by_token: bool = False,
        causal: bool = False,
    ) -> BlockSelection:
        """A `layout` for attention, from lists that lie on the queries' device and that the host never reads.

        Args:
            indices: `[..., H or Hkv or 1, query blocks, k]` numbers of key blocks, in any order. The leading axes
                broadcast. -1 is unused, and a block that is listed twice counts once.
            key_blocks: How many blocks the keys have. The last may be short.
            counts: `[..., H or Hkv or 1, query blocks]`: a list's entries from this one on are unused.
            by_token: There is a list for each query, and all the heads of a key head share it.
            causal: It implies attention's `causal`.
        """
        return checked_selection(BlockSelection(indices, block_size, key_blocks, counts, by_token, causal))

    def compress(self, dense: Tensor) -> Tensor:
        """The stored blocks of `[B, H, M, N]`. It is differentiable."""
        with without_tracer_warnings():
            check_dense("dense", dense, self, self._shape[1:])
        return compress(dense, self._handle, self._block)

    def to_dense(self, x: Tensor, fill: float = 0) -> Tensor:
        """`[B, H, M, N]` from a compressed tensor, with `fill` outside its blocks. It is differentiable."""
        with without_tracer_warnings():
            check_compressed("x", x, self)
        if x.is_floating_point() and math.inf > abs(as_number("fill", fill)) > torch.finfo(x.dtype).max:
            raise ValueError(f"fill must fit x's {x.dtype}, or be infinite, but got {fill}")
        return to_dense(x, self._handle, self._shape, fill)

    def to_block_mask(self, device: torch.device | str = "cpu") -> "BlockMask":
        """For FlexAttention."""
        block_mask: BlockMask = exchange.to_block_mask(self.blocks.to(device), self._block, self._causal)
        return block_mask

    @classmethod
    def from_block_mask(cls, block_mask: "BlockMask", *, whole_blocks: bool = False) -> "BlockLayout":
        """Its full and its partial blocks. Within those, `mask_mod` must hide nothing, or be causal.

        With `whole_blocks`, `mask_mod` is not read, and what it hides is left to attention's other arguments.
        """
        blocks, block = exchange.from_block_mask(block_mask)
        causal = not as_flag("whole_blocks", whole_blocks) and exchange.is_causal_within_blocks(block_mask)
        return cls(blocks, block, causal=causal)

    def to_bsr(self, x: Tensor, *, stack_heads: bool = False) -> Tensor:
        """A compressed tensor as torch's `[B, H, M, N]`, or as `[B, H * M, N]` for heads that differ in count."""
        check_compressed("x", x, self)
        return exchange.to_bsr(x, self.blocks, as_flag("stack_heads", stack_heads))

    @classmethod
    def from_bsr(cls, bsr: Tensor) -> tuple["BlockLayout", Tensor]:
        """The layout and the compressed values of `[B, H, M, N]`, `[H, M, N]` or `[M, N]`."""
        blocks, values = exchange.from_bsr(bsr)
        return cls(blocks, values.shape[-1]), values

    def picture(self, head: int = 0, width: int = 64) -> str:
        """One head as text, at most `width` blocks wide and high. In a larger layout, shades stand for several."""
        if not 0 <= as_integer("head", head) < self._shape[0]:
            raise ValueError(f"head must be 0 to {self._shape[0] - 1}, but got {head}")
        blocks = self.blocks[head, None].float()
        each = ceil_div(max(blocks.shape), counted("width", width))
        shares = torch.nn.functional.avg_pool2d(blocks, each, ceil_mode=True)[0].numpy()
        return "\n".join(map("".join, SHADES[np.where(shares < 1, np.ceil(shares * 3), 4).astype(int)]))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BlockLayout):
            return False
        return self._causal == other._causal and torch.equal(self._handle, other._handle)

    def __hash__(self) -> int:
        return hash((self._shape, self._block, self.count))

    def __repr__(self) -> str:
        causal = ", causal=True" if self._causal else ""
        return f"BlockLayout(shape={list(self._shape)}, block_size={self._block}, count={self.count}{causal})"

    # torch.load's map_location would move a tensor off the CPU.
    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_handle": self._handle.numpy().astype("<i8").tobytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with torch.inference_mode(False):
            self.__dict__.update(state, _handle=torch.tensor(np.frombuffer(state["_handle"], "<i8"), device="cpu"))


def check_layout(layout: object) -> None:
    if isinstance(layout, BlockSelection):
        raise TypeError("layout must be a pullback.BlockLayout: only attention takes blocks chosen on the device")
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"layout must be a pullback.BlockLayout, but got {type(layout).__name__}")


def _blocks_in(length: int, block_size: int, heads: int) -> int:
    """Along one side. A pattern that is too large is refused before it is drawn."""
    n = ceil_div(counted("length", length), block := checked_block_size(block_size))
    check_extent("length and heads", (counted("heads", heads), n, n), block)
    return n


def _band(n: int, width: int) -> Array:
    if counted("width", width) % 2 == 0:
        raise ValueError(f"width must be odd, for a band with the diagonal in its middle, but got {width}")
    return patterns.band(n, width // 2)

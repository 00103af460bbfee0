"""(problem, GPU) -> how each kernel is launched. `python -m pullback.bench.tune` informs the table."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pullback.runtime._triton_compat import register_scheduling
from pullback.runtime.device import Gpu, current_gpu
from pullback.runtime.sizes import ceil_div, next_power_of_two
from pullback.runtime.symbols import calculated

SHORT = 64
FEW_QUERIES = 16
MOST_SPLITS = 64
Kernel = Literal["forward", "queries", "keys"]
KERNELS: tuple[Kernel, ...] = ("forward", "queries", "keys")


class Tiles(NamedTuple):
    queries: int
    keys: int
    matrices: int = 1  # how many a program takes for one load of their shared bias
    warps: int = 4
    stages: int = 3
    registers: int = 0  # if not 0, a cap that lets one more program fit on a processor

    @property
    def options(self) -> dict[str, Any]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        scheduling = register_scheduling() if current_gpu().is_hopper else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **cap, **scheduling}

    def programs(self, sizes: Sequence[int], schedule: int) -> int:
        """That many for each bundle of matrices."""
        return schedule * sizes[0] * ceil_div(sizes[1], self.matrices) * math.prod(sizes[2:])


class Plan(NamedTuple):
    forward: Tiles
    queries: Tiles
    keys: Tiles

    @property
    def bias(self) -> Tiles:
        """The bias kernel reads the queries kernel's strips and row terms, and its products fit where those do."""
        return self.queries._replace(matrices=1, stages=1, registers=0)

    @property
    def block(self) -> int:
        """A size that every tile divides."""
        return max(max(tiles.queries, tiles.keys) for tiles in self)


class Traits(NamedTuple):
    """All that the choice depends on. It knows little of the lengths, so that new ones compile nothing."""

    qk_size: int
    v_size: int
    itemsize: int
    pair_bytes: int  # bytes of bias read for each score
    shared: bool  # whether neighbouring matrices share their pair biases
    alike: bool  # whether they also visit the same tiles, so that a program can take several
    short: bool  # whether a matrix of scores is at most SHORT by SHORT
    decoded_rows: int  # the queries of a whole group, if each head has few and the call is not short; else 0
    block: int  # of the layout, or 0


def part_widths(size: int) -> tuple[int, ...]:
    """The one or two powers of two, from 16 up, that cover a head with the least padding."""
    whole = 16
    while whole < size:
        whole *= 2
    rest = 16
    while whole // 2 + rest < size:
        rest *= 2
    return (whole // 2, rest) if whole // 2 + rest < whole else (whole,)


# For 16-bit inputs on Hopper, by the widest head that each serves and the kind of call; the first match wins.
# A call is short, or its scores read nothing, a shared bias, or a bias of their own.
# The tiles are (queries, keys, matrices, warps, stages, registers).
_TUNED = {
    (32, "short"): Plan(Tiles(64, 32, 2), Tiles(64, 32, 2, 4, 3, 128), Tiles(32, 64, 2, 4, 3, 168)),
    (128, "short"): Plan(Tiles(64, 32), Tiles(64, 32), Tiles(32, 64)),
    (32, "nothing"): Plan(Tiles(64, 64), Tiles(64, 64), Tiles(32, 64)),
    (32, "shared"): Plan(Tiles(64, 64, 1, 4, 3, 128), Tiles(64, 32, 2, 4, 3, 128), Tiles(32, 64, 2, 4, 3, 168)),
    (32, "own"): Plan(Tiles(64, 64), Tiles(64, 64), Tiles(32, 64)),
    (48, "shared"): Plan(Tiles(128, 64, 1, 8, 3, 128), Tiles(64, 32, 2, 4, 3, 168), Tiles(32, 64, 1, 4, 3, 168)),
    (64, "nothing"): Plan(Tiles(64, 64, 1, 4, 3, 128), Tiles(64, 64), Tiles(32, 64, 1, 4, 3, 168)),
    (64, "shared"): Plan(Tiles(128, 64, 1, 8, 3, 128), Tiles(64, 32), Tiles(32, 64, 1, 4, 3, 168)),
    (64, "own"): Plan(Tiles(128, 64, 1, 8, 3, 128), Tiles(64, 64, 1, 4, 4), Tiles(32, 64, 1, 4, 3, 168)),
    (128, "nothing"): Plan(Tiles(64, 64), Tiles(128, 64, 1, 8), Tiles(32, 64)),
    (128, "shared"): Plan(Tiles(128, 32, 1, 8), Tiles(128, 64, 1, 8), Tiles(32, 64)),
    (128, "own"): Plan(Tiles(128, 32, 1, 8), Tiles(128, 64, 1, 8), Tiles(32, 64)),
}
_WIDEST = Plan(Tiles(128, 32, 1, 8), Tiles(64, 32), Tiles(32, 32, 1, 8))


def plan_for(traits: Traits, gpu: Gpu) -> Plan:
    if gpu.backend == "interpreter":
        # Small and unequal, so that small tests cross every kind of tile boundary.
        matrices = 2 if traits.alike else 1
        return Plan(Tiles(32, 16, matrices), Tiles(32, 16, matrices), Tiles(16, 32, matrices))
    traits = traits._replace(itemsize=gpu.operand_size(traits.itemsize))
    size = max(traits.qk_size, traits.v_size)
    if gpu.is_hopper and traits.itemsize == 2:
        kinds = ["shared" if traits.shared else "own" if traits.pair_bytes else "nothing"] + ["short"] * traits.short
        plan = next((plan for (widest, kind), plan in _TUNED.items() if size <= widest and kind in kinds), _WIDEST)
    else:
        plan = _safe_plan(next_power_of_two(size) * traits.itemsize, traits.itemsize)
    if traits.decoded_rows:
        # The walk is bound by memory, and wants the most bytes in flight.
        rows = 16 if traits.decoded_rows <= 16 else min(plan.forward.queries, 64)
        plan = plan._replace(forward=Tiles(rows, 64 if size * traits.itemsize <= 256 else plan.forward.keys, stages=4))
    if traits.block:
        plan = _for_layout(plan, traits.block)
    if gpu.backend == "hip":
        # Triton 3.8 fails to compile this kernel's loop over grouped heads if it is pipelined and reads a mask.
        plan = plan._replace(keys=plan.keys._replace(stages=1))
    forward, queries, keys = (fit(tiles, kernel, traits, gpu) for kernel, tiles in zip(KERNELS, plan, strict=True))
    # The row terms are padded to the queries kernel's tiles; see row_terms.py.
    return Plan(forward, queries, keys._replace(queries=min(keys.queries, queries.queries)))


def _for_layout(plan: Plan, block: int) -> Plan:
    """A tile that owns several blocks visits what any of them needs, so it is no larger than the matrix units ask."""
    forward, queries = (own._replace(queries=64, warps=4) if own.queries > max(block, 64) else own for own in plan[:2])
    # Short steps fit one more program on a processor, to hide the starts of short walks.
    return Plan(forward, queries._replace(keys=min(queries.keys, 32)) if queries.queries <= 64 else queries, plan.keys)


def splits_for(programs: int, queries: int, keys: int, tiles: Tiles, gpu: Gpu) -> int:
    """Into how many parts to cut the forward's walks: enough for four programs on a processor, of four steps each."""
    if keys < 4 * queries:
        return 1
    return calculated(max, calculated(min, round(4 * gpu.sms / programs), keys // (4 * tiles.keys), MOST_SPLITS), 1)


def long_length(gpu: Gpu) -> int:
    """From this many queries and keys on, a pass over the keys costs little beside the scores."""
    return 72 if gpu.backend == "interpreter" else 2048


def _safe_plan(row_bytes: int, itemsize: int) -> Plan:
    """Modest tiles for what has not been tuned: other GPUs, and fp32, whose exact products use no matrix unit."""
    stationary = 64 if itemsize == 2 and row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    streamed = 32 if row_bytes <= 128 else 16
    warps = 4 if row_bytes <= 256 else 8
    by_query = Tiles(stationary, streamed, warps=warps, stages=2)
    return Plan(by_query, by_query, Tiles(streamed, stationary, warps=warps, stages=2))


def shared_memory(tiles: Tiles, kernel: Kernel, traits: Traits) -> int:
    """An estimate in bytes that errs high. The compile-only tests check that the heaviest calls fit."""
    qk, v = (sum(part_widths(size)) * traits.itemsize for size in (traits.qk_size, traits.v_size))
    stationary, streamed = {
        "forward": (tiles.queries * qk, tiles.keys * (qk + v)),
        "queries": (tiles.queries * (qk + v), tiles.keys * (qk + v)),
        "keys": (tiles.keys * (qk + v), tiles.queries * (qk + v + 16)),
    }[kernel]
    scores = tiles.queries * tiles.keys
    terms = max(tiles.stages - 1, 1) * scores * traits.pair_bytes
    return tiles.matrices * (stationary + tiles.stages * streamed + terms) + 4 * scores


def fit(tiles: Tiles, kernel: Kernel, traits: Traits, gpu: Gpu) -> Tiles:
    """Give up what costs least until the tiles fit in shared memory."""
    if not traits.alike:
        tiles = tiles._replace(matrices=1)
    while shared_memory(tiles, kernel, traits) > gpu.shared_memory:
        if tiles.matrices > 1:
            tiles = tiles._replace(matrices=1)
        elif tiles.stages > 2 or (max(tiles.queries, tiles.keys) == 16 and tiles.stages > 1):
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.keys > 16 and tiles.keys >= tiles.queries:
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.queries > 16:
            tiles = tiles._replace(queries=tiles.queries // 2)
        else:
            break  # nothing is smaller, and the estimate errs high
    return tiles

"""(call, GPU) -> each kernel's tiles and launch options. `python -m pullback.bench.tune` informs the table.

Registers decide speed here: one more program on an SM is worth more than a few instructions.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback.ops.attention.common.head_tiles import tile_widths
from pullback.ops.attention.common.params import KERNELS, Kernel, Traits
from pullback.runtime._triton_compat import register_scheduling
from pullback.runtime.device import Gpu, current_gpu
from pullback.runtime.sizes import ceil_div, next_power_of_two
from pullback.runtime.symbols import calculated

MOST_SPLITS = 64
WIDE = 256  # above this head size, a WGMMA's 64 rows of accumulators do not fit in registers


class Config(NamedTuple):
    block_m: int  # queries in a tile
    block_n: int  # keys
    matrices: int = 1  # in a batch group, for one load of their shared bias
    warps: int = 4
    stages: int = 3
    registers: int = 0  # if not 0, a cap that raises occupancy by one program
    bf16x6: bool = False  # float32 on tensor cores
    apart: bool = False  # bwd_dkdv is two launches: half the accumulators, for one more GEMM

    @property
    def shape(self) -> tuple[int, int]:
        return self.block_m, self.block_n

    @property
    def options(self) -> dict[str, Any]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        scheduling = register_scheduling() if current_gpu().is_hopper else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **cap, **scheduling}

    def programs(self, sizes: Sequence[int], work_tiles: int) -> int:
        """That many for each batch group."""
        return work_tiles * sizes[0] * ceil_div(sizes[1], self.matrices) * math.prod(sizes[2:])


class Configs(NamedTuple):
    fwd: Config
    bwd_dq: Config
    bwd_dkdv: Config

    @property
    def bwd_dbias(self) -> Config:
        """It reads the strips, LSE and delta of bwd_dq, and its MMAs fit where those do."""
        return self.bwd_dq._replace(matrices=1, stages=1, registers=0)

    @property
    def bf16x6(self) -> bool:
        """All kernels must round their scores alike."""
        (own,) = {config.bf16x6 for config in self}
        return own

    @property
    def padding(self) -> int:
        """A size that every tile divides."""
        return max(max(config.block_m, config.block_n) for config in self)

    def scores_per_thread(self, gpu: Gpu) -> int:
        """The fewest. The interpreter has one thread."""
        threads = (1 if gpu.backend == "interpreter" else gpu.threads(config.warps) for config in self)
        return min(math.prod(config.shape) // own for config, own in zip(self, threads, strict=True))


# For 16-bit inputs on Hopper, by the widest head that each serves and the kind of call; the first match wins.
# A call is short, or its scores read nothing, a shared bias, or a bias of their own.
# A config is (block_m, block_n, matrices, warps, stages, registers).
_TUNED = {
    (32, "short"): Configs(Config(64, 32, 2), Config(64, 32, 2, 4, 3, 128), Config(32, 64, 2, 4, 3, 168)),
    (128, "short"): Configs(Config(64, 32), Config(64, 32), Config(32, 64)),
    (32, "nothing"): Configs(Config(64, 64), Config(64, 64), Config(32, 64)),
    (32, "shared"): Configs(Config(64, 64, 1, 4, 3, 128), Config(64, 32, 2, 4, 3, 128), Config(32, 64, 2, 4, 3, 168)),
    (32, "own"): Configs(Config(64, 64), Config(64, 64), Config(32, 64)),
    (48, "shared"): Configs(Config(128, 64, 1, 8, 3, 128), Config(64, 32, 2, 4, 3, 168), Config(32, 64, 1, 4, 3, 168)),
    (64, "nothing"): Configs(Config(64, 64, 1, 4, 3, 128), Config(64, 64), Config(32, 64, 1, 4, 3, 168)),
    (64, "shared"): Configs(Config(128, 64, 1, 8, 3, 128), Config(64, 32), Config(32, 64, 1, 4, 3, 168)),
    (64, "own"): Configs(Config(128, 64, 1, 8, 3, 128), Config(64, 64, 1, 4, 4), Config(32, 64, 1, 4, 3, 168)),
    (128, "nothing"): Configs(Config(64, 64), Config(128, 64, 1, 8), Config(32, 64)),
    (128, "shared"): Configs(Config(128, 32, 1, 8), Config(128, 64, 1, 8), Config(32, 64)),
    (128, "own"): Configs(Config(128, 32, 1, 8), Config(128, 64, 1, 8), Config(32, 64)),
}
# For Hopper's other calls, by the bytes of an element and the most that the two head sizes add up to.
_split = functools.partial(Config, stages=2, bf16x6=True)
_HEAVY = {
    (2, 320): Configs(Config(128, 64, 1, 8), Config(128, 64, 1, 8), Config(32, 64)),
    (2, 512): Configs(Config(128, 64, 1, 8, 2), Config(128, 32, 1, 8), Config(32, 128, 1, 8, apart=True)),
    (4, 64): Configs(_split(64, 64), _split(64, 32, stages=3), _split(32, 64)),
    (4, 128): Configs(_split(64, 32, stages=3), _split(64, 32, stages=3), _split(32, 64, stages=3)),
    (4, 256): Configs(_split(64, 32), _split(64, 32, stages=1), _split(32, 64, apart=True)),
}


def configs_for(traits: Traits, gpu: Gpu) -> Configs:
    if gpu.backend == "interpreter":
        # Small and unequal, so that small tests cross every kind of tile boundary.
        matrices = 2 if traits.alike else 1
        small = Configs(Config(32, 16, matrices), Config(32, 16, matrices), Config(16, 32, matrices))
        return _for_selection(small, traits) if traits.selects else small
    traits = traits._replace(itemsize=gpu.operand_size(traits.itemsize))
    size = max(traits.qk_size, traits.v_size)
    tuned = _tuned_configs(traits) if gpu.is_hopper and size <= WIDE else None
    configs = tuned or _safe_configs(next_power_of_two(size) * traits.itemsize, traits.itemsize)
    if traits.decoded_rows:
        # The mainloop is bound by memory, and wants the most bytes in flight.
        rows = 16 if traits.decoded_rows <= 16 else min(configs.fwd.block_m, 64)
        keys = 64 if size * traits.itemsize <= 256 else configs.fwd.block_n
        configs = configs._replace(fwd=Config(rows, keys, warps=4 if size <= WIDE else 8, stages=4))
    return _adapted(configs, traits, gpu)


def _tuned_configs(traits: Traits) -> Configs | None:
    sizes = traits.qk_size, traits.v_size
    if traits.itemsize == 2 and max(sizes) <= 128:
        kinds = ["shared" if traits.shared else "own" if traits.pair_bytes else "nothing"] + ["short"] * traits.short
        return next(own for (widest, kind), own in _TUNED.items() if max(sizes) <= widest and kind in kinds)
    if traits.itemsize == 4 and (traits.decoded_rows or traits.token_heads):  # too few rows for a WGMMA
        return None
    found = (own for (itemsize, most), own in _HEAVY.items() if itemsize == traits.itemsize and sum(sizes) <= most)
    if (configs := next(found, None)) is not None and traits.tf32:
        return Configs._make(own._replace(bf16x6=False) for own in configs)
    if configs is not None and configs.bf16x6 and tile_widths(sizes[0]) != tile_widths(sizes[1]):
        # With 64 keys a step, ptxas 12.8 (Triton 3.6) makes code that gives NaN or reads out of bounds.
        return configs._replace(fwd=configs.fwd._replace(block_n=32))
    return configs


def _adapted(configs: Configs, traits: Traits, gpu: Gpu) -> Configs:
    if traits.selects:
        configs = _for_selection(configs, traits)
        if gpu.is_hopper and traits.itemsize == 2 and 64 < traits.qk_size == traits.v_size <= 128:
            configs = _for_gathering(configs, traits)
    elif traits.block:
        configs = _for_layout(configs, traits.block)
    if traits.relative:
        configs = configs._replace(bwd_dq=_for_table(configs.bwd_dq))
    if gpu.backend == "hip":
        # Triton 3.8 fails to compile bwd_dkdv's loop over grouped heads if it is pipelined and reads a mask.
        configs = configs._replace(bwd_dkdv=configs.bwd_dkdv._replace(stages=1))
    fwd, dq, dkdv = (fit(config, kernel, traits, gpu) for kernel, config in zip(KERNELS, configs, strict=True))
    # The LSE and delta are padded to the tiles of bwd_dq; see softmax.py.
    return Configs(fwd, dq, dkdv if traits.token_heads else dkdv._replace(block_m=min(dkdv.block_m, dq.block_m)))


def _for_layout(configs: Configs, block: int) -> Configs:
    """A tile of several block rows streams what any of them needs, so it is no larger than one WGMMA."""
    fwd, dq = (own._replace(block_m=64, warps=4) if own.block_m > max(block, 64) else own for own in configs[:2])
    # Short steps fit one more program on an SM, to hide the prologues of short mainloops.
    return Configs(fwd, dq._replace(block_n=min(dq.block_n, 32)) if dq.block_m <= 64 else dq, configs.bwd_dkdv)


def _for_selection(configs: Configs, traits: Traits) -> Configs:
    """A stationary tile has one list, so it lies within one block, or holds one token's heads."""
    rows = max(next_power_of_two(traits.token_heads), 16) if traits.token_heads else traits.block
    fwd, dq = (own._replace(block_m=rows, warps=4, registers=0) if own.block_m > rows else own for own in configs[:2])
    return Configs(fwd, dq, configs.bwd_dkdv._replace(block_n=min(configs.bwd_dkdv.block_n, traits.block)))


def _for_gathering(configs: Configs, traits: Traits) -> Configs:
    """No two programs share their streamed tiles, so L2 binds, and more programs on an SM keep it busier."""
    if traits.token_heads and configs.fwd.block_m == 16:
        return Configs(Config(16, 64, 1, 2, 2), Config(16, 32, 1, 1), configs.bwd_dkdv._replace(stages=5))
    if not traits.token_heads and traits.block == 64 and not traits.pair_bytes:
        whole = Config(64, 64, stages=2)  # which spills in bwd_dkdv, unless Triton schedules for registers
        return Configs(configs.fwd, whole, whole if register_scheduling() else configs.bwd_dkdv)
    return configs


def _for_table(dq: Config) -> Config:
    """A row of 32 dscores is rotated by one shuffle, with no barrier. The shuffles' lanes take 16 more registers."""
    return dq._replace(block_n=min(dq.block_n, 32), registers=dq.registers and max(dq.registers, 168))


def splits_for(programs: int, queries: int, keys: int, config: Config, gpu: Gpu) -> int:
    """For split-KV: enough splits for four programs on an SM, of four steps each.

    Combining takes a program for each query, and 128 of those take as long as a step of 64 keys.
    """
    if keys < 4 * queries or 2 * keys < programs * calculated(min, queries, config.block_m):
        return 1
    return calculated(max, calculated(min, round(4 * gpu.sms / programs), keys // (4 * config.block_n), MOST_SPLITS), 1)


def _safe_configs(row_bytes: int, itemsize: int) -> Configs:
    """Modest tiles for what has not been tuned: other GPUs, and the widest heads."""
    stationary = 64 if itemsize == 2 and row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    streamed = 32 if row_bytes <= 128 else 16
    warps = 4 if row_bytes <= 256 else 8
    by_query = Config(stationary, streamed, warps=warps, stages=2)
    return Configs(by_query, by_query, Config(streamed, stationary, warps=warps, stages=2))


def shared_memory(config: Config, kernel: Kernel, traits: Traits) -> int:
    """An estimate in bytes that errs high. The compile-only tests check that the heaviest calls fit."""
    qk, v = (sum(tile_widths(size)) * traits.itemsize for size in (traits.qk_size, traits.v_size))
    planes = 3 * config.bf16x6  # in halves of an element; streamed rows arrive whole, and are then split
    stationary, streamed = {
        "fwd": (config.block_m * qk, config.block_n * (qk + v)),
        "bwd_dq": (config.block_m * (qk + v), config.block_n * (qk + v)),
        "bwd_dkdv": (config.block_n * (qk + v), config.block_m * (qk + v + 16)),
    }[kernel]
    scores = config.block_m * config.block_n
    terms = max(config.stages - 1, 1) * scores * traits.pair_bytes
    rows = (max(planes, 2) * stationary + (2 * config.stages + planes) * streamed) // 2
    converted = scores if traits.pair_bytes else min(scores, 64 * 64)  # from one layout to another
    return config.matrices * (rows + terms) + 4 * converted


def can_fit(kernel: Kernel, traits: Traits, gpu: Gpu) -> bool:
    """Whether the least tiles do. Up to WIDE the estimate errs too high to tell, so the limit is as compiled."""
    if max(traits.qk_size, traits.v_size) <= WIDE:
        is_widest = traits.itemsize == 4 and min(traits.qk_size, traits.v_size) > 192
        return not (gpu.is_before_ampere and is_widest and kernel != "fwd")
    traits = traits._replace(itemsize=gpu.operand_size(traits.itemsize))
    return shared_memory(Config(16, 16, stages=1), kernel, traits) <= gpu.shared_memory


def fit(config: Config, kernel: Kernel, traits: Traits, gpu: Gpu) -> Config:
    """Give up what costs least until the tiles fit in shared memory."""
    if not traits.alike:
        config = config._replace(matrices=1)
    while shared_memory(config, kernel, traits) > gpu.shared_memory:
        if config.matrices > 1:
            config = config._replace(matrices=1)
        elif config.stages > 2 or (max(config.block_m, config.block_n) == 16 and config.stages > 1):
            config = config._replace(stages=config.stages - 1)
        elif config.block_n > 16 and config.block_n >= config.block_m:
            config = config._replace(block_n=config.block_n // 2)
        elif config.block_m > 16:
            config = config._replace(block_m=config.block_m // 2)
        else:
            break  # nothing is smaller, and the estimate errs high
    return config

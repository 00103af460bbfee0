"""Integer arithmetic for launchers. Triton's own versions cost microseconds on the host and need Triton."""

from typing import TypeVar

from torch import Tensor

Size = TypeVar("Size", int, Tensor)


def ceil_div(size: Size, step: Size | int) -> Size:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def spelled(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.{2 * bool(power)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

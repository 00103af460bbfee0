"""A selection's schedules, made on the device. They have the records of `schedule.py`, and one more field.

A stationary tile lies within one block, so all its rows stream the same list. The entries are numbers of streamed
blocks, which may be single tokens, and a record's COUNT says how many are its own.

The backward's pass over the keys needs the lists inverted: for each key block, the rows that chose it. One that most
rows choose would outlast all the rest, so its list is split into parts. The host does not know how many there are, and
leaves room for the most that there can be.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.block_layout.checks import MAX_LENGTH
from pullback.ops.block_layout.schedule import LEAST_PART, STARTS
from pullback.runtime.device import Gpu
from pullback.runtime.sizes import ceil_div

COUNT = STARTS + 1
PAST_THE_END = MAX_LENGTH  # where a work tile with nothing to do starts
PARTS_PER_SM = 8  # a mainloop may take this share of an SM's work


class Tiling(NamedTuple):
    key_blocks: int
    block: int  # along the stationary axis
    tile: int  # which divides that
    streamed: int  # a block along the other axis
    step: int

    @property
    def tiles(self) -> int:
        """In a stationary block."""
        return self.block // self.tile


class Split(NamedTuple):
    """How the inverted lists are cut."""

    group: int  # neighbouring heads with lists of their own, which one program takes in turn
    most_entries: int  # in a part, over those heads
    room: int  # for the parts of one matrix
    most_parts: int  # of one tile


def split_for(shape: tuple[int, ...], group: int, matrices: int, tiling: Tiling, gpu: Gpu) -> Split:
    """`shape` is that of the lists, and `matrices` counts the call's key heads over all its samples."""
    rows, entries = group * shape[-2], group * shape[-2] * shape[-1]
    share = ceil_div(matrices * tiling.tiles * entries, PARTS_PER_SM * gpu.sms)
    most = max(share, 2 * ceil_div(entries, tiling.key_blocks), LEAST_PART // tiling.streamed)
    if gpu.backend == "interpreter":
        most = ceil_div(2 * tiling.step, tiling.streamed)
    # A list of n entries, if it is split, has under 2n / most parts.
    return Split(group, most, 2 * tiling.tiles * entries // most if rows > most else 0, ceil_div(rows, most))


def records_by_query(lists: Tensor, tiling: Tiling) -> Tensor:
    """Their entries are the lists themselves."""
    counts = (lists < tiling.key_blocks).sum(-1).repeat_interleave(tiling.tiles, -1)
    firsts = _numbered(lists.shape[:-1], lists.shape[-1], lists).repeat_interleave(tiling.tiles, -1)
    starts = _numbered(counts.shape[-1:], tiling.tile, lists)
    return _records(firsts, counts, counts.new_zeros(()), counts.new_ones(()), starts, tiling)


def schedule_by_key(lists: Tensor, tiling: Tiling, split: Split) -> tuple[Tensor, Tensor]:
    """The records and the entries."""
    blocks, places = lists.flatten(-2).sort(stable=True)
    sought = torch.arange(tiling.key_blocks + 1, dtype=lists.dtype, device=lists.device)
    bounds = torch.searchsorted(blocks, sought.expand(*blocks.shape[:-1], -1).contiguous())
    firsts = bounds[..., :-1] + _numbered(blocks.shape[:-1], blocks.shape[-1], lists)[..., None]
    # From here on: [..., key heads, group or 1, tiles or work tiles].
    firsts, counts = (
        own.repeat_interleave(tiling.tiles, -1).unflatten(-2, (-1, split.group)) for own in (firsts, bounds.diff())
    )
    tile, part, parts = _work_tiles(ceil_div(counts.sum(-2, keepdim=True), split.most_entries), split.room)
    firsts, counts = (own.gather(-1, tile.expand(*own.shape[:-1], -1)) for own in (firsts, counts))

    per_step = ceil_div(tiling.step, tiling.streamed)
    each = ceil_div(counts, parts.clamp(min=1) * per_step) * per_step
    passed = torch.minimum(part * each, counts)
    starts = (tile * tiling.tile).masked_fill(parts == 0, PAST_THE_END)
    records = _records(firsts + passed, torch.minimum(each, counts - passed), part, parts, starts, tiling)
    return records.flatten(-4, -3), (places // lists.shape[-1]).int()


def _work_tiles(parts: Tensor, room: int) -> tuple[Tensor, Tensor, Tensor]:
    """From each tile's number of parts: each work tile's tile, its part, and of how many, which is 0 if it is idle.

    The parts of split tiles come first, and then every tile, of which those that were split are idle.
    """
    tiles, is_split = parts.shape[-1], parts > 1
    ends = (parts * is_split).cumsum(-1)
    work = _numbered((room,), 1, parts).expand(*parts.shape[:-1], -1).contiguous()
    tile = torch.searchsorted(ends, work, right=True).clamp(max=tiles - 1)
    end, own_parts = ends.gather(-1, tile), parts.gather(-1, tile)
    return (
        torch.cat((tile, _numbered((tiles,), 1, parts).expand_as(parts)), -1),
        torch.cat((work - end + own_parts, torch.zeros_like(parts)), -1),
        torch.cat((own_parts * (work < end), (~is_split).long()), -1),
    )


def _records(firsts: Tensor, counts: Tensor, part: Tensor, parts: Tensor, starts: Tensor, tiling: Tiling) -> Tensor:
    steps = ceil_div(counts * tiling.streamed, tiling.step).clamp(min=1)
    return torch.stack(torch.broadcast_tensors(firsts, steps, part, parts, starts, counts), -1).int()


def _numbered(shape: tuple[int, ...], spacing: int, like: Tensor) -> Tensor:
    return torch.arange(0, math.prod(shape) * spacing, spacing, device=like.device).view(shape)

"""Backward-data as matrix products: what their rows, columns and depth are, as index maps.

    image[row, column] = sum(responses[row, read, k] * weight[read, k, column] for each read and k)

A row is a sample and a cell on each axis. An axis is dealt into phases, each with a product of its own; or its cells
are *folded*, and their slots join the channels as columns. Folding multiplies by some zeros. In return a thin layer
fills its tiles, and a channels-first tile holds neighbouring pixels. Narrow groups are *bundled* in the same spirit,
under one block-diagonal weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.coords._index import Index, Trace
from pullback.ops.conv.geometry import Axis, Cells, Phases
from pullback.runtime.sizes import ceil_div, next_power_of_two

Indices = Sequence[Index | int]


@dataclass(frozen=True)
class Products:
    ways: tuple[Cells | Phases, ...]  # for each axis
    groups: int
    group_channels: int
    group_filters: int
    bundled: int  # groups in a bundle
    channels_last: bool

    @property
    def bundles(self) -> int:
        return self.groups // self.bundled

    @property
    def depth(self) -> int:
        return self.bundled * self.group_filters

    @property
    def channels(self) -> int:
        return self.bundled * self.group_channels

    @property
    def slots(self) -> list[int]:
        return [way.slots if isinstance(way, Cells) else 1 for way in self.ways]

    @property
    def interleaved(self) -> int:
        """The last axis's slots, rounded up. Channels first, a tile is stored with those among its rows."""
        return 1 if self.channels_last else next_power_of_two(self.slots[-1])

    @property
    def columns(self) -> int:
        return math.prod(self._column_sizes) * self.interleaved

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(way.axis.stride if isinstance(way, Phases) else 1 for way in self.ways)

    @property
    def periods(self) -> tuple[int, ...]:
        return tuple(way.period if isinstance(way, Phases) else 1 for way in self.ways)

    @property
    def taps(self) -> tuple[int, ...]:
        """Of the weight as the products see it, where a folded axis has one for each read."""
        return tuple(way.axis.taps if isinstance(way, Phases) else way.reads for way in self.ways)

    @property
    def scalars(self) -> tuple[int, ...]:
        """The sizes of the coordinates that follow a tile's two: the bundle, each axis's phase, each axis's read."""
        return self.bundles, *self.phases, *map(ceil_div, self.taps, self.periods)

    def rows(self, samples: int) -> list[int]:
        return [samples, *(way.count for way in self.ways)]

    def in_responses(self, trace: Trace, samples: range, row: Index, k: Index, bundle: Index, *rest: Index) -> Indices:
        sample, *cells = trace.digits(row, self.rows(len(samples)))
        positions = [
            way.position(trace, cell, phase, read) if isinstance(way, Phases) else way.position(cell, read)
            for way, cell, phase, read in zip(self.ways, cells, rest, rest[len(cells) :], strict=False)
        ]
        return sample + samples.start, bundle * self.depth + trace.within(k, self.depth), *positions

    def taps_of(self, phases_and_reads: Sequence[Index]) -> list[Index]:
        triples = zip(self.ways, phases_and_reads, phases_and_reads[len(self.ways) :], strict=False)
        return [way.tap(phase, read) if isinstance(way, Phases) else read for way, phase, read in triples]

    def in_weight(self, trace: Trace, k: Index, column: Index, bundle: Index, *taps: Index) -> Indices:
        stored_column, last_slot = trace.digits(column, (self.columns // self.interleaved, self.interleaved))
        channel, slots = self._channel_and_slots(trace, stored_column, last_slot)
        group, channel = trace.digits(channel, (self.bundled, self.group_channels))
        trace.within(trace.digits(k, (self.bundled, self.group_filters))[0] - group, 1)
        own_taps = [
            way.tap(trace, slot, tap) if isinstance(way, Cells) else tap
            for way, slot, tap in zip(self.ways, slots, taps, strict=True)
        ]
        return bundle * self.depth + k, channel, *own_taps

    def in_image(
        self, trace: Trace, samples: range, row: Index, column: Index, bundle: Index, *phases: Index
    ) -> Indices:
        """For a tile as it is stored."""
        sample, *cells, last_slot = trace.digits(row, [*self.rows(len(samples)), self.interleaved])
        channel, slots = self._channel_and_slots(trace, column, last_slot)
        pixels = [
            way.pixel(trace, cell, phase) if isinstance(way, Phases) else way.pixel(cell, slot)
            for way, cell, slot, phase in zip(self.ways, cells, slots, phases, strict=False)
        ]
        return sample + samples.start, bundle * self.channels + channel, *pixels

    def in_bias(self, trace: Trace, row: Index, column: Index, bundle: Index) -> Indices:
        return [bundle * self.channels + self._channel_and_slots(trace, column, Index({}))[0]]

    @property
    def _column_sizes(self) -> list[int]:
        """In the order of the image's memory."""
        return [*self.slots, self.channels] if self.channels_last else [self.channels, *self.slots[:-1]]

    def _channel_and_slots(self, trace: Trace, column: Index, last_slot: Index) -> tuple[Index, list[Index]]:
        digits = trace.digits(column, self._column_sizes)
        if self.channels_last:
            return digits[-1], digits[:-1]
        return digits[0], [*digits[1:], trace.within(last_slot, self.slots[-1])]


def ways_of(axis: Axis) -> list[Cells | Phases]:
    hops = [hop for hop in (1, 2, 4, 8) if 1 < hop * axis.stride <= 32]
    return [Phases(axis), *(Cells.of(axis, hop) for hop in hops)]

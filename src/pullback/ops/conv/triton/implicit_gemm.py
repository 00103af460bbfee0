"""Dgrad as an implicit GEMM: what M, N and K are, as index maps.

    dinput[m, n] = sum(doutput[m, step, k] * weight[step, k, n] for each step and k)

M runs over samples and the cells of each axis (see `geometry.py`), N over input channels, and K over output channels.
A `Polyphase` axis has a GEMM for each phase. A `SubPixel` axis adds its offsets within a cell to N. That multiplies by
some zeros, but fills the tiles of layers with few channels, and coalesces channels-first stores. Narrow groups are
merged for the same reason, under one block-diagonal weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.coords._index import Index, Indices, Trace
from pullback.ops.conv.geometry import Polyphase, SubPixel
from pullback.runtime.sizes import ceil_div, next_power_of_two


@dataclass(frozen=True)
class ImplicitGemm:
    splits: tuple[SubPixel | Polyphase, ...]  # for each spatial axis
    groups: int
    group_channels: int
    group_filters: int
    merged: int  # groups in one GEMM
    channels_last: bool

    @property
    def gemm_groups(self) -> int:
        return self.groups // self.merged

    @property
    def channels(self) -> int:
        return self.merged * self.group_channels

    def m_sizes(self, samples: int) -> list[int]:
        return [samples, *(split.cells for split in self.splits)]

    @property
    def n(self) -> int:
        return math.prod(self._n_sizes) * self.interleaved

    @property
    def k(self) -> int:
        return self.merged * self.group_filters

    @property
    def cell_sizes(self) -> list[int]:
        return [split.cell_size if isinstance(split, SubPixel) else 1 for split in self.splits]

    @property
    def interleaved(self) -> int:
        """Channels first, the epilogue moves the last axis's offsets from N to M. This is their count, rounded up."""
        return 1 if self.channels_last else next_power_of_two(self.cell_sizes[-1])

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(split.axis.stride if isinstance(split, Polyphase) else 1 for split in self.splits)

    @property
    def periods(self) -> tuple[int, ...]:
        return tuple(split.period if isinstance(split, Polyphase) else 1 for split in self.splits)

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """As the GEMM sees it: a sub-pixel axis has a tap for each step."""
        return tuple(split.axis.kernel_size if isinstance(split, Polyphase) else split.steps for split in self.splits)

    @property
    def scalars(self) -> tuple[int, ...]:
        """The sizes of the coordinates that follow a tile's two: the group, each axis's phase, each axis's step."""
        return self.gemm_groups, *self.phases, *map(ceil_div, self.kernel_size, self.periods)

    def in_output(self, trace: Trace, samples: range, m: Index, k: Index, group: Index, *rest: Index) -> Indices:
        sample, *cells = trace.digits(m, self.m_sizes(len(samples)))
        spatial = [
            own.output_index(trace, cell, phase, step) if isinstance(own, Polyphase) else own.output_index(cell, step)
            for own, cell, phase, step in zip(self.splits, cells, rest, rest[len(cells) :], strict=False)
        ]
        return sample + samples.start, group * self.k + trace.within(k, self.k), *spatial

    def taps_of(self, phases_and_steps: Sequence[Index]) -> list[Index]:
        triples = zip(self.splits, phases_and_steps, phases_and_steps[len(self.splits) :], strict=False)
        return [split.tap(phase, step) if isinstance(split, Polyphase) else step for split, phase, step in triples]

    def in_weight(self, trace: Trace, k: Index, n: Index, group: Index, *taps: Index) -> Indices:
        stored_n, last_offset = trace.digits(n, (self.n // self.interleaved, self.interleaved))
        channel, offsets = self._channel_and_offsets(trace, stored_n, last_offset)
        member, channel = trace.digits(channel, (self.merged, self.group_channels))
        trace.within(trace.digits(k, (self.merged, self.group_filters))[0] - member, 1)  # the diagonal blocks
        own_taps = [
            split.tap(trace, offset, tap) if isinstance(split, SubPixel) else tap
            for split, offset, tap in zip(self.splits, offsets, taps, strict=True)
        ]
        return group * self.k + k, channel, *own_taps

    def in_input(self, trace: Trace, samples: range, m: Index, n: Index, group: Index, *phases: Index) -> Indices:
        """For a tile as the epilogue stores it."""
        sample, *cells, last_offset = trace.digits(m, [*self.m_sizes(len(samples)), self.interleaved])
        channel, offsets = self._channel_and_offsets(trace, n, last_offset)
        spatial = [
            own.input_index(trace, cell, phase) if isinstance(own, Polyphase) else own.input_index(cell, offset)
            for own, cell, offset, phase in zip(self.splits, cells, offsets, phases, strict=False)
        ]
        return sample + samples.start, group * self.channels + channel, *spatial

    def in_bias(self, trace: Trace, m: Index, n: Index, group: Index) -> Indices:
        return [group * self.channels + self._channel_and_offsets(trace, n, Index({}))[0]]

    @property
    def _n_sizes(self) -> list[int]:
        """In the order of the result's memory."""
        return [*self.cell_sizes, self.channels] if self.channels_last else [self.channels, *self.cell_sizes[:-1]]

    def _channel_and_offsets(self, trace: Trace, n: Index, last_offset: Index) -> tuple[Index, list[Index]]:
        digits = trace.digits(n, self._n_sizes)
        if self.channels_last:
            return digits[-1], digits[:-1]
        return digits[0], [*digits[1:], trace.within(last_offset, self.cell_sizes[-1])]

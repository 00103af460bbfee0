"""The all-to-alls of a sharded lookup: TorchRec's input distribution and output distribution.

    1. every rank tells all others its batch size, how many ids it has for each slot, and whether its batch is valid
    2. lengths, ids and weights go to the slots' ranks, which look up all ranks' samples as one batch
    3. the results come back, and those of a feature's slots are added

The host waits once, for the first step's few numbers. They also let all ranks raise together, before any has changed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pullback.distributed._collectives import Splits, Transfer, all_to_all, reordered, unordered
from pullback.distributed._routes import Routed, Routes
from pullback.ops.embedding.call import Batch
from pullback.runtime._torch_compat import all_gather_single
from pullback.runtime.uploads import upload

# Of a header. After the bounds errors come the counts of padding, and those by slot.
SAMPLES, IS_REFUSED, WEIGHTS, FIRST_ID, BOUNDS_ERRORS = range(5)
_WEIGHTS = ("no weights", "weights that need no gradient", "weights that need a gradient")


class Slots:
    """Where each slot lies; see `_routes.py`."""

    def __init__(self, routes: Routes, holders: Sequence[Sequence[int]], rank: int, world_size: int) -> None:
        """`holders` has the ranks of each table's shards."""
        self.routes, self.rank, self.world_size = routes, rank, world_size
        pairs = [(feature, own) for feature, table in enumerate(routes.schema.features) for own in holders[table]]
        self.features = [feature for feature, _ in pairs]
        self.by_rank = [[slot for slot, pair in enumerate(pairs) if pair[1] == own] for own in range(world_size)]
        self.own = self.by_rank[rank]
        self.sending_order = [slot for slots in self.by_rank for slot in slots]
        # Splits arrive rank by rank, and a lookup takes them feature by feature.
        self.lookup_order = [own * len(self.own) + slot for slot in range(len(self.own)) for own in range(world_size)]


class _Exchange(NamedTuple):
    """The all-to-all of one number for each id, or for each bag."""

    slots: Slots
    sizes: list[int]  # of each of this rank's slots
    arriving: list[int]  # the sizes of the splits that arrive
    splits: Splits

    @staticmethod
    def of(sizes: NDArray[np.int64], slots: Slots, group: dist.ProcessGroup) -> "_Exchange":
        """`sizes` is `[rank, slot]`."""
        own, arriving = sizes[slots.rank].tolist(), sizes[:, slots.own]
        sent = [sum(own[slot] for slot in held) for held in slots.by_rank]
        return _Exchange(slots, own, arriving.ravel().tolist(), Splits(sent, arriving.sum(1).tolist(), group))

    def to_send(self, tensor: Tensor) -> Tensor:
        return reordered(tensor, self.sizes, self.slots.sending_order)

    def to_look_up(self, tensor: Tensor) -> Tensor:
        return reordered(tensor, self.arriving, self.slots.lookup_order)


class RoutedBatch:
    """What `ShardedEmbeddingTables.route` returns. Only `send` is public."""

    def __init__(
        self, slots: Slots, group: dist.ProcessGroup, batch: Batch | Exception, device: torch.device, dtype: torch.dtype
    ) -> None:
        """A batch that was refused is its error. `dtype` is that of sums."""
        self._slots, self._group, self._batch, self._dtype = slots, group, batch, dtype
        self._transfers: tuple[Transfer, Transfer] | None = None
        self._error: Exception | None = None
        self._own_bags: tuple[Tensor, Tensor] | None = None
        if isinstance(batch, Exception):
            rest = 1 + len(slots.routes.schema.features) + 1 + len(slots.routes.padding_slots) + slots.routes.slots
            header = upload([0, True, 0] + [0] * rest, device)
        else:
            self._routed: Routed = slots.routes.route(batch, dtype)
            weights = 0 if batch.weights is None else 1 + batch.weights.requires_grad
            known = upload([self._routed.lengths.shape[1], False, weights], device)
            counts = *self._routed.paddings, self._routed.lengths.sum(1)
            header = torch.cat([known, batch.offsets[:1], self._routed.bounds_errors, *counts])
        headers = header.new_empty((slots.world_size, len(header)))
        all_gather_single(headers.view(-1), header, group)
        self._headers, self._arrival = headers.to("cpu", non_blocking=True), None
        if device.type == "cuda":
            self._arrival = torch.cuda.current_stream(device).record_event()

    def send(self) -> None:
        """Start the ids on their way, and return. It waits for the work that the GPU had been given before `route`."""
        if self._transfers is not None:
            return
        if self._arrival is not None:
            self._arrival.synchronize()
        slots, headers = self._slots, self._headers.numpy()
        if error := self._error or self._agreed_error(headers):
            self._error = error
            raise error
        self._counts, self._samples = headers[:, -slots.routes.slots :], headers[:, SAMPLES].tolist()
        self._ids = _Exchange.of(self._counts, slots, self._group)
        self._bags = _Exchange.of(np.broadcast_to(headers[:, SAMPLES, None], self._counts.shape), slots, self._group)
        first = int(headers[slots.rank, FIRST_ID]) if self._routed.order is None and any(self._ids.sizes) else 0
        self._used = slice(first, first + sum(self._ids.sizes))
        self._transfers = (
            Transfer(self._bags.to_send(self._routed.lengths.view(-1)), self._bags.splits),
            Transfer(self._ids.to_send(self._routed.ids[self._used]), self._ids.splits),
        )

    def _bad_ids(self) -> NDArray[np.int64]:
        """`[rank, feature]`"""
        return self._headers.numpy()[:, BOUNDS_ERRORS:][:, : len(self._slots.routes.schema.features)]

    def _reached_slots(self) -> NDArray[np.bool_]:
        """Those with an id that gets a gradient."""
        counts, routes = self._counts.sum(0), self._slots.routes
        if padded := routes.padding_slots:
            np.subtract.at(counts, padded, self._headers.numpy()[:, : -routes.slots][:, -len(padded) :].sum(0))
        reached: NDArray[np.bool_] = counts > 0
        return reached

    def _agreed_error(self, headers: NDArray[np.int64]) -> Exception | None:
        schema, rank = self._slots.routes.schema, self._slots.rank
        has_error = (headers[:, IS_REFUSED] != 0) | (headers[:, BOUNDS_ERRORS + len(schema.features)] != 0)
        has_error |= self._bad_ids().any(1) & schema.bad_ids.reported
        if has_error.any():
            culprit, errors = int(has_error.argmax()), [self._own_error() if has_error[rank] else None]
            dist.broadcast_object_list(errors, group=self._group, group_src=culprit)
            assert errors[0] is not None
            return type(errors[0])(f"on rank {culprit}: {errors[0]}")
        kinds = headers[:, WEIGHTS]
        if other := int((kinds != kinds[0]).argmax()):
            return ValueError(
                f"weights must be alike on all ranks, but rank 0 has {_WEIGHTS[kinds[0]]} and rank {other} has "
                f"{_WEIGHTS[kinds[other]]}"
            )
        return None

    def _own_error(self) -> Exception:
        return self._batch if isinstance(self._batch, Exception) else self._slots.routes.error_in(self._batch)

    def _arrived(self) -> tuple[Tensor, Tensor]:
        """The ids and the offsets for this rank's shards."""
        self.send()
        assert self._transfers is not None
        if self._own_bags is None:
            lengths, ids = (
                exchange.to_look_up(own.result())
                for exchange, own in zip((self._bags, self._ids), self._transfers, strict=True)
            )
            self._own_bags = ids, F.pad(lengths.cumsum(0), (1, 0))
        return self._own_bags

    def _look_up(self, look_up: Callable[[Batch], Tensor]) -> Tensor:
        """This rank's results, given the lookup in its own shards."""
        results = look_up(Batch(*self._arrived(), self._weights(), []))
        return self._pooled(results) if self._slots.routes.schema.is_pooled else self._unpooled(results)

    def _in_slots(self, values: Tensor) -> Tensor:
        return values[self._used] if self._routed.order is None else values[self._routed.order[self._used]]

    def _weights(self) -> Tensor | None:
        assert isinstance(self._batch, Batch)
        factors = [
            self._in_slots(own).to(self._dtype)
            for own in (self._batch.weights, self._routed.mean_scales)
            if own is not None
        ]
        if not factors:
            return None
        weights = self._ids.to_send(factors[0] if len(factors) == 1 else factors[0] * factors[1])
        # Their gradient stays a rank's own, for DDP to average. So it gets back the factor that the tables' lost.
        return self._ids.to_look_up(all_to_all(weights, self._ids.splits, self._slots.world_size))

    def _pooled(self, results: Tensor) -> Tensor:
        slots, widths = self._slots, self._slots.routes.schema.feature_widths
        columns = [[widths[slots.features[slot]] for slot in held] for held in slots.by_rank]
        samples, own_width = self._samples[slots.rank], sum(columns[slots.rank])
        splits = Splits(
            [own * own_width for own in self._samples], [samples * sum(own) for own in columns], self._group
        )
        if splits.is_local:
            return results
        blocks = all_to_all(results.view(-1), splits, 1 / slots.world_size).split(splits.received)
        sums: dict[int, Tensor] = {}
        for held, block, own in zip(slots.by_rank, blocks, columns, strict=True):
            for slot, part in zip(held, block.view(samples, sum(own)).split(own, 1) if held else (), strict=True):
                feature = slots.features[slot]
                sums[feature] = sums[feature] + part if feature in sums else part
        return torch.cat([sums[feature] for feature in range(len(widths))], 1)

    def _unpooled(self, results: Tensor) -> Tensor:
        slots, exchange, order = self._slots, self._ids, self._routed.order
        results = all_to_all(
            unordered(results, exchange.arriving, slots.lookup_order), exchange.splits.reverse, 1 / slots.world_size
        )
        results, count = unordered(results, exchange.sizes, slots.sending_order), len(self._routed.ids)
        if order is not None:
            return results.new_zeros((count, results.shape[1])).index_copy_(0, order[self._used], results)
        return results if len(results) == count else F.pad(results, (0, 0, self._used.start, count - self._used.stop))

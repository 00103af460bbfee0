"""A batch as kernels see it: which ids a bag holds, which bag holds an id, and where the result lies.

Nothing here trusts ids or offsets. Whatever they hold, every index stays in bounds.
"""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import records as field
from pullback.ops.embedding.call import Batch, first_bags, segments
from pullback.ops.embedding.records import Records, aligned, of_feature, of_table, pointer_of, width_of
from pullback.ops.embedding.snapshot import Snapshot
from pullback.runtime.plan import is_aligned
from pullback.runtime.uploads import upload


class Uneven(NamedTuple):
    """For a batch size per feature."""

    first_bags: Tensor
    places: Tensor  # of each bag, in a pooled output


class Bags(NamedTuple):
    """A kernel takes these as its first arguments, and not as a tuple, in which Triton would compile for each value."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    id_count: int
    batch_size: int  # the largest
    row_stride: int  # of the output, or its gradient
    uneven: Uneven | None


class Entries(NamedTuple):
    """Some ids of the batch, located."""

    feature: tl.tensor
    table: tl.tensor
    given: tl.tensor  # the id; 0 where it lies in no bag
    row: tl.tensor
    exists: tl.tensor  # whether the row is to be used
    place: tl.tensor  # of its result, in the output
    share: tl.tensor  # 1, or 1 / the bag's length


COUNTS = ["id_count", "batch_size", "row_stride"]
bags_kernel = triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["ids", "offsets", "weights"])


class Placed(NamedTuple):
    """A batch for a plan, which would serve only one list of sizes, and so gets what follows from them."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    uneven: tuple[int, Uneven] | None  # with the largest batch size


def placed(snapshot: Snapshot, batch: Batch) -> Placed:
    ids, offsets, weights, sizes = batch
    uneven = snapshot.uploads.get(tuple(sizes), snapshot.device, lambda: _lay_out(snapshot, batch)) if sizes else None
    return Placed(ids, offsets, weights, uneven)


def bags_of(batch: Placed, features: int, out: Tensor) -> Bags:
    ids, offsets = batch.ids.contiguous(), batch.offsets.contiguous()
    weights = None if batch.weights is None else batch.weights.contiguous()
    largest, uneven = batch.uneven or ((offsets.numel() - 1) // features, None)
    return Bags(ids, offsets, weights, ids.numel(), largest, out.stride(0), uneven)


def _lay_out(snapshot: Snapshot, batch: Batch) -> tuple[int, Uneven]:
    device, bounds = batch.ids.device, first_bags(snapshot.schema, batch)
    table = upload([segment for ranks in segments(snapshot.schema, batch.sizes) for segment in ranks], device)
    sizes, widths, places = table.T
    segment = torch.repeat_interleave(sizes, output_size=bounds[-1])
    samples = torch.arange(bounds[-1], device=device) - (sizes.cumsum(0) - sizes)[segment]
    largest = max(end - start for start, end in itertools.pairwise(bounds))
    return largest, Uneven(upload(bounds, device), places[segment] + samples * widths[segment])


def readable(gradient: Tensor, alignment: int) -> Tensor:
    """A gradient is often some columns of a wider one, which kernels read in place if its rows are aligned."""
    row_stride = gradient.stride(0) if gradient.ndim == 2 else 0
    if gradient.stride(-1) == 1 and row_stride % alignment == 0 and is_aligned(gradient):
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)


@triton.jit
def first_bag(bags: Bags, feature: tl.tensor) -> tl.tensor:
    if bags.uneven is None:
        return feature * bags.batch_size
    else:
        return tl.load(bags.uneven.first_bags + feature).to(tl.int32)


@triton.jit
def span(bags: Bags, first: tl.tensor, end: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Where the ids of the bags from `first` to `end` start, their number, and whether the offsets make sense."""
    start, stop = tl.load(bags.offsets + first, present, 0), tl.load(bags.offsets + end, present, 0)
    is_sound = (start >= 0) & (start <= stop) & (stop <= bags.id_count)
    return start.to(tl.int32), tl.where(is_sound, stop - start, 0).to(tl.int32), is_sound


@triton.jit
def place_of(
    bags: Bags, records: Records, feature: tl.tensor, bag: tl.tensor, present: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    if bags.uneven is None:
        sample = (bag - first_bag(bags, feature)).to(tl.int64)
        return sample * bags.row_stride + of_feature(records, field.COLUMN, feature, LAYOUT)
    else:
        return tl.load(bags.uneven.places + bag, present, 0)


@triton.jit
def share_of(records: Records, feature: tl.tensor, length: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    share = tl.full(length.shape, 1.0, tl.float32)
    if LAYOUT.has_means:
        is_mean = of_feature(records, field.IS_MEAN, feature, LAYOUT) != 0
        share = tl.div_rn(share, tl.where(is_mean, tl.maximum(length, 1), 1).to(tl.float32))
    return share


@triton.jit
def vet(given: tl.tensor, rows: tl.tensor, present: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """The row for each id, whether to use it, and whether the id is bad."""
    is_bad = given.to(tl.int64).to(tl.uint64) >= rows.to(tl.uint64)
    if LAYOUT.reads_first_row:
        row = tl.where(is_bad, 0, given).to(tl.int64)
        return row, present & (row < rows), is_bad  # with `present` alone, Triton 3.6 fails to lay out narrow rows
    else:
        return given.to(tl.int64), present & ~is_bad, is_bad


@triton.jit
def _bisect(
    bags: Bags, positions: tl.tensor, low: tl.tensor, high: tl.tensor, most: tl.tensor, BY_FEATURE: tl.constexpr
) -> tl.tensor:
    """The last of the at `most` bags or features from `low` to `high` that starts at or before each position."""
    while most > 1:
        middle = low + ((high - low) >> 1)
        is_later = tl.load(bags.offsets + (first_bag(bags, middle) if BY_FEATURE else middle)) <= positions
        low, high, most = tl.where(is_later, middle, low), tl.where(is_later, high, middle), most - (most >> 1)
    return low


@triton.jit
def find_bags(bags: Bags, positions: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Each position's feature and bag, the bag's length, and whether it lies in one. Unpooled, a feature is one bag."""
    feature, features = tl.zeros_like(positions), tl.full([], LAYOUT.features, tl.int32)
    if LAYOUT.features > 1:  # Triton 3.6 crashes on a while loop that is known never to run
        feature = _bisect(bags, positions, feature, feature + features, features, BY_FEATURE=True)
    first, end = first_bag(bags, feature), first_bag(bags, feature + 1)
    has_bags = first < end
    if LAYOUT.is_pooled:
        first = _bisect(bags, positions, first, end, bags.batch_size, BY_FEATURE=False)
        end = first + 1
    start, length, _ = span(bags, first, end, has_bags)
    return feature, first, length, (positions >= start) & (positions - start < length)


@triton.jit
def locate(bags: Bags, records: Records, positions: tl.tensor, LAYOUT: tl.constexpr) -> Entries:
    feature, bag, length, present = find_bags(bags, positions, LAYOUT)
    if LAYOUT.is_pooled:
        place = place_of(bags, records, feature, bag, present, LAYOUT)
    else:
        place = positions.to(tl.int64) * bags.row_stride
    table = of_feature(records, field.TABLE, feature, LAYOUT)
    given = tl.load(bags.ids + positions, present, 0)
    row, exists, _ = vet(given, of_table(records, field.ROWS, table, LAYOUT), present, LAYOUT)
    return Entries(feature, table, given, row, exists, place, share_of(records, feature, length, LAYOUT))


@triton.jit
def find_bad_bag(bags: Bags, LAYOUT: tl.constexpr) -> tl.tensor:
    """One more than the index of a bag with bad offsets, or 0. The programs of a launch share the search."""
    BLOCK: tl.constexpr = 256
    found, count = tl.zeros([BLOCK], tl.int32), first_bag(bags, LAYOUT.features)
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0).to(tl.int64) * BLOCK):
        bag = (first + tl.arange(0, BLOCK)).to(tl.int32)
        _, _, is_sound = span(bags, bag, bag + 1, bag < count)
        found = tl.where(is_sound, found, bag + 1)
    return tl.max(found)


@triton.jit
def load_rows(
    records: Records, entries: Entries, columns: tl.tensor, DTYPES: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Some columns of the entries' rows, which may be from tables of any kind; and which of them exist."""
    width = width_of(records, entries.table, LAYOUT)
    exists = entries.exists[:, None] & (columns[None, :] < width[:, None])
    values = tl.zeros(exists.shape, tl.float32)
    for number in tl.static_range(len(DTYPES)):
        rows = pointer_of(records, field.ADDRESS, entries.table, DTYPES[number], LAYOUT) + entries.row * width
        wanted = exists & (of_table(records, field.DTYPE, entries.table, LAYOUT) == number)[:, None]
        values = tl.where(wanted, tl.load(rows[:, None] + columns[None, :], wanted).to(tl.float32), values)
    return values, exists


@triton.jit
def at_places(base: tl.tensor, places: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Pointers into an output or its gradient."""
    return base + aligned(places, LAYOUT)[:, None] + columns[None, :]

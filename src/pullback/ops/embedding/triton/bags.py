"""A batch as kernels see it: which ids a bag holds, which bag holds an id, and where its result lies in the output.

Nothing here trusts ids or offsets. Whatever they hold, every access stays in bounds.
"""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.call import Batch, first_bags, output_slices
from pullback.ops.embedding.tables import CheckedTables
from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.heuristics import IDS_TO_LOCATE
from pullback.ops.embedding.triton.metadata import (
    Metadata,
    Traits,
    aligned,
    of_feature,
    of_table,
    pointer_of,
    start_of_weights,
    width_of,
)
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty, is_aligned
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import upload


class VariableBatch(NamedTuple):
    """For a batch size per feature (FBGEMM's VBE)."""

    first_bags: Tensor
    out_offsets: Tensor  # of each bag, in a pooled output


class Bags(NamedTuple):
    """A kernel takes these as separate arguments, because `do_not_specialize` does not reach inside a tuple."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    id_count: int
    batch_size: int  # the largest
    row_stride: int  # of the output, or its gradient
    vbe: VariableBatch | None
    paddings: Tensor | None  # how many of each bag's ids are padding, if a mean needs that


class Located(NamedTuple):
    """Some ids of the batch, each with its feature, table and row."""

    feature: tl.tensor
    table: tl.tensor
    given: tl.tensor  # the id; 0 where it lies in no bag
    row: tl.tensor
    exists: tl.tensor  # whether the row is to be used
    out_offset: tl.tensor  # of its result, in the output
    mean_scale: tl.tensor  # 1, or 1 / the bag's length


COUNTS = ["id_count", "batch_size", "row_stride"]
bags_kernel = triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["ids", "offsets", "weights"])


class PlannedBatch(NamedTuple):
    """A batch with its sizes already on the device, so that one launch plan serves every list of sizes."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    vbe: tuple[int, VariableBatch] | None  # with the largest batch size


def planned_batch(checked: CheckedTables, batch: Batch) -> PlannedBatch:
    ids, offsets, weights, sizes = batch
    vbe = checked.uploads.get(tuple(sizes), checked.device, lambda: _lay_out(checked, batch)) if sizes else None
    return PlannedBatch(ids, offsets, weights, vbe)


def bags_of(batch: PlannedBatch, features: int, out: Tensor) -> Bags:
    ids, offsets = batch.ids.contiguous(), batch.offsets.contiguous()
    weights = None if batch.weights is None else batch.weights.contiguous()
    largest, vbe = batch.vbe or ((offsets.numel() - 1) // features, None)
    return Bags(ids, offsets, weights, ids.numel(), largest, out.stride(0), vbe, None)


def pooled_bags_of(batch: PlannedBatch, metadata: Metadata, traits: Traits, out: Tensor) -> Bags:
    """For a kernel that takes means."""
    bags = bags_of(batch, traits.features, out)
    if not (traits.has_means and traits.has_padding):
        return bags
    bags = bags._replace(paddings=empty(out, bags.offsets.shape, torch.int32).zero_())
    programs = max(ceil_div(bags.id_count, IDS_TO_LOCATE), 1)
    launch(pullback_emb_count_padding, programs, *bags, metadata, IDS_TO_LOCATE, traits)
    return bags


def _lay_out(checked: CheckedTables, batch: Batch) -> tuple[int, VariableBatch]:
    device, bounds = batch.ids.device, first_bags(checked.schema, batch)
    table = upload([piece for ranks in output_slices(checked.schema, batch.sizes) for piece in ranks], device)
    sizes, widths, out_offsets = table.T
    piece = torch.repeat_interleave(sizes, output_size=bounds[-1])
    samples = torch.arange(bounds[-1], device=device) - (sizes.cumsum(0) - sizes)[piece]
    largest = max(end - start for start, end in itertools.pairwise(bounds))
    return largest, VariableBatch(upload(bounds, device), out_offsets[piece] + samples * widths[piece])


def readable(gradient: Tensor, alignment: int) -> Tensor:
    """A gradient is often some columns of a wider one, which kernels read in place if its rows are aligned."""
    row_stride = gradient.stride(0) if gradient.ndim == 2 else 0
    if gradient.stride(-1) == 1 and row_stride % alignment == 0 and is_aligned(gradient):
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)


@triton.jit
def first_bag(bags: Bags, feature: tl.tensor) -> tl.tensor:
    if bags.vbe is None:
        return feature * bags.batch_size
    else:
        return tl.load(bags.vbe.first_bags + feature).to(tl.int32)


@triton.jit
def span(bags: Bags, first: tl.tensor, end: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Where the ids of the bags from `first` to `end` start, their number, and whether the offsets are valid."""
    start, stop = tl.load(bags.offsets + first, present, 0), tl.load(bags.offsets + end, present, 0)
    is_valid = (start >= 0) & (start <= stop) & (stop <= bags.id_count)
    return start.to(tl.int32), tl.where(is_valid, stop - start, 0).to(tl.int32), is_valid


@triton.jit
def out_offset_of(
    bags: Bags, metadata: Metadata, feature: tl.tensor, bag: tl.tensor, present: tl.tensor, TRAITS: tl.constexpr
) -> tl.tensor:
    if bags.vbe is None:
        sample = (bag - first_bag(bags, feature)).to(tl.int64)
        return sample * bags.row_stride + of_feature(metadata, field.COLUMN, feature, TRAITS)
    else:
        return tl.load(bags.vbe.out_offsets + bag, present, 0)


@triton.jit
def mean_scale_of(
    bags: Bags, metadata: Metadata, feature: tl.tensor, bag: tl.tensor, length: tl.tensor, TRAITS: tl.constexpr
) -> tl.tensor:
    if bags.paddings is not None:
        length -= tl.load(bags.paddings + bag, length > 0, 0)
    mean_scale = tl.full(length.shape, 1.0, tl.float32)
    if TRAITS.has_means:
        is_mean = of_feature(metadata, field.IS_MEAN, feature, TRAITS) != 0
        mean_scale = tl.div_rn(mean_scale, tl.where(is_mean, tl.maximum(length, 1), 1).to(tl.float32))
    return mean_scale


@triton.jit
def check_bounds(given: tl.tensor, rows: tl.tensor, present: tl.tensor, TRAITS: tl.constexpr) -> tl.tuple:
    """The row for each id, whether to use it, and whether the id is bad."""
    is_bad = given.to(tl.int64).to(tl.uint64) >= rows.to(tl.uint64)
    if TRAITS.reads_first_row:
        row = tl.where(is_bad, 0, given).to(tl.int64)
        return row, present & (row < rows), is_bad  # with `present` alone, Triton 3.6 fails to lay out narrow rows
    else:
        return given.to(tl.int64), present & ~is_bad, is_bad


@triton.jit
def without_padding(
    metadata: Metadata, table: tl.tensor, row: tl.tensor, wanted: tl.tensor, TRAITS: tl.constexpr
) -> tl.tensor:
    if TRAITS.has_padding:
        wanted &= row != of_table(metadata, field.PADDING, table, TRAITS)
    return wanted


@triton.jit
def _bisect(
    bags: Bags, positions: tl.tensor, low: tl.tensor, high: tl.tensor, most: tl.tensor, BY_FEATURE: tl.constexpr
) -> tl.tensor:
    """The last bag or feature in `[low, high)` that starts at or before each position. `most` bounds `high - low`."""
    while most > 1:
        middle = low + ((high - low) >> 1)
        is_later = tl.load(bags.offsets + (first_bag(bags, middle) if BY_FEATURE else middle)) <= positions
        low, high, most = tl.where(is_later, middle, low), tl.where(is_later, high, middle), most - (most >> 1)
    return low


@triton.jit
def find_bags(bags: Bags, positions: tl.tensor, TRAITS: tl.constexpr) -> tl.tuple:
    """Each position's feature and bag, the bag's length, and whether it lies in one. Unpooled, a feature is one bag."""
    feature, features = tl.zeros_like(positions), tl.full([], TRAITS.features, tl.int32)
    if TRAITS.features > 1:  # Triton 3.6 crashes on a while loop that is known never to run
        feature = _bisect(bags, positions, feature, feature + features, features, BY_FEATURE=True)
    first, end = first_bag(bags, feature), first_bag(bags, feature + 1)
    has_bags = first < end
    if TRAITS.is_pooled:
        first = _bisect(bags, positions, first, end, bags.batch_size, BY_FEATURE=False)
        end = first + 1
    start, length, _ = span(bags, first, end, has_bags)
    return feature, first, length, (positions >= start) & (positions - start < length)


@triton.jit
def locate(bags: Bags, metadata: Metadata, positions: tl.tensor, TRAITS: tl.constexpr) -> Located:
    feature, bag, length, present = find_bags(bags, positions, TRAITS)
    if TRAITS.is_pooled:
        out_offset = out_offset_of(bags, metadata, feature, bag, present, TRAITS)
    else:
        out_offset = positions.to(tl.int64) * bags.row_stride
    table = of_feature(metadata, field.TABLE, feature, TRAITS)
    given = tl.load(bags.ids + positions, present, 0)
    row, exists, _ = check_bounds(given, of_table(metadata, field.ROWS, table, TRAITS), present, TRAITS)
    if TRAITS.is_pooled:  # otherwise the padding row is read, and only its gradient is dropped
        exists = without_padding(metadata, table, row, exists, TRAITS)
    mean_scale = mean_scale_of(bags, metadata, feature, bag, length, TRAITS)
    return Located(feature, table, given, row, exists, out_offset, mean_scale)


@bags_kernel
def pullback_emb_count_padding(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    vbe: VariableBatch | None,
    paddings: tl.tensor,
    metadata: Metadata,
    IDS: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, vbe, None)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    feature, bag, _, present = find_bags(bags, positions, TRAITS)
    padding = of_table(metadata, field.PADDING, of_feature(metadata, field.TABLE, feature, TRAITS), TRAITS)
    is_padding = present & (padding >= 0) & (tl.load(ids + positions, present, 0) == padding)
    tl.atomic_add(paddings + bag, 1, is_padding, sem="relaxed")


@triton.jit
def find_bad_bag(bags: Bags, TRAITS: tl.constexpr) -> tl.tensor:
    """One more than the index of a bag with bad offsets, or 0. The programs of a launch share the search."""
    BLOCK: tl.constexpr = 256
    found, count = tl.zeros([BLOCK], tl.int32), first_bag(bags, TRAITS.features)
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0).to(tl.int64) * BLOCK):
        bag = (first + tl.arange(0, BLOCK)).to(tl.int32)
        _, _, is_valid = span(bags, bag, bag + 1, bag < count)
        found = tl.where(is_valid, found, bag + 1)
    return tl.max(found)


@triton.jit
def load_rows(
    metadata: Metadata, located: Located, columns: tl.tensor, DTYPES: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tuple:
    """Some columns of the ids' rows, which may be from tables of any kind; and which of them exist."""
    width = width_of(metadata, located.table, TRAITS)
    exists = located.exists[:, None] & (columns[None, :] < width[:, None])
    values = tl.zeros(exists.shape, tl.float32)
    starts = start_of_weights(metadata, located.table, located.row, located.exists, located.row * width, TRAITS)
    for number in tl.static_range(len(DTYPES)):
        rows = pointer_of(metadata, field.ADDRESS, located.table, DTYPES[number], TRAITS) + starts
        wanted = exists & (of_table(metadata, field.DTYPE, located.table, TRAITS) == number)[:, None]
        values = tl.where(wanted, tl.load(rows[:, None] + columns[None, :], wanted).to(tl.float32), values)
    return values, exists


@triton.jit
def out_pointers(base: tl.tensor, out_offsets: tl.tensor, columns: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Pointers into an output or its gradient."""
    return base + aligned(out_offsets, TRAITS)[:, None] + columns[None, :]

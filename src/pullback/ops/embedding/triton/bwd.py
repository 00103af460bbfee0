"""The backward's passes: linearise the ids, sort them, update the segments inside chunks, and fix up the others.

No sum is atomic and the sort is stable, so results are deterministic. No launch depends on the data, so the host never
waits. Norms and dense or sparse gradients reuse the update's kernels.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.ops.embedding.call import LookupGradient, Update
from pullback.ops.embedding.linearised import WIDEST_VECTOR, LinearisedGradient
from pullback.ops.embedding.rules import RULES
from pullback.ops.embedding.tables import CheckedTables, memory_of
from pullback.ops.embedding.triton import heuristics, rules
from pullback.ops.embedding.triton.apply_rule import Optimizer, UpdateTraits
from pullback.ops.embedding.triton.bags import planned_batch
from pullback.ops.embedding.triton.bwd_fixup import pullback_emb_bwd_fixup
from pullback.ops.embedding.triton.bwd_sort import linearise, sort_by_key
from pullback.ops.embedding.triton.bwd_update import pullback_emb_bwd_update
from pullback.ops.embedding.triton.cache import reserve, slot_map_of
from pullback.ops.embedding.triton.metadata import TableInfo, table_info
from pullback.ops.embedding.triton.segments import Scratch, SortedIndices
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import is_capturing


def _traits_of(update: Update) -> UpdateTraits:
    extents = update.rule.states.values()
    return UpdateTraits(
        settings=len(update.values[0]),
        states=len(extents),
        row_states=sum(1 << number for number, extent in enumerate(extents) if extent == "row"),
        has_groups=len(update.values) > 1,
        clips=update.max_gradient is not None,
        limits_norm=update.max_norm is not None,
        rounds_stochastically=update.rounds_stochastically,
    )


def _stateless_info(checked: CheckedTables, wanted: tuple[bool, ...], vector: int) -> TableInfo:
    def build() -> TableInfo:
        return table_info(checked.schema, checked.memory, [() if own else None for own in wanted], vector)

    return checked.uploads.get((wanted, vector), checked.device, build)


@with_plans
def _sort_and_apply(
    linearised: LinearisedGradient, info: TableInfo, update: Update, squares: Tensor | None = None
) -> Tensor:
    """`linearised.unit` must be the tables' alignment. Returns the sorted keys."""
    _apply(indices := sort_by_key(linearised), info, update, squares)
    return indices.keys


@with_plans
def _apply(indices: SortedIndices, info: TableInfo, update: Update, squares: Tensor | None = None) -> None:
    gpu, count, update_traits = current_gpu(), indices.keys.numel(), _traits_of(update)
    length = heuristics.chunk_length(count, gpu)
    programs = ceil_div(count, length)
    padded = programs * length + heuristics.MOST_ROWS
    scratch = Scratch(
        empty(indices.sources, (padded,)),
        None if indices.scales is None else empty(indices.scales, (padded,)),
        empty(indices.keys, (programs, length + 1), torch.int32),
        empty(indices.keys, (programs, 2, info.kinds[-1].columns), torch.float32),
        squares,
    )
    optimizer = Optimizer(update.settings, update.clock, update.seed)
    rule = update.rule.kernel or getattr(rules, update.rule.name)
    arguments = (indices, count, length, info.metadata(), optimizer, scratch, rule, update_traits)
    configs = heuristics.update_configs(info.kinds, update_traits.states - update_traits.row_states.bit_count(), gpu)
    for kernel, config in itertools.product((pullback_emb_bwd_update, pullback_emb_bwd_fixup), configs):
        launch(kernel, programs, *arguments, config, info.traits, **config.options(gpu))


def _addition(like: Tensor) -> Update:
    """SGD at a learning rate of -1, which adds the gradient to its tables."""
    settings, zeros = like.new_full((3,), -1, dtype=torch.float32), like.new_zeros(2, dtype=torch.int64)
    return Update(RULES["sgd"], (), [[-1]], None, None, settings, zeros, zeros, rounds_stochastically=False)


def backward(
    checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, wanted: Sequence[bool]
) -> LinearisedGradient:
    info = _stateless_info(checked, tuple(wanted), WIDEST_VECTOR)
    linearised: LinearisedGradient = linearise(info, planned_batch(checked, lookup.batch), lookup.gradient)
    return linearised


def update(checked: CheckedTables, tables: Sequence[Tensor], linearised: LinearisedGradient, update: Update) -> None:
    def build() -> TableInfo:
        by_table = slot_map_of(checked), update.missed_steps, update.groups
        return table_info(checked.schema, checked.memory, update.states, linearised.unit, *by_table)

    reserve(checked, tables, update=update)
    info = checked.uploads.get((update.states_key, update.missed_steps, linearised.unit), checked.device, build)
    _sort_and_apply(linearised.in_units(info.traits.alignment), info, update)


def squared_norms(checked: CheckedTables, tables: Sequence[Tensor], linearised: LinearisedGradient) -> Tensor:
    info = _stateless_info(checked, (True,) * len(tables), linearised.unit)
    squares = linearised.keys.new_zeros(len(linearised.keys), dtype=torch.float32)
    keys = _sort_and_apply(linearised.in_units(info.traits.alignment), info, _addition(squares), squares)
    bounds = torch.searchsorted(keys, checked.first_keys())
    sums: Tensor = torch.segment_reduce(squares, "sum", offsets=bounds, unsafe=True)
    return sums


def dense_gradient(checked: CheckedTables, targets: Sequence[Tensor | None], linearised: LinearisedGradient) -> None:
    if is_capturing(linearised.keys.device):
        raise RuntimeError("a CUDA graph cannot capture the dense gradient of a lookup, as DDP and FSDP need it")
    shapes = zip(checked.schema.rows, checked.schema.widths, strict=True)
    nothing = linearised.gradient.new_empty((), dtype=torch.float32)
    tables = [nothing.expand(shape) if own is None else own for own, shape in zip(targets, shapes, strict=True)]
    info = table_info(checked.schema, memory_of(tables), [()] * len(tables), linearised.unit)
    _sort_and_apply(linearised.in_units(info.traits.alignment), info, _addition(nothing))


def sparse_gradient(
    checked: CheckedTables, tables: Sequence[Tensor], linearised: LinearisedGradient
) -> list[tuple[Tensor, Tensor]]:
    """Add into tables of zeros that hold only the rows in the batch. It waits for the GPU."""
    first_keys = checked.schema.first_keys
    keys, order = linearised.keys.sort(stable=True)
    keys, ranks = keys.unique_consecutive(return_inverse=True)
    bounds = torch.searchsorted(keys, checked.first_keys()).tolist()
    if bounds[0] > 0:  # SKIP_UPDATE sorts first
        bounds = [0] * len(bounds)
    rows = [keys[bounds[n] : bounds[n + 1]].long() - first_keys[n] for n in range(len(tables))]
    sums = [keys.new_zeros((len(rows[n]), width), dtype=torch.float32) for n, width in enumerate(checked.schema.widths)]
    info = table_info(checked.schema, memory_of(sums), [()] * len(sums), linearised.unit)
    if len(keys):
        indices = SortedIndices(ranks, order, linearised.sources, linearised.scales, linearised.gradient)
        _apply(indices, info, _addition(keys))
    return list(zip(rows, sums, strict=True))

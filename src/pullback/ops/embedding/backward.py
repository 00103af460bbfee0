"""The backward's launches: list the terms, sort them, update the runs inside chunks, then those across seams.

No sum is atomic and the sort is stable, so the bits repeat; and no launch depends on the data, so the host never waits.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.ops.embedding import rules_kernel
from pullback.ops.embedding.backward_runs import runs_kernel
from pullback.ops.embedding.backward_seams import seams_kernel
from pullback.ops.embedding.bags import placed
from pullback.ops.embedding.call import Pullback, Update
from pullback.ops.embedding.chunks import Scratch, Sorted
from pullback.ops.embedding.entries import list_terms
from pullback.ops.embedding.records import Description, describe
from pullback.ops.embedding.rows import Form, Optimizer
from pullback.ops.embedding.rules import RULES
from pullback.ops.embedding.snapshot import Snapshot, memory_of
from pullback.ops.embedding.terms import WIDEST_VECTOR, Terms
from pullback.ops.embedding.triton import heuristics as tiles
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import is_capturing


def _form_of(update: Update) -> Form:
    extents = update.rule.states.values()
    return Form(
        settings=len(update.values),
        states=len(extents),
        row_states=sum(1 << number for number, extent in enumerate(extents) if extent == "row"),
        clips=update.max_gradient is not None,
        limits_norm=update.max_norm is not None,
        rounds_stochastically=update.rounds_stochastically,
    )


def _described(snapshot: Snapshot, wanted: tuple[bool, ...], vector: int) -> Description:
    """Without states."""

    def build() -> Description:
        return describe(snapshot.schema, snapshot.memory, [() if own else None for own in wanted], vector)

    return snapshot.uploads.get((wanted, vector), snapshot.device, build)


@with_plans
def _sort_and_apply(terms: Terms, description: Description, update: Update, squares: Tensor | None = None) -> Tensor:
    """The terms are in the description's units. Returns the sorted keys."""
    keys, order = empty(terms.keys, terms.keys.shape), empty(terms.keys, terms.keys.shape, torch.int64)
    torch.sort(terms.keys, stable=True, out=(keys, order))
    _apply(Sorted(keys, order, terms.sources, terms.scales, terms.gradient), description, update, squares)
    return keys


@with_plans
def _apply(entries: Sorted, description: Description, update: Update, squares: Tensor | None = None) -> None:
    gpu, count, form = current_gpu(), entries.keys.numel(), _form_of(update)
    length = tiles.chunk_length(count, gpu)
    programs = ceil_div(count, length)
    padded = programs * length + tiles.MOST_ROWS
    scratch = Scratch(
        empty(entries.sources, (padded,)),
        None if entries.scales is None else empty(entries.scales, (padded,)),
        empty(entries.keys, (programs, length + 1), torch.int32),
        empty(entries.keys, (programs, 2, description.kinds[-1].columns), torch.float32),
        squares,
    )
    optimizer = Optimizer(update.settings, update.clock, update.seed)
    rule = update.rule.kernel or getattr(rules_kernel, update.rule.name)
    arguments = (entries, count, length, description.records(), optimizer, scratch, rule, form)
    launches = tiles.update_tiles(description.kinds, form.states - form.row_states.bit_count(), gpu)
    for kernel, own_tiles in itertools.product((runs_kernel, seams_kernel), launches):
        launch(kernel, programs, *arguments, own_tiles, description.layout, **own_tiles.options(gpu))


def _addition(like: Tensor) -> Update:
    """SGD at a rate of -1."""
    settings, zeros = like.new_full((3,), -1, dtype=torch.float32), like.new_zeros(2, dtype=torch.int64)
    return Update(RULES["sgd"], (), [-1], None, None, settings, zeros, zeros, rounds_stochastically=False)


def terms_of(snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, wanted: Sequence[bool]) -> Terms:
    description = _described(snapshot, tuple(wanted), WIDEST_VECTOR)
    terms: Terms = list_terms(description, placed(snapshot, pullback.batch), pullback.gradient)
    return terms


def update_tables(snapshot: Snapshot, tables: Sequence[Tensor], terms: Terms, update: Update) -> None:
    def build() -> Description:
        return describe(snapshot.schema, snapshot.memory, update.states, terms.unit, update.missed_steps)

    description = snapshot.uploads.get((update.states_key, update.missed_steps, terms.unit), snapshot.device, build)
    _sort_and_apply(terms.in_units(description.layout.alignment), description, update)


def squared_norms(snapshot: Snapshot, tables: Sequence[Tensor], terms: Terms) -> Tensor:
    description = _described(snapshot, (True,) * len(tables), terms.unit)
    squares = terms.keys.new_zeros(len(terms.keys), dtype=torch.float32)
    keys = _sort_and_apply(terms.in_units(description.layout.alignment), description, _addition(squares), squares)
    bounds = torch.searchsorted(keys, snapshot.first_keys())
    sums: Tensor = torch.segment_reduce(squares, "sum", offsets=bounds, unsafe=True)
    return sums


def add_terms(snapshot: Snapshot, targets: Sequence[Tensor | None], terms: Terms) -> None:
    if is_capturing(terms.keys.device):
        raise RuntimeError("a CUDA graph cannot capture the dense gradient of a lookup, as DDP and FSDP need it")
    shapes = zip(snapshot.schema.rows, snapshot.schema.widths, strict=True)
    nothing = terms.gradient.new_empty((), dtype=torch.float32)
    tables = [nothing.expand(shape) if own is None else own for own, shape in zip(targets, shapes, strict=True)]
    description = describe(snapshot.schema, memory_of(tables), [()] * len(tables), terms.unit)
    _sort_and_apply(terms.in_units(description.layout.alignment), description, _addition(nothing))


def row_gradients(snapshot: Snapshot, tables: Sequence[Tensor], terms: Terms) -> list[tuple[Tensor, Tensor]]:
    """Add into tables of zeros that hold only the rows in the batch. It waits for the GPU."""
    first_keys = snapshot.schema.first_keys
    keys, order = terms.keys.sort(stable=True)
    keys, ranks = keys.unique_consecutive(return_inverse=True)
    bounds = torch.searchsorted(keys, snapshot.first_keys()).tolist()
    if bounds[0] > 0:  # vetoed
        bounds = [0] * len(bounds)
    rows = [keys[bounds[n] : bounds[n + 1]].long() - first_keys[n] for n in range(len(tables))]
    sums = [
        keys.new_zeros((len(rows[n]), width), dtype=torch.float32) for n, width in enumerate(snapshot.schema.widths)
    ]
    description = describe(snapshot.schema, memory_of(sums), [()] * len(sums), terms.unit)
    if len(keys):
        _apply(Sorted(ranks, order, terms.sources, terms.scales, terms.gradient), description, _addition(keys))
    return list(zip(rows, sums, strict=True))

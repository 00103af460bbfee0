"""The backward's launches: sort the entries, update the runs inside chunks, then those across seams.

No sum is atomic, so the bits repeat; and no launch depends on the data, so the host never waits.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.ops.embedding import rules_kernel, tiles
from pullback.ops.embedding.backward_runs import runs_kernel
from pullback.ops.embedding.backward_seams import seams_kernel
from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Pullback, Update
from pullback.ops.embedding.chunks import Scratch
from pullback.ops.embedding.entries import Sorted, sort_entries
from pullback.ops.embedding.records import Description, describe
from pullback.ops.embedding.rows import Form, Optimizer
from pullback.ops.embedding.rules import RULES
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

WIDEST_VECTOR = 4  # what fp32 gradients allow; 16-bit rows follow, or threads would hold them in another order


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


def _apply(entries: Sorted, description: Description, update: Update) -> None:
    gpu, count, form = current_gpu(), entries.keys.numel(), _form_of(update)
    length = tiles.chunk_length(count, gpu)
    programs = ceil_div(count, length)
    padded = programs * length + tiles.MOST_ROWS
    scratch = Scratch(
        entries.sources.new_empty(padded),
        None if entries.scales is None else entries.scales.new_empty(padded),
        entries.keys.new_empty((programs, length + 1), dtype=torch.int32),
        entries.keys.new_empty((programs, 2, description.kinds[-1].columns), dtype=torch.float32),
    )
    optimizer = Optimizer(update.settings, update.clock, update.seed, update.factor)
    rule = update.rule.kernel or getattr(rules_kernel, update.rule.name)
    arguments = (entries, count, length, description.records, optimizer, scratch, rule, form)
    launches = tiles.update_tiles(description.kinds, form.states - form.row_states.bit_count(), gpu)
    for kernel, own_tiles in itertools.product((runs_kernel, seams_kernel), launches):
        launch(kernel, programs, *arguments, own_tiles, description.layout, **own_tiles.options(gpu))


def update_tables(bank: Bank, tables: Sequence[Tensor], pullbacks: Sequence[Pullback], update: Update) -> None:
    states = tuple([own if own is None else tuple([state.data_ptr() for state in own]) for own in update.states])
    description = bank.uploads.get(
        (bank.checked, states), tables[0].device, lambda: describe(bank.schema, tables, update.states, WIDEST_VECTOR)
    )
    _apply(sort_entries(bank, description, pullbacks, update.veto), description, update)


def row_gradients(
    bank: Bank, tables: Sequence[Tensor], pullback: Pullback, wanted: Sequence[bool]
) -> list[tuple[int, Tensor, Tensor]]:
    """Sum with SGD at a rate of -1, into tables of zeros that hold only the rows in the batch. It waits for the GPU."""
    states = [() if want else None for want in wanted]
    description = describe(bank.schema, tables, states, WIDEST_VECTOR)
    entries = sort_entries(bank, description, [pullback], veto=None)
    keys, ranks = entries.keys.unique_consecutive(return_inverse=True)
    bounds = torch.searchsorted(keys, keys.new_tensor(description.first_keys)).tolist()
    if bounds[0] > 0:  # vetoed
        bounds = [0] * len(bounds)
    rows = [keys[bounds[n] : bounds[n + 1]].long() - description.first_keys[n] for n in range(len(tables))]
    sums = [keys.new_zeros((len(rows[n]), width), dtype=torch.float32) for n, width in enumerate(bank.schema.widths)]

    settings, zeros = keys.new_full((3,), -1, dtype=torch.float32), keys.new_zeros(2, dtype=torch.int64)
    addition = Update(RULES["sgd"], states, [-1], None, None, settings, zeros, zeros, rounds_stochastically=False)
    _apply(entries._replace(keys=ranks), describe(bank.schema, sums, states, description.layout.alignment), addition)
    return [(table, rows[table], sums[table]) for table, want in enumerate(wanted) if want]

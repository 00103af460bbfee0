"""Copies of plain tables on several ranks.

DDP reduces the gradients of the tables that it holds, and only dense ones. Tables beside it exchange their linearised
gradients after each backward instead, so that every rank makes the same update.
"""

import functools
import hashlib
import itertools
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pullback.ops.embedding.linearised import LinearisedGradient, joined
from pullback.ops.embedding.tables import TableSet, all_table_sets
from pullback.runtime._torch_compat import all_gather_single, default_store, reduced_parameters, takes_uneven_inputs
from pullback.runtime.pickles import pickled_as

PATIENCE = 60  # seconds, for ranks that may have no tables at all

_questions = itertools.count()
_wrappers: "weakref.WeakKeyDictionary[DistributedDataParallel, None]" = weakref.WeakKeyDictionary()


_initialise_ddp = DistributedDataParallel.__init__


@functools.wraps(_initialise_ddp)
def _initialise_and_notice(ddp: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
    # A lookup cannot tell that DDP holds its tables, for it may run outside DDP's forward.
    _initialise_ddp(ddp, *arguments, **options)
    _wrappers[ddp], reduced = None, set(map(id, reduced_parameters(ddp)))
    for table_set in all_table_sets():
        if any(table.requires_grad and id(table) in reduced for table in table_set.tables()):
            table_set.ddp, table_set.ddp_size = weakref.ref(ddp), ddp.process_group.size()
            weakref.finalize(ddp, _forget_ddp, weakref.ref(table_set))


def _forget_ddp(reference: "weakref.ref[TableSet]") -> None:
    if (table_set := reference()) is not None and table_set.ddp() is None:
        table_set.ddp_size = 0


# torch's hook for every module's registration would serve, but breaks compiled autograd in any program.
DistributedDataParallel.__init__ = _initialise_and_notice  # type: ignore[method-assign, assignment]


def refuse_uneven_inputs() -> None:
    if any(map(takes_uneven_inputs, _wrappers)):
        raise RuntimeError(
            "every rank must look up tables that are sharded or lie beside DistributedDataParallel, so its join() "
            "needs throw_on_early_termination=True"
        )


def _data_parallel_group() -> Any:
    """The ranks over which the rest of the model is replicated, as far as this process shows."""
    if groups := [wrapper.process_group for wrapper in _wrappers]:
        return groups[-1]
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return dist.group.WORLD if fsdp is not None and fsdp.FSDPModule.__subclasses__() else None


@pickled_as("pullback.ops.embedding.replicas.Replicas")
class Replicas:
    """`choice` is the optimizer's `replicated`. `kind` is equal on ranks that hold the same tables and optimizer."""

    def __init__(self, choice: Any, kind: object) -> None:
        self._choice, self._kind = choice, hashlib.sha256(repr(kind).encode()).hexdigest()
        self._group: Any = None
        self._is_settled, self._shares_seed = choice is False, False
        self._announce(self._kind)

    def __getstate__(self) -> dict[str, Any]:
        choice = self._choice if isinstance(self._choice, bool) else None  # a process group cannot be copied
        return {**vars(self), "_choice": choice, "_group": None, "_is_settled": choice is False}

    def share_seed(self, table_set: TableSet, seed: Tensor) -> None:
        """Broadcast it once, so that copies round alike."""
        if not self._shares_seed and (group := getattr(table_set.ddp(), "process_group", self._group)) is not None:
            dist.broadcast(seed, group=group, group_src=0)
            self._shares_seed = True

    def group(self, table_set: TableSet) -> Any:
        """The ranks that must exchange gradients, or None."""
        if (group := self._find_group(table_set)) is not None:
            refuse_uneven_inputs()
        return group

    def _find_group(self, table_set: TableSet) -> Any:
        if table_set.ddp_size or not (dist.is_available() and dist.is_initialized()):
            return None
        if self._is_settled:
            return self._group
        chosen = dist.group.WORLD if self._choice is True else self._choice
        if (group := _data_parallel_group() if chosen is None else chosen) is None:
            return None
        if group.size() > 1 and (chosen is not None or self._all_have_them(group)):
            _check_alike(table_set.tables(), group)
            self._group = group
        self._is_settled = True
        return self._group

    def _announce(self, fact: str) -> None:
        if self._choice is None and dist.is_available() and dist.is_initialized():
            default_store().set(f"pullback/{fact}/{dist.get_rank()}", "")

    def _all_have_them(self, group: Any) -> bool:
        """Asked through the store, for a collective would hang on a rank that holds other tables, or none."""
        ranks, store = dist.get_process_group_ranks(group), default_store()
        asking, deadline = f"asking-{next(_questions)}", time.monotonic() + PATIENCE
        self._announce(self._kind)
        self._announce(asking)

        def has_said(rank: int, fact: str) -> bool:
            return bool(store.check([f"pullback/{fact}/{rank}"]))

        for rank in ranks:
            while not (has_said(rank, self._kind) or has_said(rank, asking)) and time.monotonic() < deadline:
                time.sleep(0.05)
        holders = [rank for rank in ranks if has_said(rank, self._kind)]
        if 1 < len(holders) < len(ranks):
            raise RuntimeError(
                f"of the ranks {ranks}, only {holders} hold these tables. Give their optimizer replicated=, with the "
                "process group of the ranks that hold copies, or with False"
            )
        return len(holders) > 1


def _check_alike(tables: Sequence[Tensor], group: Any) -> None:
    samples = [table.detach()[:: max(len(table) // 64, 1)].double().nan_to_num().cpu().sum().item() for table in tables]
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, samples, group)
    if any(own != samples for own in everyone):
        raise RuntimeError(
            "the ranks hold these tables outside DistributedDataParallel, with different values. If they are copies, "
            "seed the ranks alike or broadcast the weights. If each rank has its own, give the optimizer "
            "replicated=False"
        )


def _from_all(own: Tensor, lengths: Sequence[int], group: Any) -> list[Tensor]:
    padded = own.new_empty((len(lengths), max(*lengths, 1)))
    all_gather_single(padded.view(-1), F.pad(own, (0, padded.shape[1] - len(own))), group)
    return [row[:length] for row, length in zip(padded, lengths, strict=True)]


def mean_over_ranks(own: LinearisedGradient, table: Tensor, group: Any) -> LinearisedGradient:
    """It waits for the GPU."""
    scales = own.all_scales().to(torch.promote_types(table.dtype, torch.float32)) / group.size()
    sizes = torch.tensor([len(own.keys), len(own.gradient), own.unit], device=own.keys.device)
    counts, extents, units = torch.stack(_from_all(sizes, [3] * group.size(), group)).T.tolist()
    fields = [_from_all(field, counts, group) for field in (own.keys, own.sources.long(), scales)]
    return joined(list(map(LinearisedGradient, *fields, _from_all(own.gradient, extents, group), units)))


def average(gradient: Tensor, group: Any) -> None:
    """In place. What earlier backwards left is equal on all ranks, and stays so."""
    dist.all_reduce(gradient.div_(group.size()), group=group)

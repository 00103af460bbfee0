"""Which backend runs a pass over embedding tables. `reference.py` documents the passes.

A backend is asked about the tables' schema and dtypes alone, so one answer serves every batch.
"""

from typing import Any, NamedTuple

import torch

from pullback.ops.embedding import reference
from pullback.ops.embedding.host_tensor import as_ordinary
from pullback.ops.embedding.tables import CheckedTables
from pullback.runtime.device import interpreting
from pullback.runtime.dispatch import PYTORCH, Dispatcher
from pullback.runtime.plan import logs_choices, without_plan

_USE_ROWS = {"prefetch", "forward", "weights_gradient", "update"}  # and take the tables first


class Target(NamedTuple):
    """For a pass that is given no tables."""

    device: torch.device
    dtype: torch.dtype


class _CachingDispatcher(Dispatcher):
    def run(self, operation: str, checked: CheckedTables, *arguments: Any) -> Any:
        """The choice is cached, because a warm step's backward and update make it outside any launch plan."""
        key = operation, self._override, checked.is_cpu and interpreting(), logs_choices()
        if (choice := checked.choices.get(key)) is None:
            choice = checked.choices[key] = self.choose(operation, checked, checked.schema, checked.memory.dtypes)
        if choice.backend == PYTORCH:
            without_plan("runs in PyTorch")
        if checked.cache is None or operation not in _USE_ROWS:
            return choice.run(checked, *arguments)
        with checked.cache.turn(checked.device):
            if choice.backend == PYTORCH:  # it uses every row at home
                arguments = ([*map(as_ordinary, arguments[0])], *arguments[1:])
            return choice.run(checked, *arguments)


DISPATCHER = _CachingDispatcher("embedding", {"triton": "pullback.ops.embedding.triton.backend"}, reference)

"""Choose between `reference.py` and `kernels.py`, which have the same four functions."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType

from torch import Tensor

from pullback.ops.embedding import reference
from pullback.ops.embedding.bank import Bank
from pullback.runtime.device import launching_on, runs_kernels


@contextlib.contextmanager
def path_for(bank: Bank, tables: Sequence[Tensor]) -> Iterator[ModuleType]:
    bank.check(tables)
    if runs_kernels(tables[0].device, tables[0].dtype):
        from pullback.ops.embedding import kernels

        with launching_on(tables[0].device):
            yield kernels
    else:
        yield reference

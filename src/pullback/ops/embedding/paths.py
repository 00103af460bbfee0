"""The path that serves a set of tables, once they are checked."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pullback.ops.embedding import reference
from pullback.ops.embedding.bank import Bank
from pullback.runtime.paths import Paths

_PATHS = Paths(reference, "embedding")


def path_for(bank: Bank, tables: Sequence[Tensor]) -> Any:
    bank.check(tables)
    return _PATHS.of(tables[0])

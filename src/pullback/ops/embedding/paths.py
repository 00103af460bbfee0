"""The path that serves a set of tables."""

from collections.abc import Callable
from typing import Any, cast

from pullback.ops.embedding import reference
from pullback.ops.embedding.snapshot import Snapshot
from pullback.runtime.dispatch import Paths

# Like a tensor, a snapshot has a device and a dtype.
path_for = cast(Callable[[Snapshot], Any], Paths(reference, "embedding").of)

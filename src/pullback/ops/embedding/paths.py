"""The path that serves a set of tables."""

from pullback.ops.embedding import reference
from pullback.runtime.paths import Paths

path_for = Paths(reference, "embedding").of

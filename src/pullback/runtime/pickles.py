"""The names under which classes stand in users' files, which must not change when a class moves."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Class = TypeVar("Class", bound=Callable[..., Any])


def pickled_as(path: str) -> Callable[[Class], Class]:
    """Pickle finds a class or a function by its module's name and its own, as does `torch.load`'s allowlist."""
    module, _, name = path.rpartition(".")

    def register(kind: Class) -> Class:
        home = sys.modules.setdefault(module, ModuleType(module))
        home.__file__ = sys.modules[kind.__module__].__file__  # for `inspect`
        setattr(home, name, kind)
        kind.__module__, kind.__qualname__ = module, name
        return kind

    return register

"""Formulas for torch's `FlopCounterMode`.

Its module imports Triton, and a counter copies the registered formulas when it is made. So ours are not registered, but
handed to each counter that a call finds running.
"""

from collections.abc import Callable
from typing import Any

from pullback.runtime._torch_compat import active_flop_registries

_formulas: dict[Any, Callable[..., int]] = {}


def count_flops(operator: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments."""
    _formulas[operator.overloadpacket] = lambda *arguments, out_val: formula(*arguments)


def inform_flop_counters() -> None:
    """A user's `custom_mapping` wins."""
    for registry in active_flop_registries():
        registry.update(_formulas | registry)

"""Which backend runs a block-sparse softmax or matmul."""

from typing import Any

from torch import Tensor

from pullback.ops.sparse import reference
from pullback.runtime.dispatch import PYTORCH, Dispatcher
from pullback.runtime.plan import opaque

DISPATCHER = Dispatcher("sparse", {"triton": "pullback.ops.sparse.triton.backend"}, reference)


def run(operation: str, like: Tensor, call: Any, *rest: Any) -> Any:
    """The choice depends on `call`: a `Softmax`, a `Matmul`, or the result of the softmax for its backward."""
    choice = DISPATCHER.choose(operation, like, call)
    return opaque(choice.run, call, *rest) if choice.backend == PYTORCH else choice.run(call, *rest, choice.config)

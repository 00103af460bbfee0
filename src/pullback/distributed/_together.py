"""Work that each rank does alone, and that fails on all ranks or on none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

from pullback.distributed._collectives import gathered

Item = TypeVar("Item")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    return items[own_rank() :: world_size()]


@contextmanager
def together() -> Iterator[None]:
    """If the block raises on one rank, raise on all, as the others would wait for it. It must hold no collective."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in (ValueError, TypeError, OSError) if isinstance(error, kind)), RuntimeError)
        gathered((kind, str(error)))  # the error itself may not pickle
        raise
    for rank, failure in enumerate(gathered(None)):
        if failure is not None:
            raise failure[0](f"on rank {rank}: {failure[1]}")

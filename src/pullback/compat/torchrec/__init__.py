"""Sharders that put pullback's kernels under TorchRec's `DistributedModelParallel`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pullback.compat.torchrec._sharders import (
        EmbeddingBagCollectionSharder,
        EmbeddingCollectionSharder,
        get_default_sharders,
    )

__all__ = ["EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder", "get_default_sharders"]


def __getattr__(name: str) -> Any:
    """The sharders subclass TorchRec's, so they are defined when they are first asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("torchrec") is None:
        raise ModuleNotFoundError(
            f"{__name__}.{name} needs torchrec 1.6 or later, and the release of fbgemm-gpu that fits your torch",
            name="torchrec",
        )
    return getattr(importlib.import_module(f"{__name__}._sharders"), name)

"""Values in torch.distributed.checkpoint's format, which keeps each leaf of a nested state under its dotted path."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from pullback.runtime._torch_compat import flatten_state, unflatten_state
from pullback.runtime.state_dict_checks import check_keys, misfit


def write(folder: Path, state: dict[str, Any]) -> None:
    """All ranks call this, and all raise if one fails."""
    with _through_torch(f"saving the checkpoint at {folder} failed"):
        save(state, checkpoint_id=folder)


def leaves(name: str, state: object) -> dict[str, Any]:
    return flatten_state({name: state})


def with_leaves(name: str, state: Any, values: Mapping[str, Any]) -> Any:
    """`state` with these leaves in place of its own. It stays as it is, for it may be part of a live object."""
    if name in values:
        return values[name]
    if not isinstance(state, (dict, list)):
        return state
    result = copy.copy(state)
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        result[key] = with_leaves(f"{name}.{key}", value, values)
    return result


class _Reader(FileSystemReader):
    """Reads the metadata no more, which for many ranks is large."""

    def __init__(self, folder: Path, metadata: Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        return self._metadata


class Contents:
    """What a folder holds. Each rank reads by itself."""

    def __init__(self, folder: Path, metadata: Metadata) -> None:
        self._reader, self._kinds = _Reader(folder, metadata), metadata.state_dict_metadata
        self.paths: Mapping[str, tuple[str | int, ...]] = metadata.planner_data

    def keys(self, *start: str) -> list[str]:
        """Of the leaves whose paths start so."""
        return [key for key in self._kinds if self.paths[key][: len(start)] == start]

    def tensor(self, key: str) -> TensorStorageMetadata | None:
        """The leaf's shape and dtype, if it is a tensor."""
        return kind if isinstance(kind := self._kinds[key], TensorStorageMetadata) else None

    def check_fit(self, keys: Iterable[str], wanted: Mapping[str, Any]) -> None:
        """torch would pass over in silence what has no place to go."""
        check_keys("it", dict.fromkeys(keys), list(wanted))
        for key, value in wanted.items():
            if not isinstance(value, Tensor):
                continue
            if value.is_meta:
                raise misfit(f"{key} is on the meta device. Call to_empty first")
            if (saved := self.tensor(key)) is None or saved.size != value.shape:
                raise misfit(f"{key} must have shape {list(value.shape)}, but has {saved and list(saved.size)}")

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        """Into new memory."""
        values = {
            key: (saved := self.tensor(key)) and torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
            for key in keys
        }
        self.fill(values, "nothing was loaded")
        return values

    def fill(self, values: dict[str, Any], outcome: str) -> None:
        with _through_torch(f"reading the checkpoint at {self._reader.path} failed, and {outcome}"):
            load(values, storage_reader=self._reader, no_dist=True)

    def nested(self, values: dict[str, Any], depth: int) -> dict[Any, Any]:
        """The leaves as they were nested when saved, from this depth down."""
        return unflatten_state(values, {key: self.paths[key][depth:] for key in values})


@contextmanager
def _through_torch(failure: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
        try:
            yield
        except CheckpointException as error:  # which is no Exception
            raise RuntimeError(f"{failure}: {error}") from None

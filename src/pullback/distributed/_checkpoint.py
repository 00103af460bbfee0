"""Checkpoints in torch.distributed.checkpoint's format, one folder for each step.

torch writes a folder's `.metadata` last, and by renaming. So a folder that has one is whole, and none is overwritten.
"""

import io
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from pullback.distributed._collectives import gathered
from pullback.nn import _embedding
from pullback.optim import _fused
from pullback.optim._fused import FusedOptimizer
from pullback.runtime.arguments import as_integer
from pullback.runtime.saved import check_format_version, check_keys, misfit

METADATA = ".metadata"
Others = Mapping[str, Any] | None


def save_checkpoint(
    directory: str | os.PathLike[str], step: int, model: nn.Module, others: Others = None, *, keep: int | None = None
) -> Path:
    """Save into a new folder of `directory`, which all ranks share, and return its path. All ranks call this.

    Args:
        step: Above that of every whole checkpoint there.
        others: By name, optimizers and anything else with `state_dict` and `load_state_dict`.
        keep: Once this one is whole, delete all but this many of the latest.
    """
    model, others, whole = _unwrapped(model), _checked_others(others), _whole_checkpoints(directory)
    if len(set(steps := gathered(repr(step)))) > 1:
        raise ValueError(f"step must be the same on all ranks, but they have {', '.join(steps)}")
    if (step := as_integer("step", step)) <= (latest := max(whole, default=-1)):
        reason = f", for {whole[latest]} exists" if whole else ""
        raise ValueError(f"step must be at least {latest + 1}{reason}, but got {step}")
    if keep is not None and as_integer("keep", keep) < 1:
        raise ValueError(f"keep must be at least 1, or None, but got {keep}")
    path = Path(directory) / f"step-{step:08}"
    with _through_torch(path):
        dcp.save(_state_of(model, others), checkpoint_id=path)  # type: ignore[attr-defined]
    if not all(gathered((path / METADATA).exists())):
        raise RuntimeError(f"directory must be shared by all ranks, but some do not see {path}")
    if keep is not None and (not dist.is_initialized() or dist.get_rank() == 0):
        for old in sorted(whole, reverse=True)[keep - 1 :]:
            (whole[old] / METADATA).unlink()
            shutil.rmtree(whole[old])
    return path


def load_checkpoint(directory: str | os.PathLike[str], model: nn.Module, others: Others = None) -> int | None:
    """Load the latest whole checkpoint in `directory`, and return its step; or None if there is none.

    It may come from any world size or plan, or from unsharded tables. All ranks call this.
    """
    model, others, whole = _unwrapped(model), _checked_others(others), _whole_checkpoints(directory)
    if (Path(directory) / METADATA).exists():
        raise ValueError(f"directory must hold a folder for each step, but {directory} is itself a checkpoint")
    if not whole:
        return None
    path = whole[max(whole)]
    saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    with _through_torch(path):
        _check_kinds(path, saved, model, others)
        state = _state_of(model, others, saved)
        _check_fit(saved, state)
        dcp.load(state, checkpoint_id=path)  # type: ignore[attr-defined]
    states.set_model_state_dict(model, state["model"])
    for name, other in others.items():
        if _is_torch_optimizer(other):
            states.set_optimizer_state_dict(model, other, state[name])
        else:
            other.load_state_dict(_own_of(state[name]) if _is_opaque(other) else state[name])
    return max(whole)


def _whole_checkpoints(directory: str | os.PathLike[str]) -> dict[int, Path]:
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path, but got {type(directory).__name__}")
    if Path(directory).is_file():
        raise ValueError(f"directory must be a folder, but {directory} is a file")
    folders = [path.parent for path in Path(directory).glob(f"step-*/{METADATA}")]
    whole = {int(found[1]): path for path in folders if (found := re.fullmatch(r"step-([0-9]+)", path.name))}
    if len(set(latest := gathered(max(whole, default=None)))) > 1:
        raise RuntimeError(f"directory must be shared by all ranks, but the latest steps that they see are {latest}")
    return whole


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _checked_others(others: Others) -> Mapping[str, Any]:
    if others is not None and not isinstance(others, Mapping):
        raise TypeError(f"others must be a dict from names to optimizers, but got {type(others).__name__}")
    for name, other in (others or {}).items():
        if not isinstance(name, str) or name == "model" or "." in name:
            raise ValueError(f'each name in others must be a string with no dot, and not "model", but got {name!r}')
        if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
            raise TypeError(f"others[{name!r}] must have state_dict and load_state_dict, but is {type(other).__name__}")
    return others or {}


def _is_torch_optimizer(other: object) -> bool:
    return isinstance(other, torch.optim.Optimizer) and not isinstance(other, FusedOptimizer)


def _is_opaque(other: object) -> bool:
    """torch would need its keys before loading them, and would keep one rank's values for all."""
    return not isinstance(other, (torch.optim.Optimizer, nn.Module))


def _of_each_rank(state: object) -> tuple[bytes, ...]:
    """One serves all, if they are equal."""
    torch.save(tree_map_only(torch.Tensor, lambda own: own.to("cpu", copy=True), state), buffer := io.BytesIO())
    everyone = gathered(buffer.getvalue())
    return tuple(everyone if len(set(everyone)) > 1 else everyone[:1])


def _own_of(everyone: tuple[bytes, ...]) -> Any:
    return torch.load(io.BytesIO(everyone[dist.get_rank() if len(everyone) > 1 else 0]), weights_only=False)


@contextmanager
def _through_torch(path: Path) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
        try:
            yield
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]  # which is no Exception
            raise RuntimeError(f"the checkpoint at {path} failed: {error}") from None


def _state_of(model: nn.Module, others: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """To save; or to load into, given what was `saved`."""
    state: dict[str, Any] = {"model": states.get_model_state_dict(model)}
    listed = {id(parameter) for parameter in nn.ModuleList([model]).parameters()}
    for name, other in others.items():
        if _is_torch_optimizer(other):
            if any(id(own) not in listed for group in other.param_groups for own in group["params"]):
                raise ValueError(
                    f"others[{name!r}] must hold only the model's parameters. For sharded tables, only an optimizer "
                    "from pullback.optim can be saved"
                )
            state[name] = states.get_optimizer_state_dict(model, other)
        elif isinstance(other, FusedOptimizer) and saved is not None:
            # A table has state from when it is first trained, which may be so on either side alone.
            tables, rule = other._tables._schema.names, other._updater.rule
            has_state = [any(f"{name}.state.{table}.{key}" in saved for key in rule.states) for table in tables]
            other._allocate_states(has_state)
            state[name] = other.state_dict()
            state[name]["state"] |= {table: {} for table, has in zip(tables, has_state, strict=True) if not has}
        elif _is_opaque(other):
            state[name] = _of_each_rank(other.state_dict()) if saved is None else None
        else:
            state[name] = other.state_dict()
    return state


def _check_kinds(path: Path, saved: Mapping[str, Any], model: nn.Module, others: Mapping[str, Any]) -> None:
    """Tables load in place, so the few values that could refuse them are read first."""
    fused = {name: other for name, other in others.items() if isinstance(other, FusedOptimizer)}
    tables = [name for name, own in model.named_modules(prefix="model") if isinstance(own, _embedding.EmbeddingTables)]
    versions = {f"{name}.format_version": _embedding.FORMAT_VERSION for name in tables}
    versions |= {f"{name}.format_version": _fused.FORMAT_VERSION for name in fused}
    rules = {f"{name}.rule": other._updater.rule.name for name, other in fused.items()}
    found: dict[str, Any] = {
        key: torch.tensor(0, device="cpu") if isinstance(saved[key], TensorStorageMetadata) else None
        for key in [*versions, *rules, *(name for name, other in others.items() if _is_opaque(other))]
        if key in saved
    }
    dcp.load(found, checkpoint_id=path)  # type: ignore[attr-defined]
    for key, value in found.items():
        if key in versions:
            check_format_version(value, versions[key])
        elif key not in rules:
            if len(value) not in (1, dist.get_world_size() if dist.is_initialized() else 1):
                raise misfit(f"its {key!r} differs among {len(value)} ranks, so it loads on that many. Leave it out")
        elif value != rules[key]:
            raise misfit(f"its {key} is {value!r}, but this optimizer's is {rules[key]!r}")


def _check_fit(saved: Mapping[str, Any], state: dict[str, Any]) -> None:
    """torch would pass over in silence what has no place to go."""
    wanted = flatten_state_dict(state)[0]
    check_keys("it", {key: None for key in saved if key.partition(".")[0] in state}, list(wanted))
    for key, value in wanted.items():
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise misfit(f"{key} is on the meta device. Call to_empty first")
        if isinstance(value, torch.Tensor) and (shape := getattr(saved[key], "size", None)) != value.shape:
            raise misfit(f"{key} must have shape {list(value.shape)}, but has {shape and list(shape)}")

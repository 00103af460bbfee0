"""`save_checkpoint` and `load_checkpoint`: their arguments, and the order in which all ranks work."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from pullback.distributed import _folders as folders
from pullback.distributed._checksums import own_checksums, verified_metadata
from pullback.distributed._collectives import gathered
from pullback.distributed._contents import Contents, write
from pullback.distributed._parts import FusedOptimizerPart, ModelPart, ModulePart, OpaquePart, Part
from pullback.distributed._together import own_rank, together
from pullback.distributed._torch_optimizer import TorchOptimizerPart
from pullback.optim._fused import FusedOptimizer
from pullback.runtime._torch_compat import COMPILED_CHILD
from pullback.runtime.checks import as_integer

Others = Mapping[str, Any] | None


def save_checkpoint(
    directory: str | os.PathLike[str], step: int, model: nn.Module, others: Others = None, *, keep: int | None = None
) -> Path:
    """Save into a new folder of `directory`, which all ranks share, and return its path. All ranks call this.

    Args:
        step: Above that of every checkpoint there.
        others: By name, optimizers and anything else with `state_dict` and `load_state_dict`.
        keep: Once this one is whole, delete all but this many of the latest.
    """
    with together():
        parts, directory, step = (
            _parts_of(model, others),
            folders.checked_directory(directory),
            as_integer("step", step),
        )
        if keep is not None and as_integer("keep", keep) < 1:
            raise ValueError(f"keep must be at least 1, or None, but got {keep}")
    _check_agreement(step, parts)
    finished = _finished_steps(directory)
    if step <= (latest := max(finished, default=-1)):
        reason = (
            f". No checkpoint is overwritten, so move {finished[latest]} away if it is not wanted" if finished else ""
        )
        raise ValueError(f"step must be at least {latest + 1}, but got {step}{reason}")
    with together():
        own = [part.own_state() for part in parts]
    state = {part.name: part.as_saved(own_state) for part, own_state in zip(parts, own, strict=True)}

    folder = folders.folder_for(directory, step)
    with together():
        if own_rank() == 0:
            folders.begin(folder)
    with together():
        if not (folder / folders.UNFINISHED).exists():
            raise RuntimeError(f"directory must be shared by all ranks, but some do not see {folder}")
    write(folder, state)
    with together():
        checksums = own_checksums(folder)
    shares = gathered(checksums)
    with together():
        if own_rank() == 0:
            folders.finish(folder, {name: checksum for share in shares for name, checksum in share.items()})
            if keep is not None:
                folders.delete_all_but(keep - 1, finished)
    return folder


def load_checkpoint(
    directory: str | os.PathLike[str], model: nn.Module, others: Others = None, *, step: int | None = None
) -> int | None:
    """Load the latest checkpoint in `directory`, and return its step; or None if there is none.

    It may come from any world size or plan, or from unsharded tables. All ranks call this. One that is damaged or does
    not fit raises on all of them, and changes nothing.

    Args:
        step: Load this one, which must be there, in place of the latest.
    """
    with together():
        parts, directory = _parts_of(model, others), folders.checked_directory(directory)
        step = None if step is None else as_integer("step", step)
        if (directory / folders.METADATA).exists() or any(directory.glob(folders.DATA_FILES)):
            raise ValueError(f"directory must hold a folder for each step, but {directory} is itself a checkpoint")
    _check_agreement(step, parts)
    finished = _finished_steps(directory)
    if step is None and not finished:
        return None
    step = max(finished) if step is None else step
    with together():
        if step not in finished:
            raise ValueError(f"step must be one of those saved in {directory}, {sorted(finished)}, but got {step}")
        saved = Contents(finished[step], verified_metadata(finished[step]))
    with ExitStack() as undo:
        tensors: dict[str, Any] = {}
        for part in parts:
            with together():
                tensors |= part.prepare(saved, undo)
        for part in parts:
            with together():
                part.rehearse(undo)
        with together():
            saved.fill(tensors, "the model may be partly loaded")
        undo.pop_all()
    for part in parts:
        with together():
            part.finish()
    return step


def _check_agreement(step: int | None, parts: list[Part]) -> None:
    steps, names = zip(*gathered((step, [part.name for part in parts[1:]])), strict=True)
    if len(set(steps)) > 1:
        raise ValueError(f"step must be the same on all ranks, but they have {', '.join(map(str, steps))}")
    if any(own != names[0] for own in names):
        raise ValueError(f"others must have the same names on all ranks, but they have {', '.join(map(str, names))}")


def _finished_steps(directory: Path) -> dict[int, Path]:
    with together():
        begun = folders.step_folders(directory)
        finished = {step: folder for step, folder in begun.items() if folders.was_finished(folder)}
    views = gathered((max(finished, default=None), max(begun, default=None)))
    if len(set(views)) > 1:
        raise RuntimeError(
            f"directory must be shared by all ranks, but the latest steps that they see (finished, begun) are {views}"
        )
    return finished


def _parts_of(model: nn.Module, others: Others) -> list[Part]:
    first = ModelPart("model", _unwrapped(model))
    if others is not None and not isinstance(others, Mapping):
        raise TypeError(f"others must be a dict from names to optimizers, but got {type(others).__name__}")
    parts = [_part_of(name, other, first) for name, other in (others or {}).items()]
    # One order on all ranks. Unknown objects come last, as their loads are the least sure to be undone.
    return [first, *sorted(parts, key=lambda part: (isinstance(part, OpaquePart), part.name))]


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise TypeError("model must be sharded with fully_shard, but holds a FullyShardedDataParallel")
    inner = dict(model.named_children()).get("module" if isinstance(model, DistributedDataParallel) else COMPILED_CHILD)
    return model if inner is None else _unwrapped(inner)


def _part_of(name: str, other: Any, model: ModelPart) -> Part:
    if not isinstance(name, str) or name == "model" or "." in name:
        raise ValueError(f'each name in others must be a string with no dot, and not "model", but got {name!r}')
    if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
        raise TypeError(f"others[{name!r}] must have state_dict and load_state_dict, but is {type(other).__name__}")
    if isinstance(other, FusedOptimizer):
        return FusedOptimizerPart(name, other)
    if isinstance(other, torch.optim.Optimizer):
        return TorchOptimizerPart(name, other, model)
    return ModulePart(name, other) if isinstance(other, nn.Module) else OpaquePart(name, other)

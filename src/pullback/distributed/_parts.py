"""How each kind of thing goes into a checkpoint, and comes back.

Tables are read in place, which cannot be undone. So whatever could refuse a checkpoint gets its chance before that.
"""

import copy
import hashlib
import io
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pullback.distributed._collectives import gathered
from pullback.distributed._contents import Contents, leaves, with_leaves
from pullback.distributed._together import own_rank, together, world_size
from pullback.nn import _embedding
from pullback.nn._table_module import TableModule
from pullback.ops.embedding.host_tensor import as_saved
from pullback.optim import _fused
from pullback.runtime._torch_compat import CHECKPOINTED_CHILD, COMPILED_CHILD, tree_map_only
from pullback.runtime.dtensors import is_dtensor
from pullback.runtime.state_dict_checks import check_format_version, misfit

WRAPPED = (COMPILED_CHILD, CHECKPOINTED_CHILD)


class Part(ABC):
    """One name of a checkpoint. A load calls `prepare`, then `rehearse`, fills the tensors, and calls `finish`."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def own_state(self) -> Any:
        """This rank's, without changing anything."""

    def as_saved(self, own_state: Any) -> Any:
        """All ranks call this."""
        return own_state

    @abstractmethod
    def prepare(self, saved: Contents, undo: ExitStack) -> dict[str, Tensor]:
        """Check the fit, read what is small, and return the tensors to fill."""

    @abstractmethod
    def rehearse(self, undo: ExitStack) -> None:
        """Let the object refuse what was read, while the tensors still hold its own values."""

    @abstractmethod
    def finish(self) -> None: ...


def _put_back(target: Any, state: Any) -> None:
    with suppress(Exception):  # it refuses even its own state, and its first error is the one to raise
        target.load_state_dict(state)


def _fingerprint(table: Tensor) -> bytes:
    digest = hashlib.sha256(repr(table.shape).encode())
    for piece in as_saved(table.detach()).reshape(-1).view(torch.uint8).split(2**26):
        digest.update(piece.cpu().numpy().data)
    return digest.digest()


class ModulePart(Part):
    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name)
        self.module = module

    def saved_key(self, key: str) -> str:
        return key

    def key_in(self, path: str, key: str) -> str:
        return self.saved_key(f"{path}.{key}" if path else key)

    def tables(self) -> list[tuple[str, _embedding.EmbeddingTables]]:
        return [(path, own) for path, own in self.module.named_modules() if isinstance(own, _embedding.EmbeddingTables)]

    def own_state(self) -> dict[str, Any]:
        return {self.saved_key(key): value for key, value in self.module.state_dict().items()}

    def as_saved(self, own_state: dict[str, Any]) -> dict[str, Any]:
        """torch keeps one rank's copy of a plain tensor."""
        if world_size() == 1:
            return own_state
        with together():
            own = {
                self.key_in(path, name): _fingerprint(table)
                for path, tables in self.module.named_modules()
                if isinstance(tables, TableModule) and not tables._is_shard
                for name, table in zip(tables._schema.names, tables._table_set.tables(), strict=True)
                if not (is_dtensor(table) or table.is_meta)
            }
        first, *rest = gathered(own)
        if unequal := sorted({key for other in rest for key, _ in first.items() ^ other.items()}):
            raise ValueError(
                f"a checkpoint keeps one copy of tables that are not sharded, but {unequal} in {self.name!r} differ "
                "among the ranks. Use ShardedEmbeddingTables, or save their state dict with torch.save on each rank"
            )
        return own_state

    def prepare(self, saved: Contents, undo: ExitStack) -> dict[str, Tensor]:
        keys, self._own = saved.keys(self.name), self.module.state_dict()
        versions = [f"{self.name}.{self.key_in(path, 'format_version')}" for path, _ in self.tables()]
        for version in saved.read(key for key in versions if key in keys).values():
            check_format_version(version, _embedding.FORMAT_VERSION)
        wanted = leaves(self.name, {self.saved_key(key): value for key, value in self._own.items()})
        saved.check_fit(keys, wanted)
        others = {key: value for key, value in wanted.items() if not isinstance(value, Tensor)}
        self._before, self._loaded = self._state_with(copy.deepcopy(others)), self._state_with(saved.read(others))
        return {key: value for key, value in wanted.items() if key not in others}

    def _state_with(self, values: dict[str, Any]) -> dict[str, Any]:
        state = copy.copy(self._own)  # with the modules' versions
        for key, value in self._own.items():
            state[key] = with_leaves(f"{self.name}.{self.saved_key(key)}", value, values)
        return state

    def rehearse(self, undo: ExitStack) -> None:
        undo.callback(_put_back, self.module, self._before)
        self.finish()

    def finish(self) -> None:
        self.module.load_state_dict(self._loaded)


class ModelPart(ModulePart):
    """Its keys are the same however its layers are wrapped."""

    def saved_key(self, key: str) -> str:
        names, holder = [], self.module
        for name in key.split("."):
            if name not in WRAPPED and not (name == "module" and isinstance(holder, DistributedDataParallel)):
                names.append(name)
            holder = getattr(holder, name, holder)
        return ".".join(names)


class FusedOptimizerPart(Part):
    def __init__(self, name: str, optimizer: _fused.FusedOptimizer) -> None:
        super().__init__(name)
        self._optimizer = optimizer

    def own_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def prepare(self, saved: Contents, undo: ExitStack) -> dict[str, Tensor]:
        optimizer, keys = self._optimizer, saved.keys(self.name, "state")
        small = saved.read(key for key in saved.keys(self.name) if key not in keys)
        self._loaded = saved.nested(small, depth=1)
        if not {"format_version", "rule"} <= self._loaded.keys():
            raise misfit(f"it holds no optimizer of pullback's under {self.name!r}")
        check_format_version(self._loaded["format_version"], _fused.FORMAT_VERSION)
        self._check_rule(self._loaded["rule"])

        # A table has state from when it is first trained, which may be so on either side alone.
        tables, trained = optimizer._tables._schema.names, {saved.paths[key][2] for key in keys}
        for states in optimizer._updater.states:
            if not states:
                undo.callback(states.clear)
        optimizer._allocate_states([table in trained for table in tables])
        own = optimizer.state_dict()["state"]
        self._loaded["state"] = {table: own[table] if table in trained else {} for table in tables}
        saved.check_fit(keys, wanted := leaves(f"{self.name}.state", self._loaded["state"]))
        return wanted

    def _check_rule(self, saved: object) -> None:
        if saved not in (own := self._optimizer._updater.rule.name, *self._optimizer._resumes):
            raise misfit(f"its {self.name}.rule is {saved!r}, but this optimizer's is {own!r}")

    def rehearse(self, undo: ExitStack) -> None:
        self._optimizer._checked_groups(self._loaded)

    def finish(self) -> None:
        self._optimizer.load_state_dict(self._loaded)


class OpaquePart(Part):
    """Saved as bytes. torch would need its keys before loading them, and would keep one rank's values for all."""

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name)
        self._target = target

    def own_state(self) -> bytes:
        state = tree_map_only(Tensor, lambda own: own.to("cpu", copy=True), self._target.state_dict())
        torch.save(state, buffer := io.BytesIO())
        return buffer.getvalue()

    def as_saved(self, own_state: bytes) -> tuple[bytes, ...]:
        """One serves all, if they are equal."""
        everyone = gathered(own_state)
        return tuple(everyone if len(set(everyone)) > 1 else everyone[:1])

    def prepare(self, saved: Contents, undo: ExitStack) -> dict[str, Tensor]:
        saved.check_fit(saved.keys(self.name), {self.name: None})
        everyone = saved.read([self.name])[self.name]
        if len(everyone) not in (1, world_size()):
            raise misfit(
                f"its {self.name!r} differs among {len(everyone)} ranks, so it loads on that many. Leave it out"
            )
        self._loaded = torch.load(io.BytesIO(everyone[own_rank() % len(everyone)]), weights_only=False)
        return {}

    def rehearse(self, undo: ExitStack) -> None:
        undo.callback(_put_back, self._target, copy.deepcopy(self._target.state_dict()))
        self._target.load_state_dict(self._loaded)

    def finish(self) -> None:
        """The rehearsal loaded all of it."""

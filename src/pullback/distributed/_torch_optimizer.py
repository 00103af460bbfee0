"""A torch optimizer in a checkpoint, with its state under the parameters' names.

The keys are those of torch's `get_optimizer_state_dict`. That takes a step to make state, and wants some for every
parameter. Here the checkpoint alone says which state there is.
"""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pullback.distributed._contents import Contents, leaves
from pullback.distributed._parts import ModelPart, Part
from pullback.runtime.state_dict_checks import misfit

LISTS = ("params", "param_names")  # the keys of a group that have an entry for each parameter
# A checkpoint does not name an optimizer's class, so its settings must tell. Schedulers add other keys.
KINDS = [set(inspect.signature(kind).parameters) for kind in vars(torch.optim).values() if isinstance(kind, type)]
SETTINGS = set[str]().union(*KINDS)


class TorchOptimizerPart(Part):
    def __init__(self, name: str, optimizer: torch.optim.Optimizer, model: ModelPart) -> None:
        super().__init__(name)
        self._optimizer, self._model = optimizer, model

    def _survey(self) -> tuple[list[Tensor], list[str], set[str]]:
        """The optimizer's parameters, their names, and the names of all that the model saves."""
        model = self._model
        state = model.module.state_dict(keep_vars=True)  # first, as it makes FSDP show its sharded parameters
        # An enclosing module does not list sharded tables.
        listed = nn.ModuleList([model.module]).named_parameters()
        names = {id(parameter): model.saved_key(key.removeprefix("0.")) for key, parameter in listed}
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        if any(id(parameter) not in names for parameter in parameters):
            raise ValueError(
                f"others[{self.name!r}] must hold only the model's parameters. For sharded tables, only an optimizer "
                "from pullback.optim can be saved"
            )
        kept = {*map(model.saved_key, state), *(names[id(own)] for own in state.values() if id(own) in names)}
        return parameters, [names[id(parameter)] for parameter in parameters], kept

    def own_state(self) -> dict[str, Any]:
        (_, names, kept), own, groups = self._survey(), self._optimizer.state_dict(), []
        for group in own["param_groups"]:
            places = [place for place, number in enumerate(group["params"]) if names[number] in kept]
            group = {**group, "params": [names[number] for number in group["params"]]}
            groups.append(group | {key: [group[key][place] for place in places] for key in LISTS if key in group})
        state = {names[number]: state for number, state in own["state"].items() if names[number] in kept}
        return {"state": state, "param_groups": groups}

    def prepare(self, saved: Contents, undo: ExitStack) -> dict[str, Tensor]:
        (parameters, names, kept), own = self._survey(), self._optimizer.state_dict()
        keys, group_keys = saved.keys(self.name, "state"), saved.keys(self.name, "param_groups")
        if not group_keys or len(keys) + len(group_keys) != len(saved.keys(self.name)):
            raise misfit(f"it holds no optimizer of torch's under {self.name!r}")
        groups = saved.nested(saved.read(group_keys), depth=1)["param_groups"]
        # A model lists plain tables among its parameters, and not sharded ones. So they may be on one side alone.
        tables = {
            self._model.key_in(path, f"{table}.weight")
            for path, module in self._model.tables()
            for table in module._schema.names
        }
        kept -= tables - set(names).intersection(name for group in groups for name in group["params"])
        groups = self._matched(groups, own["param_groups"], names, kept)

        numbers: dict[Any, int] = {name: number for number, name in enumerate(names)}
        if strangers := {saved.paths[key][2] for key in keys} - numbers.keys():
            raise misfit(f"its {self.name!r} has state for {sorted(strangers)}, which this optimizer does not hold")
        present = leaves(f"{self.name}.state", {names[number]: state for number, state in own["state"].items()})
        tensors = {
            key: _place_for(
                kind.size, kind.properties.dtype, present.get(key), parameters[numbers[saved.paths[key][2]]]
            )
            for key in keys
            if (kind := saved.tensor(key))
        }
        values = tensors | saved.read(key for key in keys if key not in tensors)
        state = saved.nested(values, depth=2)
        unsaved = {number: state for number, state in own["state"].items() if names[number] not in kept}
        state = unsaved | {numbers[name]: _with_number_keys(values) for name, values in state.items()}
        self._loaded = {"state": state, "param_groups": groups}
        return tensors

    def _matched(
        self, saved: list[dict[str, Any]], own: list[dict[str, Any]], names: list[str], kept: set[str]
    ) -> list[dict[str, Any]]:
        """For each of the optimizer's groups, the settings that were saved for its parameters."""
        if len(saved) != len(own):
            raise misfit(f"its {self.name!r} must have {len(own)} parameter groups, but has {len(saved)}")
        members, groups = [sorted(kept.intersection(group["params"])) for group in saved], []
        for group in own:
            if (wanted := sorted(kept.intersection(names[number] for number in group["params"]))) not in members:
                raise misfit(f"its {self.name!r} must have a group of the parameters {wanted}, but has {members}")
            found = saved.pop(place := members.index(wanted))
            del members[place]
            theirs, ours = SETTINGS & found.keys(), SETTINGS & group.keys()
            if theirs - ours:
                raise self._other_kind(f"has the settings {sorted(theirs - ours)}")
            if theirs != ours and theirs in KINDS:
                raise self._other_kind(f"lacks the settings {sorted(ours - theirs)}")
            for key, value in found.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    found[key] = value.to(group[key].device)
            added = {key: value for key, value in group.items() if key not in self._optimizer.defaults}
            groups.append(added | found | {key: group[key] for key in LISTS if key in group})
        return groups

    def _other_kind(self, evidence: str) -> RuntimeError:
        return misfit(
            f"its {self.name!r} {evidence}, so it is from another optimizer than {type(self._optimizer).__name__}"
        )

    def rehearse(self, undo: ExitStack) -> None:
        optimizer, before = self._optimizer, self._optimizer.param_groups
        for attribute in ("state", "param_groups"):  # a load replaces these, and leaves what they held as it was
            undo.callback(setattr, optimizer, attribute, getattr(optimizer, attribute))
        try:
            self.finish()
        except KeyError as error:
            raise self._other_kind(f"lacks {error}") from error
        # Only now, for an optimizer fills in the settings that an earlier torch did not have.
        for old, new in zip(before, optimizer.param_groups, strict=True):
            if missing := sorted(old.keys() - new.keys()):
                raise self._other_kind(f"lacks the settings {missing}")

    def finish(self) -> None:
        self._optimizer.load_state_dict(self._loaded)


def _place_for(shape: torch.Size, dtype: torch.dtype, present: object, parameter: Tensor) -> Tensor:
    """State that is there is filled in place, as it may be of a table's size. New state is sharded as its parameter."""
    if isinstance(present, Tensor) and (present.shape, present.dtype) == (shape, dtype):
        return present
    if not shape:  # such as a step count, which the optimizer moves to where it wants it
        return torch.zeros((), dtype=dtype, device="cpu")
    return (
        torch.zeros_like(parameter, dtype=dtype)
        if shape == parameter.shape
        else parameter.new_zeros(shape, dtype=dtype)
    )


def _with_number_keys(state: Any) -> Any:
    """The format makes strings of them."""
    if not isinstance(state, dict):
        return state
    return {int(key) if key.isdecimal() else key: _with_number_keys(value) for key, value in state.items()}

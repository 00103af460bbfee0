"""An optimizer's parameter groups, and which tables each holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.optim._settings import LIMITS, Settings


class Groups:
    def __init__(self, settings: Sequence[Settings], of_tables: Sequence[int]) -> None:
        self.settings, self.of_tables = list(settings), tuple(of_tables)
        self.on_device = torch.empty(0, device="meta")  # `[group, number]`, once they are placed

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self.settings, self.of_tables)

    def __repr__(self) -> str:
        """Ranks compare this."""
        described = [{name: value for name, value in own.items() if name != "params"} for own in self.settings]
        return repr(described[0]) if len(described) == 1 else repr((described, self.of_tables))

    def place(self, parameters: Sequence[Tensor]) -> None:
        """Follow the tables' parameters, which may have moved or been replaced."""
        if self.on_device.device != (device := parameters[0].device) or not self.on_device.numel():
            self.on_device = torch.stack([own.on_device.to(device) for own in self.settings])
            for own, numbers in zip(self.settings, self.on_device, strict=True):
                own.on_device = numbers
        for own, held in zip(self.settings, self.split(parameters), strict=True):
            own["params"] = held  # where GradScaler looks

    def split(self, by_table: Iterable[Any]) -> list[list[Any]]:
        by_group: list[list[Any]] = [[] for _ in self.settings]
        for group, own in zip(self.of_tables, by_table, strict=True):
            by_group[group].append(own)
        return by_group


def check_groups(groups: object) -> Sequence[Mapping[str, Any]]:
    groups = [] if groups is None else groups
    if not isinstance(groups, (list, tuple)) or not all(isinstance(own, Mapping) and "params" in own for own in groups):
        raise TypeError(f'groups must be a list of dicts that each have "params", but got {groups!r}')
    return groups


def grouped(
    given: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any], names: Sequence[str], tables: Mapping[str, Tensor]
) -> Groups:
    """The given groups, and then one of the tables that they leave out. `names` are those of the rule's settings."""
    by_identity, of_tables = {id(table): name for name, table in tables.items()}, {}
    for number, group in enumerate(given):
        members = group["params"]
        members = (
            [members] if isinstance(members, (str, Tensor)) or not isinstance(members, Iterable) else list(members)
        )
        if not members:
            raise ValueError(f"groups[{number}] must hold a table, but its params are empty")
        for member in members:
            name = member if isinstance(member, str) else by_identity.get(id(member))
            if name not in tables:
                found = repr(member) if isinstance(member, str) else f"another {type(member).__name__}"
                raise ValueError(
                    f"groups[{number}] must hold tables among {list(tables)}, or their weights, but got {found}"
                )
            if name in of_tables:
                raise ValueError(f"a table can be in one group only, but groups holds {name!r} twice")
            of_tables[name] = number
        if unknown := [
            key for key in group if key not in ("params", "name") and (key not in defaults or key in LIMITS)
        ]:
            allowed = [key for key in defaults if key not in LIMITS]
            raise ValueError(f"groups[{number}] can set {allowed}, and a name, but got {unknown}")
    device, shared = next(iter(tables.values())).device, {key: defaults[key] for key in defaults if key not in LIMITS}
    settings = [
        Settings(names, {**(shared if number else defaults), **group, "params": []}, device)
        for number, group in enumerate([*given, *[{}] * (len(of_tables) < len(tables))])
    ]
    return Groups(settings, [of_tables.get(name, len(given)) for name in tables])

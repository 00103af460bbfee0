"""`FusedOptimizer`: a rule for one row, behind the interface of `torch.optim.Optimizer`."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pullback.nn._table_module import TableModule
from pullback.ops.embedding.rules import RULES, Extent, Rule, Twin
from pullback.optim._fsdp import FullyShardedUpdater
from pullback.optim._groups import Groups, check_groups, grouped
from pullback.optim._others import OWN_HOOKS, watch_others
from pullback.optim._reminder import Reminder
from pullback.optim._settings import LIMITS, Settings
from pullback.optim._state import check_leaves
from pullback.optim._updater import Updater
from pullback.runtime._torch_compat import is_step_observed, uncompiled
from pullback.runtime.checks import as_flag
from pullback.runtime.dtensors import is_dtensor
from pullback.runtime.state_dict_checks import check_format_version, check_keys, check_saved_tensor, misfit

FORMAT_VERSION = 1
MISSED = "missed_steps"  # in a saved parameter group, if a table has been frozen for some
_TAKEN = ("tables", "rule", "params", "groups", "in_backward", "stochastic_rounding", "replicated", *LIMITS)


def register_rule(
    name: str, kernel: Any, twin: Twin, settings: Sequence[str] = ("lr",), states: Mapping[str, Extent] | None = None
) -> None:
    """Add a rule for `FusedOptimizer(tables, name, ...)`.

    Args:
        kernel: A `triton.jit` function `(w, g, state, settings, step, width) -> (w, state)`.
        twin: The same function in PyTorch, for the CPU.
        settings: The names of the numbers that the rule is given, in order.
        states: The names of its states, in order. Each has a number for every `"element"` or for every `"row"`.
    """
    if not isinstance(name, str) or (name in RULES and RULES[name].kernel is None):
        raise ValueError(f"name must be a string that no built-in rule has, but got {name!r}")
    if not hasattr(kernel, "fn"):
        raise TypeError(f"kernel must be a triton.jit function, but got {type(kernel).__name__}")
    if not callable(twin):
        raise TypeError(f"twin must be a function, but got {type(twin).__name__}")
    if isinstance(settings, str) or len(set(settings) - set(_TAKEN)) != len(settings):
        raise ValueError(f"settings must be a list of distinct names, none among {_TAKEN}, but got {settings!r}")
    states = {} if states is None else states
    if not isinstance(states, Mapping) or any(extent not in ("element", "row") for extent in states.values()):
        raise ValueError(f'states must map each name to "element" or "row", but got {states!r}')
    RULES[name] = Rule(name, twin, tuple(settings), dict(states), kernel)


def _new_updater(tables: TableModule, rule: Rule, *arguments: Any) -> Updater:
    """Sharded tables, which are a layer above, bring their own."""
    is_fully_sharded = any(map(is_dtensor, tables._table_set.tables()))
    make: Callable[..., Updater] = FullyShardedUpdater if is_fully_sharded else tables._new_updater or Updater
    return make(rule, tables._table_set, *arguments)


def _detach(reference: "weakref.ref[Updater]") -> None:
    if (updater := reference()) is not None:
        updater.detach()


class FusedOptimizer(torch.optim.Optimizer):
    """Applies a rule to the rows of `tables` that were looked up. It replaces any optimizer that they had.

    Args:
        rule: The name of a rule. Its settings follow as keywords.
        groups: Dicts of other settings, each with the tables' names or weights as `"params"`. The tables that they
            leave out make a last group.
        in_backward: If True, each lookup's backward is one update. Otherwise `step` makes one update of them all;
            and unless it is False, a loop that never calls `step` is told so.
        max_gradient: Clamps each element of the gradient of a lookup's output.
        max_norm: Scales an updated row down to this norm.
        stochastic_rounding: For 16-bit tables. Its seed is drawn from torch's generator now, and saved with the state.
        replicated: For tables that every rank holds outside DDP and FSDP: the process group that averages their
            gradient, True for all ranks, or False for none. By default it is that of the rest of the model.
    """

    # GradScaler then calls `step` whatever it found, and without a host wait.
    _step_supports_amp_scaling = True
    _resumes: Sequence[str] = ()  # other rules whose saved state it takes, and then follows
    _own_settings: Sequence[str] = ()  # that the rule is not given

    def __init__(
        self,
        tables: TableModule,
        rule: str,
        *,
        groups: Sequence[Mapping[str, Any]] | None = None,
        in_backward: bool | None = None,
        max_gradient: float | None = None,
        max_norm: float | None = None,
        stochastic_rounding: bool = True,
        replicated: "bool | dist.ProcessGroup | None" = None,
        **settings: Any,
    ) -> None:
        if not isinstance(tables, TableModule):
            found = f"{type(tables).__module__}.{type(tables).__name__}".removeprefix("builtins.")
            raise TypeError(f"tables must be a pullback.nn.EmbeddingTables, Embedding or EmbeddingBag, but got {found}")
        if not isinstance(rule, str) or rule not in RULES:
            raise ValueError(f"rule must be one of {list(RULES)}, but got {rule!r}")
        if set(settings) != set(expected := [*RULES[rule].settings, *self._own_settings]):
            raise TypeError(f"rule {rule!r} takes the settings {expected}, but got {list(settings)}")
        is_at_once = in_backward is not None and as_flag("in_backward", in_backward)
        flags = is_at_once, as_flag("stochastic_rounding", stochastic_rounding)
        if not (replicated is None or isinstance(replicated, (bool, dist.ProcessGroup))):
            raise TypeError(f"replicated must be a process group, True, False or None, but got {replicated!r}")
        if replicated and is_at_once:
            raise ValueError("replicated must be None with in_backward=True, which updates before any exchange")
        tables._follow_attributes(for_optimizer=True)
        weights = tables._table_set.tables()
        check_leaves(weights)
        if weights[0].is_meta:
            raise ValueError("tables must be on a real device, but are on meta. Call to_empty first")
        defaults = {**settings, "max_gradient": max_gradient, "max_norm": max_norm}
        for own in (settings, *check_groups(groups)):
            self._check_settings(own)
        by_name = dict(zip(tables._schema.names, weights, strict=True))
        all_groups = grouped(groups or (), defaults, RULES[rule].settings, by_name)

        self._tables, self._is_patient, self._has_trained = tables, in_backward is not None, False
        self._updater = _new_updater(tables, RULES[rule], all_groups, *flags, replicated)
        super().__init__(weights, dict(Settings(RULES[rule].settings, defaults, torch.device("cpu"))))
        self.param_groups = list(all_groups.settings)
        self.state.update(zip(weights, self._updater.states, strict=True))
        self._attach()

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        """Of the optimizer, or those that one group changes."""

    def _attach(self) -> None:
        updater, self._reminder = self._updater, Reminder(self._is_patient)
        updater.attach(self._tables._table_set)
        if updater.in_backward:
            return
        watch_others(FusedOptimizer)
        updater.on_keeping, updater.on_saving = self._reminder.notice, self._reminder.warn
        if self._has_trained:
            self._trust_the_loop()

    def _trust_the_loop(self) -> None:
        """The loop calls `step`. So stop reminding it, and free the tables once it drops this optimizer."""
        self._has_trained, self._updater.on_keeping = True, lambda kept: None
        self._reminder.cancel()
        weakref.finalize(self, _detach, weakref.ref(self._updater)).atexit = False

    @property
    def _placement(self) -> Any:
        """The object that knows how a state is sharded."""
        return self._updater if self._updater.is_fully_sharded else self._tables

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise NotImplementedError(
                f"{type(self).__name__} serves one module of tables. Pass groups= when you make it, and give other "
                "parameters an optimizer of their own"
            )
        super().add_param_group(param_group)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` in this for hooks and the profiler, which costs as much as two launches even without."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: FusedOptimizer, *arguments: Any, **options: Any) -> Any:
            is_observed = torch.compiler.is_compiling() or is_step_observed(self, OWN_HOOKS)
            return (observed if is_observed else func)(self, *arguments, **options)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the tables' gradient as one update, and drop it. With `in_backward=True` there is nothing to do."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @uncompiled
    def _step(self) -> None:
        if self._tables._table_set.optimizer is not self._updater:
            raise RuntimeError("these tables were given another optimizer since, and this one no longer updates them")
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None and self._updater.in_backward:
            raise RuntimeError(
                "GradScaler cannot serve in_backward=True: the backward has already applied the scaled gradient"
            )
        if self._updater.in_backward:
            return
        if not self._updater.apply_kept(getattr(self, "grad_scale", None), found_inf):
            self._reminder.notice_empty_step()
        elif not self._has_trained:
            self._trust_the_loop()
        self._tables._table_set.bounds_errors.raise_reported()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the tables' gradient."""
        self._updater.discard_kept()

    def state_dict(self) -> dict[str, Any]:
        """Each table's state under its name, the settings, the step count and the rounding seed."""
        self._tables._table_set.before_saving()
        updater, names = self._updater, self._tables._schema.names
        state = {
            name: {key: self._placement._as_saved(name, own) for key, own in states.items()}
            for name, states in zip(names, updater.states, strict=True)
        }
        groups = [
            {**own, "params": held}
            for own, held in zip(updater.groups.settings, updater.groups.split(names), strict=True)
        ]
        if any(steps := tuple(updater.missed_steps())):
            groups[0][MISSED] = steps
        return {
            "format_version": FORMAT_VERSION,
            "rule": updater.rule.name,
            "state": state,
            "param_groups": groups,
            "step": updater.clock[0].clone(),
            "seed": updater.seed.clone(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy a state dict in, in place. One that does not fit is refused before anything changes."""
        updater, groups, saved = (
            self._updater,
            self._checked_groups(state_dict),
            self._checked_states(state_dict["state"]),
        )
        self._allocate_states(list(map(bool, saved)))
        missed = groups[0].pop(MISSED, [0] * len(saved))
        for settings, group in zip(updater.groups.settings, groups, strict=True):
            settings.load(group)
        with torch.no_grad():
            for number, (states, values) in enumerate(zip(updater.states, saved, strict=True)):
                for name, state in states.items():  # a table that was frozen has saved none
                    state.copy_(values[name]) if values else state.fill_(updater.initial_state(number))
            updater.load_steps(state_dict["step"], missed)
            updater.seed.copy_(state_dict["seed"])
        updater.rule = RULES[state_dict["rule"]] if state_dict["rule"] != updater.rule.name else updater.rule
        updater.discard_kept()

    def _allocate_states(self, wanted: Sequence[bool]) -> None:
        for number, table in enumerate(self._updater.table_set.tables()):
            if wanted[number] and not self._updater.states[number]:
                self._updater.allocate(number, table)

    def _checked_states(self, saved: Mapping[str, Any]) -> list[dict[str, torch.Tensor]]:
        updater, tables, states = self._updater, self._tables, []
        check_keys("its state", saved, tables._schema.names)
        for name, table in zip(tables._schema.names, updater.table_set.tables(), strict=True):
            shapes = {} if saved[name] == {} else updater.state_shapes(table)
            check_keys(f"the state of table {name!r}", saved[name], list(shapes))
            labelled = [(key, f"state {key!r} of table {name!r}") for key in shapes]
            states.append(
                {key: self._placement._own_part(label, name, saved[name][key], shapes[key]) for key, label in labelled}
            )
        return states

    def _checked_groups(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Check all of a state dict but the tables' states, and return its settings."""
        updater = self._updater
        if not isinstance(saved, Mapping) or "format_version" not in saved:
            raise misfit("it has no format_version, so it is not from an optimizer of pullback")
        check_format_version(saved["format_version"], FORMAT_VERSION)
        check_keys("it", dict(saved), ["format_version", "rule", "state", "param_groups", "step", "seed"])
        if saved["rule"] not in (updater.rule.name, *self._resumes):
            raise misfit(f"it is for the rule {saved['rule']!r}, but this optimizer's is {updater.rule.name!r}")
        check_saved_tensor("step", saved["step"], (), is_float=False)
        check_saved_tensor("seed", saved["seed"], updater.seed.shape, is_float=False)
        groups, held = saved["param_groups"], updater.groups.split(self._tables._schema.names)
        if not (isinstance(groups, list) and len(groups) == len(held) and all(isinstance(own, dict) for own in groups)):
            raise misfit(f"its param_groups must be a dict for each of this optimizer's groups, which hold {held}")
        for number, (group, names) in enumerate(zip(groups, held, strict=True)):
            if not group.keys() >= set(needed := [*updater.rule.settings, *(() if number else LIMITS)]):
                raise misfit(f"its param_groups[{number}] must hold {needed}")
            if len(held) > 1 and group.get("params") != names:
                raise misfit(f"its param_groups[{number}] must be for {names}, but is for {group.get('params')}")
        missed = groups[0].get(MISSED, (0,) * len(updater.states))
        if not isinstance(missed, (tuple, list)) or [type(own) for own in missed] != [int] * len(updater.states):
            raise misfit(f"its {MISSED} must be an integer for each table, but is {missed!r}")
        try:
            return [
                {name: settings.validated(name, value) for name, value in group.items() if name != "params"}
                for settings, group in zip(updater.groups.settings, groups, strict=True)
            ]
        except (TypeError, ValueError) as error:
            raise misfit(str(error)) from None

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_tables", "_updater", "_is_patient", "_has_trained")}
        return {**super().__getstate__(), **own, "_is_attached": self._tables._table_set.optimizer is self._updater}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (is_attached := vars(self).pop("_is_attached", None)) is False:
            return
        attach = self._attach if is_attached else self._upgrade_and_attach
        if "_table_set" in vars(self._tables):
            attach()
        else:  # the tables hold this optimizer, and are restored after it
            vars(self._tables)["_once_restored"] = attach

    def _upgrade_and_attach(self) -> None:
        """For a pickle without `_is_attached`, whose updater has only the state, and one step count for all tables."""
        old, device = self._updater, self._updater.seed.device
        groups = Groups([old.settings], [0] * len(old.states))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # a new updater draws a seed
            new = _new_updater(self._tables, old.rule, groups, old.in_backward, old.stochastic_rounding, False)
        new.states, new.clock, new.seed, new.counts_by_table = old.states, old.clock, old.seed, False
        self._updater, self._is_patient, self._has_trained = new, True, False
        self._attach()

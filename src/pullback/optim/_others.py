"""torch's optimizers beside ours. One that was given `model.parameters()` holds the tables too, and must skip them.

They are hidden from it only while it works, so that its state dict lists the parameters that it was given.
"""

import functools
import itertools
import operator
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pullback.ops.embedding.tables import all_table_sets
from pullback.optim._updater import Updater
from pullback.runtime._torch_compat import uncompiled

STEPS_TO_WARN = 20

OWN_HOOKS: set[Any] = set()  # which do nothing in the step of an optimizer of ours

_hidden: "weakref.WeakKeyDictionary[Optimizer, list[tuple[list[Tensor], list[Tensor]]]]" = weakref.WeakKeyDictionary()


def _updaters() -> list[Updater]:
    return [
        own for table_set in all_table_sets() if isinstance(own := table_set.optimizer, Updater) and not own.in_backward
    ]


def _ids_in(lists: Iterable[Iterable[Tensor]]) -> set[int]:
    return set(map(id, itertools.chain.from_iterable(lists)))


def _held_by(optimizer: Optimizer) -> list[Updater]:
    held = _ids_in([group["params"] for group in optimizer.param_groups])
    return [own for own in _updaters() if not held.isdisjoint(map(id, own.holders()))]


def _hide(optimizer: Optimizer, updaters: Iterable[Updater]) -> None:
    _restore(optimizer)
    ours = _ids_in([updater.holders() for updater in updaters])
    lists = [group["params"] for group in optimizer.param_groups if not ours.isdisjoint(map(id, group["params"]))]
    if lists and "zero_grad" not in vars(optimizer):
        vars(optimizer)["zero_grad"] = functools.partial(_zero_grad, weakref.ref(optimizer))
        # A step that raises leaves them hidden.
        optimizer.register_state_dict_pre_hook(_restore)
        optimizer.register_load_state_dict_pre_hook(_restore)
    _hidden[optimizer] = [(own, list(own)) for own in lists]
    for own in lists:
        own[:] = [*itertools.compress(own, map(operator.not_, map(ours.__contains__, map(id, own))))]


def _restore(optimizer: Optimizer, *_: Any) -> None:
    for own, whole in _hidden.pop(optimizer, []):
        own[:] = whole


@uncompiled
def _zero_grad(reference: "weakref.ref[Optimizer]", *arguments: Any, **options: Any) -> None:
    """A loop may step and zero one optimizer before it comes to ours."""
    optimizer = reference()
    assert optimizer is not None
    if not (is_in_closure := optimizer in _hidden):
        waiting = {own: kept for own in _held_by(optimizer) if (kept := own.kept()) is not None and kept.is_passed_over}
        for kept in waiting.values():
            kept.is_zeroed = True
        _hide(optimizer, waiting)
    try:
        type(optimizer).zero_grad(optimizer, *arguments, **options)
    finally:
        if not is_in_closure:
            _restore(optimizer)


@functools.cache
def watch_others(ours: type) -> None:
    """From now on, for every optimizer that is not one of `ours`."""

    @uncompiled
    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if not isinstance(optimizer, ours):
            _hide(optimizer, _updaters())

    @uncompiled
    def after_step(optimizer: Optimizer, *_: Any) -> None:
        if isinstance(optimizer, ours):
            return
        _restore(optimizer)
        for updater in _updaters():
            if (kept := updater.kept()) is not None and not kept.is_passed_over:
                kept.is_passed_over, updater.times_passed_over = True, updater.times_passed_over + 1
                if updater.times_passed_over == STEPS_TO_WARN and updater in _held_by(optimizer):
                    warnings.warn(
                        f"{type(optimizer).__name__} holds embedding tables and passes them by, as they have an "
                        f"optimizer of pullback's. That has not stepped for {STEPS_TO_WARN} steps. Delete it and any "
                        "scheduler of it to hand the tables over, or freeze them",
                        RuntimeWarning,
                        stacklevel=1,
                    )

    OWN_HOOKS.update((before_step, after_step))
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)

"""How gradients become updates.

Between a backward and `step()`, a gradient lives in the tables' `grad` alone; see `_kept_gradient.py`.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from pullback.ops.embedding.call import LookupGradient
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.linearised import LinearisedGradient, empty_gradient
from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.tables import CheckedTables, TableSet, is_not_none, requires_grad
from pullback.optim import _replicas as replicas
from pullback.optim._groups import Groups
from pullback.optim._kept import NOWHERE, Kept, Reach
from pullback.optim._kept_gradient import KeptGradient, Placeholders, set_gradients
from pullback.optim._state import OptimizerState, TrainedTables
from pullback.runtime._torch_compat import (
    accumulator_of,
    after_backward,
    current_device,
    current_raw_stream,
    gradient_hooks,
    in_compiled_autograd,
    is_sole_owner,
    local_part,
    set_grad_enabled,
    set_local_part,
    uncompiled,
    will_accumulate,
)
from pullback.runtime.dtensors import is_dtensor
from pullback.runtime.pickles import pickled_as
from pullback.runtime.uploads import is_capturing

_TRANSIENT = ("_table_set", "_lock", "_stream", "_hooks", "_trained", "_placeholders", "on_keeping", "on_saving")

Result = TypeVar("Result")
Gradients = list[Tensor | None]

_grad_of = operator.attrgetter("grad")


@pickled_as("pullback.ops.embedding.updater.Updater")
class Updater(OptimizerState):
    is_fully_sharded = False
    _stand_ins: Sequence[Tensor] = ()  # further parameters, whose `grad` stands for the tables'

    def __init__(
        self,
        rule: Rule,
        table_set: TableSet,
        groups: Groups,
        in_backward: bool,
        stochastic_rounding: bool,
        replicated: Any,
    ) -> None:
        super().__init__(rule, len(table_set.schema.names), groups, stochastic_rounding)
        self.in_backward, self.times_passed_over = in_backward, 0
        self._replicas = replicas.Replicas(not in_backward and replicated, (table_set.schema, rule.name, groups))
        self._forget_transients()

    def _forget_transients(self) -> None:
        self._table_set: Callable[[], TableSet | None] = lambda: None
        self._lock = threading.RLock()
        self._stream: Any = None
        self._hooks: list[Any] = []
        self._trained = None
        self._placeholders: Placeholders | None = None
        self.on_keeping: Callable[[Kept], None] = lambda kept: None
        self.on_saving: Callable[[], None] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_transients()

    def attach(self, table_set: TableSet) -> None:
        """Take the place of the tables' last optimizer, once nothing can fail."""
        self._table_set = weakref.ref(table_set)
        self.trained(self.parameters())
        if isinstance(last := table_set.optimizer, Updater) and last is not self:
            last.detach()
        table_set.optimizer = self

    def detach(self) -> None:
        if (table_set := self._table_set()) is not None and table_set.optimizer is self:
            self.discard_kept()
            self._unhook()
            table_set.optimizer = None

    @property
    def table_set(self) -> TableSet:
        table_set = self._table_set()
        assert table_set is not None
        return table_set

    # Sharded tables, and those under fully_shard, differ in these.

    def holders(self) -> list[Tensor]:
        """Every parameter whose `grad` is this optimizer's to apply."""
        return [*self.parameters(), *self._stand_ins]

    def _tables_of(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return parameters

    def _gradients(self, parameters: Sequence[Tensor]) -> Gradients:
        return [*map(_grad_of, parameters)]

    def _install_stand_ins(self, kept: Kept) -> None:
        pass

    def sum_over_shards(self, own: Tensor) -> Tensor:
        return own

    def _take_reach(self) -> Reach:
        return NOWHERE

    def _hook(self, parameter: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        return parameter.register_hook(unserializable_hook(hook))

    def _expect_dense(self, number: int, gradient: Tensor) -> Tensor | None:
        """Returns what to accumulate in the gradient's place, if anything."""
        if in_compiled_autograd():  # step() finds it
            return None
        parameters = self.parameters()
        if not parameters[number].requires_grad:  # frozen since the forward, so autograd drops it
            return None
        if will_accumulate(accumulator_of(parameters[number])):
            self._drop_if_zeroed()
            after_backward(functools.partial(self._keep_dense, number))
        elif not (self.is_hooked(parameters) or self.table_set.ddp_size):
            raise NotImplementedError(
                "torch.autograd.grad cannot give the gradient of a table with an optimizer of pullback's, for the "
                "lookups' part would be missing. Call backward(), and read the table's grad"
            )
        return None

    def is_hooked(self, tables: Sequence[Tensor]) -> bool:
        """Whether the tables have a user's gradient hook, which needs a dense gradient."""
        return self.has_users_hook(tables)

    def has_users_hook(self, parameters: Sequence[Tensor]) -> bool:
        return not {_OnDense}.issuperset(map(type, gradient_hooks(parameters)))

    def _refresh(self, parameters: Sequence[Tensor]) -> None:
        super()._refresh(parameters)
        self._unhook()
        for number, parameter in enumerate(parameters):
            if parameter.requires_grad and not self.in_backward:
                self._hooks.append(self._hook(parameter, _OnDense(self, number)))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    # From a backward to an update.

    def _serialised(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run `work` without autograd, under the lock, and ordered after the stream that last did such work."""
        with self._lock:
            was_enabled, device = torch.is_grad_enabled(), self.clock.device
            set_grad_enabled(False)
            try:
                last = self._stream
                if not self.clock.is_cuda or _is_current(last, device) or is_capturing(device):
                    return work(*arguments)
                stream = self._stream = torch.cuda.current_stream(device)
                if last is None or last == stream:
                    return work(*arguments)
                stream.wait_stream(last)
                result = work(*arguments)
                last.wait_stream(stream)  # before it reuses the memory of what it kept
                return result
            finally:
                set_grad_enabled(was_enabled)

    def receive(
        self, checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, is_borrowed: bool
    ) -> None:
        """Take a lookup's gradient. It `is_borrowed` from compiled code, which will reuse its buffer."""
        reach = self._take_reach()
        if not self.in_backward:
            if in_compiled_autograd():
                raise NotImplementedError("compiled autograd overwrites the tables' grad, so it needs in_backward=True")
            if not (will_accumulate(self.table_set.anchor_node) or self._is_asked_for()):
                return
            if is_borrowed and self.is_hooked(tables):
                raise RuntimeError("a table's gradient hook must be registered before its lookup is compiled")
            # A few columns of a wide gradient would keep all of it alive.
            batch, gradient = lookup
            if is_borrowed or gradient.untyped_storage().nbytes() > 2 * gradient.nbytes:
                lookup = LookupGradient(batch, gradient.clone(memory_format=torch.contiguous_format))
        self._serialised(self._receive, checked, tables, lookup, reach)

    def _is_asked_for(self) -> bool:
        """Whether `backward(inputs=...)` names one of the parameters."""
        return any(map(will_accumulate, map(accumulator_of, filter(requires_grad, self.holders()))))

    def _receive(self, checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, reach: Reach) -> None:
        trained, gradient, device = self.trained(tables, self.in_backward), lookup.gradient, checked.device
        if gradient.device != device:
            raise RuntimeError(f"the tables moved to {device} between a lookup and its update")
        if lookup.is_empty or not trained.numbers:
            linearised = empty_gradient(checked.schema, gradient)
        else:
            linearised = DISPATCHER.run("backward", checked, tables, lookup, trained.flags)
        if self.in_backward:
            self._apply(checked, tables, trained, linearised)
            self._count_step_elsewhere(reach)
        elif trained.numbers:
            stream = None
            if gradient.is_cuda:
                stream = self._stream if _is_current(self._stream, device) else torch.cuda.current_stream(device)
            # In a list that the callback empties, so that `_keep` can tell whether the gradient has another owner.
            after_backward(functools.partial(self._keep_on, stream, device, [linearised], trained, reach))

    @uncompiled
    def _keep_on(self, stream: Any, device: torch.device, *arguments: Any) -> None:
        if stream is None or (_is_current(stream, device) and current_device() == device.index):
            self._serialised(self._keep, *arguments)
        else:
            with torch.cuda.stream(stream):
                self._serialised(self._keep, *arguments)

    def _keep(self, arrived: list[LinearisedGradient], trained: TrainedTables, reach: Reach) -> None:
        linearised, parameters = arrived.pop(), trained.parameters
        if (group := self._replicas.group(self.table_set)) is not None:
            linearised = replicas.mean_over_ranks(linearised, parameters[0], group)
        elif not is_sole_owner(linearised.gradient):
            linearised = linearised._replace(gradient=linearised.gradient.clone())
        gradients = self._gradients(parameters)
        kept = self._collect(gradients) if any(map(is_not_none, gradients)) else None
        if kept is not None and kept.is_zeroed:
            self._discard(parameters)
            kept = None
        placeholders = self._placeholders
        if kept is None:
            if placeholders is None or placeholders.trained is not trained:
                placeholders = self._placeholders = Placeholders(trained)
            placeholders.install(kept := Kept(self))
        elif not (placeholders is not None and placeholders.trained is trained and placeholders.are_intact(gradients)):
            self._install(kept, trained.numbers)
        self._install_stand_ins(kept)
        kept.add(linearised, trained.numbers, reach)
        self.on_keeping(kept)

    @uncompiled
    def _keep_dense(self, number: int) -> None:
        """A table was used directly, or its lookups gave DDP or FSDP a dense gradient."""

        def keep(parameters: Sequence[Tensor]) -> None:
            if parameters[number].grad is None:
                return
            kept = self._collect(self._gradients(parameters))
            if not self.is_hooked(parameters):  # watching a gradient must not change which rows move
                kept.mark_whole(number)
            self._install(kept, [number])
            if (group := self._replicas.group(self.table_set)) is not None:
                replicas.average(kept.dense(number, lasting=True), group)
            self.on_keeping(kept)

        self._serialised(keep, self.parameters())

    def kept(self) -> Kept | None:
        return self._kept_in(self._gradients(self.parameters()))

    def _kept_in(self, gradients: Gradients) -> Kept | None:
        for own in map(local_part, filter(is_not_none, gradients)):
            if isinstance(own, KeptGradient) and (kept := own.kept).belongs_to(self):
                return kept
        return None

    def _drop_if_zeroed(self) -> None:
        if (kept := self.kept()) is not None and kept.is_zeroed:
            self.discard_kept()

    def _collect(self, gradients: Gradients) -> Kept:
        """Whatever a user or autograd has put in a `grad` replaces what was kept for that table."""
        kept = self._kept_in(gradients) or Kept(self)
        if self._placeholders is not None and self._placeholders.are_intact(gradients):
            kept.drop(self._placeholders.trained.frozen)
            return kept
        if not any(map(is_not_none, gradients)):
            return kept
        strays = {
            number: own for number, own in enumerate(map(local_part, gradients)) if not _stands_for(own, kept, number)
        }
        dense = {
            number: own.values_of() if isinstance(own, KeptGradient) else own.detach().to_dense()
            for number, own in strays.items()
            if own is not None
        }
        kept.drop(strays)
        for number, gradient in dense.items():
            kept.set_dense(number, gradient)
        if dense:
            self._install(kept, dense)
        return kept

    def _install(self, kept: Kept, numbers: Iterable[int]) -> None:
        parameters, tables = self.parameters(), self.table_set.tables()
        for number in numbers:
            if is_dtensor(gradient := parameters[number].grad):
                set_local_part(gradient, KeptGradient.of(kept, number, local_part(gradient), tables[number].dtype))
            elif not _stands_for(gradient, kept, number):
                parameters[number].grad = KeptGradient.of(kept, number, tables[number])
        self._install_stand_ins(kept)

    def apply_kept(self, loss_scale: Tensor | None, found_inf: Any) -> bool:
        """Returns whether there was a gradient."""
        return self._serialised(self._apply_kept, loss_scale, found_inf if isinstance(found_inf, Tensor) else None)

    def _apply_kept(self, loss_scale: Tensor | None, skip_update: Tensor | None) -> bool:
        table_set, parameters = self.table_set, self.parameters()
        gradients = self._gradients(parameters)
        kept, trained = self._collect(gradients), self.trained(parameters)
        if kept.is_captured and not is_capturing(self.clock.device):
            raise RuntimeError("step() must be captured in the same graph as the backward")
        self._replicas.share_seed(table_set, self.seed)
        kept.drop(trained.frozen)
        if loss_scale is not None:
            kept.unscale(loss_scale.reciprocal())
        if (linearised := kept.linearised()) is not None:
            tables = self._tables_of(parameters)
            self._apply(table_set.checked(tables), tables, trained, linearised, skip_update)
        self._count_step_elsewhere(kept.reach, skip_update)
        self._discard(parameters)
        self.times_passed_over = 0
        if self._placeholders is not None:
            self._placeholders.recycle(gradients)
        return not kept.is_empty

    @uncompiled
    def discard_kept(self) -> None:
        if not self.in_backward:
            with self._lock:
                self._discard(self.parameters())

    def _discard(self, parameters: Sequence[Tensor]) -> None:
        set_gradients((*parameters, *self._stand_ins), repeat(None))


def _is_current(stream: Any, device: torch.device) -> bool:
    """On a GPU. Asking torch for the current stream as an object takes several microseconds."""
    return (
        stream is not None
        and stream.device_index == device.index
        and stream.cuda_stream == current_raw_stream(device.index)
    )


def _stands_for(gradient: Tensor | None, kept: Kept, table: int) -> bool:
    return isinstance(gradient, KeptGradient) and gradient.kept is kept and gradient.table == table


class _OnDense:
    def __init__(self, updater: Updater, number: int) -> None:
        self._updater, self._number = weakref.ref(updater), number

    @uncompiled
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        """A lookup gives its proxy parameter a gradient of None."""
        updater = self._updater()
        return None if updater is None or gradient is None else updater._expect_dense(self._number, gradient)

"""How gradients become updates.

Between a backward and `step()`, a gradient lives in the tables' `grad` alone; see `kept_gradient.py`.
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

from pullback.ops.embedding import replicas
from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Pullback
from pullback.ops.embedding.kept import NOWHERE, Kept, Reach
from pullback.ops.embedding.kept_gradient import KeptGradient
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.settings import Settings
from pullback.ops.embedding.shown import Shown, set_gradients
from pullback.ops.embedding.snapshot import Snapshot, Trained, is_not_none, requires_grad
from pullback.ops.embedding.state import OptimizerState
from pullback.ops.embedding.terms import Terms, no_terms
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
from pullback.runtime.uploads import is_capturing

_TRANSIENT = ("_bank", "_lock", "_stream", "_hooks", "_trained", "_shown", "on_keeping", "on_saving")

Result = TypeVar("Result")
Gradients = list[Tensor | None]

_grad_of = operator.attrgetter("grad")


class Updater(OptimizerState):
    is_fully_sharded = False
    _stand_ins: Sequence[Tensor] = ()  # further parameters, whose `grad` stands for the tables'

    def __init__(
        self,
        rule: Rule,
        bank: Bank,
        settings: Settings,
        in_backward: bool,
        stochastic_rounding: bool,
        replicated: Any,
    ) -> None:
        super().__init__(rule, len(bank.schema.names), settings, stochastic_rounding)
        self.in_backward, self.times_passed_over = in_backward, 0
        self._replicas = replicas.Replicas(not in_backward and replicated, (bank.schema, rule.name, dict(settings)))
        self._forget_transients()

    def _forget_transients(self) -> None:
        self._bank: Callable[[], Bank | None] = lambda: None
        self._lock = threading.RLock()
        self._stream: Any = None
        self._hooks: list[Any] = []
        self._trained = None
        self._shown: Shown | None = None
        self.on_keeping: Callable[[Kept], None] = lambda kept: None
        self.on_saving: Callable[[], None] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_transients()

    def attach(self, bank: Bank) -> None:
        """Take the place of the tables' last optimizer, once nothing can fail."""
        self._bank = weakref.ref(bank)
        self.trained(self.parameters())
        if isinstance(last := bank.optimizer, Updater) and last is not self:
            last.detach()
        bank.optimizer = self

    def detach(self) -> None:
        if (bank := self._bank()) is not None and bank.optimizer is self:
            self.discard_kept()
            self._unhook()
            bank.optimizer = None

    @property
    def bank(self) -> Bank:
        bank = self._bank()
        assert bank is not None
        return bank

    # Sharded tables, and those under fully_shard, differ in these.

    def holders(self) -> list[Tensor]:
        """Every parameter whose `grad` is this optimizer's to apply."""
        return [*self.parameters(), *self._stand_ins]

    def _tables_of(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return parameters

    def _gradients(self, parameters: Sequence[Tensor]) -> Gradients:
        return [*map(_grad_of, parameters)]

    def _show_stand_ins(self, kept: Kept) -> None:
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
        elif not (self.is_hooked(parameters) or self.bank.ddp_size):
            raise NotImplementedError(
                "torch.autograd.grad cannot give the gradient of a table with an optimizer of pullback's, for the "
                "lookups' part would be missing. Call backward(), and read the table's grad"
            )
        return None

    def is_hooked(self, tables: Sequence[Tensor]) -> bool:
        """Whether hooks of a user's wait for the tables' gradient, which must then be a real tensor."""
        return has_users_hook(tables)

    def _settle(self, parameters: Sequence[Tensor]) -> None:
        super()._settle(parameters)
        self._unhook()
        for number, parameter in enumerate(parameters):
            if parameter.requires_grad and not self.in_backward:
                self._hooks.append(self._hook(parameter, _OnDense(self, number)))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    # From a backward to an update.

    def _in_turn(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Without autograd, one thread at a time, and on the GPU one stream."""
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

    def receive(self, snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, is_borrowed: bool) -> None:
        """A lookup's gradient. Compiled code only lends it, and will reuse its buffer."""
        reach = self._take_reach()
        if not self.in_backward:
            if in_compiled_autograd():
                raise NotImplementedError("compiled autograd overwrites the tables' grad, so it needs in_backward=True")
            if not (will_accumulate(self.bank.anchor_node) or self._is_asked_for()):
                return
            if is_borrowed and self.is_hooked(tables):
                raise RuntimeError("a table's gradient hook must be registered before its lookup is compiled")
            # A few columns of a wide gradient would keep all of it alive.
            batch, gradient = pullback
            if is_borrowed or gradient.untyped_storage().nbytes() > 2 * gradient.nbytes:
                pullback = Pullback(batch, gradient.clone(memory_format=torch.contiguous_format))
        self._in_turn(self._receive, snapshot, tables, pullback, reach)

    def _is_asked_for(self) -> bool:
        """By `backward(inputs=...)`."""
        return any(map(will_accumulate, map(accumulator_of, filter(requires_grad, self.holders()))))

    def _receive(self, snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, reach: Reach) -> None:
        trained, gradient, device = self.trained(tables, self.in_backward), pullback.gradient, snapshot.device
        if gradient.device != device:
            raise RuntimeError(f"the tables moved to {device} between a lookup and its update")
        if pullback.is_empty or not trained.numbers:
            terms = no_terms(snapshot.schema, gradient)
        else:
            terms = path_for(snapshot).terms_of(snapshot, tables, pullback, trained.flags)
        if self.in_backward:
            self._apply(snapshot, tables, trained, terms)
            self._count_step_elsewhere(reach)
        elif trained.numbers:
            stream = None
            if gradient.is_cuda:
                stream = self._stream if _is_current(self._stream, device) else torch.cuda.current_stream(device)
            # In a list that the callback empties, so that only the terms hold their gradient.
            after_backward(functools.partial(self._keep_on, stream, device, [terms], trained, reach))

    @uncompiled
    def _keep_on(self, stream: Any, device: torch.device, *arguments: Any) -> None:
        if stream is None or (_is_current(stream, device) and current_device() == device.index):
            self._in_turn(self._keep, *arguments)
        else:
            with torch.cuda.stream(stream):
                self._in_turn(self._keep, *arguments)

    def _keep(self, arrived: list[Terms], trained: Trained, reach: Reach) -> None:
        terms, parameters = arrived.pop(), trained.parameters
        if (group := self._replicas.group(self.bank)) is not None:
            terms = replicas.mean_of_terms(terms, parameters[0], group)
        elif not is_sole_owner(terms.gradient):
            terms = terms._replace(gradient=terms.gradient.clone())
        gradients = self._gradients(parameters)
        kept = self._collect(gradients) if any(map(is_not_none, gradients)) else None
        if kept is not None and kept.is_zeroed:
            self._discard(parameters)
            kept = None
        if kept is None:
            if self._shown is None or self._shown.trained is not trained:
                self._shown = Shown(trained)
            self._shown.show(kept := Kept(self))
        elif not (self._shown is not None and self._shown.trained is trained and self._shown.is_all_of(gradients)):
            self._show(kept, trained.numbers)
        self._show_stand_ins(kept)
        kept.add(terms, trained.numbers, reach)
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
            self._show(kept, [number])
            if (group := self._replicas.group(self.bank)) is not None:
                replicas.average(kept.dense(number, lasting=True), group)
            self.on_keeping(kept)

        self._in_turn(keep, self.parameters())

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
        if self._shown is not None and self._shown.is_all_of(gradients):
            kept.drop(self._shown.trained.frozen)
            return kept
        if not any(map(is_not_none, gradients)):
            return kept
        strays = {number: own for number, own in enumerate(map(local_part, gradients)) if not _shows(own, kept, number)}
        dense = {
            number: own.values_of() if isinstance(own, KeptGradient) else own.detach().to_dense()
            for number, own in strays.items()
            if own is not None
        }
        kept.drop(strays)
        for number, gradient in dense.items():
            kept.set_dense(number, gradient)
        if dense:
            self._show(kept, dense)
        return kept

    def _show(self, kept: Kept, numbers: Iterable[int]) -> None:
        parameters, tables = self.parameters(), self.bank.tables()
        for number in numbers:
            if is_dtensor(gradient := parameters[number].grad):
                set_local_part(gradient, KeptGradient.of(kept, number, local_part(gradient), tables[number].dtype))
            elif not _shows(gradient, kept, number):
                parameters[number].grad = KeptGradient.of(kept, number, tables[number])
        self._show_stand_ins(kept)

    def apply_kept(self, loss_scale: Tensor | None, found_inf: Any) -> bool:
        """Returns whether there was a gradient."""
        return self._in_turn(self._apply_kept, loss_scale, found_inf if isinstance(found_inf, Tensor) else None)

    def _apply_kept(self, loss_scale: Tensor | None, veto: Tensor | None) -> bool:
        bank, parameters = self.bank, self.parameters()
        gradients = self._gradients(parameters)
        kept, trained = self._collect(gradients), self.trained(parameters)
        if kept.is_captured and not is_capturing(self.clock.device):
            raise RuntimeError("step() must be captured in the same graph as the backward")
        self._replicas.share_seed(bank, self.seed)
        kept.drop(trained.frozen)
        if loss_scale is not None:
            kept.unscale(loss_scale.reciprocal())
        if (terms := kept.terms()) is not None:
            tables = self._tables_of(parameters)
            self._apply(bank.checked(tables), tables, trained, terms, veto)
        self._count_step_elsewhere(kept.reach, veto)
        self._discard(parameters)
        self.times_passed_over = 0
        if self._shown is not None:
            self._shown.take_back(gradients)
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


def _shows(gradient: Tensor | None, kept: Kept, table: int) -> bool:
    return isinstance(gradient, KeptGradient) and gradient.kept is kept and gradient.table == table


class _OnDense:
    def __init__(self, updater: Updater, number: int) -> None:
        self._updater, self._number = weakref.ref(updater), number

    @uncompiled
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        """A lookup sends None to its witness."""
        updater = self._updater()
        return None if updater is None or gradient is None else updater._expect_dense(self._number, gradient)


def has_users_hook(parameters: Sequence[Tensor]) -> bool:
    return not {_OnDense}.issuperset(map(type, gradient_hooks(parameters)))

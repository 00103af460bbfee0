"""How gradients become updates.

Between a backward and `step()`, a gradient lives in the tables' `grad` alone; see `kept_gradient.py`.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from pullback.ops.embedding import replicas
from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Pullback
from pullback.ops.embedding.kept import Kept, Reach
from pullback.ops.embedding.kept_gradient import KeptGradient
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.settings import Settings
from pullback.ops.embedding.state import OptimizerState
from pullback.ops.embedding.terms import Terms, no_terms
from pullback.runtime._torch_compat import (
    after_backward,
    gradient_hooks,
    in_compiled_autograd,
    is_sole_owner,
    local_part,
    set_local_part,
    uncompiled,
    will_accumulate,
)
from pullback.runtime.dtensors import is_dtensor
from pullback.runtime.uploads import is_capturing

_TRANSIENT = ("_bank", "_lock", "_stream", "_hooks", "_settled", "on_keeping", "on_saving")


class Updater(OptimizerState):
    is_fully_sharded = False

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
        self._settled = None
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
        self.trained_states()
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
        return self.parameters()

    def sum_over_shards(self, own: Tensor) -> Tensor:
        return own

    def _take_reach(self) -> Reach:
        return Reach()

    def _hook(self, parameter: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        return parameter.register_hook(unserializable_hook(hook))

    def _expect_dense(self, number: int, gradient: Tensor) -> Tensor | None:
        """Returns what to accumulate in the gradient's place, if anything."""
        if in_compiled_autograd():  # step() finds it
            return None
        if will_accumulate(self.parameters()[number]):
            self._drop_if_zeroed()
            after_backward(functools.partial(self._keep_dense, number))
        elif not (self.is_hooked() or self.bank.ddp_size):
            raise NotImplementedError(
                "torch.autograd.grad cannot give the gradient of a table with an optimizer of pullback's, for the "
                "lookups' part would be missing. Call backward(), and read the table's grad"
            )
        return None

    def is_hooked(self) -> bool:
        """Whether hooks of a user's wait for the tables' gradient, which must then be a real tensor."""
        return any(map(has_users_hook, self.parameters()))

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

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One thread at a time, and on the GPU one stream."""
        with self._lock, torch.no_grad():
            device = self.clock.device
            if device.type != "cuda" or is_capturing(device):
                yield
                return
            stream = _stream_of(device)
            last, self._stream = self._stream or stream, stream
            if last != stream:
                stream.wait_stream(last)
            yield
            if last != stream:
                last.wait_stream(stream)  # before it reuses the memory of what it kept

    @uncompiled
    def receive(self, pullback: Pullback, is_borrowed: bool) -> None:
        """A lookup's gradient. Compiled code only lends it, and will reuse its buffer."""
        bank, reach = self.bank, self._take_reach()
        if not self.in_backward and in_compiled_autograd():
            raise NotImplementedError("compiled autograd overwrites the tables' grad, so it needs in_backward=True")
        if not (self.in_backward or will_accumulate(bank.anchor) or any(map(will_accumulate, self._witnesses()))):
            return
        if is_borrowed and not self.in_backward and self.is_hooked():
            raise RuntimeError("a table's gradient hook must be registered before its lookup is compiled")
        with self._turn():
            tables, trained = bank.tables(), [own is not None for own in self.trained_states()]
            batch, gradient = pullback
            # A few columns of a wide gradient would keep all of it alive.
            if not self.in_backward and (is_borrowed or gradient.untyped_storage().nbytes() > 2 * gradient.nbytes):
                gradient = gradient.clone(memory_format=torch.contiguous_format)
            if gradient.device != tables[0].device:
                raise RuntimeError(f"the tables moved to {tables[0].device} between a lookup and its update")
            if pullback.is_empty or not any(trained):
                terms = no_terms(bank.schema, gradient)
            else:
                terms = path_for(bank, tables).terms_of(bank, tables, Pullback(batch, gradient), trained)
            if self.in_backward:
                self._apply(terms, reach)
            elif any(trained):
                # In a list that the callback empties, so that only the terms hold their gradient.
                after_backward(functools.partial(self._keep, [terms], reach, _stream_of(gradient.device)))

    def _witnesses(self) -> list[Tensor]:
        return [own for own in self.holders() if own.requires_grad]

    @uncompiled
    def _keep(self, arrived: list[Terms], reach: Reach, stream: Any) -> None:
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream), self._turn():
            terms = arrived.pop()
            self._drop_if_zeroed()
            if (group := self._replicas.group(self.bank)) is not None:
                terms = replicas.mean_of_terms(terms, self.bank.tables()[0], group)
            elif not is_sole_owner(terms.gradient):
                terms = terms._replace(gradient=terms.gradient.clone())
            kept, trained = self._collect(), [n for n, own in enumerate(self._trained) if own is not None]
            kept.add(terms, trained, reach)
            self._show(kept, trained)
            self.on_keeping(kept)

    @uncompiled
    def _keep_dense(self, number: int) -> None:
        """A table was used directly, or its lookups gave DDP or FSDP a dense gradient."""
        with self._turn():
            if self.parameters()[number].grad is None:
                return
            kept = self._collect()
            if not self.is_hooked():  # watching a gradient must not change which rows move
                kept.mark_whole(number)
            self._show(kept, [number])
            if (group := self._replicas.group(self.bank)) is not None:
                replicas.average(kept.dense(number, lasting=True), group)
            self.on_keeping(kept)

    def kept(self) -> Kept | None:
        shown = (local_part(own.grad) for own in self.parameters())
        return next((own.kept for own in shown if isinstance(own, KeptGradient) and own.kept.belongs_to(self)), None)

    def _drop_if_zeroed(self) -> None:
        if (kept := self.kept()) is not None and kept.is_zeroed:
            self.discard_kept()

    def _collect(self) -> Kept:
        """Whatever a user or autograd has put in a `grad` replaces what was kept for that table."""
        kept, gradients = self.kept() or Kept(self), [local_part(own.grad) for own in self.parameters()]
        strays = {number: own for number, own in enumerate(gradients) if not _shows(own, kept, number)}
        dense = {
            number: own.values_of() if isinstance(own, KeptGradient) else own.detach().to_dense()
            for number, own in strays.items()
            if own is not None
        }
        kept.drop(strays)
        for number, gradient in dense.items():
            kept.set_dense(number, gradient)
        if dense:
            self._show(kept, list(dense))
        return kept

    def _show(self, kept: Kept, numbers: Sequence[int]) -> None:
        parameters, tables = self.parameters(), self.bank.tables()
        for number in numbers:
            if is_dtensor(gradient := parameters[number].grad):
                set_local_part(gradient, KeptGradient.of(kept, number, local_part(gradient), tables[number].dtype))
            elif not _shows(gradient, kept, number):
                parameters[number].grad = KeptGradient.of(kept, number, tables[number])

    def apply_kept(self, loss_scale: Tensor | None, found_inf: Any) -> bool:
        """Returns whether there was a gradient."""
        with self._turn():
            kept, states = self._collect(), self.trained_states()
            if kept.is_captured and not is_capturing(self.clock.device):
                raise RuntimeError("step() must be captured in the same graph as the backward")
            self._replicas.share_seed(self.bank, self.seed)
            kept.drop(number for number, own in enumerate(states) if own is None)
            if loss_scale is not None:
                kept.unscale(loss_scale.reciprocal())
            self._apply(kept.terms(), kept.reach, found_inf if isinstance(found_inf, Tensor) else None)
            self.discard_kept()
            self.times_passed_over = 0
            return not kept.is_empty

    @uncompiled
    def discard_kept(self) -> None:
        with self._lock:
            for holder in () if self.in_backward else self.holders():
                holder.grad = None


def _stream_of(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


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


def has_users_hook(parameter: Tensor) -> bool:
    return any(type(hook) is not _OnDense for hook in gradient_hooks(parameter))

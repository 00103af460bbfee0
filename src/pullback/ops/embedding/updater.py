"""What an optimizer holds on the tables' device, and how gradients become updates.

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
from pullback.ops.embedding.call import Pullback, Update
from pullback.ops.embedding.kept import Kept, Reach
from pullback.ops.embedding.kept_gradient import KeptGradient
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.settings import LIMITS, Settings
from pullback.ops.embedding.terms import VETO, Terms, no_terms
from pullback.runtime._torch_compat import (
    after_backward,
    in_compiled_autograd,
    is_sole_owner,
    local_part,
    set_local_part,
    uncompiled,
    will_accumulate,
)
from pullback.runtime.dtensors import is_dtensor
from pullback.runtime.random import draw_seed
from pullback.runtime.uploads import is_capturing, refuse_first_use_in_capture

_TRANSIENT = ("_bank", "_lock", "_stream", "_hooks", "_settled", "on_keeping", "on_saving")


class Updater:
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
        device = settings.on_device.device
        self.rule, self.settings = rule, settings
        self.in_backward, self.stochastic_rounding = in_backward, stochastic_rounding
        self.states: list[dict[str, Tensor]] = [{} for _ in bank.schema.names]
        self.clock = torch.zeros(2, dtype=torch.int64, device=device)
        self.seed = draw_seed(device)
        self._replicas = replicas.Replicas(not in_backward and replicated, (bank.schema, rule.name, dict(settings)))
        self._trained: list[tuple[Tensor, ...] | None] = []
        self._forget_transients()

    def _forget_transients(self) -> None:
        self._bank: Callable[[], Bank | None] = lambda: None
        self._lock = threading.RLock()
        self._stream: Any = None
        self._hooks: list[Any] = []
        self._settled: object = None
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
            last.discard_kept()
            last._unhook()
        bank.optimizer = self

    @property
    def bank(self) -> Bank:
        bank = self._bank()
        assert bank is not None
        return bank

    # Sharded tables, and those under fully_shard, differ in these.

    def parameters(self) -> list[Tensor]:
        return self.bank.tables()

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
        if not in_compiled_autograd() and will_accumulate(self.parameters()[number]):
            after_backward(functools.partial(self._keep_dense, number))
        return None

    # The optimizer's state.

    def state_shapes(self, table: Tensor) -> dict[str, torch.Size]:
        return {name: table.shape[:1] if extent == "row" else table.shape for name, extent in self.rule.states.items()}

    def allocate(self, number: int, table: Tensor) -> None:
        dtype = torch.promote_types(table.dtype, torch.float32)
        shapes = self.state_shapes(table)
        self.states[number].update({name: table.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()})

    def trained_states(self) -> list[tuple[Tensor, ...] | None]:
        """Each table's states, or None if it is frozen."""
        parameters = self.parameters()
        if self._situation(parameters) != self._settled:
            self._settle(parameters)
            self._settled, names = self._situation(parameters), self.rule.states
            self._trained = [
                tuple(states[name] for name in names) if parameter.requires_grad else None
                for parameter, states in zip(parameters, self.states, strict=True)
            ]
        return self._trained

    def _situation(self, parameters: Sequence[Tensor]) -> object:
        addresses = [(id(state), state.data_ptr()) for states in self.states for state in states.values()]
        first = parameters[0]
        return first.device, first.dtype, [(id(own), own.requires_grad) for own in parameters], addresses

    def _settle(self, parameters: Sequence[Tensor]) -> None:
        """States are made when first needed, and follow the tables. A user may also have replaced one."""
        device, dtype = parameters[0].device, torch.promote_types(parameters[0].dtype, torch.float32)
        refuse_first_use_in_capture(device)
        self.clock, self.seed = self.clock.to(device), self.seed.to(device)
        self.settings.on_device = self.settings.on_device.to(device)
        for number, (table, states) in enumerate(zip(self.bank.tables(), self.states, strict=True)):
            if parameters[number].requires_grad and not states:
                self.allocate(number, table)
            for name, shape in self.state_shapes(table).items() if states else ():
                if states[name].shape != shape:
                    raise ValueError(
                        f"state {name!r} must have shape {list(shape)}, but has {list(states[name].shape)}"
                    )
                states[name] = states[name].to(device, dtype).contiguous()
        self.settings["params"] = list(parameters)  # where GradScaler looks
        self._unhook()
        for number, parameter in enumerate(parameters):
            if parameter.requires_grad and not self.in_backward:
                self._hooks.append(self._hook(parameter, functools.partial(_on_dense, weakref.ref(self), number)))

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
            kept.mark_whole(number)
            self._show(kept, [number])
            if (group := self._replicas.group(self.bank)) is not None:
                replicas.average(kept.dense(number, lasting=True), group)
            self.on_keeping(kept)

    def kept(self) -> Kept | None:
        shown = (local_part(own.grad) for own in self.parameters())
        return next((own.kept for own in shown if isinstance(own, KeptGradient) and own.kept.belongs_to(self)), None)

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

    def apply_kept(self, loss_scale: Tensor | None, found_inf: Any) -> None:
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

    @uncompiled
    def discard_kept(self) -> None:
        with self._lock:
            for holder in () if self.in_backward else self.holders():
                holder.grad = None

    def _apply(self, terms: Terms | None, reach: Reach, veto: Tensor | None = None) -> None:
        if terms is not None and len(terms.keys):
            bank, tables, settings = self.bank, self.bank.tables(), self.settings
            if veto is not None:
                terms = terms._replace(keys=terms.keys.masked_fill(veto.reshape(()) != 0, VETO))
            if is_capturing(self.clock.device):
                settings.absent_from_graphs |= {name for name in LIMITS if settings[name] is None}
            values, limits = settings.numbers()[len(LIMITS) :], (settings[name] for name in LIMITS)
            on_device = settings.on_device, self.clock, self.seed
            update = Update._make((self.rule, self._trained, values, *limits, *on_device, self.stochastic_rounding))
            path_for(bank, tables).update_tables(bank, tables, terms, update)
            changed = [table for table, own in zip(tables, self._trained, strict=True) if own is not None]
            torch.autograd.graph.increment_version(changed)  # so that autograd notices if it had saved one
        if reach.anywhere and not reach.here:  # all rows share one step count
            self.clock[:1] += 1 if veto is None else veto.reshape(1) == 0


def _stream_of(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _shows(gradient: Tensor | None, kept: Kept, table: int) -> bool:
    return isinstance(gradient, KeptGradient) and gradient.kept is kept and gradient.table == table


@uncompiled
def _on_dense(reference: "weakref.ref[Updater]", number: int, gradient: Tensor | None) -> Tensor | None:
    """A lookup sends None to its witness."""
    updater = reference()
    return None if updater is None or gradient is None else updater._expect_dense(number, gradient)

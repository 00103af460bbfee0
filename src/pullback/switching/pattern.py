"""Recognises matmul, add, softmax, dropout, matmul, one call of torch's at a time.

The first matmul gives a `Deferred` tensor, each later step adds to its `Scores`, and the last matmul is one call of
`pullback.attention`. Any other use computes the steps so far, as the model wrote them.
"""

import functools
import re
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.runtime import _torch_compat as compat
from pullback.runtime.trees import leaves
from pullback.switching import frames, gains, rules
from pullback.switching.deferred import Deferred, Step, computed, defer
from pullback.switching.gather import GATHERS, shared_gather
from pullback.switching.layer import ENTRY, Catching, Layer, Verdict

KEEPS_WEIGHTS = "it keeps, returns or reuses its scores or weights, and our kernels store none"
HEEDS_GRAD_MODE = "it has dropout and heeds grad mode, so a reentrant checkpoint might not repeat it"
_WATCHED = {*rules.STARTS, *GATHERS}


class Following(Catching):
    """One call of a layer that may write attention out."""

    def __init__(
        self, layer: Layer, refusal: str | None, drops_weights: bool, heeds_grad_mode: bool, dead_ends: frozenset[int]
    ) -> None:
        super().__init__(layer)
        self.refusal = refusal  # why written-out attention must stay as it is
        self.drops_weights = drops_weights  # whether its callers ignore the weights that it returns
        self._heeds_grad_mode = heeds_grad_mode
        self.steps: list[weakref.ref[Step]] = []
        self.is_running, self.has_refused = True, False
        self._last_use, self._has_blamed = "", False
        self._dead_ends, self._starts = set(dead_ends), 0

    @compat.compiled_only_inline
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs or func in _WATCHED or func in self.layer.handlers or _is_in_place(func)):
            return func(*args)
        kwargs = kwargs or {}
        if self.steps and (target := _written_by(func, args, kwargs)) is not None and type(target) is not Deferred:
            self._before_writing(target)
        if func in rules.STARTS:
            self._starts += 1
            if self._starts not in self._dead_ends and (scores := _ask(rules.STARTS[func], self, args, kwargs)):
                result = defer(self, scores, func, args, kwargs)
                if scores.q is not None:
                    result.step.number = self._starts
                    self._dead_ends.add(self._starts)  # until `attend`
                return result
        if func in GATHERS and self._dead_ends:  # scores are waiting, so the call is large enough
            self._last_use = "gather"
            if (gathered := _ask(shared_gather, None, args, kwargs)) is not None:
                return gathered
        return super().__torch_function__(func, types, args, kwargs)

    def continued(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call that has a deferred argument, or None if that must be computed."""
        given, self._last_use = args[0] if args else None, getattr(func, "__name__", "")
        if isinstance(given, Deferred) and given.step.is_spent:
            return self._reshaped_weights(func, args, kwargs)
        if func in rules.ENDS and self.is_running:
            return _ask(rules.ENDS[func], self, args, kwargs)
        in_place = _written_by(func, args, kwargs) is not None
        pure = rules.PURE.get(func, func)
        own = {name: value for name, value in kwargs.items() if name != "inplace"}
        may_write = isinstance(given, Deferred) and not given.has_alias
        scores = (
            _ask(rules.STEPS[pure], None, args, own) if (may_write or not in_place) and pure in rules.STEPS else None
        )
        if scores and scores.dropout and self._heeds_grad_mode:
            self.has_refused = not self.layer.takes(HEEDS_GRAD_MODE)
        elif scores:
            if scores is rules.scores_of(given):
                return given
            scores = scores._replace(dtype=given.dtype) if in_place and given is not None else scores
            result = defer(self, scores, pure, args, own, in_place)
            if pure in rules.VIEWS and isinstance(given, Deferred):
                given.has_alias = result.has_alias = True
            return result
        if in_place:
            self._compute_all()
        return None

    def may_defer(self, q: Tensor, shape: tuple[int, ...]) -> bool:
        refusal = self.refusal or gains.why_attention_loses(q, shape, "written out", self.layer.always)
        if refusal is not None and not self.has_refused:  # later matmuls give no scores
            self.has_refused = not self.layer.takes(refusal)
        return refusal is None

    def attend(self, weights: Any, v: Any) -> Tensor | None:
        scores = rules.scores_of(weights)
        if scores is None or not scores.is_softmaxed or not gains.are_plain(v) or not 2 <= v.ndim <= len(scores.shape):
            return None
        dtype = gains.computed_dtype(v)
        if v.shape[-2] != scores.shape[-1] or dtype != gains.computed_dtype(weights) or scores.axes() is None:
            return None
        if not scores._replace(shape=(*scores.leading, *v.shape[-2:])).fits(v):
            return None
        if not self.layer.takes(KEEPS_WEIGHTS if self._is_needed_later(weights.step) else None):
            self.has_refused = True
            return None
        out: Tensor | None = self.attempt(
            "written-out attention", scores.times, rules.expanded(v, scores.leading), dtype
        )
        self.note_dropout(out is not None and scores.dropout > 0)
        if out is None:
            self.has_refused = True
        else:
            for step in weights.step.chain():
                step.is_spent = True
                self._dead_ends.discard(step.number)
        return out

    def note_read(self, step: Step) -> None:
        layer: Any = self.layer
        if step.is_spent:
            # A reentrant checkpoint sends gradients of zero into all that it returns.
            layer.weights_are_read |= compat.backward_number() < 0
        elif step.is_attention and not (self.has_refused or self._has_blamed):
            self._has_blamed = True
            step_name = self._last_use.strip("_") or "TorchScript"
            layer.takes(f"its scores or weights go through a step that our kernels lack ({step_name})")

    def finish(self, result: Any) -> Any:
        """Only weights that nobody is expected to read leave a layer uncomputed. Their sources may change later."""
        self.is_running = False
        results = result if type(result) is tuple else (result,)
        returned = [own.step for own in results if type(own) is Deferred and own.step.is_spent]
        spared = set().union(*(step.chain() for step in returned if self.drops_weights))
        for reference in self.steps:
            if (step := reference()) is not None and step not in spared and step.is_held:
                step.value()
        attributes = vars(self.layer.module) if self.steps else {}
        attributes.update({name: computed(own) for name, own in attributes.items() if type(own) is Deferred})

        def settled(own: Any) -> Any:
            return own if type(own) is Deferred and own.step in spared else computed(own)

        return tuple(map(settled, result)) if type(result) is tuple else settled(result)

    def verdict(self) -> Verdict:
        return Verdict(self.has_moved, frozenset(self._dead_ends))

    def _is_needed_later(self, last: Step) -> bool:
        """Weights that are computed after the kernel would miss its dropout, and hooks on them would not fire."""
        chain = last.chain()

        def is_in_chain(value: Any) -> bool:
            return type(value) is Deferred and value.step in chain

        if any(map(is_in_chain, vars(self.layer.module).values())):
            return True
        for frame in frames.frames_within(ENTRY):
            uses = frames.later_uses(frame, is_in_chain)
            if frame.f_code is F.multi_head_attention_forward.__code__:  # it averages them first
                uses = {"returned"}
            if "other" in uses or (uses and not self.drops_weights):
                return True
        return False

    def _reshaped_weights(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Models average and reshape the weights that they return, whether or not anyone wants them."""
        weights = args[0]
        if (
            weights.step.has_grad != torch.is_grad_enabled()
            or weights.step.scores is None
            or not (func in rules.VIEWS or func in rules.OF_WEIGHTS)
        ):
            return None
        if any(isinstance(own, Tensor) for own in leaves((args[1:], kwargs))):
            return None
        result = defer(self, rules.outline_of(func, weights.step.scores, args[1:], kwargs), func, args, kwargs)
        result.step.is_spent = True
        return result

    def _before_writing(self, target: Any) -> None:
        steps = [step for own in self.steps if (step := own()) is not None and step.scores is not None]
        sources = [source for step in steps for source in step.sources]
        if any(compat.are_aliases(own, source) for own in leaves(target) if gains.are_plain(own) for source in sources):
            self._compute_all()

    def _compute_all(self) -> None:
        for own in self.steps:
            if (step := own()) is not None:
                step.value()


def _ask(rule: Any, mode: Following | None, args: Any, kwargs: Any) -> Any:
    """A rule's signature lists the ways of calling that it knows."""
    try:
        return rule(*args, **kwargs) if mode is None else rule(mode, *args, **kwargs)
    except TypeError:
        return None


def _written_by(func: Any, args: Any, kwargs: Any) -> Any:
    if "out" in kwargs:
        return kwargs["out"]
    return args[0] if args and (kwargs.get("inplace") or _is_in_place(func)) else None


@functools.lru_cache(maxsize=1024)
def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return bool(re.fullmatch(r".*[^_]_|__(setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow|and|or|xor))__", name))

"""`pullback.accelerate`, and its report."""

import re
from collections.abc import Callable, Iterable, Mapping

from torch import nn

from pullback.compat._transformers_switch import switch_interface
from pullback.runtime.checks import as_flag
from pullback.switching.attention import Attention, attention_modules
from pullback.switching.convolutions import convolution_layers, is_torchs_convolution, kind_of
from pullback.switching.layer import Layer, check_model, layer_of

_NOT_RUN = "its forward has not yet run, or only under torch.compile"
_NO_CALL = "it made no call that our kernels serve"
_ORDINARY_CONVOLUTION = "torch is as fast for this kind of convolution"


class Acceleration:
    """What `accelerate` did to a model. It prints as a report of the calls so far, so run a step first."""

    def __init__(self, layers: Mapping[str, Layer], left: Mapping[str, str], undoings: Iterable[Callable[[], None]]):
        self._layers = {name: layer for name, layer in layers.items() if layer.is_listed}
        self._left, self._undoings = dict(left), list(undoings)

    @property
    def moved(self) -> dict[str, str]:
        """Each layer that has run on our kernels, and what of it."""
        return {name: layer.moved for name, layer in self._layers.items() if layer.moved}

    @property
    def stayed(self) -> dict[str, str]:
        """Each other attention or convolution layer, and why it has not."""
        waiting = {name: layer for name, layer in self._layers.items() if not layer.moved}
        return {
            name: own.stayed or (_NO_CALL if own.has_run else _NOT_RUN) for name, own in waiting.items()
        } | self._left

    def undo(self) -> None:
        """Give the model back to torch."""
        while self._undoings:
            self._undoings.pop()()
        self._layers, self._left = {}, {}

    def __repr__(self) -> str:
        unseen = {name: note for name, note in self.stayed.items() if note == _NOT_RUN}
        stayed = {name: note for name, note in self.stayed.items() if name not in unseen}
        lines = []
        for title, notes in (("On pullback's kernels", self.moved), ("With torch", stayed), ("Not counted", unseen)):
            lines += [f"{title}: {_layers(len(notes))}"] * bool(notes)
            for note in dict.fromkeys(notes.values()):
                names = [name for name, own in notes.items() if own == note]
                lines += [f"  {note} ({_layers(len(names))})", *(f"    {own}" for own in _abridged(names))]
        return "\n".join(lines) or "No layer is switched."


def accelerate(model: nn.Module, *, always: bool = False) -> Acceleration:
    """Run the attention and convolutions of `model` on our kernels, wherever that is faster. It works in place.

    Each call chooses by its device, dtype and shape, and what we cannot do stays with torch. Classes, parameters,
    hooks, state dicts and other models are untouched.

    Args:
        always: Also take the calls that torch would serve as fast or faster, such as small ones and those in float32.

    Returns:
        A report, with `moved`, `stayed` and `undo()`.
    """
    check_model(model)
    always = as_flag("always", always)
    found = dict(convolution_layers(model, always))
    found |= {name: Attention(module, always) for name, module in attention_modules(model)}
    through_interface, undoings = switch_interface(model, always)
    found |= through_interface
    convolutions = (name for name, own in model.named_modules() if is_torchs_convolution(own) and not kind_of(own))
    left = dict.fromkeys(convolutions, _ORDINARY_CONVOLUTION)

    for layer in found.values():
        if (earlier := layer_of(layer.module)) is not None:
            earlier.detach()
        layer.attach()
    return Acceleration(found, left, [*undoings, *(layer.detach for layer in found.values())])


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


def _abridged(names: list[str], most: int = 4) -> list[str]:
    """Names that differ only in their numbers share a line."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    lines = [pattern if len(own) > 1 else own[0] or "the model itself" for pattern, own in alike.items()]
    return lines[:most] + ["..."] * (len(lines) > most)

"""`accelerate` for those of transformers' models that can take `attn_implementation="pullback"`.

That interface shows us masks and biases before they are merged. Other models are switched as any module is.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from pullback.compat import transformers as interface
from pullback.compat._transformers_layer import InterfaceLayer, eager_function_of
from pullback.switching.attention import INTERFACE
from pullback.switching.code import names_used_by

# A model that passes these merges them into its mask only under transformers' own implementations.
_INDEXERS = {"indices", "block_indices"}
_EARLIER = "_pullback_earlier_implementations"


def switch_interface(model: nn.Module, always: bool) -> tuple[dict[str, InterfaceLayer], list[Callable[[], None]]]:
    """Returns the layers to attach, and what switches the configs back."""
    layers: dict[str, InterfaceLayer] = {}
    undoings: list[Callable[[], None]] = []
    for prefix, part in _outermost_models(model):
        for own in part.modules():
            _switch_back(own)
        users = {name: own for name, own in part.named_modules(prefix=prefix) if INTERFACE in names_used_by(own)}
        if users and all(map(_can_hand_back, users.values())) and _can_switch(part):
            layers |= {name: InterfaceLayer(own, always, _implementation_of(own.config)) for name, own in users.items()}
            _switch(model, part)
            undoings.append(functools.partial(_undo, weakref.ref(part)))
    return layers, undoings


def _outermost_models(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each is switched whole or not at all, because one part may make the masks of another."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return
    if isinstance(module, library.PreTrainedModel):
        yield name, module
        return
    for own, child in module.named_children():
        yield from _outermost_models(child, f"{name}.{own}" if name else own)


def _can_switch(model: Any) -> bool:
    from transformers import PreTrainedModel

    is_served = all(interface.can_serve(own, isinstance(own, PreTrainedModel)) for own in model.modules())
    configs = [own for *_, own in _configs(model)]
    is_free = all(_implementation_of(own) in ("eager", "sdpa", "pullback") for own in configs)
    return is_served and is_free and not any(own.output_attentions for own in configs)  # which needs "eager"


def _can_hand_back(module: Any) -> bool:
    has_indexer = not _INDEXERS.isdisjoint(names_used_by(module))
    return hasattr(module, "config") and eager_function_of(module) is not None and not has_indexer


def _implementation_of(config: Any) -> str:
    return config._attn_implementation or "eager"


def _configs(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each one that a module holds, and under which name."""
    from transformers import PreTrainedConfig

    for module in model.modules():
        yield from ((module, name, own) for name, own in vars(module).items() if isinstance(own, PreTrainedConfig))


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _with_parts(part)


def _switch(model: nn.Module, part: Any) -> None:
    """On copies of the configs, since other models may have been built from the same ones."""
    interface.register()
    _leave_for_continuous_batching()
    copies: dict[int, Any] = {}
    configs = {id(own): own for *_, held in _configs(part) for own in _with_parts(copy.deepcopy(held, copies))}
    for module, name, held in list(_configs(model)):
        vars(module)[name] = copies.get(id(held), held)
    vars(part)[_EARLIER] = [(own, own._attn_implementation) for own in configs.values()]
    for config in configs.values():
        config._attn_implementation_internal = "pullback"


def _switch_back(part: Any) -> None:
    for config, earlier in vars(part).pop(_EARLIER, ()):
        if config._attn_implementation == "pullback":
            config._attn_implementation_internal = earlier


def _undo(part: "weakref.ref[nn.Module]") -> None:
    if (own := part()) is not None:
        _switch_back(own)


@functools.cache
def _leave_for_continuous_batching() -> None:
    """It has attention of its own, and refuses an implementation that it does not know."""
    from transformers.generation.continuous_batching import ContinuousMixin

    start = ContinuousMixin.init_continuous_batching

    @functools.wraps(start)
    def start_unswitched(model: Any, *args: Any, **kwargs: Any) -> Any:
        for part in model.modules():
            _switch_back(part)
        return start(model, *args, **kwargs)

    ContinuousMixin.init_continuous_batching = start_unswitched

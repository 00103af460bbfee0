"""Optimizers as rules for one row, by name. These are the PyTorch twins of those in `triton/rules.py`.

    rule(w, g, state, settings, step, width) -> (w, state)

`w` and `g` are `[rows, width]`: some rows, and their summed gradients. `state` holds a `[rows, width]` or `[rows, 1]`
tensor for each of the rule's states. `step` counts updates from 1.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

State = Sequence[Tensor]
Settings = Sequence[float]
Result = tuple[Tensor, State]
Twin = Callable[[Tensor, Tensor, State, Settings, int, int], Result]
Extent = Literal["element", "row"]


class Rule(NamedTuple):
    name: str
    twin: Twin
    settings: tuple[str, ...]
    states: Mapping[str, Extent]
    kernel: Any = None  # None for a built-in rule, which is found by name in `triton/rules.py`


RULES: dict[str, Rule] = {}


def _rule(*settings: str, **states: Extent) -> Callable[[Twin], Twin]:
    def register(twin: Twin) -> Twin:
        RULES[twin.__name__] = Rule(twin.__name__, twin, settings, states)
        return twin

    return register


def _mean_square(x: Tensor) -> Tensor:
    return x.square().mean(1, keepdim=True)


def norm(x: Tensor) -> Tensor:
    return x.square().sum(1, keepdim=True).sqrt()


@_rule("lr")
def sgd(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    (lr,) = settings
    return w - lr * g, state


@_rule("lr", "weight_decay")
def sgd_l2(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, decay = settings
    return w - lr * (g + decay * w), state


@_rule("lr", "momentum", "dampening", "weight_decay", momentum_buffer="element")
def sgd_momentum(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, momentum, dampening, decay = settings
    velocity = momentum * state[0] + (1 if step == 1 or momentum == 0 else 1 - dampening) * (g + decay * w)
    return w - lr * velocity, (velocity,)


@_rule("lr", "momentum", "weight_decay", momentum_buffer="element")
def sgd_nesterov(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, momentum, decay = settings
    g = g + decay * w
    velocity = momentum * state[0] + g
    return w - lr * (g + momentum * velocity), (velocity,)


@_rule("lr", "eps", sum="element")
def adagrad(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, eps = settings
    total = state[0] + g * g
    return w - lr * g / (total.sqrt() + eps), (total,)


@_rule("lr", "eps", "weight_decay", sum="row")
def row_wise_adagrad(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, eps, decay = settings
    g = g + decay * w
    total = state[0] + _mean_square(g)
    return w - lr / (total.sqrt() + eps) * g, (total,)


@_rule("lr", "eps", "weight_decay", sum="row")
def row_wise_adagrad_decoupled(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, eps, decay = settings
    total = state[0] + _mean_square(g)
    return (1 - lr * decay) * w - lr / (total.sqrt() + eps) * g, (total,)


def _adam_step(
    w: Tensor, g: Tensor, square: Tensor, state: State, settings: Settings, step: int, trust_ratio: bool
) -> Result:
    lr, beta1, beta2, eps, decay = settings
    mean = beta1 * state[0] + (1 - beta1) * g
    variance = beta2 * state[1] + (1 - beta2) * square
    direction = mean / (1 - beta1**step) / ((variance / (1 - beta2**step)).sqrt() + eps) + decay * w
    if trust_ratio:
        size, length = norm(w), norm(direction)
        direction = direction * torch.where((size == 0) | (length == 0), 1, size / length)
    return w - lr * direction, (mean, variance)


_ADAM = ("lr", "betas", "eps", "weight_decay")
# State dicts hold these names. Without "_l2", the decay is decoupled.


@_rule(*_ADAM, exp_avg="element", exp_avg_sq="element")
def adam(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return _adam_step(w, g, g * g, state, settings, step, trust_ratio=False)


@_rule(*_ADAM, exp_avg="element", exp_avg_sq="row")
def partial_row_wise_adam(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return _adam_step(w, g, _mean_square(g), state, settings, step, trust_ratio=False)


def _with_l2(rule: Twin, w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return rule(w, g + settings[4] * w, state, (*settings[:4], 0.0), step, width)


@_rule(*_ADAM, exp_avg="element", exp_avg_sq="element")
def adam_l2(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return _with_l2(adam, w, g, state, settings, step, width)


@_rule(*_ADAM, exp_avg="element", exp_avg_sq="row")
def partial_row_wise_adam_l2(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return _with_l2(partial_row_wise_adam, w, g, state, settings, step, width)


@_rule(*_ADAM, exp_avg="element", exp_avg_sq="element")
def lamb(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return _adam_step(w, g, g * g, state, settings, step, trust_ratio=True)


@_rule(*_ADAM, exp_avg="element", exp_avg_sq="row")
def partial_row_wise_lamb(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    return _adam_step(w, g, _mean_square(g), state, settings, step, trust_ratio=True)


@_rule("lr", "momentum", "eta", "weight_decay", momentum_buffer="element")
def lars(w: Tensor, g: Tensor, state: State, settings: Settings, step: int, width: int) -> Result:
    lr, momentum, eta, decay = settings
    size = norm(w)
    bound = norm(g) + decay * size
    velocity = momentum * state[0] + torch.where(bound == 0, 0, lr * eta * size / bound) * (g + decay * w)
    return w - velocity, (velocity,)

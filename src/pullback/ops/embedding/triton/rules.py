"""The built-in optimizers of `../rules.py`, in Triton. `w`, `g` and the states are padded with zeros past `width`."""

import triton
import triton.language as tl


@triton.jit
def _mean_square(x: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(x * x, 1, keep_dims=True) / width


@triton.jit
def norm(x: tl.tensor, width: tl.tensor) -> tl.tensor:
    x = tl.where(tl.arange(0, x.shape[1])[None, :] < width, x, 0.0)  # with eps = 0, the padding may hold 0 / 0
    return tl.sqrt(tl.sum(x * x, 1, keep_dims=True))


@triton.jit
def _one_minus_power(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    x = step * tl.log(beta)
    # Near zero, 1 - exp(x) loses most of its digits.
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return tl.where(x > -0.1, series, 1 - tl.exp(x))


@triton.jit
def sgd(w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor) -> tl.tuple:
    return w - settings[0] * g, state


@triton.jit
def sgd_l2(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, decay = settings
    return w - lr * (g + decay * w), state


@triton.jit
def sgd_momentum(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, momentum, dampening, decay = settings
    velocity = momentum * state[0] + tl.where((step == 1) | (momentum == 0), 1.0, 1 - dampening) * (g + decay * w)
    return w - lr * velocity, (velocity,)


@triton.jit
def sgd_nesterov(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, momentum, decay = settings
    g += decay * w
    velocity = momentum * state[0] + g
    return w - lr * (g + momentum * velocity), (velocity,)


@triton.jit
def adagrad(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, eps = settings
    total = state[0] + g * g
    return w - lr * g / (tl.sqrt(total) + eps), (total,)


@triton.jit
def row_wise_adagrad(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, eps, decay = settings
    g += decay * w
    total = state[0] + _mean_square(g, width)
    return w - lr / (tl.sqrt(total) + eps) * g, (total,)


@triton.jit
def row_wise_adagrad_decoupled(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, eps, decay = settings
    total = state[0] + _mean_square(g, width)
    return (1 - lr * decay) * w - lr / (tl.sqrt(total) + eps) * g, (total,)


@triton.jit
def _adam_step(
    w: tl.tensor,
    g: tl.tensor,
    square: tl.tensor,
    state: tl.tuple,
    settings: tl.tuple,
    step: tl.tensor,
    width: tl.tensor,
    TRUST_RATIO: tl.constexpr,
) -> tl.tuple:
    lr, beta1, beta2, eps, decay = settings
    mean = beta1 * state[0] + (1 - beta1) * g
    variance = beta2 * state[1] + (1 - beta2) * square
    deviation = tl.sqrt(variance / _one_minus_power(beta2, step))
    direction = mean / _one_minus_power(beta1, step) / (deviation + eps) + decay * w
    if TRUST_RATIO:
        size, length = norm(w, width), norm(direction, width)
        direction *= tl.where((size == 0) | (length == 0), 1.0, size / length)
    return w - lr * direction, (mean, variance)


@triton.jit
def adam(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    return _adam_step(w, g, g * g, state, settings, step, width, TRUST_RATIO=False)


@triton.jit
def partial_row_wise_adam(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    return _adam_step(w, g, _mean_square(g, width), state, settings, step, width, TRUST_RATIO=False)


@triton.jit
def adam_l2(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, beta1, beta2, eps, decay = settings
    return adam(w, g + decay * w, state, (lr, beta1, beta2, eps, 0.0), step, width)


@triton.jit
def partial_row_wise_adam_l2(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, beta1, beta2, eps, decay = settings
    return partial_row_wise_adam(w, g + decay * w, state, (lr, beta1, beta2, eps, 0.0), step, width)


@triton.jit
def lamb(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    return _adam_step(w, g, g * g, state, settings, step, width, TRUST_RATIO=True)


@triton.jit
def partial_row_wise_lamb(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    return _adam_step(w, g, _mean_square(g, width), state, settings, step, width, TRUST_RATIO=True)


@triton.jit
def lars(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tuple, step: tl.tensor, width: tl.tensor
) -> tl.tuple:
    lr, momentum, eta, decay = settings
    size = norm(w, width)
    bound = norm(g, width) + decay * size
    velocity = momentum * state[0] + tl.where(bound == 0, 0.0, lr * eta * size / bound) * (g + decay * w)
    return w - velocity, (velocity,)

"""The built-in optimizers. `g` is a row's summed gradient, and means and norms run over the row.

Each also takes the keywords of `FusedOptimizer`: `in_backward`, `max_gradient`, `max_norm`, `stochastic_rounding`
and `replicated`.
"""

from collections.abc import Iterable
from typing import Any

from pullback.nn import EmbeddingTables
from pullback.optim._fused import FusedOptimizer
from pullback.runtime.checks import as_flag, as_number


def _not_negative(**settings: float) -> dict[str, Any]:
    for name, value in settings.items():
        if not as_number(name, value) >= 0:
            raise ValueError(f"{name} must be at least 0, but got {value}")
    return settings


class SGD(FusedOptimizer):
    """`w -= lr * g`"""

    def __init__(self, tables: EmbeddingTables, lr: float = 0.01, **options: Any) -> None:
        super().__init__(tables, "sgd", **_not_negative(lr=lr), **options)


class Adagrad(FusedOptimizer):
    """`sum += g * g`, then `w -= lr * g / (sqrt(sum) + eps)`."""

    def __init__(self, tables: EmbeddingTables, lr: float = 0.01, *, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(tables, "adagrad", **_not_negative(lr=lr, eps=eps), **options)


class RowWiseAdagrad(FusedOptimizer):
    """Adagrad with one sum a row, fed `mean(g * g)`.

    Weight decay adds `weight_decay * w` to `g`. If it is decoupled, it multiplies `w` by `1 - lr * weight_decay`.
    """

    def __init__(
        self,
        tables: EmbeddingTables,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        rule = "row_wise_adagrad" + "_decoupled" * as_flag("decoupled_weight_decay", decoupled_weight_decay)
        super().__init__(tables, rule, **_not_negative(lr=lr, eps=eps, weight_decay=weight_decay), **options)


class _AdamLike(FusedOptimizer):
    _rule: str

    def __init__(
        self,
        tables: EmbeddingTables,
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        pair = tuple(as_number("each of betas", beta) for beta in betas) if isinstance(betas, Iterable) else ()
        if len(pair) != 2 or not all(0 <= beta < 1 for beta in pair):
            raise ValueError(f"betas must be two numbers in [0, 1), but got {betas}")
        settings = _not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        super().__init__(tables, self._rule, betas=pair, **settings, **options)


class Adam(_AdamLike):
    """`w -= lr * m_hat / (sqrt(v_hat) + eps)`. All rows share one step count.

    Weight decay adds `weight_decay * w` to `g`. If it is decoupled, it multiplies `w` by `1 - lr * weight_decay`.
    As in torch, a state dict brings back the kind of decay with which it was saved.
    """

    _resumes = ("adam_l2", "adam")

    def __init__(
        self, tables: EmbeddingTables, lr: float = 0.001, *, decoupled_weight_decay: bool = False, **options: Any
    ) -> None:
        self._rule = self._resumes[as_flag("decoupled_weight_decay", decoupled_weight_decay)]
        super().__init__(tables, lr, **options)


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    def __init__(
        self, tables: EmbeddingTables, lr: float = 0.001, *, weight_decay: float = 0.01, **options: Any
    ) -> None:
        super().__init__(tables, lr, weight_decay=weight_decay, decoupled_weight_decay=True, **options)


class PartialRowWiseAdam(Adam):
    """Adam with one `v` a row, fed `mean(g * g)`."""

    _resumes = ("partial_row_wise_adam_l2", "partial_row_wise_adam")


class LAMB(_AdamLike):
    """`w -= lr * norm(w) / norm(u) * u` with `u = m_hat / (sqrt(v_hat) + eps) + weight_decay * w`.

    The ratio is 1 if a norm is 0.
    """

    _rule = "lamb"


class PartialRowWiseLAMB(_AdamLike):
    """LAMB with one `v` a row, fed `mean(g * g)`."""

    _rule = "partial_row_wise_lamb"


class LARS(FusedOptimizer):
    """`m = momentum * m + r * (g + weight_decay * w)`, then `w -= m`.

    `r = lr * eta * norm(w) / (norm(g) + weight_decay * norm(w))`, or 0 if that divides by 0.
    """

    def __init__(
        self,
        tables: EmbeddingTables,
        lr: float = 0.01,
        *,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        settings = _not_negative(lr=lr, momentum=momentum, eta=eta, weight_decay=weight_decay)
        super().__init__(tables, "lars", **settings, **options)

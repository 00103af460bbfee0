"""The built-in optimizers. `g` is a row's summed gradient, and means and norms run over the row.

Each also takes the keywords of `FusedOptimizer`: `groups`, `in_backward`, `max_gradient`, `max_norm`,
`stochastic_rounding` and `replicated`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from pullback.nn._table_module import TableModule
from pullback.ops.embedding.rules import RULES
from pullback.optim._fused import FusedOptimizer
from pullback.optim._groups import check_groups
from pullback.optim._state import INITIAL_STATE
from pullback.runtime.checks import as_flag, as_number

_NOT_NEGATIVE = ("lr", "eps", "eta", "momentum", "dampening", "weight_decay", INITIAL_STATE)


class _BuiltIn(FusedOptimizer):
    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        for name in _NOT_NEGATIVE:
            if not as_number(name, settings.get(name, 0)) >= 0:
                raise ValueError(f"{name} must be at least 0, but got {settings[name]}")
        if "betas" in settings:
            _checked_betas(settings["betas"])


def _checked_betas(betas: object) -> tuple[float, ...]:
    pair = tuple(as_number("each of betas", beta) for beta in betas) if isinstance(betas, Iterable) else ()
    if len(pair) != 2 or not all(0 <= beta < 1 for beta in pair):
        raise ValueError(f"betas must be two numbers in [0, 1), but got {betas}")
    return pair


class SGD(_BuiltIn):
    """`w -= lr * g`, with torch's weight decay and momentum. It has those settings only if they are given."""

    def __init__(
        self,
        tables: TableModule,
        lr: float = 0.01,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        settings: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
        }
        self._check_settings(settings)
        used = {name for name, value in settings.items() if value}.union(*check_groups(options.get("groups")))
        if as_flag("nesterov", nesterov) and ("momentum" not in used or "dampening" in used):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        rule = "sgd_l2" if "weight_decay" in used else "sgd"
        if "momentum" in used:
            rule = "sgd_nesterov" if nesterov else "sgd_momentum"
        super().__init__(tables, rule, **{name: settings[name] for name in RULES[rule].settings}, **options)


class Adagrad(_BuiltIn):
    """`sum += g * g`, then `w -= lr * g / (sqrt(sum) + eps)`. The sum starts at `initial_accumulator_value`."""

    _own_settings = (INITIAL_STATE,)

    def __init__(
        self,
        tables: TableModule,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        initial_accumulator_value: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            tables, "adagrad", lr=lr, eps=eps, initial_accumulator_value=initial_accumulator_value, **options
        )


class RowWiseAdagrad(_BuiltIn):
    """Adagrad with one sum a row, fed `mean(g * g)`.

    Weight decay adds `weight_decay * w` to `g`. If it is decoupled, it multiplies `w` by `1 - lr * weight_decay`.
    """

    _own_settings = (INITIAL_STATE,)

    def __init__(
        self,
        tables: TableModule,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        initial_accumulator_value: float = 0.0,
        **options: Any,
    ) -> None:
        rule = "row_wise_adagrad" + "_decoupled" * as_flag("decoupled_weight_decay", decoupled_weight_decay)
        options[INITIAL_STATE] = initial_accumulator_value
        super().__init__(tables, rule, lr=lr, eps=eps, weight_decay=weight_decay, **options)


class _AdamLike(_BuiltIn):
    _rule: str

    def __init__(
        self,
        tables: TableModule,
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        pair = _checked_betas(betas)
        super().__init__(tables, self._rule, betas=pair, lr=lr, eps=eps, weight_decay=weight_decay, **options)


class Adam(_AdamLike):
    """`w -= lr * m_hat / (sqrt(v_hat) + eps)`. All rows share one step count.

    Weight decay adds `weight_decay * w` to `g`. If it is decoupled, it multiplies `w` by `1 - lr * weight_decay`.
    As in torch, a state dict brings back the kind of decay with which it was saved.
    """

    _resumes = ("adam_l2", "adam")

    def __init__(
        self, tables: TableModule, lr: float = 0.001, *, decoupled_weight_decay: bool = False, **options: Any
    ) -> None:
        self._rule = self._resumes[as_flag("decoupled_weight_decay", decoupled_weight_decay)]
        super().__init__(tables, lr, **options)


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    def __init__(self, tables: TableModule, lr: float = 0.001, *, weight_decay: float = 0.01, **options: Any) -> None:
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


class LARS(_BuiltIn):
    """`m = momentum * m + r * (g + weight_decay * w)`, then `w -= m`.

    `r = lr * eta * norm(w) / (norm(g) + weight_decay * norm(w))`, or 0 if that divides by 0.
    """

    def __init__(
        self,
        tables: TableModule,
        lr: float = 0.01,
        *,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(tables, "lars", lr=lr, momentum=momentum, eta=eta, weight_decay=weight_decay, **options)

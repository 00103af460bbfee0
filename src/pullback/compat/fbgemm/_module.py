"""`SplitTableBatchedEmbeddingBagsCodegen`, as an `EmbeddingTables` and its optimizer."""

import itertools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from pullback import optim
from pullback.compat.fbgemm import _memory, _saved
from pullback.compat.fbgemm._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    choose,
)
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.call import BadIds
from pullback.ops.embedding.rules import RULES
from pullback.runtime.checks import as_integer
from pullback.runtime.state_dict_checks import check_keys

DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
POOLINGS: dict[str, Any] = {"SUM": "sum", "MEAN": "mean", "NONE": "none"}
BOUNDS_CHECKS: dict[str, Any] = {mode.name: mode.name.removeprefix("V2_") for mode in BoundsCheckMode}
_ADAM = ("betas", "eps", "weight_decay")
# The class, the settings that it takes, and a rule that has its states.
OPTIMIZERS: dict[str, tuple[type[optim.FusedOptimizer] | None, tuple[str, ...], str]] = {
    "EXACT_SGD": (optim.SGD, (), "sgd"),
    "EXACT_ADAGRAD": (optim.Adagrad, ("eps",), "adagrad"),
    "EXACT_ROWWISE_ADAGRAD": (
        optim.RowWiseAdagrad,
        ("eps", "weight_decay", "decoupled_weight_decay", "max_norm"),
        "row_wise_adagrad",
    ),
    "ADAM": (optim.AdamW, _ADAM, "adam"),
    "PARTIAL_ROWWISE_ADAM": (optim.PartialRowWiseAdam, (*_ADAM, "decoupled_weight_decay"), "partial_row_wise_adam"),
    "LAMB": (optim.LAMB, _ADAM, "lamb"),
    "PARTIAL_ROWWISE_LAMB": (optim.PartialRowWiseLAMB, _ADAM, "partial_row_wise_lamb"),
    "LARS_SGD": (optim.LARS, ("momentum", "eta", "weight_decay"), "lars"),
    "NONE": (None, (), "sgd"),
}
# These tune FBGEMM's caches and kernels, and change no result.
WITHOUT_EFFECT = (
    "uvm_non_rowwise_momentum",
    "use_experimental_tbe",
    "uvm_host_mapped",
    "prefetch_pipeline",
    "multipass_prefetch_config",
    "res_params",  # read only with enable_raw_embedding_streaming, which is refused
    "table_names",
    "embedding_table_index_type",
    "embedding_table_offset_type",
    "embedding_shard_info",
)


class _Tables(EmbeddingTables):
    _BAD_IDS = {  # noqa: RUF012
        "FATAL": BadIds(reported=True),
        "WARNING": BadIds(reported=True, reads_first_row=True),
        "IGNORE": BadIds(reported=False, reads_first_row=True),
        "NONE": BadIds(reported=False, reads_first_row=True),
    }


def _refuse(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in WITHOUT_EFFECT and value is not None and value is not False:
            raise NotImplementedError(f"pullback.compat.fbgemm does not support {name}")


class SplitTableBatchedEmbeddingBagsCodegen(nn.Module):
    """FBGEMM's module, with its arguments and defaults. `embedding_specs` are (rows, dim, location, compute device)."""

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: OptimType = OptimType.EXACT_SGD,
        record_cache_metrics: object = None,
        gather_uvm_cache_stats: bool = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: object = None,
        emainplace_mode: object = None,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.types.Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        **others: Any,
    ) -> None:
        super().__init__()
        _refuse(
            {
                "record_cache_metrics": record_cache_metrics,
                "gather_uvm_cache_stats": gather_uvm_cache_stats,
                "ensemble_mode": ensemble_mode,
                "emainplace_mode": emainplace_mode,
                "counter_based_regularization": counter_based_regularization,
                "cowclip_regularization": cowclip_regularization,
                **others,
            }
        )
        self.embedding_specs = list(embedding_specs)
        self.feature_table_map = list(range(len(embedding_specs)) if feature_table_map is None else feature_table_map)
        if set(self.feature_table_map) != set(range(len(embedding_specs))):
            raise ValueError(
                f"feature_table_map must use each of the tables 0 to {len(embedding_specs) - 1}, and no other, "
                f"but got {feature_table_map}"
            )
        self.optimizer, self.pooling_mode = optimizer, pooling_mode
        self.weights_precision, self.bounds_check_mode = weights_precision, bounds_check_mode
        optimizer_class, takes, rule = choose("optimizer", optimizer, OptimType, OPTIMIZERS)
        decoupled = choose(
            "weight_decay_mode", weight_decay_mode, WeightDecayMode, {"NONE": None, "L2": False, "DECOUPLE": True}
        )
        pooling = choose("pooling_mode", pooling_mode, PoolingMode, POOLINGS)
        dtype = choose("weights_precision", weights_precision, SparseType, DTYPES)
        device = _memory.device_of(embedding_specs, device)
        tables = {
            f"table_{number}": Table(spec[0], spec[1], pooling, location=_memory.location_of(spec, enforce_hbm))
            for number, spec in enumerate(embedding_specs)
        }
        cache = cache_load_factor, cache_sets, cache_reserved_memory
        self.tables = self._new_tables(
            tables,
            [f"table_{number}" for number in self.feature_table_map],
            device,
            dtype=dtype,
            cache_bytes=0
            if enforce_hbm
            else _memory.cache_bytes_of(embedding_specs, dtype, RULES[rule].states, device, *cache),
            output_dtype=choose("output_dtype", output_dtype, SparseType, DTYPES),
            bad_ids=choose("bounds_check_mode", bounds_check_mode, BoundsCheckMode, BOUNDS_CHECKS),
        )

        self._ignores_decay = optimizer_class is optim.RowWiseAdagrad and decoupled is None
        settings = {
            "eps": eps,
            "betas": (beta1, beta2),
            "momentum": momentum,
            "eta": eta,
            "weight_decay": 0.0 if self._ignores_decay else weight_decay,
            "decoupled_weight_decay": bool(decoupled) or optimizer_class is optim.PartialRowWiseAdam,
            "max_norm": max_norm or None,
        }
        options: dict[str, Any] = {name: settings[name] for name in takes}
        self._max_gradient = max_gradient if gradient_clipping else None
        options |= {"lr": learning_rate, "max_gradient": self._max_gradient, "stochastic_rounding": stochastic_rounding}
        self._fused = None if optimizer_class is None else optimizer_class(self.tables, in_backward=True, **options)
        if self._fused is not None:
            self._fused._updater.counts_by_table = False  # FBGEMM has one step count, and saves only that

    def _new_tables(
        self, tables: Mapping[str, Table], features: Sequence[str], device: torch.device, **options: Any
    ) -> EmbeddingTables:
        module = _Tables(tables, features, device=device, **options)
        for table in module.parameters():
            table.detach().zero_()
        return module

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        total_unique_indices: int | None = None,
        **others: Any,
    ) -> Tensor:
        if others:
            _refuse(others)
        weights, sizes = per_sample_weights, batch_size_per_feature_per_rank
        trains_weights = weights is not None and weights.requires_grad
        if weights is not None and trains_weights and feature_requires_grad is not None:
            count = len(self.feature_table_map)
            totals = [(len(offsets) - 1) // count] * count if sizes is None else [sum(ranks) for ranks in sizes]
            starts = offsets[list(itertools.accumulate(totals[:-1]))]
            features = torch.bucketize(torch.arange(len(weights), device=weights.device), starts, right=True)
            weights = torch.where(feature_requires_grad.bool()[features], weights, weights.detach())
        out: Tensor = self.tables(indices, offsets, weights, batch_sizes=sizes)
        if (limit := self._max_gradient) is not None and out.requires_grad and (trains_weights or self._fused is None):
            out.register_hook(lambda gradient: gradient.clamp(-limit, limit))  # FBGEMM clips for every gradient
        return out

    def split_embedding_weights(self) -> list[Tensor]:
        return [table.detach() for table in self.tables._table_set.tables()]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return [list(states.values()) for states in self.get_optimizer_state()]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        updater = self._optimizer()._updater
        updater.trained(updater.parameters())
        return [dict(states) for states in updater.states] if updater.rule.states else []

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer().param_groups[0]["lr"] = lr

    def get_learning_rate(self) -> float:
        return float(self._optimizer().param_groups[0]["lr"])

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """As in FBGEMM, one that the optimizer does not use has no effect."""
        _refuse({name: True for name in params_dict if name not in ("lr", "eps", "beta1", "beta2", "weight_decay")})
        group = self._optimizer().param_groups[0]
        changes: dict[str, Any] = {name: value for name, value in params_dict.items() if name in group}
        if "betas" in group:
            changes["betas"] = (
                params_dict.get("beta1", group["betas"][0]),
                params_dict.get("beta2", group["betas"][1]),
            )
        if self._ignores_decay:
            changes.pop("weight_decay", None)
        group.update(changes)

    def set_optimizer_step(self, step: int) -> None:
        if as_integer("step", step) < 0:
            raise ValueError(f"step must be at least 0, but got {step}")
        self._optimizer()._updater.clock.fill_(step)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """A lookup waits for it on any stream, so `forward_stream` is not needed."""
        self.tables.prefetch(indices, offsets, batch_sizes=batch_size_per_feature_per_rank)

    def flush(self) -> None:
        self.tables.flush()

    def reset_cache_states(self) -> None:
        """Empties the cache too, but loses no update."""
        self.tables.flush()

    @property
    def fused(self) -> SimpleNamespace:
        """The optimizer's tensors. torch.distributed.checkpoint looks each key of a state dict up as an attribute."""
        if self._fused is None:
            return SimpleNamespace()
        saved = self._fused.state_dict()
        states = {table: SimpleNamespace(**own) for table, own in saved["state"].items()}
        return SimpleNamespace(**states, step=saved["step"], seed=saved["seed"])

    @property
    def _why_not_explained(self) -> str | None:
        return self.tables._why_not_explained

    def _optimizer(self) -> optim.FusedOptimizer:
        if self._fused is None:
            raise NotImplementedError("with OptimType.NONE there is no optimizer")
        return self._fused

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        """Flat, as a module's state dict must be. Like FBGEMM's, it leaves the settings to the constructor."""
        if self._fused is None:
            return {}
        saved = self._fused.state_dict()
        states = {f"{table}.{name}": state for table, own in saved["state"].items() for name, state in own.items()}
        return {f"fused.{key}": x for key, x in {**states, "step": saved["step"], "seed": saved["seed"]}.items()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._optimizer_tensors().items()})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict:
            check_keys("it", self._translated(state_dict), list(self.state_dict()))
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        own_keys = [key for key in state_dict if key.startswith(prefix)]
        saved = self._translated({key.removeprefix(prefix): state_dict.pop(key) for key in own_keys})
        self.tables._check_saved(saved, "tables.")
        current = self._optimizer_tensors()
        missing_keys = rest[2]
        missing_keys += [prefix + key for key in current if key not in saved]
        if self._fused is not None:
            found, state = {key: saved.pop(key, tensor) for key, tensor in current.items()}, self._fused.state_dict()
            state |= {"step": found["fused.step"], "seed": found["fused.seed"]}
            for table, own in state["state"].items():
                own.update({name: found[f"fused.{table}.{name}"] for name in own})
            self._fused.load_state_dict(state)
        state_dict.update({prefix + key: value for key, value in saved.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _translated(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """FBGEMM's state dict under our keys; ours as it is."""
        if not _saved.is_fbgemms(saved):
            return dict(saved)
        tables, features = self.split_embedding_weights(), self.feature_table_map
        shapes = [table.shape for table in tables]
        _saved.check_tables(saved, shapes, features)
        weights = _saved.split(saved, "weights", shapes, features)
        _saved.check_flushed(saved, weights, features)
        result = {f"tables.table_{number}.weight": part for number, part in enumerate(weights)}
        result["tables.format_version"] = self.tables.state_dict()["format_version"]
        unread = [name for name in _saved.STATES if f"{name}_offsets" in saved]
        if self._fused is not None:
            updater = self._fused._updater
            for name, theirs in zip(updater.rule.states, list(unread), strict=False):
                parts = _saved.split(saved, theirs, [updater.state_shapes(table)[name] for table in tables], features)
                result |= {f"fused.table_{number}.{name}": part for number, part in enumerate(parts)}
                unread.remove(theirs)
            # FBGEMM counts steps only for the optimizers that need it, and saves no random state.
            result["fused.step"] = saved["iter"].squeeze() if "iter" in saved else torch.tensor(0)
            result["fused.seed"] = updater.seed
        return result | {name: saved[f"{name}_offsets"] for name in unread}  # torch reports those as unexpected

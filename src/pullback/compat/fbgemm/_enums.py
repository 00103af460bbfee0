"""FBGEMM's enumerations, with its values. Members that we do not serve are here too, to be refused by name."""

import enum
from collections.abc import Mapping
from typing import TypeVar

Meaning = TypeVar("Meaning")


class EmbeddingLocation(enum.IntEnum):
    DEVICE, MANAGED, MANAGED_CACHING, HOST, MTIA = range(5)


class ComputeDevice(enum.IntEnum):
    CPU, CUDA, MTIA = range(3)


class PoolingMode(enum.IntEnum):
    SUM, MEAN, NONE = range(3)


class WeightDecayMode(enum.IntEnum):
    NONE, L2, DECOUPLE, COUNTER, COWCLIP, DECOUPLE_GLOBAL = range(6)


class BoundsCheckMode(enum.IntEnum):
    FATAL, WARNING, IGNORE, NONE, V2_IGNORE, V2_WARNING, V2_FATAL = range(7)


class CacheAlgorithm(enum.Enum):
    LRU, LFU = range(2)


class SparseType(enum.Enum):
    FP32, FP16, BF16 = "fp32", "fp16", "bf16"
    FP8, NFP8, INT8, INT4, INT2, MX4 = "fp8", "nfp8", "int8", "int4", "int2", "mx4"


class OptimType(enum.Enum):
    EXACT_SGD = "exact_sgd"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    ADAM = "adam"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    LAMB = "lamb"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    LARS_SGD = "lars_sgd"
    NONE = "none"
    SGD = "sgd"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"


def choose(name: str, given: object, kind: type[enum.Enum], meanings: Mapping[str, Meaning]) -> Meaning:
    """What a member of `kind` means. It may also be FBGEMM's own member, or a plain value."""
    try:
        member = kind(getattr(given, "value", given))
    except ValueError:
        raise ValueError(f"{name} must be a {kind.__name__}, but got {given!r}") from None
    if member.name not in meanings:
        raise NotImplementedError(f"{name}={kind.__name__}.{member.name} is not supported; use one of {list(meanings)}")
    return meanings[member.name]

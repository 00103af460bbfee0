"""The workloads, as data. They are samples: no kernel knows of them."""

from pullback.bench.attention import Attention
from pullback.bench.case import Workload
from pullback.bench.t5 import T5Step


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


FULL = _by_name(
    Attention("triangle-384", (384, 4, 384, 32), bias="shared", key_mask=True),
    Attention("triangle-768", (768, 4, 768, 32), bias="shared", key_mask=True),
    Attention("msa-row", (512, 8, 384, 32), bias="shared", key_mask=True),
    Attention("pair-bias", (48, 16, 768, 48), bias="shared", key_mask=True),
    Attention("t5", (16, 12, 1024, 64), bias="shared", key_mask=True),
    Attention("full-bias", (4, 16, 2048, 64), bias="full"),
    Attention("swin", (8192, 3, 49, 32), bias="shared"),
    T5Step("t5-base"),
    T5Step("t5-base-graph", graphed=True),
)

QUICK = _by_name(
    Attention("attention-shared-bias", (16, 4, 128, 32), bias="shared", key_mask=True, with_flex=False),
    Attention("attention-causal", (2, 4, 512, 64), causal=True, with_flex=False),
)

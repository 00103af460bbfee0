"""The workloads, as data. They are samples: no kernel knows of them."""

import torch

from pullback.bench.attention import Attention
from pullback.bench.case import Workload
from pullback.bench.embedding import Embedding
from pullback.bench.t5 import T5Step

# MLPerf's DLRM-DCNv2, with its tables capped at ten million rows; and the Criteo Kaggle data set.
DCN_ROWS = [10**7, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10**7, 3067956, 405282, 10, 2209, 11938, 155, 4, 976]
DCN_ROWS += [14, 10**7, 10**7, 10**7, 590152, 12973, 108, 36]
DCN_BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
KAGGLE_ROWS = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306]
KAGGLE_ROWS += [10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]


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
    Embedding("uniform", [10**5] * 32, [128] * 32, [20] * 32, 512, recorded=(0.066, 0.373)),
    Embedding(
        "zipf-weighted",
        [10**6] * 32,
        [128] * 32,
        [20] * 32,
        8192,
        1.15,
        torch.float16,
        weighted=True,
        weight_decay=0.01,
        recorded=(0.327, 2.93),
    ),
    Embedding(
        "mixed-dims",
        [10**6] * 20,
        [64, 128, 160, 192, 256] * 4,
        [20] * 20,
        8192,
        1.05,
        torch.float16,
        recorded=(0.291, 1.90),
    ),
    Embedding("dlrm-dcn", DCN_ROWS, [128] * 26, DCN_BAGS, 8192, 1.05, recorded=(0.194, 0.956)),
    Embedding("criteo-kaggle", KAGGLE_ROWS, [16] * 26, [1] * 26, 16384, 1.05, recorded=(0.145, 0.365)),
)

QUICK = _by_name(
    Attention("attention-shared-bias", (16, 4, 128, 32), bias="shared", key_mask=True, with_flex=False),
    Attention("attention-causal", (2, 4, 512, 64), causal=True, with_flex=False),
    Embedding("embedding-skewed", [10**4] * 4, [16, 32, 64, 128], [20, 10, 5, 1], 1024, 1.05, weighted=True),
)

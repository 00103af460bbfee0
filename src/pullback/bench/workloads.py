"""The workloads, as data. They are samples: no kernel knows of them."""

import dataclasses
import functools
from typing import Any, get_args

import torch

from pullback.bench.attention import Attention
from pullback.bench.case import Workload
from pullback.bench.conv import Columns, Layer
from pullback.bench.embedding import Embedding
from pullback.bench.host import AttentionCalls, DecodingCalls, DepthwiseCalls
from pullback.bench.host_tables import HostTables
from pullback.bench.layers import Causal, Depthwise
from pullback.bench.model import Model
from pullback.bench.networks import (
    T5,
    Bert,
    ConvNext,
    Deberta,
    Generating,
    Llama,
    Mamba2,
    RepLKNet,
    SamEncoder,
    Swin,
    SwinV2,
    Timm,
    Triangles,
    WavLM,
)
from pullback.bench.selection import Selected
from pullback.bench.sharded import Sharded
from pullback.bench.sparse import Operation, Pattern, Sparse

# MLPerf's DLRM-DCNv2, with its tables capped at ten million rows; and the Criteo Kaggle data set.
DCN_ROWS = [10**7, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10**7, 3067956, 405282, 10, 2209, 11938, 155, 4, 976]
DCN_ROWS += [14, 10**7, 10**7, 10**7, 590152, 12973, 108, 36]
DCN_BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
KAGGLE_ROWS = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306]
KAGGLE_ROWS += [10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
DCN = Embedding("dlrm-dcn", DCN_ROWS, [128] * 26, DCN_BAGS, 8192, 1.05, recorded=(0.194, 0.956))
DOCUMENT_CUTS = [(700, 1900, 2300, 4500, 5100, 7000), (1500, 1800, 3900, 4200, 6100, 7700)]
PACKED_CUTS = (*DOCUMENT_CUTS[0], *(8192 + cut for cut in (0, *DOCUMENT_CUTS[1])))

SPARSE = [
    Sparse(f"{pattern}-{operation}", operation, pattern, (4, heads, 4096, 64))
    for pattern, heads in zip(get_args(Pattern), (12, 16), strict=True)
    for operation in get_args(Operation)
]
DEPTHWISE = [
    Layer("convnext-dw7", (128, 96, 56, 56), 96, 7, groups=96),
    Layer("replk-dw31", (64, 128, 56, 56), 128, 31, groups=128),
    Layer("mobilenet-dw-s2", (128, 96, 112, 112), 96, 3, 2, groups=96),
]
DENSE = [
    Layer("resnext-g32", (128, 256, 28, 28), 256, 3, groups=32),
    Layer("resnet-stem", (128, 3, 224, 224), 64, 7, 2),
    Layer("vit-patch", (128, 3, 224, 224), 768, 16, 16),
    Layer("hifigan-up8", (16, 128, 16384), 256, 16, 8),
    Layer("unet3d-s2", (2, 32, 128, 128, 128), 64, 3, 2),
    Layer("dcgan-4x4-s2", (128, 128, 32, 32), 256, 4, 2),
    Layer("deeplab-d12", (16, 2048, 33, 33), 256, 3, dilation=12),
    Layer("resnet-3x3-56", (128, 64, 56, 56), 64, 3),
    Layer("resnet-3x3-14", (128, 256, 14, 14), 256, 3),
    Layer("resnet-3x3-s2", (128, 128, 56, 56), 128, 3, 2),
    Layer("resnet-1x1", (128, 256, 56, 56), 64, 1),
    Layer("resnet-1x1-s2", (128, 256, 56, 56), 512, 1, 2),
]
OTHER_PASSES = [
    dataclasses.replace(layer, name=f"{layer.name}-{suffix}", makes=makes)
    for layer in DEPTHWISE
    for suffix, makes in (("forward", "output"), ("dweight", "weight gradient"))
]
LONG_GROUPED = Layer("wav2vec2-positions-forward", (32, 768, 750), 768, 128, groups=16, makes="output")
T5_BASE = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12}
LLAMA = {
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WINDOWS = {
    "3x3": ((64, 64, 56, 56), 3, 1, 1),
    "7x7-s3": ((32, 40, 108, 108), 7, 3, 3),
    "patch16": ((128, 3, 224, 224), 16, 16, 0),
}


def _in_both_layouts(*layers: Layer) -> list[Workload]:
    return [
        own
        for layer in layers
        for own in (layer, dataclasses.replace(layer, name=f"{layer.name}-last", channels_last=True))
    ]


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


# An empty config is transformers' default: T5-small, BERT-base, Swin-T and ConvNeXt-T.
MODELS = _by_name(
    Model("t5-small", T5({}, 32, 512, 128)),
    Model("t5-base-512", T5(T5_BASE, 16, 512, 128)),
    Model("t5-base", T5(T5_BASE, 16, 1024, 256)),
    Model("triangle-layers", Triangles(layers=8, width=128, heads=4, length=256)),
    Model("bert-base", Bert({}, 32, 512)),
    Model("swin-t", Swin({}, 128)),
    Model("llama", Llama(LLAMA, 4, 2048)),
    Model("llama-generate", Generating(LLAMA, 4, 512, new_tokens=24)),
    # The usual layer scale of 1e-6 would hide a block's errors from the check.
    Model("convnext-t", Timm({"model_name": "convnext_tiny", "ls_init_value": 0.5}, 64)),
    Model("efficientnet-b0", Timm({"model_name": "efficientnet_b0"}, 128)),
    Model("mobilenetv3-large", Timm({"model_name": "mobilenetv3_large_100"}, 128)),
)
DEBERTA_BASE = {"hidden_size": 768, "pooler_hidden_size": 768, "intermediate_size": 3072, "vocab_size": 128100}
ACCELERATED = _by_name(
    Model("deberta-v3-base", Deberta(DEBERTA_BASE | {"num_hidden_layers": 12, "num_attention_heads": 12}, 64, 512)),
    Model("swinv2-t", SwinV2({"image_size": 256, "window_size": 8}, 256)),
    Model("wavlm-base", WavLM({}, 32, samples=15 * 16000)),
    Model("sam-b-encoder", SamEncoder({}, 4)),
)
MODEL_VARIANTS = _by_name(
    Model("t5-base-graph", T5(T5_BASE, 16, 1024, 256, capturable=True), graphed=True),
    Model("replknet-31b", RepLKNet({"depths": (2, 2, 18, 2), "width": 128}, 64, channels_last=False)),
    Model("mamba2-130m", Mamba2({"hidden_size": 768, "num_heads": 24, "num_hidden_layers": 24}, 2, 1024)),
    *(
        Model(
            f"convnext-t-{name}{suffix}",
            ConvNext({"layer_scale_init_value": 0.5}, batch, channels_last=last, always=graphed),
            graphed,
        )
        for name, batch, graphed in (("256", 256, False), ("128", 128, False), ("128-graph", 128, True))
        for suffix, last in (("", False), ("-last", True))
    ),
)
HOST = _by_name(AttentionCalls("host-attention"), DepthwiseCalls("host-depthwise"), DecodingCalls("host-decoding"))
ATTENTION = _by_name(
    Attention("triangle-384", (384, 4, 384, 32), bias="shared", key_mask=True),
    Attention("triangle-768", (768, 4, 768, 32), bias="shared", key_mask=True),
    Attention("msa-row", (512, 8, 384, 32), bias="shared", key_mask=True),
    Attention("pair-bias", (48, 16, 768, 48), bias="shared", key_mask=True),
    Attention("t5", (16, 12, 1024, 64), bias="shared", key_mask=True),
    Attention("relative", (2, 12, 4096, 64), bias="relative"),
    Attention("full-bias", (4, 16, 2048, 64), bias="full"),
    Attention("swin", (8192, 3, 49, 32), bias="shared"),
    Attention("key-bias", (2, 16, 8192, 128), kv_heads=4, bias="key", causal=True),
    Attention("documents", (2, 16, 8192, 128), documents=DOCUMENT_CUTS),
    Attention("packed", (1, 16, 16384, 128), transposed=True, documents=[PACKED_CUTS], packed=True),
    Attention("causal", (4, 16, 4096, 128), causal=True),
    Attention("top-keys", (1, 16, 16384, 128), kv_heads=4, bias="key", top_keys=2048),
    Attention("window", (1, 16, 16384, 128), causal=True, window=1024),
    Attention("decode", (8, 32, 32768, 128), kv_heads=8, bias="key", decodes=True),
    Attention("triangle-383", (383, 4, 383, 32), bias="shared", key_mask=True),
    Attention("t5-1000", (16, 12, 1000, 64), bias="shared", key_mask=True),
    Attention("causal-4000", (4, 16, 4000, 128), causal=True),
)
_call = functools.partial(Attention, transposed=True, peers=("cuDNN",))
_paired = functools.partial(_call, bias="shared", key_mask=True)


def triangle(length: int, variant: str = "", **options: Any) -> Attention:
    return _paired(f"call-triangle-{length}{variant}", (length, 4, length, 32), **options)


MODEL_CALLS = _by_name(
    *map(triangle, (128, 256, 320, 448, 512, 640)),
    triangle(384, "-fp32-bias", bias_dtype=torch.float32),
    triangle(384, "-additive", additive=True),
    triangle(384, "-half-hidden", additive=True, kept=(0.5, 0.5)),
    triangle(256, "-fp32", dtype=torch.float32, peers=()),
    _paired("call-template", (1024, 4, 256, 16)),
    _paired("call-extra-msa", (1024, 8, 256, 8)),
    _call("call-msa-column", (256, 8, 128, 32), key_mask=True),
    _call("call-single", (1, 16, 384, 24), bias="full", key_mask=True),
    _paired("call-diffusion", (48, 16, 384, 48)),
    _paired("call-diffusion-fp32", (48, 16, 384, 48), dtype=torch.float32, peers=()),
    _call("call-atom-windows", (4608, 4, 32, 32), keys=128, bias="full", key_mask=True),
    _paired("call-t5", (16, 12, 512, 64), dropout=0.1),
    _call("call-t5-cross", (16, 12, 128, 64), keys=512, key_mask=True, dropout=0.1),
    _call("call-beit", (128, 12, 197, 64), bias="shared"),
    _call("call-swin", (512, 12, 49, 32), bias="shared"),
    _call("call-sam", (2, 12, 4096, 64), bias="full"),
    _call("call-bert", (32, 12, 512, 64), key_mask=True, dropout=0.1),
    _call("call-vit", (128, 12, 197, 64)),
    _call("call-dit", (32, 16, 1024, 72)),
    _call("call-gpt2", (16, 12, 1024, 64), causal=True),
    _call("call-long", (2, 32, 8192, 64), kv_heads=8, causal=True),
    _call("call-llama", (1, 32, 8192, 128), kv_heads=8, causal=True),
    _call("call-video", (1, 24, 8192, 128)),
    _call("call-deepseek", (1, 16, 8192, 192), v_size=128, causal=True),
    _call("call-gemma", (2, 8, 4096, 256), kv_heads=4, causal=True),
    _call("call-vae", (4, 1, 4096, 512), peers=()),
)
BLOCK_SPARSE = _by_name(
    Attention("bigbird-64", (4, 12, 4096, 64), pattern="bigbird-64"),
    Attention("fixed-16", (4, 16, 4096, 64), pattern="fixed-16", causal=True),
    *SPARSE,
)
SELECTED = _by_name(
    Selected("selected-video", (1, 12, 32768, 128), 64),
    Selected("selected-video-first", (1, 12, 32768, 128), 64, with_first=True),
    Selected("selected-language", (1, 64, 32768, 128), 16, kv_heads=4),
    Selected("selected-language-first", (1, 64, 32768, 128), 16, kv_heads=4, with_first=True),
    *(Selected(f"selected-video-{n}k", (1, 12, n * 1024, 128), 64, with_others=False) for n in (96, 320)),
)
EMBEDDINGS = _by_name(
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
    DCN,
    Embedding("criteo-kaggle", KAGGLE_ROWS, [16] * 26, [1] * 26, 16384, 1.05, recorded=(0.145, 0.365)),
)
SHARDED = _by_name(
    Sharded("dlrm-dcn-sharded", DCN),
    Sharded("dlrm-dcn-sharded-sorting", DCN, sorts=True),
    Sharded("dlrm-dcn-sharded-python", DCN, routes_its_own=True),
)
_CACHES: dict[str, tuple[Any, bool]] = {
    "host": ("none", False),
    "prefetched": ("none", True),
    "small-cache": ("small", False),
    "warm-cache": ("all touched", False),
}
ONE_TABLE = Embedding("one-table", [2**25], [128], [1], 2**20, 1.05)
UNCAPPED = dataclasses.replace(
    DCN, name="dlrm-dcn-uncapped", rows=[4 * own if own == 10**7 else own for own in DCN_ROWS]
)
HOST_TABLES = _by_name(
    *(
        HostTables(f"{workload.name}-{suffix}", workload, cache, prefetches, with_fbgemm=workload is ONE_TABLE)
        for workload in (ONE_TABLE, UNCAPPED)
        for suffix, (cache, prefetches) in _CACHES.items()
    )
)
CONVOLUTION = _by_name(
    *_in_both_layouts(*DEPTHWISE, *DENSE, *OTHER_PASSES, LONG_GROUPED),
    *(Columns(f"fold-{name}", *windows, folds=True) for name, windows in WINDOWS.items()),
    *(Columns(f"unfold-{name}", *windows, folds=False) for name, windows in WINDOWS.items()),
)
LAYERS = _by_name(
    Depthwise("layer-convnext-56", (128, 96, 56, 56), 7, channels_last=True),
    Depthwise("layer-convnext-14", (128, 384, 14, 14), 7, channels_last=True),
    Depthwise("layer-convnext-7", (128, 768, 7, 7), 7, channels_last=True),
    Depthwise("layer-mobilenet-112", (128, 96, 112, 112), 3, channels_last=True, stride=2),
    Depthwise("layer-mobilenet-56", (128, 144, 56, 56), 3, channels_last=True),
    Depthwise("layer-efficientnet", (128, 672, 14, 14), 5, channels_last=True),
    Depthwise("layer-replknet", (64, 128, 56, 56), 31),
    Depthwise("layer-unireplknet", (64, 384, 14, 14), 13),
    Causal("layer-mamba", (8, 4096, 4096)),
    Causal("layer-mamba-last", (8, 4096, 4096), channels_last=True),
    Depthwise("layer-conformer", (64, 512, 400), 31),
    Depthwise("layer-x3d", (16, 108, 16, 28, 28), 3, channels_last=True),
)
GROUPS = {
    "models": MODELS,
    "accelerated": ACCELERATED,
    "model-variants": MODEL_VARIANTS,
    "host": HOST,
    "attention": ATTENTION,
    "attention-calls": MODEL_CALLS,
    "block-sparse": BLOCK_SPARSE,
    "selected": SELECTED,
    "embeddings": EMBEDDINGS,
    "sharded": SHARDED,
    "host-tables": HOST_TABLES,
    "convolution": CONVOLUTION,
    "layers": LAYERS,
}
FULL = {name: workload for group in GROUPS.values() for name, workload in group.items()}

QUICK = _by_name(
    Attention("attention-shared-bias", (16, 4, 128, 32), bias="shared", key_mask=True, peers=()),
    Attention("attention-causal", (2, 4, 512, 64), causal=True, peers=()),
    Attention("attention-documents", (1, 4, 512, 64), documents=[(100, 300)], peers=()),
    Attention("attention-layout", (1, 4, 1024, 64), pattern="fixed-16", causal=True, peers=()),
    Sparse("sparse-softmax", "softmax", "fixed-16", (1, 4, 1024, 64)),
    Sparse("sparse-matmul", "dsd", "fixed-16", (1, 4, 1024, 64)),
    Embedding("embedding-skewed", [10**4] * 4, [16, 32, 64, 128], [20, 10, 5, 1], 1024, 1.05, weighted=True),
    Layer("conv-strided", (8, 32, 32, 32), 64, 3, 2, channels_last=True),
    Layer("conv-depthwise", (8, 32, 32, 32), 32, 7, groups=32),
    Columns("fold-small", (8, 16, 32, 32), 3, 1, 1, folds=True, with_compiled=False),
)

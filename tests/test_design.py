"""The shape that docs/architecture.md describes, and the names that must stay."""

import importlib
import re
from pathlib import Path

import pytest

import pullback

SOURCE = Path(pullback.__file__).parent
LAYERS = ["runtime", "device_lib", "coords", "ops", "functional", "nn", "optim", "distributed", "compat", "bench"]
FAMILIES = ["attention", "sparse", "embedding", "conv"]
PUBLIC = {
    "": "BlockLayout attention attention_varlen compat conv_backward_data coords explain functional nn optim "
    "prepare_mask sparse_matmul sparse_softmax",
    ".functional": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d fold unfold "
    "scaled_dot_product_attention",
    ".nn": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d EmbeddingTables Table "
    "swap_convolutions",
    ".optim": "LAMB LARS SGD Adagrad Adam AdamW FusedOptimizer PartialRowWiseAdam PartialRowWiseLAMB "
    "RowWiseAdagrad register_rule",
    ".coords": "Embed Freeze Merge Pad PassThrough Slice UnMerge View gather scatter_add",
    ".distributed": "Plan RoutedBatch ShardedEmbeddingTables load_checkpoint save_checkpoint",
    ".compat": "deepspeed fbgemm flash_attn transformers",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = importlib.import_module(f"pullback{name}")
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, own) for own in module.__all__)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    files = [*SOURCE.glob(f"{layer}.py"), *(SOURCE / layer).rglob("*.py")]
    assert files
    for file in files:
        imported = re.findall(r"^ *(?:from|import) pullback\.(\w+)", file.read_text(encoding="utf-8"), re.MULTILINE)
        assert set(imported) <= set(LAYERS[: LAYERS.index(layer) + 1]), file

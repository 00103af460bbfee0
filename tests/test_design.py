"""The shape that docs/architecture.md describes, and the names that must stay."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import pullback

SOURCE = Path(pullback.__file__).parent
LAYERS = [
    "runtime",
    "device_lib",
    "coords",
    "ops",
    "functional",
    "switching",
    "nn",
    "optim",
    "distributed",
    "compat",
    "bench",
]
FAMILIES = ["attention", "sparse", "embedding", "conv", "causal_conv"]
PUBLIC = {
    "": "ALiBi BlockLayout BlockSelection RelativeBias accelerate attention attention_varlen compat "
    "conv_backward_data coords explain functional nn optim prepare_mask select_blocks select_blocks_varlen "
    "sparse_matmul sparse_softmax",
    ".functional": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d fold unfold "
    "scaled_dot_product_attention",
    ".nn": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Embedding EmbeddingBag "
    "EmbeddingTables Table swap_convolutions",
    ".optim": "LAMB LARS SGD Adagrad Adam AdamW FusedOptimizer PartialRowWiseAdam PartialRowWiseLAMB "
    "RowWiseAdagrad register_rule",
    ".coords": "Embed Freeze Merge Pad PassThrough Slice UnMerge View gather scatter_add",
    ".distributed": "Plan RoutedBatch ShardedEmbeddingTables load_checkpoint save_checkpoint",
    ".compat": "causal_conv1d cuequivariance deepspeed fbgemm flash_attn torchrec transformers",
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


def modules():
    for file in sorted(SOURCE.rglob("*.py")):
        name = ".".join(("pullback", *file.relative_to(SOURCE).with_suffix("").parts)).removesuffix(".__init__")
        yield name, ast.parse(file.read_text(encoding="utf-8"))


def imported_by(tree):
    """Also within functions."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (f"{node.module}.{own.name}" if hasattr(node, "module") else own.name for own in node.names)


def test_imports_make_no_circle():
    trees = dict(modules())
    graph = {
        name: {
            own if own in trees else own.rpartition(".")[0] for own in imported_by(tree) if own.startswith("pullback.")
        }
        for name, tree in trees.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(trees)


def test_backends_share_only_what_is_common():
    for name, tree in modules():
        foreign = {"triton", "sm90"} - set(name.split(".")) if name.startswith("pullback.ops.") else set()
        ours = [own for own in imported_by(tree) if own.startswith("pullback.")]
        assert not [own for own in ours if foreign & set(own.split("."))], name


def test_private_names_of_torch_and_triton_stay_in_their_files():
    for name, tree in modules():
        used = [*imported_by(tree), *(ast.unparse(own) for own in ast.walk(tree) if isinstance(own, ast.Attribute))]
        private = [own for own in used if re.match(r"(torch|triton|dist|tl|gl)(\.\w+)*\._[^_]", own)]
        assert name.endswith(("._torch_compat", "._triton_compat")) or not private, name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_its_files(family):
    files = ["api", "checks", "ops", "dispatch", "reference", "triton/backend", "triton/heuristics"]
    assert [own for own in files if not (SOURCE / "ops" / family / f"{own}.py").exists()] == []


def test_profiles_show_whose_kernels_they_are():
    calls = (own for _, tree in modules() for own in ast.walk(tree) if isinstance(own, ast.Call))
    launched = {ast.unparse(own.args[0]) for own in calls if ast.unparse(own.func) == "launch" and own.args}
    functions = {own.name for _, tree in modules() for own in tree.body if isinstance(own, ast.FunctionDef)}
    assert len(launched & functions) > 25 and all(own.startswith("pullback_") for own in launched & functions)

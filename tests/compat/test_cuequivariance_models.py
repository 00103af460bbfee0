"""The patches, in the models' own layers. Each test skips without its model's package."""

import sys
from types import SimpleNamespace

import pytest
import torch

from pullback.compat import cuequivariance
from pullback.compat.cuequivariance import _models

pytestmark = pytest.mark.filterwarnings("ignore:CUDA is not available")  # OpenFold3's own attention names that device

C = 32
LAYERS = {
    "boltz": "boltz.model.layers.triangular_attention.attention",
    "protenix": "protenix.model.triangular.triangular",
    "openfold3": "openfold3.core.model.layers.triangular_attention",
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    monkeypatch.setenv("LAYERNORM_TYPE", "torch")  # or importing Protenix builds a CUDA extension
    calls = []

    def counted(q, *others):
        calls.append(q.shape)
        return cuequivariance.triangle_attention(q, *others)

    monkeypatch.setattr(_models, "triangle_attention", counted)
    return calls


def patch(model):
    return getattr(cuequivariance, f"patch_{model}")()


def randomized(module, device):
    """Their output projections start as zeros, which would hide everything."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2 if parameter.ndim > 1 else 1)
    return module.to(device).eval()


def make_pairs(device, batch, tokens):
    """Padded tokens give rows with no key."""
    kept = (torch.rand(*batch, tokens, device=device) < 0.8).float()
    kept[..., -1] = 0
    return torch.randn(*batch, tokens, tokens, C, device=device), kept[..., None] * kept[..., None, :]


def results_of(module, z, *arguments, **options):
    z = z.clone().requires_grad_()
    out = module(z, *arguments, **options)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return out.detach(), *torch.autograd.grad(out, [z, *module.parameters()], dout)


def assert_same(ours, theirs, tolerance=2e-5):
    for own, other in zip(ours, theirs, strict=True):
        assert own.shape == other.shape and own.dtype == other.dtype
        assert (own - other).norm() <= tolerance * (other.norm() + 1)


def make_layer(model, device, starting=True):
    return randomized(pytest.importorskip(LAYERS[model]).TriangleAttention(C, 16, 2, starting=starting), device)


@pytest.mark.parametrize(
    ("batch", "starting", "chunk_size"),
    [((), True, None), ((2,), False, None), ((1, 2), True, None), ((1,), False, 7), ((2,), True, 20)],
    ids=["unbatched", "batch", "templates", "chunks", "chunks of a batch"],
)
@pytest.mark.parametrize("model", LAYERS)
def test_layer(device, calls, model, batch, starting, chunk_size):
    layer, inputs = make_layer(model, device, starting), make_pairs(device, batch, 18)
    theirs = results_of(layer, *inputs, chunk_size=chunk_size)
    with patch(model):
        assert_same(results_of(layer, *inputs, chunk_size=chunk_size), theirs)
    assert calls
    calls.clear()
    assert_same(results_of(layer, *inputs, chunk_size=chunk_size), theirs)
    assert not calls


@pytest.mark.parametrize("model", LAYERS)
def test_layer_under_autocast(device, calls, model):
    layer, inputs = make_layer(model, device), make_pairs(device, (1,), 18)
    with torch.autocast(device.type, torch.bfloat16):
        theirs = results_of(layer, *inputs)
        with patch(model):
            assert_same(results_of(layer, *inputs), theirs, 0.05)
    assert calls


@pytest.mark.parametrize("model", LAYERS)
def test_short_input(model):
    layer, inputs = make_layer(model, "cpu"), make_pairs("cpu", (1,), 16)
    theirs = results_of(layer, *inputs)
    with patch(model), patch(model):
        assert_same(results_of(layer, *inputs), theirs)


def test_protenix_may_call_the_function_itself(device, monkeypatch):
    layer, inputs = make_layer("protenix", device), make_pairs(device, (), 18)
    monkeypatch.setattr(
        "protenix.model.triangular.layers.cuequivariance_triangular_attn", cuequivariance.triangle_attention
    )
    assert_same(results_of(layer, *inputs, triangle_attention="cuequivariance"), results_of(layer, *inputs))


def make_block(model):
    """A pairformer block that takes z and its mask, and the options that turn on all of cuEquivariance."""
    if model == "boltz":
        block = pytest.importorskip("boltz.model.layers.pairformer").PairformerNoSeqLayer(C, 0.0, 16, 2)
        return randomized(block, "cpu"), {"use_kernels": True}
    if model == "openfold3":
        kind = pytest.importorskip("openfold3.core.model.latent.base_blocks").PairBlock
        return randomized(kind(C, C, 16, 2, "swiglu", 1, 0.0, False, 1e9), "cpu"), {"use_cueq_triangle_kernels": True}
    block = pytest.importorskip("protenix.model.modules.pairformer").PairformerBlock(2, C, 0, C, 16, 2, dropout=0.0)
    forward = block.forward
    block.forward = lambda *own, **options: forward(None, *own, **options)[1]
    return randomized(block, "cpu"), dict.fromkeys(("triangle_multiplicative", "triangle_attention"), "cuequivariance")


@pytest.mark.parametrize("model", LAYERS)
def test_block_needs_no_cuequivariance(calls, monkeypatch, model):
    (block, _), inputs = make_block(model), make_pairs("cpu", (2,), 18)
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", None)
    theirs = results_of(block, *inputs)
    with patch(model):
        assert_same(results_of(block, *inputs), theirs, 1e-4)
    assert len(calls) == 2


@pytest.mark.parametrize("model", LAYERS)
def test_multiplicative_update_still_reaches_cuequivariance(calls, monkeypatch, model):
    (block, options), updates = make_block(model), []

    def update(x, **_):
        updates.append(x)
        return torch.zeros_like(x)

    package = SimpleNamespace(triangle_multiplicative_update=update)
    monkeypatch.setitem(sys.modules, "cuequivariance_torch.primitives.triangle", package)
    if model == "openfold3":  # it imports at once, and only with a GPU
        name = "openfold3.core.model.layers.triangular_multiplicative_update.triangle_multiplicative_update"
        monkeypatch.setattr(name, update, raising=False)
    with patch(model):
        block(*make_pairs("cpu", (1,), 18), **options)
    assert len(updates) == len(calls) == 2


@pytest.mark.parametrize("tokens", [18, 24])
def test_openfold3_keeps_its_rule_beside_cuequivariance(calls, monkeypatch, tokens):
    """Its attention with a pair bias takes the kernel too, if asked."""
    kind = pytest.importorskip("openfold3.core.model.layers.attention_pair_bias").AttentionPairBias
    primitives = sys.modules["openfold3.core.model.primitives.attention"]
    monkeypatch.setattr(primitives, "cueq_is_installed", True)
    monkeypatch.setattr(primitives, "cueq_would_fall_back", lambda n_token, **_: n_token <= 20, raising=False)
    layer = randomized(kind(c_q=C, c_k=C, c_v=C, c_s=C, c_z=C, c_hidden=16, no_heads=2), "cpu")
    z, mask = make_pairs("cpu", (2,), tokens)
    inputs = torch.randn(2, tokens, C), z
    theirs = results_of(layer, *inputs, mask=mask.amax(-1))
    with patch("openfold3"):
        assert_same(results_of(layer, *inputs, mask=mask.amax(-1), use_cueq_triangle_kernels=True), theirs)
    assert len(calls) == (tokens > 20)


def test_an_unknown_version_is_refused_and_left_alone(monkeypatch):
    layer = SimpleNamespace(forward=(forward := lambda self, x, use_kernels=False: x))
    monkeypatch.setitem(sys.modules, "boltz.model.layers.triangular_attention.primitives", sys)
    monkeypatch.setitem(sys.modules, LAYERS["boltz"], SimpleNamespace(TriangleAttention=layer))
    with pytest.raises(RuntimeError, match="has no kernel_triangular_attn"):
        cuequivariance.patch_boltz()
    assert layer.forward is forward

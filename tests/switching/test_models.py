"""Each model that docs/accelerate.md names, shrunk, against its unaccelerated self."""

import pytest
import torch
import torch._dynamo.testing
from accelerated import assert_same, check, livened, results, twins
from tiers import sweep
from torch import nn

from pullback.compat import _transformers_layer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("without_cudnn")

BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 32}
TEXT = {
    "deberta": ("deberta", BERT | DISENTANGLED),
    "deberta-v2": ("deberta-v2", BERT | DISENTANGLED),
    "deberta-v3": ("deberta-v2", BERT | DISENTANGLED | {"position_buckets": 8, "share_att_key": True}),
    "mpnet": ("mpnet", BERT),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 2, "vocab_size": 50}),
    "mpt": ("mpt", {"d_model": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 50, "max_seq_len": 32}),
    "longt5-local": ("longt5", T5 | {"local_radius": 3}),
    "longt5-global": ("longt5", T5 | {"encoder_attention_type": "transient-global", "global_block_size": 4}),
    "t5": ("t5", T5),
    "bert": ("bert", BERT),
    "mistral": ("mistral", BERT | {"num_key_value_heads": 1, "sliding_window": 5}),
}
PADDINGS = ["none", "left", "right"]


def built(kind, device, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return livened(transformers.AutoModel.from_config(config)).to(device).eval()


def kept_by(padding, length, device):
    positions, cut = torch.arange(length, device=device), torch.tensor([[0], [length // 3]], device=device)
    return {"none": positions >= 0 * cut, "left": positions >= cut, "right": positions < length - cut}[padding]


def on_text(padding, device):
    ids, kept = torch.randint(3, 50, (2, 14), device=device), kept_by(padding, 14, device)

    def forward(model):
        more = {"decoder_input_ids": ids[:, :9]} if model.config.is_encoder_decoder else {}
        out = model(input_ids=ids, attention_mask=None if padding == "none" else kept.long(), **more).last_hidden_state
        return out if more else out[kept]

    return forward


def assert_all_attention_moved(report, seen):
    assert not [name for name, layer in report._layers.items() if getattr(layer, "weights_are_read", False)]
    assert {"forward", "backward"} <= {name for name, _ in seen}
    assert not {name: why for name, why in report.stayed.items() if "kind of convolution" not in why}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", TEXT)
def test_text(name, padding):
    assert_all_attention_moved(*check(built(TEXT[name][0], "cpu", **TEXT[name][1]), on_text(padding, "cpu")))


@pytest.mark.parametrize("name", ["deberta-v3", *sweep(*(name for name in TEXT if name != "deberta-v3"))])
def test_text_on_the_kernels(name, kernel_device):
    model = built(TEXT[name][0], kernel_device, **TEXT[name][1])
    assert_all_attention_moved(*check(model, on_text("left", kernel_device)))


def test_debertas_padded_rows_are_its_own_too():
    ids, kept = torch.randint(3, 50, (2, 14)), kept_by("right", 14, "cpu").long()
    check(built("deberta-v2", "cpu", **TEXT["deberta-v3"][1]), lambda model: model(ids, kept).last_hidden_state)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_long_t5_stores_no_bias(padding, reentrant, monkeypatch):
    monkeypatch.setattr(_transformers_layer, "LEAST_RELATIVE_LENGTH", 9)
    model = built("t5", "cpu", **T5, dropout_rate=0.0).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report, seen = check(model, on_text(padding, "cpu"))
    assert_all_attention_moved(report, seen)
    assert not any(call.biases for _, call in seen)


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_sliding_window_is_no_mask(padding):
    seen = check(built("mistral", "cpu", **TEXT["mistral"][1]), on_text(padding, "cpu"))[1]
    assert {(call.left, call.right, len(call.mask_bits)) for _, call in seen} == {(4, 0, 0)}


@pytest.mark.parametrize("padding", ["none", "right"])
def test_wavlm(device, padding):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (4, 4), "conv_stride": (2, 2), "num_conv_pos_embeddings": 34}
    model = built("wavlm", device, **BERT, **convolutions, num_conv_pos_embedding_groups=2)
    audio, kept = torch.randn(2, 60, device=device), None if padding == "none" else kept_by(padding, 60, device).long()
    report, seen = check(model, lambda model: model(audio, kept).last_hidden_state)
    assert report.moved["encoder.pos_conv_embed.conv"] == "convolution (long filters in groups)"
    assert_all_attention_moved(report, seen)


def assert_two_terms(seen):
    """The table's gradient keeps the table's size."""
    shifted = [call for _, call in seen if len(call.biases) > 1]
    assert shifted and all(call.biases[0].shape[:-3].numel() == 1 for call in shifted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["swin", "swinv2"])
def test_swin(kind, device):
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
    images = torch.randn(2, 3, 16, 16, device=device)
    report, seen = check(built(kind, device, **sizes), lambda model: model(images).last_hidden_state)
    assert_all_attention_moved(report, seen)
    assert_two_terms(seen)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_sams_image_encoder(implementation):
    sizes = {"image_size": 24, "patch_size": 4, "window_size": 4, "global_attn_indexes": [1], "output_channels": 8}
    config = transformers.SamVisionConfig(**BERT, **sizes, mlp_dim=16, attn_implementation=implementation)
    images = torch.randn(2, 3, 24, 24)
    model = livened(transformers.SamVisionModel(config)).eval()
    assert_all_attention_moved(*check(model, lambda model: model(images).last_hidden_state))


SSM = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 50, "state_size": 4}
CAUSAL_FILTERS = {
    "mamba": SSM,
    "falcon_mamba": SSM,
    "mamba2": SSM | {"num_heads": 2, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "lfm2": BERT | {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", CAUSAL_FILTERS)
def test_a_filter_that_its_owner_applies(kind, padding):
    report, seen = check(built(kind, "cpu", **CAUSAL_FILTERS[kind]), on_text(padding, "cpu"))
    assert "convolution (causal)" in report.moved.values() and not report.stayed
    assert [call.silu for name, call in seen if "convolution" in name] == [kind != "lfm2"] * 2


def test_a_causal_filter_on_the_kernels_under_autocast_and_with_checkpointing(kernel_device):
    model = built("mamba", kernel_device, **SSM).train()
    model.gradient_checkpointing_enable()
    forward = torch.autocast(kernel_device.type, torch.float16)(on_text(PADDINGS[0], kernel_device))
    _, seen = check(model, forward, share=1e-2)
    assert {(call.x.dtype, call.silu) for _, call in seen} == {(torch.float16, True)}


def test_transformers_efficientnet():
    model = built("efficientnet", "cpu", width_coefficient=0.25, depth_coefficient=0.1, hidden_dim=320)
    images = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    report, _ = check(model.double(), lambda model: model(images).last_hidden_state)
    assert len(report.moved) == len(model.encoder.blocks)


SWIN = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depths": (2,), "num_heads": (2,), "window_size": 4}
VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
TIMM = {
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
    "beit_base_patch16_224": VIT,
    "vit_tiny_patch16_224": VIT,
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", TIMM)
def test_timm(name, fused):
    model, images = livened(pytest.importorskip("timm").create_model(name, **TIMM[name])), torch.randn(2, 3, 16, 16)
    for module in model.eval().modules():
        module.fused_attn = fused
    report, seen = check(model, lambda model: model(images))
    assert_all_attention_moved(report, seen)
    if "swin" in name:
        assert_two_terms(seen)


def test_timms_same_padding():
    model = pytest.importorskip("timm").create_model("tf_efficientnet_b0").double().eval()
    images = torch.randn(1, 3, 33, 33, dtype=torch.float64)
    report, _ = check(model, lambda model: model(images))
    assert list(report.moved) == [name for name, _ in model.named_modules() if name.endswith("conv_dw")]


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [16], "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
    return livened(pytest.importorskip("diffusers").UNet2DConditionModel(**blocks, **sizes, layers_per_block=1))


@pytest.mark.parametrize("processor", ["AttnProcessor2_0", "AttnProcessor"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_diffusers_unet(padding, processor):
    model, diffusers = unet(), pytest.importorskip("diffusers")
    model.set_attn_processor(getattr(diffusers.models.attention_processor, processor)())
    latents, text = torch.randn(2, 4, 4, 4), torch.randn(2, 9, 8)
    kept = None if padding == "none" else kept_by(padding, 9, "cpu")
    assert_all_attention_moved(*check(model, lambda model: model(latents, 3, text, encoder_attention_mask=kept).sample))


def test_diffusers_vae_with_its_head_of_512():
    model = livened(pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=[512])).encoder.mid_block
    x = torch.randn(1, 512, 3, 3)
    assert_all_attention_moved(*check(model, lambda model: model(x)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
def test_torchs_encoder(padding, causal):
    model = livened(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True), 2))
    x, kept = torch.randn(2, 14, 32), kept_by(padding, 14, "cpu")
    masks = torch.ones(14, 14).triu(1).bool() if causal else None, None if padding == "none" else ~kept
    report, seen = check(model, lambda model: model(x, *masks)[kept])
    assert_all_attention_moved(report, seen)
    assert all(bias.numel() < 2 * 2 * 14 * 14 for _, call in seen for bias in call.biases)


@pytest.mark.parametrize(
    "settings", [{}, {"kdim": 8, "vdim": 8}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str
)
def test_multihead_attention(settings, device):
    model = livened(nn.MultiheadAttention(32, 2, **settings)).to(device)
    x, memory = torch.randn(7, 2, 32, device=device), torch.randn(9, 2, model.kdim, device=device)
    masks = {"key_padding_mask": ~kept_by("left", 9, device), "attn_mask": torch.eye(7, 9, device=device).bool()}
    assert_all_attention_moved(*check(model, lambda own: own(x, memory, memory, **masks, need_weights=False)[0]))


def compiled_cases(name):
    if name in TIMM:
        model, images = pytest.importorskip("timm").create_model(name, **TIMM[name]).eval(), torch.randn(2, 3, 16, 16)
        return model, lambda own: own(images)
    if name == "unet":
        model, inputs = unet(), (torch.randn(2, 4, 4, 4), torch.tensor(3), torch.randn(2, 9, 8))
        return model, lambda own: own(*inputs).sample
    kind, settings = TEXT.get(name) or (name, CAUSAL_FILTERS[name])
    return built(kind, "cpu", **settings), on_text("right", "cpu")


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*TIMM, *TEXT, "lfm2", "unet"])
def test_compiling_gives_the_same_graphs_and_results(name, fresh_compiler):
    (model, forward), found, graphs = compiled_cases(name), [], []
    for own in twins(livened(model))[:2]:
        torch.compiler.reset()
        counter = torch._dynamo.testing.CompileCounter()
        own.compile(backend=counter)
        found.append(results(own, forward))
        graphs.append(counter.frame_count)
    assert_same(*found)
    assert 0 < graphs[0] <= graphs[1]

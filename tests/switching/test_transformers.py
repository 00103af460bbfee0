"""What is particular to accelerating transformers' models."""

import subprocess
import sys

import pytest
import torch
from accelerated import assert_same, livened, passes, results, twins

import pullback
from pullback.compat import _transformers_layer

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
MODELS = {
    "llama": ("AutoModelForCausalLM", SMALL | {"num_key_value_heads": 1}),
    "mistral": ("AutoModelForCausalLM", SMALL | {"num_key_value_heads": 1, "sliding_window": 4}),
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 50}),
    "bloom": ("AutoModelForCausalLM", {"hidden_size": 32, "n_layer": 2, "n_head": 2, "vocab_size": 50}),
    "t5": ("AutoModelForSeq2SeqLM", T5 | {"decoder_start_token_id": 0}),
}
IDS = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
KEEP = (torch.arange(9) >= torch.tensor([[0], [3]])).long()


def built(kind, implementation=None):
    head, settings = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **settings, pad_token_id=0)
    return livened(getattr(transformers, head).from_config(config, attn_implementation=implementation)).eval()


@pytest.mark.parametrize("mask", [None, KEEP], ids=["unpadded", "padded"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "t5"])
def test_a_call_that_does_not_gain_goes_back(kind, implementation, mask):
    model, forward = built(kind, implementation), lambda own: own(IDS, mask, labels=IDS).logits
    expected, report = results(model, forward), pullback.accelerate(model)
    with passes() as seen:
        assert_same(results(model, forward), expected, share=1e-6)
    assert not seen and set(report.stayed.values()) == {"it is not on a GPU"}


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_generation(kind, always, cache, monkeypatch):
    monkeypatch.setattr(_transformers_layer, "LEAST_RELATIVE_LENGTH", 2)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    model, options = built(kind), options | {"attention_mask": KEEP, "cache_implementation": cache}
    expected = model.generate(IDS, **options).logits
    pullback.accelerate(model, always=always)
    torch.testing.assert_close(model.generate(IDS, **options).logits, expected)


@pytest.mark.parametrize("kind", MODELS)
def test_weights_are_given_when_asked_for(kind, monkeypatch):
    monkeypatch.setattr(_transformers_layer, "LEAST_RELATIVE_LENGTH", 2)
    ours, model, report = twins(built(kind, "eager"))
    name = "decoder_attentions" if kind == "t5" else "attentions"
    torch.testing.assert_close(*(own(IDS, labels=IDS, output_attentions=True)[name] for own in (ours, model)))
    assert set(report.stayed.values()) == {"its weights are asked for, and our kernels store none"}


@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_a_hook_gets_the_weights(kind):
    seen = []
    for model in twins(built(kind, "eager"))[:2]:
        layer = next(own for own in model.modules() if "Attention" in type(own).__name__)
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
        model(IDS)
    torch.testing.assert_close(*seen)


def test_with_a_mask_positions_may_restart():
    batch = {"input_ids": IDS[:1], "position_ids": torch.arange(9)[None] % 5, "attention_mask": KEEP[:1]}
    torch.testing.assert_close(*(own(**batch).logits for own in twins(built("gpt2"))[:2]))


def test_a_model_with_the_same_config_is_untouched():
    config = transformers.LlamaConfig(**SMALL)
    first, second = transformers.LlamaModel(config), transformers.LlamaModel(config)
    pullback.accelerate(first)
    report = pullback.accelerate(first, always=True)
    with passes() as seen:
        second(IDS)
    assert not seen and first.config.to_dict() == config.to_dict()
    report.undo()
    assert first.config._attn_implementation == first.layers[0].self_attn.config._attn_implementation == "sdpa"


def test_continuous_batching_gets_an_implementation_that_it_knows():
    pullback.accelerate(model := built("llama"))
    model.init_continuous_batching()
    assert "sdpa" in model.config._attn_implementation


def test_an_explicit_implementation_stays_explicit():
    pullback.compat.transformers.register()
    report = pullback.accelerate(model := built("llama", "pullback"))
    model(IDS)
    assert len(report.moved) == 2
    report.undo()
    assert model.config._attn_implementation == "pullback"


def test_documents_stay_apart_whatever_their_size():
    pullback.accelerate(model := built("llama"))
    packed = model(IDS.view(1, -1), position_ids=torch.arange(9).repeat(2)[None]).logits
    torch.testing.assert_close(packed.view(2, 9, -1), model(IDS).logits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["mistral", "t5"])
def test_compiled_and_exported(kind, fresh_compiler, monkeypatch):
    monkeypatch.setattr(_transformers_layer, "LEAST_RELATIVE_LENGTH", 2)
    ours, model, _ = twins(built(kind))
    batch = {"input_ids": IDS, "labels": IDS, "use_cache": False}
    with passes() as seen:
        torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(**batch), model(**batch))
    program = torch.export.export(ours, (), batch)
    assert seen and "ops.pullback" not in program.graph_module.code
    torch.testing.assert_close(program.module()(**batch), model(**batch))


@pytest.mark.sweep
def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    torch.save(twins(built("llama"))[0], tmp_path / "model.pt")
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False)(torch.ones(1, 3).long())"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


@pytest.mark.gpu
def test_t5_base_trains_at_16k_tokens():
    sizes = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
    with torch.device("cuda"):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).bfloat16()
        ids = torch.randint(1000, (1, 2**14))
    report = pullback.accelerate(model)
    torch.cuda.reset_peak_memory_stats()
    model(ids, labels=ids).loss.backward()
    assert len(report.moved) == 24 and all(name.endswith("EncDecAttention") for name in report.stayed)  # no bias
    assert all(own.grad.isfinite().all() for own in model.parameters())
    assert torch.cuda.max_memory_allocated() < 40 * 2**30

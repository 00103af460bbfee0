import copy

import pytest
import torch
from tiers import sweep

import pullback
from pullback.compat._causal_mask import CausalMask

transformers = pytest.importorskip("transformers")
pullback.compat.transformers.register()

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}


def twins(auto, config, device):
    models = [auto.from_config(copy.deepcopy(config), attn_implementation=name) for name in ("pullback", "eager")]
    models[1].load_state_dict(models[0].state_dict())
    return [model.to(device).eval() for model in models]


def t5_twins(device):
    return twins(transformers.AutoModelForSeq2SeqLM, transformers.T5Config(**T5, decoder_start_token_id=0), device)


def padded_text(device, length=21, kept=13):
    ids = torch.randint(2, 50, (2, length), device=device)
    mask = torch.ones_like(ids)
    mask[1, kept:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def assert_same_loss_and_gradients(models, batch):
    results = []
    for model in models:
        loss = model(**batch).loss
        loss.backward()
        results.append({"loss": loss, **{name: x.grad for name, x in model.named_parameters()}})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pads_decoder", [False, True])
def test_t5(device, pads_decoder):
    target = padded_text(device, 9, 5)
    batch = padded_text(device) | {"labels": target["labels"]}
    if pads_decoder:
        batch["decoder_attention_mask"] = target["attention_mask"]
    assert_same_loss_and_gradients(t5_twins(device), batch)


def test_t5_generates_from_its_cache(device):
    batch = padded_text(device)
    del batch["labels"]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(model.generate(**batch, **options).logits for model in t5_twins(device)))


@pytest.mark.parametrize("kept", [21, 13], ids=["unpadded", "padded"])
@pytest.mark.parametrize("window", [None, 5])
def test_causal_model_with_grouped_heads(device, kept, window):
    config = transformers.MistralConfig(**SMALL, num_key_value_heads=1, sliding_window=window)
    assert_same_loss_and_gradients(
        twins(transformers.AutoModelForCausalLM, config, device), padded_text(device, kept=kept)
    )


GROUPED = {**SMALL, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3}
DECODERS = {
    "llama": GROUPED,
    "gemma2": {**GROUPED, "sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gpt_oss": {**GROUPED, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "doge": {**SMALL, "num_key_value_heads": 1, "keep_window_size": 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("kept", [21, 13], ids=["unpadded", "padded"])
@pytest.mark.parametrize("model_type", DECODERS)
def test_decoders(device, model_type, kept):
    config = transformers.AutoConfig.for_model(model_type, **DECODERS[model_type])
    models = twins(transformers.AutoModelForCausalLM, config, device)
    assert_same_loss_and_gradients(models, padded_text(device, kept=kept))


def test_bert(device):
    models = twins(transformers.AutoModelForMaskedLM, transformers.BertConfig(**SMALL), device)
    assert_same_loss_and_gradients(models, padded_text(device))


def generations(models, batch, tokens):
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    return [model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True) for model in models]


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_generation_with_left_padding(device, model_type):
    config = transformers.AutoConfig.for_model(model_type, **DECODERS[model_type])
    batch = {name: x.flip(1) for name, x in padded_text(device, 66, 40).items() if name != "labels"}
    results = generations(twins(transformers.AutoModelForCausalLM, config, device), batch, 3)
    torch.testing.assert_close(*(result.logits for result in results), rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
def test_pretrained_gpt2_generates_the_same_tokens():
    name, device = "openai-community/gpt2", "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
        load = transformers.AutoModelForCausalLM.from_pretrained
        models = [load(name, attn_implementation=own).to(device) for own in ("pullback", "eager")]
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    prompts = ["The gradient of a sum is", "Long ago, in a small town by the sea, there lived a"]
    ours, eager = generations(models, tokenizer(prompts, padding=True, return_tensors="pt").to(device), 12)
    assert torch.equal(ours.sequences, eager.sequences)


def test_float_mask_gets_its_gradient_in_swin(device, without_cudnn):
    config = transformers.SwinConfig(
        image_size=16, patch_size=2, embed_dim=16, depths=[2], num_heads=[2], window_size=4
    )
    batch = {"pixel_values": torch.randn(1, 3, 16, 16, device=device), "labels": torch.tensor([1], device=device)}
    assert_same_loss_and_gradients(twins(transformers.AutoModelForImageClassification, config, device), batch)


def test_padding_becomes_a_key_only_mask():
    model, batch = t5_twins("cpu")[0], padded_text("cpu")
    mask = transformers.masking_utils.create_bidirectional_mask(
        model.config, torch.zeros(2, 21, 16), batch["attention_mask"]
    )
    assert mask.shape == (2, 1, 21, 21)
    assert mask.stride(2) == 0


def test_models_that_take_causality_from_the_mask():
    umt5 = transformers.UMT5Config(**T5, decoder_start_token_id=0)
    assert_same_loss_and_gradients(twins(transformers.AutoModelForSeq2SeqLM, umt5, "cpu"), padded_text("cpu", kept=21))
    doge = transformers.DogeConfig(**SMALL)
    assert_same_loss_and_gradients(twins(transformers.AutoModelForCausalLM, doge, "cpu"), padded_text("cpu", kept=21))


@pytest.mark.parametrize("model_type", ["bloom", "xglm", "mpt"])
def test_models_outside_the_interface_are_refused(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with pytest.raises(ValueError, match='does not support attn_implementation="pullback"'), torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="pullback")


def test_keys_chosen_by_an_indexer_are_not_ignored():
    q, attend = torch.ones(1, 1, 4, 8), transformers.AttentionInterface()["pullback"]
    with pytest.raises(NotImplementedError, match="passes indices"):
        attend(torch.nn.Identity(), q, q, q, None, indices=torch.zeros(1, 4, 2, dtype=torch.int32))


def test_what_is_unsupported_raises():
    with pytest.raises(NotImplementedError, match="output_attentions"):
        t5_twins("cpu")[0](**padded_text("cpu"), output_attentions=True)


@pytest.fixture
def calls(monkeypatch):
    """Each call's function and keywords."""
    seen = []
    for name in ("attention", "attention_varlen"):

        def record(*arguments, name=name, **keywords):
            seen.append((name, keywords))
            return getattr(pullback, name)(*arguments, **keywords)

        monkeypatch.setattr(pullback.compat.transformers, name, record)
    return seen


def test_pegasus_x_does_not_see_the_future(device):
    sizes = {f"{side}coder_{name}": 2 for side in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.PegasusXConfig(vocab_size=50, d_model=16, block_size=4, num_global_tokens=2, **sizes)
    model = twins(transformers.AutoModelForSeq2SeqLM, config, device)[0]
    ids = torch.randint(2, 49, (1, 8), device=device)
    changed = ids + (torch.arange(8, device=device) == 7)
    first, second = (model(input_ids=ids, decoder_input_ids=own).logits for own in (ids, changed))
    assert torch.equal(first[:, :-1], second[:, :-1])
    assert not torch.equal(first[:, -1], second[:, -1])


def llama_twins(device="cpu", **settings):
    return twins(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**GROUPED, **settings), device)


@pytest.mark.parametrize("mode", ["plain", "inference", "checkpointed", "compiled layers", *sweep("compiled")])
def test_an_unpadded_causal_batch_needs_no_mask(mode, calls, monkeypatch, fresh_compiler):
    (ours, eager), ids = llama_twins(), torch.randint(50, (2, 9))
    if mode == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    forward = torch.compile(ours, fullgraph=True, backend="aot_eager") if mode == "compiled" else ours
    for layer in ours.model.layers if mode == "compiled layers" else ():
        layer.compile(fullgraph=True, backend="eager")
    monkeypatch.delattr(CausalMask, "built")
    with torch.inference_mode(mode == "inference"):
        loss = forward(ids, labels=ids).loss
    if mode != "inference":
        loss.backward()
    torch.testing.assert_close(loss, eager(ids, labels=ids).loss)
    # transformers 5.17 builds every mask while it is compiled, for SDPA too.
    probe = torch.compile(transformers.masking_utils.sdpa_mask, backend="eager", disable=mode != "compiled")
    skips = probe(batch_size=1, q_length=2, kv_length=2) is None
    assert {(own["causal"], own["mask"][0] is None) for _, own in calls} == {("top-left" if skips else False, skips)}


@pytest.mark.parametrize("inference", [False, True])
def test_a_causal_mask_is_a_real_one_to_a_model_that_computes_with_it(inference):
    attend, (q, k, v) = transformers.AttentionInterface()["pullback"], torch.randn(3, 1, 2, 5, 8)
    expected = torch.ones(1, 1, 5, 5, dtype=torch.bool).tril()
    with torch.inference_mode(inference):
        mask = CausalMask((1, 1, 5, 5), "cpu")
        assert mask.to("cpu") is mask and mask.to("meta").device.type == "meta"
        assert torch.equal(1 - mask.to(torch.float32), 1 - expected.float())
        assert torch.equal(expected & mask, mask.clone())
        assert torch.equal(torch.cat([~mask, mask[..., :2]], dim=-1), torch.cat([~expected, expected[..., :2]], -1))
        assert torch.equal(torch.zeros(5, 5).masked_fill(mask=mask, value=1), expected.float())
        mask[..., 0, 3] = expected[..., 0, 3] = True
        torch.testing.assert_close(*(attend(torch.nn.Identity(), q, k, v, own)[0] for own in (mask, expected)))


def test_a_causal_mask_in_a_function_that_the_compiler_gives_up(fresh_compiler):
    def combined(mask, x):
        for _ in range(1):
            torch._dynamo.graph_break()
        return x.add(mask), x.mul(mask), torch.minimum(x, mask), torch.maximum(x, mask)

    mask, x = CausalMask((1, 1, 5, 5), "cpu"), torch.randn(5, 5)
    expected = combined(torch.ones(1, 1, 5, 5, dtype=torch.bool).tril(), x)
    torch.testing.assert_close(torch.compile(combined, backend="eager")(mask, x), expected)


def test_a_model_that_slices_its_mask():
    """Gemma 4 computes only the last queries in its last layers, which a mask of None would align wrongly."""
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    sizes = {"global_head_dim": 16, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}
    config = transformers.AutoConfig.for_model("gemma4_text", **GROUPED | layers | sizes)
    ids = torch.randint(2, 50, (2, 9))
    models = twins(transformers.AutoModelForCausalLM, config, "cpu")
    with torch.no_grad():
        torch.testing.assert_close(*(model(ids, logits_to_keep=3).logits for model in models), rtol=1e-4, atol=1e-4)


PACKING = {
    "llama": (GROUPED, {}, "attention_varlen"),
    "llama without a cache": (GROUPED, {"use_cache": False}, "attention"),
    "mistral": (GROUPED | {"sliding_window": 3}, {}, "attention_varlen"),
    "bert": (SMALL | {"initializer_range": 0.3}, {}, None),
    "bert without positions": (SMALL | {"initializer_range": 0.3}, {"position_ids": None}, "attention_varlen"),
}


@pytest.mark.parametrize("case", PACKING)
def test_flattened_documents_are_as_separate_calls(device, case, calls):
    settings, arguments, function = PACKING[case]
    config = transformers.AutoConfig.for_model(case.split()[0], **settings)
    ours, eager = models = twins(transformers.AutoModel, config, device)
    if "position_ids" in arguments:
        for model in models:
            torch.nn.init.zeros_(model.embeddings.position_embeddings.weight).requires_grad_(False)
    documents = [torch.randint(2, 50, (length,)) for length in (7, 1, 5)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": own.tolist()} for own in documents])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    hidden = ours(**batch | arguments)[0], torch.cat([eager(own[None].to(device))[0] for own in documents], 1)
    torch.testing.assert_close(*hidden, rtol=1e-4, atol=1e-4)
    cotangent = torch.randn_like(hidden[0])
    gradients = [
        torch.autograd.grad(out, model.get_input_embeddings().weight, cotangent)
        for out, model in zip(hidden, models, strict=True)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert function is None or {name for name, _ in calls} == {function}


@pytest.mark.parametrize(
    ("model_type", "bounds"),
    [
        ("llama", None),
        ("llama", [0, 3, 8]),
        ("llama", torch.tensor([[0, 3, 8]])),
        ("stablelm", torch.tensor([0, 3, 8])),
    ],
    ids=["positions alone", "a list", "a row", "bounds that are not handed on"],
)
def test_documents_are_parted_however_they_are_given(model_type, bounds):
    config = transformers.AutoConfig.for_model(model_type, **GROUPED)
    (ours, eager), ids = twins(transformers.AutoModelForCausalLM, config, "cpu"), torch.randint(50, (1, 8))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    packed = ours(ids, position_ids=positions, **({} if bounds is None else {"cu_seq_lens_q": bounds})).logits
    torch.testing.assert_close(packed, torch.cat([eager(own).logits for own in ids.split([3, 5], 1)], 1))


@pytest.mark.parametrize("model_type", ["llama", "stablelm", "falcon"])
@pytest.mark.parametrize(
    "rows", [[[5, 1, 2]], [[1, 1, 6]], [[7, 1]], [[3, 5], [8]], [[8], [8]]], ids=lambda rows: str(rows).replace(" ", "")
)
def test_positions_alone_part_documents(model_type, rows):
    settings = SMALL | {"initializer_range": 0.3} if model_type == "falcon" else GROUPED
    config = transformers.AutoConfig.for_model(model_type, **settings)
    try:
        ours, eager = twins(transformers.AutoModelForCausalLM, config, "cpu")
    except ValueError:
        pytest.skip("this release's Falcon is outside the attention interface")
    ids = torch.randint(50, (len(rows), 8))
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    alone = [eager(own[None]).logits[0] for row, lengths in zip(ids, rows, strict=True) for own in row.split(lengths)]
    packed = ours(ids, position_ids=positions).logits
    torch.testing.assert_close(packed.flatten(0, 1), torch.cat(alone), rtol=1e-4, atol=1e-4)


def test_compiled_layers_refuse_documents_that_they_cannot_read(fresh_compiler):
    ours, ids = llama_twins()[0], torch.randint(50, (1, 4))
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    ours(ids, position_ids=torch.tensor([[0, 1, 2, 3]]))
    with pytest.raises(RuntimeError, match="needs cu_seq_lens_q, or use_cache=False"):
        ours(ids, position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_one_document_may_go_on_from_a_cache():
    (ours, eager), ids = llama_twins(), torch.randint(50, (1, 8))
    bounds = {"cu_seq_lens_q": torch.tensor([0, 1]), "cu_seq_lens_k": torch.tensor([0, 8])}
    last = ours(ids[:, 7:], past_key_values=ours(ids[:, :7]).past_key_values, **bounds).logits
    torch.testing.assert_close(last, eager(ids).logits[:, 7:])


def test_queries_and_keys_have_the_same_bounds():
    with pytest.raises(ValueError, match="cu_seq_lens_k must equal cu_seq_lens_q"):
        llama_twins()[0](torch.zeros(1, 4).long(), cu_seq_lens_q=[0, 1, 4], cu_seq_lens_k=[0, 2, 4])


def test_bounds_cover_every_token():
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 1, 3]))
    with pytest.raises(ValueError, match="cu_seq_lens_q must end at the 4 tokens that attention gets, but ends at 3"):
        llama_twins()[0](torch.zeros(1, 4).long(), **bounds)


def test_one_pair_of_bounds_cannot_describe_an_encoder_and_a_decoder():
    bounds, ids = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 1, 4])), torch.ones(1, 4).long()
    sizes = {f"{side}coder_{name}": 1 for side in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    model = twins(transformers.AutoModel, transformers.BartConfig(vocab_size=50, d_model=8, **sizes), "cpu")[0]
    with pytest.raises(NotImplementedError, match="takes padding-free batches only"):
        model(ids, **bounds)


@pytest.mark.parametrize("name", ["pullback", {"": "pullback"}], ids=["name", "dict"])
def test_switching_t5_reaches_every_layer(name, calls):
    model, batch = t5_twins("cpu")[1], padded_text("cpu")
    expected = model(**batch).loss
    model.set_attn_implementation(name)
    torch.testing.assert_close(model(**batch).loss, expected)
    assert len(calls) == 6
    model.set_attn_implementation("eager")
    assert torch.equal(model(**batch).loss, expected)
    assert len(calls) == 6


def test_switching_one_part_leaves_the_others(calls):
    config = transformers.CLIPConfig(text_config=SMALL, vision_config=SMALL | {"image_size": 32})
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    model.set_attn_implementation({"text_config": "pullback"})
    model(torch.randint(50, (1, 4)), torch.randn(1, 3, 32, 32))
    assert [own["causal"] for _, own in calls] == ["top-left"]


@pytest.mark.parametrize("model_type", ["bloom", "sam"])
def test_a_model_that_cannot_switch_raises_and_stays_as_it_was(model_type):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type)
        with pytest.raises(ValueError, match='does not support attn_implementation="pullback"'):
            transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="pullback")
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(ValueError, match='does not support attn_implementation="pullback"'):
        model.set_attn_implementation("pullback")
    assert model.config._attn_implementation == "eager"


def test_an_exported_llama_takes_any_length():
    ours, eager = twins(transformers.AutoModel, transformers.LlamaConfig(**SMALL), "cpu")

    def batch(length):
        padding = (torch.arange(length) < torch.tensor([[length], [length - 1]])).long()
        return {"input_ids": torch.randint(50, (2, length)), "attention_mask": padding, "use_cache": False}

    length = {1: torch.export.Dim("length", min=2, max=1000)}
    exported = torch.export.export(ours, (), batch(6), dynamic_shapes=(length, length, None)).module()
    for given in map(batch, (3, 21, 200)):
        torch.testing.assert_close(exported(**given).last_hidden_state, eager(**given).last_hidden_state)

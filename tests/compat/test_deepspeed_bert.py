import copy
from types import SimpleNamespace

import pytest
import torch
from oracle import formula

from pullback.compat.deepspeed import BertSparseSelfAttention, FixedSparsityConfig, SparseAttentionUtils

PATTERN = FixedSparsityConfig(2, num_local_blocks=2)
KEPT = PATTERN.make_layout(64)[0].bool().repeat_interleave(16, 0).repeat_interleave(16, 1)
SIZES = {"hidden_size": 16, "num_attention_heads": 2}


def tiny_model(family, kind="ForMaskedLM", **options):
    transformers = pytest.importorskip("transformers")
    positions = 26 if family == "Roberta" else 24
    config = getattr(transformers, f"{family}Config")(
        **SIZES, vocab_size=20, num_hidden_layers=2, intermediate_size=8, max_position_embeddings=positions, **options
    )
    config.initializer_range = 0.5  # so that attention is far from uniform
    return getattr(transformers, family + kind)(config).double().eval()


def test_bert_self_attention():
    module = BertSparseSelfAttention(SimpleNamespace(**SIZES), PATTERN).double()
    hidden = torch.randn(2, 64, 16, dtype=torch.float64, requires_grad=True)
    mask = -1e4 * (torch.rand(2, 1, 1, 64) < 0.2).double()
    qkv = [project(hidden).view(2, 64, 2, 8).transpose(1, 2) for project in (module.query, module.key, module.value)]
    results = module(hidden, mask), formula(*qkv, mask, KEPT)[0].transpose(1, 2).flatten(2)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), (hidden, *module.parameters())) for x in results))
    assert module.state_dict()["sparse_self_attention.master_layout"].shape == (2, 128, 128)
    with pytest.raises(ValueError, match=r"attention_mask must be \[B, N\], \[2, 64\]"):
        module(hidden, mask[..., :60])
    with pytest.raises(TypeError, match="attention_mask must be a float tensor to add"):
        module(hidden, (mask == 0).long())
    with pytest.raises(ValueError, match="pad_to_block_size"):
        module(hidden[:, :60], None)


@pytest.mark.parametrize(("positions", "blocks"), [(512, 128), (2050, 128), (4096, 256)])
def test_master_layout_covers_the_positions(positions, blocks):
    module = BertSparseSelfAttention(SimpleNamespace(**SIZES, max_position_embeddings=positions), PATTERN)
    assert module.sparse_self_attention.master_layout.shape == (2, blocks, blocks)


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("length", [55, 64])
def test_converted_model_is_the_dense_one_under_a_mask(family, implementation, length):
    model = SparseAttentionUtils.extend_position_embedding(tiny_model(family, attn_implementation=implementation), 64)
    dense, ids = copy.deepcopy(model), torch.randint(2, 20, (2, length))
    assert SparseAttentionUtils.replace_model_self_attention_with_sparse_self_attention(model, 64, PATTERN) is model

    pad_len, padded, mask, *_ = SparseAttentionUtils.pad_to_block_size(
        16, ids, None, None, None, None, model.config.pad_token_id, None
    )
    logits = SparseAttentionUtils.unpad_sequence_output(pad_len, model(padded, attention_mask=mask).logits)
    expected = dense(ids, attention_mask=KEPT[None, None, :length, :length].double().log()).logits
    torch.testing.assert_close(logits, expected)
    pairs = ((logits, model), (expected, dense))
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), list(own.parameters())) for x, own in pairs))


@pytest.mark.parametrize(("family", "reserved"), [("Bert", 0), ("Roberta", 2)])
def test_positions_repeat(family, reserved):
    model = tiny_model(family, "Model")
    table = model.embeddings.position_embeddings.weight
    old = table.detach().clone()
    SparseAttentionUtils.extend_position_embedding(model, 60)
    assert torch.equal(table, torch.cat((old, old[reserved:], old[reserved : reserved + 12])))
    assert model.config.max_position_embeddings == 60 + reserved
    with pytest.raises(ValueError, match="more than the model's 60 positions, but got 60"):
        SparseAttentionUtils.extend_position_embedding(model, 60)


def test_layers_keep_their_way_of_calling():
    original = BertSparseSelfAttention(SimpleNamespace(**SIZES), PATTERN)
    current = tiny_model("Bert", "Model").float().encoder.layer[0].attention.self
    current.query, current.key, current.value = original.query, original.key, original.value
    layers = [SimpleNamespace(attention=SimpleNamespace(self=own)) for own in (original, current)]
    replace = SparseAttentionUtils.replace_self_attention_layer_with_sparse_self_attention_layer
    old, new = (layer.attention.self for layer in replace(SimpleNamespace(**SIZES), layers, PATTERN))

    hidden, kept = torch.randn(2, 32, 16), torch.rand(2, 32) < 0.8
    torch.testing.assert_close(new(hidden, kept)[0], old(hidden, kept.float().log()))
    with pytest.raises(NotImplementedError, match="output_attentions"):
        new(hidden, output_attentions=True)
    with pytest.raises(NotImplementedError, match="takes no cache"):
        new(hidden, past_key_values=object())
    with pytest.raises(NotImplementedError, match="is_decoder"):
        replace(SimpleNamespace(**SIZES, is_decoder=True), layers, PATTERN)
    with pytest.raises(ValueError, match="must be a BERT or a RoBERTa"):
        SparseAttentionUtils.replace_model_self_attention_with_sparse_self_attention(new, 64, PATTERN)


def test_padding_every_input():
    embed, ones = torch.nn.Embedding(9, 4), torch.ones(1, 3, dtype=torch.int64)
    pad_len, *padded, embeds = SparseAttentionUtils.pad_to_block_size(4, ones, ones, ones, ones, embed(ones), 7, embed)
    assert pad_len == 1
    assert torch.cat(padded).tolist() == [[1, 1, 1, 7], [1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 1, 7]]
    assert torch.equal(embeds, embed(padded[0]))
    with pytest.raises(ValueError, match="input_ids or inputs_embeds"):
        SparseAttentionUtils.pad_to_block_size(4, None, ones, None, None, None, 7, embed)


def test_tokenizer_length():
    tokenizer = SimpleNamespace(model_max_length=512, init_kwargs={})
    assert SparseAttentionUtils.update_tokenizer_model_max_length(tokenizer, 4096) is tokenizer
    assert vars(tokenizer) == {"model_max_length": 4096, "init_kwargs": {"model_max_length": 4096}}

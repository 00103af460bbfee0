"""Steps as users' loops take them, for counting what the host does. Each function returns one."""

import itertools
import random

import torch

import pullback


def trained(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def _step(function, *inputs):
    dout = torch.zeros_like(function())
    return lambda: torch.autograd.grad(function(), inputs, dout)


def attention():
    q, k, v, bias = trained(2, 4, 16, 32), trained(2, 4, 16, 32), trained(2, 4, 16, 32), trained(1, 4, 16, 16)
    mask = torch.ones(2, 1, 1, 16, dtype=torch.bool)
    return _step(lambda: pullback.attention(q, k, v, bias=bias, mask=mask), q, k, v, bias)


def sm90():
    q, k, v = (trained(8, 32, 512, 128) for _ in range(3))
    return _step(lambda: pullback.attention(q, k, v), q, k, v)


def depthwise():
    layer, x = pullback.nn.Conv1d(8, 8, 2, groups=8).bfloat16(), trained(1, 8, 8)
    return _step(lambda: layer(x), x, *layer.parameters())


def sparse():
    layout = pullback.BlockLayout.sliding_window(32, 16)
    x = trained(1, layout.count, 16, 16)
    return _step(lambda: pullback.sparse_softmax(x, layout), x)


def decoding():
    lengths, q = itertools.count(610), trained(4, 1, 8, 64).transpose(1, 2)

    @torch.no_grad()
    def step():
        k, v = (q.new_empty(4, 2, length, 64) for length in [next(lengths)] * 2)
        pullback.attention(q, k, v, mask=k.new_empty(4, 1, 1, k.shape[2], dtype=torch.bool))

    return step


def packed_batches():
    draw = random.Random(0)

    def step():
        lengths = [draw.randint(70, 300) for _ in range(draw.randint(3, 9))]
        q, k, v = (trained(sum(lengths), 2, 32) for _ in range(3))
        bounds, longest = torch.tensor([0, *lengths]).cumsum(0), max(lengths)
        pullback.attention_varlen(q, k, v, bounds, bounds, longest, longest, causal=True).backward(q.detach())

    return step


def _model(auto, model_type, **config):
    import transformers

    pullback.compat.transformers.register()
    config = transformers.AutoConfig.for_model(model_type, **config)
    options = {} if model_type == "convnext" else {"attn_implementation": "pullback"}
    return getattr(transformers, auto).from_config(config, **options).train()


def _padded_text():
    ids = torch.randint(2, 50, (2, 20))
    return {"input_ids": ids, "attention_mask": (torch.arange(20) < torch.tensor([[20], [12]])).long()}


def t5():
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    model, batch = _model("AutoModelForSeq2SeqLM", "t5", **sizes, decoder_start_token_id=0), _padded_text()
    return lambda: model(**batch, labels=batch["input_ids"][:, :9].contiguous()).loss.backward()


def llama():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    model, batch = _model("AutoModelForCausalLM", "llama", **sizes, num_attention_heads=2), _padded_text()

    def step():
        model(**batch, labels=batch["input_ids"]).loss.backward()
        model.generate(**batch, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)

    return step


def convnext():
    model = _model("AutoModel", "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[2, 1])
    pullback.nn.swap_convolutions(model)

    def step():
        with torch.autocast("cpu"):
            out = model(torch.zeros(2, 3, 32, 32)).pooler_output
        out.sum().backward()

    return step

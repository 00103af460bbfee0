"""The benchmark's whole models, shrunk, and its rows of host time."""

import contextlib
import dataclasses
import sys
from unittest import mock

import pytest
import torch
from accelerated import passes
from tiers import sweep

import pullback
from pullback.bench import model as whole
from pullback.bench import timing
from pullback.bench.networks import Timm
from pullback.bench.run import run_all
from pullback.bench.workloads import FULL, GROUPS
from pullback.compat import transformers as adapter

CPU = torch.device("cpu")
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 64}
LLAMA = {"config": TEXT | {"num_key_value_heads": 2}, "length": 16}
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 2, "vocab_size": 64}
STAGES = {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]}
SHRUNK = {
    "T5": {"config": T5, "length": 16, "target_length": 8},
    "Triangles": {"layers": 2, "width": 32, "heads": 2, "length": 24},
    "Bert": {"config": TEXT, "length": 16},
    "Swin": {"config": {"image_size": 56, "embed_dim": 16, "depths": [2, 1], "num_heads": [1, 2]}},
    "SwinV2": {"config": {"image_size": 64, "embed_dim": 16, "depths": [2, 1], "num_heads": [1, 2]}},
    "Deberta": {"config": TEXT | {"pooler_hidden_size": 32}, "length": 16},
    "WavLM": {"config": TEXT | {"conv_dim": (8,) * 7}, "samples": 4000},
    "SamEncoder": {"config": TEXT | {"image_size": 64, "window_size": 2, "global_attn_indexes": [1], "mlp_dim": 32}},
    "Llama": LLAMA,
    "Generating": LLAMA | {"new_tokens": 3},
    "ConvNext": {"config": {"depths": STAGES["depths"], "hidden_sizes": STAGES["dims"]}, "size": 64},
    "RepLKNet": {"config": {"depths": (1, 0, 0, 1), "width": 4}, "size": 64},
    "Mamba2": {"config": {"hidden_size": 32, "num_heads": 1, "num_hidden_layers": 1, "vocab_size": 64}, "length": 16},
    "convnext_tiny": {"config": STAGES, "size": 64},
    "efficientnet_b0": {"size": 32},
    "mobilenetv3_large_100": {"size": 32},
}
SAME_WHEN_SHRUNK = ["t5-base-512", "t5-base"]
MODELS = [
    *(name for name in GROUPS["models"] if name not in SAME_WHEN_SHRUNK),
    *("convnext-t-128", "replknet-31b", "mamba2-130m"),
    *GROUPS["accelerated"],
]


def shrunk(name):
    network = FULL[name].network
    if name != "triangle-layers":
        pytest.importorskip("timm" if isinstance(network, Timm) else "transformers")
    changes = dict(SHRUNK[network.config["model_name"] if isinstance(network, Timm) else type(network).__name__])
    if hasattr(network, "config"):
        changes |= {"config": {**network.config, **changes.get("config", {})}, "batch": 3}
    return dataclasses.replace(FULL[name], network=dataclasses.replace(network, **changes))


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", (1, 1))


@pytest.mark.parametrize("name", [*MODELS, *sweep(*SAME_WHEN_SHRUNK)])
def test_contenders_agree_and_only_ours_calls_us(name):
    case = shrunk(name).prepare(CPU)
    assert [own.is_peer for own in case.contenders] == [False] + [True] * (len(case.contenders) - 1)
    for contender in case.contenders:
        contender.check()
    for contender in case.contenders:
        with passes() as calls:
            assert all(own.isfinite().all() for own in contender.step())
        assert bool(calls) != contender.is_peer


@pytest.mark.parametrize(
    "name", ["t5-small", "triangle-layers", "llama-generate", *sweep("swin-t", "convnext-t", *GROUPS["accelerated"])]
)
def test_in_bfloat16_as_on_a_gpu(name, monkeypatch):
    monkeypatch.setattr(whole, "float_dtype", lambda device: torch.bfloat16)
    (result,) = run_all([shrunk(name)], CPU, jobs=1)
    assert [own.failure for own in result.measurements] == [None] * len(result.measurements)
    assert result.speedups["python"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["t5-small", "convnext-t-128-graph"])
def test_on_a_gpu(name):
    (result,) = run_all([shrunk(name)], torch.device("cuda"), jobs=1)
    assert [own.failure for own in result.measurements] == [None] * len(result.measurements)
    assert list(result.speedups) == ["python", "gpu"]


def test_copies_share_their_weights_and_keep_them_tied():
    copies = shrunk("t5-small")._copies(CPU, torch.bfloat16)
    assert [own.model.decoder.config._attn_implementation for own in copies.values()] == ["pullback", "eager", "sdpa"]
    assert len({tuple(map(id, own.parameters)) for own in copies.values()}) == 1
    assert all(own.model.training and own.model.dtype == torch.bfloat16 for own in copies.values())
    assert not copies["pullback"].inputs["attention_mask"].all()


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("t5-small", lambda options: {"mask": None}, "the output is wrong"),
        ("llama-generate", lambda options: {"mask": None}, "the logits of token 0 is wrong"),
        ("t5-small", lambda o: {"bias": o["bias"][0] * 0.5 + o["bias"][0].detach() * 0.5}, "relative_attention_bias"),
    ],
)
def test_a_wrong_model_is_not_timed(name, fault, message, monkeypatch):
    attention = adapter.attention
    monkeypatch.setattr(
        adapter, "attention", lambda *tensors, **options: attention(*tensors, **options | fault(options))
    )
    (result,) = run_all([shrunk(name)], CPU, jobs=1)
    assert message in result.ours.failure
    assert [bool(own.step_ms) for own in result.measurements] == [False, True, True]


@pytest.mark.parametrize(("name", "package"), [("convnext-t", "timm"), ("bert-base", "transformers")])
def test_a_missing_package_is_named(name, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    (result,) = run_all([FULL[name]], CPU, jobs=1)
    assert result.ours.failure.endswith(f"this workload needs {package}: pip install {package}")


def test_a_graphed_step_is_captured_beforehand_and_then_only_replayed(monkeypatch):
    graphs = []
    for name in ("Stream", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, **options: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: (graphs.append(mock.Mock()), graphs[-1])[1])
    for number, contender in enumerate(shrunk("t5-base-graph").prepare(CPU).contenders, 1):
        contender.check()  # eager's ready-made masks must hide what the others' do
        contender.before_step()
        assert len(graphs) == number
        graphs[-1].reset_mock()
        contender.step()
        assert (len(graphs), graphs[-1].replay.call_count) == (number, 1)


@pytest.mark.parametrize("name", GROUPS["host"])
def test_host_rows(name):
    (result,) = run_all([FULL[name]], CPU, jobs=1)
    assert [own.failure for own in result.measurements] == [None] * len(result.measurements)
    assert result.speedups["python"] > 0


def test_a_chain_is_as_long_as_its_times_are_divided_by(monkeypatch):
    monkeypatch.setattr(pullback, "attention", attention := mock.Mock(wraps=pullback.attention))
    case = FULL["host-attention"].prepare(CPU)
    case.contenders[0].step()
    assert attention.call_count == case.calls == 10


def test_decoding_repeats_a_length_only_where_it_says_so(monkeypatch):
    lengths = []
    monkeypatch.setattr(pullback, "attention", lambda q, k, v: lengths.append(k.shape[2]))
    new, repeated, _ = FULL["host-decoding"].prepare(CPU).contenders
    for contender in (new, repeated, new):
        timing.loop_seconds(contender.step, CPU, 2, contender.before_step)
    assert lengths == [513, 514, 514, 514, 515, 516]

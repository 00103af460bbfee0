"""Both exporters give standard operators, which ONNX Runtime runs at other sizes than the example's."""

import io
import math
import warnings

import pytest
import torch
from dynamic_cases import CONV, EMBEDDING, EXAMPLE, LAYOUT, OTHERS, SPARSE, Case, as_ids, tables_of

import pullback
from pullback.compat.flash_attn import flash_attn_func
from pullback.functional import scaled_dot_product_attention
from pullback.ops.attention import onnx as attention_onnx

onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
pytestmark = pytest.mark.real_plans

Q, K = ("b", 4, "m", 8), ("b", 2, "n", 8)
PREPARED = pullback.prepare_mask(torch.rand(32, 48, generator=torch.Generator().manual_seed(0)) < 0.7)


def with_lse(out, lse):
    return torch.cat((out, lse[..., None]), -1)


def with_everything(q, k, pair, padding, sinks):
    options = {"causal": True, "window": (9, None), "softcap": 3.0, "sinks": sinks, "return_lse": True}
    v = k[..., :4].masked_fill(padding.transpose(2, 3) >= 1, math.nan)
    return with_lse(
        *pullback.attention(
            q, k, v, bias=(pair, padding), mask=(pullback.prepare_mask(pair < 1), padding < 1), **options
        )
    )


def in_sequences(q, k, bias, sinks, causal=True):
    def bounds(values, total):
        return torch.nn.functional.pad(as_ids(values, 4).cumsum(0), (1, 0)).clamp(max=total).int()

    sequences = bounds(bias[:, 0, 0, 0], q.shape[0]), bounds(bias[:, 0, 0, 1], k.shape[0]), 3, 4
    terms = bias, pullback.RelativeBias(bias.flatten(2)[..., :6]), pullback.ALiBi(sinks)
    options = {"bias": terms, "mask": bias[:, :1, :1] < 1, "causal": causal, "sinks": sinks, "return_lse": True}
    return with_lse(*pullback.attention_varlen(q, k, k, *sequences, **options))


def with_relative_biases(layer, q, k):
    table = torch.cat((q[0, :2, :, 0], k[0, :, 1:, 0]), 1)
    return pullback.attention(q, k, k, bias=(pullback.RelativeBias(table), pullback.ALiBi(layer.weight)))


VARLEN = [("m", 4, 8), ("n", 2, 8), ("b", 2, 3, 4), (4,)]
ATTENTION = {
    "everything": Case(with_everything, [Q, K, (2, "m", "n"), ("b", 1, 1, "n"), (4,)]),
    "empty-rows": Case(lambda q, k: with_lse(*pullback.attention(q, k, k, causal=True, return_lse=True)), [Q, K]),
    "sdpa": Case(
        lambda q, k, b: scaled_dot_product_attention(q, k, k, b, 0, True, enable_gqa=True), [Q, K, ("m", "n")]
    ),
    "alibi": Case(lambda q, k, s: flash_attn_func(q, k, k, alibi_slopes=s), [("b", "m", 4, 8), ("b", "n", 2, 8), (4,)]),
    "layout": Case(
        lambda q, k: pullback.attention(q, k, k, layout=LAYOUT, mask=PREPARED), [("b", 2, 32, 8), ("b", 1, 48, 8)]
    ),
    "relative": Case(with_relative_biases, [Q, K], lambda: torch.nn.PReLU(4)),
    "varlen": Case(in_sequences, VARLEN),
    "varlen-top-left": Case(lambda *own: in_sequences(*own, "top-left"), VARLEN),
}
CASES = ATTENTION | SPARSE | CONV | EMBEDDING
QUICK = {"everything", "layers"}  # the newer exporter takes seconds for each


def exported(case, module, dynamo, inputs=None):
    inputs = inputs or case.inputs(EXAMPLE)
    names = [f"x{place}" for place in range(len(inputs))]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if dynamo:
            shapes = {"inputs": case.axes(torch.export.Dim)}
            model = torch.onnx.export(
                module, inputs, input_names=names, dynamic_shapes=shapes, verbose=False
            ).model_proto
        else:
            axes, file = dict(zip(names, case.axes(str), strict=True)), io.BytesIO()
            torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
            model = onnx.load_from_string(file.getvalue())
    assert not [own for own in caught if own.category is torch.jit.TracerWarning]
    assert {node.domain for node in model.graph.node} == {""}
    onnx.checker.check_model(model)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return lambda *own: torch.from_numpy(session.run(None, dict(zip(names, (x.numpy() for x in own), strict=True)))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[pytest.mark.sweep] if dynamo and name not in QUICK else [])
        for name in CASES
        for dynamo in (False, True)
    ],
)
def test_the_graph_serves_any_size(name, dynamo):
    case = CASES[name]
    module = case.module()
    run = exported(case, module, dynamo)
    for sizes in (EXAMPLE, *OTHERS, EXAMPLE | {"b": 1}):
        inputs = case.inputs(sizes)
        exact = module.double()(*(own.double() for own in inputs))
        torch.testing.assert_close(run(*inputs), exact.float())


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ["everything", "sdpa", "three-steps", "layers", "pooled"])
def test_an_example_of_one_sample_fixes_no_size(name, dynamo):
    case, inputs = CASES[name], CASES[name].inputs(OTHERS[0])
    run = exported(case, module := case.module(), dynamo, case.inputs(EXAMPLE | {"b": 1}))
    torch.testing.assert_close(run(*inputs), module.double()(*(own.double() for own in inputs)).float())


BOTH = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.sweep)])


@BOTH
def test_dropout_keeps_the_mean(dynamo):
    case = Case(lambda q, k: pullback.attention(q * 0, k, torch.ones_like(k), dropout=0.25), [Q, K])
    kept = exported(case, case.module(), dynamo)(*case.inputs({"b": 8, "m": 500, "n": 1}))
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and kept.mean() == pytest.approx(1, abs=0.03)


@BOTH
def test_a_bad_id_fails_the_run(dynamo):
    def look_up(tables, ids):
        return tables(ids.long(), lengths=torch.ones_like(ids).long())

    case = Case(look_up, [(3,)], tables_of("sum", "sum"))
    run = exported(case, case.module(), dynamo, (torch.zeros(3),))
    run(torch.tensor([4.0, 8, 0]))
    for bad in (-1.0, 5.0):
        with pytest.raises(Exception, match="out of data bounds"):
            run(torch.tensor([bad, 0, 0]))


@BOTH
def test_an_unknown_feature_is_refused(dynamo, monkeypatch):
    monkeypatch.setattr(attention_onnx, "SUPPORTED", attention_onnx.SUPPORTED - {"softcap"})
    case = ATTENTION["everything"]
    with pytest.raises(Exception, match="attention with softcap cannot be exported to ONNX"):
        exported(case, case.module(), dynamo)


@BOTH
def test_arguments_are_checked(dynamo):
    case = Case(pullback.functional.conv1d, [("b", 4, "m"), (2, 3, 3)])
    with pytest.raises(Exception, match="input must be"):
        exported(case, case.module(), dynamo)

"""An accelerated model among PyTorch's tools; its report; and `undo`."""

import copy
import gc
import inspect
import io
import pickle
import re
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerated import assert_same, check, livened, passes, results, twins
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pullback
from pullback.switching import gains


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.bias = nn.Linear(8, 24), nn.Parameter(torch.randn(2, 6, 6))

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], self.bias).transpose(1, 2).flatten(2)


class WrittenOut(nn.Module):
    def forward(self, x):
        return (x @ x.transpose(1, 2)).softmax(-1) @ x


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.depthwise = nn.Conv1d(6, 6, 3, padding=1), nn.Conv1d(6, 6, 3, padding=1, groups=6)
        self.fused, self.written, self.multi = Fused(), WrittenOut(), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.written(self.fused(self.depthwise(self.dense(x))))
        return self.multi(x, x, x, need_weights=False)[0]


X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
LAYERS = ["depthwise", "fused", "written", "multi"]


def run(model):
    return model(X)


def test_the_report_tells_what_ran():
    ours, _, report = twins(Everything())
    assert not report.moved and "not yet run" in report.stayed["fused"]
    assert "With torch: 1 layer\n" in str(report) and "Not counted: 4 layers\n" in str(report)
    run(ours)
    assert list(report.moved) == LAYERS and list(report.stayed) == ["dense"]
    assert "On pullback's kernels: 4 layers\n  convolution (depthwise) (1 layer)\n    depthwise" in str(report)


def test_on_a_cpu_everything_stays():
    model = Everything()
    expected, report = results(model, run), pullback.accelerate(model)
    with passes() as seen:
        assert_same(results(model, run), expected, share=0)
    assert not seen and not report.moved and {report.stayed[name] for name in LAYERS} == {"it is not on a GPU"}


def test_the_interpreter_takes_every_call(kernel_device):
    model = Everything().to(kernel_device)
    report = pullback.accelerate(model)
    model(X.to(kernel_device))
    assert list(report.moved) == (LAYERS if kernel_device.type == "cpu" else [])


@pytest.mark.parametrize(
    ("shape", "dtype", "kind", "reason"),
    [
        ((16, 12, 512, 64), torch.bfloat16, "masked", None),
        ((512, 12, 197, 64), torch.float16, "plain", None),
        ((32, 12, 512, 64), torch.float16, "written out", None),
        ((16, 12, 512, 64), torch.float32, "masked", "16 bits"),
        ((2, 8, 4096, 256), torch.bfloat16, "masked", "wider than 128"),
        ((1, 24, 8192, 128), torch.bfloat16, "plain", "no bias or mask"),
        ((10, 12, 749, 64), torch.bfloat16, "written out", "too small"),
        ((1, 12, 128, 64), torch.bfloat16, "masked", "too small"),
    ],
)
def test_which_attention_gains(shape, dtype, kind, reason, monkeypatch):
    monkeypatch.setattr(gains, "_why_no_gpu", lambda tensor: None)
    q = torch.empty(shape, dtype=dtype, device="meta")
    found = gains.why_attention_loses(q, (*shape[:-1], shape[-2]), kind, always=False)
    assert found is None if reason is None else reason in found


def test_a_call_that_needs_no_catching_gains_at_a_smaller_size(monkeypatch):
    monkeypatch.setattr(gains, "_why_no_gpu", lambda tensor: None)
    call = torch.empty(4, 12, 512, 64, dtype=torch.bfloat16, device="meta"), (4, 12, 512, 512), "masked", False
    assert "too small" in gains.why_attention_loses(*call)
    assert gains.why_attention_loses(*call, is_handed_over=True) is None


@pytest.mark.parametrize(
    ("shape", "taps", "kind", "channels_last", "moves"),
    [
        ((64, 96, 56, 56), 49, gains.DEPTHWISE, True, True),
        ((64, 384, 14, 14), 49, gains.DEPTHWISE, True, False),
        ((64, 384, 14, 14), 49, gains.DEPTHWISE, False, True),
        ((128, 200, 14, 14), 9, gains.DEPTHWISE, False, False),
        ((8, 4096, 4096), 4, gains.DEPTHWISE, True, True),
        ((128, 256, 28, 28), 9, gains.NARROW_GROUPS, False, False),
        ((128, 64, 112, 112), 49, gains.THIN_TRANSPOSED, True, True),
    ],
)
def test_which_convolutions_gain(shape, taps, kind, channels_last, moves, monkeypatch):
    monkeypatch.setattr(gains, "_why_no_gpu", lambda tensor: None)
    x = torch.empty(shape, device="meta")
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    assert gains.why_convolution_loses(x, taps, kind, always=False) == (None if moves else "it is too small to gain")
    assert gains.why_convolution_loses(x, taps, kind, always=True) is None


@pytest.mark.parametrize(
    ("batch", "dtype", "reason"), [(8, torch.float16, None), (8, torch.float32, "16 bits"), (1, torch.float16, "small")]
)
def test_which_long_filters_gain(batch, dtype, reason, monkeypatch):
    monkeypatch.setattr(gains, "_why_no_gpu", lambda tensor: None)
    found = gains.why_convolution_loses(torch.empty(batch, 768, 749, dtype=dtype), 128, gains.LONG_GROUPED, False)
    assert found is None if reason is None else reason in found


def test_a_later_call_works_no_shape_out_on_meta_tensors(monkeypatch):
    class Averaging(nn.MultiheadAttention):
        def forward(self, x, output_attentions=False):
            return super().forward(x, x, x)

    model, x, devices, empty = Averaging(8, 2), torch.randn(5, 3, 8), [], torch.empty
    report = pullback.accelerate(model, always=True)
    first = model(x)[0]
    monkeypatch.setattr(
        torch, "empty", lambda *args, **named: (devices.append(named.get("device")), empty(*args, **named))[1]
    )
    assert torch.equal(model(x)[0], first) and "meta" not in devices
    assert list(report.moved.values()) == ["written-out attention"]


def test_a_layer_that_stays_is_not_watched_again():
    model, depths = WrittenOut(), []

    class Spy(torch.Tensor):
        def transpose(self, *axes):
            depths.append(torch._C._len_torch_function_stack())
            return super().transpose(*axes)

    pullback.accelerate(model)
    for _ in range(2):
        model(X.as_subclass(Spy))
    assert depths == [1, 0]


def test_undo_leaves_no_trace():
    model = Everything()
    before = [set(vars(own)) for own in model.modules()]
    pullback.nn.swap_convolutions(model)
    pullback.accelerate(model)
    report = pullback.accelerate(model, always=True)
    assert model.state_dict().keys() == Everything().state_dict().keys()
    assert inspect.signature(model.fused.forward) == inspect.signature(Fused().forward)
    report.undo()
    report.undo()
    assert [set(vars(own)) for own in model.modules()] == before and str(report) == "No layer is switched."


def test_another_librarys_forward_is_kept():
    model, calls = Fused(), []
    earlier = model.forward = lambda x: (calls.append("earlier"), Fused.forward(model, x))[1]
    report = pullback.accelerate(model, always=True)
    run(model)
    assert report.moved and calls == ["earlier"]
    report.undo()
    assert model.forward is earlier

    report, ours = pullback.accelerate(model, always=True), model.forward
    model.forward = lambda x: ours(x)
    report.undo()
    with passes() as seen:
        run(model)
    assert not seen


def test_deleting_a_model_frees_it():
    model = Everything()
    report = pullback.accelerate(model, always=True)
    run(model)
    parameters = [weakref.ref(own) for own in model.parameters()]
    gc.disable()
    try:
        del model
        assert [own for own in parameters if own() is not None] == []
    finally:
        gc.enable()
    report.undo()


def replicated(model):
    """As DataParallel does it, but on one device."""
    replica = model._replicate_for_data_parallel()
    replica._modules = {name: replicated(child) for name, child in model._modules.items()}
    replica._parameters = {name: copy.deepcopy(own) for name, own in model._parameters.items()}
    return replica


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), replicated])
def test_a_copy_is_accelerated_and_has_its_own_weights(copied):
    ours, model, _ = twins(Everything())
    twin = copied(ours)
    livened(ours)
    with passes() as seen:
        torch.testing.assert_close(run(twin), run(model))
    assert len(seen) == 4


@pytest.mark.parametrize("transposed", [False, True])
def test_a_masked_result_is_laid_out_as_torchs(transposed, device):
    class Masked(nn.Module):
        def forward(self, q, bias):
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                return F.scaled_dot_product_attention(q, q, q, bias)

    q = torch.randn(2, 16, 2, 8, device=device).transpose(1, 2)
    inputs = q if transposed else q.contiguous(), torch.randn(2, 2, 16, 16, device=device, requires_grad=True)
    ours, model, report = twins(Masked())
    assert ours(*inputs).stride() == model(*inputs).stride() and report.moved


def test_an_error_leaves_no_mode_behind():
    model = Fused()
    pullback.accelerate(model, always=True)
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        model(X[..., 1:])
    assert not torch.overrides.has_torch_function((X,))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        pullback.accelerate(run)


def test_what_our_checks_refuse_goes_to_torch():
    x = torch.randn(3, 1, 520)
    report, _ = check(nn.MultiheadAttention(520, 1), lambda model: model(x, x, x, need_weights=False)[0])
    assert "head size must be 1 to 512" in report.stayed[""]


def saved_and_loaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "fx": torch.fx.symbolic_trace,
    "trace": lambda model: saved_and_loaded(torch.jit.trace(model, X)),
    "script": lambda model: saved_and_loaded(torch.jit.script(model)),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "strict export": lambda model: torch.export.export(model, (X,), strict=True).module(),
    "vmap": lambda model: lambda x: torch.func.vmap(model)(x[:, None])[:, 0],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_see_torchs_own_calls(tool):
    if tool in ("trace", "script") and not hasattr(torch.jit, tool):
        pytest.skip("this torch has dropped TorchScript")
    ours, model, _ = twins(Everything())
    made = TOOLS[tool](ours)
    torch.testing.assert_close(run(made), run(model))
    assert not re.search(
        r"pullback(::|\.attention|\.conv)", str(getattr(made, "inlined_graph", getattr(made, "graph", "")))
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    ours, model, _ = twins(Everything().eval())
    torch.onnx.export(ours, (X,), path := str(tmp_path / "model.onnx"), dynamo=dynamo, input_names=["x"], verbose=False)
    torch.testing.assert_close(torch.tensor(runtime.InferenceSession(path).run(None, {"x": X.numpy()})[0]), run(model))


def test_a_feature_extractor():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    ours, model, _ = twins(Everything())
    torch.testing.assert_close(*(run(extraction.create_feature_extractor(own, ["depthwise"])) for own in (ours, model)))


def test_the_flop_count_is_torchs():
    counts = []
    for model in twins(Everything())[:2]:
        with FlopCounterMode(display=False) as counter:
            run(model).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_quantization_aware_training():
    quantization = pytest.importorskip("torch.ao.quantization")
    outputs = []
    for model in twins(nn.Sequential(nn.Conv2d(2, 2, 3, groups=2), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 2, groups=2)))[
        :2
    ]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.qconfig = quantization.get_default_qat_qconfig()
            prepared = quantization.prepare_qat(quantization.fuse_modules_qat(model, ["0", "1"]))
        assert hasattr(prepared[2], "weight_fake_quant")
        outputs.append(prepared(X[None]))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled(checkpointed, fresh_compiler):
    ours, model, _ = twins(Everything())
    forward = (lambda x: checkpoint(ours, x, use_reentrant=False)) if checkpointed else ours
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    with passes() as seen:
        assert_same(results(ours, lambda _: compiled(X)), results(model, run))
    assert [name for name, _ in seen].count("backward") == 2 and "convolution" in dict(seen)
    run(ours)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(X)


def sine_and_cosine(x):
    """Dynamo gives up a function that breaks in a loop, and compiles what that calls."""
    for _ in range(1):
        torch._dynamo.graph_break()
    return x.sin() * x.ndim, x.cos().mT.data.mT / x.shape[0]


class GivenUp(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*sine_and_cosine(x), x)


class MixedMasks(nn.Module):
    """torch warns of them, which breaks the graph."""

    def __init__(self):
        super().__init__()
        self.multi = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        masks = {"key_padding_mask": torch.arange(6).expand(2, 6) > 3, "attn_mask": torch.eye(6)}
        return self.multi(x, x, x, **masks, need_weights=False)[0]


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("kind", [GivenUp, MixedMasks])
def test_a_layer_that_the_compiler_gives_up(kind, always, fresh_compiler):
    model, x = kind(), X.clone().requires_grad_()
    expected = model(x)
    pullback.accelerate(model, always=always)
    with passes() as seen:
        found = torch.compile(model, backend="aot_eager")(x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(own, x, X) for own in (found, expected)))
    assert ("backward" in dict(seen)) == always


def test_an_uncompiled_layer_that_calls_a_function_that_the_compiler_gives_up(fresh_compiler):
    class Calls(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.function = nn.Conv1d(6, 6, 3, groups=6), sine_and_cosine

        def forward(self, x):
            q, k = self.function(x)
            weight = torch.sub(*self.function(self.conv.weight))
            return F.conv1d((q @ k.transpose(1, 2)).softmax(-1) @ x, weight, groups=6)

    ours, model, _ = twins(Calls())
    ours.function = torch.compile(sine_and_cosine, backend="aot_eager")
    torch.testing.assert_close(ours(X), model(X))


def test_deferred_weights_in_a_function_that_the_compiler_gives_up(fresh_compiler):
    class Returns(nn.Module):
        def forward(self, x, output_attentions=False):
            weights = (x @ x.transpose(1, 2)).softmax(-1)
            return weights @ x, weights

    ours, model, report = twins(Returns())
    found = torch.compile(sine_and_cosine, backend="eager")(ours(X)[1])
    assert report.moved
    torch.testing.assert_close(found, sine_and_cosine(model(X)[1]))


def test_blocks_that_are_compiled_alone_share_a_graph(fresh_compiler):
    blocks = nn.Sequential(*(nn.Sequential(nn.Conv1d(6, 6, 3, padding=1, groups=6), Fused()) for _ in range(3)))
    ours, model, _ = twins(blocks)
    x, compiled = X.clone().requires_grad_(), [torch.compile(own, fullgraph=True, backend="eager") for own in ours]
    first = compiled[0](x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled[2](compiled[1](first)), model(x))


@pytest.mark.parametrize("way", ["reentrant", "plain", "selective"])
def test_checkpointing_repeats_the_dropout(way):
    model = nn.MultiheadAttention(8, 2, dropout=0.5)
    report, options = pullback.accelerate(model, always=True), {"use_reentrant": way == "reentrant"}
    if way == "selective":
        options["context_fn"] = lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([])
    x, attend = X.clone().requires_grad_(), lambda x: model(x, x, x, need_weights=False)[0]
    assert_same(results(model, lambda _: checkpoint(attend, x, **options)), results(model, lambda _: attend(x)), 1e-6)
    assert report.moved


def test_weights_that_multihead_attention_is_asked_for_are_torchs():
    x = X.clone().requires_grad_()
    report, _ = check(nn.MultiheadAttention(8, 2, 0.5), lambda own: checkpoint(own, x, x, x, use_reentrant=True)[1], 0)
    assert "returns" in report.stayed[""]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_inference_path_is_kept():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    ours, padding = twins(model)[0], torch.arange(6) >= torch.tensor([[6], [4]])
    with torch.no_grad():
        assert torch.equal(*(own(X, src_key_padding_mask=padding) for own in (ours, model)))
        assert torch.equal(*(own.layers[0].self_attn(X, X, X)[0] for own in (ours, model)))


@pytest.mark.gpu
def test_large_calls_move_by_default():
    model = nn.TransformerEncoderLayer(256, 4, 256, dropout=0.0, batch_first=True).cuda()
    x, padding = torch.randn(32, 512, 256, device="cuda"), (torch.arange(512, device="cuda") > 400).expand(32, -1)
    forward = torch.autocast("cuda", torch.bfloat16)(lambda own: own(x, src_key_padding_mask=padding))
    expected, report = results(model, forward), pullback.accelerate(model)
    assert_same(results(model, forward), expected, share=5e-2)
    assert report.moved == {"self_attn": "attention"}

"""The benchmark's attention calls from real models, shrunk."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from pullback.bench import attention
from pullback.bench.bias_peers import installed_peers
from pullback.bench.case import OURS, TOLERANCE, check_close
from pullback.bench.workloads import GROUPS
from pullback.compat.cuequivariance import triangle_attention
from pullback.runtime._triton_compat import triton_release

CPU = torch.device("cpu")


def shrunk(name):
    call = GROUPS["attention-calls"][name]
    _, heads, _, size = call.shape
    return dataclasses.replace(call, shape=(2, heads, 12, size), keys=call.keys and 20, peers=())


@pytest.mark.parametrize("name", GROUPS["attention-calls"])
def test_ours_and_sdpa_give_the_formula(name):
    ours, sdpa = shrunk(name).prepare(CPU).contenders
    ours.check(), sdpa.check()


@pytest.mark.parametrize("name", ["selected-video-first", "selected-language"])
def test_chosen_blocks_give_the_formula_and_change_with_each_step(name, monkeypatch):
    monkeypatch.setattr("pullback.bench.selection.REFERENCE_ELEMENTS", 3 * 2 * 64 * 8)
    workload = dataclasses.replace(GROUPS["selected"][name], shape=(2, 8, 256, 8), top_k=2, with_others=False)
    (ours,) = workload.prepare(CPU).contenders
    ours.check()
    assert not torch.equal(ours.forward(), ours.forward())
    assert workload.lists(CPU)[..., 0].eq(0).all() == workload.with_first


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "peer", "package"),
    [
        ("selected-video", "FlexAttention", "torch"),
        ("selected-video", "FastVideo", "fastvideo_kernel"),
        ("selected-language", "fla-core", "fla"),
    ],
)
def test_chosen_blocks_give_each_peers_results(name, peer, package):
    pytest.importorskip(package)
    if peer == "FastVideo" and Version(triton_release()) >= Version("3.9"):
        pytest.skip("its kernel uses block pointers, which Triton 3.9 removed")
    steps = {own.name: own.step for own in GROUPS["selected"][name].prepare(torch.device("cuda")).contenders}
    check_close(("out", "dq", "dk", "dv"), steps[OURS](), steps[peer](), TOLERANCE[torch.bfloat16])


def test_other_packages_get_their_own_layouts_and_masks(monkeypatch):
    def trifast(q, k, v, bias, hidden):
        assert q.is_contiguous()
        rows = (own.transpose(1, 2) for own in (q, k, v))
        return triangle_attention(*rows, bias[:, None], ~hidden[:, :, None, None]).transpose(1, 2)

    monkeypatch.setitem(sys.modules, "cuequivariance_torch", SimpleNamespace(triangle_attention=triangle_attention))
    monkeypatch.setitem(sys.modules, "trifast", SimpleNamespace(triangle_attention=trifast))
    x = dataclasses.replace(shrunk("call-triangle-128"), shape=(12, 2, 12, 16), kept=(0.5, 0.9)).inputs(CPU)
    expected, peers = attention._expected(x), dict(installed_peers(x.leaves, x.dout, x.mask))
    assert list(peers) == ["cuEquivariance", "trifast"]
    for name, make in peers.items():
        torch.testing.assert_close(attention._bias_peer(name, make, x, expected).step(), expected)


def test_a_broken_package_fails_alone(monkeypatch, tmp_path):
    (tmp_path / "cuequivariance_torch.py").write_text("raise OSError('a library is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cuequivariance_torch", raising=False)
    x = shrunk("call-triangle-128").inputs(CPU)
    peer = attention._bias_peer(*next(installed_peers(x.leaves, x.dout, x.mask)), x, attention._expected(x))
    with pytest.raises(OSError, match="a library is missing"):
        peer.check()


def test_dropout_is_timed_though_it_is_not_checked():
    for contender in shrunk("call-t5").prepare(CPU).contenders:
        assert not torch.equal(contender.step()[0], contender.step()[0])
        assert not torch.equal(contender.forward(), contender.forward())


def test_the_inputs_are_as_models_give_them():
    x = shrunk("call-triangle-384-half-hidden").inputs(CPU)
    assert x.q.transpose(1, 2).is_contiguous()
    assert x.mask_as_bias.flatten().tolist() == ([0] * 6 + [-1e9] * 6) * 2
    assert [own.shape[-1] for own in shrunk("call-deepseek").inputs(CPU)[:3]] == [192, 192, 128]


def test_time_per_score(monkeypatch, tmp_path):
    lengths = pytest.importorskip("pullback.bench.lengths", exc_type=ImportError)
    monkeypatch.setattr("pullback.bench.timing.device_ms", lambda call, before: 2.0)
    monkeypatch.setattr("pullback.bench.timing.memory_mib", lambda step: (0, 0))
    times = lengths.per_score([10, 20], CPU)
    assert times["pullback"] == times["SDPA"] == {10: 2e9 / 4000, 20: 2e9 / 32000}
    lengths.draw(times, "CPU", tmp_path / "lengths.png")
    assert (tmp_path / "lengths.png").read_bytes().startswith(b"\x89PNG")

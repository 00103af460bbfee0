import json
import os

import pytest
import torch

import pullback
from pullback._cli import main
from pullback.bench import calls, t5
from pullback.bench.attention import Attention
from pullback.bench.run import _groups, run_all
from pullback.bench.sharded import Sharded
from pullback.bench.workloads import QUICK


def test_info_names_the_path(device, capsys):
    assert main(["info"]) == 0
    has_kernels = torch.cuda.is_available() or "TRITON_INTERPRET" in os.environ
    assert ("path      Triton kernels" in capsys.readouterr().out) == has_kernels


def test_quick_bench_writes_a_table_json_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--quick", "--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.png")]) == 0
    table, results = capsys.readouterr().out, json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["workload"] for result in results] == list(QUICK)
    for result in results:
        ours, *peers = result["measurements"]
        assert result["speedup"] == pytest.approx(min(peer["step_ms"] for peer in peers) / ours["step_ms"])
        assert f"{ours['step_ms']:.3f}" in table
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_bench_without_peers(tmp_path):
    assert main(["bench", "--quick", "--no-peers", "conv-strided", "--json", str(tmp_path / "r.json")]) == 0
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [(own["name"], own["step_ms"] > 0) for own in result["measurements"]] == [("pullback", True)]
    assert result["speedup"] is None


def test_first_and_warm_calls_are_timed(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # restored afterwards
    monkeypatch.setattr(calls, "WARM_CALLS", 2)
    ours, peer = (calls.measure("attention-documents", is_ours) for is_ours in (True, False))
    assert (ours[:2], peer[:2]) == (("attention-documents", "pullback"), ("", "SDPA"))
    assert all(0 < float(row[-2]) < float(row[-1]) * 10 and len(row) == len(calls.COLUMNS) for row in (ours, peer))


def test_wrong_results_are_not_timed(monkeypatch, capsys):
    attention = pullback.attention
    monkeypatch.setattr(pullback, "attention", lambda *tensors, **options: attention(*tensors, **options) * 1.1)
    assert main(["bench", "--quick", "attention-causal"]) == 1
    assert "out is wrong by" in capsys.readouterr().out


def test_one_broken_workload_does_not_stop_the_others():
    workloads = [Attention(name, (size, 1, 8, 8), with_flex=False) for name, size in (("broken", -1), ("fine", 2))]
    broken, fine = run_all(workloads, torch.device("cpu"), jobs=2)
    assert "negative dimension" in broken.ours.failure
    assert fine.ours.step_ms > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quick", "nope"], "unknown workload 'nope'"),
        (["--quick", "--json", "missing/r.json"], "folder that exists"),
        (["--quick", "--plot", "r.txt"], "must end in .png"),
        (["--quick", "--plot", "r.png", "--no-peers"], "cannot go with --no-peers"),
        (["--quick", "--jobs", "0"], "at least 1"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("graphed", [False, True])
def test_t5_contenders_compute_the_same_model(monkeypatch, graphed):
    pytest.importorskip("transformers")
    monkeypatch.setattr(t5, "Replays", lambda: None)  # the graphed workload's masks, with no GPU to capture on
    workload = t5.T5Step("small", graphed, batch=2, source_length=8, padded_from=5, target_length=4, layers=1)
    ours, *peers = workload.prepare(torch.device("cpu")).contenders
    for peer in peers:
        peer.check()
    assert ours.forward().loss.isfinite()


@pytest.mark.sweep
def test_sharded_workload_runs_alone_and_is_right():
    sharded, other = Sharded("sharded", QUICK["embedding-skewed"], sorts=True), QUICK["fold-small"]
    assert [len(group) for group in _groups([other] * 3 + [sharded] * 2, jobs=2)] == [2, 1, 1, 1]
    (result,) = run_all([sharded], torch.device("cpu"), jobs=2)
    assert [(own.failure, own.step_ms > 0) for own in result.measurements] == [(None, True)] * 2

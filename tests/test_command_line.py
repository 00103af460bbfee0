import dataclasses
import json
import os

import pytest
import torch
from tiers import sweep

import pullback
from pullback import _cli
from pullback._cli import main
from pullback.bench.attention import Attention
from pullback.bench.case import Measurement, Result
from pullback.bench.embedding import Embedding
from pullback.bench.host_tables import HostTables
from pullback.bench.run import _groups, run_all
from pullback.bench.sharded import Sharded
from pullback.bench.workloads import FULL, GROUPS, QUICK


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
        best = min(peer["step_ms"]["python"] for peer in peers if peer["is_peer"])
        assert result["speedup"]["python"] == pytest.approx(best / ours["step_ms"]["python"])
        assert f"{ours['step_ms']['python']:.3f}" in table
        assert ("gpu" in result["speedup"]) == torch.cuda.is_available()
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_bench_without_peers(tmp_path):
    assert main(["bench", "--quick", "--no-peers", "conv-strided", "--json", str(tmp_path / "r.json")]) == 0
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [(own["name"], own["step_ms"]["python"] > 0) for own in result["measurements"]] == [("pullback", True)]
    assert result["speedup"] == {}


@pytest.mark.sweep
def test_first_calls_are_timed_in_a_process_of_their_own(tmp_path, capsys):
    cache = os.environ.get("TRITON_CACHE_DIR")
    assert main(["bench", "--quick", "--first-calls", "attention-causal", "--json", str(tmp_path / "r.json")]) == 0
    ours, peer = json.loads((tmp_path / "r.json").read_text())["results"][0]["measurements"]
    assert ours["first_forward_s"] > 0 and ours["first_step_s"] > 0 and peer["first_step_s"] is None
    assert "First forward, s" in capsys.readouterr().out
    assert os.environ.get("TRITON_CACHE_DIR") == cache


def test_a_group_is_reported_on_both_clocks(monkeypatch, tmp_path, capsys):
    def timed(workloads, *options):
        def result(name, ours):
            steps = {"pullback": (ours, 1.0), "eager": (8.0, 5.0), "SDPA": (9.0, 3.0)}
            times = {own: dict(zip(("python", "gpu"), ms, strict=True)) for own, ms in steps.items()}
            return Result(name, [Measurement(own, own != "pullback", step_ms=ms) for own, ms in times.items()])

        failed = Result(workloads[-1].name, [Measurement("pullback", False, failure="it broke")])
        return [*(result(own.name, (1.0, 16.0)[place % 2]) for place, own in enumerate(workloads[:-1])), failed]

    pytest.importorskip("matplotlib")
    monkeypatch.setattr(_cli, "run_all", timed)
    monkeypatch.setattr(_cli, "describe_machine", lambda: {"gpu": "a GPU", "torch": "2"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    files = ["--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]
    assert main(["bench", "models", "t5-base", *files]) == 1
    table, written = capsys.readouterr().out, json.loads((tmp_path / "r.json").read_text())
    assert [result["workload"] for result in written["results"]] == list(GROUPS["models"])
    assert written["results"][0]["speedup"] == {"python": 8, "gpu": 3}  # each clock has its own best peer
    assert written["geometric_means"]["models"]["python"] == {"speedup": pytest.approx(2), "rows": 10}
    assert "in models, of 11 rows: Python 2.00 over 10; GPU 3.00 over 10." in table
    assert "|t5-small|pullback|1.000|8.00|1.000|3.00|" in table.replace(" ", "")
    assert "mobilenetv3-large, pullback: it broke" in table
    assert all(label in (tmp_path / "r.svg").read_text() for label in ("8.00x eager", "3.00x SDPA"))


def test_a_name_means_one_thing():
    names = [*GROUPS, *QUICK, *(name for group in GROUPS.values() for name in group)]
    assert len(set(names)) == len(names) == len(GROUPS) + len(QUICK) + len(FULL)


def test_wrong_results_are_not_timed(monkeypatch, capsys):
    attention = pullback.attention
    monkeypatch.setattr(pullback, "attention", lambda *tensors, **options: attention(*tensors, **options) * 1.1)
    assert main(["bench", "--quick", "attention-causal"]) == 1
    assert "out is wrong by" in capsys.readouterr().out


@pytest.mark.slow
def test_one_broken_workload_does_not_stop_the_others():
    workloads = [Attention(name, (size, 1, 8, 8), peers=()) for name, size in (("broken", -1), ("fine", 2))]
    broken, fine = run_all(workloads, torch.device("cpu"), jobs=2)
    assert "negative dimension" in broken.ours.failure
    assert fine.ours.step_ms["python"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quick", "nope"], "unknown workload 'nope'"),
        (["--quick", "models"], "unknown workload 'models'"),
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


@pytest.mark.sweep
@pytest.mark.parametrize(("cache", "prefetches"), [("small", True), *sweep(["none", False], ["all touched", False])])
def test_host_tables_workload_is_right(kernel_device, cache, prefetches):
    workload = HostTables("host", Embedding("small", [200, 9], [8, 4], [3, 1], 4, 1.05), cache, prefetches, batches=2)
    ours, on_the_gpu, copy, *_ = workload.prepare(kernel_device).contenders
    for contender in (ours, on_the_gpu):
        contender.check()
    assert copy.step() == [] and not any(own.is_peer for own in (ours, on_the_gpu, copy))


@pytest.mark.parametrize("name", GROUPS["layers"])
def test_a_whole_layers_contenders_agree(name):
    shape = (2, 4, *[min(size, 6) for size in FULL[name].shape[2:]])
    for contender in dataclasses.replace(FULL[name], shape=shape).prepare(torch.device("cpu")).contenders:
        contender.check()


@pytest.mark.slow
def test_sharded_workload_runs_alone_and_is_right():
    sharded, other = Sharded("sharded", QUICK["embedding-skewed"], sorts=True), QUICK["fold-small"]
    assert [len(group) for group in _groups([other] * 3 + [sharded] * 2, jobs=2)] == [2, 1, 1, 1]
    (result,) = run_all([sharded], torch.device("cpu"), jobs=2)
    assert [(own.failure, own.step_ms["python"] > 0) for own in result.measurements] == [(None, True)] * 2

"""What happens under a Triton that pullback has never seen."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import check_attention, make_qkv

import pullback
from pullback.bench import selftest as cases
from pullback.bench.machine import describe_machine
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.runtime import selftest
from pullback.runtime.device import Gpu, current_gpu
from pullback.runtime.plan import forget_plans

pytest.importorskip("triton")

STARTS = f"print({selftest.STARTED!r}, flush=True); "
WRONG = STARTS + "print('dq is wrong'); print('noise at exit', file=sys.stderr); sys.exit(1)"


@pytest.fixture
def unseen(monkeypatch, tmp_path):
    monkeypatch.delenv(selftest.TRUST)
    monkeypatch.setattr(selftest, "triton_release", lambda: "4.0.0")
    monkeypatch.setattr(selftest, "_folder", lambda: tmp_path)
    selftest.verdict_on.cache_clear(), forget_plans()
    yield
    selftest.verdict_on.cache_clear(), forget_plans()


@pytest.fixture
def stand_in(unseen, monkeypatch, tmp_path):
    """Replaces the self-test's process with a line of code, and returns a function that counts its runs."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(selftest, "current_gpu", lambda: Gpu("cuda", 90, 232448, 132))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(selftest, "launching_on", lambda device: torch.no_grad())

    def use(code):
        counting = "import os, sys, time; open('runs', 'a').write('.'); "
        monkeypatch.setattr(selftest, "COMMAND", (sys.executable, "-c", counting + code))
        return lambda: len((tmp_path / "runs").read_text())

    return use


@pytest.mark.parametrize(
    ("code", "outcome", "reason"),
    [
        (STARTS, "passed", ""),
        (WRONG, "failed", "dq is wrong"),
        (STARTS + "print('bad free', file=sys.stderr); os.abort()", "failed", "status -6: bad free"),
        (STARTS + "time.sleep(60)", "failed", "did not end within 2 s"),
        ("time.sleep(60)", "could not run", "did not end within 2 s"),
        ("sys.exit('all devices are busy')", "could not run", "all devices are busy"),
        (STARTS + f"print('out of memory'); sys.exit({selftest.INTERRUPTED})", "could not run", "out of memory"),
        (STARTS + "os.kill(os.getpid(), 9)", "could not run", "status -9"),
    ],
    ids=["right", "wrong", "crash", "hang", "slow start", "no GPU", "no memory", "killed"],
)
def test_only_a_verdict_on_the_kernels_is_kept(stand_in, monkeypatch, code, outcome, reason):
    if "sleep" in code:
        monkeypatch.setattr(selftest, "TIME_LIMIT", 2)
    runs = stand_in(code)
    for _ in range(2):
        selftest.verdict_on.cache_clear()  # as in a new process
        verdict = selftest.verdict_on("conv")
        assert verdict.outcome == outcome and reason in verdict.reason
    assert runs() == (2 if outcome == "could not run" else 1)


def test_ranks_share_one_run(stand_in):
    runs = stand_in(STARTS + "time.sleep(0.3)")
    with ThreadPoolExecutor(4) as pool:
        assert {own.outcome for own in pool.map(selftest.verdict_on.__wrapped__, ["conv"] * 4)} == {"passed"}
    assert runs() == 1


def test_another_toolchain_or_gpu_is_tested_again(stand_in, monkeypatch):
    runs = stand_in(STARTS)
    selftest.verdict_on.__wrapped__("conv")
    for count, (owner, name, value) in enumerate(
        [
            (selftest, "triton_release", lambda: "4.0.0+git1"),
            (torch, "__version__", "3.0.0"),
            (selftest, "current_gpu", lambda: Gpu("cuda", 120, 101376, 170)),
        ]
    ):
        monkeypatch.setattr(owner, name, value)
        selftest.verdict_on.__wrapped__("conv")
        assert runs() == count + 2


def test_a_damaged_verdict_is_made_again(stand_in, tmp_path):
    runs = stand_in(STARTS)
    selftest.verdict_on.__wrapped__("conv")
    next(tmp_path.glob("*.json")).write_bytes(b"")
    assert selftest.verdict_on("conv").outcome == "passed" and runs() == 2


def test_a_failure_stops_a_family_and_replaces_the_sm90_kernel(stand_in):
    stand_in(WRONG)
    with pytest.raises(RuntimeError, match=r"conv kernels failed under Triton 4\.0\.0: dq is wrong.*3\.9\.0.*delete"):
        selftest.require("conv", torch.device("cuda", 0))
    with pytest.warns(RuntimeWarning, match="sm90 kernels failed.*Slower kernels run"):
        assert not selftest.may_run("sm90")


def test_no_verdict_is_said_aloud(stand_in):
    stand_in("sys.exit('all devices are busy')")
    with pytest.warns(RuntimeWarning, match="could not run.*all devices are busy.*unchecked"):
        selftest.require("conv", torch.device("cuda", 0))
    with pytest.warns(RuntimeWarning, match="could not run"):
        assert not selftest.may_run("sm90")


@pytest.mark.parametrize("why", ["tested", "trusted"])
def test_it_is_skipped(stand_in, monkeypatch, tmp_path, why):
    stand_in(WRONG)
    if why == "tested":
        monkeypatch.setattr(selftest, "triton_release", lambda: "3.9.0")
    else:
        monkeypatch.setenv("PULLBACK_TRUST_TRITON", "1")
    selftest.require("conv", torch.device("cuda", 0))
    assert selftest.may_run("sm90") and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name in cases.CASES if name != "sm90"])
def test_its_cases_pass_on_the_pytorch_path(name):
    assert cases.first_fault(name, torch.device("cpu")) is None


def test_its_cases_notice_a_wrong_result(monkeypatch):
    unfold = pullback.functional.unfold
    monkeypatch.setattr(pullback.functional, "unfold", lambda *arguments: unfold(*arguments).roll(1, -1))
    case, error = cases.first_fault("coords", torch.device("cpu"))
    assert case == "unfold, stride 1" and "is wrong by" in str(error)


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases.CASES)
def test_it_passes_on_this_gpu(unseen, name):
    if name == "sm90" and not current_gpu().is_hopper:
        pytest.skip("needs a Hopper GPU")
    assert selftest.verdict_on(name) == ("passed", "")


@pytest.mark.gpu
def test_its_sm90_cases_reach_that_kernel(sm90_launches):
    assert cases.first_fault("sm90", torch.device("cuda")) is None
    assert sm90_launches == ["fwd", "bwd_dq", "bwd_dkdv"] * 2 * len(cases.CASES["sm90"])


@pytest.mark.gpu
@pytest.mark.parametrize("passes", [True, False])
def test_the_sm90_kernel_follows_its_verdict(sm90_launches, stand_in, recwarn, passes):
    stand_in(f"{STARTS} sys.exit(sys.argv[1] == 'sm90' and {not passes})")
    check_attention(*make_qkv("cuda", (16, 8), 1024, size=128, dtype=torch.bfloat16), causal=True)
    assert bool(sm90_launches) == passes == (not any("sm90 kernels failed" in str(own.message) for own in recwarn))
    assert describe_machine()["hopper"].startswith("on" if passes else "off, as its self-test failed")


@pytest.mark.gpu
def test_a_failed_family_raises_at_every_call(stand_in, monkeypatch):
    runs = stand_in(WRONG)
    monkeypatch.setattr(DISPATCHER, "_is_tested", False)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="attention kernels failed"):
            pullback.attention(*make_qkv("cuda", (1, 1), 16))
    assert runs() == 1
    monkeypatch.setattr("pullback.coords._dispatch.DISPATCHER._is_tested", False)
    with pytest.raises(RuntimeError, match="coords kernels failed"):
        pullback.functional.unfold(torch.ones(1, 1, 4, 4, device="cuda"), 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
def test_with_no_gpu_info_says_that_it_is_due(unseen):
    assert describe_machine()["triton"].endswith(", untested: its self-test needs a GPU")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
def test_with_no_gpu_its_process_does_not_claim_to_start():
    ended = subprocess.run([*selftest.COMMAND, "conv", "0"], capture_output=True, text=True)
    assert ended.returncode == 1 and selftest.STARTED not in ended.stdout and "CUDA" in ended.stderr.upper()

"""Under a Triton that they were never tested with, kernels must pass a self-test before their first use.

It runs in a process of its own (`bench/selftest.py`), because a miscompiled kernel may hang or ruin its CUDA context.
The verdict is kept beside Triton's compiled kernels, so a machine pays for it once.
"""

import functools
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from pullback.runtime._triton_compat import triton_release
from pullback.runtime.device import current_gpu, interpreting, launching_on

TESTED = ("3.6.0", "3.8.0", "3.9.0")  # releases under which the GPU tests have passed
TRUST = "PULLBACK_TRUST_TRITON"
COMMAND = (sys.executable, "-m", "pullback.bench.selftest")
TIME_LIMIT = 600  # seconds
# It prints STARTED once it has the GPU, and then any fault. It exits with INTERRUPTED if the fault is the machine's.
STARTED, INTERRUPTED = "self-test started", 75


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "could not run"]
    reason: str = ""


def is_trusted() -> bool:
    return os.environ.get(TRUST) == "1" or triton_release() in TESTED


def require(family: str, device: torch.device) -> None:
    """For kernels that no others could replace."""
    if device.type == "cuda" and not is_trusted() and not interpreting():
        with launching_on(device):
            verdict = verdict_on(family)
        if verdict.outcome == "failed":
            raise RuntimeError(_explain(family, verdict))
        if verdict.outcome != "passed":
            warnings.warn(f"{_explain(family, verdict)} They run unchecked.", RuntimeWarning, stacklevel=1)


def may_run(name: str) -> bool:
    """For a kernel that slower ones can replace."""
    if is_trusted() or (verdict := verdict_on(name)).outcome == "passed":
        return True
    warnings.warn(f"{_explain(name, verdict)} Slower kernels run in their place.", RuntimeWarning, stacklevel=1)
    return False


def has_not_failed(name: str) -> bool:
    """As `may_run`, from a stored verdict alone."""
    return is_trusted() or (verdict := _stored(_file_of(name))) is None or verdict.outcome == "passed"


def _stored(file: Path) -> Verdict | None:
    try:
        return Verdict(*json.loads(file.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


@functools.cache
def verdict_on(name: str) -> Verdict:
    """On the current GPU. Of the ranks that ask at once, one runs the test and the others read its verdict."""
    from filelock import FileLock

    file = _file_of(name)
    with FileLock(file.with_suffix(".lock")):
        if (verdict := _stored(file)) is not None:
            return verdict
        logging.getLogger("pullback").warning(
            "pullback has not been tested with Triton %s. Checking its %s kernels, once for this machine.",
            *(triton_release(), name),
        )
        verdict = _run(name, file.parent)
        if verdict.outcome != "could not run":
            file.write_text(json.dumps(verdict), encoding="utf-8")
        return verdict


def _explain(name: str, verdict: Verdict) -> str:
    again = f", or delete {_file_of(name)} to test again" if verdict.outcome == "failed" else ""
    return (
        f"The self-test of pullback's {name} kernels {verdict.outcome} under Triton {triton_release()}: "
        f"{verdict.reason}. Install a newer pullback, or a torch that brings Triton {' or '.join(TESTED)}{again}."
    )


def _file_of(name: str) -> Path:
    """Its name changes with anything that the verdict rests on."""
    digest = hashlib.sha256(repr((triton_release(), torch.__version__, current_gpu())).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return _folder() / f"{name}-{digest.hexdigest()[:16]}.json"


def _folder() -> Path:
    from triton import knobs

    folder = Path(knobs.cache.dir, "pullback").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _run(name: str, folder: Path) -> Verdict:
    """With this process's own packages, and away from its working folder, whose files could shadow them."""
    from triton import knobs

    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    settings = {TRUST: "1", "PYTHONPATH": paths, "TRITON_CACHE_DIR": os.path.abspath(knobs.cache.dir)}
    command = [*COMMAND, name, str(torch.cuda.current_device())]
    try:
        ended = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT,
        )
    except subprocess.TimeoutExpired as error:
        has_started = STARTED.encode() in (error.stdout or b"")
        return Verdict("failed" if has_started else "could not run", f"it did not end within {TIME_LIMIT} s")
    except OSError as error:
        return Verdict("could not run", str(error))
    if ended.returncode == 0:
        return Verdict("passed")
    has_started, report = STARTED in ended.stdout, ended.stdout.partition(STARTED)[2].strip()
    is_ours = has_started and ended.returncode not in (INTERRUPTED, -signal.SIGKILL, -signal.SIGTERM)
    last_words = [f"its process ended with status {ended.returncode}", *ended.stderr.strip().splitlines()[-1:]]
    reason = report.splitlines()[-1] if report else ": ".join(last_words)
    return Verdict("failed" if is_ours else "could not run", reason)

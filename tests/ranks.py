"""Run a test's body on real ranks, which talk over loopback.

They are forked from one server that has imported torch, and each finds the body by running the test's file.
"""

import datetime
import functools
import inspect
import multiprocessing
import os
import runpy
import tempfile
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

TIME_OUT = 60
CPU_RANKS = [("gloo", "cpu", 2), ("gloo", "cpu", 3)]
INTERPRETED_RANKS = ("gloo", "interpreter", 2)  # on the CPU
# NCCL wants a GPU for each rank. gloo lets several share one, and so takes the kernels through a real exchange.
GPU_RANKS = [pytest.param(setting, marks=pytest.mark.gpu) for setting in (("nccl", "cuda", 1), ("gloo", "cuda", 2))]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pullback.distributed", "torch.distributed.fsdp", "torch._dynamo", "pytest"])


def _rank_main(place, setting, rank, store, time_out, arguments, report):
    try:
        backend, device_type, size = setting
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        torch.manual_seed(0)
        device_type = device_type.replace("interpreter", "cpu")
        body = inspect.unwrap(runpy.run_path(place[0])[place[1]])
        timeout = datetime.timedelta(seconds=time_out)
        dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
        report.send((None, body(DeviceMesh.from_group(dist.group.WORLD, device_type), **arguments)))
    except BaseException:
        report.send((traceback.format_exc(), None))
        os._exit(1)
    report.recv()  # leaving would break the connections of ranks that still read
    os._exit(0)


def run_on_ranks(body, setting, time_out=TIME_OUT, **arguments):
    """What `body(mesh, **arguments)` returns on each rank, or "died"."""
    place = inspect.getfile(inspect.unwrap(body)), body.__name__
    with tempfile.TemporaryDirectory() as folder:
        ranks, reports = [], []
        try:
            for rank in range(setting[-1]):
                ours, theirs = _context.Pipe()
                own = (place, setting, rank, f"{folder}/store", time_out, arguments, theirs)
                # Triton binds its own library to the interpreter when it is imported, as the server has done.
                context = multiprocessing.get_context("spawn") if "interpreter" in setting else _context
                ranks.append((context.Process(target=_rank_main, args=own), ours))
                with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if "interpreter" in setting else {}):
                    ranks[-1][0].start()
                theirs.close()
            for _, pipe in ranks:
                assert pipe.poll(3 * TIME_OUT), "a rank hangs"
                try:
                    reports.append(pipe.recv())
                except EOFError:
                    reports.append((None, "died"))
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()
    failures = [f"Rank {rank}: {failure}" for rank, (failure, _) in enumerate(reports) if failure]
    assert not failures, "\n".join(failures)
    return [result for _, result in reports]


def on_ranks(*settings):
    """The test's first argument is the mesh."""

    def decorate(body):
        @functools.wraps(body)
        def test(setting, **arguments):
            assert "died" not in run_on_ranks(body, setting, **arguments)

        first, *rest = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="setting"), *rest])
        return pytest.mark.parametrize("setting", settings, ids=lambda own: "-".join(map(str, own)))(test)

    return decorate

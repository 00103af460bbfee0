"""Check `cu_seqlens` and a selection that lie on a GPU, without a host wait.

A small kernel follows the forward pass. If it finds a fault it fills the results with NaN, and writes a report straight
into host memory, where the next such call or backward finds it and raises. Meanwhile the attention kernels clamp the
sequences (see `seqlen_info.py`), and pass over a block that is out of range.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.attention.call import Call, Outputs
from pullback.ops.attention.varlen import error_of, is_on_host, with_cu_seqlens_on_device
from pullback.ops.block_layout import selection
from pullback.runtime.launch import launch
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import is_capturing, refuse_first_use_in_capture

STEP = tl.constexpr(1024)
# For the queries, the keys and a selection: one more than the number of what is bad, then `error_of`'s other numbers.
WORDS = tl.constexpr(5)

_reports: dict[torch.device, tuple[Tensor, np.ndarray[Any, Any]]] = {}


def before_pass(call: Call) -> Call:
    """Raises for an earlier call, or for what the host can read of this one. Returns it with all on the device."""
    if call.is_varlen or call.selection is not None:
        opaque(raise_reported, call.q.device)
    if call.selection is not None and is_on_host(call.selection):
        opaque(selection.check_lists, call.selection, call.key_blocks)
    return with_cu_seqlens_on_device(call)


def after_forward(call: Call, on_device: Call, outputs: Outputs) -> None:
    if call.cu_seqlens_q is not None and not is_on_host(call.cu_seqlens_q):
        check_cu_seqlens(on_device, outputs)
    if call.selection is not None and not is_on_host(call.selection):
        check_selection(call.selection, call.key_blocks, outputs)


@triton.jit
def _report(bounds: tl.tensor, count: tl.tensor, total: tl.tensor, longest: tl.tensor, report: tl.tensor) -> tl.tensor:
    """Returns whether there was an error."""
    firsts = tl.zeros([STEP], tl.int32) + count
    for passed in range(0, count, STEP):
        numbers = passed + tl.arange(0, STEP)
        start = tl.load(bounds + numbers, numbers < count, other=0)
        end = tl.load(bounds + numbers + 1, numbers < count, other=0)
        is_bad = ((numbers == 0) & (start != 0)) | (end < start) | (end > total) | (end - start > longest)
        firsts = tl.where(is_bad, tl.minimum(firsts, numbers), firsts)
    first = tl.min(firsts, 0)
    if first < count:
        tl.store(report, first + 1)
        tl.store(report + 1, tl.load(bounds + first))
        tl.store(report + 2, tl.load(bounds + first + 1))
        tl.store(report + 3, total)
        tl.store(report + 4, longest)
    return first < count


@triton.jit
def _spoil(result: tl.tensor, size: tl.tensor) -> None:
    for passed in range(0, size, STEP):
        places = passed + tl.arange(0, STEP)
        tl.store(result + places, tl.full([STEP], float("nan"), tl.float32), places < size)


@triton.jit(do_not_specialize=["count", "queries", "keys", "most_queries", "most_keys", "out_size", "statistics_size"])
def pullback_attn_check_cu_seqlens(
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    report: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    most_queries: tl.tensor,
    most_keys: tl.tensor,
    out_size: tl.tensor,
    statistics_size: tl.tensor,
) -> None:
    has_bad_queries = _report(cu_seqlens_q, count, queries, most_queries, report)
    if has_bad_queries | _report(cu_seqlens_k, count, keys, most_keys, report + WORDS):
        _spoil(out, out_size)  # both are dense, in some order
        _spoil(statistics, statistics_size)


def check_cu_seqlens(call: Call, outputs: Outputs) -> None:
    assert call.cu_seqlens_q is not None and call.cu_seqlens_k is not None
    lengths = call.cu_seqlens_q.shape[0] - 1, call.q.shape[-2], call.k.shape[-2], *call.shape[-2:]
    tensors = call.cu_seqlens_q, call.cu_seqlens_k, opaque(_report_of, call.q.device), *outputs
    launch(pullback_attn_check_cu_seqlens, 1, *tensors, *lengths, outputs.out.numel(), outputs.statistics.numel())


@triton.jit(do_not_specialize=["count", "length", "rows", "key_blocks", "out_size", "statistics_size"])
def pullback_attn_check_selection(
    lists: tl.tensor,
    report: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    key_blocks: tl.tensor,
    out_size: tl.tensor,
    statistics_size: tl.tensor,
) -> None:
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    is_bad = tl.load(lists + places, places < count, other=-1) == key_blocks
    first = tl.min(tl.where(is_bad, places, count), 0)
    if first < count:
        tl.store(report + 2 * WORDS, first + 1)
        tl.store(report + 2 * WORDS + 1, length)
        tl.store(report + 2 * WORDS + 2, rows)
        tl.store(report + 2 * WORDS + 3, key_blocks)
        _spoil(out, out_size)
        _spoil(statistics, statistics_size)


def check_selection(lists: Tensor, key_blocks: int, outputs: Outputs) -> None:
    tensors = lists.contiguous(), opaque(_report_of, lists.device), *outputs
    sizes = lists.numel(), lists.shape[-1], lists.shape[-2], key_blocks, *(own.numel() for own in outputs)
    launch(pullback_attn_check_selection, ceil_div(lists.numel(), STEP.value), *tensors, *sizes)


def _report_of(device: torch.device) -> Tensor:
    if device not in _reports:
        refuse_first_use_in_capture(device)
        with torch.inference_mode(False):
            report = torch.zeros(3, WORDS.value, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        _reports[device] = report, report.numpy()
    return _reports[device][0]


def raise_reported(device: torch.device) -> None:
    """Each error once."""
    if device not in _reports or not np.count_nonzero(words := _reports[device][1]) or is_capturing(device):
        return
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # for a whole report, and so that the same batch is not reported again
    *of_sides, (place, *of_lists) = words.tolist()
    words[:] = 0
    errors = (error_of(side, number - 1, *rest) for side, (number, *rest) in zip("qk", of_sides, strict=True) if number)
    error = next(errors, None) or selection.error_of(place - 1, *of_lists[:3])
    raise ValueError(f"{error}. That was in an earlier call, whose results are NaN")

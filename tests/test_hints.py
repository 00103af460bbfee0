"""Compiler hints are true. Every interpreted test checks them (see hints.py); these add a GPU's tiles."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conv_oracle import check_convolution, check_function
from embedding_oracle import Shadow, draw_batch
from oracle import check_attention, make_qkv, random_layout
from sparse_oracle import check_matmul, operands

import pullback
from pullback.nn import EmbeddingTables, Table
from pullback.runtime.device import Gpu
from pullback.runtime.plan import forget_plans

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")

HINT = re.compile(r"\b[tg]l\.(multiple_of|max_contiguous|max_constancy|assume)\(")
KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(start):
    x = start + tl.arange(0, 8)
    {}
"""


@pytest.mark.parametrize(
    ("hint", "true_at", "false_at"),
    [
        ("tl.max_contiguous(x + x // 9, 4)", 0, 2),
        ("tl.multiple_of(x * 2 - x % 2 * 2 + start, 4)", 4, 2),
        ("tl.multiple_of(tl.max_contiguous(x, 4), 4)", 4, 2),
        ("tl.max_contiguous((x + x // 9)[:, None] + 0 * x[None, :], [4, 1])", 0, 2),
        ("tl.max_constancy(x < 8, 4)", 4, 2),
        ("tl.assume(start > 2)", 4, 2),
    ],
)
def test_a_false_hint_is_caught(kernel_device, tmp_path, hint, true_at, false_at):
    from triton.runtime.errors import InterpreterError

    (file := tmp_path / "kernel.py").write_text(KERNEL.format(hint), encoding="utf-8")
    kernel = runpy.run_path(str(file))["kernel"]
    kernel[(1,)](true_at)
    with pytest.raises(InterpreterError, match=r"is false of|Assume failed"):
        kernel[(1,)](false_at)


@pytest.fixture
def gpu_tiles(kernel_device, monkeypatch):
    monkeypatch.setattr("pullback.runtime.device.INTERPRETER", Gpu("cuda", 90, 232448, 132))
    forget_plans()
    yield kernel_device
    forget_plans()


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("shape", "filters", "taps", "stride", "padding", "groups"),
    [
        ((2, 16, 8, 8), 8, (1, 1), 1, 0, 1),
        ((2, 8, 6, 8), 16, (2, 2), 2, 0, 1),
        ((1, 3, 7, 9), 5, (3, 3), 2, 1, 1),
        ((1, 12, 20), 6, (3,), 1, 2, 2),
        ((1, 4, 6, 4), 4, (2, 2), 1, 1, 4),
        ((1, 3, 5), 3, (2,), 2, 1, 3),
    ],
    ids=str,
)
def test_convolutions(gpu_tiles, shape, filters, taps, stride, padding, groups, last):
    check_convolution(gpu_tiles, shape, filters, taps, stride, padding, groups=groups, last=(last,) * 3)


@pytest.mark.parametrize(("side", "taps", "stride", "padding"), [(8, 3, 1, 1), (16, 8, 8, 0), (7, 2, 3, 2)])
def test_columns(gpu_tiles, side, taps, stride, padding):
    ours, torchs = (lambda x, own=own: own.unfold(x, taps, 1, padding, stride) for own in (pullback.functional, F))
    check_function(ours, torchs, [torch.randn(2, 3, side, side)])


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("width", [6, 24])
@pytest.mark.parametrize("location", ["device", "host"])
def test_embeddings(gpu_tiles, pooling, width, location):
    tables = EmbeddingTables(
        {"a": Table(9, width, pooling, location=location), "b": Table(5, width, pooling, dtype=torch.float16)}
    )
    Shadow(tables, "adam").train(*draw_batch(tables, 3), weighted=True)


@pytest.mark.parametrize("block", [16, 32])
def test_gathered_blocks(gpu_tiles, block):
    layout = random_layout(1, 5, 5, block)
    selection = pullback.BlockLayout.from_indices(torch.randint(-1, 5, (1, 1, 5, 3)), block, key_blocks=5)
    for own in (layout, selection):
        check_attention(*make_qkv(gpu_tiles, (1, 1), 5 * block - 3), layout=own)
    for mode in ("sdd", "dsd", "dds"):
        check_matmul(*operands(layout, mode, False, False, 16, gpu_tiles), layout, mode)


def test_these_reach_every_hint(gpu_tiles, monkeypatch):
    """One that only Gluon or a rare option reached would go unchecked."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    reached = set()

    def spy(owner, name):
        original = getattr(owner, name)

        def note_caller(*arguments):
            frame = sys._getframe(1)
            while not frame.f_globals["__name__"].startswith("pullback."):
                frame = frame.f_back
            reached.add((Path(frame.f_code.co_filename).name, frame.f_code.co_name))
            return original(*arguments)

        monkeypatch.setattr(owner, name, note_caller)

    spy(TensorHandle, "set_attr"), spy(InterpreterBuilder, "create_assume")
    test_columns(gpu_tiles, 8, 3, 1, 1)
    test_embeddings(gpu_tiles, "sum", 24, "host")
    check_attention(*make_qkv(gpu_tiles, (1, 1), 20), causal=True)
    layout = random_layout(1, 2, 2, 16)
    check_matmul(*operands(layout, "sdd", False, False, 16, gpu_tiles), layout, "sdd")
    hinted = {
        (file.name, function.partition("(")[0])
        for file in Path(pullback.__file__).parent.rglob("*.py")
        for function in file.read_text(encoding="utf-8").split("\ndef ")
        if HINT.search(function)
    }
    assert hinted == reached

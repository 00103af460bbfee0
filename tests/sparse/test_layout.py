"""BlockLayout: patterns, conversions, and the schedules that kernels take."""

import copy
import gc
import pickle
import time
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import formula, make_qkv, mask_of, random_layout
from sparse_oracle import blocks_of, compressed, dense_of
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pullback import BlockLayout
from pullback.ops.block_layout import schedule
from pullback.ops.block_layout.structure import structure_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (BSR|invariant)", "ignore:flex_attention called without")


def rows_of(layout, head=0):
    return " ".join("".join(map(str, row)) for row in layout.blocks[head].int().tolist())


def test_properties_and_copies():
    blocks = torch.tensor([[1, 0, 1], [0, 0, 1]])
    layout = BlockLayout(blocks, 32)
    blocks.zero_(), layout.blocks.zero_()
    assert (layout.shape, layout.block_size, layout.count, layout.density) == ((1, 64, 96), 32, 3, 0.5)
    assert rows_of(layout) == "101 001"
    assert {copy.deepcopy(layout), pickle.loads(pickle.dumps(layout)), BlockLayout(layout.blocks.numpy(), 32)} == {
        layout
    }
    assert layout != BlockLayout(layout.blocks, 16)


def test_torch_load_with_weights_only(tmp_path):
    torch.save(layout := random_layout(2, 3, 3, 16), tmp_path / "layout.pt")
    with torch.serialization.safe_globals([BlockLayout]):
        assert torch.load(tmp_path / "layout.pt", map_location="meta") == layout


def test_patterns():
    assert rows_of(BlockLayout.sliding_window(70, 16, global_blocks=[-1])) == "11001 11101 01111 00111 11111"
    assert rows_of(BlockLayout.sliding_window(64, 16, causal=True)) == "1000 1100 0110 0011"
    fixed = BlockLayout.fixed(80, 16, window=2, num_patterns=2, heads=2, causal=True)
    assert (rows_of(fixed), rows_of(fixed, 1)) == ("10000 11000 01100 01110 01011", "10000 11000 10100 10110 10101")
    bird, bare = (BlockLayout.bigbird(4096, 64, heads=2, num_random=count) for count in (3, 0))
    assert bare == BlockLayout.sliding_window(4096, 64, global_blocks=[0, 1], heads=2)
    assert (bird.blocks >= bare.blocks).all() and (bird.blocks & ~bare.blocks).sum(-1).max() == 3
    assert rows_of(bird) != rows_of(bird, 1)
    assert bird == BlockLayout.bigbird(4096, 64, heads=2) != BlockLayout.bigbird(4096, 64, heads=2, seed=1)


def test_picture():
    assert BlockLayout([[1, 0], [1, 1]], 16).picture() == "█·\n██"
    assert BlockLayout(torch.ones(5, 5).tril(), 16).picture(width=3) == "▓··\n█▓·\n███"


def test_dense_and_compressed():
    layout, dense = random_layout(2, 4, 3, 16), torch.randn(2, 2, 48, 64).mT.requires_grad_()
    x = layout.compress(dense)
    assert x.is_contiguous() and torch.equal(x, blocks_of(dense, layout))
    again = layout.to_dense(x, fill=-1)
    assert torch.equal(again, dense.where(mask_of(layout, "cpu"), -1))
    assert torch.equal(torch.autograd.grad(again.sum(), dense)[0][0], mask_of(layout, "cpu").float())


def test_bsr():
    layout = BlockLayout([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 0, 0]]], 16)
    x = compressed(layout, "cpu", dtype=torch.float32)
    assert torch.equal(layout.to_bsr(x).to_dense(), dense_of(x, layout))
    with torch.device("meta"):
        again, values = BlockLayout.from_bsr(layout.to_bsr(x))
    assert again == layout and torch.equal(values, x)
    assert rows_of(BlockLayout.from_bsr(torch.eye(32).to_sparse_bsr(16))[0]) == "10 01"

    unequal = BlockLayout([[[1, 1]], [[0, 1]]], 16)
    x = compressed(unequal, "cpu", dtype=torch.float32)
    assert torch.equal(unequal.to_bsr(x, stack_heads=True).to_dense(), dense_of(x, unequal).flatten(1, 2))
    with pytest.raises(ValueError, match=r"has \[2, 1\]. Pass stack_heads=True"):
        unequal.to_bsr(x)


def test_block_mask():
    layout = random_layout(2, 3, 2, 32)
    assert BlockLayout.from_block_mask(layout.to_block_mask()) == layout
    q, k, v = make_qkv("cpu", (1, 2), 96, 64, dtype=torch.float32)
    flexed = flex_attention(q, k, v, block_mask=layout.to_block_mask())
    torch.testing.assert_close(flexed, formula(q, k, v, layout=layout)[0])
    causal = create_block_mask(lambda b, h, query, key: key <= query, 2, None, 80, 80, "cpu", BLOCK_SIZE=(64, 32))
    assert rows_of(BlockLayout.from_block_mask(causal)) == "110 110 111"


def test_causality_is_part_of_a_layout():
    layout = BlockLayout.fixed(96, 16, window=2, causal=True)
    assert layout.causal and pickle.loads(pickle.dumps(layout)).causal
    assert BlockLayout(layout.blocks, 16, causal=True) == layout != BlockLayout(layout.blocks, 16)
    with pytest.raises(TypeError, match="causal must be a bool"):
        BlockLayout(layout.blocks, 16, causal="false")


@pytest.mark.parametrize("first_row", [0, 2])
def test_a_block_mask_keeps_causality_both_ways(first_row):
    layout = BlockLayout(BlockLayout.fixed(96, 16, window=2, causal=True).blocks[:, first_row:], 16, causal=True)
    q, k, v = make_qkv("cpu", (1, 1), 96 - 16 * first_row, 96, dtype=torch.float32)
    block_mask = layout.to_block_mask()
    expected = formula(q, k, v, layout=layout, causal=True)[0]
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=block_mask), expected)
    assert block_mask.kv_num_blocks.sum() == 6 - first_row  # compiled code masks only these
    assert BlockLayout.from_block_mask(block_mask) == layout


def test_a_block_mask_loses_nothing_in_silence():
    def convert(rule, **options):
        return BlockLayout.from_block_mask(create_block_mask(rule, None, 2, 70, 70, "cpu", BLOCK_SIZE=16), **options)

    assert convert(lambda b, h, query, key: key <= query).causal
    assert not convert(lambda b, h, query, key: key // 16 <= query // 16).causal
    for rule in (
        lambda b, h, query, key: (key <= query) & (query - key < 20),
        lambda b, h, query, key: (key <= query) | (key // 16 == 3),
        lambda b, h, query, key: key <= query + h,
    ):
        with pytest.raises(ValueError, match="mask_mod must hide nothing within a block"):
            convert(rule)
        assert not convert(rule, whole_blocks=True).causal


def test_tables_go_with_the_last_equal_layout():
    first, second = BlockLayout([[1, 0, 0, 1, 1]], 128), BlockLayout([[1, 0, 0, 1, 1]], 128)
    structure = weakref.ref(structure_of(first._handle))
    assert structure_of(second._handle) is structure()
    del first
    gc.collect()
    assert structure() is not None
    del second
    assert structure() is None


def test_long_layout_takes_seconds():
    start = time.process_time()
    structure = structure_of(BlockLayout.bigbird(131072, 64, heads=16)._handle)
    for by_column in (False, True):
        assert schedule.build_schedule(structure, schedule.Tiling(by_column, 64, 32, 512, (131072, 131072))).parts == 16
    assert time.process_time() - start < 10


@pytest.mark.parametrize("by_column", [False, True])
def test_small_blocks_keep_their_saving(by_column):
    layout = BlockLayout.fixed(4096, 16, num_patterns=8, heads=8, causal=True)
    tables = schedule.build_schedule(structure_of(layout._handle), schedule.Tiling(by_column, 64, 32, 16, (4096, 4096)))
    assert len(tables.entries) * 4 < 1.35 * layout.count
    assert tables.records[..., schedule.STEPS].max() <= 16


@settings(max_examples=150)
@given(st.data())
def test_schedules_visit_each_stored_element_once(data):
    block, tile, step = (data.draw(st.sampled_from([16, 32, 64, 128])) for _ in range(3))
    rows, columns, group = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9)), data.draw(st.integers(1, 2))
    layout = random_layout(2, rows, columns, block, data.draw(st.sampled_from([0, 0.2, 0.9])))
    by_column, most_steps = data.draw(st.booleans()), data.draw(st.integers(1, 5))
    tiling = schedule.Tiling(by_column, tile, step, most_steps, layout.shape[1:], group=group)
    tables = schedule.build_schedule(structure_of(layout._handle), tiling)

    expected = mask_of(layout, "cpu")[:, ::16, ::16].numpy()
    expected, stationary_run, streamed_run = (
        expected.swapaxes(1, 2) if by_column else expected,
        min(block, tile),
        min(block, step),
    )
    visits = np.zeros(expected.shape, int)
    for head, records in enumerate(tables.records):
        assert (records[tables.parts :, schedule.PARTS] <= 1).all()
        for first, steps, _, _, *starts in records.tolist():
            for entry in tables.entries[first : first + steps * step // streamed_run].tolist():
                for start in (own // 16 for run, own in enumerate(starts) if entry >> run & 1):
                    visits[
                        head, start : start + stationary_run // 16, entry >> 8 : (entry >> 8) + streamed_run // 16
                    ] += 1
    assert np.array_equal(visits, expected)


@settings(max_examples=100)
@given(st.integers(1, 96), st.integers(1, 96), st.integers(-99, 99), st.integers(-99, 99), st.booleans())
def test_a_coarsened_tiling_has_the_same_schedule(rows, columns, least, most, by_column):
    structure = structure_of(BlockLayout(np.ones((3, 3)), 32)._handle)
    tiling = schedule.Tiling(by_column, 32, 16, 3, (rows, columns), (least, most))
    np.testing.assert_equal(*(tuple(schedule.build_schedule(structure, own)) for own in (tiling, tiling.coarsened())))


def test_a_patterns_memory_follows_its_stored_blocks():
    tracemalloc.start()
    try:
        layout, peak = BlockLayout.bigbird(32768, 16, heads=4), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50 * layout.count < layout.count / layout.density / 4


def test_huge_windows_and_counts_cost_nothing():
    full = BlockLayout(torch.ones(2, 4, 4), 16)
    assert BlockLayout.fixed(64, 16, window=10**9, num_patterns=10**9, heads=2) == full
    assert BlockLayout.sliding_window(64, 16, width=10**30 + 1, heads=2) == full
    assert BlockLayout.bigbird(64, 16, num_global=10**9, num_random=10**9, heads=2) == full

"""The planner, and the sorting of ids by shard."""

import re

import pytest
import torch
from embedding_oracle import as_batch

from pullback.bench.workloads import DCN_BAGS, DCN_ROWS
from pullback.distributed import Plan
from pullback.distributed._routes import Routes
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.call import Batch

MLPERF = {f"t{n}": Table(4 * rows if rows == 10**7 else rows, 128) for n, rows in enumerate(DCN_ROWS)}
LOOKUPS = dict(zip(MLPERF, DCN_BAGS, strict=True))


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_mlperf_is_balanced(ranks):
    plan = Plan(MLPERF, ranks, lookups=LOOKUPS, memory=64 * 2**30)
    held = [sum(len(plan.rows_on(name, rank)) for name in plan) for rank in range(ranks)]
    assert sum(held) == sum(table.rows for table in MLPERF.values())
    assert max(held) < 2.1 * sum(held) / ranks


def test_lookups_are_balanced_around_given_places():
    tables = {name: Table(100, 8) for name in "abcde"}
    plan = Plan(tables, 2, places={"a": 1}, lookups={"a": 10, "b": 10, "c": 3, "d": 3})
    assert dict(plan) == {"a": 1, "b": 0, "c": 0, "d": 1, "e": 0}
    assert Plan(tables, 2, lookups={"e": 100})["e"] == "rows"
    assert repr(plan).splitlines()[-1].split() == ["1", "7.03", "KiB", "46.9%", "a,", "d"]


def test_small_tables_stay_whole_on_many_ranks():
    assert sorted(Plan({f"t{n}": Table(1000, 16) for n in range(26)}, 64).values()) == list(range(26))


def test_memory_splits_tables_and_then_refuses():
    tables = {name: Table(1000, 15) for name in "abc"}  # 64,000 bytes each
    assert "rows" not in Plan(tables, 2).values()
    assert list(Plan(tables, 2, memory=96000).values()) == ["rows", 0, 1]
    with pytest.raises(
        ValueError, match=r"take 187\.50 KiB, and a rank would need .* but memory is 87\.89 KiB on each"
    ):
        Plan(tables, 2, memory=90000)
    with pytest.raises(ValueError, match="do not fit"):
        Plan(tables, 2, memory=96000, element_states=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"places": {"t0": 2}}, "the place of table 't0' must be a rank, 0 to 1, or \"rows\", but got 2"),
        ({"places": {"x": 0}}, "places must name tables among"),
        ({"lookups": {"t0": -1}}, "lookups['t0'] must be at least 0"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Plan(MLPERF, 2, **options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_ids_are_sorted_by_shard(device, dtype):
    schema = EmbeddingTables({"a": Table(5, 1, "mean"), "b": Table(9, 1)}, device="meta")._schema
    ids, offsets = as_batch(device, [[4, 0, 5, 2], [1], [], [8, -1, 3] * 200], dtype)
    batch = Batch(torch.cat([ids, ids[:2] + 50]), offsets, None, [])
    routed = Routes(schema, [2, 9]).route(batch, torch.float32)
    assert routed.lengths.tolist() == [[1, 1], [1, 0], [1, 0], [0, 400]]
    assert (routed.ids[:7].tolist(), routed.order[:7].tolist()) == ([0, 1, 0, 0, 8, 3, 8], [1, 4, 3, 0, 5, 7, 8])
    assert routed.mean_scales[routed.order[:5]].tolist() == [0.25, 1, 0.25, 0.25, 1]

    unsorted = Routes(schema, [5, 9])
    assert routed.bounds_errors.tolist() == unsorted.route(batch, torch.float32).bounds_errors.tolist() == [1, 200, 0]
    assert unsorted.route(batch._replace(offsets=offsets + 9), torch.float32).bounds_errors[-1] == 1
    assert not unsorted.route(Batch(ids[:0], offsets[:1], None, []), torch.float32).bounds_errors.any()


def test_too_many_ranks_are_refused_at_once():
    with pytest.raises(ValueError, match="world_size must be at most 65536, but got 10000000"):
        Plan(MLPERF, 10**7)

"""The drop-in's `MANAGED` and `MANAGED_CACHING` tables, which are in host memory."""

import pytest
import torch
from embedding_oracle import draw_batch

from pullback.compat.fbgemm import ComputeDevice, EmbeddingLocation, SplitTableBatchedEmbeddingBagsCodegen
from pullback.ops.embedding.host_tensor import HostTensor

SHAPES = [(5, 8), (300, 16), (40, 8)]
MIXED = ["MANAGED", "MANAGED_CACHING", None]


def build(device, locations, **options):
    on_gpu = torch.device(device).type == "cuda"
    usual, compute = ("DEVICE", ComputeDevice.CUDA) if on_gpu else ("HOST", ComputeDevice.CPU)
    specs = [(*shape, EmbeddingLocation[own or usual], compute) for shape, own in zip(SHAPES, locations, strict=True)]
    torch.manual_seed(0)
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=0.1, **options)
    module.init_embedding_weights_uniform(-1, 1)
    return module


def train(module, batches, prefetches=False):
    outs = []
    for batch, following in zip(batches, [*batches[1:], None], strict=True):
        outs.append(module(*batch))
        if prefetches and following:
            module.prefetch(*following)
        outs[-1].sin().sum().backward()
    return outs


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "exact_row_wise_adagrad", "cache_sets": 1, "prefetch_pipeline": True},
        {"optimizer": "adam", "weights_precision": "fp16", "cache_load_factor": 0.01},
    ],
    ids=["row-wise", "adam"],
)
def test_results_equal_device_tables_through_checkpoints(device, options):
    on_host, on_device = build(device, MIXED, **options), build(device, [None] * 3, **options)
    assert [type(own) is HostTensor for own in on_host.split_embedding_weights()] == [True, True, False]
    batches = [draw_batch(on_device.tables, 8) for _ in range(4)]
    assert_equal(train(on_host, batches[:3], prefetches=True), train(on_device, batches[:3]))
    assert_equal(on_host.split_optimizer_states(), on_device.split_optimizer_states())

    saved = [{key: own.clone() for key, own in module.state_dict().items()} for module in (on_host, on_device)]
    assert_equal(*saved)
    expected = train(on_device, batches[3:]), on_device.state_dict()
    train(on_host, batches[:1])  # so that the load finds dirty rows in the cache
    on_host.load_state_dict(saved[1])
    assert_equal((train(on_host, batches[3:]), on_host.state_dict()), expected)


@pytest.mark.parametrize("method", ["flush", "reset_cache_states"])
def test_prefetch_fills_the_cache_and_flush_writes_it_back(kernel_device, method):
    module, sizes = build(kernel_device, MIXED), [[1, 2], [3, 1], [2, 2]]
    batch = draw_batch(module.tables, list(map(sum, sizes)))
    train(module, [draw_batch(module.tables, 1)])  # the first update lays the cache out anew
    before = module.tables.cache_stats().rows_fetched
    module.prefetch(*batch, None, sizes)
    fetched = module.tables.cache_stats().rows_fetched
    module(*batch, batch_size_per_feature_per_rank=sizes).sum().backward()
    assert module.tables.cache_stats()[2:] == (fetched, 0)
    getattr(module, method)()
    assert module.tables.cache_stats().rows_written_back == fetched - before > 0


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, 64),
        ({"cache_load_factor": 0.5, "optimizer": "adam"}, 160),
        ({"cache_sets": 3, "optimizer": "partial_row_wise_lamb", "weights_precision": "fp16"}, 96),
    ],
)
def test_the_cache_holds_as_many_rows_as_fbgemms(kernel_device, options, rows):
    module = build(kernel_device, MIXED, **options)
    train(module, [draw_batch(module.tables, 2)])
    assert module.tables._table_set.cache.slots.count == rows


def test_enforce_hbm_keeps_the_tables_on_the_device():
    assert HostTensor not in map(type, build("cpu", MIXED, enforce_hbm=True).split_embedding_weights())


@pytest.mark.parametrize(
    ("locations", "options", "error", "message"),
    [
        (MIXED, {"cache_load_factor": 0}, ValueError, "cache_load_factor must be above 0"),
        (MIXED, {"cache_sets": 1.5}, TypeError, "cache_sets"),
        (["MANAGED", "DEVICE", None], {}, ValueError, "all CPU and no DEVICE"),
        (["MTIA", None, None], {}, NotImplementedError, "EmbeddingLocation.MTIA"),
    ],
)
def test_bad_arguments(locations, options, error, message):
    with pytest.raises(error, match=message):
        build("cpu", locations, **options)


def test_fbgemms_state_dict_loads_only_if_its_cache_was_flushed():
    """It is written out here, because FBGEMM has a cache only on a GPU."""
    tables, places = [torch.randn(shape) for shape in SHAPES], ["MANAGED_CACHING", "MANAGED", "MANAGED_CACHING"]
    saved = {
        "rows_per_table": torch.tensor([5, 300, 40]),
        "feature_dims": torch.tensor([8, 16, 8]),
        "weights_placements": torch.tensor([EmbeddingLocation[own] for own in places]),
        "weights_offsets": torch.tensor([0, 40, 4840]),
        "weights_uvm": torch.cat([own.flatten() for own in tables]),
        "weights_dev": torch.empty(0),
        "weights_host": torch.empty(0),
        "lxu_cache_state": torch.tensor([[5 + 7, -1, 4]]),
        "lxu_cache_weights": torch.stack([tables[2][7], torch.zeros(8), tables[0][4]]),
    }
    module = build("cpu", MIXED)
    module.load_state_dict(saved)
    assert_equal(module.split_embedding_weights(), tables)
    saved["lxu_cache_weights"][0, 3] += 1e-3
    with pytest.raises(RuntimeError, match="updates that table 2 lacks"):
        module.load_state_dict(saved)

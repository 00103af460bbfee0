"""TorchRec on pullback's kernels against TorchRec on FBGEMM's, on real ranks."""

import copy
import importlib.metadata
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks

torchrec = pytest.importorskip("torchrec")

import torchrec_twins as twins  # noqa: E402
from fbgemm_gpu import __variant__ as fbgemm_variant  # noqa: E402
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType  # noqa: E402
from torchrec.distributed import DistributedModelParallel, sharding_plan  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology  # noqa: E402
from torchrec.distributed.train_pipeline import train_pipelines  # noqa: E402
from torchrec.distributed.types import BoundsCheckMode, ShardingPlan, ShardingStrategy  # noqa: E402
from torchrec.modules import feature_processor_, fp_embedding_modules, mc_embedding_modules, mc_modules  # noqa: E402
from torchrec_twins import Case, Trainer, assert_same, build, compare, compare_unsharded, draw, train_both  # noqa: E402

from pullback.compat import torchrec as ours  # noqa: E402
from pullback.compat.torchrec._lookups import for_default_stream  # noqa: E402
from pullback.ops.embedding.host_tensor import HostTensor  # noqa: E402
from pullback.runtime.device import has_triton  # noqa: E402

ONE, TWO = ("gloo", "cpu", 1), ("gloo", "cpu", 2)
FOUR = pytest.param(("gloo", "cpu", 4), marks=pytest.mark.sweep)

NEEDS_CUDA_BUILD = pytest.mark.skipif(fbgemm_variant == "cpu", reason="TorchRec needs FBGEMM's CUDA build on a GPU")
GPU = pytest.param(("nccl", "cuda", 1), marks=[pytest.mark.gpu, NEEDS_CUDA_BUILD])
NEEDS_TRITON = pytest.mark.skipif(not has_triton(), reason="needs Triton")
SHARDINGS = [
    "table",
    pytest.param("first rank", marks=pytest.mark.sweep),
    "row",
    "column",
    "table-column",
    "table-row",
    "grid",
    ("data", "column", "row"),
]
MIXED = ("table", "column", "row")
APART = {"use_one_tbe_per_table": True}
MEAN = ("mean", "sum", "mean")  # two groups, so two kernels


def device_of(mesh):
    return torch.device("cuda:0" if mesh.device_type == "cuda" else "cpu")


@pytest.mark.parametrize("sharding", SHARDINGS, ids=str)
@on_ranks(TWO, GPU)
def test_pooled_training_agrees(mesh, sharding):
    for options in ({}, {"pooling": MEAN}, {"weighted": True}, {"variable": True}):
        # TorchRec's grid takes one batch size, and so does its `dense` kernel on a CPU.
        if not ("variable" in options and ("grid" in sharding or "data" in sharding)):
            compare(Case(sharding, **options), device_of(mesh))


@pytest.mark.parametrize("sharding", ["table-row", "grid"])
@on_ranks(TWO, FOUR)
def test_two_hosts_agree(mesh, sharding):
    os.environ["LOCAL_WORLD_SIZE"] = str(mesh.size() // 2)
    compare(Case(sharding, MEAN, dims=(256, 256, 256)), device_of(mesh))  # a grid's shards are 128 wide


@on_ranks(ONE)
def test_plans_that_torchrec_pools_wrongly_warn(mesh):
    for sharding, pooling in ((("grid", "row", "row"), "mean"), ("row", MEAN), (MIXED, ("mean", "mean", "sum"))):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Under this plan")
            compare_unsharded(Case(sharding, pooling, optimizer=torch.optim.SGD), device_of(mesh))
    for sharding, tables in (("grid", "'small', 'tiny'"), (MIXED, "'large', 'small'")):
        with pytest.warns(RuntimeWarning, match=tables), pytest.raises(AssertionError, match="not close"):
            compare_unsharded(Case(sharding, MEAN, optimizer=torch.optim.SGD), device_of(mesh))


@on_ranks(TWO, GPU)
def test_sequence_training_agrees(mesh):
    for sharding in ("table", "first rank", "row", "column"):
        compare(Case(sharding, "none"), device_of(mesh))
    compare(Case(MIXED, "none", variable=True), device_of(mesh))


@on_ranks(GPU)
def test_what_fbgemm_runs_only_on_a_gpu_agrees(mesh):
    compare(Case("row", "none", dedup=True), device_of(mesh))
    compare(Case(("data", "column", "row"), "none"), device_of(mesh))
    compare(Case("table", MEAN, variable=True), device_of(mesh))
    for name in ("Adam", "PartialRowWiseAdam", "LAMB", "PartialRowWiseLAMB"):
        compare(Case(MIXED, optimizer=getattr(torchrec.optim, name)), device_of(mesh))


@on_ranks(TWO, GPU)
def test_variable_batch_sizes_over_several_kernels(mesh):
    for sharding, pooling in (("first rank", MEAN), ("column", MEAN), ("row", "sum"), ("table-row", "mean")):
        case = Case(sharding, pooling, optimizer=torch.optim.Adagrad, fused_params=APART, variable=True)
        compare_unsharded(case, device_of(mesh))


@on_ranks(TWO)
def test_shards_with_no_rows(mesh):
    for sharding, pooling in (("row", "sum"), ("row", MEAN), (MIXED, "sum"), (MIXED, "none"), ("grid", "sum")):
        compare_unsharded(Case(sharding, pooling, optimizer=torch.optim.Adagrad, rows=(1, 40, 1)), device_of(mesh))


@NEEDS_TRITON
@on_ranks(TWO)
def test_the_kernels_agree_in_the_interpreter(mesh):
    launches = twins.enter_interpreter()
    compare(Case(MIXED, weighted=True), device_of(mesh))
    compare(Case("row", "none"), device_of(mesh))
    compare_wrapped(position_weighted, Case("table", weighted=True), device_of(mesh))
    variable = Case("row", optimizer=torch.optim.Adagrad, fused_params=APART, variable=True, rows=(7, 40, 1))
    compare_unsharded(variable, device_of(mesh))
    assert {"forward", "weights_gradient", "update"} <= launches.keys(), launches


@on_ranks(TWO, GPU)
def test_optimizers_and_fused_params_agree(mesh):
    decay = {"weight_decay": 0.3, "weight_decay_mode": twins.fbgemm.WeightDecayMode.L2}
    for case in (
        Case(MIXED, optimizer=torch.optim.SGD),
        Case(MIXED, optimizer=torch.optim.Adagrad),
        Case(MIXED, optimizer=None),
        Case(MIXED, optimizer=None, fused_params={"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 0.1}),
        Case(MIXED, fused_params={**decay, "gradient_clipping": True, "max_gradient": 0.2}),
    ):
        compare(case, device_of(mesh))


@on_ranks(TWO, GPU)
def test_a_scheduler_sets_the_learning_rate(mesh):
    case = Case(MIXED)
    pair = [build(case, device_of(mesh), is_ours) for is_ours in (True, False)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(own.model.fused_optimizer, 0.5) for own in pair]
    for step in range(3):
        train_both(case, *pair, [step])
        assert {module.get_learning_rate() for module in pair[0].modules()} == {0.1 * 0.5**step}
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("saved_by_ours", [False, True])
@on_ranks(TWO, GPU)
def test_a_checkpoint_resumes_on_the_other(mesh, saved_by_ours, tmp_path):
    cases = Case(MIXED), Case(MIXED, "none", optimizer=torch.optim.Adagrad), Case("grid"), Case(MIXED, dtensors=True)
    for number, case in enumerate(cases):
        saver, loader = build(case, device_of(mesh), saved_by_ours), build(case, device_of(mesh), not saved_by_ours, 9)
        for step in range(2):
            saver.step(draw(case, device_of(mesh), step))
        dcp.save(saver.state(), checkpoint_id=tmp_path / f"files-{number}")
        if number == 0:  # in place, as torch.distributed.checkpoint loads
            dcp.load(loader.state(), checkpoint_id=tmp_path / "files-0")
        else:  # from another model's tensors
            loader.load(saver.state())
        assert_same(loader.local_state(), saver.local_state(), exactly=True)
        train_both(case, *((saver, loader) if saved_by_ours else (loader, saver)), range(2, 4))


@on_ranks(TWO, GPU)
def test_adam_resumes_under_another_plan(mesh, tmp_path):
    case, device = Case("row", optimizer=torch.optim.Adam), device_of(mesh)
    first, second = build(case, device), build(Case("table", optimizer=torch.optim.Adam), device, seed=9)
    for step in range(2):
        first.step(draw(case, device, step))
    dcp.save(first.state(), checkpoint_id=tmp_path)
    dcp.load(state := second.state(), checkpoint_id=tmp_path)
    second.load(state)
    second.model.fused_optimizer.set_optimizer_step(2)
    assert list(first.state()["optimizer"]["state"]["sparse.embedding_bags.small.weight"]) == [
        "small.momentum1",
        "small.exp_avg_sq",
    ]
    for step in range(2, 5):
        assert_same(second.step(draw(case, device, step)), first.step(draw(case, device, step)))


SWEPT_LITE = pytest.param("TrainPipelineSparseDistLite", marks=pytest.mark.sweep)
PREFETCHES_ON_CPU = pytest.mark.skipif(
    not importlib.metadata.version("torchrec").startswith("1.6."), reason="from 1.7 this pipeline needs a GPU's streams"
)


@pytest.mark.parametrize("name", ["TrainPipelineBase", "TrainPipelineSparseDist", SWEPT_LITE])
@on_ranks(TWO, GPU)
def test_train_pipelines_agree(mesh, name):
    compare_pipelines(mesh, name)


@on_ranks(pytest.param(TWO, marks=PREFETCHES_ON_CPU), GPU)
def test_the_prefetch_pipeline_agrees(mesh):
    compare_pipelines(mesh, "PrefetchTrainPipelineSparseDist")


@pytest.mark.parametrize("name", ["TrainPipelineFusedSparseDist", "TrainPipelineSemiSync"])
@on_ranks(GPU)
def test_pipelines_that_need_streams_agree(mesh, name):
    compare_pipelines(mesh, name)


def compare_pipelines(mesh, name):
    for case in (Case(MIXED), Case(MIXED, "none")):
        mine, theirs = (build(case, device_of(mesh), is_ours) for is_ours in (True, False))
        for lookup in theirs.model.module.sparse._lookups:  # or on a busy GPU, FBGEMM's would race
            lookup.register_forward_hook(lambda module, given, out: for_default_stream(out))
        assert_same(*(twins.run_pipeline(getattr(train_pipelines, name), case, own) for own in (mine, theirs)))
        assert_same(mine.local_state(), theirs.local_state())
        assert mine.updates() >= 4


UVM = ("fused_uvm", "fused_uvm_caching", "fused_uvm_caching")


def on_host_and_on_device(mesh, sharding, pooling, **options):
    """The cache holds 32 rows, and on a CPU only the interpreter uses it."""
    if mesh.device_type == "cpu":
        twins.enter_interpreter()
    options |= {"rows": (7, 400, 4), "fused_params": {"cache_sets": 1, "prefetch_pipeline": True}}
    cases = [Case(sharding, pooling, kernel, **options) for kernel in (UVM, "fused")]
    pair = [build(case, device_of(mesh)) for case in cases]
    assert all(type(own) is HostTensor for module in pair[0].modules() for own in module.tables.parameters())
    return cases[0], *pair


def rows_moved(trainer):
    stats = [module.tables.cache_stats() for module in trainer.modules()]
    return min(sum(own.rows_fetched for own in stats), sum(own.rows_written_back for own in stats))


@pytest.mark.parametrize(
    ("pooling", "options"),
    [
        ("sum", {}),
        pytest.param("none", {"optimizer": torch.optim.Adam}, marks=pytest.mark.sweep),
        pytest.param("sum", {"variable": True}, marks=pytest.mark.sweep),
    ],
)
@NEEDS_TRITON
@on_ranks(TWO, GPU)
def test_host_tables_equal_device_tables_through_checkpoints(mesh, pooling, options, tmp_path):
    case, on_host, on_device = on_host_and_on_device(mesh, MIXED, pooling, **options)

    def train(trainer, steps):
        return [trainer.step(draw(case, device_of(mesh), step)) for step in steps]

    def restore(trainer):
        dcp.load(state := trainer.state(), checkpoint_id=tmp_path)
        trainer.load(state)
        trainer.model.fused_optimizer.set_optimizer_step(2)

    assert_same(train(on_host, range(2)), train(on_device, range(2)), exactly=True)
    dcp.save(on_host.state(), checkpoint_id=tmp_path)
    expected = train(on_device, [2]), on_device.local_state()
    train(on_host, [7])  # so that the load finds dirty rows in the cache
    for trainer in (on_host, on_device):
        restore(trainer)
        assert_same((train(trainer, [2]), trainer.local_state()), expected, exactly=True)
    assert rows_moved(on_host)


@pytest.mark.parametrize("pooling", ["sum", pytest.param("none", marks=pytest.mark.sweep)])
@NEEDS_TRITON
@on_ranks(
    pytest.param(ONE, marks=PREFETCHES_ON_CPU), pytest.param(TWO, marks=[PREFETCHES_ON_CPU, pytest.mark.sweep]), GPU
)
def test_the_prefetch_pipeline_fills_the_cache(mesh, pooling):
    # TorchRec groups prefetched tables by their width, and another grouping sums in another order.
    case, on_host, on_device = on_host_and_on_device(mesh, ("table", "row", "row"), pooling, dims=(16, 16, 16))
    prefetches = []
    for module in on_host.modules():
        module.tables.prefetch = mock.Mock(wraps=module.tables.prefetch)
        prefetches.append(module.tables.prefetch)
    kind = train_pipelines.PrefetchTrainPipelineSparseDist
    assert_same(*(twins.run_pipeline(kind, case, own) for own in (on_host, on_device)), exactly=True)
    assert_same(on_host.local_state(), on_device.local_state(), exactly=True)
    assert max(own.call_count for own in prefetches) >= 4 and rows_moved(on_host)


@on_ranks(TWO, GPU)
def test_host_tables_exchange_checkpoints_with_fbgemm(mesh):
    for case in (Case(MIXED, kernel=UVM), Case(MIXED, kernel=UVM, dtensors=True)):
        mine, theirs = build(case, device_of(mesh)), build(case, device_of(mesh), is_ours=False, seed=9)
        for step, (saver, loader) in enumerate([(theirs, mine), (mine, theirs)]):
            saver.step(draw(case, device_of(mesh), step))
            loader.load(saver.state())
            train_both(case, mine, theirs, [step + 2])


@on_ranks(TWO, GPU)
def test_the_planner_plans_alike(mesh):
    case, device, pair = Case(rows=(7, 100_000, 5000)), device_of(mesh), []
    for sharders in (ours.get_default_sharders(), sharding_plan.get_default_sharders()):
        torch.manual_seed(0)
        model = twins.Model(case, device)
        twins.apply_optimizer_in_backward(torch.optim.SGD, model.sparse.parameters(), {"lr": 0.1})
        planner = EmbeddingShardingPlanner(Topology(mesh.size(), device.type))
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        pair.append(Trainer(DistributedModelParallel(model, twins.world(), device, plan, sharders), is_ours=not pair))
    assert str(pair[0].model.plan) == str(pair[1].model.plan)
    train_both(case, *pair)


def position_weighted(bags):
    lengths = dict.fromkeys(twins.KEYS, 4)
    processors = feature_processor_.PositionWeightedModuleCollection(lengths)
    return fp_embedding_modules.FeatureProcessedEmbeddingBagCollection(bags, processors)


def managed_collisions(collection):
    is_pooled = isinstance(collection, torchrec.EmbeddingBagCollection)
    configs = collection.embedding_bag_configs() if is_pooled else collection.embedding_configs()
    policy, meta = mc_modules.LFU_EvictionPolicy(), torch.device("meta")
    modules = {own.name: mc_modules.MCHManagedCollisionModule(own.num_embeddings, meta, policy, 1) for own in configs}
    kind = "ManagedCollisionEmbeddingBagCollection" if is_pooled else "ManagedCollisionEmbeddingCollection"
    return getattr(mc_embedding_modules, kind)(collection, mc_modules.ManagedCollisionCollection(modules, configs))


def compare_wrapped(wrap, case, device):
    pair = []
    for sharders in (ours.get_default_sharders(), sharding_plan.get_default_sharders()):
        torch.manual_seed(0)
        model = twins.Model(case, device)
        twins.apply_optimizer_in_backward(torch.optim.SGD, model.sparse.parameters(), {"lr": 0.1})
        model.sparse = wrap(model.sparse)
        (sharder,) = (own for own in sharders if own.module_type is type(model.sparse))
        plan = ShardingPlan({"sparse": twins.plan_of(case, model.sparse, sharder, device)})
        pair.append(Trainer(DistributedModelParallel(model, twins.world(), device, plan, sharders), is_ours=not pair))
    train_both(Case(pooling=case.pooling, rows=case.rows), *pair)
    return pair[0]


@on_ranks(TWO, GPU)
def test_position_weights_train_alike(mesh):
    trainer = compare_wrapped(position_weighted, Case("table", weighted=True), device_of(mesh))
    weights = [own for name, own in trainer.model.named_parameters() if "position_weights" in name]
    assert any((own != 1).any() for own in weights)


@on_ranks(TWO, GPU)
def test_managed_collisions_agree(mesh):
    for pooling in ("sum", "none"):
        compare_wrapped(managed_collisions, Case("row", pooling, rows=(8, 40, 8)), device_of(mesh))


@on_ranks(ONE, GPU)
def test_evicted_rows_lose_their_state(mesh):
    trainer = build(Case(), device_of(mesh))
    trainer.step(draw(Case(), device_of(mesh), 0))
    (module,) = trainer.modules()
    tensors = module.split_embedding_weights()[2], module.get_optimizer_state()[2]["sum"]
    expected = [own.clone() for own in tensors]
    for own in expected:
        assert own[[1, 3]].all()
        own[[1, 3]] = 0
    arguments = [0, 1, 3], [0, 1, 3], [2], [1]
    module.reset_embedding_weight_momentum(*(torch.tensor(own, device=device_of(mesh)) for own in arguments))
    assert_same(tensors, expected, exactly=True)


def test_default_sharders_serve_torchrecs_modules():
    mine, theirs = ours.get_default_sharders({"eps": 0.5}), sharding_plan.get_default_sharders()
    assert [own.module_type for own in mine] == [own.module_type for own in theirs]
    assert type(mine[0]) is ours.EmbeddingBagCollectionSharder and mine[0].fused_params == {"eps": 0.5}


@on_ranks(TWO)
def test_resharding_moves_tables_and_state(mesh):
    case, device = Case("table"), device_of(mesh)
    pair = [build(case, device, is_ours) for is_ours in (True, False)]
    train_both(case, *pair, [0])
    for trainer in pair:
        moved = twins.plan_of(
            Case("first rank"), twins.Model(case, device).sparse, twins.sharder_of(case, False), device
        )
        trainer.model.reshard({"sparse": (0, {"large": moved["large"]})}, "sparse")
        trainer.optimizer = trainer.model.fused_optimizer
    train_both(case, *pair, [1, 2])
    assert [own.table_names for own in pair[0].modules()] == ([] if dist.get_rank() else [list(twins.FEATURES)])


@on_ranks(ONE, GPU)
def test_half_precision_tables(mesh):
    options = {"fused_params": {"stochastic_rounding": False}, "table_options": {"data_type": torchrec.DataType.FP16}}
    case = Case(MIXED, **options)
    mine, theirs = (build(case, device_of(mesh), is_ours) for is_ours in (True, False))
    assert_same(*(own.step(draw(case, device_of(mesh), 0)) for own in (mine, theirs)))
    torch.testing.assert_close(mine.local_state(), theirs.local_state())
    narrow = build(Case(fused_params={"output_dtype": SparseType.BF16}), device_of(mesh))
    assert narrow.step(draw(case, device_of(mesh), 0)).dtype == torch.bfloat16


@on_ranks(ONE, GPU)
def test_a_bad_id_names_its_table_before_a_save(mesh):
    case = Case(fused_params={"bounds_check_mode": BoundsCheckMode.FATAL})
    trainer = build(case, device_of(mesh))
    with pytest.raises(IndexError, match=r"table 'large, local shard 1' must be 0 to 39"):
        trainer.step(draw(Case(rows=(7, 10_000, 4)), device_of(mesh), 0))
        trainer.model.state_dict()


@on_ranks(ONE)
def test_other_kernels_and_the_meta_device_stay_torchrecs(mesh):
    trainer = build(Case(kernel=("dense", "fused", "dense"), optimizer=None), device_of(mesh))
    assert [module.table_names for module in trainer.modules()] == [["large"]]
    model, sharder, meta = twins.Model(Case(), "meta"), ours.EmbeddingBagCollectionSharder(), torch.device("meta")
    plan = ShardingPlan({"sparse": twins.plan_of(Case(), model.sparse, sharder, torch.device("cpu"))})
    sharded = DistributedModelParallel(model, twins.world(), meta, plan, [sharder], init_data_parallel=False)
    assert sharded.state_dict().keys() == trainer.model.state_dict().keys()


@on_ranks(ONE)
def test_what_is_unsupported_raises_by_name(mesh):
    device = device_of(mesh)
    for options, message in (
        ({"optimizer": None, "fused_params": {"optimizer": EmbOptimType.SHAMPOO}}, "OptimType.SHAMPOO"),
        ({"fused_params": {"enable_raw_embedding_streaming": True}}, "enable_raw_embedding_streaming"),
        ({"table_options": {"data_type": torchrec.DataType.INT8}}, "SparseType.INT8"),
    ):
        with pytest.raises(NotImplementedError, match=message):
            build(Case(**options), device)
    with pytest.raises(MemoryError, match="the fused_uvm tables would take"):
        build(Case(kernel="fused_uvm", rows=(2**31,) * 3, dims=(4096,) * 3), device)
    module, sharder, env = twins.Model(Case(), device).sparse, ours.EmbeddingBagCollectionSharder(), twins.world()
    plan = twins.plan_of(Case(), module, sharder, device)
    with pytest.raises(AttributeError, match="needs FBGEMM's weights_dev"):
        torchrec.distributed.utils.EmbeddingQuantizationUtils().quantize_embedding_modules(
            sharder.shard(module, plan, env, device), torchrec.DataType.FP16
        )
    uneven = copy.deepcopy(plan)
    uneven["large"] = twins.placed("table-column", "fused", 0)(
        module.embedding_bags["large"].weight, 1, 1, "cpu", sharder
    )
    first, second = uneven["large"].sharding_spec.shards
    first.shard_sizes, second.shard_offsets, second.shard_sizes = [40, 8], [0, 8], [40, 24]
    with pytest.raises(ValueError, match="table 'large', so they must have one shape"):
        sharder.shard(module, uneven, env, device)
    stashing = sharder.shard(module, plan, env, device)
    stashing._lookups[0].grouped_configs[0].embedding_tables[0].stash_weights = True  # 1.6 drops a config's own
    with pytest.raises(NotImplementedError, match="stash_weights"):
        stashing._create_lookups()
    env.sharding_strategy = ShardingStrategy.FULLY_SHARDED
    with pytest.raises(NotImplementedError, match="FULLY_SHARDED"):
        sharder.shard(module, plan, env, device)

"""The drop-in against the real FBGEMM, which runs on the CPU where `fbgemm-gpu-cpu` fits the installed torch."""

import inspect

import pytest
import torch
from embedding_oracle import as_batch, draw_batch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from pullback.compat import fbgemm as ours

SHAPES = [(5, 8), (30, 8)]
FEATURES = [0, 0, 1, 1]  # FBGEMM's CPU code forgets weight decay for a table with one feature
HAS = {
    "sgd": {"optimizer": "EXACT_SGD"},
    "adagrad": {"optimizer": "EXACT_ADAGRAD", "eps": 1e-3},
    "row-wise": {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay": 0.3},
    "l2": {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay": 0.3, "weight_decay_mode": "L2"},
    "decoupled": {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay": 0.3, "weight_decay_mode": "DECOUPLE"},
}
ENUMS = {
    "optimizer": "OptimType",
    "weight_decay_mode": "WeightDecayMode",
    "pooling_mode": "PoolingMode",
    "weights_precision": "SparseType",
    "bounds_check_mode": "BoundsCheckMode",
}


@pytest.fixture
def real():
    pytest.importorskip("fbgemm_gpu")
    from fbgemm_gpu import split_table_batched_embeddings_ops_training

    return split_table_batched_embeddings_ops_training


def build(library, device="cpu", shapes=SHAPES, features=FEATURES, **options):
    location, compute = ("DEVICE", "CUDA") if torch.device(device).type == "cuda" else ("HOST", "CPU")
    specs = [(*shape, library.EmbeddingLocation[location], library.ComputeDevice[compute]) for shape in shapes]
    options |= {name: getattr(library, ENUMS[name])[options[name]] for name in ENUMS.keys() & options}
    module = library.SplitTableBatchedEmbeddingBagsCodegen(specs, features, learning_rate=0.1, **options)
    module.init_embedding_weights_uniform(-1, 1)
    return module


def twins(real, device, **options):
    theirs, mine = build(real, **options), build(ours, device, **options)
    mine.load_state_dict(theirs.state_dict())
    return mine, theirs


def step_both(mine, theirs, ids, offsets, weighted=False, **options):
    weights, results = torch.rand(len(ids)) if weighted else None, []
    for module, device in ((mine, ids.device), (theirs, "cpu")):
        own = None if weights is None else weights.to(device, copy=True).requires_grad_()
        moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
        out = module(ids.to(device, copy=True), offsets.to(device), own, **moved)
        (3 * out.sin()).sum().backward()
        states = module.get_optimizer_state(), module.split_optimizer_states()
        results.append([out, own if own is None else own.grad, module.split_embedding_weights(), states])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
@pytest.mark.parametrize("optimizer", HAS)
def test_training_agrees(real, device, optimizer, pooling):
    mine, theirs = twins(real, device, pooling_mode=pooling, **HAS[optimizer])
    for lr in (0.1, 0.05, 0.02):
        for module in (mine, theirs):
            module.set_learning_rate(lr)
            module.update_hyper_parameters({"eps": lr, "weight_decay": lr, "beta1": lr})
        step_both(mine, theirs, *draw_batch(mine.tables, 2), weighted=pooling == "SUM")


def test_clipping_and_feature_requires_grad_agree(real, device):
    mine, theirs = twins(real, device, gradient_clipping=True, max_gradient=0.5, **HAS["l2"])
    step_both(mine, theirs, *draw_batch(mine.tables, 3))
    wanted = torch.tensor([1, 0, 0, 1], dtype=torch.int32)
    step_both(mine, theirs, *draw_batch(mine.tables, 3), weighted=True, feature_requires_grad=wanted)


def test_a_batch_size_per_feature_agrees(real, device):
    mine, theirs = twins(real, device, shapes=[(5, 4), (30, 12)], **HAS["row-wise"])
    sizes = [[2, 1], [1, 2], [3, 1], [1, 1]]
    step_both(mine, theirs, *draw_batch(mine.tables, list(map(sum, sizes))), batch_size_per_feature_per_rank=sizes)


def test_bad_ids_read_row_0_as_in_fbgemm(real, device):
    mine, theirs = twins(real, device, bounds_check_mode="IGNORE")
    step_both(mine, theirs, *as_batch(device, [[9, 2], [-3], [1], [30]]), weighted=True)


@pytest.mark.parametrize("optimizer", ["adagrad", "l2"])
def test_resumes_from_fbgemms_state_dict(real, optimizer):
    mine, theirs = twins(real, "cpu", **HAS[optimizer])
    step_both(mine, theirs, *draw_batch(mine.tables, 3))
    resumed = torch.nn.Sequential(build(ours, **HAS[optimizer]))
    resumed.load_state_dict(torch.nn.Sequential(theirs).state_dict())
    step_both(resumed[0], theirs, *draw_batch(mine.tables, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [(5, 8), (31, 8)], **HAS["l2"]}, "rows_per_table must be"),
        (HAS["adagrad"], "another optimizer"),
        (HAS["sgd"], "lacks"),
    ],
)
def test_fbgemms_state_dict_that_does_not_fit_changes_nothing(real, options, message):
    mine = build(ours, **HAS["l2"])
    before = {key: value.clone() for key, value in mine.state_dict().items()}
    with pytest.raises(RuntimeError, match=message):
        mine.load_state_dict(build(real, **options).state_dict())
    torch.testing.assert_close(mine.state_dict(), before, rtol=0, atol=0)


def test_same_arguments_defaults_and_enums(real):
    mine, theirs = (inspect.signature(x.SplitTableBatchedEmbeddingBagsCodegen).parameters for x in (ours, real))
    for own, other in zip(list(mine.values())[:-1], theirs.values(), strict=False):
        assert (own.name, getattr(own.default, "value", own.default)) == (
            other.name,
            getattr(other.default, "value", other.default),
        )
    rest = {name: parameter.default for name, parameter in theirs.items() if name not in mine}
    module = ours.SplitTableBatchedEmbeddingBagsCodegen(
        [(3, 4, real.EmbeddingLocation.HOST, real.ComputeDevice.CPU)], optimizer=real.OptimType.EXACT_ADAGRAD, **rest
    )
    assert list(module.get_optimizer_state()[0]) == ["sum"]
    for name in set(ours.__all__) - {"SplitTableBatchedEmbeddingBagsCodegen"}:
        assert {x.name: x.value for x in getattr(ours, name)} == {x.name: x.value for x in getattr(real, name)}


def test_resumes_from_its_own_state_dict(device):
    first, second = (build(ours, device, optimizer="PARTIAL_ROWWISE_ADAM", weights_precision="FP16") for _ in range(2))
    batch = draw_batch(first.tables, 2)
    first.set_optimizer_step(6)
    first(*batch).sum().backward()
    set_model_state_dict(second, get_model_state_dict(first))
    for module in (first, second):
        module(*batch).sum().backward()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert second.state_dict()["fused.step"] == 8


def test_bad_ids_warn_by_default(device):
    module = build(ours, device, features=[0, 1])
    with pytest.warns(RuntimeWarning, match="has id 9. Row 0 was used"):
        out = module(*as_batch(device, [[9], [0]]))
        module.tables.check_lookups()
    assert torch.equal(out[0, :8], module.split_embedding_weights()[0][0])


def test_no_optimizer_gives_clipped_sparse_gradients(device):
    module = build(ours, device, features=[0, 1], optimizer="NONE", gradient_clipping=True, max_gradient=0.5)
    module(*as_batch(device, [[2], [0]])).sum().backward()
    assert next(module.parameters()).grad.to_dense()[:, 0].tolist() == [0, 0, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "SHAMPOO"}, "optimizer=OptimType.SHAMPOO"),
        ({"weight_decay_mode": "COUNTER"}, "WeightDecayMode.COUNTER"),
        ({"weights_precision": "INT8"}, "weights_precision=SparseType.INT8"),
        ({"gather_uvm_cache_stats": True}, "gather_uvm_cache_stats"),
        ({"counter_based_regularization": object()}, "counter_based_regularization"),
    ],
)
def test_missing_options_raise_by_name(options, message):
    with pytest.raises(NotImplementedError, match=message):
        build(ours, **options)


@pytest.mark.parametrize("width", [12, 16, 32])
@pytest.mark.parametrize("precision", ["FP32", "FP16"])
def test_narrow_rows_with_a_bad_id(device, width, precision):
    mine = build(ours, device, [(5, width)], [0], weights_precision=precision, bounds_check_mode="IGNORE")
    table = mine.split_embedding_weights()[0].float()
    expected = torch.stack([table[0] + table[2], table[4]])
    torch.testing.assert_close(mine(*as_batch(device, [[9, 2], [4]])), expected)

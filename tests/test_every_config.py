"""Every launch configuration that the rules can choose compiles, and fits each GPU's shared memory.

Many calls get one config. Of those, the one that needs the most shared memory stands for the others.
"""

import itertools

import meta_launches
import pytest
import torch
from compile_only import SMS, TARGETS, compile_for

from pullback.runtime.device import Gpu

pytest.importorskip("triton")
pytestmark = pytest.mark.stress

PRECISIONS = {
    "bf16": {"dtype": torch.bfloat16},
    "fp32": {"dtype": torch.float32, "tf32": False},
    "tf32": {"dtype": torch.float32, "tf32": True},
}
BIASES = [{}, {"biases": ["shared"]}, {"biases": ["own"]}, {"biases": ["own"], "bias_dtype": torch.float32}]
BIASES += [{"biases": [shape] * 3, "bias_dtype": torch.float32} for shape in ("shared", "own")]
FORMS = [{}, {"length": 64}, {"queries": 4, "kv_heads": 1}, {"queries": 16, "kv_heads": 1}]
FORMS += [{"block": block} for block in (16, 64, 128)]


def attention_cases(target, precision):
    from pullback.ops.attention.common.batch_axes import axes_of
    from pullback.ops.attention.common.params import KERNELS, traits_of
    from pullback.ops.attention.triton.heuristics import can_fit, configs_for, shared_memory

    backend, architecture, _, limit = TARGETS[target]
    gpu, heaviest = Gpu(backend, architecture, limit, SMS), {}
    for size, biases, form in itertools.product((32, 48, 64, 96, 128, 192, 256, 512), BIASES, FORMS):
        case = {"size": size, **biases, **form}
        call = meta_launches.attention_call(dtype=PRECISIONS[precision]["dtype"], **case).with_structure()
        traits = traits_of(call, axes_of(call))
        for kernel, config in zip(KERNELS, configs_for(traits, gpu), strict=True):
            need = shared_memory(config, kernel, traits)
            if can_fit(kernel, traits, gpu) and need > heaviest.get((kernel, config), (0,))[0]:
                heaviest[kernel, config] = need, case
    return list({str(case): case for _, case in heaviest.values()}.values())


def check_all(target, launch, cases, **common):
    """Report every case that fails, for compiling them again takes minutes."""
    failures = []
    for case in cases:
        try:
            compile_for(target, launch, **case, **common)
        except Exception as error:
            failures.append(f"{case}: {str(error)[:300]}")
    assert cases and not failures, "\n".join(failures)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", TARGETS)
class TestGemms:
    def test_attention(self, target, precision):
        check_all(target, meta_launches.attention, attention_cases(target, precision), **PRECISIONS[precision])

    def test_sparse(self, target, precision):
        shapes = (16, 16), (32, 32), (64, 64), (16, 256), (128, 128)
        cases = [{"block": block, "width": width, "length": 1024} for block, width in shapes]
        check_all(target, meta_launches.sparse, cases, **PRECISIONS[precision])

    def test_backward_data(self, target, precision):
        """Channels and filters set a tile's columns and depth. The deepest product gets more warps."""
        sizes = [*itertools.product((16, 32, 64, 128), (32, 64, 128)), (128, 1024)]
        cases = [{"shape": (4, channels, 16, 16), "weight": (filters, channels, 1, 1)} for channels, filters in sizes]
        cases.append({"shape": (4, 64, 16, 16), "weight": (256, 64, 4, 4), "stride": 2, "channels_last": False})
        check_all(target, meta_launches.convolution, cases, **PRECISIONS[precision])


@pytest.mark.parametrize("target", TARGETS)
def test_depthwise(target):
    """Each height of block, with the widest tiles, in both layouts."""
    layers = (64, 8, 3, True), (32, 7, 3, True), (64, 16, 9, True), (8, 14, 3, False)
    cases = [
        {"shape": (4, count, side, side), "weight": (count, 1, taps, 3), "groups": count, "channels_last": last}
        | {"padding": (taps // 2, 1)}
        for count, side, taps, last in layers
    ]
    check_all(target, meta_launches.convolution, cases, dtype=torch.float32)


@pytest.mark.parametrize("target", TARGETS)
def test_embeddings(target):
    """A kernel has a branch for each width, and a rule with a state for each element takes fewer rows at once."""
    groups = [1, 2, 4, 8], [16, 32, 64, 128], [256, 512, 1024], [2048, 4096]
    rules = {"optimizer": "RowWiseAdagrad"}, {"optimizer": "LAMB", "dtypes": [torch.bfloat16]}
    cases = [{"widths": widths, **rule} for widths in groups for rule in rules]
    cases += [{"widths": widths, "bad_ids": "WARNING"} for widths in groups]
    cases.append({"widths": [4096], "pooling": "none", "weighted": True, "weights_gradient": True})
    check_all(target, meta_launches.embedding, cases)

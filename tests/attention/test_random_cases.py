"""Seeded random combinations of shapes, strides and options."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from oracle import check_attention
from tiers import sweep


def strided(data, shape, fill):
    """A tensor of `shape` with its axes in any order in memory, and perhaps a gap after each row."""
    order = data.draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    stored = [shape[axis] for axis in order]
    gap = data.draw(st.sampled_from([0, 0, 3]))
    tensor = fill((*stored[:-1], stored[-1] + gap))[..., gap:]
    return tensor.permute([list(order).index(axis) for axis in range(len(shape))])


@pytest.mark.slow
@pytest.mark.parametrize("batch_of_examples", [0, *sweep(*range(1, 8))])
def test_random_cases(device, batch_of_examples):
    longest = 300 if device.type == "cuda" else 50

    @seed(batch_of_examples)
    @settings(max_examples=6)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        leading = data.draw(st.lists(st.integers(1, 3), max_size=2).filter(lambda sizes: sum(sizes) < 5))
        kv_heads, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
        queries, keys = data.draw(st.integers(1, longest)), data.draw(st.integers(1, longest))
        size, v_size = (data.draw(st.sampled_from([16, 1, 8, 24, 32, 48, 64, 100])) for _ in range(2))
        dtype = data.draw(st.sampled_from([torch.float16, torch.float32] + [torch.bfloat16] * (device.type == "cuda")))

        def normal(shape):
            return torch.randn(shape, device=device).to(dtype)

        def term(fill):
            choices = [(n, 1) for n in leading] + [(kv_heads * group, kv_heads, 1), (queries, 1), (keys, keys, 1)]
            return strided(data, [data.draw(st.sampled_from(sizes)) for sizes in choices], fill)

        check_attention(
            strided(data, (*leading, kv_heads * group, queries, size), normal),
            strided(data, (*leading, kv_heads, keys, size), normal),
            strided(data, (*leading, kv_heads, keys, v_size), normal),
            bias=tuple(term(normal) for _ in range(data.draw(st.integers(0, 3)))),
            mask=tuple(term(lambda shape: normal(shape) < 1) for _ in range(data.draw(st.integers(0, 2)))),
            causal=data.draw(st.sampled_from([False, True, "top-left"])),
            window=data.draw(st.none() | st.tuples(*[st.none() | st.integers(0, longest // 2)] * 2)),
            softcap=data.draw(st.sampled_from([None, 2.0])),
            sinks=normal(kv_heads * group) if data.draw(st.booleans()) else None,
            dropout=data.draw(st.sampled_from([0.0, 0.3])),
            with_lse=data.draw(st.booleans()),
            allow_rounded_out=True,
        )

    check()

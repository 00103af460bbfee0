import json
import random
import time
from pathlib import Path

import pytest
import torch

from pullback.compat import deepspeed
from pullback.compat.deepspeed import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
    sparsity_config_from_json,
)

RECORDED = Path(__file__).parents[3] / "shared" / "data" / "deepspeed_layouts.json"


def rows_of(layout):
    return [["".join(map(str, row)) for row in head] for head in layout.tolist()]


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the layouts that DeepSpeed produced")
def test_layouts_are_deepspeeds():
    cases = json.loads(RECORDED.read_text(encoding="utf-8"))
    assert cases
    for case in cases:
        random.seed(case["python_random_seed"])
        layout = getattr(deepspeed, case["class"])(**case["kwargs"]).make_layout(case["seq_len"])
        assert layout.dtype == torch.int64
        assert rows_of(layout) == case["layout"], (case["class"], case["kwargs"])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (DenseSparsityConfig(2), "11 11"),
        (FixedSparsityConfig(2, num_local_blocks=2), "11011 11011 01111 01111 01011"),
        (FixedSparsityConfig(2, 16, False, 2, 2, "unidirectional"), "1100 1100 1111 1111"),
        (VariableSparsityConfig(2, local_window_blocks=[1, 2], global_block_indices=[-1, 9]), "1001 0111 0111 0001"),
        (VariableSparsityConfig(2, 16, False, 0, [1], [2], [7], "unidirectional"), "1000 0100 0011 0011"),
        (BigBirdSparsityConfig(2, num_random_blocks=0), "11111 11100 11110 10111 10011"),
        (BigBirdSparsityConfig(2, 16, False, 3, 1, 0, "unidirectional"), "100 110 111"),
        (BSLongformerSparsityConfig(2, 16, False, 1, [1], None, "unidirectional"), "1000 1100 0110 0101"),
        (LocalSlidingWindowSparsityConfig(2), "1000 1100 0110 0011"),
    ],
)
def test_small_layouts(config, expected):
    rows = expected.split()
    with torch.device("meta"):
        assert rows_of(config.make_layout(16 * len(rows))) == [rows, rows]


def test_long_layout_takes_seconds():
    start = time.process_time()
    layout = BigBirdSparsityConfig(16, 64, True, attention="unidirectional").make_layout(131_072)
    assert time.process_time() - start < 20
    assert layout.shape == (16, 2048, 2048)
    assert 3 <= layout[-1, -1].sum() <= 4


def test_subclasses():
    class Diagonal(SparsityConfig):
        def make_layout(self, seq_len):
            layout = self.setup_layout(seq_len)
            layout[0].fill_diagonal_(1)
            return self.check_and_propagate_first_head_layout(layout)

    class WindowsOnly(FixedSparsityConfig):
        def set_global_layout(self, h, layout):
            return layout

    assert rows_of(Diagonal(2).make_layout(32)) == [["10", "01"], ["10", "01"]]
    assert rows_of(Diagonal(2, different_layout_per_head=True).make_layout(32)) == [["10", "01"], ["00", "00"]]
    assert rows_of(WindowsOnly(1, num_local_blocks=2).make_layout(48)) == [["110", "110", "001"]]


def test_default_lists_are_not_shared():
    VariableSparsityConfig(1).global_block_indices.append(3)
    assert VariableSparsityConfig(1).global_block_indices == [0]


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (SparsityConfig, {}, NotImplementedError, "SparsityConfig has no pattern"),
        (DenseSparsityConfig, {"block": 48}, ValueError, "seq_len must be a multiple of block, 48, but got 64"),
        (FixedSparsityConfig, {"num_global_blocks": 3}, ValueError, "multiple of num_global_blocks, 3, but got 4"),
        (FixedSparsityConfig, {"num_different_global_patterns": 2}, ValueError, "different_layout_per_head=True"),
        (
            FixedSparsityConfig,
            {"num_different_global_patterns": 5, "different_layout_per_head": True},
            ValueError,
            "at most num_local_blocks / num_global_blocks, 4, but got 5",
        ),
        (
            VariableSparsityConfig,
            {"attention": "unidirectional", "horizontal_global_attention": True},
            ValueError,
            "needs attention='bidirectional'",
        ),
        (VariableSparsityConfig, {"local_window_blocks": []}, ValueError, "local_window_blocks must hold sizes"),
        (VariableSparsityConfig, {"local_window_blocks": 4}, TypeError, "local_window_blocks must be a list"),
        (VariableSparsityConfig, {"global_block_indices": [-5]}, ValueError, "at least -4"),
        (BigBirdSparsityConfig, {"num_random_blocks": 5}, ValueError, "num_random_blocks must be at most the 4"),
        (BSLongformerSparsityConfig, {"global_block_end_indices": [0]}, ValueError, "a larger number for each"),
        (BSLongformerSparsityConfig, {"global_block_end_indices": [1, 2]}, ValueError, "a larger number for each"),
        (LocalSlidingWindowSparsityConfig, {"attention": "causal"}, NotImplementedError, "but got 'causal'"),
    ],
)
def test_config_errors(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(2, **options).make_layout(64)


def test_json_from_a_path_a_dict_or_the_section(tmp_path):
    section = {"mode": "variable", "block": 32, "local_window_blocks": [2, 3], "num_sliding_window_blocks": 5}
    whole = {"train_batch_size": 8, "sparse_attention": section}
    (path := tmp_path / "config.json").write_text(json.dumps(whole), encoding="utf-8")
    for given in (path, str(path), whole, section):
        config = sparsity_config_from_json(given, 3)
        assert type(config) is VariableSparsityConfig
        assert vars(config) == vars(VariableSparsityConfig(3, 32, local_window_blocks=[2, 3]))


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({}, FixedSparsityConfig(2)),
        ({"mode": "dense"}, DenseSparsityConfig(2)),
        ({"mode": "bigbird"}, BigBirdSparsityConfig(2, num_random_blocks=0)),
        ({"mode": "bigbird", "num_random_blocks": 2}, BigBirdSparsityConfig(2, num_random_blocks=2)),
        ({"mode": "bslongformer"}, BSLongformerSparsityConfig(2)),
    ],
)
def test_json_defaults(section, expected):
    config = sparsity_config_from_json({"sparse_attention": section}, 2)
    assert (type(config), vars(config)) == (type(expected), vars(expected))


def test_json_errors(tmp_path):
    with pytest.raises(ValueError, match=r"sparse_attention has the unknown keys \['blocks'\]"):
        sparsity_config_from_json({"sparse_attention": {"blocks": 16}}, 2)
    with pytest.raises(NotImplementedError, match="but got 'strided'"):
        sparsity_config_from_json({"mode": "strided"}, 2)
    with pytest.raises(ValueError, match=r"no sparse_attention section.*train_batch_size"):
        sparsity_config_from_json({"train_batch_size": 8}, 2)
    (path := tmp_path / "config.json").write_text("{}", encoding="utf-8")
    with pytest.raises(ValueError, match=r"config\.json has no sparse_attention section"):
        sparsity_config_from_json(path, 2)


@pytest.mark.parametrize("mode", ["fixed", "variable"])
@pytest.mark.parametrize("key", ["different_layout_per_head", "horizontal_global_attention"])
def test_a_string_is_no_bool(mode, key):
    with pytest.raises(TypeError, match=f"{key} must be a bool, but got str"):
        sparsity_config_from_json({"sparse_attention": {"mode": mode, key: "false"}}, 2)
    assert [getattr(sparsity_config_from_json({"mode": mode, key: own}, 2), key) for own in (0, 1)] == [False, True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_editors_save_it(tmp_path, encoding):
    text = json.dumps({"name": "é", "sparse_attention": {"mode": "bigbird", "block": 32}}, indent=1, ensure_ascii=False)
    (path := tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    config = sparsity_config_from_json(path, 3)
    assert (type(config), config.block) == (BigBirdSparsityConfig, 32)


@pytest.mark.parametrize("contents", [b"", b'{"sparse_attention": {},}', b'{"name": "\xe9"}'])
def test_bad_json_names_its_file(tmp_path, contents):
    (path := tmp_path / "config.json").write_bytes(contents)
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        sparsity_config_from_json(path, 3)

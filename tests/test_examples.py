import gzip
import importlib.util
import os
import subprocess
import sys

import criteo
import pytest
import torch
import train_block_selection
import train_dlrm
import train_sparse_gpt
import triangle_attention
from pages import ROOT
from ranks import on_ranks

DEVICE = pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"


@pytest.mark.slow
def test_triangle_attention_tracks_plain_pytorch(device):
    history = triangle_attention.main(["--residues", "5", "--steps", "4", "--device", device.type])
    ours, plain = zip(*history, strict=True)
    assert ours == pytest.approx(plain, rel=1e-4)
    assert ours[-1] < ours[0]


@pytest.mark.slow
@pytest.mark.parametrize("where", [DEVICE])
@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.network)])
def test_t5_matches_eager_and_learns(where, pretrained):
    transformers = pytest.importorskip("transformers")
    import finetune_t5

    if pretrained:
        try:
            transformers.AutoConfig.from_pretrained("google-t5/t5-small")
        except OSError:
            pytest.skip("google-t5/t5-small cannot be downloaded")
    arguments = ["--steps", "8", "--batch-size", "8", "--device", where] + ["--from-config"] * (not pretrained)
    (loss_error, gradient_error), losses = finetune_t5.main(arguments)
    assert loss_error < 1e-5
    assert gradient_error < 1e-3
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("where", [DEVICE])
def test_dlrm_learns(where):
    assert train_dlrm.main(["--steps", "90", "--batch-size", "256", "--rows", "500", "--device", where]) > 0.68


@pytest.mark.parametrize("where", [DEVICE])
def test_sparse_gpt_tracks_a_dense_mask(where):
    history = train_sparse_gpt.main(["--length", "300", "--width", "64", "--steps", "6", "--device", where])
    ours, plain = zip(*history, strict=True)
    assert ours == pytest.approx(plain, rel=1e-5 if where == "cpu" else 5e-3)
    assert ours[-1] < 0.9 * ours[0]


@pytest.mark.slow
@pytest.mark.parametrize("where", [DEVICE])
def test_chosen_blocks_recall_what_a_window_cannot(where):
    chosen, window = train_block_selection.main(["--length", "192", "--steps", "80", "--device", where])
    assert chosen > 0.8 and window < 0.2


@pytest.mark.sweep
@pytest.mark.parametrize("where", [DEVICE])
def test_dlrm_under_torchrun(where):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *launcher,
        f"--nproc-per-node={2 if where == 'cpu' else 1}",
        train_dlrm.__file__,
        "--steps=5",
        "--rows=500",
    ]
    printed = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=200)
    assert printed.returncode == 0, printed.stderr
    assert printed.stdout.count("After 5 steps") == 1 and "Whole tables" in printed.stdout


NEEDS_TORCHREC = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs TorchRec")


@NEEDS_TORCHREC
@on_ranks(("gloo", "cpu", 2))
def test_torchrec_dlrm_learns_as_on_fbgemm(mesh):
    import train_torchrec_dlrm as example
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.utils import _group_sharded_modules

    options = example.parse(["--steps=40", "--rows=2000"])
    model, losses = example.train(options, torch.device("cpu"))
    assert [int(module.fused.step) for module in _group_sharded_modules(model)] == [40]
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])
    example.EmbeddingBagCollectionSharder, options.steps = EmbeddingBagCollectionSharder, 5
    assert losses[:5] == pytest.approx(example.train(options, torch.device("cpu"))[1], rel=1e-5)


@NEEDS_TORCHREC
def test_torchrec_dlrm_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    command = [sys.executable, *launcher, ROOT / "examples" / "train_torchrec_dlrm.py", "--steps=3"]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.run(command, capture_output=True, text=True, timeout=200, env=on_cpu)
    assert printed.returncode == 0, printed.stderr
    assert "After 3 steps" in printed.stdout


def test_auc_counts_ties_as_half():
    assert train_dlrm.area_under_curve(torch.tensor([1.0, 2, 2, 3]), torch.tensor([0, 0, 1, 1])) == 3.5 / 4


CLICKS = "\t".join(["1", "-1", "", *["5"] * 11, "0000000b", *[""] * 25]) + "\n" + "\t".join(["0", *[""] * 38, "FF"])


@pytest.mark.parametrize(
    "content",
    [
        CLICKS.encode(),
        ("\ufeff" + CLICKS + "\n\n").replace("\n", "\r\n").encode(),
        gzip.compress((CLICKS + "\n").encode()),
        CLICKS.replace("1\t", "1.0\t").replace("5\t", "5.0\t").replace("\n0\t\t", "\n0.0\t0.0\t").encode(),
    ],
    ids=["bare", "windows", "gzip", "floats"],
)
def test_criteo_files(tmp_path, content):
    (path := tmp_path / "day_0").write_bytes(content)
    (batch,) = criteo.read_batches([path], 8, rows=10)
    assert batch.labels.tolist() == [1, 0]
    assert batch.counts[0, :3].sinh().round().tolist() == [-1, 0, 5]
    assert (batch.ids.tolist(), batch.lengths.tolist()) == ([1, 5], [1, *[0] * 50, 1])
    assert 0 <= train_dlrm.main([str(path), "--rows", "10", "--device", "cpu"]) <= 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLICKS[2:].encode(), "line 1: expected 40 tab-separated fields, but found 39"),
        (CLICKS.replace("FF", "zz").encode(), "line 2: field 40 must be hexadecimal"),
        (gzip.compress(CLICKS.encode())[:-9], "cannot be read"),
        (b"", "holds no samples"),
        (CLICKS.replace("-1", "0.5").encode(), "line 1: field 2 must be an integer"),
    ],
    ids=["unlabelled", "not-hexadecimal", "cut-short", "empty", "fraction"],
)
def test_bad_criteo_files(tmp_path, capsys, content, message):
    (path := tmp_path / "day_0").write_bytes(content)
    with pytest.raises(SystemExit):
        train_dlrm.main([str(path), "--rows", "10", "--device", "cpu"])
    assert message in capsys.readouterr().err


def test_convnext_keeps_its_gradients():
    pytest.importorskip("transformers")
    import speed_up_convnext

    report, error = speed_up_convnext.main(["--size", "32", "--batch-size", "1", "--steps", "1", "--device", "cpu"])
    assert list(report.values()) == ["depthwise"] * 18
    assert error < 1e-4

"""What release 4087d2a stored opens whole, and takes the step that it took next."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from ranks import CPU_RANKS, on_ranks
from stored import program

from pullback.distributed import load_checkpoint, save_checkpoint
from pullback.nn import EmbeddingTables

STORED = Path(__file__).parent / "stored" / "4087d2a"


def check_resumed(name, module, optimizers, features):
    expected = torch.load(STORED / "expected.pt")[name]
    assert {key: x.tolist() for key, x in program.values(module, optimizers).items()} == expected[2]
    program.train(module, optimizers, 2, features)
    found = program.values(module, optimizers)
    assert found.keys() == expected[3].keys()
    torch.testing.assert_close(found, {key: torch.tensor(expected[3][key], dtype=x.dtype) for key, x in found.items()})


@pytest.mark.parametrize("location", ["device", "host"])
@pytest.mark.parametrize("rule", program.OPTIMIZERS)
def test_state_dicts(rule, location):
    specs = {name: dataclasses.replace(table, location=location) for name, table in program.PLAIN.items()}
    optimizer = program.attach(tables := EmbeddingTables(specs), rule)
    saved = torch.load(STORED / f"{rule}.pt")
    tables.load_state_dict(saved["tables"])
    optimizer.load_state_dict(saved["optimizer"])
    assert torch.equal(optimizer.state_dict()["seed"], saved["optimizer"]["seed"])
    check_resumed(rule, tables, [optimizer], len(program.PLAIN))


@pytest.mark.parametrize("name", program.DROP_INS)
def test_fbgemm_drop_in(name):
    (module := program.drop_in(name)).load_state_dict(torch.load(STORED / f"fbgemm_{name.lower()}.pt"))
    check_resumed(name, module, [], 2)


def resume_folder(mesh, directory=STORED / "run"):
    others = (model := program.Model(mesh)).optimizers()
    assert load_checkpoint(directory, model, others) == 2
    check_resumed("run", model, others.values(), 2)


def test_folder_on_one_rank():
    resume_folder(None)


@on_ranks(CPU_RANKS[0])
def test_folder_on_two_ranks(mesh):
    resume_folder(mesh)


def test_an_interrupted_save_is_passed_over_and_replaced(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    later = shutil.copytree(run / "step-00000002", run / "step-00000003", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(RuntimeError, match=r"step-00000003/\.metadata: it is missing"):
        resume_folder(None, run)
    (later / "__1_0.distcp").write_bytes((later / "__1_0.distcp").read_bytes()[:5000])
    resume_folder(None, run)
    save_checkpoint(run, 3, layer := torch.nn.Linear(1, 1), keep=1)
    assert load_checkpoint(run, layer) == 3 and list(run.iterdir()) == [later]

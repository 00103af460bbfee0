"""A checkpoint resumes exactly, or is refused on all ranks with nothing changed. A save harms nothing."""

import copy
import io
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import CPU_RANKS, on_ranks
from stored import program
from tiers import sweep
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import pullback
from pullback.distributed import ShardedEmbeddingTables, load_checkpoint, save_checkpoint
from pullback.nn import EmbeddingTables, Table

TABLES = {"cut": Table(768, 8), "whole": Table(9, 4), "late": Table(3, 4)}
FIRST, SECOND = "step-00000001", "step-00000002"


class Run(nn.Module):
    def __init__(self, mesh=None, dense=torch.optim.Adam, frozen=False, wrap=lambda model: None):
        super().__init__()
        tables, plan = TABLES | {"late": Table(3, 4, frozen=frozen)}, {"cut": "rows", "whole": 1, "late": 0}
        self.tables = EmbeddingTables(tables) if mesh is None else ShardedEmbeddingTables(tables, mesh, plan=plan)
        self.top, self.unused, self.epoch = nn.Linear(16, 2), nn.Linear(2, 2), {"number": 0}
        wrap(self)
        self.others = {
            "sparse": pullback.optim.Adam(getattr(self.tables, "_orig_mod", self.tables), lr=0.1),
            "dense": dense(self.parameters(), lr=0.1),
        }
        self.others["schedule"] = torch.optim.lr_scheduler.ExponentialLR(self.others["dense"], 0.5)

    def get_extra_state(self):
        return self.epoch

    def set_extra_state(self, state):
        self.epoch.update(state)

    def forward(self):
        return self.top(self.tables(torch.tensor([1, 700, 2, 0]), lengths=torch.tensor([2, 1, 1]))).square().sum()

    def stepped(self):
        self().backward()
        for other in self.others.values():
            other.step()
        self.others["dense"].zero_grad()
        self.epoch["number"] += 1
        return self

    def save(self, directory, step, **options):
        return save_checkpoint(directory, step, self, self.others, **options)

    def load(self, directory, **options):
        return load_checkpoint(directory, self, self.others, **options)

    def values(self):
        states = [dict(self.state_dict()), *(other.state_dict() for other in self.others.values())]
        states = tree_map_only(DTensor, DTensor.to_local, states)
        return copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.tolist, states))

    def refuses(self, directory, message, kind=RuntimeError, **options):
        before = self.values()
        with pytest.raises(kind, match=message):
            self.load(directory, **options)
        assert self.values() == before


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def on_first_rank(action):
    if dist.is_initialized():
        dist.barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        action()
    if dist.is_initialized():
        dist.barrier()


@on_ranks(CPU_RANKS[0])
def test_torch_save_of_one_ranks_rows(mesh, tmp_path):
    run = Run(mesh).stepped()
    for target in (run, run.tables, run.others["sparse"]):
        for state in (target.state_dict(), copy.deepcopy(target.state_dict())):
            with pytest.raises(RuntimeError, match=r"only this rank's rows.*save_checkpoint"):
                torch.save(state, io.BytesIO())
            target.load_state_dict(state)
    for key in ("cut.weight", "whole.weight"):  # an operator's result can be saved, but loads on its own rank alone
        torch.save({key: run.tables.state_dict()[key].detach()}, tmp_path / f"{key}{dist.get_rank()}")
        dist.barrier()
        other = torch.load(tmp_path / f"{key}{1 - dist.get_rank()}", weights_only=False)
        with pytest.raises(RuntimeError, match="another rank had"):
            run.tables.load_state_dict(other, strict=False)

    # torch's own ways still serve, and async_save may send the state to another process.
    torch.save(get_model_state_dict(run.tables, options=StateDictOptions(full_state_dict=True)), whole := io.BytesIO())
    run.tables.load_state_dict(torch.load(io.BytesIO(whole.getvalue())))
    sent = pickle.loads(ForkingPickler.dumps({"cut": run.tables.state_dict()["cut.weight"]}))
    assert torch.equal(sent["cut"].to_local(), run.tables["cut"].weight)
    dcp.async_save(run.tables.state_dict(), checkpoint_id=tmp_path / "own").result()
    dcp.load((loaded := Run(mesh).tables).state_dict(), checkpoint_id=tmp_path / "own")
    assert all(map(torch.equal, loaded.parameters(), run.tables.parameters()))


def check_resume(directory, steps, **options):
    saved, fresh, trained = Run(**options), Run(**options), Run(**options).stepped()
    for _ in range(steps):
        saved.stepped()
    before = saved.values()
    saved.save(directory, steps)
    assert saved.values() == before
    after = saved.stepped().values()
    for resumed in (fresh, trained):
        assert resumed.load(directory) == steps and resumed.values() == before
        assert resumed.stepped().values() == after
    return fresh


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("dense", ["Adam", "SGD", "Adafactor", *sweep("AdamW", "NAdam", "Rprop", "RMSprop", "ASGD")])
def test_resuming_with_parameters_that_had_no_gradient(tmp_path, dense, steps):
    resumed = check_resume(tmp_path, steps, dense=getattr(torch.optim, dense))
    assert not any(own in resumed.others["dense"].state for own in (resumed.unused.weight, resumed.tables.cut.weight))


@on_ranks(CPU_RANKS[0])
def test_resuming_on_two_ranks(mesh, tmp_path):
    for steps in (0, 2):
        check_resume(tmp_path / "plain", steps, mesh=mesh)
        resumed = check_resume(
            tmp_path / "fsdp", steps, mesh=mesh, wrap=lambda model: fully_shard(model.top, mesh=mesh)
        )
        assert list(resumed.others["dense"].state) == list(resumed.top.parameters())


def test_state_in_lists_and_a_rate_in_a_tensor(tmp_path):
    def build():
        layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        layers[1].weight = layers[0].weight
        adam = torch.optim.Adam([layer.bias for layer in layers], torch.rand(()) / 10)
        return layers, {"lbfgs": torch.optim.LBFGS([layers[0].weight], 0.1, max_iter=2), "adam": adam}

    def step(layers, others):
        def closure():
            layers.zero_grad()
            (loss := layers[1](layers[0](torch.eye(3))).square().sum()).backward()
            return loss

        for optimizer in others.values():
            optimizer.step(closure)
        return list(layers.parameters())

    saved, resumed = build(), build()
    step(*saved)
    save_checkpoint(tmp_path, 1, *saved)
    load_checkpoint(tmp_path, *resumed)
    assert all(map(torch.equal, step(*resumed), step(*saved)))


def test_further_modules_and_the_fbgemm_drop_in(tmp_path):
    saved, resumed = ([program.drop_in("ADAM") for _ in range(2)] for _ in range(2))
    for step, module in enumerate(saved):
        program.train(module, [], step, 2)
    save_checkpoint(tmp_path, 1, saved[0], {"second": saved[1], "empty": nn.ReLU()})
    load_checkpoint(tmp_path, resumed[0], {"second": resumed[1], "empty": nn.ReLU()})
    torch.testing.assert_close(*([own.state_dict() for own in side] for side in (saved, resumed)), rtol=0, atol=0)


def test_state_is_filled_in_place(tmp_path):
    Run(dense=torch.optim.Adagrad).stepped().save(tmp_path, 1)
    run = Run(dense=torch.optim.Adagrad)

    def addresses():
        states = [run.others[name].state[run.tables["cut"].weight] for name in ("sparse", "dense")]
        return [x.data_ptr() for x in (run.tables["cut"].weight, *states[0].values(), states[1]["sum"])]

    before = addresses()
    assert run.load(tmp_path) == 1 and addresses() == before


def test_wrapped_layers_keep_their_keys(tmp_path):
    def wrap(model):
        model.tables, model.top = torch.compile(model.tables, backend="eager"), checkpoint_wrapper(model.top)

    saved, wrapped, resumed = Run().stepped(), Run(wrap=wrap), Run()
    saved.save(tmp_path, 1)
    wrapped.save(tmp_path, wrapped.load(tmp_path) + 1)
    assert resumed.load(tmp_path) == 2 and resumed.values() == saved.values()


@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_parameter_that_is_in_no_state_dict(tmp_path, dense):
    def hide(model):
        model.top.hidden = nn.Parameter(torch.zeros(()))
        model.top._save_to_state_dict = lambda state, prefix, _: state.update(
            {f"{prefix}weight": model.top.weight.data}
        )
        model.top._load_from_state_dict = lambda state, prefix, *_: model.top.weight.data.copy_(
            state[f"{prefix}weight"]
        )

    def without(model):
        model.top.bias = None

    def named(wrap):
        run = Run(dense=dense, wrap=lambda model: (without(model), wrap(model)))
        run.others = {"sparse": run.others["sparse"], "dense": dense(run.named_parameters())}
        return run.stepped()

    for step, (first, second) in enumerate([(hide, without), (without, hide), (hide, hide)]):
        saved, resumed = named(first), named(second)
        assert b"hidden" not in b"".join(files_in(saved.save(tmp_path, step)).values())
        assert resumed.load(tmp_path) == step
        assert torch.equal(resumed.stepped().top.weight, saved.stepped().top.weight)

    state = get_optimizer_state_dict(saved, saved.others["dense"])
    assert "top.hidden" in state["param_groups"][0]["params"]
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(
            {"model": saved.state_dict(), "sparse": saved.others["sparse"], "dense": state},
            checkpoint_id=tmp_path / "step-00000009",
        )
    assert resumed.load(tmp_path) == 9
    assert torch.equal(resumed.stepped().top.weight, saved.stepped().top.weight)


def test_a_scheduler_may_be_left_out(tmp_path):
    saved, resumed = Run().stepped(), Run()
    torch.optim.lr_scheduler.ExponentialLR(saved.others["sparse"], 0.5)
    saved.save(tmp_path, 1)
    resumed.others = {"sparse": resumed.others["sparse"], "dense": torch.optim.Adam(resumed.parameters())}
    assert resumed.load(tmp_path) == 1 and resumed.values() == saved.values()[:3]


def test_an_optimizer_that_does_not_fit(tmp_path):
    Run().stepped().save(tmp_path / "adam", 1)
    Run(dense=torch.optim.Adamax).stepped().save(tmp_path / "adamax", 1)
    Run(dense=torch.optim.Adamax).refuses(tmp_path / "adam", "another optimizer than Adamax", RuntimeError)
    Run(dense=torch.optim.RMSprop).refuses(tmp_path / "adam", "has the settings.*betas")
    Run(dense=lambda own, lr: torch.optim.Adam(list(own)[:-1], lr)).refuses(tmp_path / "adam", "must have a group of")
    Run(dense=lambda own, lr: torch.optim.Adam([{"params": [x]} for x in own])).refuses(tmp_path / "adam", "groups")
    run = Run(frozen=True)
    run.others["absent"] = torch.optim.SGD(run.top.parameters())
    run.refuses(tmp_path / "adam", "no optimizer of torch's under 'absent'")
    Run(frozen=True).refuses(tmp_path / "adamax", "another optimizer than Adam")


def zero_a_page(file, _):
    """The most varied one, which in a data file is among a table's rows."""
    content = file.read_bytes()
    start = max(range(0, len(content), 4096), key=lambda start: len(set(content[start : start + 4096])))
    file.write_bytes(content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :])


DAMAGES = {
    "zeroed": zero_a_page,
    "missing": lambda file, _: file.unlink(),
    "cut": lambda file, _: file.write_bytes(file.read_bytes()[:-100]),
    "swapped": lambda file, earlier: shutil.copy(earlier, file),
}


def check_damage(mesh, directory):
    saved, target, data = Run(mesh).stepped(), Run(mesh, frozen=True), f"__{int(mesh is not None)}_0.distcp"
    saved.save(directory, 1)
    first, folder = saved.values(), saved.stepped().save(directory, 2)
    whole = files_in(folder)
    cases = [(name, damage, True) for name in (data, ".metadata") for damage in DAMAGES]
    cases += [("checksums.json", damage, True) for damage in ("zeroed", "cut", "swapped")]
    cases += [(data, damage, False) for damage in ("zeroed", "missing", "cut")] + [(".metadata", "cut", False)]
    for name, damage, has_checksums in cases:

        def harm(name=name, damage=damage, has_checksums=has_checksums):
            for own, content in whole.items():
                (folder / own).write_bytes(content)
            DAMAGES[damage](folder / name, directory / FIRST / name)
            if not has_checksums:
                (folder / "checksums.json").unlink()

        on_first_rank(harm)
        target.refuses(directory, f"{SECOND}.*{name}(?s:.*)step=")
    resumed = Run(mesh)
    assert resumed.load(directory, step=1) == 1 and resumed.values() == first
    resumed.refuses(directory, r"step must be one of .*\[1, 2\], but got 3", ValueError, step=3)


def test_damage(tmp_path):
    check_damage(None, tmp_path)


@on_ranks(CPU_RANKS[0])
def test_damage_on_two_ranks(mesh, tmp_path):
    check_damage(mesh, tmp_path)


@pytest.mark.parametrize("with_crc", [True, False])
def test_a_folder_without_checksums_loads(tmp_path, with_crc):
    with torch.utils.serialization.config.patch({"save.compute_crc32": with_crc}):
        ((saved := Run().stepped()).save(tmp_path, 1) / "checksums.json").unlink()
    resumed = Run()
    assert resumed.load(tmp_path) == 1 and resumed.values() == saved.values()


@on_ranks(CPU_RANKS[0])
def test_a_failure_on_one_rank_raises_on_all(mesh, tmp_path):
    def failing(target, name):
        return mock.patch.object(target, name, side_effect=OSError("no luck"))

    saved, target, rank = Run(mesh).stepped(), Run(mesh, frozen=True), dist.get_rank()
    saved.save(tmp_path, 1)
    loads = [(type(target.others[name]), "load_state_dict") for name in ("dense", "schedule")]
    for place in [*loads, (Run, "set_extra_state"), (dcp.FileSystemReader, "read_data")]:
        with failing(*place) if rank == 1 else mock.patch.dict({}):
            target.refuses(tmp_path, "no luck", (OSError, RuntimeError))
    for place in [(type(saved.others["schedule"]), "state_dict"), (dcp.FileSystemWriter, "write_data")]:
        patch = failing(*place) if rank == 1 else mock.patch.dict({})
        with patch, pytest.raises((OSError, RuntimeError), match="no luck"):
            saved.save(tmp_path, 2, keep=1)
    with pytest.raises(ValueError, match="keep must be at least 1"):
        saved.save(tmp_path, 2, keep=rank)
    with pytest.raises(ValueError, match="others must have the same names"):
        save_checkpoint(tmp_path, 2, saved, saved.others if rank else None)
    target.refuses(tmp_path, "step must be the same on all ranks", ValueError, step=[None, 1][rank])
    assert target.load(tmp_path) == 1 and target.values() == saved.values()


@on_ranks(CPU_RANKS[0])
def test_tables_that_differ_by_rank_are_not_saved_as_one(mesh, tmp_path):
    rank = dist.get_rank()
    for location in ("device", "host"):
        torch.manual_seed(0)
        tables = EmbeddingTables({"same": Table(4, 4), "own": Table(999, 3, location=location)})
        model = nn.ModuleDict({"tables": tables, "single": pullback.nn.Embedding(3, 2)})
        save_checkpoint(tmp_path / location, 1, model)
        tables["own"].weight.detach().zero_()[rank] = 1
        with pytest.raises(ValueError, match=r"\['tables.own'\] in 'model' differ among the ranks"):
            save_checkpoint(tmp_path / location, 2, model)
        assert [own.name for own in (tmp_path / location).iterdir()] == [FIRST]
    fbgemm = pullback.compat.fbgemm
    specs = [(4 + rank, 4, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)]
    for own in (pullback.nn.Embedding(3 + rank, 2), fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs)):
        with pytest.raises(ValueError, match="in 'further' differ among the ranks"):
            save_checkpoint(tmp_path, 1, nn.Identity(), {"further": own})


def test_keep_removes_a_link_and_not_its_target(tmp_path):
    archive, directory = (run := Run()).save(tmp_path / "archive", 1), tmp_path / "run"
    before = files_in(archive)
    directory.mkdir()
    (directory / FIRST).symlink_to(archive)
    assert run.load(directory) == 1
    assert [run.save(directory, 2, keep=1)] == list(directory.iterdir()) and files_in(archive) == before
    (directory / "step-00000003").symlink_to(tmp_path / "unmounted")
    run.refuses(directory, "step-00000003")


@pytest.mark.parametrize("left_out", [[".*"], [".*", "checksums.json"]], ids=["with checksums", "without"])
def test_a_copy_without_dotfiles(tmp_path, left_out):
    (run := Run()).save(tmp_path / "run", 1)
    directory = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(*left_out))
    before = files_in(directory / FIRST)
    run.refuses(directory, rf"{FIRST}/\.metadata: it is missing")
    with pytest.raises(ValueError, match=f"step must be at least 2.*{FIRST}"):
        run.save(directory, 1)
    run.save(directory, 2, keep=1)
    assert files_in(directory / FIRST) == before and run.load(directory) == 2


@pytest.mark.parametrize(
    "place", ["pathlib.Path.touch", "torch.distributed.checkpoint.FileSystemWriter.finish", "json.dump"]
)
def test_a_save_interrupted_at_any_point(tmp_path, place):
    (run := Run()).save(tmp_path, 1)
    with mock.patch(place, side_effect=KeyboardInterrupt), pytest.raises((KeyboardInterrupt, RuntimeError)):
        run.save(tmp_path, 2, keep=1)
    assert (tmp_path / SECOND).exists() and run.load(tmp_path) == 1
    run.stepped().save(tmp_path, 2)
    resumed = Run()
    assert resumed.load(tmp_path) == 2 and resumed.values() == run.values()


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run = Run()
    assert run.save("~/run", 1) == tmp_path / "home" / "run" / FIRST
    assert run.load("~/run") == 1 and not (tmp_path / "~").exists()
    run.save(tmp_path / "~" / "earlier", 1)
    run.refuses("~/earlier", "its checkpoints are in .*~/earlier", ValueError)
    run.refuses("s3://bucket/run", "directory must be a path in the file system", ValueError)

"""Small recommenders, trained by one ordinary loop on our tables and on torch's, with features drawn from a seed."""

import contextlib
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import pullback
from pullback.nn import EmbeddingTables, Table

ROWS, DIM, SAMPLES = 6, 8, 4


class TorchTables(nn.ModuleDict):
    def __init__(self, specs):
        super().__init__({name: nn.Embedding(table.rows, table.dim) for name, table in specs.items()})
        self.poolings = [table.pooling for table in specs.values()]

    def forward(self, ids, offsets, weights=None):
        parts = ids.view(len(self), SAMPLES, -1)
        factors = torch.ones_like(parts) if weights is None else weights.view_as(parts)
        rows = [
            table(own) * factor[..., None] for table, own, factor in zip(self.values(), parts, factors, strict=True)
        ]
        if self.poolings[0] == "none":
            return torch.cat(rows).flatten(0, 1)
        return torch.cat([getattr(own, pooling)(1) for own, pooling in zip(rows, self.poolings, strict=True)], 1)


class Model(nn.Module):
    """A batch is `[table, sample, id]`. Lookups and the dense part are apart, so that DDP can wrap either."""

    def __init__(self, make_tables):
        super().__init__()
        self.dense, self.tables = self.Dense(), make_tables(self.specs)

    def look_up(self, batch, weights=None):
        offsets = torch.arange(0, batch.numel() + 1, batch.shape[-1], device=batch.device)
        return self.tables(batch.flatten(), offsets, weights)

    def forward(self, batch):
        return self.dense(*self.embed(batch), batch)


class SASRec(Model):
    specs = {"item": Table(ROWS, DIM, "none")}  # noqa: RUF012

    def embed(self, batch):
        return self.look_up(batch).view(SAMPLES, -1, DIM), 1 * self.tables["item"].weight

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(DIM, 3 * DIM, bias=False)

        def forward(self, x, table, batch):
            q, k, v = self.mix(x).chunk(3, -1)
            h = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return F.cross_entropy((h @ table.T).flatten(0, 1), batch.roll(-1, -1).flatten())


class TwoTowers(Model):
    specs = {"item": Table(ROWS, DIM, "mean")}  # noqa: RUF012

    def embed(self, batch):
        return self.look_up(batch), self.look_up((batch + 1) % ROWS)

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM, bias=False)

        def forward(self, users, items, batch):
            scores = self.left(users) @ self.right(items).T
            return F.cross_entropy(scores, torch.arange(SAMPLES, device=batch.device))


class DLRM(Model):
    specs = {"user": Table(ROWS, DIM), "item": Table(ROWS, 4, "mean")}  # noqa: RUF012

    def embed(self, batch):
        return (self.look_up(batch, 1 + batch.flatten().float().sin() / 2),)

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.bottom, self.top = nn.Linear(1, 2), nn.Linear(DIM + 6, 1)

        def forward(self, pooled, batch):
            x = torch.cat([self.bottom(batch[0, :, :1].float()), pooled], 1)
            return F.binary_cross_entropy_with_logits(self.top(x.tanh())[:, 0], batch[0, :, 1] % 2.0)


MODELS = {model.__name__: model for model in (SASRec, TwoTowers, DLRM)}
RULES = {
    "SGD": {"lr": 0.3},
    "Adagrad": {"lr": 0.1, "eps": 1e-3},
    "Adam": {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.05},
    "AdamW": {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.5},
}


class Habits(NamedTuple):
    rule: str
    micro_batches: int
    scales: bool
    clips: str | None
    dense_takes_all: bool  # the dense optimizer is given model.parameters()
    zeroes: str
    tables_first: bool
    watches: bool  # it reads gradients, and takes some with torch.autograd.grad
    mishaps: tuple  # for each step

    @staticmethod
    def drawn(seed, steps=4, **fixed):
        pick = random.Random(seed).choice
        flags = [pick([False, True]) for _ in range(4)]
        clips, zeroes = pick([None, "norm", "norm", "value", "inf"]), pick(["model", "each", "in turn", "in place"])
        mishaps = (None, *(pick([None, None, "nan", "skip"]) for _ in range(steps - 2)), None)
        drawn = Habits(pick(list(RULES)), pick([1, 2, 3]), flags[0], clips, flags[1], zeroes, *flags[2:], mishaps)
        return drawn._replace(**fixed)


def draw_batch(model, generator, device):
    """Every row is looked up, for torch's Adam would also move the others."""
    shape = len(model.specs), SAMPLES, 3
    return (torch.rand(shape, generator=generator).flatten(1).argsort() % ROWS).view(shape).to(device)


def train(model, habits, make_optimizer, device, ranks=(0,), size=1, forward=None, no_sync=contextlib.nullcontext):
    """On the batches of `ranks`, of `size` in all. Returns the gradient norms that it saw."""
    forward, generator, norms = model if forward is None else forward, torch.Generator().manual_seed(0), []
    is_ours = isinstance(model.tables, EmbeddingTables)
    dense = torch.optim.SGD((model if habits.dense_takes_all and is_ours else model.dense).parameters(), 0.1, 0.5)
    optimizers = [dense, make_optimizer(model.tables)][:: -1 if habits.tables_first else 1]
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, growth_interval=1, enabled=habits.scales)
    for mishap in habits.mishaps:
        for micro_batch in range(habits.micro_batches):
            batches = [draw_batch(model, generator, device) for _ in range(size)]
            with contextlib.nullcontext() if micro_batch == habits.micro_batches - 1 else no_sync():
                spoilers = [torch.nan if mishap == "nan" and rank == micro_batch == 0 else 1.0 for rank in ranks]
                losses = [forward(batches[rank]) * own for rank, own in zip(ranks, spoilers, strict=True)]
                scaler.scale(sum(losses) / len(ranks) / habits.micro_batches).backward()
        if habits.watches and size == 1:
            weights = torch.ones(batches[0].numel(), device=device, requires_grad=True)
            torch.autograd.grad(model.look_up(batches[0], weights).sum(), weights)
        if mishap == "skip" or (mishap == "nan" and not habits.scales):
            model.zero_grad()
            continue
        if habits.clips or habits.watches:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if habits.watches and size == 1:
            norms += [own.grad.flatten().abs().sum().item() for own in model.tables.parameters()]
        if habits.clips == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.02)
        elif habits.clips:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, 2 if habits.clips == "norm" else "inf")
            norms.append(whole(norm).item())
        for optimizer in optimizers:
            scaler.step(optimizer)
            if habits.zeroes == "in turn":
                optimizer.zero_grad()
        scaler.update()
        for owner in {"model": [model], "in place": [model], "each": optimizers, "in turn": []}[habits.zeroes]:
            owner.zero_grad(set_to_none=habits.zeroes != "in place")
    return torch.tensor(norms).nan_to_num(0, 0, 0)


def whole(tensor):
    if not hasattr(tensor, "full_tensor"):
        return tensor
    if dist.get_backend() != "gloo" or [own.is_shard() for own in tensor.placements] != [True]:
        return tensor.full_tensor()
    # Under gloo, gathering a DTensor that is on a GPU crashes the process (pytorch/pytorch#152645).
    mesh = type(tensor.device_mesh).from_group(tensor.device_mesh.get_group(), "cpu")
    parts = tensor.to_local().cpu(), mesh, tensor.placements
    return type(tensor).from_local(*parts, shape=tensor.shape, stride=tensor.stride()).full_tensor().to(tensor.device)


def check_loop(kind, habits, device, make_tables=EmbeddingTables, wrap=lambda model: {}):
    """On several ranks, torch's model takes the mean of all ranks' losses. `wrap` returns options for `train`."""
    torch.manual_seed(0)
    theirs, ours = MODELS[kind](TorchTables).to(device), MODELS[kind](make_tables).to(device)
    ours.load_state_dict(theirs.state_dict(), strict=False)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    start, settings = [own.clone() for own in theirs.state_dict().values()], RULES[habits.rule]

    def torchs(tables):
        return getattr(torch.optim, habits.rule)(tables.parameters(), **settings)

    def pullbacks(tables):
        return getattr(pullback.optim, habits.rule)(tables, **settings)

    expected = train(theirs, habits, torchs, device, range(size), size)
    norms = train(ours, habits, pullbacks, device, [rank], size, **wrap(ours))
    torch.testing.assert_close(norms, expected, rtol=1e-4, atol=0, msg=lambda text: f"{habits}: {text}")
    trained = ours.state_dict()
    for (name, right), first in zip(theirs.state_dict().items(), start, strict=True):
        assert (whole(trained[name]) - right).norm() < 2e-4 * (right - first).norm(), (name, habits)

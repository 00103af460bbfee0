"""Train a DLRM, with its 26 tables in one `EmbeddingTables`.

    python examples/train_dlrm.py --steps 300                       # synthetic clicks
    python examples/train_dlrm.py --steps 10000 day_0.gz day_1.gz   # Criteo's files, as published
    torchrun --nproc-per-node 2 examples/train_dlrm.py --steps 5    # sharded tables; NCCL on GPUs, gloo on CPUs

Each batch is scored before the model trains on it, so the AUC is always on samples that it has not seen.
"""

import argparse
import collections
import gc
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from criteo import CATEGORIES, COUNTS, BadFile, read_batches, synthetic_batches
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

import pullback
from pullback.nn import EmbeddingTables, Table

SCORED_BATCHES = 50


def perceptron(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class DLRM(nn.Module):
    def __init__(self, rows, dim, device, mesh=None):
        super().__init__()
        tables = {f"C{n + 1}": Table(rows, dim) for n in range(CATEGORIES)}
        if mesh is None:
            self.tables = EmbeddingTables(tables, device=device)
        else:
            self.tables = pullback.distributed.ShardedEmbeddingTables(tables, mesh)
        for table in self.tables.parameters():
            table.detach().mul_(0.006)  # from N(0, 1)
        self.register_buffer("pairs", torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1), persistent=False)
        self.bottom = perceptron(COUNTS, 128, dim)
        self.top = perceptron(dim + self.pairs.shape[1], 256, 64, 1)
        self.to(device)

    def forward(self, counts, ids, lengths):
        dense = self.bottom(counts)
        vectors = torch.cat([dense, self.tables(ids, lengths=lengths)], 1).unflatten(1, (CATEGORIES + 1, -1))
        interactions = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, interactions], 1)).squeeze(1)


def area_under_curve(scores, labels):
    """The chance that a click scores above a non-click; a tie counts half. NaN unless there are both."""
    clicks, others = scores[labels == 1], scores[labels == 0].sort().values
    twice_below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return (twice_below.double().mean() / (2 * len(others))).item()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def train(options, batches, mesh=None):
    """With a mesh, the tables are sharded and the rest is under DDP. Rank 0 reports on its own samples."""
    model = DLRM(options.rows, options.dim, options.device, mesh)
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    optimizers = pullback.optim.RowWiseAdagrad(model.tables, lr=0.02), torch.optim.Adam(dense, lr=2e-3)
    wrapped = model if mesh is None else nn.parallel.DistributedDataParallel(model)
    recent, steps = collections.deque(maxlen=SCORED_BATCHES), 0
    reports = mesh is None or mesh.get_local_rank() == 0
    if mesh is not None and reports:
        print(model.tables.plan)

    def recent_auc():
        return area_under_curve(*map(torch.cat, zip(*recent, strict=True)))

    batches = itertools.islice(batches, options.steps)
    with tqdm(batches, total=options.steps, disable=None if reports else True) as progress:
        for steps, batch in enumerate(progress, 1):
            labels, *features = (tensor.to(options.device) for tensor in batch)
            scores = wrapped(*features)
            loss = F.binary_cross_entropy_with_logits(scores, labels)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            recent.append((scores.detach(), labels))
            if steps % 20 == 0:
                progress.set_postfix(loss=f"{loss.item():.4f}", auc=f"{recent_auc():.4f}")
    model.tables.check_lookups()
    if not recent:
        raise BadFile("The files do not hold a batch for every rank.")
    if reports:
        ending = "" if steps == options.steps else ", at the end of the data"
        print(f"After {steps} steps{ending}: AUC {recent_auc():.4f} on the last {len(recent)} batches.")
    return recent_auc()


def batches_of(options, rank=0, ranks=1):
    if not options.files:
        return synthetic_batches(options.batch_size, options.rows, rank)
    # Ranks take turns, and stop together.
    turns = zip(*[read_batches(options.files, options.batch_size, options.rows)] * ranks, strict=False)
    return (batches[rank] for batches in turns)


def train_sharded(options):
    if options.device != "cpu":
        options.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(options.device)
    dist.init_process_group("gloo" if options.device == "cpu" else "nccl")
    mesh = init_device_mesh(torch.device(options.device).type, (dist.get_world_size(),))
    score = train(options, batches_of(options, dist.get_rank(), mesh.size()), mesh)
    gc.collect()  # DDP must go before its process group
    dist.destroy_process_group()
    return score


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="Criteo's tab-separated files, plain or gzipped")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--batch-size", type=positive, default=512, help="for each rank")
    parser.add_argument("--rows", type=positive, default=100_000, help="of each table; categories are hashed into them")
    parser.add_argument("--dim", type=positive, default=16)
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    parser.add_argument(
        "--device", default="cuda" if has_gpus else "cpu", help="by default a GPU, if each rank has one"
    )
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    try:
        return train_sharded(options) if dist.is_torchelastic_launched() else train(options, batches_of(options))
    except BadFile as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

"""Train a DLRM, with its 26 tables in one `EmbeddingTables`.

    python examples/train_dlrm.py --steps 300                       # synthetic clicks
    python examples/train_dlrm.py --steps 10000 day_0.gz day_1.gz   # Criteo's files, as published

Each batch is scored before the model trains on it, so the AUC is always on samples that it has not seen.
"""

import argparse
import collections
import itertools

import torch
import torch.nn.functional as F
from criteo import CATEGORIES, COUNTS, BadFile, read_batches, synthetic_batches
from torch import nn
from tqdm import tqdm

import pullback
from pullback.nn import EmbeddingTables, Table

SCORED_BATCHES = 50


def perceptron(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class DLRM(nn.Module):
    def __init__(self, rows, dim, device):
        super().__init__()
        self.tables = EmbeddingTables({f"C{n + 1}": Table(rows, dim) for n in range(CATEGORIES)}, device=device)
        for table in self.tables.parameters():
            nn.init.uniform_(table, -0.01, 0.01)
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


def train(options, batches):
    model = DLRM(options.rows, options.dim, options.device)
    pullback.optim.RowWiseAdagrad(model.tables, lr=0.02)  # from here on, the backward updates the tables
    optimizer = torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=2e-3)
    recent, steps = collections.deque(maxlen=SCORED_BATCHES), 0

    def recent_auc():
        return area_under_curve(*map(torch.cat, zip(*recent, strict=True)))

    with tqdm(itertools.islice(batches, options.steps), total=options.steps, disable=None) as progress:
        for steps, batch in enumerate(progress, 1):
            labels, *features = (tensor.to(options.device) for tensor in batch)
            scores = model(*features)
            loss = F.binary_cross_entropy_with_logits(scores, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            recent.append((scores.detach(), labels))
            if steps % 20 == 0:
                progress.set_postfix(loss=f"{loss.item():.4f}", auc=f"{recent_auc():.4f}")
    model.tables.check_lookups()
    ending = "" if steps == options.steps else ", at the end of the data"
    print(f"After {steps} steps{ending}: AUC {recent_auc():.4f} on the last {len(recent)} batches.")
    return recent_auc()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="Criteo's tab-separated files, plain or gzipped")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--batch-size", type=positive, default=512)
    parser.add_argument("--rows", type=positive, default=100_000, help="of each table; categories are hashed into them")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    try:
        if options.files:
            return train(options, read_batches(options.files, options.batch_size, options.rows))
        return train(options, synthetic_batches(options.batch_size, options.rows))
    except BadFile as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

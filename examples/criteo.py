"""Batches for `train_dlrm.py`: from Criteo's click logs, or made up.

A line of a log is a label, 13 counts and 26 hexadecimal categories, with tabs between. Any but the label may be empty.
"""

import gzip
import io
import itertools
import os
import re
import zlib
from typing import NamedTuple

import torch

COUNTS, CATEGORIES = 13, 26
FIELDS = [("0 or 1", re.compile(r"[01](\.0*)?"))]  # pandas writes a column with gaps as floats
FIELDS += [("an integer, or empty", re.compile(r"(-?\d{1,18}(\.0*)?)?"))] * COUNTS
FIELDS += [("hexadecimal, or empty", re.compile("[0-9a-fA-F]*"))] * CATEGORIES
LINE = re.compile("\t".join(pattern.pattern for _, pattern in FIELDS))
MISSING = -1


class BadFile(Exception):
    pass


class Batch(NamedTuple):
    labels: torch.Tensor
    counts: torch.Tensor
    ids: torch.Tensor
    lengths: torch.Tensor


def as_batch(labels, counts, categories):
    """A missing category is an empty bag."""
    present = categories.T != MISSING
    return Batch(labels.float(), counts.float().asinh(), categories.T[present], present.flatten().long())


def as_text(file):
    is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
    return io.TextIOWrapper(gzip.GzipFile(fileobj=file) if is_gzipped else file, encoding="utf-8-sig")


def fault_in(line):
    fields = line.split("\t")
    if len(fields) != len(FIELDS):
        hint = " Criteo's test.txt has no labels to train on." if len(fields) == len(FIELDS) - 1 else ""
        return f"expected {len(FIELDS)} tab-separated fields, but found {len(fields)}.{hint}"
    place = next(place for place, field in enumerate(fields) if not FIELDS[place][1].fullmatch(field))
    return f"field {place + 1} must be {FIELDS[place][0]}, but is {fields[place]!r}."


def read_samples(path):
    found = 0
    try:
        with open(path, "rb") as file, as_text(file) as text:
            for number, line in enumerate(text, 1):
                if line.isspace():
                    continue
                if not LINE.fullmatch(line := line.rstrip("\n")):
                    raise BadFile(f"{path}, line {number}: {fault_in(line)}")
                found += 1
                yield line.split("\t")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise BadFile(f"{path} cannot be read: {error}") from None
    if not found:
        raise BadFile(f"{path} holds no samples.")


def read_batches(paths, batch_size, rows):
    for path in paths:  # a misspelt name should not wait for its turn
        if not os.path.exists(path):
            raise BadFile(f"{path} does not exist.")
    samples = itertools.chain.from_iterable(map(read_samples, paths))
    while lines := list(itertools.islice(samples, batch_size)):
        numbers = torch.tensor([[int(field.partition(".")[0] or 0) for field in line[: 1 + COUNTS]] for line in lines])
        categories = [[int(field, 16) % rows if field else MISSING for field in line[1 + COUNTS :]] for line in lines]
        yield as_batch(numbers[:, 0], numbers[:, 1:], torch.tensor(categories))


def synthetic_batches(batch_size, rows, seed=0):
    """Categories follow a power law, and each has a hidden effect on the chance of a click."""
    generator = torch.Generator().manual_seed(1)
    effects = 0.5 * torch.randn(rows, CATEGORIES, generator=generator)
    generator.manual_seed(2 + seed)  # the same effects, other samples
    while True:
        categories = (rows ** torch.rand(batch_size, CATEGORIES, generator=generator) ** 2).long().clamp(1, rows) - 1
        missing = torch.rand(batch_size, CATEGORIES, generator=generator) < 0.05
        counts = torch.randint(100, (batch_size, COUNTS), generator=generator)
        logits = effects.gather(0, categories).masked_fill(missing, 0).sum(1) + (counts[:, 0] - 50) / 100
        labels = torch.bernoulli((logits - logits.mean() - 1).sigmoid(), generator=generator)
        yield as_batch(labels, counts, categories.masked_fill(missing, MISSING))

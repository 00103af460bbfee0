"""Train a table that is larger than the GPU memory that the process may use, and report the cache's hit rate.

    python examples/train_host_tables.py    # 8 GiB of rows, 2 GiB of the GPU, half of that for the cache

Each item has a hidden effect on the chance of a click. With no GPU the table is small, and there is no cache.
"""

import argparse
import itertools
import time

import torch
import torch.nn.functional as F

import pullback

DIM, HISTORY, GIB = 128, 8, 2**30


def batches(rows, batch_size, device):
    while True:
        ranks = (rows ** torch.rand(batch_size, HISTORY, device=device, dtype=torch.float64)).long() - 1  # Zipf's law
        items = ranks * 2654435761 % rows
        yield items, torch.bernoulli((2.0 * (items % 2) - 1).sum(1).sigmoid())


def main(arguments=None):
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table-gib", type=float, default=8 if has_gpu else 0.01)
    parser.add_argument("--gpu-gib", type=float, default=2)
    parser.add_argument("--batch-size", type=int, default=16384 if has_gpu else 256)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args(arguments)
    device, rows = "cuda" if has_gpu else "cpu", int(options.table_gib * GIB) // (4 * DIM)
    if min(rows, options.gpu_gib, options.batch_size, options.steps) <= 0:
        parser.error("every option must be above 0, and the table must hold a row")
    if has_gpu:
        share = options.gpu_gib * GIB / torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))

    torch.manual_seed(0)
    cache_bytes = int(options.gpu_gib * GIB / 2)
    table = pullback.nn.EmbeddingBag(rows, DIM, mode="sum", device=device, location="host", cache_bytes=cache_bytes)
    torch.nn.init.normal_(table.weight, std=0.01)
    top = torch.nn.Sequential(torch.nn.Linear(DIM, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).to(device)
    optimizers = pullback.optim.RowWiseAdagrad(table, lr=0.05), torch.optim.Adam(top.parameters())

    losses, start = [], time.perf_counter()
    pairs = itertools.pairwise(batches(rows, options.batch_size, device))
    for (items, clicks), (next_items, _) in itertools.islice(pairs, options.steps):
        pooled = table(items)
        table.prefetch(next_items)  # its rows travel while the dense layers run
        loss = F.binary_cross_entropy_with_logits(top(pooled).squeeze(1), clicks)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    first, last = losses[0].item(), losses[-1].item()

    print(f"Loss {first:.3f} to {last:.3f} in {options.steps} steps and {time.perf_counter() - start:.1f} s.")
    if has_gpu:
        print(
            f"{options.table_gib:g} GiB of rows in at most {torch.cuda.max_memory_reserved() / GIB:.2f} GiB of the GPU."
        )
        print(f"The cache had the rows of {table.cache_stats().hit_rate:.1%} of the ids.")
    return first, last


if __name__ == "__main__":
    main()

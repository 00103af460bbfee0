"""Train TorchRec's own DLRM, with its planner and its train pipeline. The import of the sharder is the one change.

    torchrun --standalone --nproc-per-node 2 examples/train_torchrec_dlrm.py   # NCCL on GPUs, gloo on CPUs

It needs TorchRec; docs/torchrec.md says how to install it. The clicks are synthetic.
"""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from criteo import CATEGORIES, COUNTS, synthetic_batches
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from pullback.compat.torchrec import EmbeddingBagCollectionSharder  # was: from torchrec.distributed.embeddingbag

KEYS = [f"C{number + 1}" for number in range(CATEGORIES)]


def train(options, device):
    """Returns the sharded model, and each step's loss."""
    torch.manual_seed(dist.get_rank())
    tables = [EmbeddingBagConfig(options.rows, options.dim, name=key, feature_names=[key]) for key in KEYS]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
    dlrm = DLRMTrain(DLRM(bags, COUNTS, [64, options.dim], [128, 1], dense_device=device))
    model = DistributedModelParallel(dlrm, device=device, sharders=[EmbeddingBagCollectionSharder()])

    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.003))
    pipeline = TrainPipelineSparseDist(model, CombinedOptimizer([model.fused_optimizer, dense]), device)

    clicks = itertools.islice(synthetic_batches(options.batch_size, options.rows, dist.get_rank()), options.steps)
    batches = (Batch(own.counts, KeyedJaggedTensor(KEYS, own.ids, lengths=own.lengths), own.labels) for own in clicks)
    return model, [pipeline.progress(batches)[0].item() for _ in range(options.steps)]


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("steps", 100), ("batch-size", 256), ("rows", 10_000), ("dim", 16)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    if min(vars(options).values()) < 1:
        parser.error("every number must be at least 1")
    if arguments is None and "RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    return options


def main():
    options = parse()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _, losses = train(options, device)
    if dist.get_rank() == 0:
        print(f"After {options.steps} steps the loss has gone from {losses[0]:.3f} to {losses[-1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

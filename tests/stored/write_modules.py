"""Wrote the folder 4087d2a/modules/, under that release and torch 2.11: `python ../../write_modules.py`, from there.

Each file holds whole objects, as `torch.save(model)` stores them. Never write those files again.
"""

import torch

import pullback
from pullback import coords
from pullback.compat import deepspeed


def save(name, function, *inputs):
    """After a call, so that it has whatever state a call leaves."""
    torch.save((function, inputs, function(*inputs).detach()), f"{name}.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    config = deepspeed.FixedSparsityConfig(1, num_local_blocks=2)
    attention = deepspeed.SparseSelfAttention(config, max_seq_length=64)
    scores, _, softmax = attention.get_ops(1, 16)
    save("sparse_self_attention", attention, *torch.randn(3, 1, 1, 48, 2))
    save("matmul", scores, *torch.randn(2, 1, 1, 16, 2))
    save("softmax", softmax, torch.randn(1, 1, 16, 16))
    layers = pullback.nn.Conv2d(2, 2, 3, padding=((0, 1), 1), groups=2), pullback.nn.ConvTranspose2d(2, 1, 2, 2)
    save("convolutions", torch.nn.Sequential(*layers), torch.randn(1, 2, 3, 3))
    torch.save(pullback.BlockLayout([[1, 0], [1, 1]], 16), "block_layout.pt")
    torch.save((pad := coords.Pad(1, 0), coords.View((2,)).transform(pad)), "view.pt")

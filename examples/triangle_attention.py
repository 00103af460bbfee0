"""Train an AlphaFold-style triangle attention layer with pullback, beside its twin in plain PyTorch.

    python examples/triangle_attention.py --residues 64 --steps 50

Both start from the same weights and see the same batches: noisy pairwise distances between points, to be cleaned up.
"""

import argparse
import copy
import math

import torch
from torch import nn

import pullback


def plain_attention(q, k, v, *, bias, mask):
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + bias
    return scores.masked_fill(~mask, -math.inf).softmax(-1) @ v


class TriangleAttention(nn.Module):
    """Edge ij attends to the edges ik that share its starting node, with a bias from the third side, jk."""

    def __init__(self, channels, heads=4, head_size=32):
        super().__init__()
        self.attention = pullback.attention
        self.heads = heads
        self.norm = nn.LayerNorm(channels)
        self.to_qkv = nn.Linear(channels, 3 * heads * head_size, bias=False)
        self.to_bias = nn.Linear(channels, heads, bias=False)
        self.to_gate = nn.Linear(channels, heads * head_size)
        self.to_out = nn.Linear(heads * head_size, channels)

    def forward(self, pair, present):
        """`pair` is [B, L, L, channels]; `present` is [B, L], and False at padding."""
        x = self.norm(pair)
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(3, 0, 1, 4, 2, 5)  # [B, L, H, L, D] views
        bias = self.to_bias(x).permute(0, 3, 1, 2).unsqueeze(1)  # [B, 1, H, L, L]: all rows share it
        out = self.attention(q, k, v, bias=bias, mask=present[:, None, None, None, :])
        return pair + self.to_out(out.transpose(2, 3).flatten(-2) * self.to_gate(x).sigmoid())


class Denoiser(nn.Module):
    def __init__(self, channels=32):
        super().__init__()
        self.embed = nn.Linear(1, channels)
        self.triangle = TriangleAttention(channels)
        self.read_out = nn.Linear(channels, 1)

    def forward(self, distances, present):
        return self.read_out(self.triangle(self.embed(distances.unsqueeze(-1)), present)).squeeze(-1)


def draw_batch(residues, device):
    points = torch.randn(2, residues, 3, device=device)
    distances = torch.cdist(points, points)
    lengths = torch.tensor([[residues], [max(1, residues * 4 // 5)]], device=device)
    return distances + 0.5 * torch.randn_like(distances), torch.arange(residues, device=device) < lengths, distances


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--residues", type=int, default=48)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.residues < 1:
        parser.error("--steps and --residues must be at least 1")

    torch.manual_seed(0)
    ours = Denoiser().to(options.device)
    plain = copy.deepcopy(ours)
    plain.triangle.attention = plain_attention
    optimizer = torch.optim.Adam([*ours.parameters(), *plain.parameters()], lr=3e-3)

    print("step  pullback     plain")
    history = []
    for step in range(options.steps):
        noisy, present, distances = draw_batch(options.residues, options.device)
        real_pairs = present[:, :, None] & present[:, None, :]
        losses = torch.stack(
            [(model(noisy, present) - distances)[real_pairs].square().mean() for model in (ours, plain)]
        )
        losses.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(losses.tolist())
        if step % 10 == 0 or step == options.steps - 1:
            print("{:4d} {:9.5f} {:9.5f}".format(step, *history[-1]))
    return history


if __name__ == "__main__":
    main()

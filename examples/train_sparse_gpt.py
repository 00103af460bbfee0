"""Train a small byte-level GPT with ruGPT-3's block-sparse pattern, beside its twin with a dense mask.

    python examples/train_sparse_gpt.py --text book.txt --length 2048 --steps 200

The pattern has blocks of 16 and windows of 8 blocks. Each head also sees one block of every earlier window, and eight
heads cover them all. Without --text the model learns Python's own argparse.py.
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import pullback

HEADS = 8


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.to_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, attend):
        q, k, v = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.to_out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, length, width, layers):
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, width), nn.Parameter(0.1 * torch.randn(length, width))
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.read_out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens, attend):
        x = self.embed(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, attend)
        return self.read_out(x)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, default=argparse.__file__)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    length, device = options.length, torch.device(options.device)
    try:
        text = torch.tensor(list(options.text.read_bytes()), device=device)
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(text) <= length:
        parser.error(f"--text must be longer than --length, {length} bytes, but has {len(text)}")

    layout = pullback.BlockLayout.fixed(length, 16, window=8, num_patterns=8, heads=HEADS, causal=True)
    print(f"Head 0 of {layout}, which stores {layout.density:.0%} of the scores:\n{layout.picture(width=32)}")
    mask = layout.blocks.to(device).repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :length, :length].tril()
    attentions = (
        lambda q, k, v: pullback.attention(q, k, v, layout=layout, causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask),
    )

    torch.manual_seed(0)
    first = Gpt(length, options.width, options.layers).to(device)
    twins = [(model, torch.optim.AdamW(model.parameters(), 2e-3)) for model in (first, copy.deepcopy(first))]
    samples, history = text.unfold(0, length + 1, 1), []
    for step in range(options.steps):
        batch, losses = samples[torch.randint(len(samples), (options.batch_size,))], []
        for (model, optimizer), attend in zip(twins, attentions, strict=True):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = F.cross_entropy(model(batch[:, :-1], attend).mT, batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        history.append(losses)
        if step % 10 == 0 or step == options.steps - 1:
            print(f"step {step:4}  loss {losses[0]:.4f}  with a dense mask {losses[1]:.4f}")
    return history


if __name__ == "__main__":
    main()

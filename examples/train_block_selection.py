"""Train a small language model to recall facts from far back, with attention that learns which key blocks to read.

A sequence has a passage about each of some names, among filler, and asks for each name's value at its end. A token
attends to its own block, and to the two whose mean key matches its query best. Nothing teaches that choice but the
attention's own gradient. A twin with a sliding window over as many keys cannot see the passages, and stays at chance.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import pullback

BLOCK, TOP_K, HEADS, HEAD_SIZE, WIDTH = 16, 3, 2, 32, 64
FILLERS, NAMES, VALUES = 8, 8, 8
NAME, VALUE, VOCABULARY = FILLERS, FILLERS + NAMES, FILLERS + NAMES + VALUES  # where each kind of token starts
ASKED = 2 * NAMES  # the last tokens, which alone are trained on


def sequences(count, length, device):
    """A fact is a name and its value. It makes up half of one block, far from the end, where it comes again."""
    names = torch.rand(count, NAMES, device=device).argsort()
    facts = torch.stack((NAME + names, VALUE + torch.randint_like(names, VALUES)), -1)
    blocks = torch.randint(FILLERS, (count, length // BLOCK, BLOCK // 2, 2), device=device)
    places = torch.rand(count, length // BLOCK - TOP_K - 1, device=device).argsort()[:, :NAMES]
    passages = torch.arange(count, device=device)[:, None], places
    is_fact = torch.rand(count, NAMES, BLOCK // 2, 1, device=device).argsort(2) < BLOCK // 4
    blocks[passages] = facts[:, :, None].where(is_fact, blocks[passages])
    return torch.cat((blocks.flatten(1)[:, :-ASKED], facts.flatten(1)), 1)


class Model(nn.Module):
    """One induction head: a token's key comes from the token before it."""

    def __init__(self, selects):
        super().__init__()
        self.selects, self.embed = selects, nn.Embedding(VOCABULARY, WIDTH)
        self.to_q, self.to_k, self.to_v = (nn.Linear(WIDTH, heads * HEAD_SIZE) for heads in (HEADS, 1, 1))
        self.read_out = nn.Linear(HEADS * HEAD_SIZE, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        q = self.to_q(x[:, -ASKED:]).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        k, v = self.to_k(F.pad(x, (0, 0, 1, -1)))[:, None], self.to_v(x)[:, None]
        if self.selects:
            # Only a chosen block gets a gradient. So, as in noisy top-k gating, training sometimes tries the others.
            noise = torch.randn_like(q) * q.detach().norm(dim=-1, keepdim=True) if self.training else 0
            layout = pullback.select_blocks(q + noise, k, BLOCK, TOP_K, causal=True, by_token=True, first=0)
            out = pullback.attention(q, k, v, layout=layout)
        else:
            out = pullback.attention(q, k, v, window=(BLOCK * TOP_K - 1, 0))
        return self.read_out(out.transpose(1, 2).flatten(2))


def answers(model, tokens):
    """The logits after each name, and the value that follows it."""
    return model(tokens)[:, ::2], tokens[:, 1 - ASKED :: 2]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.length < (least := BLOCK * (NAMES + TOP_K + 1)) or options.length % BLOCK:
        parser.error(f"--length must be a multiple of {BLOCK}, and at least {least} to put the facts past the window")

    accuracies = []
    for name, selects in (("chosen blocks", True), ("sliding window", False)):
        torch.manual_seed(options.seed)
        model = Model(selects).to(options.device)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(options.steps):
            logits, targets = answers(model, sequences(options.batch_size, options.length, options.device))
            optimizer.zero_grad()
            F.cross_entropy(logits.mT, targets).backward()
            optimizer.step()
        with torch.no_grad():
            logits, targets = answers(model.eval(), sequences(128, options.length, options.device))
        accuracies.append((logits.argmax(-1) == targets).float().mean().item())
        print(f"{name:<15} {accuracies[-1]:.0%} of new facts recalled; chance is {1 / VALUES:.0%}")
    return accuracies


if __name__ == "__main__":
    main()

"""Seeded choices on two levels: those of a kind, which decide what compiles, and those of each of its cases."""

import itertools
import math
import os
import random

import torch

MEMORY = ["plain", "plain", "plain", "swapped", "shuffled", "misaligned", "gaps", "every other"]


def is_interpreted():
    return "TRITON_INTERPRET" in os.environ


def fenced(values, order=None, offset=0, gap=0, step=1):
    """A view of `values` with its axes in `order` in memory. What lies around its elements spoils any result."""
    order = list(range(values.ndim) if order is None else order)
    *outer, inner = (values.shape[axis] for axis in order)
    shape = (*outer, inner * step + gap)
    poison = math.nan if values.is_floating_point() else True if values.dtype == torch.bool else 2**30
    memory = values.new_full((math.prod(shape) + 2 * offset,), poison)
    view = memory[offset : len(memory) - offset].view(shape)[..., gap::step]
    return view.permute([order.index(axis) for axis in range(values.ndim)]).copy_(values)


class Draws:
    """Each choice is seeded by its name, so a new one leaves the others as they were."""

    def __init__(self, device, kind, case):
        self.device, self.kind, self.case, self.drawn = device, kind, case, {}
        torch.manual_seed(1000 * kind + case)

    def _choose(self, seed, name, choices):
        self.drawn[name] = random.Random(f"{seed} {name}").choice(choices)
        return self.drawn[name]

    def in_turn(self, name, choices):
        """Kinds take turns, so that no choice is missed."""
        self.drawn[name] = choices[self.kind % len(choices)]
        return self.drawn[name]

    def fixed(self, name, choices):
        """The same in all cases of a kind."""
        return self._choose(self.kind, name, choices)

    def free(self, name, choices):
        return self._choose((self.kind, self.case), name, choices)

    def flag(self, name, one_in=2):
        return self.fixed(name, [True] + [False] * (one_in - 1))

    def sized(self, small, large):
        """The interpreter is slow, as are a CPU's 16-bit products. Small sizes cross the interpreter's tiles."""
        return large if self.device.type == "cuda" else small

    def length(self, name, least, most):
        """Triton compiles anew for multiples of 16, so a kind keeps a length's remainder. The range must span 16."""
        remainder = self.fixed(f"{name} % 16", [0] * 6 + [1, 15] * 2 + list(range(2, 15)))
        return self.free(name, [n for n in range(least, most + 1) if n % 16 == remainder])

    def batch(self):
        """Odd, so that its products stay as aligned as they were."""
        return self.free("batch", self.fixed("batches", self.sized([[1], [2]], [[1], [2], [3, 5, 7], [3, 5, 7]])))

    def dtype(self, name="dtype", choices=(torch.float16, torch.bfloat16, torch.float32)):
        dtype = self.fixed(name, choices)
        if is_interpreted() and dtype == torch.bfloat16:
            dtype = self.drawn[name] = torch.float16
        return dtype

    def stored(self, name, values, ways=MEMORY):
        """`values` on the device, laid out in one of these ways."""
        axes, way = list(range(values.ndim)), self.fixed(f"{name}'s memory", ways)
        self.drawn[f"{name}'s shape"] = list(values.shape)
        if way == "shuffled":
            axes = self.fixed(f"{name}'s order", list(itertools.permutations(axes)))
        elif way == "swapped":
            axes[-3:-1] = axes[-3:-1][::-1]
        elif way == "channels last":
            axes.append(axes.pop(1))
        spacing = {"misaligned": {"offset": 1}, "gaps": {"gap": 3}, "every other": {"step": 2}}
        return fenced(values.to(self.device), axes, **spacing.get(way, {}))

    def normal(self, name, shape, dtype, ways=MEMORY):
        return self.stored(name, torch.randn(shape).to(dtype), ways)

    def broadcast(self, name, choices):
        """A shape with one of the choices for each axis."""
        return [own[self.fixed(f"{name}'s axis {axis}", range(len(own)))] for axis, own in enumerate(choices)]

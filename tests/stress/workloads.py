"""Training steps whose work is linear in one size, `n`. On a GPU the other sizes are those of real models."""

import torch
from embedding_oracle import attach, snapshot
from oracle import assert_accurate

import pullback
from pullback import functional
from pullback.nn import EmbeddingTables, Table


class Workload:
    """`inputs(n)` ends with the output's gradient. Two that are made one after the other are alike."""

    small: int  # n on a CPU
    usual: int  # and on a GPU

    def __init__(self, device, dtype=torch.float16):
        torch.manual_seed(0)
        self.device, self.dtype = device, dtype
        self.n = self.sized(self.small, self.usual)

    def sized(self, small, large):
        return large if self.device.type == "cuda" else small

    def normal(self, *shape):
        """The same numbers in every dtype."""
        return torch.randn(shape, device=self.device, dtype=torch.float16).to(self.dtype)

    def step(self, *inputs):
        *inputs, gradient = inputs
        inputs = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in inputs]
        leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        out = self.forward(*inputs)
        return [out.detach(), *torch.autograd.grad(out, leaves, gradient)]

    def state(self):
        """A copy of all that steps change."""
        return []


class AttentionWithBias(Workload):
    small, usual = 2, 384

    def inputs(self, n):
        heads, length, size = self.sized((1, 20, 8), (4, 384, 32))
        q, k, v, gradient = (self.normal(n, heads, length, size) for _ in range(4))
        return q, k, v, self.normal(heads, length, length), self.normal(n, 1, 1, length) < 1, gradient

    def forward(self, q, k, v, bias, mask):
        return pullback.attention(q, k, v, bias=bias, mask=mask)


class AttentionInWindow(Workload):
    small, usual = 40, 16384

    def inputs(self, n):
        heads, kv_heads, size = self.sized((2, 1, 8), (16, 4, 128))
        q, k, v, gradient = (self.normal(1, own, n, size) for own in (heads, kv_heads, kv_heads, heads))
        return q, k, v, self.normal(kv_heads, 1, n), gradient

    def forward(self, q, k, v, bias):
        return pullback.attention(q, k, v, bias=bias, causal=True, window=(self.sized(8, 1024), 0))


class AttentionPacked(Workload):
    small, usual = 40, 32768

    def inputs(self, n):
        heads, size, longest = self.sized((1, 8, 32), (8, 64, 512))
        q, k, v, gradient = (self.normal(n, heads, size) for _ in range(4))
        bounds = torch.arange(0, n + longest - 3, longest - 3, device=self.device).clamp(max=n)
        return q, k, v, self.normal(heads), bounds, self.normal(longest, longest) < 1, gradient

    def forward(self, q, k, v, sinks, bounds, mask):
        return pullback.attention_varlen(q, k, v, bounds, bounds, *mask.shape, mask=mask, sinks=sinks, dropout=0.1)


class SparseAttention(Workload):
    small, usual = 32, 4096

    def inputs(self, n):
        batch, heads, block, size = self.sized((1, 1, 16, 8), (4, 4, 64, 64))
        layout = pullback.BlockLayout.bigbird(n, block, heads=heads, seed=n)
        q, k, v, gradient = (self.normal(batch, heads, layout.shape[1], size) for _ in range(4))
        return q, k, v, layout, gradient

    def forward(self, q, k, v, layout):
        return pullback.attention(q, k, v, layout=layout)


class SparseOperators(SparseAttention):
    def forward(self, q, k, v, layout):
        scores = pullback.sparse_matmul(q, k, layout, "sdd", trans_b=True)
        return pullback.sparse_matmul(pullback.sparse_softmax(scores, layout, scale=0.125), v, layout, "dsd")


class EmbeddingInBackward(Workload):
    small, usual = 3, 8192
    in_backward, location = True, "device"

    def __init__(self, device, dtype=torch.float16):
        super().__init__(device, dtype)
        self.rows, self.width, self.bag = self.sized((20, 8, 2), (100_000, 128, 20))
        specs = {"a": Table(self.rows, self.width, location=self.location), "b": Table(self.rows, self.width, "mean")}
        self.features = ["a", "b"] * self.sized(1, 4)
        self.tables = EmbeddingTables(specs, self.features, dtype, device=device)
        torch.manual_seed(0)  # how far that moved the generator depends on the dtype
        self.tables.load_state_dict({f"{name}.weight": self.normal(self.rows, self.width) for name in specs})
        self.optimizer = attach(self.tables, "adam", lr=0.05, in_backward=self.in_backward)

    def inputs(self, n):
        count = n * len(self.features) * self.bag
        ids = (torch.rand(count, device=self.device) ** 3 * (self.rows - 1)).long()
        offsets = torch.arange(0, count + 1, self.bag, device=self.device)
        return ids, offsets, self.normal(count), self.normal(n, len(self.features) * self.width)

    def forward(self, *batch):
        return self.tables(*batch)

    def state(self):
        return snapshot(self.tables, self.optimizer)


class EmbeddingOnHost(EmbeddingInBackward):
    location = "host"


class EmbeddingAccumulated(EmbeddingInBackward):
    in_backward = False

    def forward(self, ids, offsets, weights):
        sizes = [(len(offsets) - 1) // len(self.features)] * len(self.features)
        return self.tables(ids, offsets, weights, batch_sizes=sizes)

    def step(self, *inputs):
        *batch, gradient = inputs
        self.optimizer.zero_grad()
        results = [*super().step(*batch, gradient.flatten()), *super().step(*batch, gradient.flatten())]
        self.optimizer.step()
        return results


class ConvDepthwise(Workload):
    small, usual = 2, 128

    def inputs(self, n):
        channels, side, taps = self.sized((4, 5, 3), (96, 28, 7))
        x, gradient = (self.normal(n, side, side, channels).movedim(-1, 1) for _ in range(2))
        return x, self.normal(channels, 1, taps, taps) / 8, self.normal(channels), gradient

    def forward(self, x, weight, bias):
        return functional.conv2d(x, weight, bias, padding="same", groups=len(weight))


class ConvBackwardData(Workload):
    small, usual = 2, 128

    def inputs(self, n):
        channels, side = self.sized((8, 3), (128, 28))
        return self.normal(channels, channels, 3, 3), self.normal(n, channels, side, side)

    def step(self, weight, gradient):
        return [pullback.conv_backward_data(gradient, weight, [2 * size for size in gradient.shape[2:]], 2, 1)]


class ConvColumns(Workload):
    small, usual = 2, 256

    def inputs(self, n):
        return [self.normal(n, *self.sized((2, 4, 4), (16, 40, 40))) for _ in range(2)]

    def forward(self, x):
        return functional.fold(functional.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1)


WORKLOADS = [
    AttentionWithBias,
    AttentionInWindow,
    AttentionPacked,
    SparseAttention,
    SparseOperators,
    EmbeddingInBackward,
    EmbeddingAccumulated,
    ConvDepthwise,
    ConvBackwardData,
    ConvColumns,
]


def outcome(workload, inputs):
    """A step's results and the state after it, always with the same dropout."""
    torch.manual_seed(1)
    return [*workload.step(*inputs), *workload.state()]


def assert_repeats(results, expected):
    """Equal bits, or one rounding apart: a shared bias's gradient is summed in any order."""
    for number, (ours, other) in enumerate(zip(results, expected, strict=True)):
        if not torch.equal(ours, other):
            assert_accurate(f"result {number}", ours, other, other.double())

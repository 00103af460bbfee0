"""Embedding tables in float64, one id and one row at a time, and the means to train ours beside them."""

import itertools

import torch

import pullback
from pullback.nn import EmbeddingTables, Table

OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "adagrad": ("Adagrad", {"eps": 1e-3}),
    "row-wise": ("RowWiseAdagrad", {}),
    "row-wise-l2": ("RowWiseAdagrad", {"weight_decay": 0.3}),
    "row-wise-decoupled": ("RowWiseAdagrad", {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    "adam": ("Adam", {"eps": 1e-3, "weight_decay": 0.1}),
    "adamw": ("AdamW", {"eps": 1e-3, "weight_decay": 0.1}),
    "partial-adam": ("PartialRowWiseAdam", {"betas": (0.5, 0.7), "weight_decay": 0.1}),
    "partial-adamw": ("PartialRowWiseAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "lamb": ("LAMB", {"eps": 1e-3, "weight_decay": 0.1}),
    "partial-lamb": ("PartialRowWiseLAMB", {"betas": (0.0, 0.95)}),
    "lars": ("LARS", {"eta": 0.5, "weight_decay": 0.1}),
}


def attach(tables, name, lr=0.1, **options):
    kind, settings = OPTIMIZERS[name]
    return getattr(pullback.optim, kind)(tables, lr, **settings | options)


def holding(device, values, pooling="sum", **options):
    """One table, named "t"."""
    values = torch.as_tensor(values, dtype=torch.float32)
    tables = EmbeddingTables({"t": Table(*values.shape, pooling)}, device=device, **options)
    tables.load_state_dict({"t.weight": values})
    return tables


def as_batch(device, bags, dtype=torch.int64):
    offsets = list(itertools.accumulate(map(len, bags), initial=0))
    return tuple(torch.tensor(x, dtype=dtype, device=device) for x in ([i for bag in bags for i in bag], offsets))


def draw_batch(tables, samples, longest=6, padding=0, dtype=torch.int64):
    """Skewed ids. `samples` is a count, or one for each feature."""
    schema, bags = tables._schema, []
    counts = [samples] * len(schema.features) if isinstance(samples, int) else samples
    for table, count in zip(schema.features, counts, strict=True):
        for length in torch.randint(longest + 1, (count,)).tolist():
            bags.append((torch.rand(length) ** 3 * schema.rows[table]).long().tolist())
    ids, offsets = as_batch(next(tables.parameters()).device, bags, dtype)
    return torch.cat([ids, ids.new_full((padding,), -7)]), offsets


def new_row(kind, w, g, state, step, lr, eps=1e-8, weight_decay=0.0, betas=(0.9, 0.999), eta=0.001, **options):
    if kind == "SGD":
        return w - lr * g
    if kind == "Adagrad":
        state["sum"] = state.get("sum", 0) + g * g
        return w - lr * g / (state["sum"].sqrt() + eps)
    if kind == "RowWiseAdagrad":
        decoupled = options.get("decoupled_weight_decay")
        state["sum"] = state.get("sum", 0) + ((g if decoupled else g + weight_decay * w) ** 2).mean()
        a = lr / (state["sum"].sqrt() + eps)
        return (1 - (lr if decoupled else a) * weight_decay) * w - a * g
    if kind == "LARS":
        r = (lr * eta * w.norm() / (g.norm() + weight_decay * w.norm())).nan_to_num(0, 0)
        state["momentum_buffer"] = 0.9 * state.get("momentum_buffer", 0) + r * (g + weight_decay * w)
        return w - state["momentum_buffer"]
    if kind.endswith("Adam") and not options.get("decoupled_weight_decay"):
        g, weight_decay = g + weight_decay * w, 0
    square = (g * g).mean() if kind.startswith("Partial") else g * g
    m = state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g
    v = state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * square
    u = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps) + weight_decay * w
    return w - lr * (w.norm() / u.norm() if kind.endswith("LAMB") and w.any() and u.any() else 1) * u


class Shadow:
    """Follows an `EmbeddingTables` and its optimizer in float64."""

    def __init__(self, tables, optimizer=None, lr=0.1, **options):
        self.tables, self.schema, self.steps = tables, tables._schema, 0
        self.optimizer = optimizer and attach(tables, optimizer, lr, **options)
        self.kind, settings = OPTIMIZERS.get(optimizer, (None, {}))
        self.settings = {"lr": lr, **settings, **options}
        self.values = [table.detach().cpu().double() for table in tables.parameters()]
        self.states, self.sums = {}, {}

    def run(self, ids, offsets, weights, gradient, batch_sizes=None):
        """The output and the weights' gradient. The rows' gradients are added to `sums`."""
        schema, features = self.schema, len(self.schema.features)
        sizes = batch_sizes or [[(len(offsets) - 1) // features]] * features
        bags = [(rank, f, n) for f, ranks in enumerate(sizes) for rank, size in enumerate(ranks) for n in range(size)]
        order = sorted(bags) if batch_sizes else sorted(bags, key=lambda bag: (bag[2], bag[1]))
        widths = [schema.widths[schema.features[feature]] for _, feature, _ in order]
        places = dict(zip(order, itertools.accumulate(widths, initial=0), strict=False))

        ids, offsets, flat = ids.tolist(), offsets.tolist(), gradient.cpu().double().flatten()
        factors = [1.0] * len(ids) if weights is None else weights.tolist()
        limit = self.settings.get("max_gradient", torch.inf)
        out, dweights = torch.zeros_like(flat), torch.zeros(len(ids), dtype=torch.float64)
        for bag, (start, end) in zip(bags, itertools.pairwise(offsets), strict=True):
            table = schema.features[bag[1]]
            width, pooling = schema.widths[table], schema.poolings[table]
            for i in range(start, end):
                first = i * width if pooling == "none" else places[bag]
                place, share = slice(first, first + width), 1 / (end - start) if pooling == "mean" else 1
                row = self.values[table][ids[i]]
                out[place] += share * factors[i] * row
                dweights[i] = share * row @ flat[place]
                term = share * factors[i] * flat[place].clamp(-limit, limit)
                self.sums[table, ids[i]] = self.sums.get((table, ids[i]), 0) + term
        return out.view(gradient.shape), dweights

    def step(self):
        trained = [table.requires_grad for table in self.tables.parameters()]
        sums, self.sums = {key: g for key, g in self.sums.items() if trained[key[0]]}, {}
        self.steps += bool(sums)
        for (table, row), g in sums.items():
            state = self.states.setdefault((table, row), {})
            w = new_row(self.kind, self.values[table][row], g, state, self.steps, **self.settings)
            self.values[table][row] = w * (self.settings.get("max_norm", torch.inf) / w.norm()).clamp(max=1)

    def check_lookup(self, ids, offsets, weighted=False, batch_sizes=None, lookup=None):
        """Forward and backward, with a random gradient."""
        weights = torch.randn(len(ids), device=ids.device, requires_grad=True) if weighted else None
        out = (self.tables if lookup is None else lookup)(ids, offsets, weights, batch_sizes=batch_sizes)
        gradient = torch.randn(out.shape).to(out)
        expected, dweights = self.run(ids, offsets, weights, gradient, batch_sizes)
        assert_near("out", out, expected)
        if out.requires_grad:
            out.backward(gradient)
        if weighted:
            assert_near("dweights", weights.grad, dweights)

    def check_tables(self):
        for number, (table, expected) in enumerate(zip(self.tables.parameters(), self.values, strict=True)):
            assert_near(f"table {number}", table, expected)
            if table.itemsize == 2:  # go on from the rounded values
                self.values[number] = table.detach().cpu().double()
            for name, state in self.optimizer.state[table].items():
                truth = torch.zeros(state.shape, dtype=torch.float64)
                for (owner, row), states in self.states.items():
                    if owner == number:
                        truth[row] = states[name]
                assert_near(f"{name} of table {number}", state, truth)

    def train(self, ids, offsets, **options):
        self.check_lookup(ids, offsets, **options)
        self.optimizer.step()
        self.step()
        self.check_tables()


def assert_near(name, ours, exact):
    """Within one rounding of each element to its dtype, and the rounding of an fp32 sum as large as any of them."""
    floor = 2e-5 * max(exact.abs().max().item(), 0.01) if exact.numel() else 0
    rounding = torch.finfo(ours.dtype).eps
    torch.testing.assert_close(
        ours.detach().cpu().double(), exact, rtol=rounding, atol=floor, msg=lambda m: f"{name}: {m}"
    )


def snapshot(tables, optimizer):
    saved = optimizer.state_dict()
    states = [state for table in saved["state"].values() for state in table.values()]
    return [x.detach().clone() for x in (*tables.parameters(), *states, saved["step"])]


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))

"""Random tables, optimizers and batches, trained for two steps."""

import torch
import torch.nn.functional as F
from embedding_oracle import OPTIMIZERS, Shadow, draw_batch
from stress.draws import fenced

from pullback.compat.fbgemm._module import _Tables as FbgemmsTables
from pullback.nn import EmbeddingTables, Table

FORMS = list(OPTIMIZERS)
MOST_ROWS = 700


class SkippingShadow(Shadow):
    """A bad id reads a row of zeros, whose gradient is dropped; or row 0, in FBGEMM's drop-in."""

    def run(self, ids, *rest):
        values, self.values = self.values, [F.pad(table, (0, 0, 0, 1)) for table in self.values]
        stand_in = 0 if isinstance(self.tables, FbgemmsTables) else -1
        results = super().run(ids.where((ids >= 0) & (ids < MOST_ROWS), stand_in), *rest)
        self.values, self.sums = values, {key: g for key, g in self.sums.items() if key[1] >= 0}
        return results


def draw_tables(draws, skips):
    is_pooled, specs = not draws.flag("not pooled", 5), {}
    widths = [1, 3, 4, 8, 12, 16, 32, 40, 64, 128, 130, *draws.sized([], [256, 520])]
    for name in "abc"[: draws.fixed("tables", [1, 2, 2, 3])]:
        specs[name] = Table(
            rows=draws.free(f"{name}'s rows", [1, 3, 50, MOST_ROWS]),
            dim=draws.fixed(f"{name}'s dim" if is_pooled else "dim", widths),
            pooling=draws.fixed(f"{name}'s pooling", ["sum", "mean"]) if is_pooled else "none",
            frozen=name != "a" and draws.flag(f"{name} is frozen", 4),
            dtype=draws.dtype(f"{name}'s dtype"),
            location="host" if draws.flag(f"{name} is on the host", 3) else "device",
        )
    features = [
        "a",
        *(draws.fixed(f"feature {n}", list(specs)) for n in range(1, draws.fixed("features", range(1, 5)))),
    ]
    options = {"output_dtype": draws.fixed("output dtype", [None, torch.float32]), "device": draws.device}
    options["cache_bytes"] = draws.free("cache_bytes", [0, 7000, 10**5])
    if draws.flag("reads row 0", 3):
        tables = FbgemmsTables(specs, features, bad_ids="IGNORE" if skips else "WARNING", **options)
    else:
        tables = EmbeddingTables(specs, features, bad_ids="skip" if skips else "error", **options)
    if draws.flag("a is misaligned", 6):
        tables["a"].weight.data = fenced(tables["a"].weight.data, offset=1)
    return tables, len(features)


def check(draws):
    skips, in_backward, weighted = draws.flag("skips", 3), draws.flag("in backward") or None, draws.flag("weighted")
    tables, features = draw_tables(draws, skips)
    shadow = SkippingShadow(
        tables,
        draws.in_turn("optimizer", FORMS),
        lr=draws.free("lr", [0.01, 0.1]),
        in_backward=in_backward,
        stochastic_rounding=draws.flag("stochastic rounding"),
        **{name: limit for name, limit in (("max_gradient", 0.5), ("max_norm", 2.4)) if draws.flag(name, 4)},
    )
    ranks, bad_ids = draws.fixed("ranks in batch_sizes", [0, 0, 1, 2]), 0
    ids_dtype, most = draws.fixed("ids' dtype", [torch.int32, torch.int64]), draws.sized(4, 48)

    def look_up(name):
        nonlocal bad_ids
        sizes = [[draws.free(f"{name} {f}.{r}", range(most)) for r in range(ranks)] for f in range(features)]
        samples = list(map(sum, sizes)) if ranks else draws.free(f"{name} samples", range(1, 2 * most))
        longest = draws.free(f"{name} longest bag", draws.sized([1, 6], [1, 6, 6, 30]))
        ids, offsets = draw_batch(tables, samples, longest, draws.free(f"{name} padding", [0, 3]), ids_dtype)
        if skips:
            places = torch.randperm(int(offsets[-1]))[: len(ids) // 8]
            wrong = torch.tensor([-1, -(2**31), MOST_ROWS, 2**31 - 1], dtype=ids_dtype)
            ids[places.to(ids.device)] = wrong[torch.randint(4, places.shape)].to(ids.device)
            bad_ids += len(places)
        batch = draws.stored("ids", ids), draws.stored("offsets", offsets)
        shadow.check_lookup(*batch, weighted=weighted, batch_sizes=sizes if ranks else None)

    for step in range(2):
        for part in range(1 if in_backward else 1 + step):
            look_up(f"lookup {step}.{part}")
        shadow.optimizer.step()
        shadow.step()
        shadow.check_tables()
    tables.check_lookups()
    assert sum(tables.skipped_ids().values()) == bad_ids

"""Embedding workloads: their ids, their peers, and their right answers. The optimizer is row-wise Adagrad."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.bench.case import OURS, Case, Contender, Measurement, check_close
from pullback.nn import EmbeddingTables, Table
from pullback.optim import RowWiseAdagrad

LR, EPS = 0.1, 1e-8
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3}


class Inputs(NamedTuple):
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    dout: Tensor


class Model(NamedTuple):
    """A contender's tables."""

    forward: Callable[[], Tensor]
    tables: Sequence[Tensor]
    sums: Sequence[Tensor]
    finish_step: Callable[[], None] = lambda: None
    module: torch.nn.Module | None = None


@dataclass(frozen=True)
class Embedding:
    name: str
    rows: Sequence[int]
    widths: Sequence[int]
    bags: Sequence[int]  # the length of each table's bags
    batch: int
    exponent: float | None = None  # of the ids' power law; None is uniform
    dtype: torch.dtype = torch.float32
    weighted: bool = False
    weight_decay: float = 0.0
    recorded: tuple[float, float] | None = None  # FBGEMM 1.6.0's forward and step on an H200's GPU clock, in ms

    def inputs(self, device: torch.device, seed: int = 0) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        ids = []
        for rows, bag in zip(self.rows, self.bags, strict=True):
            u = torch.rand(self.batch * bag, dtype=torch.float64, device=device, generator=generator)
            if self.exponent is None:
                ids.append((u * rows).long())
            else:
                power = 1 - self.exponent
                ranks = ((1 + u * ((rows + 1) ** power - 1)) ** (1 / power)).long() - 1
                ids.append(ranks * 2654435761 % rows)
        offsets = F.pad(torch.tensor(self.bags, device=device).repeat_interleave(self.batch).cumsum(0), (1, 0))
        weights = torch.rand(self.batch * sum(self.bags), device=device, generator=generator) if self.weighted else None
        dout = torch.randn(self.batch, sum(self.widths), device=device, generator=generator)
        return Inputs(torch.cat(ids), offsets, weights, dout)

    def prepare(self, device: torch.device) -> Case:
        x = self.inputs(device)
        ours, fbgemm = self.ours(x), self.fbgemm(x)
        contenders, recorded = [self.contender(OURS, ours, x)], []
        if self.recorded is None:
            contenders.append(self.contender("EmbeddingBag", self._pytorch(x, ours), x))
        contenders.append(self.contender("in_backward=True", self._in_backward(x, ours), x, is_peer=False))
        if fbgemm is not None:
            contenders.append(self.contender("FBGEMM", fbgemm, x))
        elif self.recorded is not None:
            forward, step = self.recorded
            recorded.append(Measurement("FBGEMM, as recorded on an H200", True, {"gpu": forward}, {"gpu": step}))
        # Each pass reads the batch. A row that is used is read twice, and written once.
        used = sum(map(operator.mul, self.distinct_rows([x]), self.widths)) * self.dtype.itemsize
        return Case(contenders, traffic=2 * sum(t.nbytes for t in x if t is not None) + 3 * used, recorded=recorded)

    def distinct_rows(self, batches: Sequence[Inputs]) -> list[int]:
        by_table = zip(*map(self._by_table, batches), strict=True)
        return [len(torch.cat([part.ids for part in parts]).unique()) for parts in by_table]

    def ours(
        self, x: Inputs, kind: Callable[..., EmbeddingTables] = EmbeddingTables, in_backward: bool | None = None
    ) -> Model:
        specs = {f"table_{n}": Table(*shape) for n, shape in enumerate(zip(self.rows, self.widths, strict=True))}
        tables = kind(specs, dtype=self.dtype, output_dtype=torch.float32, device=x.ids.device)
        optimizer = RowWiseAdagrad(tables, LR, eps=EPS, weight_decay=self.weight_decay, in_backward=in_backward)
        weights = list(tables.parameters())
        sums = [optimizer.state[weight]["sum"] for weight in weights]
        return Model(lambda: tables(x.ids, x.offsets, x.weights), weights, sums, optimizer.step, tables)

    def _in_backward(self, x: Inputs, like: Model) -> Model:
        """In the same memory."""

        def sharing(specs: dict[str, Table], **options: Any) -> EmbeddingTables:
            options["device"] = "meta"
            tables = EmbeddingTables(specs, **options)
            weights = {f"{name}.weight": own.detach() for name, own in zip(specs, like.tables, strict=True)}
            tables.load_state_dict(weights, assign=True)
            return tables

        return self.ours(x, sharing, in_backward=True)

    def fbgemm(self, x: Inputs, location: str = "DEVICE", **options: Any) -> Model | None:
        """With its defaults: bounds checks and stochastic rounding."""
        try:
            import fbgemm_gpu
            import fbgemm_gpu.split_table_batched_embeddings_ops_training as tbe
        except (ImportError, OSError):
            return None
        if x.ids.is_cuda and fbgemm_gpu.__variant__ == "cpu":
            return None
        where = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if x.ids.is_cuda:
            where = (tbe.EmbeddingLocation[location], tbe.ComputeDevice.CUDA)
        module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, *where) for shape in zip(self.rows, self.widths, strict=True)],
            weights_precision=tbe.SparseType.from_dtype(self.dtype),
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
            weight_decay=self.weight_decay,
            weight_decay_mode=tbe.WeightDecayMode.L2 if self.weight_decay else tbe.WeightDecayMode.NONE,
            **options,
        )
        module.init_embedding_weights_uniform(-1, 1)
        sums = [states[0] for states in module.split_optimizer_states()]
        return Model(lambda: module(x.ids, x.offsets, x.weights), module.split_embedding_weights(), sums, module=module)

    def _pytorch(self, x: Inputs, like: Model) -> Model:
        """A sparse `embedding_bag` for each table, and the rule on the rows of its gradient."""
        tables = [table.detach().clone().requires_grad_() for table in like.tables]
        sums, parts = [torch.zeros_like(total) for total in like.sums], list(self._by_table(x))

        def forward() -> Tensor:
            bags = [
                F.embedding_bag(part.ids, table, mode="sum", sparse=True, per_sample_weights=part.weights)
                for part, table in zip(parts, tables, strict=True)
            ]
            return torch.cat(bags, 1)

        @torch.no_grad()
        def finish_step() -> None:
            for table, total in zip(tables, sums, strict=True):
                assert table.grad is not None
                gradient, table.grad = table.grad.coalesce(), None
                rows = gradient.indices()[0]
                table[rows], total[rows] = self._rule(table[rows], total[rows], gradient.values())

        return Model(forward, tables, sums, finish_step)

    def _rule(self, w: Tensor, total: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        g = g + self.weight_decay * w
        total = total + g.square().mean(1)
        return w - LR * g / (total.sqrt() + EPS)[:, None], total

    def _by_table(self, x: Inputs) -> Iterator[Inputs]:
        """With ids and weights as `[batch, bag]`."""
        ends = itertools.accumulate((self.batch * bag for bag in self.bags), initial=0)
        for (start, end), dout in zip(itertools.pairwise(ends), x.dout.split(list(self.widths), 1), strict=True):
            weights = None if x.weights is None else x.weights[start:end].view(self.batch, -1)
            yield Inputs(x.ids[start:end].view(self.batch, -1), x.offsets, weights, dout)

    def contender(self, name: str, model: Model, x: Inputs, is_peer: bool = True) -> Contender:
        fresh: list[Tensor] = []

        def before_step() -> None:
            """In a model, the output's gradient is a temporary that nothing else holds."""
            fresh.append(x.dout.clone())

        def step() -> list[Tensor]:
            out = model.forward()
            out.register_hook(lambda gradient: fresh.pop() if fresh else gradient)
            out.backward(x.dout)
            model.finish_step()
            return [out]

        def check() -> None:
            expected = []
            for part, table, total in zip(self._by_table(x), model.tables, model.sums, strict=True):
                rows, places = part.ids.unique(return_inverse=True)
                w = table.detach()[rows].double().requires_grad_()
                weights = None if part.weights is None else part.weights.double()
                out = F.embedding_bag(places, w, mode="sum", per_sample_weights=weights)
                (g,) = torch.autograd.grad(out, w, part.dout.double())
                expected.append((rows, out.detach().float(), *self._rule(w.detach(), total[rows], g)))
            outs = step()[0].split(list(self.widths), 1)
            for out, table, total, (rows, *truths) in zip(outs, model.tables, model.sums, expected, strict=True):
                check_close(("out", "a table", "a sum"), (out, table[rows], total[rows]), truths, TOLERANCE[self.dtype])

        return Contender(name, model.forward, step, check, is_peer and name != OURS, before_step)

"""The backward pass: which kernel gives each gradient.

Two kernels compute the scores again, one owning queries and one owning keys. That is seven products where a single
pass needs five, but dq needs no atomics, fp32 copy, zeroing or cast, and it measures faster.

The gradient of a bias depends on its shape:

    [..., Lq, Lk], one for each matrix   stored by the queries kernel
    [..., Lq, Lk], shared                added atomically by the queries kernel, or in order by the bias kernel
    [..., 1, Lk]                         summed over the queries by the keys kernel
    [..., Lq or 1, 1]                    dlse, for moving a whole row changes only its log-sum-exp
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.attention.backward_bias import sum_in_order
from pullback.ops.attention.backward_keys import keys_kernel
from pullback.ops.attention.backward_queries import PairGradients, Saved, queries_kernel
from pullback.ops.attention.call import Call, Cotangents, Gradients, Outputs, matrix_shape, split_heads
from pullback.ops.attention.fragments import stage, unstage, zero_sums
from pullback.ops.attention.problem import Setup, set_up
from pullback.ops.attention.row_terms import empty_row_terms
from pullback.ops.attention.tiles import Plan
from pullback.runtime.script import Script, scripted


class BiasGradients(NamedTuple):
    """The wanted gradients, sorted as above."""

    stored: list[Tensor]
    atomic: list[Tensor]
    ordered: list[Tensor]
    by_key: list[Tensor]
    by_row: list[Tensor]


def backward(
    call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients, plan: Plan | None = None
) -> None:
    # The cotangent of a sum is one expanded number, which the kernels would load element by element.
    dout = cotangents.out if cotangents.out.stride(-1) == 1 else cotangents.out.contiguous()
    dlse = None if cotangents.lse is None else cotangents.lse.unsqueeze(-2)
    _backward(call, outputs, dout, dlse, gradients, plan)


@scripted
def _backward(
    script: Script,
    call: Call,
    outputs: Outputs,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: Gradients,
    plan: Plan | None,
) -> None:
    setup = set_up(script, call, plan)
    axes, plan = setup.axes, setup.plan
    dbiases = _sort(gradients.biases, setup)
    staged = [stage(bias, setup, plan.queries.queries, plan.keys.keys) for bias in call.biases if setup.stages(bias)]
    problem = setup.problem([upright for upright, _ in staged])
    saved = Saved(
        axes.rows(outputs.out),
        axes.matrices(outputs.statistics),
        axes.rows(dout),
        None if dlse is None else axes.matrices(dlse),
    )
    row_terms = empty_row_terms(setup)

    if call.causal:
        for dbias in dbiases.stored:
            script.call(Tensor.zero_, dbias)  # the tiles above the diagonal are never visited
    dpairs = PairGradients(
        tuple(map(axes.matrices, dbiases.stored)), tuple(zero_sums(x, setup) for x in dbiases.atomic)
    )
    dq, tiles = axes.rows(gradients.q), plan.queries
    programs = tiles.programs(axes.sizes, problem.queries, tiles.queries)
    script.launch(queries_kernel, programs, problem, saved, dq, dpairs, row_terms, tiles, **tiles.options)
    for sums, dbias in zip(dpairs.summed, dbiases.atomic, strict=True):
        unstage(sums, dbias, setup)
    for dbias in dbiases.ordered:
        sum_in_order(problem, saved.dout, row_terms, dbias, setup)

    problem = problem._replace(staged_biases=tuple(transposed for _, transposed in staged))
    key_sums = script.buffer((*call.q.shape[:-2], 1, problem.keys), torch.float32) if dbiases.by_key else None
    results = (axes.rows(gradients.k), axes.rows(gradients.v), None if key_sums is None else axes.matrices(key_sums))
    kv_sizes, tiles = (1, *axes.sizes[1:]), plan.keys
    programs = tiles.programs(kv_sizes, problem.keys, tiles.keys)
    script.launch(keys_kernel, programs, problem, kv_sizes, saved.dout, row_terms, *results, tiles, **tiles.options)
    for dbias in dbiases.by_key:
        script.call(_reduce_into, dbias, key_sums, call)
    for dbias in dbiases.by_row:
        script.call(_set_row_gradient, dbias, dlse, outputs.statistics, call)


def _sort(dbiases: list[Tensor | None], setup: Setup) -> BiasGradients:
    kinds = BiasGradients([], [], [], [], [])
    for dbias in dbiases:
        if dbias is None:
            continue
        queries, keys = matrix_shape(dbias)
        matrices = math.prod(dbias.shape[:-2])
        if keys == 1:
            kinds.by_row.append(dbias)
        elif queries == 1:
            kinds.by_key.append(dbias)
        elif matrices == math.prod(setup.axes.sizes):
            kinds.stored.append(dbias)
        elif setup.can_pad(matrices) and not torch.are_deterministic_algorithms_enabled():
            kinds.atomic.append(dbias)
        else:
            kinds.ordered.append(dbias)
    return kinds


def _set_row_gradient(dbias: Tensor, dlse: Tensor | None, statistics: Tensor, call: Call) -> None:
    if dlse is None:
        dbias.zero_()
    else:
        _reduce_into(dbias, dlse.masked_fill(statistics[..., 1:, :] == -math.inf, 0).mT, call)


def _reduce_into(dbias: Tensor, parts: Tensor, call: Call) -> None:
    target = split_heads(dbias, call)
    target.copy_(split_heads(parts, call).sum_to_size(target.shape))

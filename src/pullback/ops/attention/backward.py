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
from pullback.ops.attention.fragments import stage, unstage, zero_sum
from pullback.ops.attention.problem import Setup, set_up
from pullback.ops.attention.row_terms import empty_row_terms
from pullback.ops.attention.tiles import Plan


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
    setup = set_up(call, plan)
    _, axes, plan = setup
    dbiases = _sort(gradients.biases, setup)
    staged = [stage(bias, setup, plan.queries.queries, plan.keys.keys) for bias in call.biases if setup.stages(bias)]
    problem = setup.problem([upright for upright, _ in staged])
    # The cotangent of a sum is one expanded number, which the kernels would load element by element.
    dout = axes.rows(cotangents.out if cotangents.out.stride(-1) == 1 else cotangents.out.contiguous())
    dlse = None if cotangents.lse is None else axes.matrices(cotangents.lse.unsqueeze(-2))
    row_terms = axes.matrices(empty_row_terms(call.q, plan.queries.queries))

    if call.causal:
        for dbias in dbiases.stored:
            dbias.zero_()  # the tiles above the diagonal are never visited
    saved = Saved(axes.rows(outputs.out), axes.matrices(outputs.statistics), dout, dlse)
    dpairs = PairGradients(tuple(map(axes.matrices, dbiases.stored)), tuple(zero_sum(x, setup) for x in dbiases.atomic))
    queries_kernel[plan.queries.grid(axes.sizes, problem.queries, plan.queries.queries)](
        problem, saved, axes.rows(gradients.q), dpairs, row_terms, plan.queries, **plan.queries.options
    )
    for total, dbias in zip(dpairs.summed, dbiases.atomic, strict=True):
        unstage(total, dbias, setup)
    for dbias in dbiases.ordered:
        sum_in_order(problem, dout, row_terms, dbias, setup)

    problem = problem._replace(staged_biases=tuple(transposed for _, transposed in staged))
    kv_sizes = (1, *axes.sizes[1:])
    dk, dv, dkey_bias = axes.rows(gradients.k), axes.rows(gradients.v), None
    if dbiases.by_key:
        dkey_bias = axes.matrices(call.q.new_empty((*call.q.shape[:-2], 1, problem.keys), dtype=torch.float32))
    keys_kernel[plan.keys.grid(kv_sizes, problem.keys, plan.keys.keys)](
        problem, kv_sizes, dout, row_terms, dk, dv, dkey_bias, plan.keys, **plan.keys.options
    )
    if dkey_bias is not None:
        for dbias in dbiases.by_key:
            _reduce_into(dbias, dkey_bias.pointer, call)

    for dbias in dbiases.by_row:
        if cotangents.lse is None:
            dbias.zero_()
        else:
            empty = outputs.statistics[..., 1, :] == -math.inf
            _reduce_into(dbias, cotangents.lse.masked_fill(empty, 0).unsqueeze(-1), call)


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


def _reduce_into(dbias: Tensor, parts: Tensor, call: Call) -> None:
    target = split_heads(dbias, call)
    target.copy_(split_heads(parts, call).sum_to_size(target.shape))

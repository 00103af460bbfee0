"""The Hopper kernel's launches for each of the three portable kernels, which they replace one for one."""

import torch
from torch import Tensor

from pullback.ops.attention.call import Gradients, Outputs, is_pair_term, varies
from pullback.ops.attention.common.bias_layout import unstage, zero_sums
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.sm90.heuristics import ROWS, Tiles, can_copy
from pullback.ops.attention.sm90.launch import Operands, launch_pass
from pullback.ops.attention.sm90.preprocess import prepare_keys, prepare_rows
from pullback.ops.attention.triton.bwd_dq import Saved
from pullback.ops.attention.triton.heuristics import Plan
from pullback.ops.attention.triton.heuristics import Tiles as PortableTiles
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import round_up


def forward(setup: Setup, outputs: Outputs, tiles: Tiles) -> None:
    call, (problem, bias) = setup.call, _split_biases(setup)
    keys = prepare_keys(problem, setup, tiles.matrices, tiles.step)
    launch_pass(
        "forward",
        Operands([call.q], [call.k, call.v], [outputs.out], keys.terms, outputs.statistics, bias),
        keys,
        setup,
        tiles,
    )


def backward(
    setup: Setup,
    saved: Saved,
    gradients: Gradients,
    dpair: Tensor | None,
    key_sums: Tensor | None,
    tiles: tuple[Tiles, Tiles],
) -> None:
    """`tiles` is for the queries and for the keys. `key_sums` starts as zeros."""
    # Sums are laid out in the strips of a portable plan.
    setup = setup._replace(plan=Plan(*[PortableTiles(ROWS, ROWS)] * 3))
    call, dout, (problem, bias) = setup.call, saved.dout.pointer, _split_biases(setup)
    # The edges of the larger bundle hold for the smaller too.
    keys = prepare_keys(problem, setup, max(own.matrices for own in tiles), tiles[0].step)
    row_terms = prepare_rows(problem, saved, setup)

    sums = None if dpair is None else zero_sums(dpair, setup)
    operands = Operands(
        [call.q, dout], [call.k, call.v], [gradients.q], keys.terms, row_terms, bias, sums and sums.stack
    )
    launch_pass("queries", operands, keys, setup, tiles[0])
    if sums is not None and dpair is not None:
        unstage(sums, dpair, setup)
    by_key = None if key_sums is None else setup.axes.matrices(key_sums)
    operands = Operands(
        [call.k, call.v], [call.q, dout], [gradients.k, gradients.v], row_terms, keys.terms, bias, by_key
    )
    launch_pass("keys", operands, keys, setup, tiles[1])


def _split_biases(setup: Setup) -> tuple[Problem, Tensor | None]:
    """The problem without its pair bias; and that bias, copied if a bulk copy cannot read it in place."""
    call = setup.call
    problem = setup._replace(call=call._replace(biases=[own for own in call.biases if not is_pair_term(own)])).problem(
        []
    )
    bias = next(filter(is_pair_term, call.biases), None)
    if bias is None or can_copy(bias):
        return problem, bias
    batch = [bias.shape[axis] if varies(bias, axis) else 1 for axis in range(-bias.ndim, -2)]
    padded = setup.buffer((*batch, bias.shape[-2], round_up(bias.shape[-1], 8)), bias.dtype)
    opaque(_pad_into, padded, bias)
    return problem, padded


def _pad_into(padded: Tensor, bias: Tensor) -> None:
    """Whatever the padding holds, it lies under keys that are hidden."""
    torch.narrow(padded, -1, 0, bias.shape[-1]).copy_(bias[tuple(map(slice, padded.shape))])

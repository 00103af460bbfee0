"""Score modifications, forward and backward: scale, softcap, ALiBi and biases.

A new one goes into `apply_score_mod`, and its derivative into `score_mod_backward`. CONTRIBUTING.md lists the rest.
Tiles are `[queries, keys]`, or transposed under `BY_KEY`, as in bwd_dkdv.
"""

import triton
import triton.language as tl

from pullback.device_lib.exponentials import LOG2_E
from pullback.device_lib.matrices import Matrices, load_tile, row_pointers, start_of_row
from pullback.ops.attention.common.bias_layout import load_fragments
from pullback.ops.attention.common.block_info import (
    TileCoord,
    along_keys,
    along_queries,
    keys_of_tile,
    positions_of,
)
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.relative_bias import load_relative
from pullback.ops.block_layout.schedule_device import tile_of


@triton.jit
def load_for_head(values: Matrices, index: tl.tuple) -> tl.tensor:
    return tl.load(start_of_row(values, index, 0)).to(tl.float32)


@triton.jit
def _load_term(
    term: Matrices, problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    key, shape = tile_of(coord.key_starts, CONFIG.block_n), (problem.queries, problem.keys)
    tile = load_tile(term, coord.matrix, coord.query, key, shape, CONFIG.block_m, CONFIG.block_n)
    return tl.trans(tile) if BY_KEY else tile


@triton.jit
def load_staged(problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    """A tile of each staged bias, and of the table."""
    index, query, key, tiles = coord.matrix, coord.query, coord.key_starts[0], ()
    for n in tl.static_range(len(problem.staged_biases)):
        if BY_KEY:
            tiles += (load_fragments(problem.staged_biases[n], index, (key, query), CONFIG.block_n, CONFIG.block_m),)
        else:
            tiles += (load_fragments(problem.staged_biases[n], index, (query, key), CONFIG.block_m, CONFIG.block_n),)
    if problem.table is not None:
        tiles += (load_relative(problem.table, problem, coord, CONFIG, BY_KEY),)
    return tiles


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential's form cancels, and a large cap would magnify that."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _softcap_tanh(qk: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return _tanh(qk * (scale / softcap))


@triton.jit
def scaled_sum(tile: tl.tensor, factor: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """`tile * factor + sum(terms)`, with the same roundings in every kernel.

    A plain product would be fused with whatever follows it, in some kernels the subtraction of the row's max. At
    large scores the backward's weights would then be far from the forward's. Adding 0 costs what a product does.
    """
    scores = tl.fma(tile, factor, terms[0] if len(terms) > 0 else 0.0)
    for n in tl.static_range(1, len(terms)):
        scores += terms[n]
    return scores


@triton.jit
def apply_score_mod(
    qk: tl.tensor, staged: tl.tuple, problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """From q @ k.T. A term that a program's matrices share is loaded once, by CSE."""
    if problem.softcap is None:
        tile, factor = qk, problem.scale
    else:
        tile, factor = _softcap_tanh(qk, problem.scale, problem.softcap), problem.softcap
    terms = ()
    if problem.slopes is not None:
        queries, keys = positions_of(problem, coord, CONFIG, BY_KEY)
        distances = tl.abs((queries + coord.seqlen.diagonal - keys).to(tl.float32))
        terms += (along_queries(-load_for_head(problem.slopes, coord.matrix), BY_KEY) * distances,)
    for n in tl.static_range(len(staged)):
        terms += (staged[n].to(tl.float32),)
    for n in tl.static_range(len(problem.biases)):
        terms += (_load_term(problem.biases[n], problem, coord, CONFIG, BY_KEY).to(tl.float32),)
    if BY_KEY or problem.key_biases_everywhere:
        terms += _key_biases(problem, coord, CONFIG, BY_KEY)
    scores = scaled_sum(tile, factor, terms)
    if not (BY_KEY or problem.key_biases_everywhere) and len(problem.key_biases) > 0 and coord.on_edge:
        biases = _key_biases(problem, coord, CONFIG, BY_KEY)
        if len(terms) == 0:  # the first term is fused with the product, as under BY_KEY
            scores = scaled_sum(tile, factor, biases)
        else:
            for n in tl.static_range(len(biases)):
                scores += biases[n]
    return scores


@triton.jit
def _load_once(pointers: tl.tensor, inside: tl.tensor, ITEMSIZE: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """Triton has each thread fetch all that it uses of a short vector. As a tile of copies it is four bytes each."""
    LENGTH: tl.constexpr = pointers.shape[0]
    COPIES: tl.constexpr = 1 if LENGTH * ITEMSIZE >= 128 * WARPS else 128 * WARPS // (LENGTH * ITEMSIZE)
    copies = tl.trans(tl.load(pointers[None, :] + tl.zeros([COPIES, 1], tl.int32), inside[None, :], other=0))
    for _ in tl.static_range(5):
        if copies.shape[1] > 1:
            copies = copies.reshape(LENGTH, copies.shape[1] // 2, 2).split()[0]
    return copies.reshape(LENGTH)


@triton.jit
def _key_biases(problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    keys, biases = keys_of_tile(coord, CONFIG), ()
    for n in tl.static_range(len(problem.key_biases)):
        pointers, inside = row_pointers(problem.key_biases[n], coord.matrix, 0, keys), keys < problem.keys
        if problem.key_biases_everywhere and not BY_KEY:
            bias = _load_once(pointers, inside, problem.key_biases[n].itemsize, CONFIG.warps)
        else:
            bias = tl.load(pointers, inside, other=0)
        biases += (along_keys(bias.to(tl.float32), BY_KEY),)
    return biases


@triton.jit
def score_mod_backward(dscores: tl.tensor, qk: tl.tensor, problem: Problem) -> tl.tensor:
    """The gradient of the scaled q @ k.T. A bias's is `dscores` itself. CSE takes the tanh from `apply_score_mod`."""
    if problem.softcap is not None:
        tanh = _softcap_tanh(qk, problem.scale, problem.softcap)
        dscores *= 1 - tanh * tanh
    return dscores

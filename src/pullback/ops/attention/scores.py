"""What happens to a score, forward and backward: scale, biases, masks, the exponential and dropout.

Tiles are `[queries, keys]`, or `[keys, queries]` under `BY_KEY`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.ops.attention.fragments import load_fragments
from pullback.ops.attention.problem import Problem
from pullback.ops.attention.visit import kept_keys, last_key_of
from pullback.runtime.matrices import Matrices, load_tile, offset_of, row_pointers
from pullback.runtime.random_kernel import open_stream, random_words

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))


class Place(NamedTuple):
    """Where a tile of scores lies."""

    matrix: tl.tuple
    query: tl.tensor
    key: tl.tensor
    edge_key: tl.tensor  # see visit.py


class RowTerms(NamedTuple):
    """What the backward needs of each query."""

    largest: tl.tensor
    log2_total: tl.tensor
    delta: tl.tensor  # sum(out * dout) - dlse


@triton.jit
def along_queries(vector: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return vector[None, :] if BY_KEY else vector[:, None]


@triton.jit
def along_keys(vector: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return vector[:, None] if BY_KEY else vector[None, :]


@triton.jit
def _positions(place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    queries, keys = place.query + tl.arange(0, TILES.queries), place.key + tl.arange(0, TILES.keys)
    return along_queries(queries, BY_KEY), along_keys(keys, BY_KEY)


@triton.jit
def _load_term(term: Matrices, problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    shape = (problem.queries, problem.keys)
    tile = load_tile(term, place.matrix, place.query, place.key, shape, TILES.queries, TILES.keys)
    return tl.trans(tile) if BY_KEY else tile


@triton.jit
def _load_staged(bias: Matrices, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    if BY_KEY:
        return load_fragments(bias, place.matrix, (place.key, place.query), TILES.keys, TILES.queries)
    else:
        return load_fragments(bias, place.matrix, (place.query, place.key), TILES.queries, TILES.keys)


@triton.jit
def scores_from(
    products: tl.tensor, problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """The softmax's input, from q @ k.T. A term that a program's matrices share is loaded once, by CSE.

    Masks select where adding -inf would do, so that a NaN behind one stays there.
    """
    scores = products * problem.scale
    for n in tl.static_range(len(problem.staged_biases)):
        scores += _load_staged(problem.staged_biases[n], place, TILES, BY_KEY).to(tl.float32)
    for n in tl.static_range(len(problem.biases)):
        scores += _load_term(problem.biases[n], problem, place, TILES, BY_KEY).to(tl.float32)
    if BY_KEY:
        # The loads leave the loop. A hidden key reaches only its own row of the results, which the kernel zeroes.
        scores = _add_key_biases(scores, problem, place, TILES, BY_KEY)
    elif place.key + TILES.keys > place.edge_key:
        scores = _add_key_biases(scores, problem, place, TILES, BY_KEY)
        scores = tl.where(kept_keys(problem, place.matrix, place.key, TILES.keys)[None, :], scores, HIDDEN)
    if problem.causal and place.key + TILES.keys - 1 > last_key_of(problem, place.query):
        queries, keys = _positions(place, TILES, BY_KEY)
        scores = tl.where(keys <= last_key_of(problem, queries), scores, HIDDEN)
    for n in tl.static_range(len(problem.masks)):
        scores = tl.where(_load_term(problem.masks[n], problem, place, TILES, BY_KEY), scores, HIDDEN)
    return scores


@triton.jit
def _add_key_biases(
    scores: tl.tensor, problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    keys = place.key + tl.arange(0, TILES.keys)
    for n in tl.static_range(len(problem.key_biases)):
        bias = tl.load(row_pointers(problem.key_biases[n], place.matrix, 0, keys), keys < problem.keys, other=0)
        scores += along_keys(bias.to(tl.float32), BY_KEY)
    return scores


@triton.jit
def exp_below(scores: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Subtracting before the change of base keeps a row near -1e9 exact, and one near the lowest float finite."""
    return tl.exp2((scores - largest) * LOG2_E)


@triton.jit
def dropout_stream(problem: Problem, index: tl.tuple) -> tl.tuple:
    if problem.dropout is None:
        return ()
    else:
        return open_stream(problem.dropout.seed, offset_of(index, problem.streams))


@triton.jit
def dropout_gain(problem: Problem) -> tl.tensor:
    return 1.0 if problem.dropout is None else problem.dropout.gain


@triton.jit
def drop(
    tile: tl.tensor, problem: Problem, place: Place, stream: tl.tuple, TILES: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Zero the dropped entries. The gain on the others is left to the caller, who can apply it once at the end."""
    if problem.dropout is not None:
        queries, keys = _positions(place, TILES, BY_KEY)
        threshold = tl.cast(problem.dropout.threshold, tl.uint32) * 2
        tile = tl.where(random_words(stream, queries, keys) >= threshold, tile, 0.0)
    return tile


@triton.jit
def pull_back(
    products: tl.tensor,
    dweights: tl.tensor,
    terms: RowTerms,
    problem: Problem,
    place: Place,
    stream: tl.tuple,
    TILES: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tuple:
    """From q @ k.T and dout @ v.T: the weights after dropout, less its gain, and the gradient of the scores."""
    scores = scores_from(products, problem, place, TILES, BY_KEY)
    shifted = scores - along_queries(terms.largest, BY_KEY)
    weights = tl.exp2(shifted * LOG2_E - along_queries(terms.log2_total, BY_KEY))
    delta = along_queries(terms.delta, BY_KEY)
    if problem.dropout is None:
        return weights, weights * (dweights - delta)
    else:
        dropped = drop(weights, problem, place, stream, TILES, BY_KEY)
        return dropped, dropped * (dweights * problem.dropout.gain) - weights * delta

"""What happens to a score, forward and backward: scale, cap, biases, masks, the exponential and dropout.

Tiles are `[queries, keys]`, or `[keys, queries]` under `BY_KEY`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.exponentials import HIDDEN, LOG2_E
from pullback.device_lib.matrices import Matrices, load_tile, offset_of, row_pointers, rows_from, start_of_row
from pullback.device_lib.random import open_stream, random_words
from pullback.ops.attention.common.bias_layout import load_fragments
from pullback.ops.attention.common.block_info import Place, kept_keys
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.seqlen_info import position_of
from pullback.ops.attention.triton.pack_mask import CELL
from pullback.ops.block_layout.schedule_device import is_stored, lacks_any, tile_of


class RowTerms(NamedTuple):
    """What the backward needs of each query."""

    largest: tl.tensor
    log2_total: tl.tensor
    delta: tl.tensor  # sum(out * dout) - dlse


@triton.jit
def along_queries(vector: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    """A scalar stands for all the queries."""
    if len(vector.shape) == 0:
        return vector
    else:
        return vector[None, :] if BY_KEY else vector[:, None]


@triton.jit
def along_keys(vector: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return vector[:, None] if BY_KEY else vector[None, :]


@triton.jit
def load_for_head(values: Matrices, index: tl.tuple) -> tl.tensor:
    return tl.load(start_of_row(values, index, 0)).to(tl.float32)


@triton.jit
def _keys(place: Place, TILES: tl.constexpr) -> tl.tensor:
    return rows_from(tile_of(place.key_starts, TILES.keys), TILES.keys)


@triton.jit
def _positions(problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    keys = position_of(problem, place.matrix, place.extent, _keys(place, TILES))
    return along_queries(rows_from(place.query, TILES.queries), BY_KEY), along_keys(keys, BY_KEY)


@triton.jit
def _load_term(term: Matrices, problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    key, shape = tile_of(place.key_starts, TILES.keys), (problem.queries, problem.keys)
    tile = load_tile(term, place.matrix, place.query, key, shape, TILES.queries, TILES.keys)
    return tl.trans(tile) if BY_KEY else tile


@triton.jit
def load_staged(problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    """A tile of each staged bias."""
    index, query, key, tiles = place.matrix, place.query, place.key_starts[0], ()
    for n in tl.static_range(len(problem.staged_biases)):
        if BY_KEY:
            tiles += (load_fragments(problem.staged_biases[n], index, (key, query), TILES.keys, TILES.queries),)
        else:
            tiles += (load_fragments(problem.staged_biases[n], index, (query, key), TILES.queries, TILES.keys),)
    return tiles


@triton.jit
def _load_word(problem: Problem, place: Place, key: tl.tensor, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    """For each query, the bits that all masks keep in the cell of `key`."""
    queries, word = rows_from(place.query, TILES.queries), tl.full([TILES.queries], -1, tl.int32)
    inside = (queries < problem.queries) & (key < problem.keys)
    for n in tl.static_range(len(problem.bits)):
        word &= tl.load(row_pointers(problem.bits[n], place.matrix, key // CELL, queries), inside, other=0)
    return along_queries(word, BY_KEY)


@triton.jit
def _kept_by_bits(problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    KEYS: tl.constexpr = TILES.keys
    RUN: tl.constexpr = KEYS // len(place.key_starts)
    WIDTH: tl.constexpr = RUN if RUN < CELL else CELL
    columns, word = along_keys(tl.arange(0, KEYS), BY_KEY), 0
    for across in tl.static_range(0, KEYS, WIDTH):
        key = tl.cast(place.key_starts[across // RUN], tl.int32) + across % RUN
        own = _load_word(problem, place, key, TILES, BY_KEY)
        if WIDTH < CELL:
            own >>= key % CELL
        word = own if across == 0 else tl.where(columns >= across, own, word)
    return (word >> (columns % WIDTH)) & 1 != 0


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential's form cancels, and a large cap would magnify that."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _share_of_cap(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return _tanh(products * (scale / softcap))


@triton.jit
def scaled_sum(tile: tl.tensor, factor: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """`tile * factor + sum(terms)`, with the same roundings in every kernel.

    A plain product would be fused with whatever follows it, in some kernels the subtraction of the largest score. At
    large scores the backward's weights would then be far from the forward's. Adding 0 costs what a product does.
    """
    scores = tl.fma(tile, factor, terms[0] if len(terms) > 0 else 0.0)
    for n in tl.static_range(1, len(terms)):
        scores += terms[n]
    return scores


@triton.jit
def scores_from(
    products: tl.tensor, staged: tl.tuple, problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """The softmax's input, from q @ k.T. A term that a program's matrices share is loaded once, by CSE.

    Masks select where adding -inf would do, so that a NaN behind one stays there.
    """
    if problem.softcap is None:
        tile, factor = products, problem.scale
    else:
        tile, factor = _share_of_cap(products, problem.scale, problem.softcap), problem.softcap
    terms = ()
    if problem.slopes is not None:
        queries, keys = _positions(problem, place, TILES, BY_KEY)
        distances = tl.abs((queries + place.extent.diagonal - keys).to(tl.float32))
        terms += (along_queries(-load_for_head(problem.slopes, place.matrix), BY_KEY) * distances,)
    for n in tl.static_range(len(staged)):
        terms += (staged[n].to(tl.float32),)
    for n in tl.static_range(len(problem.biases)):
        terms += (_load_term(problem.biases[n], problem, place, TILES, BY_KEY).to(tl.float32),)
    if BY_KEY or problem.key_biases_everywhere:
        terms += _key_biases(problem, place, TILES, BY_KEY)
    scores = scaled_sum(tile, factor, terms)
    # Under BY_KEY a hidden key reaches only its own row of the results, which the kernel zeroes.
    if not BY_KEY and place.on_edge:
        if not problem.key_biases_everywhere:
            biases = _key_biases(problem, place, TILES, BY_KEY)
            if len(terms) == 0 and len(biases) > 0:  # the first term is fused with the product, as under BY_KEY
                scores = scaled_sum(tile, factor, biases)
            else:
                for n in tl.static_range(len(biases)):
                    scores += biases[n]
        kept = kept_keys(problem, place.matrix, place.extent, _keys(place, TILES), TILES.keys)
        scores = tl.where(kept[None, :], scores, HIDDEN)
    if (problem.left is not None or problem.right is not None) and place.step.on_band:
        scores = _apply_band(scores, problem, place, TILES, BY_KEY)
    if len(problem.bits) > 0 and place.step.is_partial:
        # Fetching the bits ahead of the branch takes a stage from the keys' pipeline, and is slower.
        scores = tl.where(_kept_by_bits(problem, place, TILES, BY_KEY), scores, HIDDEN)
    if problem.schedule is not None and lacks_any(problem.schedule, place.step.entries, scores.shape[0]):
        stored = is_stored(problem.schedule, place.step.entries, scores.shape[0], scores.shape[1])
        scores = tl.where(stored, scores, HIDDEN)
    HAS_PAIR_BIAS: tl.constexpr = len(problem.staged_biases) + len(problem.biases) > 0
    if problem.packing is not None and (HAS_PAIR_BIAS or (BY_KEY and problem.schedule is not None)):
        # Past the end of a sequence, a bias may hold anything, and a layout's walks find no row terms.
        present = rows_from(place.query, TILES.queries) < place.extent.queries
        scores = tl.where(along_queries(present, BY_KEY), scores, HIDDEN)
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
def _key_biases(problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    keys, biases = _keys(place, TILES), ()
    for n in tl.static_range(len(problem.key_biases)):
        pointers, inside = row_pointers(problem.key_biases[n], place.matrix, 0, keys), keys < problem.keys
        if problem.key_biases_everywhere and not BY_KEY:
            bias = _load_once(pointers, inside, problem.key_biases[n].itemsize, TILES.warps)
        else:
            bias = tl.load(pointers, inside, other=0)
        biases += (along_keys(bias.to(tl.float32), BY_KEY),)
    return biases


@triton.jit
def _apply_band(
    scores: tl.tensor, problem: Problem, place: Place, TILES: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    queries, keys = _positions(problem, place, TILES, BY_KEY)
    if problem.left is not None:
        scores = tl.where(keys >= queries + (place.extent.diagonal - problem.left), scores, HIDDEN)
    if problem.right is not None:
        scores = tl.where(keys <= queries + (place.extent.diagonal + problem.right), scores, HIDDEN)
    return scores


@triton.jit
def weights_of(scores: tl.tensor, largest: tl.tensor, log2_total: tl.tensor) -> tl.tensor:
    return tl.exp2((scores - largest) * LOG2_E - log2_total)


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
        queries, keys = _positions(problem, place, TILES, BY_KEY)
        threshold = tl.cast(problem.dropout.threshold, tl.uint32) * 2
        words = random_words([along_queries(part, BY_KEY) for part in stream], queries, keys)
        tile = tl.where(words >= threshold, tile, 0.0)
    return tile


@triton.jit
def pull_back(
    products: tl.tensor,
    dweights: tl.tensor,
    staged: tl.tuple,
    terms: RowTerms,
    problem: Problem,
    place: Place,
    stream: tl.tuple,
    TILES: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tuple:
    """From q @ k.T and dout @ v.T: the weights after dropout, less its gain, and the gradient of the scores."""
    scores = scores_from(products, staged, problem, place, TILES, BY_KEY)
    weights = weights_of(scores, along_queries(terms.largest, BY_KEY), along_queries(terms.log2_total, BY_KEY))
    delta = along_queries(terms.delta, BY_KEY)
    if problem.dropout is None:
        return weights, weights * (dweights - delta)
    else:
        dropped = drop(weights, problem, place, stream, TILES, BY_KEY)
        return dropped, dropped * (dweights * problem.dropout.gain) - weights * delta


@triton.jit
def through_cap(dscores: tl.tensor, products: tl.tensor, problem: Problem) -> tl.tensor:
    """The gradient of the scaled products. CSE takes the tanh from `scores_from`."""
    if problem.softcap is not None:
        share = _share_of_cap(products, problem.scale, problem.softcap)
        dscores *= 1 - share * share
    return dscores

"""Dgrad on tensor cores, as the implicit GEMM of `implicit_gemm.py`. No column matrix is ever stored.

A program computes one tile of one phase, and its mainloop runs over that phase's taps and over K. Every element has one
writer, so the result is deterministic. A phase with no taps writes zeros, or the bias.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._copy import Copy, identity
from pullback.coords._index import Index, Indices, Trace
from pullback.coords._program import IndexProgram, compile_map
from pullback.coords._triton.copy import copy
from pullback.coords._triton.operand import Operand, as_operand, load, store, tile_columns, tile_rows
from pullback.device_lib.matrices import dot
from pullback.ops.conv.call import Convolution
from pullback.ops.conv.memory_format import empty_in_format, is_channels_last
from pullback.ops.conv.triton.heuristics import GemmConfig, choose_gemm
from pullback.ops.conv.triton.implicit_gemm import ImplicitGemm
from pullback.ops.conv.triton.transpose import copy_samples
from pullback.runtime.device import convolutions_allow_tf32
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div, round_up


class Params(NamedTuple):
    """Compiled in. The tuples have an entry for each spatial axis."""

    n_tiles: int
    k_tiles: int
    groups: int
    interleaved: int
    phases: tuple[int, ...]
    periods: tuple[int, ...]
    kernel_size: tuple[int, ...]
    tf32: bool
    has_bias: bool  # Triton cannot compare an operand with None


@triton.jit
def pullback_conv_dgrad(
    doutput: Operand, weight: Operand, bias: Operand | None, dinput: Operand, PARAMS: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    BLOCK_M: tl.constexpr = CONFIG.block_m
    BLOCK_N: tl.constexpr = CONFIG.block_n
    BLOCK_K: tl.constexpr = CONFIG.block_k
    INTERLEAVED: tl.constexpr = PARAMS.interleaved
    # Programs that read the same rows of doutput run together, and share them in L2.
    n_tile, rest = tl.program_id(0) % PARAMS.n_tiles, tl.program_id(0) // PARAMS.n_tiles
    phases, axis_steps, iterations = (), (), PARAMS.k_tiles
    for axis in tl.static_range(len(PARAMS.phases)):
        phase, rest = rest % PARAMS.phases[axis], rest // PARAMS.phases[axis]
        count = tl.where(
            phase < PARAMS.periods[axis],
            (PARAMS.kernel_size[axis] + PARAMS.periods[axis] - 1 - phase) // PARAMS.periods[axis],
            0,
        )
        phases += (phase,)
        axis_steps += (count,)
        iterations *= count
    group, m_tile = rest % PARAMS.groups, rest // PARAMS.groups

    m, n = tile_rows(m_tile, BLOCK_M, doutput.is_int64), tile_columns(n_tile, BLOCK_N, False)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for iteration in range(iterations):
        k_tile, step = iteration % PARAMS.k_tiles, iteration // PARAMS.k_tiles
        scalars = (group,) + phases
        for axis in tl.static_range(len(PARAMS.phases) - 1):
            scalars += (step % axis_steps[axis],)
            step //= axis_steps[axis]
        scalars += (step,)
        a = load(doutput, (m, tile_columns(k_tile, BLOCK_K, False)) + scalars)
        b = load(weight, (tile_rows(k_tile, BLOCK_K, False), n) + scalars)
        a, b = tl.broadcast_to(a, [BLOCK_M, BLOCK_K]), tl.broadcast_to(b, [BLOCK_K, BLOCK_N])
        total = dot(a, b, total, PARAMS.tf32)

    if INTERLEAVED > 1:
        total = total.reshape(BLOCK_M, BLOCK_N // INTERLEAVED, INTERLEAVED).permute(0, 2, 1)
        total = total.reshape(BLOCK_M * INTERLEAVED, BLOCK_N // INTERLEAVED)
    m = tile_rows(m_tile, BLOCK_M * INTERLEAVED, dinput.is_int64)
    n = tile_columns(n_tile, BLOCK_N // INTERLEAVED, False)
    if PARAMS.has_bias:
        total += load(bias, (m, n, group)).to(tl.float32)
    store(dinput, (m, n, group) + phases, total.to(dinput.pointer.dtype.element_ty))


def _loads_vectors(tensor: Tensor, program: IndexProgram) -> bool:
    return max(program.vectors[:2]) * tensor.itemsize >= 16


def _weight_operand(weight: Tensor, gemm: ImplicitGemm, config: GemmConfig) -> Operand:
    """The weight itself if it can be loaded in vectors; or else a packed copy, with its zeros written out."""
    sizes = (round_up(gemm.k, config.block_k), round_up(gemm.n, config.block_n), *gemm.scalars)

    def in_original(trace: Trace, k: Index, n: Index, group: Index, *rest: Index) -> Indices:
        return gemm.in_weight(trace, k, n, group, *gemm.taps_of(rest))

    def in_packed(trace: Trace, k: Index, n: Index, group: Index, *rest: Index) -> Indices:
        return group, k, *gemm.taps_of(rest), n

    def to_pack(trace: Trace, group: Index, k: Index, *rest: Index) -> Indices:
        return gemm.in_weight(trace, k, rest[-1], group, *rest[:-1])

    program = compile_map(weight, sizes, in_original)
    if _loads_vectors(weight, program) and gemm.merged == 1:
        return as_operand(weight, program)
    packed = empty(weight, (gemm.gemm_groups, gemm.k, *gemm.kernel_size, round_up(gemm.n, 8)))
    copy(weight, packed, Copy(packed.shape[:-1], packed.shape[-1:], to_pack, identity))
    return as_operand(packed, compile_map(packed, sizes, in_packed))


def gemm_dgrad(call: Convolution, config: GemmConfig) -> None:
    dinput, doutput, gemm = call.input, call.output, choose_gemm(call)
    n_tiles, k_tiles = ceil_div(gemm.n, config.block_n), ceil_div(gemm.k, config.block_k)
    counts = gemm.gemm_groups, gemm.interleaved, gemm.phases, gemm.periods, gemm.kernel_size
    tf32 = convolutions_allow_tf32() and dinput.dtype == torch.float32
    params = Params(n_tiles, k_tiles, *counts, tf32, call.bias is not None)
    stored_n = n_tiles * config.block_n // gemm.interleaved

    weight, bias = _weight_operand(call.weight, gemm, config), None
    if call.bias is not None:
        bias = as_operand(call.bias, compile_map(call.bias, (1, stored_n, gemm.gemm_groups), gemm.in_bias))

    def reading(tensor: Tensor, samples: range) -> IndexProgram:
        sizes = (math.prod(gemm.m_sizes(len(samples))) + 1, k_tiles * config.block_k, *gemm.scalars)
        return compile_map(tensor, sizes, lambda trace, *at: gemm.in_output(trace, samples, *at))

    def launch_for(source: Tensor, program: IndexProgram, samples: range) -> None:
        m = math.prod(gemm.m_sizes(len(samples)))
        sizes = (m * gemm.interleaved + 1, stored_n, gemm.gemm_groups, *gemm.phases)
        writing = compile_map(dinput, sizes, lambda trace, *at: gemm.in_input(trace, samples, *at))
        target = as_operand(dinput, writing, axis=int(gemm.channels_last))
        programs = ceil_div(m, config.block_m) * n_tiles * gemm.gemm_groups * math.prod(gemm.phases)
        arguments = as_operand(source, program), weight, bias, target, params, config
        launch(pullback_conv_dgrad, programs, *arguments, num_warps=config.warps, num_stages=config.stages)

    # A row that a tap shifts is misaligned, and cannot be loaded in vectors. So a channels-first doutput is transposed
    # to channels last, in chunks of samples no larger than dinput would be in fp32.
    samples, direct = len(dinput), reading(doutput, range(len(dinput)))
    chunk = min(4 * dinput.numel() // (doutput[0].numel() * doutput.itemsize), samples)
    if _loads_vectors(doutput, direct) or is_channels_last(doutput) or chunk == 0 or gemm.k % 2:
        launch_for(doutput, direct, range(samples))
        return
    chunk = ceil_div(samples, ceil_div(samples, chunk))
    transposed = empty_in_format(doutput, (chunk, *doutput.shape[1:]), channels_last=True)
    for first in range(0, samples, chunk):
        own = range(first, min(first + chunk, samples))
        copy_samples(doutput, transposed, own)
        launch_for(transposed, reading(transposed, range(len(own))), own)

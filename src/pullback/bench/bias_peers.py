"""Other packages' kernels for attention with a shared, trainable bias. Each runs where it is installed.

Each gets copies of the tensors, laid out beforehand as it reads them fastest.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Peer(NamedTuple):
    leaves: Sequence[Tensor]  # q, k and v of [B, H, L, D], and the bias of [1, H, L, L]
    dout: Tensor
    attend: Callable[[float], Tensor]  # of the dropout rate, which is 0


def installed_peers(
    tensors: Sequence[Tensor], dout: Tensor, kept: Tensor | None
) -> Iterator[tuple[str, Callable[[], Peer]]]:
    """Those that take such a call. `kept` is `[B, 1, 1, L]`, and keeps a prefix of each sample's keys.

    Nothing is imported or copied until a peer is made, so a broken package fails alone.
    """
    batch, _, length, size = dout.shape
    peers = {
        "cuEquivariance": ("cuequivariance_torch", _cuequivariance, True),
        "trifast": ("trifast", _trifast, batch == length and size >= 16 and size.bit_count() == 1),
        "cuDNN, dBias": ("cudnn", _cudnn, dout.dtype == torch.bfloat16),
    }

    def made(package: str, make: Callable[..., Peer]) -> Peer:
        return make(importlib.import_module(package), tensors, dout, kept)

    for name, (package, make, takes_it) in peers.items():
        if takes_it and (package in sys.modules or importlib.util.find_spec(package)):
            yield name, functools.partial(made, package, make)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _cuequivariance(module: Any, tensors: Sequence[Tensor], dout: Tensor, kept: Tensor | None) -> Peer:
    leaves = [_leaf(own.contiguous()) for own in (*tensors[:3], tensors[3].float())]
    mask = None if kept is None else kept[None]
    return Peer(
        leaves, dout.contiguous(), lambda _: module.triangle_attention(*(own[None] for own in leaves), mask).squeeze(0)
    )


def _trifast(module: Any, tensors: Sequence[Tensor], dout: Tensor, kept: Tensor | None) -> Peer:
    """It takes only triangles, with the heads first and a mask of the keys that are hidden."""
    batch, _, length, _ = dout.shape
    *qkv, dout = (own.transpose(0, 1).contiguous().transpose(0, 1) for own in (*tensors[:3], dout))
    leaves = [*map(_leaf, (*qkv, tensors[3]))]
    hidden = dout.new_zeros((1, batch, length), dtype=torch.bool) if kept is None else ~kept.view(1, batch, length)

    def attend(_: float) -> Any:
        by_head = (own.transpose(0, 1)[None] for own in leaves[:3])
        return module.triangle_attention(*by_head, leaves[3], hidden).squeeze(0).transpose(0, 1)

    return Peer(leaves, dout, attend)


class _CudnnPass:
    """A graph of cuDNN's frontend. `operation` adds its one node, and returns the results."""

    def __init__(self, cudnn: Any, inputs: Sequence[Tensor], results: Sequence[Tensor], operation: Any) -> None:
        types = {"intermediate_data_type": cudnn.data_type.FLOAT, "compute_data_type": cudnn.data_type.FLOAT}
        self._graph = cudnn.pygraph(io_data_type=cudnn.data_type.BFLOAT16, **types)
        given = [self._graph.tensor_like(own.detach()) for own in inputs]
        found = operation(self._graph, *given)
        for node, like in zip(found, results, strict=True):
            node.set_output(True).set_dim(like.shape).set_stride(like.stride()).set_data_type(like.dtype)
        self._graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._nodes, self._results = [*given, *found], [own.to("meta") for own in results]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        results = [torch.empty_like(own, device=inputs[0].device) for own in self._results]
        workspace = inputs[0].new_empty(self._graph.get_workspace_size(), dtype=torch.uint8)
        self._graph.execute(dict(zip(self._nodes, (*inputs, *results), strict=True)), workspace)
        return results


def _cudnn(cudnn: Any, tensors: Sequence[Tensor], dout: Tensor, kept: Tensor | None) -> Peer:
    """torch's SDPA does not reach its gradient of a bias."""
    leaves, (batch, heads, queries, size) = [_leaf(own.to(dout.dtype)) for own in tensors], dout.shape
    lengths = (
        [] if kept is None else [torch.full_like(counts := kept.sum(-1, True, dtype=torch.int32), queries), counts]
    )

    def options(bias: Any, *lengths: Any) -> dict[str, Any]:
        padding = dict(zip(("seq_len_q", "seq_len_kv"), lengths, strict=False))
        return {"attn_scale": size**-0.5, "bias": bias, "use_padding_mask": bool(padding), **padding}

    def forward(graph: Any, q: Any, k: Any, v: Any, *terms: Any) -> Any:
        return graph.sdpa(q, k, v, generate_stats=True, **options(*terms))

    def backward(graph: Any, out: Any, lse: Any, dout: Any, q: Any, k: Any, v: Any, *terms: Any) -> Any:
        dbias = graph.tensor_like(leaves[3].detach())
        return *graph.sdpa_backward(q, k, v, out, dout, lse, dBias=dbias, **options(*terms)), dbias

    results = dout, dout.new_empty((batch, heads, queries, 1), dtype=torch.float32)
    run_forward = _CudnnPass(cudnn, (*leaves, *lengths), results, forward)
    run_backward = _CudnnPass(cudnn, (*results, dout, *leaves, *lengths), leaves, backward)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *leaves: Tensor) -> Tensor:
            ctx.save_for_backward(*(saved := run_forward(*leaves, *lengths)))
            return saved[0]

        @staticmethod
        def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
            return tuple(run_backward(*ctx.saved_tensors, dout, *leaves, *lengths))

    return Peer(leaves, dout, lambda _: Attention.apply(*leaves))

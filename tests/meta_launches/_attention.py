import torch

import pullback
from meta_launches._layouts import layout_of
from pullback.ops.attention.call import Cotangents, empty_gradients, empty_outputs
from pullback.ops.attention.checks import Options, checked_qkv, checked_varlen, with_options
from pullback.ops.attention.dispatch import DISPATCHER, run_pass
from pullback.runtime.device import Gpu


def attention_call(
    size,
    length=512,
    queries=None,
    dtype=torch.bfloat16,
    biases=(),
    bias_dtype=None,
    masks=(),
    kv_heads=4,
    packed=False,
    per_head=(),
    block=None,
    chosen_by=None,
    heads=4,
    v_size=None,
    **options,
):
    """`biases` and `masks` name shapes, and `per_head` may name sinks, slopes and a table.

    With `chosen_by`, "block" or "token", the blocks are a selection.
    """

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    queries = queries or length
    shapes = {"shared": (1, 4, queries, length), "own": (8, 4, queries, length), "key": (8, 1, 1, length)}
    shapes["row"] = (8, 1, queries, 1)
    qkv = empty(8, heads, queries, size), *(empty(8, kv_heads, length, own) for own in (size, v_size or size))
    if packed:
        bounds = empty(9, dtype=torch.int32)
        call = checked_varlen(*(x.transpose(1, 2).flatten(0, 1) for x in qkv), bounds, bounds, queries, length)
    else:
        call = checked_qkv(*qkv)
    options["bias"] = [empty(*shapes[name], dtype=bias_dtype or dtype) for name in biases]
    options["mask"] = [empty(*shapes[name], dtype=torch.bool) for name in masks]
    options["sinks"] = empty(4) if "sinks" in per_head else None
    terms = {"slopes": empty(4, 1, 1), "table": empty(4, 1, queries + length - 1, dtype=bias_dtype or dtype)}
    call = call._replace(**{name: own for name, own in terms.items() if name in per_head})
    if chosen_by is None:
        return with_options(call, Options(**options, layout=block and layout_of(length, block)))
    by_token = chosen_by == "token"
    indices = empty(8, kv_heads, queries if by_token else queries // block, 4, dtype=torch.int32)
    layout = pullback.BlockLayout.from_indices(indices, block, key_blocks=length // block, by_token=by_token)
    return with_options(call, Options(**options, layout=layout))


def hoppers(operation, call, *_):
    """For an override of `triton`: Hopper's configs, whatever the GPU."""
    from pullback.ops.attention.common.batch_axes import axes_of
    from pullback.ops.attention.common.params import traits_of
    from pullback.ops.attention.triton.heuristics import configs_for

    return configs_for(traits_of(call, axes_of(call)), Gpu("cuda", 90, 232448, 132))


def attention(sm90=None, config=None, **arguments):
    """`sm90` is the number of one of that backend's configs, or None for the `triton` backend, with this `config`."""
    from pullback.ops.attention.sm90.backend import nth_config
    from pullback.ops.attention.triton.pack_mask import pack_mask

    call = attention_call(**arguments)._replace(has_backward=True)
    for bits, block_mask in zip(call.mask_bits, call.block_masks, strict=True):
        pack_mask(bits.new_empty((*bits.shape[:-2], *call.shape[-2:]), dtype=torch.bool), bits, block_mask)
    outputs, gradients = empty_outputs(call), empty_gradients(call, [True] * len(call.learned_terms))
    passes = {"forward": (outputs,), "backward": (outputs, Cotangents(outputs.out, None), gradients)}
    with DISPATCHER.override(*(("triton", config, False) if sm90 is None else ("sm90", nth_config(sm90)))):
        for name, tensors in passes.items():
            if DISPATCHER.explain(name, call.q, call.with_structure(), *tensors).backend != "pytorch":
                run_pass(name, call, *tensors)

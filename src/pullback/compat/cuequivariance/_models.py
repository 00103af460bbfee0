"""Send the triangle attention of Boltz-2, Protenix and OpenFold3 to `triangle_attention`.

In Boltz-2 and OpenFold3 one flag turns on all of cuEquivariance's kernels, and we stand in for only one. So the flag
stays the user's, and is overridden in the triangle attention layers alone. Nothing poses as the real package.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pullback.compat.cuequivariance._attention import triangle_attention

# Up to this many tokens Protenix runs its own attention, and forgets the scale unless that was what it was asked for.
PROTENIX_SHORT = 16

_Change = tuple[Any, str, Any]  # an object, the name of an attribute, and its new value


def patch_boltz() -> contextlib.ExitStack:
    """Switch every Boltz model in this process. To undo it, `close()` the result or use it in a `with`."""
    primitives = importlib.import_module("boltz.model.layers.triangular_attention.primitives")
    layer = importlib.import_module("boltz.model.layers.triangular_attention.attention").TriangleAttention

    def kernel(q: Tensor, k: Tensor, v: Tensor, tri_bias: Tensor, mask: Tensor, scale: float) -> Tensor:
        return _in_any_batch(q, k, v, tri_bias, mask, scale)

    _require(primitives, "kernel_triangular_attn")
    return _applied((primitives, "kernel_triangular_attn", kernel), _overriding(layer, use_kernels=lambda _: True))


def patch_protenix() -> contextlib.ExitStack:
    """Switch every Protenix model in this process. To undo it, `close()` the result or use it in a `with`."""
    layers = importlib.import_module("protenix.model.triangular.layers")
    layer = importlib.import_module("protenix.model.triangular.triangular").TriangleAttention

    def kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, scale: float) -> Tensor:
        # Protenix takes [0] of this. Without an axis to spare, a whole batch would get its first sample's result.
        return _in_any_batch(q, k, v, bias, mask, scale)[None]

    def choice(given: dict[str, Any]) -> str:
        tokens = given["x"].shape[-2 if given["self"].starting else -3]
        return "cuequivariance" if tokens > PROTENIX_SHORT else "torch"

    _require(layers, "cuequivariance_triangular_attn")
    return _applied((layers, "cuequivariance_triangular_attn", kernel), _overriding(layer, triangle_attention=choice))


def patch_openfold3() -> contextlib.ExitStack:
    """Switch every OpenFold3 model in this process. To undo it, `close()` the result or use it in a `with`."""
    primitives = importlib.import_module("openfold3.core.model.primitives.attention")
    layer = importlib.import_module("openfold3.core.model.layers.triangular_attention").TriangleAttention

    def kernel(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor], scale: float) -> Tensor:
        additive_mask, bias = biases
        return _in_any_batch(q, k, v, bias, additive_mask == 0, scale).transpose(-2, -3)

    _require(primitives, "_cueq_triangle_attn", "cueq_is_installed")
    # This exists only beside the real package. It then stays, for it also keeps other layers away from the kernel.
    falls_back = getattr(primitives, "cueq_would_fall_back", lambda **_: False)
    return _applied(
        (primitives, "_cueq_triangle_attn", kernel),
        (primitives, "cueq_is_installed", True),
        (primitives, "cueq_would_fall_back", falls_back),
        _overriding(layer, use_cueq_triangle_kernels=lambda _: True, use_lma=lambda _: False),
    )


def _in_any_batch(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The models' own attention takes any leading axes, and broadcasts. The result has q's shape."""
    shape = q.shape
    if q.ndim < 4 or (bias.ndim > 3 and bias.shape[-4] != 1):  # in a chunk of a batch, each row has its own bias
        q, k, v, bias, mask = (x.unsqueeze(-4) for x in (q, k, v, bias, mask))
    bias, mask = bias.expand(*q.shape[:-4], 1, *q.shape[-3:-1], -1), mask.expand(*q.shape[:-3], 1, 1, -1)
    q, k, v, bias, mask = (x[None].flatten(0, -5) for x in (q, k, v, bias, mask))
    return triangle_attention(q, k, v, bias, mask, scale).view(shape)


def _overriding(layer: Any, **choices: Callable[[dict[str, Any]], Any]) -> _Change:
    """A `forward` in which each of these arguments is what its function makes of the given ones."""
    original = layer.forward
    names = list(inspect.signature(original).parameters)
    if missing := [name for name in choices if name not in names]:
        raise _unknown_version(f"{layer.__module__}.{layer.__name__}.forward", missing[0])

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        return original(**given | {name: choose(given) for name, choose in choices.items()})

    return layer, "forward", forward


def _require(module: Any, *names: str) -> None:
    """Setting a name that nothing reads would switch nothing, in silence."""
    if missing := [name for name in names if not hasattr(module, name)]:
        raise _unknown_version(module.__name__, missing[0])


def _unknown_version(owner: str, name: str) -> RuntimeError:
    return RuntimeError(f"{owner} has no {name}, so this version cannot be patched. docs/drop-ins.md lists known ones")


def _applied(*changes: _Change) -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    for owner, name, value in changes:
        if hasattr(owner, name):
            undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)
    return undo

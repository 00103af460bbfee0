"""What torch's tools must be told of the two passes: their FLOPs, and which calls a CUDA graph cannot hold."""

import itertools
import math
from typing import Any

from pullback.ops.attention.call import Call
from pullback.ops.attention.ops import backward_operator, forward_operator
from pullback.runtime._torch_compat import is_fake
from pullback.runtime.flops import count_flops
from pullback.runtime.ops import uncaptured_with_cpu_tensors


def _score_count(call: Call) -> int:
    """Masked or not, as torch counts them."""
    bounds = [own for own in (call.cu_seqlens_q, call.cu_seqlens_k) if own is not None]
    if not bounds or any(own.is_meta or is_fake(own) for own in bounds):
        return math.prod(call.shape)
    queries, keys = ([end - start for start, end in itertools.pairwise(own.tolist())] for own in bounds)
    return call.shape[-3] * sum(map(math.prod, zip(queries, keys, strict=True)))


def _flops(key_gemms: int, value_gemms: int, *arguments: Any) -> int:
    """Of the arguments that end with a call's."""
    call = Call(*arguments)
    return 2 * _score_count(call) * (key_gemms * call.k.shape[-1] + value_gemms * call.v.shape[-1])


count_flops(forward_operator, lambda *call: _flops(1, 1, *call))
count_flops(backward_operator, lambda out, statistics, dout, dlse, wanted, *call: _flops(3, 2, *call))
uncaptured_with_cpu_tensors(forward_operator)
uncaptured_with_cpu_tensors(backward_operator)

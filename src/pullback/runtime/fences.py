"""Drop the proxy fences that repeat an earlier one, from Triton's GPU IR.

Tensor cores on Hopper read shared memory through the async proxy, so a fence must follow each write to it. Triton 3.9
puts one before every WGMMA whose operand came by `cp.async`, also where nothing was written since the last. Each
drains the warp's memory operations, and attention's mainloops have up to four WGMMAs for one wait.
"""

import re

FENCE = "ttng.fence_async_shared"
_OPERATION = re.compile(r'\s*(?:%[^=]*= )?"?([\w.^}]+)')
# Operations that leave the WGMMAs' operands as they were. Any other, a loop among them, needs a new fence.
_HARMLESS = re.compile(
    r"arith\.\w+|math\.\w+|scf\.(if|yield)|\}|\^bb\d+|ttng\.warp_group_dot(_wait)?"
    r"|ttg\.(convert_layout|local_load|memdesc_index|memdesc_trans)"
    r"|tt\.(addptr|atomic_rmw|bitcast|broadcast|expand_dims|join|load|make_range|mulhiui|reduce(\.return)?|reshape"
    r"|splat|split|store|trans)"
)


def without_repeated_fences(ttgir: str) -> str:
    """The IR is printed an operation to a line, and indented by region. A fence covers the rest of its own block."""
    kept, fenced_depth = [], None
    for line in ttgir.splitlines(keepends=True):
        depth, operation = len(line) - len(line.lstrip()), _OPERATION.match(line)
        name = operation[1] if operation else ""
        if fenced_depth is not None and depth < fenced_depth:
            fenced_depth = None
        if name == FENCE and "bCluster = false" in line:
            if fenced_depth is not None:
                continue
            fenced_depth = depth
        elif not _HARMLESS.fullmatch(name):
            fenced_depth = None
        kept.append(line)
    return "".join(kept)

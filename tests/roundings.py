"""Read from a kernel's PTX whether each score is rounded before the row's largest is taken from it."""

import collections
import re
from unittest import mock

import compile_only
import meta_launches

LOG2_E = "0f3FB8AA3B"


def unrounded_scores(ptx):
    """Of each exponential's `score - largest`: how many may be fused with a product, and how many there are."""
    made = collections.defaultdict(list)
    for operation, result, operands in re.findall(r"^\s*(?:@\S+ )?([a-z][\w.]+)\s+(%\w+), ([^;]+);", ptx, re.MULTILINE):
        made[result].append((operation.split(".")[0], operands.split(", ")))

    def sources(register, seen=()):
        for kind, operands in made[register] if register not in seen else ():
            if kind in ("mov", "selp"):
                for operand in operands[:2]:
                    yield from sources(operand, (*seen, register))
            else:
                yield kind, operands

    powers = [operands[0] for own in list(made.values()) for kind, operands in own if kind == "ex2"]
    differences = [operands[0] for power in powers for _, operands in sources(power) if LOG2_E in operands]
    # sm90's backward branches round the subtraction where all maxes are small, and so passes the score itself.
    ways = [[*sources(difference)] for difference in differences]
    steps = [step for own in ways for step in [way for way in own if way[0] == "sub"] or own]
    # LLVM has fused it, or has left ptxas a plain product to fuse.
    fused = [kind == "fma" or any(own == "mul" for own, _ in sources(operands[0])) for kind, operands in steps]
    return sum(fused), len(fused)


def attention(kernels=3, **arguments):
    """`meta_launches.attention`, with the PTX of the `kernels` that take exponentials checked."""
    inspect, checked = compile_only._inspect, []

    def inspect_and_check(kernel):
        fused, scores = unrounded_scores(kernel.asm["ptx"])
        assert fused == 0, f"{kernel.name} does not round {fused} of its {scores} scores"
        checked.append(scores > 0)
        return inspect(kernel)

    with mock.patch.object(compile_only, "_inspect", inspect_and_check):
        meta_launches.attention(**arguments)
    assert sum(checked) == kernels

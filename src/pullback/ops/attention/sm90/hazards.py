"""What the sm90 kernel needs of Triton, and Triton does not promise. Each compiled kernel's PTX is checked for it."""

import re
from typing import Any

from pullback.runtime._triton_compat import triton_release

FIRST_OWN_BARRIER = 5  # of the 16 named barriers; Triton numbers its own from 0
OWN_MARK = "// pullback"  # on the lines that use ours

NAMED_BARRIER = re.compile(r"\bbar(?:rier)?(?:\.cta)?\.(?:(?:sync|arrive)\S*|red\S*\s+[^,]+,)\s+([^,;\s]+)")
HANDOVER = re.compile(r"mbarrier\.arrive\.shared|cp\.async\.bulk\.tensor\.\dd\.shared")
USE = re.compile(r"(ld|st)\.shared|(ld|st)matrix|wgmma\.(mma_async|wait)|try_wait|bulk\.wait_group")
BARRIER = re.compile(r"bar(rier)?\.sync")
LABEL = re.compile(r"\$L__BB\d+_\d+")


def refuse_hazards(compiled: Any) -> None:
    ptx = compiled.asm["ptx"]
    for error, lines in (
        ("takes a named barrier that the kernel uses", clashing_barriers(ptx)),
        ("leaves out a barrier before a handover of shared memory", unguarded_handovers(ptx)),
    ):
        if lines:
            raise RuntimeError(
                f"Triton {triton_release()} miscompiles pullback's sm90 kernel: it {error}, at `{lines[0]}`"
            )


def clashing_barriers(ptx: str) -> list[str]:
    """Triton's own named barriers that are, or could be, among ours."""
    found = (NAMED_BARRIER.search(line) for line in ptx.splitlines() if OWN_MARK not in line)
    return [own.string.strip() for own in found if own and not (own[1].isdigit() and int(own[1]) < FIRST_OWN_BARRIER)]


def unguarded_handovers(ptx: str) -> list[str]:
    """The handovers that some path reaches from a use of shared memory, with no barrier between.

    One thread hands a slot over for its whole warpgroup, so the others must be done with it. A wait counts as a use,
    because a warp that is still waiting would miss its phase if the pipeline went round.
    """
    lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
    places = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    waiting, reached = [place + 1 for place, line in enumerate(lines) if USE.search(line)], set()
    while waiting:
        place = waiting.pop()
        if place in reached or place == len(lines) or BARRIER.search(line := lines[place]):
            continue
        reached.add(place)
        # A jump table lists its labels just before its jump.
        targets = [] if line.endswith(":") else LABEL.findall(line)
        waiting += map(places.__getitem__, targets)
        if not (line.startswith(("ret", "brx")) or (targets and line.startswith("bra"))):
            waiting.append(place + 1)
    return [lines[place] for place in sorted(reached) if HANDOVER.search(lines[place])]

"""A check on PTX: one thread hands shared memory over for its whole warpgroup, so the others must be done with it.

Only a barrier assures that. Triton places barriers for other reasons, and does not promise these. A wait counts as a
use, because a warp that is still waiting would miss its phase if the ring went round.
"""

import re

HANDOVER = re.compile(r"mbarrier\.arrive\.shared|cp\.async\.bulk\.tensor\.\dd\.shared")
USE = re.compile(r"(ld|st)\.shared|(ld|st)matrix|wgmma\.(mma_async|wait)|try_wait|bulk\.wait_group")
BARRIER = re.compile(r"bar(rier)?\.sync")
LABEL = re.compile(r"\$L__BB\d+_\d+")


def unguarded_handovers(ptx):
    """The handovers that some path reaches from a use with no barrier between."""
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

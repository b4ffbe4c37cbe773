"""Tells the races that break only a lenient rule from all others.

Each rule stands for one step that the manual asks for and that the hardware has been seen not to need. An access falls
under it only if that step alone is missing: the two sides must still be in order.
"""

from __future__ import annotations

import bisect
import itertools
import operator

import numpy as np

from ..program import WARP, Array, Program
from ..threads import split_by
from .clocks import AGENT_MASK, ASYNC_GLOBAL, ASYNC_SHARED, COLUMN_MASK, ORDER, TIME_SHIFT, TMEM_READY, Clocks

TCGEN05_FENCE, TCGEN05_WAIT, REPEATED_STORE = "tcgen05-fence", "tcgen05-wait-ld", "repeated-tma-store"
PROXY_FENCE, LDMATRIX_RELEASE = "proxy-fence-after-read", "ldmatrix-release"
TCGEN05_OVERWRITE = "tcgen05-overwrite"
TCGEN05_ORDER = "tcgen05-order"  # its sibling, which is always an error
_GATHERINGS_KEPT, _TIME = 1 << 13, operator.itemgetter(0)


class Leniency:
    def __init__(self, program: Program, clocks: Clocks) -> None:
        self.program, self.clocks = program, clocks
        self.gatherings: list[tuple[int, Array]] = []  # their times and threads

    def _made_by(self, opcodes: tuple[str, ...], epochs: Array) -> Array:
        found = np.zeros(len(epochs), np.bool_)
        if self.program.uses(*opcodes):
            for time, part in split_by(epochs >> TIME_SHIFT):
                found[part] = self.program.statements[self.clocks.statement_at[time]].opcode.startswith(opcodes)
        return found

    def gather(self, time: int, ids: Array) -> None:
        """Notes that whole warps execute ldmatrix or mma as one."""
        self.gatherings.append((time, ids))
        if len(self.gatherings) > 2 * _GATHERINGS_KEPT:
            del self.gatherings[:_GATHERINGS_KEPT]

    def _knows_a_lane(self, plane: int, ids: Array, epochs: Array) -> Array:
        """Whichever lane has gone past the warp's next gathering speaks for the reads of all."""
        clocks, known = self.clocks, np.zeros(len(epochs), np.bool_)
        for warp, part in split_by(epochs & -WARP):
            time, reader = warp >> TIME_SHIFT, int(ids[part][0])
            first = reader - int(clocks.column[reader]) + (warp & COLUMN_MASK)
            later = itertools.islice(self.gatherings, bisect.bisect_left(self.gatherings, time, key=_TIME), None)
            if gathered := next((at for at, threads in later if first in threads), 0):
                lanes = (warp & AGENT_MASK | gathered << TIME_SHIFT) + np.arange(WARP)
                known[part] = clocks.knows(plane, ids[part, None], lanes[None]).any(axis=1)
        return known

    def _knows_a_use(self, plane: int, ids: Array, epochs: Array) -> Array:
        """Whether the warp of a tcgen05.ld is known to have used the registers that it loaded."""
        clocks, known = self.clocks, np.zeros(len(epochs), np.bool_)
        for time, part in split_by(epochs >> TIME_SHIFT):
            first = clocks.issuer_at[time] & -WARP
            uses = epochs[part] & ~COLUMN_MASK | clocks.stream_of("used", first)
            is_own = (ids[part] & -WARP == first).all()  # a warp needs no fence for what it did itself
            known[part] = clocks.knows(ORDER if is_own else plane, ids[part], uses)
        return known

    def sort(self, writes: bool, plane: int, ids: Array, earlier: str, epochs: Array) -> dict[str, Array]:
        """For accesses that are not known in `plane`: which break each lenient rule, and first, under "", the rest."""
        ordered, fenced = self.clocks.knows(ORDER, ids, epochs), np.zeros(len(epochs), np.bool_)
        broken = {}
        for rule, opcodes, knows in (
            (LDMATRIX_RELEASE, ("ldmatrix", "ld.shared"), self._knows_a_lane),
            (TCGEN05_WAIT, ("tcgen05.ld",), self._knows_a_use),
        ):
            found = broken[rule] = ~ordered & self._made_by(opcodes, epochs)
            if len(at := np.flatnonzero(found)):
                found[at], fenced[at] = knows(ORDER, ids[at], epochs[at]), knows(plane, ids[at], epochs[at])
                ordered = ordered | found
        unfenced, tolerated = ordered & ~fenced, fenced
        if plane == TMEM_READY:
            broken[TCGEN05_FENCE], tolerated = unfenced, ordered
        elif plane in (ASYNC_SHARED, ASYNC_GLOBAL) and writes:
            # The address that tcgen05.alloc writes is there only to be read.
            after_read = True if "read" in earlier else self._made_by(("tcgen05.alloc",), epochs)
            broken[PROXY_FENCE] = unfenced & after_read
            tolerated = fenced | broken[PROXY_FENCE]
        return {"": ~tolerated, **{rule: found & tolerated for rule, found in broken.items()}}

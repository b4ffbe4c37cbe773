"""Checks that each wait on an mbarrier can mean only one phase, under every schedule.

A wait knows only a parity. One for phase 4 passes while phase 5 is open, and so also while phase 3 is; it blocks while
phase 6 is. So it must be ordered after the end of phase 3, and before the end of phase 5.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..errors import Fault
from ..program import WARP, WARPGROUP, Array
from .clocks import ORDER
from .races import Races

RULE = "mbarrier-phase"


class Phases:
    """The waits on one mbarrier. The lanes of a warp that wait do so as one, so any of them speaks for all."""

    def __init__(self, races: Races, name: Callable[[], str]) -> None:
        self.races, self.clocks, self.threads, self.name = races, races.clocks, races.threads, name
        self.waits: list[tuple[Array, int]] = []  # the warps that have passed in the open phase, and when
        self.waiters = np.zeros(self.clocks.span, np.bool_)  # their threads, by column
        self.seen = np.zeros(self.threads.stride // WARP, np.int64)  # the phases that each warp has seen end
        self.ends: list[Array] = []  # of the last two phases: all that was ordered before

    def waited(self, ids: Array, phase: int) -> None:
        """These threads have passed a wait while `phase` is open."""
        warps = ids // WARP
        warps = warps[:1] if warps[0] == warps[-1] else np.flatnonzero(np.bincount(warps))
        self.waits.append((warps, self.clocks.now))
        self.waiters[self.clocks.column[ids]] = True
        local = warps % len(self.seen)
        if phase > 1:
            for warp in warps[self.seen[local] < phase - 1].tolist():
                self._require_not_early(warp, phase)
        self.seen[local] = phase

    def _require_not_early(self, warp: int, phase: int) -> None:
        known, end = self.clocks.snapshot(np.arange(warp * WARP, (warp + 1) * WARP))[ORDER], self.ends[0]
        if (known[: len(end)] < end).any():
            what = (
                f"waits for phase {phase - 1} of {self.name()}, but nothing holds it back until phase {phase - 2} ends"
            )
            remedy = "Before that, its parity passes at once. Wait for every phase, or follow a thread that has."
            self.races.report(Fault("race", what, warp * WARP, None, remedy, RULE))

    def ended(self, phase: int, knowledge: Array) -> None:
        """`knowledge` is what the arrivals and copies of `phase` were ordered after."""
        clocks, known = self.clocks, knowledge[ORDER]
        self.ends = [*self.ends[-1:], known]
        waits, self.waits = self.waits, []
        by_warp = (known[: clocks.span] * self.waiters).reshape(-1, WARP).max(axis=1)
        self.waiters[:] = False
        for warps, time in waits:
            for warp in warps[by_warp[warps % len(by_warp)] < time].tolist():
                if not self._has_multiplied(warp * WARP, time, known):
                    self._report_late(warp * WARP, time, phase)

    def _has_multiplied(self, thread: int, time: int, known: Array) -> bool:
        """A wgmma that has ended shows that its whole warpgroup got there."""
        first = thread - int(self.threads.in_block[thread]) % WARPGROUP
        column = self.clocks.streams.get(("wgmma", int(self.clocks.column[first])), len(known))
        return column < len(known) and bool(known[column] >= time)

    def _report_late(self, thread: int, time: int, phase: int) -> None:
        who = f"warp {self.threads.in_block[thread] // WARP} of {self.threads.block_name(thread)}"
        other = self.clocks.statement_at[time], f"{who} waits for the phase before, and may come only after this"
        remedy = (
            "It would then be two phases behind, and hang. Make every warp that waits also hold the next phase back."
        )
        self.races.report(Fault("race", f"this ends phase {phase} of {self.name()}", None, other, remedy, RULE))

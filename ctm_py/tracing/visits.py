"""Tells which loop of an earlier trace a loop is, when the loop around it is traced again.

A later trace has at least the run-time values of an earlier one. So a `while` that had to be a run-time loop has to be
one again, while the same statement, reached by another call, may still be unrolled.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Hashable
from types import FrameType


def _call_path() -> tuple[tuple[int, int], ...]:
    path = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(path)


class Visit:
    """One time that the program comes to a loop, over all the traces of the loops around it."""

    def __init__(self, outer: Visit | None = None) -> None:
        self.is_runtime = self.has_runtime_test = False
        self._outer, self._turn, self._late_levels = outer, 1, 0
        self._inner: dict[Hashable, Visit] = {}
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def begin_turn(self, turn: int) -> None:
        """The trace of a run-time loop starts as its first turn does."""
        self._turn = turn
        self._counts.clear()

    def inner(self) -> Visit:
        """Of the loop that is starting, directly inside this one."""
        path = hash(_call_path())
        self._counts[path] += 1
        return self._inner.setdefault((self._turn, path, self._counts[path]), Visit(self))

    def count_late_loop(self) -> int:
        """It has unrolled several turns in vain. Returns how deep such loops nest from here inwards."""
        levels, visit = self._late_levels + 1, self._outer
        while visit is not None:
            visit._late_levels, visit = max(visit._late_levels, levels), visit._outer
        return levels

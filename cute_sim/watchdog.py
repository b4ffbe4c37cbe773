"""Ends a loop that would take minutes to reach the step limit, because each of its steps is slow to simulate.

A kernel that gets anywhere keeps ending threads or reaching new parts of its arrays, or of its cluster's shared memory,
to which threads send their data one by one. There are only so many of each.
"""

from __future__ import annotations

import time

from .machine import Machine
from .reports import census, endless_remedy

SECONDS_PER_STEP = 8e-6  # of the limit, so a larger limit gives more time too
_FEWEST_STEPS = 1_000_000
INTERVAL = 0.25
_LONGEST_GAP = 2.0  # between checks. Beyond it the time went elsewhere, as to Python's collector on a large heap


class Watchdog:
    def __init__(self, machine: Machine, max_steps: int) -> None:
        self.machine, self.patience = machine, SECONDS_PER_STEP * max(max_steps, _FEWEST_STEPS)
        self.due, self.checked, self.stalled = time.monotonic() + INTERVAL, time.thread_time(), 0.0
        self.state: tuple[int, int, int] | None = None

    def check(self) -> None:
        if (now := time.monotonic()) < self.due:
            return
        self.due, threads, memory = now + INTERVAL, self.machine.threads, self.machine.memory
        reached = sum(len(window.reached) for window in memory.windows.values()) + len(memory.reached_in_cluster)
        state = threads.started, int(threads.alive_in_slot.sum()), reached
        before, self.checked = self.checked, time.thread_time()
        self.stalled = self.stalled + min(self.checked - before, _LONGEST_GAP) if state == self.state else 0.0
        self.state = state
        if self.stalled > self.patience:
            headline = f"for {self.patience:.0f} s no thread has ended or reached new memory, so a loop seems endless"
            raise census(self.machine, headline, endless_remedy(self.machine))

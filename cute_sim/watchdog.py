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


class Watchdog:
    def __init__(self, machine: Machine, max_steps: int) -> None:
        self.machine, self.patience = machine, SECONDS_PER_STEP * max(max_steps, _FEWEST_STEPS)
        self.due, self.since = time.monotonic() + INTERVAL, 0.0
        self.state: tuple[int, int, int] | None = None

    def check(self) -> None:
        if (now := time.monotonic()) < self.due:
            return
        self.due, threads, memory = now + INTERVAL, self.machine.threads, self.machine.memory
        reached = sum(len(window.reached) for window in memory.windows.values()) + len(memory.reached_in_cluster)
        state = threads.started, int(threads.alive_in_slot.sum()), reached
        if state != self.state:
            self.state, self.since = state, time.thread_time()
        elif time.thread_time() - self.since > self.patience:
            headline = f"for {self.patience:.0f} s no thread has ended or reached new memory, so a loop seems endless"
            raise census(self.machine, headline, endless_remedy(self.machine))

"""One line on the terminal, for a run that takes a while."""

from __future__ import annotations

import sys
import time

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2


class Progress:
    def __init__(self, entry: str, blocks: int) -> None:
        self.entry, self.blocks = entry, blocks
        self.start = time.monotonic()
        self.due = self.start + QUIET_SECONDS
        self.width = 0

    def update(self, blocks_done: int, instructions: int) -> None:
        now = time.monotonic()
        if now >= self.due and sys.stderr is not None and sys.stderr.isatty():
            self.due = now + _REFRESH_SECONDS
            done = f"{blocks_done:,} of {self.blocks:,} blocks, {instructions:,} instructions"
            self._show(f"simulating {self.entry}: {done}, {now - self.start:.0f} s")

    def clear(self) -> None:
        if self.width:
            self._show("")

    def _show(self, line: str) -> None:
        print(line.ljust(self.width), end="\r", file=sys.stderr, flush=True)
        self.width = len(line)

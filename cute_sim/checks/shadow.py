"""Who last touched each cell of a memory. Cells start at 16 bytes, and split when a narrower access comes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import numpy as np

from ..program import Array
from .clocks import TIME_SHIFT

_LOG_ENTRIES = 1 << 21
_ENTRIES_PER_BATCH = 64  # what a batch costs beyond its length


def spread(starts: Array, count: int) -> Array:
    runs: Array = starts[:, None] + np.arange(count)
    return runs.ravel()


class Visits:
    """Accesses that do not conflict with each other, such as reads, since each cell was last written.

    Each cell keeps its first and last visitor. Those in between are in a log of bounded length.
    """

    def __init__(self, cells: int) -> None:
        self.first: Array = np.zeros(cells, np.int64)
        self.last: Array = np.zeros(cells, np.int64)
        self.log: deque[tuple[int, Array, Array]] = deque()
        self.entries = 0

    def add(self, time: int, cells: Array, epochs: Array) -> None:
        fresh = self.first[cells] == 0
        self.last[cells] = epochs
        if fresh.any():
            self.first[cells[fresh]] = epochs[fresh]
            crowded = fresh & (self.last[cells] != epochs)
            self.first[cells[crowded]] = epochs[crowded]
        self.log.append((time, cells, epochs))
        self.entries += len(cells) + _ENTRIES_PER_BATCH
        while self.entries > _LOG_ENTRIES and len(self.log) > 1:
            self.entries -= len(self.log.popleft()[1]) + _ENTRIES_PER_BATCH

    def of(self, cells: Array, scratch: Array) -> Iterator[tuple[Array, Array]]:
        """Batches of positions in `cells`, with the epochs that visited them. `scratch` holds a zero for each cell."""
        first = self.first[cells]
        visited = np.flatnonzero(first)
        if not len(visited):
            return
        first, last = first[visited], self.last[cells[visited]]
        yield visited, last
        several = first != last
        if not several.any():
            return
        visited, first = visited[several], first[several]
        yield visited, first
        start, end = int(first.min()) >> TIME_SHIFT, int(last.max()) >> TIME_SHIFT
        scratch[cells[visited]] = visited + 1
        found_positions, found_epochs = [], []
        for time, logged, epochs in reversed(self.log):
            if time < start:
                break
            if time <= end and (positions := scratch.take(logged)).any():
                hit = np.flatnonzero(positions)
                found_positions.append(positions[hit] - 1)
                found_epochs.append(epochs[hit])
        scratch[cells[visited]] = 0
        if found_positions:
            positions, epochs = np.concatenate(found_positions), np.concatenate(found_epochs)
            current = epochs >> TIME_SHIFT >= self.first[cells[positions]] >> TIME_SHIFT
            yield positions[current], epochs[current]

    def split(self, parts: int) -> None:
        self.first, self.last = np.repeat(self.first, parts), np.repeat(self.last, parts)
        self.log = deque((time, spread(cells * parts, parts), np.repeat(by, parts)) for time, cells, by in self.log)
        self.entries = sum(len(cells) + _ENTRIES_PER_BATCH for _, cells, _ in self.log)


class Shadow:
    def __init__(self, size: int) -> None:
        self.cell_bytes = 16
        self.written: Array = np.zeros(size // 16, np.int64)
        self.scratch: Array = np.zeros(size // 16, np.int32)
        self.visits: dict[str, Visits] = {}

    def cells(self, offsets: Array, size: int) -> Array:
        """The cells of aligned accesses of `size` bytes, access by access."""
        if size < self.cell_bytes:
            parts, self.cell_bytes = self.cell_bytes // size, size
            count = len(self.written) * parts
            self.written = np.repeat(self.written, parts) if self.written.any() else np.zeros(count, np.int64)
            self.scratch = np.zeros(count, np.int32)
            for visits in self.visits.values():
                visits.split(parts)
        starts = offsets >> (self.cell_bytes.bit_length() - 1)
        return starts if size == self.cell_bytes else spread(starts, size // self.cell_bytes)

    def visit(self, kind: str, time: int, cells: Array, epochs: Array) -> None:
        if kind not in self.visits:
            self.visits[kind] = Visits(len(self.written))
        self.visits[kind].add(time, cells, epochs)

    def write(self, cells: Array | slice, epochs: Array | int) -> None:
        self.written[cells] = epochs
        for visits in self.visits.values():
            visits.first[cells] = 0

    def forget(self, start: int, end: int) -> None:
        self.write(slice(start // self.cell_bytes, end // self.cell_bytes), 0)

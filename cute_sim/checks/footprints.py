"""What a launch has read and written, kept for as long as a dependent launch could overlap it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..memory import Memory, Region
from ..program import Array, Program
from .clocks import TIME_SHIFT


class Footprint(NamedTuple):
    """One launch's reads, or its writes, of one allocation, as runs of bytes."""

    kernel: str
    program: Program
    owner: weakref.ref[Any]
    edges: Array  # the address on the host at which each run starts, and the end of the last
    statements: Array  # of each run, or -1 for one that was not touched
    left: Array | None  # for writes, the bytes as the launch left them

    def overlaps(self, region: Region) -> bool:
        start = region.data.ctypes.data
        return bool(self.edges[0] < start + len(region.data) and start < self.edges[-1])

    def statements_at(self, addresses: Array) -> Array:
        runs = np.searchsorted(self.edges, addresses, "right") - 1
        return np.where((runs >= 0) & (runs < len(self.statements)), self.statements.take(runs, mode="clip"), -1)

    def is_changed(self, region: Region) -> bool:
        """Whether something else has written over the launch's results, and so must have waited for it."""
        if self.left is None:
            return False
        start, first = region.data.ctypes.data, int(self.edges[0])
        low, high = max(start, first), min(start + len(region.data), int(self.edges[-1]))
        differing = np.flatnonzero(region.data[low - start : high - start] != self.left[low - first : high - first])
        return bool((self.statements_at(low + differing) >= 0).any())


def _owner(holder: Any) -> Any:
    """The object whose end frees an array's memory. A buffer made from an address may name it as its `owner`."""
    while True:
        link = {np.ndarray: "base", memoryview: "obj"}.get(
            np.ndarray if isinstance(holder, np.ndarray) else type(holder)
        )
        if (inner := getattr(holder, link or "owner", None)) is None:
            return holder
        holder = inner


def footprints(kernel: str, program: Program, memory: Memory, statement_at: list[int]) -> Iterator[Footprint]:
    touched = {window.region: window for window in memory.windows.values() if "shadow" in vars(window.region)}
    statements = np.array([-1, *statement_at[1:]], np.int32)
    for region, window in touched.items():
        try:
            owner = weakref.ref(_owner(window.array))
        except TypeError:  # nothing tells when this memory passes to another array
            continue
        shadow = region.shadow
        for kind, epochs in (("write", shadow.written), *((kind, each.first) for kind, each in shadow.visits.items())):
            if not epochs.any():
                continue
            times = epochs.view(np.int32)[1::2]  # with a few bits of the cluster's number
            starts = np.append(0, np.flatnonzero(times[1:] != times[:-1]) + 1)
            edges = region.data.ctypes.data + shadow.cell_bytes * np.append(starts, len(epochs))
            left = region.data.copy() if "write" in kind else None
            yield Footprint(kernel, program, owner, edges, statements[epochs[starts] >> TIME_SHIFT], left)


class _Stream(threading.local):
    """Each thread of the host launches into a stream of its own."""

    def __init__(self) -> None:
        self.running: list[Footprint] = []


stream = _Stream()


def synchronize() -> None:
    """Says that the host has waited for all earlier launches, so that no dependent launch can overlap them."""
    stream.running = []

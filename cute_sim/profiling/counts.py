"""What the profiler has counted, as plain data."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

Role = Literal["waits", "arrives", "copies", "commits"]


def printable(text: str) -> str:
    """A user's text, with what a terminal would act on as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Line(NamedTuple):
    """A line of source. With an empty `file` it is a line of the PTX, which names no source there."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{printable(PurePath(self.file).name)}:{self.number}" if self.file else f"PTX line {self.number}"


class Site(NamedTuple):
    """One kind of instruction on one line. `width` is the bytes that each lane moves."""

    line: Line
    operation: str
    width: int = 0


@dataclass
class Counts:
    instructions: int = 0  # of PTX, one for each warp
    bytes: int = 0  # that lanes move
    sectors: int = 0  # of global memory
    used_sectors: int = 0  # the fewest that would hold those bytes
    wavefronts: int = 0  # of shared memory
    conflicts: int = 0  # the wavefronts that bank conflicts add
    tma_bytes: int = 0  # that TMA and bulk copies move from or to global memory
    async_shared_bytes: int = 0  # of shared memory, that those copies, wgmma and tcgen05 touch
    flops: int = 0  # of MMAs, two for each product

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


def total(counts: Iterable[Counts]) -> Counts:
    return sum(counts, Counts())


@dataclass
class SharedUse:
    """How one allocation is accessed. A phase is a width, and each lane's offset as int32, or -1 if it is idle."""

    phases: set[tuple[int, bytes]] = field(default_factory=set)
    is_complete: bool = True  # false once there are too many phases to keep
    is_asynchronous: bool = False  # whether TMA or an MMA's descriptor reaches it
    conflicts: set[Line] = field(default_factory=set)


@dataclass
class BarrierUse:
    """How often each warp of a block has used a barrier in each role, and from which lines."""

    counts: Counter[tuple[Role, int]] = field(default_factory=Counter)
    lines: set[tuple[Role, Line]] = field(default_factory=set)


class Spills(NamedTuple):
    """The bytes that the machine code's spill instructions store and load in one thread, each counted once."""

    stored: int = 0
    loaded: int = 0


@dataclass
class KernelProfile:
    """All the launches of one kernel. `spills` and `advice` need more than the PTX, and so are filled from outside."""

    name: str
    entry: str
    ptx: str = field(repr=False)
    launches: int = 0
    sites: defaultdict[Site, Counts] = field(default_factory=lambda: defaultdict(Counts))
    shared: defaultdict[tuple[str, int], SharedUse] = field(default_factory=lambda: defaultdict(SharedUse))
    barriers: defaultdict[str, BarrierUse] = field(default_factory=lambda: defaultdict(BarrierUse))
    allocations: list[dict[str, Any]] = field(default_factory=list)  # what the compiler says of shared memory
    spills: dict[Line, Spills] | None = None
    advice: dict[str, tuple[Line, ...]] = field(default_factory=dict)

    def total(self, operation: str = "") -> Counts:
        """Over the operations that start so."""
        return total(counts for site, counts in self.sites.items() if site.operation.startswith(operation))

    def to_json(self) -> dict[str, object]:
        def place(line: Line) -> dict[str, object]:
            return {"file": line.file or None, "line": line.number}

        spills = self.spills and [{**place(line), **each._asdict()} for line, each in sorted(self.spills.items())]
        return {
            "kernel": self.name,
            "launches": self.launches,
            "total": dataclasses.asdict(self.total()),
            "sites": [
                {**place(site.line), "operation": site.operation, "width": site.width, **dataclasses.asdict(counts)}
                for site, counts in sorted(self.sites.items())
            ],
            "barriers": [
                {"barrier": name, "role": role, "warp": warp, "count": count}
                for name, use in self.barriers.items()
                for (role, warp), count in sorted(use.counts.items())
            ],
            "spills": None if self.spills is None else spills or [],
            "advice": list(self.advice),
        }

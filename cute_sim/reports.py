"""Puts faults into words, in the terms of the kernel's source."""

from __future__ import annotations

import linecache
from pathlib import PurePath

import numpy as np

from .errors import Fault, SimulationError
from .machine import Machine
from .program import Array, Program
from .threads import split_by

_MOST_ENTRIES = 12


def located(program: Program, pc: int, sentence: str) -> str:
    """`sentence` after the statement's place, then its lines of source and of PTX."""
    statement = program.statements[pc]
    sources = [(program.files[file], line) for file, line in statement.sources if file in program.files]
    ptx = statement.text if len(statement.text) <= 150 else f"{statement.text[:100]} ... {statement.text[-45:]}"
    if not sources:
        return f"PTX line {statement.line}: {sentence}\n    {ptx}"
    places = [f"{PurePath(path).name}:{line}".encode(errors="backslashreplace").decode() for path, line in sources]
    lines = [linecache.getline(*sources[0]).strip(), *(f"called from {place}" for place in places[1:])]
    return "\n    ".join([f"{places[0]}: {sentence}", *filter(None, lines), f"PTX line {statement.line}: {ptx}"])


def report(machine: Machine, pc: int, fault: Fault) -> SimulationError:
    who = "" if fault.thread is None else f"{machine.threads.name(fault.thread)} "
    parts = [located(machine.program, pc, who + fault.what)]
    if fault.other is not None:
        parts.append(located(machine.program, *fault.other))
    return SimulationError(fault.kind, "\n  ".join(filter(None, [*parts, fault.remedy])))


def census(machine: Machine, headline: str, remedy: str = "", kind: str = "deadlock") -> SimulationError:
    """Says where every live thread is, and what it waits for."""
    found: dict[tuple[int, int, str], list[Array]] = {}
    stands = [(pc, ids, f"waiting for {why.describe()}") for why, waits in machine.blocked.items() for pc, ids in waits]
    stands += [(max(pc - 1, 0), group.ids, "spinning") for pc, group in machine.resting]
    stands += [(pc, group.ids, "running") for pc, groups in machine.ready.items() for group in groups]
    for pc, ids, state in stands:
        for slot, part in split_by(machine.threads.slot[ids]):
            found.setdefault((slot, pc, state), []).append(ids[part])
    entries = [
        located(machine.program, pc, f"{machine.threads.names(np.concatenate(found[slot, pc, state]))}: {state}")
        for slot, pc, state in sorted(found)[:_MOST_ENTRIES]
    ]
    if len(found) > _MOST_ENTRIES:
        entries.append(f"and {len(found) - _MOST_ENTRIES} more groups of threads")
    return SimulationError(kind, "\n  ".join(filter(None, [headline, *entries, remedy])))

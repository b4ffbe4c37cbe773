"""Puts faults into words, in the terms of the kernel's source."""

from __future__ import annotations

import itertools
import linecache
import re
from pathlib import PurePath

import numpy as np

from .errors import Fault, SimulationError
from .machine import Machine
from .program import Array, Program
from .threads import split_by

_MOST_ENTRIES = 12
_IN_FRAMEWORK = re.compile(r"-packages[/\\](triton|nvidia_cutlass_dsl|cutlass)[/\\]")


def sources_of(program: Program, pc: int) -> list[tuple[str, int]]:
    """From the user's innermost line outwards, if the statement has one."""
    sources = [(program.files[file], line) for file, line in program.statements[pc].sources if file in program.files]
    return list(itertools.dropwhile(lambda source: _IN_FRAMEWORK.search(source[0]), sources)) or sources


def places_of(program: Program, pc: int) -> list[str]:
    """The statement's line of source, then those of the calls that led to it."""
    places = [f"{PurePath(path).name}:{line}" for path, line in sources_of(program, pc)]
    printable = [place.encode(errors="backslashreplace").decode() for place in places]
    return printable or [f"PTX line {program.statements[pc].line}"]


def located(program: Program, pc: int, sentence: str) -> str:
    """`sentence` after the statement's place, then its lines of source and of PTX."""
    statement, sources, places = program.statements[pc], sources_of(program, pc), places_of(program, pc)
    ptx = statement.text if len(statement.text) <= 150 else f"{statement.text[:100]} ... {statement.text[-45:]}"
    if not sources:
        return f"{places[0]}: {sentence}\n    {ptx}"
    lines = [linecache.getline(*sources[0]).strip(), *(f"called from {place}" for place in places[1:])]
    return "\n    ".join([f"{places[0]}: {sentence}", *filter(None, lines), f"PTX line {statement.line}: {ptx}"])


def report(machine: Machine, pc: int, fault: Fault) -> SimulationError:
    who = "" if fault.thread is None else f"{machine.threads.name(fault.thread)} "
    sides = [(pc, who + fault.what), *filter(None, [fault.other])]
    message = "\n  ".join(filter(None, [*(located(machine.program, *side) for side in sides), fault.remedy]))
    places = dict.fromkeys(place for at, _ in sides for place in places_of(machine.program, at))
    sources = dict.fromkeys(source for at, _ in sides for source in sources_of(machine.program, at))
    return SimulationError(fault.kind, message, fault.rule, tuple(places), tuple(sources))


def unstarted(machine: Machine) -> str:
    """For a hang in which threads may be waiting for another block."""
    threads = machine.threads
    waiting = (threads.cluster_count - threads.started) * threads.cluster_size
    resident = f"only {threads.slots} are resident. The option `multiprocessors` sets how many."
    return f"{waiting} more blocks cannot start until these exit: {resident}" if waiting else ""


def endless_remedy(machine: Machine) -> str:
    remedy = "If the loop does end, pass a larger `max_steps` (to cute-sim, `--max-steps`)."
    return f"{remedy} {unstarted(machine) if machine.polls else ''}".rstrip()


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
    places = dict.fromkeys(places_of(machine.program, pc)[0] for _, pc, _ in sorted(found))
    sources = dict.fromkeys(source for _, pc, _ in sorted(found) for source in sources_of(machine.program, pc)[:1])
    message = "\n  ".join(filter(None, [headline, *entries, remedy]))
    return SimulationError(kind, message, places=tuple(places), sources=tuple(sources))

"""Excuses a racing read of global memory whose value is never used.

Triton gives a tensor that is smaller than its block to several threads at once. All of them load it and compute, and
one stores. So `store(p, load(p) + 1)` has loads that race with the store, and whose values go nowhere. A strict run
reports them, and has no such watch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import Fault
from ..machine import Machine, Step
from ..program import WARP, Array, Program, Register, registers_in
from ..threads import Group, split_by
from .speculation import ARITHMETIC

_PASSES_ON = {*ARITHMETIC, "setp", "ld"}


class _Uses(NamedTuple):
    statements: list[int]
    is_shuffled: bool


def _guarded_uses(program: Program) -> dict[int, _Uses]:
    """The loads whose values, and all that is computed from them, only reach statements with a guard."""
    statements = program.statements
    loads = [pc for pc, each in enumerate(statements) if each.opcode.startswith("ld.global")]
    own = {pc: 1 << bit for bit, pc in enumerate(loads)}
    origins: dict[Register, int] = {}  # a bit for each load that a register may depend on

    def origins_of(operand: object) -> int:
        found = 0
        for register in registers_in(operand):
            found |= origins.get(register, 0)
        return found

    before = None
    while loads and origins != before:
        before = dict(origins)
        for pc, each in enumerate(statements):
            if each.name in _PASSES_ON and (found := own.get(pc, 0) | origins_of((each.operands[1:], each.guard))):
                for register in registers_in(each.operands[0]):
                    origins[register] = origins.get(register, 0) | found
    always_used, shuffled, guarded = 0, 0, {}
    for pc, each in enumerate(statements if loads else ()):
        if each.name == "shfl":
            shuffled |= origins_of(each.operands[1:])
        elif each.name not in _PASSES_ON:
            guarded[pc] = origins_of(each.operands)
            always_used |= origins_of(each.guard) | guarded[pc] * (each.guard is None)
    return {
        load: _Uses([pc for pc, found in guarded.items() if found & bit], bool(shuffled & bit))
        for load, bit in own.items()
        if not always_used & bit
    }


class _Doubt(NamedTuple):
    """Races of one load that count once their `readers` use it. With `by_warp`, a use by any lane does."""

    load: int
    readers: Array
    by_warp: Array
    report: Callable[[int], None]


class Replicas:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.uses = machine, _guarded_uses(machine.program)
        statements = {pc for uses in self.uses.values() for pc in uses.statements}
        self.executed = {pc: np.zeros(machine.threads.count, np.bool_) for pc in statements}
        self.doubts: dict[tuple[int, int, bytes], _Doubt] = {}
        machine.races.set_aside = self.set_aside

    def _is_used(self, load: int, readers: Array, by_warp: Array) -> Array:
        used = np.zeros(self.machine.threads.count, np.bool_)
        for pc in self.uses[load].statements:
            used |= self.executed[pc]
        return np.where(by_warp, used.reshape(-1, WARP)[readers // WARP].any(axis=1), used[readers])

    def set_aside(self, loads: Array, readers: Array, writers: Array, fault: Callable[[int], Fault]) -> Array:
        """Takes races within a block, and says which are of a read that has not been used. Those wait for a use."""
        aside, now = np.zeros(len(loads), np.bool_), self.machine.reporter.current()
        for load, part in split_by(loads):
            if load in self.uses:
                positions = np.arange(len(loads))[part]
                by_warp = (readers[part] // WARP != writers[part] // WARP) & self.uses[load].is_shuffled
                aside[part] = ~self._is_used(load, readers[part], by_warp)

                def report(index: int, positions: Array = positions) -> None:
                    self.machine.report(fault(int(positions[index])), now)

                doubt = _Doubt(load, readers[part], by_warp, report)
                self.doubts.setdefault((load, now, doubt.readers.tobytes() + by_warp.tobytes()), doubt)
        return aside

    def watch(self, pc: int, step: Step) -> Step:
        if pc not in self.executed:
            return step
        executed = self.executed[pc]

        def watched(group: Group) -> bool | None:
            if not executed[group.at].all():
                executed[group.at] = True
                for doubt in list(self.doubts.values()):
                    for index in np.flatnonzero(self._is_used(*doubt[:3]))[:1]:
                        doubt.report(int(index))
            return step(group)

        return watched

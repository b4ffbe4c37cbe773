"""Follows what was loaded from unwritten tensor memory, and reports it only if it is used.

Triton's software pipeliner runs a loop's first stages even when the loop has no trips: it loads an accumulator that no
MMA has written, computes with it, and discards the result. A strict run reports the load itself, and has no such watch.
"""

from __future__ import annotations

import numpy as np

from ..errors import Fault
from ..machine import Machine, Step
from ..program import WARP, Address, Array, Register, registers_in
from ..threads import Group

_UNWRITTEN_WORD = 0xFFFFFFFF
# Instructions whose only effect is a result that depends on their operands. Any other uses what it reads.
ARITHMETIC = {"mov", "cvt", "selp", "shfl", "add", "sub", "mul", "mad", "fma", "div", "neg", "abs", "min", "max"}
ARITHMETIC |= {"ex2", "lg2", "rcp", "sqrt", "rsqrt", "tanh", "and", "or", "xor", "not", "shl", "shr", "prmt"}


class Speculation:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.loads: list[tuple[int, Fault]] = []
        self.origins: dict[Register, Array] = {}  # for each thread, 0 or the load's place in `loads`, from 1

    def _mark(self, register: Register, group: Group, origins: Array | int) -> None:
        if register not in self.origins and np.any(origins):
            self.origins[register] = np.zeros(self.machine.threads.count, np.int32)
        if register in self.origins:
            self.origins[register][group.at] = origins

    def _origins(self, operand: object, group: Group) -> Array:
        found = np.zeros(group.size, np.int32)
        for register in registers_in(operand):
            if register in self.origins:
                np.maximum(found, self.origins[register][group.at], out=found)
        return found

    def _follow(self, pc: int, group: Group, results: list[Register], sources: tuple[object, ...]) -> None:
        name, origins = self.machine.program.statements[pc].name, self._origins(sources, group)
        if name == "selp" and isinstance(sources[2], Register):
            first = self.machine.registers[1][sources[2].index][group.at]
            origins = np.where(first, self._origins(sources[0], group), self._origins(sources[1], group))
        elif name == "shfl":
            of_warp = np.zeros(self.machine.threads.count // WARP, np.int32)
            np.maximum.at(of_warp, group.ids // WARP, origins)
            origins = of_warp[group.ids // WARP]
        elif name not in ARITHMETIC and origins.any():
            load, fault = self.loads[origins.max() - 1]
            self.machine.report(Fault(fault.kind, fault.what, fault.thread, (pc, "its value is used here")), load)
            origins[:] = 0
        for register in results:
            self._mark(register, group, origins)

    def watch(self, pc: int, step: Step) -> Step:
        machine, races = self.machine, self.machine.races
        statement = machine.program.statements[pc]
        has_result = bool(statement.operands) and not isinstance(statement.operands[0], Address)
        results, sources = list(registers_in(statement.operands[:has_result])), statement.operands[has_result:]

        def followed(group: Group) -> bool | None:
            if self.origins:
                self._follow(pc, group, results, sources)
            return step(group)

        def loaded(group: Group) -> bool | None:
            waiting, races.uninitialized = races.uninitialized, {}
            try:
                outcome = followed(group)
            finally:
                found, races.uninitialized = races.uninitialized, waiting
            if found:
                self.loads.append(found.popitem())
                for register in results:
                    is_unwritten = machine.registers[32][register.index][group.at] == _UNWRITTEN_WORD
                    self._mark(register, group, is_unwritten * len(self.loads))
            return outcome

        return loaded if statement.opcode.startswith("tcgen05.ld") else followed

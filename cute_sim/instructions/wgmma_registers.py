"""Checks that nothing touches the registers of a wgmma in flight, and that a wgmma.fence precedes their use.

A plain `mov` is no access, since ptxas coalesces it away: its destination takes over the state of its source.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..errors import Fault
from ..machine import Machine, Step
from ..program import Address, Register, Statement, registers_in
from ..threads import Group
from .wgmma import Warpgroups

_SUMMING, _SUPPLYING, _TOUCHED = range(3)  # when a wgmma last wrote it, a wgmma last read it, and a thread last used it


def _is_mma(statement: Statement) -> bool:
    return statement.opcode.startswith("wgmma.mma_async")


def _is_copy(statement: Statement) -> bool:
    return statement.name == "mov" and all(isinstance(operand, Register) for operand in statement.operands)


def _a_fragment(statement: Statement) -> tuple[Register, ...]:
    return tuple(registers_in(statement.operands[1])) if isinstance(statement.operands[1], tuple) else ()


class WgmmaRegisters:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.unit = machine, machine.unit(Warpgroups)
        mmas = list(filter(_is_mma, machine.program.statements))
        self.operands = {register for mma in mmas for register in (*registers_in(mma.operands[0]), *_a_fragment(mma))}
        copies = [statement.operands for statement in machine.program.statements if _is_copy(statement)]
        watched = set(self.operands)
        while more := {into for into, out_of in copies if out_of in watched} - watched:
            watched |= more
        self.row = {
            register: row for row, register in enumerate(sorted(watched, key=lambda each: (each.bits, each.index)))
        }
        self.times = np.zeros((3, len(watched), machine.threads.count), np.int32)

    def _rows(self, registers: Iterable[Register]) -> list[int]:
        return [self.row[register] for register in registers if register in self.row]

    def watch(self, pc: int, step: Step) -> Step:
        statement = self.machine.program.statements[pc]
        operands = statement.operands
        if _is_mma(statement):
            return self._watch_mma(pc, step, self._rows(registers_in(operands[0])), self._rows(_a_fragment(statement)))
        has_result = bool(operands) and not isinstance(operands[0], Address)
        results = list(registers_in(operands[:has_result]))
        written, read = self._rows(results), self._rows(registers_in(operands[has_result:]))
        if not (written or read):
            return step
        if _is_copy(statement) or (statement.name == "mov" and not read):
            return self._watch_move(step, written, read)
        overwritten = self._rows(register for register in results if register in self.operands)
        clocks, times = self.machine.clocks, self.times

        def watched(group: Group) -> bool | None:
            for row in read:
                self._require_retired(group, _SUMMING, row, "reads an accumulator")
            for row in overwritten:
                self._require_retired(group, _SUMMING, row, "overwrites an accumulator")
                self._require_retired(group, _SUPPLYING, row, "overwrites a register of A")
            now = clocks.tick(pc)
            for row in written:
                times[:_TOUCHED, row, group.at] = 0
            for row in (*written, *read):
                times[_TOUCHED, row, group.at] = now
            return step(group)

        return watched

    def _watch_move(self, step: Step, written: list[int], read: list[int]) -> Step:
        def watched(group: Group) -> bool | None:
            for row in written:
                self.times[:, row, group.at] = self.times[:, read[0], group.at] if read else 0
            return step(group)

        return watched

    def _require_retired(self, group: Group, state: int, row: int, does: str) -> None:
        times = self.times[state, row][group.at]
        late = times > self.unit.retired[group.at]
        if late.any():
            bad = int(np.argmax(late))
            other = self.machine.clocks.statement_at[times[bad]], "this MMA may still be using it"
            remedy = "Commit, and wait for its group (wgmma.wait_group) first."
            self.machine.report(Fault("race", does, int(group.ids[bad]), other, remedy))

    def _watch_mma(self, pc: int, step: Step, sums: list[int], a: list[int]) -> Step:
        clocks, times = self.machine.clocks, self.times
        rows = np.array([*sums, *a])
        is_run = not a and rows.max() - rows.min() + 1 == len(set(sums))  # then no index is needed, which is faster
        run = slice(rows.min(), rows.max() + 1)

        def watched(group: Group) -> bool | None:
            index = rows if isinstance(group.at, slice) else rows[:, None]
            touched = times[_TOUCHED][run if is_run else index, group.at].max(axis=0)
            unfenced = touched >= self.unit.fenced[group.at]
            if unfenced.any():
                bad = int(np.argmax(unfenced))
                other = (clocks.statement_at[touched[bad]], "this used its registers") if touched[bad] else None
                what = "starts an MMA with no wgmma.fence before it"
                self.machine.report(Fault("race", what, int(group.ids[bad]), other, rule="wgmma-fence"))
            for row in a:
                self._require_retired(group, _SUMMING, row, "takes A from an accumulator")
            now = clocks.tick(pc)
            times[_SUMMING][run if is_run else index[: len(sums)], group.at] = now
            times[_SUPPLYING][index[len(sums) :], group.at] = now
            return step(group)

        return watched

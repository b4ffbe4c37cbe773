"""Chooses who runs next. All the threads at one statement execute it together, across warps and blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .checks.replicas import Replicas
from .checks.speculation import Speculation
from .decoding import decode
from .errors import Fault, SimulationError
from .instructions.mbarriers import Mbarrier
from .instructions.tmem_registers import TmemRegisters
from .instructions.wgmma_registers import WgmmaRegisters
from .machine import Machine, Step
from .program import WARP, Array, Negated
from .rendezvous import Rendezvous
from .reports import census, endless_remedy, report, unstarted
from .threads import Group
from .watchdog import Watchdog

_PATIENCE = 64  # rounds in which every thread retries its wait and nothing changes, before that is a deadlock
_HOLD_BACK_CHANCE = 0.25
_TURNS_BETWEEN_CHECKS = 64


class Scheduler:
    def __init__(self, machine: Machine, max_steps: int, on_progress: Callable[[int, int], None]) -> None:
        self.machine, self.max_steps, self.on_progress = machine, max_steps, on_progress
        self.steps: list[tuple[Step, Array | None, bool] | None] = [None] * len(machine.program.statements)
        self.executed = np.zeros(machine.threads.count, np.int64)
        self.watchers: list[WgmmaRegisters | TmemRegisters | Speculation | Replicas] = [
            watcher(machine)
            for family, watcher in (("wgmma", WgmmaRegisters), ("tcgen05.ld", TmemRegisters))
            if machine.check and machine.program.uses(family)
        ]
        if machine.check and not machine.reporter.findings.strict:
            self.watchers.append(Replicas(machine))
            if machine.program.uses("tcgen05.ld"):
                self.watchers.append(Speculation(machine))
        self.pc = self.instructions = self.stalled = self.seen_progress = self.rounds = 0
        self.polled = b""  # the registers of the threads that poll memory, when last looked at
        machine.reporter.word, machine.reporter.current = functools.partial(report, machine), lambda: self.pc

    def run(self) -> None:
        machine = self.machine
        try:
            self._run()
        except (Fault, SimulationError) as error:
            if error.kind != "race":
                self._report_unwritten()
            raise (report(machine, self.pc, error) if isinstance(error, Fault) else error) from None

    def _report_unwritten(self) -> None:
        races = self.machine.races
        waiting, races.uninitialized = races.uninitialized, {}
        for pc, fault in waiting.items():
            try:
                races.report(fault, pc)
            except SimulationError as error:
                raise error from None

    def _run(self) -> None:
        machine, turns, watchdog = self.machine, 0, Watchdog(self.machine, self.max_steps)
        ready, rank = machine.ready, machine.flow.rank.__getitem__
        while ready or self._revive():
            if not ready:
                continue
            turns += 1
            watchdog.check()
            if turns % _TURNS_BETWEEN_CHECKS == 0:
                self._check_limit()
            pc = min(ready, key=rank)
            groups = ready.pop(pc)
            group = groups[0] if len(groups) == 1 else Group(np.sort(np.concatenate([each.ids for each in groups])))
            self._advance(pc, self._hold_back(pc, group) if machine.seed and not machine.timing_out else group)

    def _hold_back(self, pc: int, group: Group) -> Group:
        """Now and then some warps fall behind."""
        machine = self.machine
        if group.size > WARP and not self.stalled and machine.random.random() < _HOLD_BACK_CHANCE:
            late = (machine.random.random(machine.threads.count // WARP) < 0.5)[group.ids // WARP]
            if late.any() and not late.all():
                machine.resting.append((pc, Group(group.ids[late])))
                return Group(group.ids[~late])
        return group

    def _prepare(self, pc: int) -> tuple[Step, Array | None, bool]:
        machine = self.machine
        step, guard = decode(machine, pc), machine.program.statements[pc].guard
        for watcher in self.watchers:
            step = watcher.watch(pc, step)
        if machine.profiler:
            step = machine.profiler.watch(pc, step)
        predicate = guard.predicate if isinstance(guard, Negated) else guard
        row = None if predicate is None else machine.registers[1][predicate.index]
        prepared = self.steps[pc] = step, row, isinstance(guard, Negated)
        return prepared

    def _advance(self, start: int, group: Group) -> None:
        """Runs straight-line code, until the group branches, waits, or comes to where others may join it."""
        machine, steps, pc = self.machine, self.steps, start
        ready, is_join = machine.ready, machine.flow.is_join
        while True:
            self.pc = pc
            step, guard, negated = steps[pc] or self._prepare(pc)
            pc += 1
            if guard is None:
                if step(group):
                    break
            else:
                taken = ~guard[group.at] if negated else guard[group.at]
                count = np.count_nonzero(taken)
                if count == group.size:
                    if step(group):
                        break
                elif count:
                    skipping = group.ids[~taken]
                    if step(Group(group.ids[taken])):
                        machine.last_statement[skipping] = pc - 1
                        machine.resume(pc, skipping)
                        break
            if is_join[pc] or pc in ready:
                machine.last_statement[group.at] = pc - 1
                machine.resume(pc, group)
                break
        self.executed[group.at] += pc - start
        self.instructions += (pc - start) * group.size

    def _check_limit(self) -> None:
        threads = self.machine.threads
        running = int(np.count_nonzero(threads.alive_in_slot))
        self.on_progress(threads.started * threads.cluster_size - running, self.instructions)
        if self.executed.max() > self.max_steps:
            headline = f"a thread has executed more than {self.max_steps:,} instructions, which is the step limit"
            raise census(self.machine, headline, endless_remedy(self.machine))

    def _revive(self) -> bool:
        """No thread can run: ends asynchronous work, starts blocks or retries waits. False when the grid is done."""
        machine = self.machine
        machine.timing_out = False
        if machine.in_flight:
            self._finish_some()
        else:
            self.stalled = self.stalled + 1 if machine.progress == self.seen_progress else 0
            self.seen_progress = machine.progress
            self.rounds += 1
            is_idle = not machine.resting or self.stalled > 2
            # A loop that stores as it spins never looks stalled, and may yet wait for a later block.
            if (is_idle or self.rounds % _PATIENCE == 0) and self._start_blocks():
                return True
            if is_idle:
                if not machine.threads.alive.any():
                    return False
                self._time_out()
        resting, machine.resting = machine.resting, []
        for pc, group in resting:
            machine.resume(pc, group)
        return True

    def _time_out(self) -> None:
        """A wait on an mbarrier may give up, and its thread may then do something useful."""
        machine = self.machine
        mbarriers = [blocker for blocker in machine.blocked if isinstance(blocker, Mbarrier)]
        if (self.stalled > _PATIENCE and not self._pollers_count()) or not (mbarriers or machine.resting):
            raise self._deadlock()
        machine.timing_out = True
        for mbarrier in mbarriers:
            mbarrier.time_out()

    def _pollers_count(self) -> bool:
        """Whether a loop that polls memory has changed a register since the last call, and so may give up."""
        machine, before = self.machine, self.polled
        statements = machine.program.statements
        pollers = [group.ids for pc, group in machine.resting if statements[pc - 1].name in ("ld", "atom")]
        self.polled = b"".join(rows[:, ids].tobytes() for ids in pollers for rows in machine.registers.values())
        return self.polled != before

    def _deadlock(self) -> SimulationError:
        machine = self.machine
        if machine.unit(Rendezvous).is_split():
            return census(machine, "part of a warp or warpgroup skips a collective instruction", kind="divergence")
        return census(machine, "no thread can go on", unstarted(machine) if machine.resting else "")

    def _finish_some(self) -> None:
        machine = self.machine
        work, machine.in_flight = machine.in_flight, []
        order = machine.shuffled(len(work)).tolist()
        chosen = order[: machine.random.integers(len(work)) + 1] if machine.seed else order
        done = [False] * len(work)
        for position in chosen:
            queue = work[position][0]
            earlier = [] if queue is None else [index for index in range(position) if work[index][0] == queue]
            for index in (*earlier, position):
                if not done[index]:
                    done[index] = True
                    _, self.pc, finish = work[index]
                    finish()
        machine.in_flight += [item for item, finished in zip(work, done, strict=True) if not finished]
        machine.progress += 1

    def _start_blocks(self) -> bool:
        machine, threads = self.machine, self.machine.threads
        free = threads.free_slots()
        if len(free):
            self._report_unwritten()
        free = free[: threads.cluster_count - threads.started]
        if not len(free):
            return False
        machine.clocks.retired[: threads.started] = True
        machine.clocks.retired[threads.serial[threads.alive]] = False
        ids = threads.start(free)
        self.executed[ids] = machine.last_statement[ids] = self.stalled = 0
        machine.clocks.start(ids)
        for first in free.tolist():
            for slot in range(first, first + threads.cluster_size):
                machine.memory.clear_shared(slot)
                machine.farewells[slot], machine.races.started_at[slot] = None, machine.clocks.now
        machine.polls.clear()
        machine.resume(0, ids)
        self._check_limit()
        return True

"""Holds threads at a collective instruction until the rest of their warp or warpgroup has come."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .errors import Fault
from .machine import Machine, Step, Unit
from .program import WARP, Array
from .threads import Group

FULL_MASK = 0xFFFFFFFF


@dataclass(frozen=True)
class Meeting:
    """`place` is a statement, or -1 for `bar.warp.sync`, at which lanes may meet from different statements."""

    place: int
    width: int

    def describe(self) -> str:
        return f"the rest of the {'warp' if self.width == WARP else 'warpgroup'}"


def lane_bits(flags: Array) -> Array:
    """For each warp, the mask of its lanes whose flag is set."""
    return np.packbits(flags, bitorder="little").view(np.uint32)


class Rendezvous(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.masks = np.zeros(machine.threads.count, np.uint32)

    def _meetings(self) -> list[Meeting]:
        return [blocker for blocker in self.machine.blocked if isinstance(blocker, Meeting)]

    def _team(self, ids: Array, width: int) -> Array:
        """The first thread of each thread's warp or warpgroup."""
        firsts: Array = ids - self.machine.threads.in_block[ids] % width
        return firsts

    def is_split(self) -> bool:
        """Whether a deadlock comes from a team whose threads wait at different collectives."""
        meetings = [(meeting, ids) for meeting in self._meetings() for _, ids in self.machine.blocked[meeting]]
        return any(
            first != second and np.isin(self._team(ids, first.width), self._team(others, first.width)).any()
            for first, ids in meetings
            for second, others in meetings
        )

    def threads_exited(self, ids: Array) -> None:
        machine = self.machine
        for meeting in self._meetings():
            if machine.check and meeting.place >= 0:
                for pc, waiting in machine.blocked[meeting]:
                    self._require_early_return(pc, waiting, ids)
            machine.unblock(meeting, 0)

    def _require_early_return(self, pc: int, waiting: Array, leaving: Array) -> None:
        """Lanes may return before a collective. They may not go round it, and do what follows it."""
        machine, flow = self.machine, self.machine.flow
        named = self.masks[waiting][:, None] >> np.arange(WARP) & 1
        awaited = (waiting[:, None] // WARP * WARP + np.arange(WARP))[named == 1]
        for thread in leaving[np.isin(leaving, awaited)][:1].tolist():
            last = int(machine.last_statement[thread])
            if flow.rank[last] > flow.rank[pc] and flow.leads_to(pc, last):
                mates = machine.threads.names(waiting[waiting // WARP == thread // WARP])
                other = pc, f"{mates}: waiting for it at this instruction"
                raise Fault("divergence", "exits, and has skipped a collective instruction", thread, other)

    def collective(self, pc: int, step: Step, width: int, masks: Array | None, whole: bool, anywhere: bool) -> Step:
        """`step`, run only for complete teams. With `whole`, a team in which a thread has exited is a fault."""
        machine, threads = self.machine, self.machine.threads
        meeting = Meeting(-1 if anywhere else pc, width)

        def gathered(group: Group) -> bool | None:
            ids = group.ids
            if meeting not in machine.blocked and self._all_here(ids, width):
                return step(group)
            self.masks[ids] = FULL_MASK if masks is None else masks[ids]
            waits = [*machine.blocked.pop(meeting, ()), (pc, ids)]
            absent = threads.alive.copy()
            for _, some in waits:
                absent[some] = False
            going = []
            for place, some in waits:
                if width == WARP:
                    complete = lane_bits(absent)[some // WARP] & self.masks[some] == 0
                else:
                    complete = ~np.isin(self._team(some, width), self._team(np.flatnonzero(absent), width))
                if not complete.all():
                    machine.block(meeting, place, some[~complete])
                going.append((place, some[complete]))
            present = np.sort(np.concatenate([some for _, some in going]))
            if not len(present):
                return True
            if whole and not self._all_here(present, width):
                teams = self._team(present, width)
                team = next(part for first in teams if len(part := present[teams == first]) < width)
                raise Fault("divergence", f"only {threads.names(team)} can execute this, but it needs {width} threads")
            if not step(Group(present)):
                for place, some in going:
                    machine.resume(place + 1, some)
            return True

        return gathered

    def _all_here(self, ids: Array, width: int) -> bool:
        if len(ids) % width:
            return False
        firsts, lasts, in_block = ids[::width], ids[width - 1 :: width], self.machine.threads.in_block
        return not (in_block[firsts] % width | (lasts - firsts - (width - 1)) | (in_block[lasts] + 1) % width).any()

"""Barriers of a warp, a block and a cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks.clocks import FENCED_FAR, ORDER, VISIBLE
from ..decoding import Decoder, instruction
from ..errors import Fault
from ..machine import Machine, Step, Unit
from ..program import WARP, Array
from ..threads import Group, split_by

_BARRIERS_PER_BLOCK = 16
_REDUCTIONS: dict[str, Callable[[Array], Any]] = {"popc": np.count_nonzero, "and": np.all, "or": np.any}


class BlockBarrier:
    """Hardware counts whole warps. `expected` is 0 where every warp that has not exited must come."""

    def __init__(self, machine: Machine, slot: int, number: int) -> None:
        self.machine, self.slot, self.number = machine, slot, number
        self.expected = self.arrived = self.first_statement = 0
        self.knowledge: Array | None = None
        self.votes: list[Array] = []
        self.results: list[Callable[[Array], None]] = []
        self.passers: dict[int, int] = {}  # the warps that have arrived and gone on, with their statement
        self.last_passers: dict[int, int] = {}
        self.last_known: Array = np.zeros(0, np.int32)  # what the arrivals of the last round were ordered after

    def require_next_round(self, warps: list[int], known: Array) -> None:
        """A warp that has gone on must not come again until its round is sure to be complete."""
        passers = self.passers
        if not self.last_passers.keys().isdisjoint(warps) and (known[: len(self.last_known)] < self.last_known).any():
            passers = self.last_passers | passers
        for warp in [warp for warp in warps if warp in passers][:1]:
            what = f"comes to barrier {self.number} again, and the other threads may not have come yet"
            other = passers[warp], "its warp arrived here, and did not wait"
            remedy = "It would then be counted in their place. Take turns with two barriers, or wait for the others."
            self.machine.report(Fault("race", what, warp * WARP, other, remedy, "barrier-phase"))

    def needed(self) -> int:
        threads = self.machine.threads
        return self.expected or WARP * int(
            threads.alive[threads.of_slot(self.slot)].reshape(-1, WARP).any(axis=1).sum()
        )

    def describe(self) -> str:
        return f"barrier {self.number}, which has {self.arrived} of {self.needed()} threads"

    def complete_if_full(self) -> None:
        if self.knowledge is None or self.arrived < self.needed():
            return
        for _, ids in self.machine.blocked.get(self, ()):
            self.machine.clocks.learn(ids, self.knowledge)
        for deliver in self.results:
            deliver(np.concatenate(self.votes))
        self.machine.unblock(self, 1)
        self.passers, self.last_passers, self.last_known = {}, self.passers, self.knowledge[ORDER]
        self.arrived, self.knowledge, self.votes, self.results = 0, None, [], []


class BlockBarriers(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.of_slot: dict[int, dict[int, BlockBarrier]] = {}

    def threads_exited(self, ids: Array) -> None:
        for barriers in self.of_slot.values():
            for barrier in barriers.values():
                barrier.complete_if_full()

    def block_exited(self, slot: int) -> None:
        self.of_slot.pop(slot, None)

    def get(self, slot: int, number: int, expected: int, pc: int, thread: int) -> BlockBarrier:
        if number >= _BARRIERS_PER_BLOCK:
            raise Fault("out-of-bounds", f"names barrier {number}, but a block has {_BARRIERS_PER_BLOCK}", thread)
        if expected % WARP:
            raise Fault("deadlock", f"waits for {expected} threads, but barriers count whole warps", thread)
        barriers = self.of_slot.setdefault(slot, {})
        barrier = barriers.get(number) or barriers.setdefault(number, BlockBarrier(self.machine, slot, number))
        if not barrier.arrived:
            barrier.expected, barrier.first_statement = expected, pc
        elif (expected or self.machine.threads.stride) != (barrier.expected or self.machine.threads.stride):
            other = barrier.first_statement, f"other threads are at it, with a count of {barrier.needed()}"
            raise Fault("deadlock", f"comes to barrier {number} with a count of {expected or 'all'}", thread, other)
        return barrier


@instruction("bar", "barrier")
def _block_barrier(decoder: Decoder) -> Step:
    decoder.ignore(("cta", "aligned"))
    machine, pc, action = decoder.machine, decoder.pc, decoder.need("sync", "arrive", "red")
    operands, reduces = decoder.operands, action == "red"
    if reduces:
        reduce, target = (
            _REDUCTIONS[decoder.need(*_REDUCTIONS)],
            decoder.target(operands[0], decoder.need("u32", "pred")),
        )
        votes, operands = decoder.predicate(operands[-1]), operands[1:-1]
    numbers, counts = (decoder.source(operand, "u32") for operand in (*operands, 0)[:2])
    barriers, clocks = machine.unit(BlockBarriers), machine.clocks

    def arrive(barrier: BlockBarrier, ids: Array, warps: int) -> None:
        barrier.arrived += WARP * warps
        row = clocks.snapshot(ids)
        if machine.check and (action == "arrive" or barrier.passers or barrier.last_passers):
            coming = np.unique(ids // WARP).tolist()
            barrier.require_next_round(coming, row[ORDER])
            barrier.passers |= dict.fromkeys(coming if action == "arrive" else (), pc)
        barrier.knowledge = clocks.join(barrier.knowledge, row)
        if reduces:
            barrier.votes.append(votes(Group(ids)))
            barrier.results.append(lambda cast: target.__setitem__(ids, reduce(cast)))
        if action == "arrive":
            machine.resume(pc + 1, ids)
        else:
            machine.block(barrier, pc, ids)
        barrier.complete_if_full()

    def step(group: Group) -> bool:
        for key, part in split_by(machine.threads.slot[group.at] << 32 | numbers[group.at]):
            ids = group.ids[part]
            while len(ids):
                barrier = barriers.get(key >> 32, key & 0xFFFFFFFF, int(counts[ids[0]]), pc, int(ids[0]))
                starts, room = np.flatnonzero(np.diff(ids // WARP)) + 1, (barrier.needed() - barrier.arrived) // WARP
                end = starts[room - 1] if len(starts) >= room else len(ids)
                arrive(barrier, ids[:end], min(room, len(starts) + 1))
                ids = ids[end:]
        return True

    return decoder.collective(step)


@instruction("bar.warp.sync")
def _warp_barrier(decoder: Decoder) -> Step:
    machine, masks = decoder.machine, decoder.source(decoder.operands[0], "b32")

    def step(group: Group) -> None:
        if machine.check:
            for _, part in split_by(group.ids // WARP << 32 | masks[group.at]):
                machine.clocks.learn(group.ids[part], machine.clocks.snapshot(group.ids[part]))

    return decoder.collective(step, masks, anywhere=True)


class ClusterBarrier:
    def __init__(self, machine: Machine, first_slot: int) -> None:
        threads = machine.threads
        self.machine, self.slots = machine, range(first_slot, first_slot + threads.cluster_size)
        self.members = threads.of_slot(first_slot, threads.cluster_size)
        self.arrived = np.zeros(threads.count, np.bool_)
        self.knowledge: Array | None = None
        self.completed: Array | None = None

    def describe(self) -> str:
        alive = self.machine.threads.alive[self.members]
        return f"the cluster barrier, which has {(self.arrived[self.members] & alive).sum()} of {alive.sum()} threads"

    def complete_if_full(self) -> None:
        machine = self.machine
        if self.knowledge is None or (machine.threads.alive[self.members] & ~self.arrived[self.members]).any():
            return
        self.completed, self.knowledge, self.arrived[self.members] = self.knowledge, None, False
        for slot in self.slots:
            self.completed = machine.clocks.join(machine.farewells[slot], self.completed)
        machine.unblock(self, 0)


class ClusterBarriers(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        threads = machine.threads
        self.barriers = [ClusterBarrier(machine, slot) for slot in range(0, threads.slots, threads.cluster_size)]
        self.owes_wait = np.zeros(threads.count, np.bool_)

    def threads_exited(self, ids: Array) -> None:
        self.owes_wait[ids] = False
        for barrier in self.barriers:
            barrier.complete_if_full()

    def split(self, group: Group) -> list[tuple[ClusterBarrier, Array]]:
        clusters = self.machine.threads.slot[group.at] // self.machine.threads.cluster_size
        return [(self.barriers[number], group.ids[part]) for number, part in split_by(clusters)]


@instruction("barrier.cluster")
def _cluster_barrier(decoder: Decoder) -> Step:
    machine, unit, clocks = decoder.machine, decoder.machine.unit(ClusterBarriers), decoder.machine.clocks
    arrives, relaxed = (
        decoder.need("arrive", "wait") == "arrive",
        decoder.take("release", "acquire", "relaxed") == "relaxed",
    )

    def arrive(group: Group) -> None:
        if unit.owes_wait[group.at].any():
            thread = int(group.ids[np.argmax(unit.owes_wait[group.at])])
            raise Fault("race", "arrives at the cluster barrier again, and has not waited for it", thread)
        unit.owes_wait[group.at] = True
        for barrier, ids in unit.split(group):
            row = clocks.snapshot(ids)
            if relaxed:
                row[VISIBLE] = row[FENCED_FAR]
            barrier.arrived[ids], barrier.knowledge = True, clocks.join(barrier.knowledge, row)
            barrier.complete_if_full()

    def wait(group: Group) -> bool:
        for barrier, ids in unit.split(group):
            passes = unit.owes_wait[ids] & ~barrier.arrived[ids]
            if not passes.all():
                machine.block(barrier, decoder.pc, ids[~passes])
            if passes.any() and barrier.completed is not None:
                unit.owes_wait[ids[passes]] = False
                clocks.learn(ids[passes], barrier.completed)
                machine.resume(decoder.pc + 1, ids[passes])
        return True

    step: Step = arrive if arrives else wait
    return decoder.collective(step) if decoder.flag("aligned") else step

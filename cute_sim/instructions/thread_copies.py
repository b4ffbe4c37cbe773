"""cp.async: each thread's own copies from global to shared memory. They land when something waits for them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ..checks.clocks import COLUMN_MASK, ORDER, TIME_SHIFT, VISIBLE
from ..decoding import Decoder, instruction
from ..machine import Machine, Step, Unit
from ..memory import require_aligned
from ..program import Array, Negated, Register
from ..threads import Group, split_by
from .accesses import CACHE_HINTS
from .mbarriers import Mbarrier, barriers_of


@dataclass(eq=False)
class Batch:
    """One statement's copies. `groups` numbers the commit group of each."""

    time: int
    ids: Array
    groups: Array
    offsets: Array
    data: Array
    pending: Array


class ThreadCopies(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.committed = np.zeros(machine.threads.count, np.int64)
        self.batches: list[Batch] = []

    def block_exited(self, slot: int) -> None:
        for batch in self.batches:
            batch.pending &= self.machine.threads.slot[batch.ids] != slot
        self.batches = [batch for batch in self.batches if batch.pending.any()]

    def land(self, ids: Array, below: Array | int, column: int | None = None) -> None:
        """Ends the copies in groups `below`. They then count as their thread's stores, or as a stream's."""
        machine, limit = self.machine, np.zeros(self.machine.threads.count, np.int64)
        limit[ids], shared = below, machine.memory.shared
        for batch in self.batches:
            due = batch.pending & (batch.groups < limit[batch.ids])
            if due.any():
                agents = machine.clocks.agent[batch.ids[due]]
                time = machine.clocks.tick(machine.clocks.statement_at[batch.time])
                epochs = (agents if column is None else agents & ~COLUMN_MASK | column) | time << TIME_SHIFT
                shared.store(batch.offsets[due], batch.data[due])
                machine.races.restamp(shared, batch.offsets[due], batch.data.shape[1], epochs)
                batch.pending &= ~due
        self.batches = [batch for batch in self.batches if batch.pending.any()]


def _fetch(machine: Machine, addresses: Array, ids: Array, lengths: Array, size: int) -> Array:
    """Reads the first `lengths` bytes of each unit, and fills the rest with zeros."""
    data = np.zeros((len(ids), size), np.uint8)
    for length, rows in split_by(np.minimum(lengths, size)):
        piece, some = length & -length, ids[rows]
        if length:
            require_aligned(addresses[rows], size, some, lambda address: "global memory at an address")
        for start in range(0, length, piece or 1):
            for region, offsets, part in machine.memory.locate("global", addresses[rows] + start, some, piece, False):
                machine.races.access("read", region, offsets, piece, some[part])
                data[np.arange(len(ids))[rows][part], start : start + piece] = region.load(offsets, 1, piece)
    return data


@instruction("cp.async")
def _copy(decoder: Decoder) -> Step:
    machine, unit, clocks = decoder.machine, decoder.machine.unit(ThreadCopies), decoder.machine.clocks
    extra = decoder.operands[3 : len(decoder.operands) - decoder.flag("L2::cache_hint")]
    decoder.ignore(CACHE_HINTS)
    decoder.need("shared", "shared::cta")
    decoder.need("global")
    into, out_of = decoder.shared_address(decoder.operands[0]), decoder.address(decoder.operands[1])
    size = decoder.constant(decoder.operands[2])
    is_predicate = bool(extra) and (
        isinstance(extra[0], Negated) or (isinstance(extra[0], Register) and extra[0].bits == 1)
    )
    skips = decoder.predicate(extra[0] if is_predicate else 0)
    lengths = decoder.source(extra[0] if extra and not is_predicate else size, "u32")

    def step(group: Group) -> None:
        time, ids, shared = clocks.tick(decoder.pc), group.ids, machine.memory.shared
        data = _fetch(machine, out_of(group), ids, lengths[group.at] * ~skips(group), size)
        offsets = machine.memory.shared_offsets(into(group), ids, size, size, False)
        machine.races.access("write", shared, offsets, size, ids)
        machine.races.restamp(shared, offsets, size, clocks.epochs(ids) & ~COLUMN_MASK | clocks.stream("in flight"))
        unit.batches.append(Batch(time, ids, unit.committed[ids], offsets, data, np.ones(len(ids), np.bool_)))

    return step


@instruction("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _commit_or_wait(decoder: Decoder) -> Step:
    unit, commits = decoder.machine.unit(ThreadCopies), not decoder.operands
    left = 0 if commits else decoder.constant(decoder.operands[0])

    def step(group: Group) -> None:
        unit.committed[group.at] += commits
        if "wait" in decoder.name:
            unit.land(group.ids, unit.committed[group.at] - left)

    return step


@instruction("cp.async.mbarrier.arrive")
def _arrive_when_done(decoder: Decoder) -> Step:
    machine, unit, counted = decoder.machine, decoder.machine.unit(ThreadCopies), decoder.flag("noinc")
    split = barriers_of(decoder, decoder.operands[0])

    def arrive(barrier: Mbarrier, count: int, row: Array) -> None:
        for _ in range(count):
            barrier.signal(1, row=row)

    def step(group: Group) -> None:
        for barrier, ids in split(group):
            column = machine.clocks.stream((barrier.column, int(machine.clocks.column[ids[0]])))
            unit.land(ids, unit.committed[ids] + 1, column)
            row = machine.clocks.completion(
                column, machine.clocks.now, (ORDER, VISIBLE), machine.clocks.order_only(ids)
            )
            barrier.pending += 0 if counted else len(ids)
            machine.later(decoder.pc, functools.partial(arrive, barrier, len(ids), row), barrier)

    return step

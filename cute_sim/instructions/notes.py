"""A compiler's notes, which are comments to ptxas: `// cute_sim: unset.check %r4;`.

A compiler may give an unset register any value, so the PTX alone cannot show that one is read. The notes keep a state
for each cell of a register tensor: 0 if it is set, else 1 more than the statement that first read it unset.
Others say when a range of shared memory passes to a new allocation.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..decoding import Decoder, do_nothing, instruction
from ..errors import Fault
from ..machine import Machine, Step, Unit
from ..program import Array
from ..reports import report
from ..threads import Group, split_by

_NEVER_READ = 0xFFFFFFFF


def _name(token: Any) -> str:
    return bytes.fromhex(str(token)[1:]).decode(errors="replace")


class UnsetRegisters(Unit):
    """For each tensor its name, and its states by cell and thread."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        declared = (s.operands for s in machine.program.statements if s.opcode == "unset.declare")
        sizes = {tensor: (cells, _name(name)) for tensor, cells, name in declared}
        self.names = {tensor: name for tensor, (_, name) in sizes.items()}
        self.states = {t: np.zeros((cells, machine.threads.count), np.uint32) for t, (cells, _) in sizes.items()}


def _states(decoder: Decoder, tensor: Any) -> Array:
    return decoder.machine.unit(UnsetRegisters).states[decoder.constant(tensor)]


@instruction("unset.declare", "unset.mark", "unset.query", "unset.check", "shared.scope")
def _unchecked(decoder: Decoder) -> Step | None:
    return None if decoder.machine.check else do_nothing


@instruction("unset.declare")
def _declare(decoder: Decoder) -> Step:
    states = _states(decoder, decoder.operands[0])
    return lambda group: states.__setitem__((slice(None), group.at), _NEVER_READ)


@instruction("unset.mark")
def _mark(decoder: Decoder) -> Step:
    tensor, first, count, state = decoder.operands
    states, cells, given = _states(decoder, tensor), decoder.source(first, "u32"), decoder.source(state, "u32")
    if isinstance(first, int):
        run = states[first : first + count]
        return lambda group: run.__setitem__((slice(None), group.at), given[group.at])

    def step(group: Group) -> None:
        ids = group.ids[cells[group.at] < len(states)]  # the access itself reports a stray index
        states[cells[ids], ids] = given[ids]

    return step


@instruction("unset.query")
def _query(decoder: Decoder) -> Step:
    result, tensor, cell = decoder.operands
    target, states, cells = decoder.target(result, "u32"), _states(decoder, tensor), decoder.source(cell, "u32")

    def step(group: Group) -> None:
        ids = group.ids[cells[group.at] < len(states)]
        found = states[cells[ids], ids]
        target[ids] = np.where(found == _NEVER_READ, decoder.pc + 1, found)

    return step


@instruction("unset.check")
def _check(decoder: Decoder) -> Step:
    machine, rows = decoder.machine, [decoder.source(operand, "u32") for operand in decoder.operands]

    def step(group: Group) -> None:
        for row in rows:
            if row[group.at].any():
                thread = int(group.ids[np.argmax(row[group.at] != 0)])
                read = machine.program.statements[int(row[thread]) - 1]
                name = machine.unit(UnsetRegisters).names[read.operands[1]]
                use = None if read.sources == decoder.statement.sources else (decoder.pc, "the value is used here")
                what = f"reads a register of `{name}`, which nothing has written"
                remedy = "A GPU finds garbage there. Fill the tensor first, or give an accumulator initial=0."
                raise report(machine, int(row[thread]) - 1, Fault("uninitialized", what, thread, use, remedy))

    return step


class SharedScopes(Unit):
    """How many scopes each thread has entered, and each block, by whether they span the cluster."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.of_thread = np.zeros((2, machine.threads.count), np.int64)
        self.of_block: dict[tuple[int, int], tuple[int, int]] = {}  # with the serial of the slot's cluster

    def block_exited(self, slot: int) -> None:
        self.of_thread[:, self.machine.threads.of_slot(slot)] = 0


@instruction("shared.scope")
def _begin_scope(decoder: Decoder) -> Step:
    """It follows a barrier, so the first thread to come acts for all."""
    machine, unit, (spans_cluster, *fields) = decoder.machine, decoder.machine.unit(SharedScopes), decoder.operands
    allocations = list(zip(map(_name, fields[::3]), fields[1::3], fields[2::3], strict=True))
    threads, entered = machine.threads, unit.of_thread[spans_cluster]
    blocks = threads.cluster_size if spans_cluster else 1

    def step(group: Group) -> None:
        entered[group.at] += 1
        for team, part in split_by(threads.slot[group.ids] // blocks):
            ids = group.ids[part]
            count = int(threads.serial[ids[0]]), int(entered[ids].max())
            if count > unit.of_block.get((spans_cluster, team), (0, 0)):
                unit.of_block[spans_cluster, team] = count
                for slot in range(team * blocks, (team + 1) * blocks):
                    for name, start, size in allocations:
                        machine.races.renew(machine.memory.rename_shared(slot, name, start, size), size)

    return step

"""The state of a launch, as the instructions see it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from .arguments import Names
from .checks.clocks import Clocks
from .checks.races import Races
from .findings import Reporter
from .flow import flow_of
from .memory import Memory
from .program import Array, Program
from .threads import Group, Threads, split_by

if TYPE_CHECKING:
    from .profiling.profiler import Profiler

# Executes one statement. It returns True if it has sent its threads on itself, and else they go to the next one.
Step = Callable[[Group], bool | None]
_OUTLIVES_ITS_THREAD = ("cp.async.bulk", "cp.reduce", "wgmma", "tcgen05", "st.async", "red.async")


class Blocker(Protocol):
    """Something that threads wait for."""

    def describe(self) -> str: ...


class Unit:
    """The state behind one family of instructions, made on first use."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def threads_exited(self, ids: Array) -> None:
        """Called whenever threads exit."""

    def block_exited(self, slot: int) -> None:
        """Called when a block's last thread has exited. The slot's next block must find nothing of it."""


UnitType = TypeVar("UnitType", bound=Unit)


def releases_through_memory(program: Program) -> bool:
    fences = (opcode for opcode in program.opcodes if opcode.startswith(("fence", "membar")))
    general = any("proxy" not in opcode and "mbarrier_init" not in opcode for opcode in fences)
    return general or program.has_modifier(("st", "atom", "red"), {"release", "acq_rel"})


class Machine:
    def __init__(
        self,
        program: Program,
        threads: Threads,
        shared_bytes: int,
        names: Names,
        check: bool,
        seed: int,
        reporter: Reporter,
    ) -> None:
        self.program, self.threads, self.shared_bytes = program, threads, shared_bytes
        self.check, self.seed = check, seed
        self.reporter, self.report = reporter, reporter.report
        self.adds_as_hopper = False
        self.profiler: Profiler | None = None
        self.flow = flow_of(program)
        self.random = np.random.default_rng(seed % 2**64)
        self.registers: dict[int, Array] = {
            bits: np.zeros((count, threads.count), np.bool_ if bits == 1 else f"u{bits // 8}")
            for bits, count in program.register_counts.items()
        }
        self.memory = Memory(program, threads, shared_bytes, names, reporter.report)
        self.clocks = Clocks(threads, releases_through_memory(program), program)
        self.races = Races(program, self.clocks, self.memory, check, reporter)
        self.units: dict[type, Any] = {}
        self.ready: dict[int, list[Group]] = {}
        self.resting: list[tuple[int, Group]] = []  # they run again once nothing else can
        self.blocked: dict[Blocker, list[tuple[int, Array]]] = {}
        self.in_flight: list[tuple[Hashable, int, Callable[[], None]]] = []
        self.progress = 0  # counts whatever could end another thread's wait
        self.polls: set[int] = set()
        self.timing_out = False
        self.last_statement = np.zeros(threads.count, np.int64)  # of the threads that are on their way out
        self.farewells: list[Array | None] = [None] * threads.slots  # what each block's exited threads knew
        self._keeps_farewells = threads.cluster_size > 1 or program.uses(*_OUTLIVES_ITS_THREAD)

    def unit(self, kind: type[UnitType]) -> UnitType:
        if kind not in self.units:
            self.units[kind] = kind(self)
        found: UnitType = self.units[kind]
        return found

    def resume(self, pc: int, threads: Group | Array) -> None:
        if isinstance(threads, Group):
            self.ready.setdefault(pc, []).append(threads)
        elif len(threads):
            self.ready.setdefault(pc, []).append(Group(threads))

    def block(self, blocker: Blocker, pc: int, ids: Array) -> None:
        self.blocked.setdefault(blocker, []).append((pc, ids))

    def unblock(self, blocker: Blocker, advance: int) -> None:
        """Its threads repeat their statement, or with an `advance` of 1 go on."""
        for pc, ids in self.blocked.pop(blocker, ()):
            self.resume(pc + advance, ids)

    def poll(self, pc: int, group: Group, addresses: Array) -> bool:
        """Threads that may be spinning on `addresses` let the others run."""
        if not self.flow.in_loop[pc]:
            return False
        key = hash((pc, addresses.tobytes()))
        if key not in self.polls:
            self.polls.add(key)
            self.progress += 1
        self.resting.append((pc + 1, group))
        return True

    def later(self, pc: int, finish: Callable[[], None], queue: Hashable = None) -> None:
        """Asynchronous work ends when no thread can run. Work in one `queue` ends in order."""
        self.in_flight.append((queue, pc, finish))

    def shuffled(self, count: int) -> Array:
        return self.random.permutation(count) if self.seed else np.arange(count)

    def exit(self, ids: Array) -> None:
        threads, clocks = self.threads, self.clocks
        self.progress += 1
        threads.alive[ids] = False
        leaving = np.bincount(threads.slot[ids], minlength=threads.slots)
        threads.alive_in_slot -= leaving
        if self._keeps_farewells:
            for slot, part in split_by(threads.slot[ids]):
                self.farewells[slot] = clocks.join(self.farewells[slot], clocks.order_only(ids[part]))
        for unit in list(self.units.values()):
            unit.threads_exited(ids)
        for slot in np.flatnonzero((leaving > 0) & (threads.alive_in_slot == 0)).tolist():
            if (farewell := self.farewells[slot]) is not None:
                self.races.require_no_guests(slot, clocks.fit(farewell))
            for unit in self.units.values():
                unit.block_exited(slot)

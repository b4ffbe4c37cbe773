"""Watches one launch, and adds what it sees to a kernel's profile."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..decoding import Decoder, Reader
from ..instructions.accesses import read_access
from ..machine import Machine, Step
from ..memory import RANK_SHIFT, WINDOW_BITS, WINDOW_OF, Region
from ..program import WARP, Array, Program, Statement, type_bits
from ..reports import sources_of
from ..threads import Group, split_by
from . import traffic
from .counts import Counts, KernelProfile, Line, Role, Site

_MOST_PHASES, _MOST_KNOWN = 1 << 15, 1 << 12
_NOTES = ("unset", "shared")
_ATOMICS = ("atom", "red")
_ACCESSES = ("ld", "ldu", "st", *_ATOMICS)
_TMA_NAMES = {"shared.global": "TMA load", "global.shared": "TMA store", "shared.shared": "TMA copy"}
_TWO_WORDS = ("tcgen05", "mbarrier", "wgmma", "mma")
_ROLES: dict[str, Role] = {
    "mbarrier.try_wait": "waits",
    "mbarrier.test_wait": "waits",
    "mbarrier.arrive": "arrives",
    "mbarrier.complete_tx": "arrives",
    "tcgen05.commit": "commits",
    "cp.": "copies",
    "st.async": "copies",
    "red.async": "copies",
    "clusterlaunchcontrol": "copies",
}
_BARRIER_ROLES: dict[str, tuple[Role, ...]] = {"arrive": ("arrives",), "wait": ("waits",)}


class _Operand(NamedTuple):
    """An address that each lane gives. `space` is empty for a generic one. Only the first `lanes` of a warp count."""

    space: str
    address: Reader
    lanes: int = WARP


def _line(program: Program, pc: int) -> Line:
    """A prologue has no line of its own, and takes the first that follows."""
    later = (sources_of(program, each) for each in range(pc, len(program.statements) if program.files else 0))
    sources = next(filter(None, later), None)
    return Line(*sources[0]) if sources else Line("", program.statements[pc].line)


def _operation(statement: Statement) -> str:
    """Such as `ld.global`, `TMA load` or `tcgen05.mma`."""
    words = [word.partition("::")[0] for word in statement.opcode.split(".")]
    spaces = [word for word in words if word in ("global", "shared", "local", "const", "param")]
    if "bulk" in words and (name := _TMA_NAMES.get(".".join(spaces))):
        return "TMA reduce" if "reduce" in words else name
    if words[0] == "cp":
        return "cp.async" if len(spaces) == 2 else f"cp.async.{words[-1] if 'bulk' not in words else 'bulk'}"
    if words[0] in _ACCESSES:
        return ".".join([words[0], *(["async"] if "async" in words else spaces)])
    return ".".join(words[: 1 + (words[0] in _TWO_WORDS)])


def _operands(decoder: Decoder, operation: str) -> tuple[int, list[_Operand]]:
    """The bytes that each lane moves, and the addresses whose pattern matters."""
    name, operands = decoder.name, decoder.operands
    if name in _ACCESSES and not operation.endswith(("async", "param", "const")) and "bulk" not in decoder.modifiers:
        access = read_access(decoder, int(name in ("ld", "ldu", "atom")))
        return type_bits(access.type) // 8 * access.items, [_Operand(access.space.partition("::")[0], access.address)]
    if name in ("ldmatrix", "stmatrix"):
        (count,), rows = decoder.number(r"x([124])"), 16 if decoder.flag("m16n16") else 8
        return 16, [_Operand("shared", decoder.shared_address(operands[name == "ldmatrix"]), count * rows)]
    if operation == "cp.async":
        into, out_of = decoder.shared_address(operands[0]), decoder.address(operands[1])
        return decoder.constant(operands[2]), [_Operand("global", out_of), _Operand("shared", into)]
    if operation in ("tcgen05.ld", "tcgen05.st"):
        return 4 * len(decoder.vector(operands[0 if operation == "tcgen05.ld" else -1])), []
    return 0, []


class Profiler:
    def __init__(self, machine: Machine, kernel: KernelProfile) -> None:
        self.machine, self.kernel = machine, kernel
        self.last_statement = np.full(machine.threads.count, -1)
        self.line, self.counts = Line("", 0), Counts()  # of the statement that is running
        self.role: Role | None = None
        self.name = ""
        self.is_retry = np.zeros(machine.threads.count, np.bool_)
        self.known: dict[tuple[Line, str, int, bytes], int] = {}  # the wavefronts of accesses seen before
        kernel.launches += 1

    def watch(self, pc: int, step: Step) -> Step:
        """`step`, counted. A thread that repeats a statement after waiting at it is counted once."""
        statement = self.machine.program.statements[pc]
        if statement.name in _NOTES:
            return step
        line, operation = _line(self.machine.program, pc), _operation(statement)
        width, operands = _operands(Decoder(self.machine, pc, statement.name), operation)
        counts, note_barrier = self.kernel.sites[Site(line, operation, width)], self._barrier_noter(pc)
        role = next((role for start, role in _ROLES.items() if statement.opcode.startswith(start)), None)
        if operation == "cp.async":
            operands[0] = self._unless_zero_filled(pc, operands[0])
        lanes = operands[0].lanes if operands else WARP

        def counted(group: Group) -> bool | None:
            self.line, self.counts, self.role, self.name = line, counts, role, statement.name
            retries = self.is_retry[group.at] = self.last_statement[group.at] == pc
            self.last_statement[group.at] = pc
            if retries.all():
                return step(group)
            fresh = Group(group.ids[~retries]) if retries.any() else group
            addresses = [operand.address(fresh) for operand in operands]  # the step may overwrite their registers
            if note_barrier:
                note_barrier(fresh)
            result = step(group)
            counts.instructions += 1 + int(np.count_nonzero(np.diff(fresh.ids // WARP)))
            if width and (used := fresh.ids % WARP < lanes).any():
                counts.bytes += width * int(used.sum())
                for operand, values in zip(operands, addresses, strict=True):
                    self._access(operand.space, fresh.ids[used], values[used], width)
            return result

        return counted

    def _unless_zero_filled(self, pc: int, source: _Operand) -> _Operand:
        """A lane of cp.async that copies no byte reads no sector."""
        decoder = Decoder(self.machine, pc, "cp")
        extra = decoder.operands[3 : len(decoder.operands) - decoder.flag("L2::cache_hint")]
        if not extra:
            return source
        is_predicate = getattr(getattr(extra[0], "predicate", extra[0]), "bits", 0) == 1
        given = decoder.predicate(extra[0]) if is_predicate else decoder.gather(extra[0], "u32")

        def address(group: Group) -> Array:
            return np.where(given(group).ravel().astype(bool) == is_predicate, traffic.IDLE, source.address(group))

        return source._replace(address=address)

    def _access(self, space: str, ids: Array, addresses: Array, width: int) -> None:
        if not space:
            windows = addresses >> WINDOW_BITS
            parts = {"shared": windows == WINDOW_OF["shared"], "global": ~np.isin(windows, list(WINDOW_OF.values()))}
            for name, part in parts.items():
                if part.any():
                    self._access(name, ids[part], addresses[part], width)
        elif space == "global":
            rows = traffic.by_warp(ids, self._as_allocated(addresses))
            fetched, used = traffic.sectors(rows, width, self.name in _ATOMICS)
            self.counts.sectors += fetched
            self.counts.used_sectors += used
        elif space == "shared":
            self._shared_access(ids, addresses & ((1 << RANK_SHIFT) - 1), width)

    def _as_allocated(self, addresses: Array) -> Array:
        """The host aligns its arrays to 16 bytes, where a GPU would have started them on a sector."""
        windows = sorted(self.machine.memory.windows.values(), key=lambda window: window.base + window.start)
        starts = np.array([0, *(window.base + window.start for window in windows)])
        shifts = np.where(starts % traffic.SECTOR == 16, 16, 0)
        shifted: Array = addresses - shifts[np.searchsorted(starts, np.maximum(addresses, 0), "right") - 1]
        return shifted

    def _shared_access(self, ids: Array, addresses: Array, width: int) -> None:
        for slot, part in split_by(self.machine.threads.slot[ids]):
            phases = traffic.phases(traffic.by_warp(ids[part], addresses[part]), width, self.name == "ld")
            key = self.line, self.name, width, phases.tobytes()
            wavefronts = self.known.get(key)
            if wavefronts is None:
                wavefronts = int(traffic.wavefronts(phases, width, self.name in _ATOMICS).sum())
                self._note_phases(phases, slot, width)
                if len(self.known) < _MOST_KNOWN:
                    self.known[key] = wavefronts
            self.counts.wavefronts += wavefronts
            self.counts.conflicts += wavefronts - len(phases)

    def _allocation(self, slot: int, address: int) -> tuple[str, int, int]:
        memory = self.machine.memory
        named = (*memory.scoped_names[slot], *memory.shared_names)
        return next((each for each in named if each[1] <= address < each[1] + each[2]), ("", address, 1))

    def _note_phases(self, phases: Array, slot: int, width: int) -> None:
        """The lanes may be in several allocations, and each of those gets its own."""
        while (address := int(phases.max())) != traffic.IDLE:
            name, start, size = self._allocation(slot, address)
            inside = (phases >= start) & (phases < start + size)
            own = np.where(inside, phases - start, traffic.IDLE)[inside.any(axis=1)].astype(np.int32)
            use = self.kernel.shared[name, start - self.machine.memory.dynamic_start]
            use.is_complete &= len(use.phases) < _MOST_PHASES
            if use.is_complete:
                use.phases.update((width, phase.tobytes()) for phase in own)
            if traffic.wavefronts(own, width).max() > 1:
                use.conflicts.add(self.line)
            phases = np.where(inside, traffic.IDLE, phases)

    def moved(self, region: Region, offsets: Array, size: int) -> None:
        """An asynchronous copy or MMA reads or writes `size` bytes at each offset."""
        memory = self.machine.memory
        if region is not memory.shared:
            self.counts.tma_bytes += size * len(offsets)
        elif len(offsets):
            self.counts.async_shared_bytes += size * len(offsets)
            name, start, _ = self._allocation(*divmod(int(offsets[0]), memory.shared_stride))
            self.kernel.shared[name, start - memory.dynamic_start].is_asynchronous = True

    def multiplied(self, products: int) -> None:
        self.counts.flops += 2 * products

    def used_mbarrier(self, offset: int, ids: Array) -> None:
        if self.role:
            self._used(self.machine.memory.shared_name(offset, 8), self.role, ids[~self.is_retry[ids]])

    def _barrier_noter(self, pc: int) -> Callable[[Group], None] | None:
        """For the barriers of a block and a cluster."""
        statement = self.machine.program.statements[pc]
        found = re.match(r"bar(?:rier)?\.(?:cta\.)?(cluster\.)?(sync|arrive|red|wait)", statement.opcode)
        if found is None:
            return None
        roles = _BARRIER_ROLES.get(found[2], ("arrives", "waits"))
        number = 0 if found[1] else statement.operands[found[2] == "red"]
        numbers = Decoder(self.machine, pc, statement.name).source(number, "u32")

        def note(group: Group) -> None:
            for number, part in split_by(numbers[group.at]):
                for role in roles:
                    self._used("the cluster barrier" if found[1] else f"barrier {number}", role, group.ids[part])

        return note

    def _used(self, barrier: str, role: Role, ids: Array) -> None:
        if len(ids):
            use = self.kernel.barriers[barrier]
            use.lines.add((role, self.line))
            warps = self.machine.threads.in_block[np.unique(ids // WARP) * WARP] // WARP
            use.counts.update((role, warp) for warp in warps.tolist())

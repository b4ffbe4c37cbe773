"""What is still unset at each read, found in one pass over the kernel.

    r = register_tensor(Float32, 4)     maybe     surely
    r[0] = 1                            . x x x   . x x x
    if flag: r[1] = 1                   . x x x   . . x x

A loop needs no second pass: its later trips find set all that the first did, and perhaps what else the body writes.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ..ir.core import Block, Label, Module, Op
from ..ir.memory import Origin
from .accesses import Access, RegisterAccesses, whole

# The bits that are unset on some path, and on every path. A tensor that is wholly set, or done with, has no entry.
State: TypeAlias = dict[Origin, tuple[int, int]]


class UnsetRead(NamedTuple):
    """The bits that it finds unset on some path, `always`, and at least the `first` time that the read is made."""

    op: Op
    access: Access
    maybe: int
    always: int
    first: int


class _Flow:
    def __init__(self, accesses: RegisterAccesses) -> None:
        self.accesses = accesses
        self.found: list[UnsetRead] = []
        self.loop_writes: dict[Op, dict[Origin, int]] = {}  # of the tensors that outlive a trip
        self.depth: dict[Label, int] = {}  # the loops around each label
        self.loops: list[Op] = []
        self.at_label: dict[Label, State] = {}
        self.finished: set[Origin] = set()

    def survey(self, block: Block, depth: int, written: dict[Origin, int], allocated: set[Origin]) -> None:
        for op in block:
            if op.name == "label":
                self.depth[op.attrs["label"]] = depth
            elif op.name == "allocate":
                allocated.add(op.results[0].origin)
            elif op.name == "loop":
                inner: dict[Origin, int] = {}
                local: set[Origin] = set()
                self.survey(op.regions[0], depth + 1, inner, local)
                self.loop_writes[op] = {origin: mask for origin, mask in inner.items() if origin not in local}
                for origin, mask in self.loop_writes[op].items():
                    written[origin] = written.get(origin, 0) | mask
            elif write := self.accesses.writes.get(op):
                written[write.origin] = written.get(write.origin, 0) | write.mask
            else:
                for region in op.regions:
                    self.survey(region, depth, written, allocated)

    def after_trips(self, origin: Origin, unset: int, loops: list[Op]) -> int:
        for loop in loops:
            unset &= ~self.loop_writes[loop].get(origin, 0)
        return unset

    def join(self, a: State | None, b: State | None) -> State | None:
        if a is None or b is None:
            return b if a is None else a
        pairs = ((origin, a.get(origin, (0, 0)), b.get(origin, (0, 0))) for origin in (a | b))
        return {origin: (x[0] | y[0], x[1] & y[1]) for origin, x, y in pairs if origin not in self.finished}

    def block(self, block: Block, state: State | None, is_loop_body: bool = False) -> State | None:
        for op in block:
            if op.name == "label":
                state = self.join(state, self.at_label.pop(op.attrs["label"], None))
            elif state is None:
                continue
            elif op.name == "goto":
                self.jump(op.attrs["label"], state)
                state = None
            elif op.name == "if":
                state = self.join(self.block(op.regions[0], dict(state)), self.block(op.regions[1], state))
            elif op.name == "loop":
                self.loops.append(op)
                self.block(op.regions[0], state, is_loop_body=True)
                self.loops.pop()
                state = None
            elif op.name == "allocate" and (origin := op.results[0].origin) in self.accesses.allocations:
                if self.accesses.last_use[origin] is not op:
                    state[origin] = whole(origin), whole(origin)
            elif state:
                self.access(op, state, is_loop_body)
        return state

    def jump(self, label: Label, state: State) -> None:
        left = self.loops[self.depth[label] :]
        arriving = {origin: (maybe, self.after_trips(origin, sure, left)) for origin, (maybe, sure) in state.items()}
        self.at_label[label] = self.join(arriving, self.at_label.get(label)) or {}

    def access(self, op: Op, state: State, is_loop_body: bool) -> None:
        reads, write = self.accesses.reads.get(op, []), self.accesses.writes.get(op)
        for read in reads:
            maybe, surely = (mask & read.mask for mask in state.get(read.origin, (0, 0)))
            if maybe:
                first = always = self.after_trips(read.origin, surely, self.loops)
                if is_loop_body and all(self.depth[label] < len(self.loops) for label in self.at_label):
                    first = self.after_trips(read.origin, surely, self.loops[:-1])  # no trip goes round this read
                self.found.append(UnsetRead(op, read, maybe, always, first))
        if write and write.origin in state:
            maybe, surely = state.pop(write.origin)
            if maybe := maybe if write.starts is None else maybe & ~write.mask:
                state[write.origin] = maybe, surely & ~write.mask
        for access in (*reads, write):
            if access and self.accesses.last_use[access.origin] is op:
                self.finished.add(access.origin)
                state.pop(access.origin, None)


def unset_reads(module: Module, accesses: RegisterAccesses) -> list[UnsetRead]:
    """The reads that are not proved to follow a write, in the kernel's order."""
    flow = _Flow(accesses)
    if accesses.reads:
        flow.survey(module.body, 0, {}, set())
        flow.block(module.body, {})
    return flow.found

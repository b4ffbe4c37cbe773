"""No value is used that surely comes from an unset register. What only may be unset is left to the simulator."""

from __future__ import annotations

from typing import Any

from ..errors import KernelError
from ..ir.core import Block, Module, Op, walk
from ..ir.memory import Origin
from ..unset import LOADS, RegisterAccesses, UnsetRead, carries, stored_values, unset_reads, used_operands
from ..unset.accesses import NIBBLE

_MAY_IGNORE_AN_OPERAND = ("select", "and", "or", "pack")


def _refusal(read: UnsetRead, accesses: RegisterAccesses, unset: int, use: Op | None = None) -> KernelError:
    origin, op = read.access.origin, read.op
    allocation = accesses.allocations[origin]
    element = ((unset & -unset).bit_length() - 1) * NIBBLE // max(allocation.results[0].dtype.bits, NIBBLE)
    what = f"`{origin}`" if read.first == read.access.mask else f"element {element} of `{origin}`"
    when = "" if unset & read.always else " on the loop's first trip"
    if read.access is accesses.writes.get(op):
        return KernelError(
            f"this MMA adds to {what}, which is still unset{when}",
            op.source,
            "Make the accumulator with initial=0, or pass accumulate=False to its first MMA.",
        )
    used = f"The value is used at {use.source}. " if use and use.source != op.source else ""
    return KernelError(
        f"this reads {what}, which is still unset{when}",
        op.source,
        f"{used}The registers that {allocation.source} makes hold garbage until they are written. Fill them first.",
    )


def _surely_from(op: Op, sources: dict[int, Any]) -> Any:
    """Of a pure op: the source of an operand that every result depends on, if one has any."""
    found = [sources.get(operand.id) for operand in op.operands]
    if op.name in _MAY_IGNORE_AN_OPERAND or getattr(op.attrs.get("instruction"), "pairwise", False):
        return found[0] if all(found) else None
    return next(filter(None, found), None)


class _Uses:
    """Follows unset values to their uses. A stretch is a run of ops of which all or none are executed."""

    def __init__(self, accesses: RegisterAccesses, reads: list[UnsetRead]) -> None:
        self.accesses, self.jumps = accesses, 0
        self.loads = {read.op: read for read in reads if read.op.name in LOADS}
        self.sources: dict[int, tuple[UnsetRead, int, tuple[int, int] | None]] = {}

    def follow(self, block: Block) -> None:
        for op in block:
            self.jumps += op.name in ("goto", "label")
            stretch = id(block), self.jumps
            for value in used_operands(op):
                if (source := self.sources.get(value.id)) and source[2] in (None, stretch):
                    raise _refusal(source[0], self.accesses, source[1], op)
            if read := self.loads.get(op):
                # Under a branch, the part that is used may be just the part that is set.
                needs = None if read.always == read.access.mask else stretch
                for result, mask in zip(op.results, read.access.masks(len(op.results)), strict=True):
                    if mask & read.first == mask:
                        self.sources[result.id] = read, mask, needs
            elif carries(op) and op.operands and (source := _surely_from(op, self.sources)):
                self.sources.update((result.id, source) for result in op.results)
            for region in op.regions:
                self.follow(region)


def _check_updates(module: Module, accesses: RegisterAccesses, reads: list[UnsetRead]) -> None:
    """A tensor whose every write is worked out from its own contents never comes to be set."""
    first_reads = {read.access.origin: read for read in reversed(reads) if read.op.name in LOADS}
    sources: dict[int, Origin] = {}
    only_updated: dict[Origin, bool] = {}
    for op in walk(module.body):
        source = accesses.reads[op][0].origin if op.name in LOADS and op in accesses.reads else None
        if write := accesses.writes.get(op):
            values = stored_values(op)
            updates = bool(values) and all(sources.get(value.id) is write.origin for value in values)
            only_updated[write.origin] = updates and only_updated.get(write.origin, True)
        elif carries(op) and op.operands:
            source = _surely_from(op, sources)
        if source in first_reads:
            sources.update((result.id, source) for result in op.results)
    for origin, read in first_reads.items():
        if only_updated.get(origin):
            raise _refusal(read._replace(always=read.maybe, first=read.access.mask), accesses, read.maybe)


def check_unset_registers(module: Module) -> None:
    accesses = RegisterAccesses(module)
    reads = unset_reads(module, accesses)
    proved = [r for r in reads if r.first and (r.access.starts is not None or r.first == r.access.mask)]
    for read in proved:
        if read.op.name not in LOADS and accesses.condition(read.op, read.access) is None:
            raise _refusal(read, accesses, read.first)
    if loads := [read for read in proved if read.op.name in LOADS]:
        _Uses(accesses, loads).follow(module.body)
        _check_updates(module, accesses, loads)

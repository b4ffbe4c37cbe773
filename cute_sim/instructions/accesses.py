"""Loads and stores."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..decoding import FLOATS, INTEGERS, SCOPES, SHARED_SPACES, Decoder, Reader, dtype_of, instruction
from ..machine import Step
from ..program import Array, Variable
from ..threads import Group
from .fences import Flags

_SPACES = ("global", "local", "const", "param", "param::entry", "param::func", *SHARED_SPACES)
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B", "L2::256B", "L2::cache_hint"),
    *(f"{level}::{policy}" for level in ("L1", "L2") for policy in _EVICTIONS),
)


class Access(NamedTuple):
    """What ld, st, atom and red have in common. `semantics` is empty for a weak access."""

    type: str
    space: str
    semantics: str
    scope: str
    items: int
    address: Reader


def read_access(decoder: Decoder, position: int) -> Access:
    decoder.ignore((*CACHE_HINTS, "weak"))
    space, operand = decoder.take(*_SPACES), decoder.operands[position]
    if space.startswith("param"):
        is_call = isinstance(operand.base, Variable) and operand.base.space == "local"
        space = "local" if is_call else "param"
    semantics = decoder.take("volatile", "relaxed", "acquire", "release", "acq_rel")
    name, (count,) = decoder.need(*INTEGERS, *FLOATS, "b128"), decoder.number(r"v([248])") or (1,)
    if name == "b128":
        name, count = "b64", 2
    scope = decoder.machine.clocks.scope(decoder.take(*SCOPES) or "gpu")
    return Access(name, space, semantics, scope, count, decoder.address(operand, not space))


def _aligned_runs(mask: int, start: int, length: int) -> list[tuple[int, int]]:
    """The set bits of the mask within a range, as few runs that are each aligned to their length."""
    bits, half = mask >> start & (1 << length) - 1, length // 2
    if bits in (0, (1 << length) - 1):
        return [(start, length)] if bits else []
    return _aligned_runs(mask, start, half) + _aligned_runs(mask, start + half, half)


@instruction("ld", "ldu")
def _load(decoder: Decoder) -> Step:
    machine, pc = decoder.machine, decoder.pc
    name, space, semantics, scope, count, address = read_access(decoder, 1)
    dtype, write = dtype_of(name), decoder.scatter(decoder.operands[0], name)
    size = dtype.itemsize * count
    used = machine.program.statements[pc].used_bytes

    def load_items(group: Group, addresses: Array, item: np.dtype[Any], items: int) -> Array:
        values, span = np.empty((group.size, items), item), item.itemsize * items
        for region, offsets, part in machine.memory.locate(space, addresses, group.ids, span, False):
            if semantics:
                machine.races.strong_access("atomic read", scope, region, offsets, span, group.ids[part])
                machine.unit(Flags).acquire(region, offsets, group.ids[part], semantics, scope)
            else:
                machine.races.access("read", region, offsets, span, group.ids[part])
            values[part] = region.load(offsets, item.itemsize, items)
        return values

    def load(group: Group, addresses: Array) -> Array:
        if used is None:
            return load_items(group, addresses, dtype, count)
        values = np.zeros((group.size, size), np.uint8)
        for start, length in _aligned_runs(used, 0, size):
            word = np.dtype(f"u{min(length, 8)}")
            run = load_items(group, addresses + start, word, length // word.itemsize)
            values[:, start : start + length] = run.view(np.uint8)
        return values.view(dtype)

    if space == "param" and isinstance(decoder.operands[1].base, Variable):
        first = Group(machine.threads.ids[:1])
        constant = load(first, address(first))
        return lambda group: write(group.at, constant)

    def step(group: Group) -> bool:
        machine.clocks.tick(pc)
        addresses = address(group)
        write(group.at, load(group, addresses))
        return bool(semantics) and machine.poll(pc, group, addresses)

    return step


@instruction("st")
def _store(decoder: Decoder) -> Step:
    machine, pc = decoder.machine, decoder.pc
    name, space, semantics, scope, count, address = read_access(decoder, 0)
    width, read = dtype_of(name).itemsize, decoder.gather(decoder.operands[1], name)

    def step(group: Group) -> None:
        machine.clocks.tick(pc)
        values = read(group).view(f"u{width}")
        for region, offsets, part in machine.memory.locate(space, address(group), group.ids, width * count, True):
            ids = group.ids[part]
            machine.progress += region is not machine.memory.local
            if semantics:
                machine.races.strong_access("atomic write", scope, region, offsets, width * count, ids)
                machine.unit(Flags).release(region, offsets, ids, semantics, scope)
                region.store(offsets, values[part])
            else:
                machine.races.store(region, offsets, values[part], ids)

    return step

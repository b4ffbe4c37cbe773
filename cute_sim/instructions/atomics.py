"""atom and red."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..decoding import INTEGERS, Decoder, dtype_of, instruction
from ..formats import F32, flush, to_bits, to_values, unpack
from ..machine import Step
from ..program import Array
from ..threads import Group
from .accesses import read_access
from .fences import Flags
from .floats import extreme, format_of

Function = Callable[..., Any]

OPERATIONS: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where((old == expected).all(axis=-1, keepdims=True), new, old),
}
_ON_FLOATS: dict[str, Function] = {
    "add": np.add,
    "min": lambda a, b: extreme(a, b, False),
    "max": lambda a, b: extreme(a, b, True),
}


def combiner(operation: str, name: str, flushes: bool) -> Function:
    """From the bits in memory and the operands' bits, to the new bits."""
    if name in INTEGERS:
        dtype, function = dtype_of(name), OPERATIONS[operation]
        return lambda *bits: function(*(each.view(dtype) for each in bits)).view(bits[0].dtype)
    form, function = format_of(name), _ON_FLOATS[operation]
    tidy: Function = (lambda bits: flush(bits, form)) if flushes and form is F32 else np.asarray

    def on_floats(*bits: Array) -> Array:
        values = (to_values(tidy(unpack(each, form.bits)), form) for each in bits)
        result: Array = tidy(to_bits(function(*values), form))
        return result.view(bits[0].dtype)

    return on_floats


def _turns(offsets: Array, order: Array) -> list[Array]:
    """Batches of positions, in which no place comes twice. Updates of one place follow the given order."""
    order = order[np.argsort(offsets[order], kind="stable")]
    places, positions = offsets[order], np.arange(len(order))
    turn = positions - np.maximum.accumulate(np.where(np.diff(places, prepend=-1) != 0, positions, 0))
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


@instruction("atom", "red")
def _atomic(decoder: Decoder) -> Step:
    machine, pc, returns = decoder.machine, decoder.pc, decoder.name == "atom"
    operation, keeps_subnormals = decoder.need(*OPERATIONS), decoder.flag("noftz")
    name, space, semantics, scope, count, address = read_access(decoder, returns)
    bits = f"b{8 * dtype_of(name).itemsize}"
    readers = [decoder.gather(operand, name) for operand in decoder.operands[returns + 1 :][: 1 + (operation == "cas")]]
    write, size = decoder.scatter(decoder.operands[0], bits) if returns else None, dtype_of(name).itemsize * count
    functions = {
        home: combiner(operation, name, home == "global" and not keeps_subnormals)
        for home in ("global", "shared", "local")
    }
    flags, races = machine.unit(Flags), machine.races

    def step(group: Group) -> bool:
        machine.clocks.tick(pc)
        addresses, operands = address(group), [read(group).view(dtype_of(bits)) for read in readers]
        for region, offsets, part in machine.memory.locate(space, addresses, group.ids, size, True):
            ids = group.ids[part]
            if machine.check and operation != "exch" and region.space == "shared":
                races.require_written(region, region.shadow.cells(offsets, size), ids)
            races.strong_access("atomic write", scope, region, offsets, size, ids)
            mine = [operand[part] for operand in operands]
            found = np.empty_like(mine[0])
            for turn in _turns(offsets, machine.shuffled(len(ids))):
                places = offsets[turn]
                old = found[turn] = region.load(places, found.itemsize, count)
                region.store(places, functions[region.space](old, *(operand[turn] for operand in mine)))
                if machine.clocks.grid_wide:
                    in_order = np.sort(turn)
                    flags.release(region, offsets[in_order], ids[in_order], semantics, scope)
                    if returns:
                        flags.acquire(region, offsets[in_order], ids[in_order], semantics, scope)
            machine.progress += bool((region.load(offsets, found.itemsize, count) != found).any())
            if write is not None:
                write(ids, found)
        return returns and machine.poll(pc, group, addresses)

    return step

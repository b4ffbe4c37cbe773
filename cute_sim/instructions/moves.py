"""Moves, selections and address conversions."""

from __future__ import annotations

import numpy as np

from ..decoding import FLOATS, INTEGERS, SHARED_SPACES, Decoder, dtype_of, instruction
from ..errors import Fault
from ..formats import unpack
from ..machine import Step
from ..memory import RANK_SHIFT, WINDOW_BITS, WINDOW_OF
from ..program import type_bits
from ..threads import Group

_SPACES = ("global", "local", "const", "param", "param::entry", *SHARED_SPACES)
_TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


@instruction("mov.b128")
def _move_wide(decoder: Decoder) -> Step:
    into, out_of = decoder.operands
    part, source_part = (f"b{128 // len(decoder.vector(operand))}" for operand in decoder.operands)
    read, write = decoder.gather(out_of, source_part), decoder.scatter(into, part)
    return lambda group: write(group.at, read(group).view(dtype_of(part)))


@instruction("mov")
def _move(decoder: Decoder) -> Step:
    name = decoder.need(*INTEGERS, *FLOATS, "pred")
    into, out_of = decoder.operands
    parts = max(len(decoder.vector(into)), len(decoder.vector(out_of)))
    part = f"b{type_bits(name) // parts}"
    if len(decoder.vector(into)) > 1:
        whole, write = decoder.gather(out_of, name), decoder.scatter(into, part)
        return lambda group: write(group.at, unpack(whole(group), type_bits(part)))
    target = decoder.target(into, name)
    if parts > 1:
        read = decoder.gather(out_of, part)
        return lambda group: target.__setitem__(group.at, unpack(read(group), type_bits(name))[:, 0])
    if out_of in _TIMERS:
        clocks = decoder.machine.clocks
        return lambda group: target.__setitem__(group.at, clocks.tick(decoder.pc))
    source = decoder.source(out_of, name)

    def step(group: Group) -> None:
        target[group.at] = source[group.at]

    return step


@instruction("selp")
def _select(decoder: Decoder) -> Step:
    name = decoder.need(*INTEGERS, *FLOATS)
    return decoder.compute(lambda a, b, condition: np.where(condition, a, b), name, (name, name, "pred"))


def _window(decoder: Decoder) -> int:
    return WINDOW_OF.get(decoder.need(*_SPACES).partition(":")[0], 0)


@instruction("cvta")
def _convert_address(decoder: Decoder) -> Step:
    direction = -1 if decoder.flag("to") else 1
    if direction == 1 and decoder.take("param", "param::entry"):
        return decoder.compute(decoder.machine.memory.widen_parameter_addresses, decoder.need("u64"), ["u64"])
    shift = np.uint64(direction * (_window(decoder) << WINDOW_BITS) % 2**64)
    return decoder.compute(lambda address: address + shift, decoder.need("u64"), ["u64"])


@instruction("isspacep")
def _is_in_space(decoder: Decoder) -> Step:
    window, others = _window(decoder), list(WINDOW_OF.values())
    if window:
        return decoder.compute(lambda address: address >> WINDOW_BITS == window, "pred", ["u64"])
    return decoder.compute(lambda address: ~np.isin(address >> WINDOW_BITS, others), "pred", ["u64"])


@instruction("mapa")
def _map_address(decoder: Decoder) -> Step:
    decoder.flag("shared::cluster")
    name, size = decoder.need("u32", "u64"), decoder.machine.threads.cluster_size
    target, address = decoder.target(decoder.operands[0], name), decoder.source(decoder.operands[1], name)
    ranks, field = decoder.source(decoder.operands[2], "u32"), address.dtype.type(0xFF << RANK_SHIFT)

    def step(group: Group) -> None:
        rank = ranks[group.at]
        if rank.max() >= size:
            what = f"maps an address to rank {rank.max()}, in a cluster of {size}"
            raise Fault("out-of-bounds", what, int(group.ids[np.argmax(rank)]))
        target[group.at] = address[group.at] & ~field | rank << RANK_SHIFT

    return step


@instruction("getctarank")
def _rank_of_address(decoder: Decoder) -> Step:
    decoder.flag("shared::cluster")
    return decoder.compute(lambda address: address >> RANK_SHIFT & 0xFF, "u32", [decoder.need("u32", "u64")])

"""Exchange within a warp: shuffles, votes, reductions and elections."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..decoding import Decoder, instruction
from ..errors import Fault
from ..formats import F32, to_bits, to_values
from ..machine import Machine, Step
from ..program import WARP, Array, Pair
from ..rendezvous import lane_bits
from ..threads import Group
from .atomics import OPERATIONS
from .floats import extreme

_LANES = np.arange(WARP, dtype=np.uint32)
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")


def _ballot(machine: Machine, ids: Array, flags: Array | bool) -> Array:
    """For each thread, the mask of its warp's lanes that are in `ids` and have their flag set."""
    spread = np.zeros(machine.threads.count, np.bool_)
    spread[ids] = flags
    return np.asarray(lane_bits(spread)[ids // WARP])


def _results(decoder: Decoder, name: str) -> tuple[Array, Array]:
    result = decoder.operands[0]
    value, flag = (result.first, result.second) if isinstance(result, Pair) else (result, "_")
    return decoder.target(value, name), decoder.target(flag, "pred")


def _among_members(decoder: Decoder, exchange: Callable[[Group, Array], None]) -> Step:
    """Calls `exchange` with each thread's mask of the lanes that take part."""
    machine, masks = decoder.machine, decoder.source(decoder.operands[-1], "b32")

    def step(group: Group) -> None:
        named = masks[group.at]
        outsiders = named >> (group.ids & 31) & 1 == 0
        if outsiders.any():
            raise Fault("divergence", "is not in the instruction's member mask", int(group.ids[np.argmax(outsiders)]))
        exchange(group, named & _ballot(machine, group.ids, True))

    return decoder.collective(step, masks)


def _by_lane(source: Array, group: Group, members: Array) -> tuple[Array, Array]:
    """For each thread, its warp's 32 values, and which of them count."""
    return source[(group.ids & -WARP)[:, None] + _LANES], members[:, None] >> _LANES & 1 == 1


@instruction("shfl.sync")
def _shuffle(decoder: Decoder) -> Step:
    mode, (target, in_range) = decoder.need("idx", "up", "down", "bfly"), _results(decoder, decoder.need("b32"))
    source, choice, bounds, masks = (decoder.source(operand, "b32") for operand in decoder.operands[1:])

    def exchange(group: Group, members: Array) -> None:
        at, lane = group.at, group.ids & 31
        b, segment = choice[at] & 31, bounds[at] >> 8 & 31
        last = lane & segment | bounds[at] & 31 & ~segment
        if mode == "idx":
            other = lane & segment | b & ~segment
        else:
            other = lane ^ b if mode == "bfly" else lane + b if mode == "down" else lane - b
        valid = other >= last if mode == "up" else other <= last
        other = np.where(valid, other, lane)
        missing = (masks[at] & ~members) >> other & 1
        if decoder.machine.check and missing.any():
            bad = int(np.argmax(missing))
            raise Fault("divergence", f"shuffles from lane {other[bad]}, which does not take part", int(group.ids[bad]))
        target[at], in_range[at] = source[group.ids - lane + other], valid

    return _among_members(decoder, exchange)


@instruction("vote.sync")
def _vote(decoder: Decoder) -> Step:
    mode, target = (
        decoder.need("all", "any", "uni", "ballot"),
        decoder.target(decoder.operands[0], decoder.need("pred", "b32")),
    )
    flags = decoder.predicate(decoder.operands[1])

    def exchange(group: Group, members: Array) -> None:
        ayes = _ballot(decoder.machine, group.ids, flags(group)) & members
        outcomes = {"ballot": ayes, "any": ayes != 0, "all": ayes == members, "uni": (ayes == 0) | (ayes == members)}
        target[group.at] = outcomes[mode]

    return _among_members(decoder, exchange)


@instruction("match")
def _match(decoder: Decoder) -> Step:
    decoder.need("sync")
    needs_all, (target, agree) = decoder.need("any", "all") == "all", _results(decoder, "b32")
    source = decoder.source(decoder.operands[1], decoder.need("b32", "b64"))

    def exchange(group: Group, members: Array) -> None:
        values, counted = _by_lane(source, group, members)
        equal = lane_bits((counted & (values == source[group.at][:, None])).ravel())
        agree[group.at] = equal == members
        target[group.at] = equal * (equal == members) if needs_all else equal

    return _among_members(decoder, exchange)


@instruction("redux.sync")
def _reduce(decoder: Decoder) -> Step:
    operation, name = decoder.need(*_REDUCTIONS), decoder.need("u32", "s32", "b32", "f32")
    target, source = decoder.target(decoder.operands[0], name), decoder.source(decoder.operands[1], name)
    combine: Any = OPERATIONS[operation]
    absolute, keeps_nan = decoder.flag("abs"), decoder.flag("NaN")

    def exchange(group: Group, members: Array) -> None:
        values, counted = _by_lane(source, group, members)
        values = np.where(counted, values, 0 if operation in ("add", "xor") else source[group.at][:, None])
        if name != "f32":
            target[group.at] = combine.reduce(values, axis=1)
            return
        numbers = np.abs(to_values(values, F32)) if absolute else to_values(values, F32)
        while numbers.shape[1] > 1:
            numbers = extreme(numbers[:, ::2], numbers[:, 1::2], operation == "max", keeps_nan)
        target[group.at] = to_bits(numbers[:, 0], F32)

    return _among_members(decoder, exchange)


@instruction("elect.sync")
def _elect(decoder: Decoder) -> Step:
    target, elected = _results(decoder, "b32")

    def exchange(group: Group, members: Array) -> None:
        leader = np.bitwise_count(~members & members - 1)
        target[group.at], elected[group.at] = leader, group.ids & 31 == leader

    return _among_members(decoder, exchange)


@instruction("activemask")
def _active_mask(decoder: Decoder) -> Step:
    target = decoder.target(decoder.operands[0], decoder.need("b32"))
    return lambda group: target.__setitem__(group.at, _ballot(decoder.machine, group.ids, True))
